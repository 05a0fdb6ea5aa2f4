"""The table of cases, on every backend and device."""

import pytest
import torch

from xpunorm import functional, testing


@pytest.mark.parametrize("case", testing.cases(), ids=lambda case: case.name)
def test_case(case, backend, device):
    try:
        testing.check(case, backend, device)
    except testing.SkipCase as reason:
        pytest.skip(str(reason))


def test_every_public_op_has_cases():
    assert {case.op for case in testing.cases()} == set(functional.__all__) - {"Quantized"}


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
