"""The norms: alone, after a residual add, and with a gate."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._core.spec import Activation, InPlace, Rounding
from .._ops.norm.entry import norm
from .._ops.norm.validate import NormCall
from ._public import OneOrSeveral, public, tensor_or_number


@public
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    bias: Tensor | None = None,
    weight_offset: float = 0.0,
    rounding: Rounding = "once",
    group_size: int | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
    memory_efficient: bool = False,
    out: Tensor | None = None,
    modulation_scale: Tensor | None = None,
    modulation_shift: Tensor | None = None,
    modulation_offset: float = 1.0,
) -> Tensor:
    """`input / sqrt(mean(input^2) + eps) * weight + bias` over the trailing dimensions, as `F.rms_norm`."""
    shape = tuple(normalized_shape) if isinstance(normalized_shape, list) else normalized_shape
    call = NormCall(
        "rms_norm",
        normalized_shape=shape,
        eps=eps,
        backend=backend,
        weight_offset=weight_offset,
        rounding=rounding,
        group_size=group_size,
        out_dtype=out_dtype,
        memory_efficient=memory_efficient,
        modulation_offset=modulation_offset,
    )
    modulation = {"modulation_scale": modulation_scale, "modulation_shift": modulation_shift}
    return norm(call, {"input": input, "weight": weight, "bias": bias, **modulation, "out": out})["out"]


@public
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    weight_offset: float = 0.0,
    rounding: Rounding = "once",
    group_size: int | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
    memory_efficient: bool = False,
    out: Tensor | None = None,
    modulation_scale: Tensor | None = None,
    modulation_shift: Tensor | None = None,
    modulation_offset: float = 1.0,
) -> Tensor:
    """`(input - mean) / sqrt(var + eps) * weight + bias` over the trailing dimensions, as `F.layer_norm`."""
    shape = tuple(normalized_shape) if isinstance(normalized_shape, list) else normalized_shape
    call = NormCall(
        "layer_norm",
        normalized_shape=shape,
        eps=eps,
        backend=backend,
        weight_offset=weight_offset,
        rounding=rounding,
        group_size=group_size,
        out_dtype=out_dtype,
        memory_efficient=memory_efficient,
        modulation_offset=modulation_offset,
    )
    modulation = {"modulation_scale": modulation_scale, "modulation_shift": modulation_shift}
    return norm(call, {"input": input, "weight": weight, "bias": bias, **modulation, "out": out})["out"]


@public
def add_rms_norm(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    bias: Tensor | None = None,
    input_bias: Tensor | None = None,
    residual_dtype: torch.dtype | None = None,
    return_residual: bool = True,
    inplace: InPlace = False,
    weight_offset: float = 0.0,
    rounding: Rounding = "once",
    group_size: int | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
    memory_efficient: bool = False,
    out: Tensor | None = None,
    modulation_scale: Tensor | None = None,
    modulation_shift: Tensor | None = None,
    modulation_offset: float = 1.0,
    input_scale: Tensor | float | None = None,
) -> OneOrSeveral:
    """`residual_out = residual + input_scale * (input + input_bias)`, then `out = rms_norm(residual_out)`.

    Returns `(out, residual_out)`, or `out` alone with `return_residual=False`. The sum is rounded to
    `residual_dtype` before the statistics. `inplace=True` overwrites `input` with `out` and `residual`
    with `residual_out`; `inplace="residual"` does only the latter.
    """
    scale, factor = tensor_or_number(input_scale)
    call = NormCall(
        "add_rms_norm",
        eps=eps,
        backend=backend,
        weight_offset=weight_offset,
        rounding=rounding,
        group_size=group_size,
        out_dtype=out_dtype,
        memory_efficient=memory_efficient,
        modulation_offset=modulation_offset,
        residual_dtype=residual_dtype,
        return_residual=return_residual,
        inplace=inplace,
        input_factor=factor,
    )
    terms = {"input": input, "residual": residual, "input_bias": input_bias, "input_scale": scale}
    modulation = {"modulation_scale": modulation_scale, "modulation_shift": modulation_shift}
    results = norm(call, {**terms, "weight": weight, "bias": bias, **modulation, "out": out})
    return (results["out"], results["residual_out"]) if return_residual else results["out"]


@public
def add_layer_norm(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    input_bias: Tensor | None = None,
    residual_dtype: torch.dtype | None = None,
    return_residual: bool = True,
    inplace: InPlace = False,
    weight_offset: float = 0.0,
    rounding: Rounding = "once",
    group_size: int | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
    memory_efficient: bool = False,
    out: Tensor | None = None,
    modulation_scale: Tensor | None = None,
    modulation_shift: Tensor | None = None,
    modulation_offset: float = 1.0,
    input_scale: Tensor | float | None = None,
) -> OneOrSeveral:
    """Does what `add_rms_norm` does, with `out = layer_norm(residual_out)`."""
    scale, factor = tensor_or_number(input_scale)
    call = NormCall(
        "add_layer_norm",
        eps=eps,
        backend=backend,
        weight_offset=weight_offset,
        rounding=rounding,
        group_size=group_size,
        out_dtype=out_dtype,
        memory_efficient=memory_efficient,
        modulation_offset=modulation_offset,
        residual_dtype=residual_dtype,
        return_residual=return_residual,
        inplace=inplace,
        input_factor=factor,
    )
    terms = {"input": input, "residual": residual, "input_bias": input_bias, "input_scale": scale}
    modulation = {"modulation_scale": modulation_scale, "modulation_shift": modulation_shift}
    results = norm(call, {**terms, "weight": weight, "bias": bias, **modulation, "out": out})
    return (results["out"], results["residual_out"]) if return_residual else results["out"]


@public
def gated_rms_norm(
    input: Tensor,
    gate: Tensor,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    gate_first: bool = False,
    activation: Activation = "silu",
    weight_offset: float = 0.0,
    rounding: Rounding = "once",
    group_size: int | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
    memory_efficient: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """`rms_norm(input) * activation(gate)`, or `rms_norm(input * activation(gate))` with `gate_first`."""
    call = NormCall(
        "gated_rms_norm",
        eps=eps,
        backend=backend,
        weight_offset=weight_offset,
        rounding=rounding,
        group_size=group_size,
        out_dtype=out_dtype,
        memory_efficient=memory_efficient,
        gate_first=gate_first,
        activation=activation,
    )
    return norm(call, {"input": input, "gate": gate, "weight": weight, "out": out})["out"]
