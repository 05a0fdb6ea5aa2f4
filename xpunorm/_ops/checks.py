"""Checks of single arguments. Each error names the argument, what it got and what it needs.

Where torch refuses the same mistake, the exception has torch's type.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral
from typing import TypeVar

import torch
from torch import Tensor

from .._core.dtypes import FLOATS, INDICES, dtype_name
from .._core.layout import Tensors
from .._runtime import selection
from .route import Arguments

_Call = TypeVar("_Call", bound=tuple[object, ...])


def tensors(
    op: str, arguments: Arguments, required: Collection[str], dtypes: Mapping[str, Sequence[torch.dtype]] | None = None
) -> Tensors:
    """The arguments that are present, once they are tensors of a dtype that we take, on the first one's device.

    That is a floating-point one, apart from `positions` and the names in `dtypes`.
    """
    given: Tensors = {}
    for name, value in arguments.items():
        if value is None and name not in required:
            continue
        if not isinstance(value, Tensor):
            raise TypeError(f"{op}: {name} must be a tensor, got {type(value).__name__}")
        if value.layout != torch.strided or value.is_nested:
            raise NotImplementedError(
                f"{op}: {name} must be a dense tensor, got a {'nested' if value.is_nested else 'sparse'} one"
            )
        taken = dtypes[name] if dtypes and name in dtypes else INDICES if name == "positions" else FLOATS
        if value.dtype not in taken:
            *most, last = [dtype_name(each) for each in taken]
            raise NotImplementedError(f"{op}: {name} must be {', '.join(most)} or {last}, got {value.dtype}")
        given[name] = value
        same_device(op, name, value, next(iter(given.values())))
    return given


def same_device(op: str, name: str, tensor: Tensor, input: Tensor) -> None:
    if tensor.device != input.device:
        raise RuntimeError(f"{op}: {name} must be on the input's device, {input.device}, got {tensor.device}")


def shape(op: str, name: str, tensor: Tensor | None, *allowed: Sequence[int]) -> None:
    if tensor is not None and not any(tuple(tensor.shape) == tuple(one) for one in allowed):
        needed = " or ".join([str(list(one)) for one in allowed])
        raise RuntimeError(f"{op}: {name} must have shape {needed}, got {list(tensor.shape)}")


def broadcasts(op: str, name: str, own: Sequence[int], target: Sequence[int], of: str) -> None:
    missing = len(target) - len(own)
    if missing < 0 or not all(size == 1 or size == target[missing + dim] for dim, size in enumerate(own)):
        raise RuntimeError(f"{op}: {name} must broadcast to {of}, {list(target)}, got {list(own)}")


def _item(value: object) -> object:
    if isinstance(value, tuple):
        items = [_item(each) for each in value]
        return getattr(value, "_make", tuple)(items)
    return value.item() if _is_mutable_number(value) else value  # type: ignore[attr-defined]


def _is_mutable_number(value: object) -> bool:
    if isinstance(value, tuple):
        return any(_is_mutable_number(each) for each in value)
    if isinstance(value, Tensor):
        return (value.ndim == 0 or (value.shape == (1,) and not value.is_floating_point())) and not value.requires_grad
    return type(value).__name__ == "ndarray" and getattr(value, "ndim", None) == 0


def with_numbers(call: _Call) -> _Call:
    """torch takes a tensor of no dimensions for a number. It can change, so only its value may be in a key."""
    return _item(call) if _is_mutable_number(call) else call  # type: ignore[return-value]


def is_integer(value: object) -> bool:
    return isinstance(value, (int, torch.SymInt, Integral)) and not isinstance(value, bool)


def count(op: str, name: str, value: object) -> int:
    """Any integer, as an int unless it is symbolic."""
    if not is_integer(value):
        raise TypeError(f"{op}: {name} must be an int, got {type(value).__name__}")
    return value if isinstance(value, torch.SymInt) else int(value)  # type: ignore[call-overload, return-value]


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
    """Any number will do, as in torch, whose own tests use negative ones."""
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
