"""Questions about a call's tensors and torch's modes, which decide the route that it takes."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import Parameter

from .._compat import is_intercepted
from .._core.layout import Tensors
from .._schema.operands import DESTINATIONS
from .family import Arguments

_PLAIN = (Tensor, Parameter)
_is_grad_enabled = torch.is_grad_enabled


def plain(arguments: Arguments) -> Tensors | None:
    """Returns the tensors that are present, or None if one is of a subclass or something is tracing."""
    if is_intercepted():
        return None
    tensors = {}
    for name, tensor in arguments.items():
        if tensor is not None:
            if type(tensor) not in _PLAIN:
                return None
            tensors[name] = tensor
    return tensors


def has_memory(tensors: Tensors) -> bool:
    """Whether none is a meta, a nested or a sparse tensor. Those have the plain type too, and match no program."""
    return not any(each.is_meta or each.is_nested or each.layout != torch.strided for each in tensors.values())


def present(arguments: Arguments) -> Tensors:
    return {name: tensor for name, tensor in arguments.items() if isinstance(tensor, Tensor)}


def needs_grad(tensors: Tensors) -> bool:
    if _is_grad_enabled():
        for tensor in tensors.values():
            if tensor.requires_grad:
                return True
    return False


def keeps_for_backward(tensors: Tensors) -> bool:
    """Whether a backward may follow. `torch.jit.trace` runs again with gradients off, and insists on the same graph."""
    return needs_grad(tensors) or torch.jit.is_tracing()


def unwrapped(tensors: Tensors, unwrap: Callable[[str, Tensor], Tensor]) -> Tensors:
    """Unwraps each tensor. A destination that is one of the inputs, as when writing in place, stays that input."""
    inner: Tensors = {}
    for name, tensor in tensors.items():
        same = [inner[other] for other in inner if name in DESTINATIONS and tensors[other] is tensor]
        inner[name] = same[0] if same else unwrap(name, tensor)
    return inner
