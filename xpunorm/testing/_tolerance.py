"""The contract's accuracy rule."""

import torch
from torch import Tensor

from .._core.dtypes import QUANTISED_MAX
from ._case import Case

_EPSILONS = 8
_FEWEST_FOR_LEAN = 64  # elements, from which the mean of their errors says something
_STANDARD_ERRORS = 6


def _wide(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().to(torch.float64)


def _largest(tensor: Tensor) -> float:
    return float(tensor.abs().max()) if tensor.numel() else 0.0


def _last_place(exact: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the spacing of `dtype` at each value."""
    info = torch.finfo(dtype)
    # finfo gives float8_e5m2 half of its true epsilon.
    eps = 0.25 if dtype == torch.float8_e5m2 else info.eps
    return torch.exp2(exact.abs().clamp(min=info.tiny).log2().floor()) * eps


def assert_accurate(
    name: str, got: Tensor, exact: Tensor, usual: Tensor, real: torch.dtype, scale: Tensor, extra: float = 0
) -> None:
    """Asserts an error of at most twice `usual`'s, plus one rounding, plus (8 epsilons + `extra`) times the scale."""
    assert got.shape == exact.shape, f"{name} has shape {list(got.shape)}, not {list(exact.shape)}"
    exact = _wide(exact)
    error, usual_error = _largest(_wide(got) - exact), _largest(_wide(usual) - exact)
    rounding = _largest(_last_place(exact, got.dtype)) / 2
    allowed = 2 * usual_error + rounding + (_EPSILONS * torch.finfo(real).eps + extra) * _largest(_wide(scale))
    assert allowed < float("inf"), f"{name}: the reference itself is not finite"
    assert error <= allowed, (
        f"{name} is off by {error:.3g}; {allowed:.3g} is allowed, and torch's ops are off by {usual_error:.3g}"
    )
    if got.itemsize == 2:
        _assert_not_truncated(name, got, exact, usual)


def _assert_not_truncated(name: str, got: Tensor, exact: Tensor, usual: Tensor) -> None:
    """Asserts that the errors do not lean towards zero. Each error of a truncated result is small enough to pass."""
    spacing, sign = _last_place(exact, got.dtype), exact.sign()
    ours, theirs = (((_wide(each) - exact) * sign / spacing).clamp(-2, 2).flatten() for each in (got, usual))
    if len(ours) >= _FEWEST_FOR_LEAN:
        # Truncation leans by half a unit. Chance must not explain it, nor a lean that torch's ops have as well.
        lean = max(float(ours.mean()), float((ours - theirs).mean()))
        by_chance = _STANDARD_ERRORS * float(ours.std()) / len(ours) ** 0.5
        assert lean > -max(0.25, by_chance), f"{name} is rounded towards zero, by {-lean:.2f} units in the last place"


def assert_within_last_place(name: str, got: Tensor, exact: Tensor) -> None:
    places = _largest((_wide(got) - _wide(exact)) / _last_place(_wide(exact), got.dtype))
    assert places <= 1, f"{name} is off by {places:.2f} units in the last place"


def _assert_own_scales(scale: Tensor, exact: Tensor, limit: float, size: int | None, slack: float) -> None:
    blocks = exact.abs().split(size or exact.shape[-1], -1)
    largest, step = torch.stack([block.amax(-1) for block in blocks], -1), _wide(scale)
    assert scale.shape == largest.shape and scale.is_contiguous(), f"scale has shape {list(scale.shape)}"
    # A power of two is right from half of what it holds up to all of it.
    held = largest.clamp(step * limit / 2, step * limit) if scale.itemsize == 1 else step * limit
    error = torch.where(largest == 0, step - 1, held - largest)
    assert _largest(error) <= 2 * slack, f"a scale misses its largest magnitude by {_largest(error):.3g}"


def assert_quantised(data: Tensor, scale: Tensor, amax: Tensor, exact: Tensor, case: Case) -> None:
    exact, limit, size = _wide(exact), QUANTISED_MAX[data.dtype], case.options.get("block_size")
    assert scale.dtype == case.options.get("scale_dtype", torch.float32), f"scale is {scale.dtype}"
    assert amax.dtype == torch.float32 and amax.shape == () and data.is_contiguous()
    slack = _EPSILONS * torch.finfo(torch.float32).eps * _largest(exact)
    assert abs(float(amax) - _largest(exact)) <= slack, f"amax is {float(amax)}, not {_largest(exact)}"
    if "scale" not in case.operands:
        _assert_own_scales(scale, exact, limit, size, slack)
    step = _wide(scale)[..., torch.arange(exact.shape[-1]) // size] if size else _wide(scale)
    wanted = (exact / step).clamp(-128 if data.dtype == torch.int8 else -limit, limit)
    spacing = 1 if data.dtype == torch.int8 else _last_place(wanted, data.dtype)
    excess = ((_wide(data) - wanted).abs() - spacing / 2).clamp(min=0) * step
    assert _largest(excess) <= 2 * slack, f"data is {_largest(excess):.3g} further off than rounding explains"
