"""The plugin, in the real vLLM: through its loader, its priority setting, its layers and its lowering pass."""

import pytest
import torch
from vllm import ir
from vllm.compilation.passes.ir.lowering_pass import VllmIRLoweringPass
from vllm.config import DeviceConfig, VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.plugins import load_general_plugins
from vllm.utils.argparse_utils import FlexibleArgumentParser

from xpunorm._integrations import vllm as plugin
from xpunorm._runtime import observe

OPS = (ir.ops.rms_norm, ir.ops.fused_add_rms_norm)
FLAGS = [f"--ir-op-priority.{op.name}=xpunorm" for op in OPS]
DTYPES = [(each, weight) for each in (torch.bfloat16, torch.float16) for weight in (each, torch.float32, None)]


@pytest.fixture(scope="module", autouse=True)
def _loaded():
    load_general_plugins()
    plugin.register()  # vLLM may call it twice


@pytest.fixture
def selected():
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    with parser.parse_args(FLAGS).ir_op_priority.set_priority():
        yield


def arguments(op, rows, dtype=torch.bfloat16, weight_dtype=torch.bfloat16, width=1152):
    *tensors, weight, epsilon = op.generate_inputs(num_tokens=rows, hidden_size=width, dtype=dtype)
    return *tensors, weight_dtype and weight.to(weight_dtype), epsilon


def ran(function, *args):
    with observe.recording() as calls:
        return function(*args), [call.explanation.backend for call in calls]


def assert_as_native(op, result, args):
    torch.testing.assert_close(result, op.impls["native"].impl_fn(*args), **op.get_tolerance(args[0].dtype))


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_the_loader_registers_it_and_nothing_changes(op, python):
    assert "xpunorm" in op.supported_providers() and ran(op, *arguments(op, 3))[1] == []
    code = f"""
        from vllm import ir, plugins
        print("xpunorm" in ir.ops.{op.name}.impls, plugins.load_general_plugins(), "xpunorm" in ir.ops.{op.name}.impls)
    """
    assert python(code).endswith("False None True")


@pytest.mark.parametrize("dtypes", [*DTYPES, (torch.float32, torch.float32)], ids=str)
@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_it_agrees_with_the_native_op_at_any_batch(op, dtypes, selected):
    args = arguments(op, 70, *dtypes)
    result, backends = ran(op, *args)
    assert backends == ["sycl"]
    assert_as_native(op, result, args)
    alone = op(*(each[5:6] for each in args[:-2]), *args[-2:])
    torch.testing.assert_close(alone, torch.utils._pytree.tree_map(lambda each: each[5:6], result), rtol=0, atol=0)


def test_the_form_that_may_overwrite_and_heads_of_a_fused_qkv(selected):
    op = ir.ops.fused_add_rms_norm
    args = arguments(op, 4)
    result, backends = ran(op.maybe_inplace, args[0].clone(), args[1].clone(), *args[2:])
    assert_as_native(op, result, args)
    heads = (args[0].view(4, 9, 128)[:, :6], args[2][:128], 1e-6)
    result, more = ran(ir.ops.rms_norm, *heads)
    assert_as_native(ir.ops.rms_norm, result, heads)
    assert backends + more == ["sycl", "sycl"]


def test_what_it_declines_goes_to_the_native_op(selected):
    op = ir.ops.rms_norm
    x, weight, epsilon = arguments(op, 4)
    for args in (
        (x, weight, epsilon, 64),
        (x.float(), weight, epsilon),
        (x.double(), None, epsilon),
        (x, weight[:1], epsilon),
    ):
        result, backends = ran(op, *args)
        assert backends == [] and torch.equal(result, op.impls["native"].impl_fn(*args))


@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_it_is_lowered_into_one_graph_for_every_batch(op, weight_dtype, selected):
    lowering = VllmIRLoweringPass(VllmConfig(device_config=DeviceConfig("cpu")))
    torch._dynamo.reset()
    compiled = torch.compile(lambda *args: op(*args), fullgraph=True, options={"post_grad_custom_post_pass": lowering})
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (7, 2, 300):
            args = arguments(op, rows, weight_dtype=weight_dtype)
            for each in args[:-2]:
                torch._dynamo.mark_dynamic(each, 0)
            result, backends = ran(compiled, *args)
            assert backends == ["sycl"]
            assert_as_native(op, result, args)
    assert list(lowering.selected_impls[op.name].values()) == ["xpunorm"]
