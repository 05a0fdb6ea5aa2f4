"""The norms whose results are quantised."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._ops.norm.entry import norm
from .._ops.norm.validate import NormCall
from ._public import public


class Quantized(NamedTuple):
    """`data * scale` is about the norm's result; `amax` is that result's largest magnitude."""

    data: Tensor
    scale: Tensor
    amax: Tensor
    residual_out: Tensor | None


def _quantise(call: NormCall, arguments: dict[str, Tensor | None]) -> Quantized:
    results, given = norm(call, arguments), arguments["scale"]
    scale = results["row_scale"] if given is None else given
    return Quantized(results["out"], scale, results["amax"], results.get("residual_out"))


@public
def rms_norm_quant(
    input: Tensor,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    dtype: torch.dtype,
    scale: Tensor | None = None,
    residual: Tensor | None = None,
    weight_offset: float = 0.0,
    backend: str | None = None,
    modulation_scale: Tensor | None = None,
    modulation_shift: Tensor | None = None,
    modulation_offset: float = 1.0,
    block_size: int | None = None,
    scale_dtype: torch.dtype = torch.float32,
) -> Quantized:
    """`rms_norm(input + residual) / scale`, saturated to float8_e4m3fn, float8_e5m2 or int8. For inference.

    Without a `scale`, each row, or each run of `block_size` elements, gets the one that takes its largest
    magnitude to the dtype's maximum. `scale_dtype=torch.float8_e8m0fnu` rounds that up to a power of two.
    """
    call = NormCall(
        "rms_norm_quant",
        eps=eps,
        backend=backend,
        weight_offset=weight_offset,
        out_dtype=dtype,
        modulation_offset=modulation_offset,
        block_size=block_size,
        scale_dtype=scale_dtype,
    )
    operands = {"input": input, "residual": residual, "weight": weight, "scale": scale}
    return _quantise(call, {**operands, "modulation_scale": modulation_scale, "modulation_shift": modulation_shift})


@public
def layer_norm_quant(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    dtype: torch.dtype,
    scale: Tensor | None = None,
    residual: Tensor | None = None,
    weight_offset: float = 0.0,
    backend: str | None = None,
    modulation_scale: Tensor | None = None,
    modulation_shift: Tensor | None = None,
    modulation_offset: float = 1.0,
    block_size: int | None = None,
    scale_dtype: torch.dtype = torch.float32,
) -> Quantized:
    """Does what `rms_norm_quant` does, to `layer_norm(input + residual)`."""
    call = NormCall(
        "layer_norm_quant",
        eps=eps,
        backend=backend,
        weight_offset=weight_offset,
        out_dtype=dtype,
        modulation_offset=modulation_offset,
        block_size=block_size,
        scale_dtype=scale_dtype,
    )
    operands = {"input": input, "residual": residual, "weight": weight, "bias": bias, "scale": scale}
    return _quantise(call, {**operands, "modulation_scale": modulation_scale, "modulation_shift": modulation_shift})
