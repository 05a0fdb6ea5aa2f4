"""A quantised weight's formula in torch ops."""

import torch

from ..._core.layout import Tensors
from ..._core.spec import DequantiseSpec


def _codes(data: torch.Tensor, high_first: bool) -> tuple[torch.Tensor, int]:
    """Returns the weight's codes, one to an element, and their default zero point."""
    if data.dtype == torch.uint8:
        return torch.stack([data >> 4, data & 15] if high_first else [data & 15, data >> 4], -1).flatten(1), 8
    if data.dtype == torch.int32:
        return torch.stack([data >> shift & 255 for shift in (0, 8, 16, 24)], -1).flatten(1), 128
    return data, 0


def dequantise(spec: DequantiseSpec, tensors: Tensors) -> Tensors:
    """Computes `(data - zero_point) * scale`, or `codebook[data] * scale`, rounded once."""
    data, scale, zero_point = tensors["weight0"], tensors["scale0"], tensors.get("zero_point0")
    real = torch.promote_types(torch.promote_types(spec.out_dtype, scale.dtype), torch.float32)
    codes, middle = _codes(data, spec.high_first)
    values = tensors["codebook0"].to(real)[codes.int()] if "codebook0" in tensors else codes.to(real)
    values = values.unflatten(1, (scale.shape[1], values.shape[1] // scale.shape[1]))
    if zero_point is not None or (middle and "codebook0" not in tensors):
        values = values - (middle if zero_point is None else zero_point.to(real).unsqueeze(-1))
    return {"out0": (values * scale.to(real).unsqueeze(-1)).flatten(1).to(spec.out_dtype)}
