"""A quantised weight's formula in torch ops."""

import torch

from ..._core.layout import Tensors
from ..._core.spec import DequantiseSpec


def dequantise(spec: DequantiseSpec, tensors: Tensors) -> Tensors:
    """Computes `(data - zero_point) * scale`, rounded once."""
    data, scale, zero_point = tensors["weight0"], tensors["scale0"], tensors.get("zero_point0")
    real = torch.promote_types(torch.promote_types(spec.out_dtype, scale.dtype), torch.float32)
    packed = data.dtype == torch.uint8
    values = (torch.stack([data & 15, data >> 4], -1).flatten(1) if packed else data).to(real)
    values = values.unflatten(1, (scale.shape[1], values.shape[1] // scale.shape[1]))
    if zero_point is not None or packed:
        values = values - (8 if zero_point is None else zero_point.to(real).unsqueeze(-1))
    return {"out0": (values * scale.to(real).unsqueeze(-1)).flatten(1).to(spec.out_dtype)}
