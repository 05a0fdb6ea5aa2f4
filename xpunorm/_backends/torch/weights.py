"""A quantised weight's formula in torch ops."""

import torch
from torch import Tensor


def dequantise(data: Tensor, scale: Tensor, zero_point: Tensor | None, dtype: torch.dtype) -> Tensor:
    """(data - zero_point) * scale, with one rounding."""
    real = torch.promote_types(torch.promote_types(dtype, scale.dtype), torch.float32)
    packed = data.dtype == torch.uint8
    values = (torch.stack([data & 15, data >> 4], -1).flatten(1) if packed else data).to(real)
    values = values.unflatten(1, (scale.shape[1], values.shape[1] // scale.shape[1]))
    if zero_point is not None or packed:
        values = values - (8 if zero_point is None else zero_point.to(real).unsqueeze(-1))
    return (values * scale.to(real).unsqueeze(-1)).flatten(1).to(dtype)
