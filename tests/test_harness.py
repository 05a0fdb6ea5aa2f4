"""The table of cases, on every backend and device."""

import math
import os
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch

from xpunorm import functional, testing
from xpunorm._core.errors import NoFloat64
from xpunorm._runtime import cache, native, selection
from xpunorm.testing import _check


def is_spared_the_interpreter(case):
    """It gets every third case, and no large one."""
    size = math.prod(case.shape)
    return testing.cases().index(case) % 3 or size >= 2**16 or size * sum(case.outputs) >= 2**25


def is_spared_the_cpu_device(case):
    """Its compiler takes many seconds over a fused GEMM in float16, so it gets every third of those."""
    slow = [each for each in testing.cases() if each.dtype == torch.float16 and each.options.get("fuse")]
    return case in slow and slow.index(case) % 3 != 1


SPARED = {("triton", "cpu"): is_spared_the_interpreter, ("sycl", "cpu"): is_spared_the_cpu_device}


@pytest.mark.parametrize("case", testing.cases(), ids=lambda case: case.name)
def test_case(case, backend, device, pytestconfig):
    if (backend, device) in SPARED and SPARED[backend, device](case) and not pytestconfig.getoption("--every-size"):
        pytest.skip("slow on a CPU; `make test-full` runs it")
    try:
        testing.check(case, backend, device)
    except testing.SkipCase as reason:
        pytest.skip(str(reason))


def test_a_case_that_spans_gigabytes_is_held_once_at_a_time(monkeypatch):
    empty, spans, most = torch.empty, [], 0

    def noting(*size, **options):
        nonlocal most
        if (made := empty(*size, **options)).nbytes > 2**30 and not made.is_meta:
            spans.append(weakref.ref(made.untyped_storage()))
            most = max(most, sum(span() is not None for span in spans))
        return made

    monkeypatch.setattr(torch, "empty", noting)
    testing.check(next(case for case in testing.cases() if case.layout == "far"), "torch", "cpu")
    assert len(spans) > 2 and most == 1


def test_every_public_op_has_cases():
    assert {case.op for case in testing.cases()} == set(functional.__all__) - {"Quantized", "QuantizedWeight"}


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda out, x: out.mul_(1.02), "off by"),
        (lambda out, x: out[0, :1].fill_(float("nan")), "off by"),
        (lambda out, x: x.add_(1), "input was changed"),
    ],
)
def test_the_harness_catches_a_wrong_op(monkeypatch, spoil, complaint):
    right = functional.rms_norm

    def wrong(input, **arguments):
        out = right(input, **arguments)
        spoil(out, input)
        return out

    monkeypatch.setattr(functional, "rms_norm", wrong)
    with pytest.raises(AssertionError, match=complaint):
        testing.check(testing.Case("rms_norm", (4, 64), torch.bfloat16, {"weight": None}, grads="none"), "torch", "cpu")


class ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx, grad):
        return grad * 1.03


@pytest.mark.parametrize("slot", ["input", "weight"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_harness_catches_a_wrong_gradient(monkeypatch, slot, dtype):
    right, case = functional.rms_norm, testing.Case("rms_norm", (4, 64), dtype, {"weight": None})
    testing.check(case, "torch", "cpu")
    monkeypatch.setattr(functional, "rms_norm", lambda **a: right(**a | {slot: ScaledGradient.apply(a[slot])}))
    with pytest.raises(AssertionError, match=f"the gradient of {slot} is off by"):
        testing.check(case, "torch", "cpu")


@pytest.mark.parametrize(
    "case",
    [
        testing.Case("rms_norm", (4, 64), torch.bfloat16, {"weight": None}, grads="none"),
        testing.Case("layer_norm", (4, 64), torch.bfloat16, {"weight": None, "bias": None}, grads="none"),
        testing.Case("rms_norm_linear", (4, 64), torch.bfloat16, {"norm_weight": None}, outputs=(64,), grads="none"),
    ],
    ids=lambda case: case.op,
)
def test_the_harness_catches_a_result_that_is_truncated_and_not_rounded(monkeypatch, case):
    right = getattr(functional, case.op)

    def truncated(**arguments):
        wide = right(**{name: each.float() if torch.is_tensor(each) else each for name, each in arguments.items()})
        return (wide.view(torch.int32) & -(2**16)).view(torch.float32).bfloat16()

    testing.check(case, "torch", "cpu")
    monkeypatch.setattr(functional, case.op, truncated)
    with pytest.raises(AssertionError, match="rounded towards zero"):
        testing.check(case, "torch", "cpu")


def test_the_harness_skips_float64_only_on_a_device_that_has_none(sycl_cpu, fresh_plans, monkeypatch):
    def refuse(*arguments):
        raise NoFloat64("this device has no float64")

    monkeypatch.setattr(selection.SYCL, "plan", refuse)
    with pytest.raises(NoFloat64):
        testing.check(case := testing.Case("rms_norm", (4, 64), torch.float64), "sycl", "cpu")
    monkeypatch.setattr(selection.SYCL, "has_float64", lambda device: False)
    with pytest.raises(testing.SkipCase):
        testing.check(case, "sycl", "cpu")


class OnArcA(torch.Tensor):
    """A tensor on a GPU that has no float64. `.cpu()` takes it off that."""

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        result = super().__torch_function__(function, types, arguments, keywords)
        if function is torch.Tensor.cpu:
            return result.as_subclass(torch.Tensor)
        assert not isinstance(result, torch.Tensor) or result.dtype != torch.float64, f"{function.__name__} in float64"
        return result


def test_the_harness_does_no_float64_on_a_gpu_that_has_none(monkeypatch):
    make, cpu, skipped = _check.make_tensors, torch.device("cpu"), 0
    monkeypatch.setattr(
        _check, "make_tensors", lambda *given: {n: t.as_subclass(OnArcA) for n, t in make(*given).items()}
    )
    monkeypatch.setattr(_check, "has_float64", lambda device: False)
    for case in (each for each in testing.cases() if each.layout != "far" and math.prod(each.shape) < 2**16):
        try:
            _check.check_ways(case, "sycl", cpu, ways=[])  # which works out both references
        except testing.SkipCase:
            skipped += 1
    assert 10 < skipped < 20


def test_the_harness_runs_a_case_by_its_shortcut(sycl_cpu, monkeypatch):
    if reason := native.why_not():
        pytest.skip(reason)
    through_python, execute = [], cache.UNOBSERVED
    monkeypatch.setattr(cache, "UNOBSERVED", lambda *arguments: through_python.append(1) or execute(*arguments))
    testing.check(testing.Case("rms_norm", (4, 64), torch.float32, grads="none"), "sycl", "cpu")
    assert not through_python


@pytest.mark.parametrize(("option", "status", "says"), [("-rs", 0, "SKIPPED"), ("--require-all", 4, "is required")])
def test_a_missing_triton_skips_its_tests_or_fails_the_run(option, status, says):
    test = "tests/test_odd_memory.py::test_a_lazily_negated_input"
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": "", "ZE_AFFINITY_MASK": "99"}
    command = [sys.executable, "-m", "pytest", "-q", "-k", "triton", option, test]
    done = subprocess.run(command, cwd=Path(__file__).parent.parent, env=environment, capture_output=True, text=True)
    assert done.returncode == status and says in done.stdout + done.stderr
