"""The quantised outputs in torch ops."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._core.dtypes import QUANTISED_MAX
from ..._core.layout import Tensors
from ..._core.spec import NormSpec

_BIAS = 127  # of an exponent, in float32 and in float8_e8m0fnu


def _power_of_two(largest: Tensor, limit: float) -> Tensor:
    """Rounds `largest / limit` up to a power of two, as float8_e8m0fnu. A quotient or a logarithm would be inexact."""
    (mantissa, exponent), (limit_mantissa, limit_exponent) = torch.frexp(largest), math.frexp(limit)
    biased = (exponent + (mantissa > limit_mantissa) + (_BIAS - limit_exponent)).clamp(min=0)
    biased = torch.where(largest == 0, _BIAS, torch.where(largest.isinf(), 254, biased))
    return torch.where(largest.isnan(), 255, biased).to(torch.uint8).view(torch.float8_e8m0fnu)


def _in_blocks(y: Tensor, size: int) -> Tensor:
    """Reshapes it to (..., blocks, size), with zeros after a last block that is short."""
    if not size:
        return y.unsqueeze(-2)
    size = max(1, min(size, y.shape[-1]))
    blocks = (y.shape[-1] + size - 1) // size
    return F.pad(y, (0, blocks * size - y.shape[-1])).unflatten(-1, (blocks, size))


def quantise(spec: NormSpec, y: Tensor, scale: Tensor | None) -> Tensors:
    blocks, limit = _in_blocks(y.float(), spec.block_size), QUANTISED_MAX[spec.out_dtype]
    largest = blocks.abs().amax(-1) if blocks.shape[-1] else blocks.new_zeros(blocks.shape[:-1])
    results = {"amax": largest.amax() if largest.numel() else largest.new_zeros(())}
    if scale is not None:
        blocks = blocks / scale.reshape(())
    else:
        if spec.scale_dtype is not None:
            results["row_scale"] = _power_of_two(largest, limit)
        else:
            smallest = torch.finfo(torch.float32).tiny
            results["row_scale"] = torch.where(largest == 0, 1.0, (largest / limit).clamp(min=smallest))
        blocks = blocks / results["row_scale"].float().unsqueeze(-1)
    y = blocks.flatten(-2)[..., : y.shape[-1]]
    y = y.nan_to_num(0.0).round().clamp(-128, limit) if spec.out_dtype == torch.int8 else y.clamp(-limit, limit)
    return results | {"out": y.to(spec.out_dtype)}
