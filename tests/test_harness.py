"""The table of cases, on every backend and device."""

import math
import weakref

import pytest
import torch

from xpunorm import functional, testing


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
