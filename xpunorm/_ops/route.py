"""Decides between the two routes to a kernel.

An empty registered op costs about as much host time as torch's whole norm. So plain eager calls go
from a cached plan straight to the launch, and the registered op serves whatever traces, transforms
or subclasses.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import Parameter

from .._spec import ALIGNMENT, Layout

# For each tensor, the fields of its Layout or None. Plain tuples, because this is built on every call.
Signature = tuple[Any, ...]

_PLAIN = (Tensor, Parameter)
_is_compiling = torch.compiler.is_compiling
_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_function_mode = torch._C._is_torch_function_mode_enabled
_has_func_transform = torch._C._are_functorch_transforms_active
_jit_tracing = torch._C._get_tracing_state


def signature(tensors: Iterable[Tensor | None]) -> Signature:
    return tuple(
        [None if t is None else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % ALIGNMENT) for t in tensors]
    )


def plain_signature(tensors: Sequence[Any]) -> Signature | None:
    """`signature`, or None unless the tensors are ordinary and nothing is watching."""
    if (
        _is_compiling()
        or _dispatch_modes()
        or _has_function_mode()
        or _has_func_transform()
        or _jit_tracing()
        or forward_ad._current_level >= 0
    ):
        return None
    fields: list[Any] = []
    try:
        for t in tensors:
            if t is None:
                fields.append(None)
            elif type(t) in _PLAIN and ((address := t.data_ptr()) or not t.is_meta):
                fields.append((t.shape, t.stride(), t.dtype, t.device, address % ALIGNMENT))
            else:
                return None
    except RuntimeError:  # sparse or nested, which validation reports
        return None
    return tuple(fields)


def is_transformed() -> bool:
    """Under `torch.func` or forward-mode AD, which only torch's own ops support."""
    return _has_func_transform() or forward_ad._current_level >= 0


def layouts(fields: Signature) -> list[Layout | None]:
    return [None if each is None else Layout(tuple(each[0]), *each[1:]) for each in fields]


def by_slot(slots: Sequence[str], values: Iterable[Any]) -> dict[str, Any]:
    return {slot: value for slot, value in zip(slots, values, strict=False) if value is not None}


def needs_grad(tensors: Iterable[Tensor | None]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False
