"""vLLM's plugin: offers `xpunorm` as a provider of two of its IR ops. It is used only where a priority list names it.

vLLM holds an implementation, and its test of arguments, to the very signature of the op.
"""

import importlib
import logging

import torch
from torch import Tensor

from .. import functional
from .._core.rows import MAX_WIDTH

PROVIDER = "xpunorm"
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def rms_norm(x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None) -> Tensor:
    return functional.rms_norm(x, (x.shape[-1],), weight, epsilon)


def fused_add_rms_norm(
    x: Tensor, x_residual: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> tuple[Tensor, Tensor]:
    return functional.add_rms_norm(x, x_residual, weight, epsilon, residual_dtype=x.dtype)


def _takes_norm(x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None) -> bool:
    """Whether our op takes this call. It never reads the batch size, which would tie a compiled graph to that.

    vLLM's own op rounds to the weight's dtype, so with a narrower weight ours would not agree with it.
    """
    if variance_size is not None or x.dtype not in _DTYPES or x.ndim == 0 or x.shape[-1] > MAX_WIDTH:
        return False
    return weight is None or (weight.dtype in (x.dtype, torch.float32) and weight.shape == x.shape[-1:])


def _takes_sum(
    x: Tensor, x_residual: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> bool:
    is_alike = x_residual.dtype in _DTYPES and x_residual.ndim == x.ndim and x_residual.shape[-1:] == x.shape[-1:]
    return is_alike and _takes_norm(x, weight, epsilon, variance_size)


def register() -> None:
    """Offers our implementations to vLLM, which calls this in each of its processes, and may do so twice."""
    try:
        ops = importlib.import_module("vllm.ir.ops")
        for implementation, takes in ((rms_norm, _takes_norm), (fused_add_rms_norm, _takes_sum)):
            if PROVIDER not in (op := getattr(ops, implementation.__name__)).impls:
                op.register_impl(PROVIDER, supports_args=takes)(implementation)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        logging.getLogger(__name__).warning(
            "xpunorm cannot serve this vLLM, which lacks the IR ops rms_norm and fused_add_rms_norm of 0.33: %s", error
        )
