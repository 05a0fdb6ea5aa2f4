"""A real model's weights and activations. Where it cannot be downloaded, these skip, unless `--require-all`."""

import copy

import pytest
import quantised_models
import torch

import xpunorm
from xpunorm import testing
from xpunorm._cli import demo
from xpunorm._cli.main import main
from xpunorm._runtime import observe
from xpunorm.testing._case import arguments
from xpunorm.testing._check import Run, compare, name_results, references

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("smollm2")


@pytest.fixture(scope="module")
def layer():
    """The layer with the largest input, and what entered its first norm, its second, and its last GEMM."""
    model = transformers.AutoModelForCausalLM.from_pretrained(demo.MODEL, dtype=torch.float32)
    inputs = {}
    for module in model.model.layers.modules():
        module.register_forward_pre_hook(lambda module, args: inputs.update({module: args[0][0]} if args else {}))
    with torch.no_grad():
        model(
            torch.tensor(
                [[1, 9690, 198, 2683, 359, 253, 5356, 5646, 11173, 3365, 3511, 308, 34519, 28, 7018, 411, 407]]
            )
        )
    found = max(model.model.layers, key=lambda each: inputs[each.input_layernorm].abs().max()).requires_grad_(False)
    return found, *(
        inputs[module] for module in (found.input_layernorm, found.post_attention_layernorm, found.mlp.down_proj)
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_both_fused_gemms(kernels, device, layer, dtype):
    block, first, residual, inner = layer
    assert first.abs().max() > 10000
    norm, attention = block.input_layernorm.weight, block.self_attn
    qkv = {f"weight{at}": each.weight for at, each in enumerate((attention.q_proj, attention.k_proj, attention.v_proj))}
    calls = {
        "rms_norm_linear": ((576, 192, 192), {"input": first, "norm_weight": norm} | qkv),
        "linear_rms_norm": (
            (576,),
            {"input": inner, "norm_weight": norm, "weight0": block.mlp.down_proj.weight, "residual": residual},
        ),
    }
    for op, (outputs, tensors) in calls.items():
        tensors = {slot: tensor.to(device, dtype) for slot, tensor in tensors.items()}
        case = testing.Case(
            op, tuple(tensors["input"].shape), dtype, options={"fuse": True, "eps": 1e-5}, outputs=outputs
        )
        got = name_results(case, getattr(xpunorm, op)(**arguments(case, tensors), backend=kernels))
        exact, usual, real = references(case, tensors)
        compare(case, exact, usual, Run(got, {}, {}), real)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("rows", [1, 16])
def test_a_layer_that_torchao_quantised_gives_its_own_outputs(kernels, device, layer, dtype, rows, pytestconfig):
    if (kernels, device, rows) == ("triton", "cpu", 1) and not pytestconfig.getoption("--every-size"):
        pytest.skip("the interpreter is slow; `make test-full` runs it")
    quantization = pytest.importorskip("torchao.quantization")
    block = copy.deepcopy(layer[0]).to(device, dtype)
    quantization.quantize_(block, quantization.Int8WeightOnlyConfig(version=2))
    first, residual = (each[:rows].to(device, dtype) for each in layer[1:3])
    attention, mlp, options = block.self_attn, block.mlp, {"eps": 1e-5, "fuse": True, "backend": kernels}
    projections, norm = (attention.q_proj, attention.k_proj, attention.v_proj), block.post_attention_layernorm
    qkv = xpunorm.rms_norm_linear(first, block.input_layernorm.weight, [p.weight for p in projections], **options)
    gated, total = xpunorm.add_rms_norm_linear(
        residual - first, first, norm.weight, (mlp.gate_proj.weight, mlp.up_proj.weight), glu="silu", **options
    )
    wanted = [each(block.input_layernorm(first)) for each in projections]
    wanted.append(mlp.act_fn(mlp.gate_proj(norm(total))) * mlp.up_proj(norm(total)))
    assert torch.equal(total, residual - first + first)
    for got, own in zip((*qkv, gated), wanted, strict=True):  # its own layers round after each step
        assert (got - own).float().norm() <= max(2 * torch.finfo(dtype).eps, 1e-5) * own.float().norm()


@pytest.mark.parametrize("format", quantised_models.FORMATS)
def test_each_packages_layers_give_their_own_outputs_on_the_decoding_kernel(kernels, device, format, tmp_path):
    if (kernels, device) == ("triton", "cpu"):
        pytest.skip("in the interpreter, nothing fuses by default")
    load = quantised_models.loader(demo.MODEL, format, tmp_path, device, torch.bfloat16, num_hidden_layers=1)
    stock, model, seen = quantised_models.without_repacking(load()), xpunorm.optimize(load(), backend=kernels), {}
    for name, module in stock.model.layers.named_modules():
        if name.endswith("_proj"):
            module.register_forward_hook(lambda _, args, out, name=name: seen.update({name: (args[0], out)}))
    with torch.no_grad():
        stock(torch.tensor([[9690]], device=device))
        for name, (input, own) in seen.items():
            with observe.recording() as calls:
                got = model.model.layers.get_submodule(name)(input)
            assert [call.program.fused for call in calls] == [True]
            # Its own layer rounds each weight, and then the result.
            assert (got - own).float().norm() <= torch.finfo(own.dtype).eps * own.float().norm()
    assert len(seen) == 7


def test_the_demos_tokens_equal_the_stock_models(sycl_cpu, layer, capsys):
    assert main(["demo", "--device", "cpu"]) == 0
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("xpunorm.optimize", "on the sycl backend", "32 of 32 greedy tokens"))
