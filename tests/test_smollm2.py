"""A real model's weights and activations. These skip where the model cannot be downloaded."""

import pytest
import torch

import xpunorm
from xpunorm import testing
from xpunorm._cli import demo
from xpunorm._cli.main import main
from xpunorm.testing._case import arguments
from xpunorm.testing._check import Run, compare, name_results, references

transformers = pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def layer():
    """The layer with the largest input, and what entered its first norm, its second, and its last GEMM."""
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(demo.MODEL, dtype=torch.float32)
    except OSError as reason:
        pytest.skip(str(reason))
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


def test_the_demos_tokens_equal_the_stock_models(sycl_cpu, layer, capsys):
    assert main(["demo", "--device", "cpu"]) == 0
    assert "32 of 32 greedy tokens" in capsys.readouterr().out
