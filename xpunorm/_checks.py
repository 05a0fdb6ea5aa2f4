"""Checks of single arguments. Each error names the argument, what it got and what it needs.

Where torch refuses the same mistake, the exception has torch's type.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from ._spec import FLOATS, Described, Layout


def tensors(name: str, arguments: Mapping[str, Any], required: Collection[str]) -> dict[str, Described]:
    """The arguments that are present, once they are floating-point tensors on the input's device."""
    present = {slot: value for slot, value in arguments.items() if value is not None or slot in required}
    for slot, value in present.items():
        if not isinstance(value, (torch.Tensor, Layout)):
            raise TypeError(f"{name}: {slot} must be a tensor, got {type(value).__name__}")
        if isinstance(value, torch.Tensor) and (value.layout != torch.strided or value.is_nested):
            raise NotImplementedError(f"{name}: {slot} must be a dense tensor, got a sparse or nested one")
        if value.dtype not in FLOATS:
            raise NotImplementedError(
                f"{name}: {slot} must be float16, bfloat16, float32 or float64, got {value.dtype}"
            )
        if value.device != (device := present["input"].device):
            raise RuntimeError(f"{name}: {slot} must be on the input's device, {device}, got {value.device}")
    return present


def shape(name: str, slot: str, tensor: Described | None, *allowed: Sequence[int]) -> None:
    if tensor is not None and not any(tuple(tensor.shape) == tuple(one) for one in allowed):
        needed = " or ".join([str(list(one)) for one in allowed])
        raise RuntimeError(f"{name}: {slot} must have shape {needed}, got {list(tensor.shape)}")


def number(name: str, argument: str, value: Any, least: float = -math.inf) -> float:
    if isinstance(value, (str, torch.Tensor)) or not (isinstance(value, (int, float)) or hasattr(value, "__float__")):
        raise TypeError(f"{name}: {argument} must be a number, got {type(value).__name__}")
    if not (value >= least and -math.inf < value < math.inf):
        bound = "" if least == -math.inf else f" and at least {least}"
        raise ValueError(f"{name}: {argument} must be finite{bound}, got {value}")
    return float(value)


def eps(name: str, value: Any, dtype: torch.dtype) -> float:
    if value is None:
        return torch.finfo(torch.float64 if dtype == torch.float64 else torch.float32).eps
    return number(name, "eps", value, least=0)


def choice(name: str, argument: str, value: Any, allowed: Sequence[Any]) -> None:
    if value not in allowed:
        raise ValueError(f"{name}: {argument} must be one of {', '.join(map(repr, allowed))}, got {value!r}")


def float_dtype(name: str, argument: str, value: Any) -> None:
    if value is not None:
        choice(name, argument, value, FLOATS)
