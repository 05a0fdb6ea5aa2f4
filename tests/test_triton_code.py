"""What Triton makes of the kernels for an H100, read without one."""

import re

import pytest
import torch

from tools import problems
from xpunorm import testing
from xpunorm._backends.triton import backend
from xpunorm._backends.tuned import arrange

triton_audit = pytest.importorskip("tools.triton_audit")
launch = triton_audit.launch
H100 = triton_audit.limits_of("sm_90")
COMPILE = """
    import torch
    from tests.test_triton_code import planned
    from tools import triton_audit
    from xpunorm import testing
    from xpunorm._backends.triton import launch

    triton_audit.pretend("sm_90")
    print(launch.compile_call(*planned(testing.Case({case}), {settings})).asm["{stage}"])
"""


def planned(case, settings=None):
    """The first call of the case's last problem, and its layouts."""
    task = arrange(problems.problems_of([case])[-1])
    plan = backend.BACKEND.plan(task, H100, settings)
    return plan.calls[0], task.layouts | plan.scratch


@pytest.fixture
def compiled(python):
    if "nvidia" not in pytest.importorskip("triton.backends").backends:
        pytest.skip("this Triton does not compile for NVIDIA")

    def compile_case(case, stage, settings=None):
        return python(COMPILE.format(case=case, stage=stage, settings=settings), TRITON_INTERPRET="0")

    return compile_case


def test_no_product_is_fused_into_a_sum_between_threads(compiled):
    ptx = compiled("'rms_norm', (9, 17), torch.float32, grads='none'", "ptx")
    shuffled = set(re.findall(r"shfl\.sync\.bfly\.b32\s+(%r\d+)", ptx))
    addends = set(re.findall(r"fma\.rn\.f32[^;]*,\s*(%r\d+);", ptx))
    assert shuffled and addends and not shuffled & addends
    assert not re.search(r"\bmul\.f32", ptx)  # which the assembler may fuse; it leaves mul.rn.f32 alone


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("'layer_norm', (9, 17), torch.float32, {'weight': None}", None),
        ("'linear_rms_norm', (9, 16), torch.float32, {}, {'fuse': True}, grads='none', outputs=(17,)", {"warps": 16}),
    ],
)
def test_no_product_could_be_fused_into_a_sum_between_threads(compiled, case, settings):
    """As Triton-XPU 3.5 and 3.6 would, whatever they are told. Each thread has one element of a row here."""
    code = compiled(case, "llir", settings)
    assert "shfl" in code and not triton_audit.fusable_sums(code)
    bare = re.sub(
        r"(?:tail )?call float @llvm\.fma\.f32\(float (\S+), float (\S+), float 0\S+\)", r"fmul float \1, \2", code
    )
    assert triton_audit.fusable_sums(bare)


def test_no_stride_of_one_is_left_for_triton_to_make_a_constant_of(monkeypatch):
    """Triton 3.6 loses such a constant on its way through nested tuples."""
    case = next(each for each in testing.cases() if "modulation_scale@xx1" in each.name and each.differentiable)
    call, layouts = planned(case)
    monkeypatch.setattr(launch._function(call), "warmup", lambda *arguments, **_: arguments, raising=False)
    monkeypatch.setattr(launch.compat, "specialised_parameters", lambda function: function.arg_names)
    monkeypatch.setattr(launch.compat, "lanes_option", lambda: None)
    strides = [each for each in launch.compile_call(call, layouts) if type(each) is tuple]
    assert 1 in call.values["modulation_scale_strides"] and strides and not any(1 in each for each in strides)


def test_a_backward_of_several_rows_keeps_its_tile_in_one_layout(compiled):
    code = compiled("'rms_norm', (64, 128), torch.bfloat16, {'weight': None}", "ttgir")
    assert "tensor<32x128xf32" in code and not re.search(r"convert_layout.*tensor<32x128x", code)


def test_a_tile_that_is_squared_reaches_the_product_through_registers(compiled):
    case = "'rms_norm_linear', (130, 256), torch.bfloat16, {}, {'fuse': True}, grads='none', outputs=(64,)"
    code = compiled(case, "ttgir")
    left_operands = re.findall(r"warp_group_dot %.* : (\S+?)<", code)
    assert "async_tma_copy" in code and set(left_operands) == {"tensor"}


@pytest.mark.parametrize("op", ["rms_norm_linear", "linear_rms_norm"])
@pytest.mark.parametrize(
    ("layout", "k", "described"),
    [("dense", 64, True), ("padded", 200, True), ("offset", 64, False), ("odd_pitch", 64, False), ("dense", 68, False)],
)
def test_descriptors_get_only_aligned_operands(op, layout, k, described):
    case = testing.Case(op, (130, k), torch.bfloat16, {}, {"fuse": True}, layout, grads="none", outputs=(32,))
    assert bool(planned(case)[0].descriptors) == described
