"""Checks of single arguments. Each error names the argument, what it got and what it needs.

Where torch refuses the same mistake, the exception has torch's type.
"""

import math
from collections.abc import Collection, Sequence
from typing import SupportsFloat

import torch
from torch import Tensor

from .._core.dtypes import FLOATS
from .._core.layout import Tensors
from .._runtime import selection
from .route import Arguments


def tensors(op: str, arguments: Arguments, required: Collection[str]) -> Tensors:
    """The arguments that are present, once they are floating-point tensors on the first one's device."""
    given: Tensors = {}
    for name, value in arguments.items():
        if value is None and name not in required:
            continue
        if not isinstance(value, Tensor):
            raise TypeError(f"{op}: {name} must be a tensor, got {type(value).__name__}")
        if value.layout != torch.strided or value.is_nested:
            raise NotImplementedError(f"{op}: {name} must be a dense tensor, got a sparse or nested one")
        if value.dtype not in FLOATS:
            raise NotImplementedError(f"{op}: {name} must be float16, bfloat16, float32 or float64, got {value.dtype}")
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


def number(op: str, name: str, value: SupportsFloat | None, least: float = -math.inf) -> float:
    if (
        value is None
        or isinstance(value, (str, Tensor))
        or not (isinstance(value, (int, float)) or hasattr(value, "__float__"))
    ):
        raise TypeError(f"{op}: {name} must be a number, got {type(value).__name__}")
    if not (least <= (real := float(value)) and -math.inf < real < math.inf):
        bound = "" if least == -math.inf else f" and at least {least}"
        raise ValueError(f"{op}: {name} must be finite{bound}, got {value}")
    return real


def eps(op: str, value: SupportsFloat | None, dtype: torch.dtype) -> float:
    if value is None:
        return torch.finfo(torch.float64 if dtype == torch.float64 else torch.float32).eps
    return number(op, "eps", value, least=0)


def choice(op: str, name: str, value: object, allowed: Sequence[object]) -> None:
    if value not in allowed:
        raise ValueError(f"{op}: {name} must be one of {', '.join(map(repr, allowed))}, got {value!r}")


def float_dtype(op: str, name: str, value: object) -> None:
    if value is not None:
        choice(op, name, value, FLOATS)


def backend(op: str, value: object) -> None:
    if value is not None:
        selection.check_name(value, f"{op}: backend")
