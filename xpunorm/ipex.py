"""The norms of `ipex.llm.functional` and `ipex.llm.modules`, with IPEX's signatures.

Replace `from intel_extension_for_pytorch.llm.functional import ...` with `from xpunorm.ipex import ...`.
Code that writes `ipex.llm.functional.rms_norm(...)` needs only `import xpunorm.ipex as ipex`.
"""

import sys as _sys
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from . import functional as _ours

__all__ = [
    "FastLayerNorm",
    "RMSNorm",
    "add_layer_norm",
    "add_rms_norm",
    "fast_layer_norm",
    "functional",
    "llm",
    "modules",
    "rms_norm",
]

llm = functional = modules = _sys.modules[__name__]


def rms_norm(hidden_states: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Returns the RMSNorm over the last dimension."""
    return _ours.rms_norm(hidden_states, getattr(hidden_states, "shape", ())[-1:], weight, eps)


def fast_layer_norm(
    hidden_states: Tensor, normalized_shape: int | Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    """Returns the LayerNorm over `normalized_shape`."""
    shape = (normalized_shape,) if isinstance(normalized_shape, int) else normalized_shape
    return _ours.layer_norm(hidden_states, shape, weight, bias, eps)


def _add_norm(
    norm: Callable[..., Tensor],
    residual: Tensor | None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    add_back: bool,
) -> Tensor:
    options = {"bias": bias, "eps": eps, "out_dtype": getattr(x, "dtype", None)}
    if not add_back or residual is None:
        return norm(x, residual, weight, **options, return_residual=False)
    options["residual_dtype"] = getattr(residual, "dtype", None)
    if torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in (residual, x, weight, bias)):
        # A module's weight needs a gradient unless told otherwise, and IPEX code need not have said.
        out, total = norm(x, residual, weight, **options)
        residual.copy_(total)
        return out
    return norm(x, residual, weight, **options, return_residual=False, inplace="residual")


def add_rms_norm(
    residual: Tensor | None, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, add_back: bool = False
) -> Tensor:
    """Returns the RMSNorm of `residual + x`, plus `bias`. `add_back` writes the sum into `residual`, never into `x`."""
    return _add_norm(_ours.add_rms_norm, residual, x, weight, bias, eps, add_back)


def add_layer_norm(
    residual: Tensor | None, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, add_back: bool = False
) -> Tensor:
    """Does what `add_rms_norm` does, with LayerNorm."""
    return _add_norm(_ours.add_layer_norm, residual, x, weight, bias, eps, add_back)


class RMSNorm(torch.nn.Module):
    """A `weight` that is given is used as it is; without one, a parameter of ones is made."""

    apply_function = staticmethod(rms_norm)

    def __init__(self, hidden_size: int, eps: float = 1e-6, weight: Tensor | None = None) -> None:
        super().__init__()
        self.eps = eps
        self.weight = torch.nn.Parameter(torch.ones(hidden_size)) if weight is None else weight

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


class FastLayerNorm(torch.nn.Module):
    """A LayerNorm module that uses `weight` and `bias` as they are given."""

    apply_function = staticmethod(fast_layer_norm)

    def __init__(
        self, normalized_shape: int | Sequence[int], eps: float, weight: Tensor | None, bias: Tensor | None = None
    ) -> None:
        super().__init__()
        self.normalized_shape, self.eps, self.weight, self.bias = normalized_shape, eps, weight, bias

    def forward(self, hidden_states: Tensor) -> Tensor:
        return fast_layer_norm(hidden_states, self.normalized_shape, self.weight, self.bias, self.eps)
