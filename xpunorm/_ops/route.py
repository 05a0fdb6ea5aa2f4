"""Decides between the two routes to a kernel.

An empty registered op costs about as much host time as torch's whole norm. So plain eager calls go
straight to a cached program, and the traced ops serve whatever traces, transforms or subclasses.
"""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import Parameter

from .. import _compat
from .._compat import is_intercepted
from .._core.layout import Tensors
from .._runtime import selection

Arguments = Mapping[str, Tensor | None]  # as a user gave them, so they may be anything
_PLAIN = (Tensor, Parameter)
_is_grad_enabled = torch.is_grad_enabled


def plain(arguments: Arguments) -> Tensors | None:
    """The tensors that are present, if the call can take the eager route. See also `has_memory`."""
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
    """Meta and nested tensors are of the plain type too. No program matches one, so this is asked on a miss."""
    return not any(tensor.is_meta or tensor.is_nested for tensor in tensors.values())


def present(arguments: Arguments) -> Tensors:
    return {name: tensor for name, tensor in arguments.items() if tensor is not None}


def needs_grad(tensors: Tensors) -> bool:
    if _is_grad_enabled():
        for tensor in tensors.values():
            if tensor.requires_grad:
                return True
    return False


def keeps_for_backward(training: bool) -> bool:
    """`torch.jit.trace` runs a second time with gradients off, and insists on the same graph."""
    return training or torch.jit.is_tracing()


def needs_torch_ops(op: str, backend: str | None) -> bool:
    """`torch.func`, forward-mode AD and ONNX know only torch's own ops."""
    if not _compat.is_transformed():
        return _compat.is_exporting_to_onnx()
    if (named := selection.requested(backend)) not in (None, "torch"):
        raise RuntimeError(f"{op}: torch.func and forward-mode AD need the torch backend, got {named!r}")
    return True
