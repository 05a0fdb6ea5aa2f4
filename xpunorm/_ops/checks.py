"""Checks of single arguments. Each error names the argument, what it got and what it needs.

Where torch refuses the same mistake, the exception has torch's type.
"""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import TypeVar

import torch
from torch import Tensor

from .. import _compat
from .._core.dtypes import FLOATS, INDICES, dtype_name
from .._runtime import selection
from .family import Arguments

_Call = TypeVar("_Call", bound=tuple[object, ...])


def tensors(
    op: str,
    arguments: Arguments,
    required: Sequence[str],
    labels: Mapping[str, str] | None = None,
    dtypes: Mapping[str, Sequence[torch.dtype]] | None = None,
) -> None:
    """Checks that each argument is None or a dense tensor, on the device of the first that is required.

    Each must be floating point, apart from `positions` and those in `dtypes`. `labels` has the user's names for them.
    """
    for name in [*required, *[name for name in arguments if arguments[name] is not None and name not in required]]:
        value, label = arguments.get(name), (labels or {}).get(name, name)
        if not isinstance(value, Tensor):
            raise TypeError(f"{op}: {label} must be a tensor, got {type(value).__name__}")
        if value.layout != torch.strided or value.is_nested:
            kind = "nested" if value.is_nested else "sparse"
            raise NotImplementedError(f"{op}: {label} must be a dense tensor, got a {kind} one")
        taken = (dtypes or {}).get(name, INDICES if name == "positions" else FLOATS)
        if value.dtype not in taken:
            *most, last = [dtype_name(each) for each in taken]
            raise NotImplementedError(f"{op}: {label} must be {', '.join(most)} or {last}, got {value.dtype}")
        if (first := arguments[required[0]]) is not None and value.device != first.device:
            raise RuntimeError(f"{op}: {label} must be on the input's device, {first.device}, got {value.device}")


def shape(op: str, name: str, tensor: Tensor | None, *allowed: Sequence[int]) -> None:
    if tensor is not None and not any(tuple(tensor.shape) == tuple(one) for one in allowed):
        needed = " or ".join([str(list(one)) for one in allowed])
        raise RuntimeError(f"{op}: {name} must have shape {needed}, got {list(tensor.shape)}")


def can_broadcast(own: Sequence[int], target: Sequence[int]) -> bool:
    missing = len(target) - len(own)
    return missing >= 0 and all(size == 1 or size == target[missing + dim] for dim, size in enumerate(own))


def broadcasts(op: str, name: str, own: Sequence[int], target: Sequence[int], target_name: str) -> None:
    if not can_broadcast(own, target):
        raise RuntimeError(f"{op}: {name} must broadcast to {target_name}, {list(target)}, got {list(own)}")


def _is_mutable_number(value: object) -> bool:
    if isinstance(value, tuple):
        return any(_is_mutable_number(each) for each in value)
    if isinstance(value, Tensor):
        return (value.ndim == 0 or (value.shape == (1,) and not value.is_floating_point())) and not value.requires_grad
    return type(value).__name__ == "ndarray" and getattr(value, "ndim", None) == 0


def with_numbers(call: _Call) -> _Call:
    """Replaces each tensor or array that stands for a number, as torch allows, with its value, which cannot change."""
    if not _is_mutable_number(call):
        return call
    if isinstance(call, tuple):
        return getattr(call, "_make", tuple)([with_numbers(each) for each in call])  # type: ignore[type-var, return-value]
    return call.item()


def is_integer(value: object) -> bool:
    return isinstance(value, (int, torch.SymInt, Integral)) and not isinstance(value, bool)


def as_size(value: int) -> int:
    """Returns a plain int for one of numpy's, or for a size under `torch.jit.trace`. A symbolic one stays as it is."""
    return value if isinstance(value, torch.SymInt) else int(value)


def _real(op: str, name: str, value: object) -> float:
    if isinstance(value, complex) and not value.imag:  # it equals a number, so the cache would take it for one
        return value.real
    if isinstance(value, (Tensor, complex)) or not (isinstance(value, (int, float)) or hasattr(value, "__float__")):
        raise TypeError(f"{op}: {name} must be a number, got {type(value).__name__}")
    return float(value)


def number(op: str, name: str, value: object) -> float:
    if not -math.inf < (real := _real(op, name, value)) < math.inf:
        raise ValueError(f"{op}: {name} must be finite, got {value}")
    return real


def eps(op: str, value: object, dtype: torch.dtype) -> float:
    """Returns eps, or its default. Any number will do, as in torch, whose own tests use negative ones."""
    if value is None:
        return torch.finfo(torch.float64 if dtype == torch.float64 else torch.float32).eps
    return _real(op, "eps", value)


def choice(op: str, name: str, value: object, allowed: Sequence[object]) -> None:
    if value not in allowed:
        raise ValueError(f"{op}: {name} must be one of {', '.join(map(repr, allowed))}, got {value!r}")


def float_dtype(op: str, name: str, value: object) -> None:
    if value is not None:
        choice(op, name, value, FLOATS)


def backend(op: str, value: object) -> None:
    if value is not None:
        selection.check_name(value, f"{op}: backend")


def backend_for_call(op: str, value: str | None) -> None:
    """Checks the name, and that any backend that was asked for can run under the transforms that are active."""
    backend(op, value)
    if _compat.is_transformed() and (named := selection.requested(value)) not in (None, "torch"):
        raise RuntimeError(f"{op}: torch.func and forward-mode AD need the torch backend, got {named!r}")
