"""Checks a call to a norm and resolves it to a `NormSpec`. Works on tensors and on their layouts."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from . import _checks
from ._spec import NORM_INPUTS, QUANTISED_MAX, Described, NormCall, NormSpec


class _TooFewDimensions(ValueError, RuntimeError):
    """`F.rms_norm` raises one or the other, depending on torch's version."""


def _row_dims(call: NormCall, shape: Sequence[int]) -> int:
    name, wanted = call.name, call.normalized_shape
    if name not in ("rms_norm", "layer_norm"):
        if len(shape) == 0:
            raise RuntimeError(f"{name}: input must have at least 1 dimension, got shape []")
        return 1
    if not isinstance(wanted, tuple) or not all(isinstance(size, (int, torch.SymInt, torch.Tensor)) for size in wanted):
        raise TypeError(f"{name}: normalized_shape must be a sequence of ints, got {wanted!r}")
    if len(wanted) == 0:
        raise RuntimeError(f"{name}: normalized_shape must have at least 1 dimension, got []")
    if tuple(shape[-len(wanted) :]) != tuple(wanted):
        error = _TooFewDimensions if name == "rms_norm" and len(wanted) > len(shape) else RuntimeError
        raise error(f"{name}: input's shape must end in normalized_shape {list(wanted)}, got {list(shape)}")
    return len(wanted)


def _group_size(call: NormCall, row: Sequence[int]) -> int:
    size = call.group_size
    if size is None:
        return 0
    if not isinstance(size, (int, torch.SymInt)) or isinstance(size, bool):
        raise TypeError(f"{call.name}: group_size must be an int, got {type(size).__name__}")
    if size < 1 or math.prod(row) % size:
        raise ValueError(f"{call.name}: group_size must divide the row's {math.prod(row)} elements, got {size}")
    return size


def _check_scale(name: str, scale: Described | None) -> None:
    if scale is not None and (scale.dtype != torch.float32 or math.prod(scale.shape) != 1):
        raise ValueError(f"{name}: scale must be one float32 element, got {scale.dtype} of shape {list(scale.shape)}")


def _check_destinations(call: NormCall, spec: NormSpec, given: dict[str, Described]) -> None:
    """`out=` and `inplace=`. Overlap is checked when the addresses are known."""
    name, out, residual = call.name, given.get("out"), given.get("residual")
    if out is not None:
        if call.inplace and call.inplace != "residual":
            raise ValueError(f"{name}: out must be None with inplace=True, which writes into input")
        _checks.shape(name, "out", out, given["input"].shape)
        if out.dtype != spec.out_dtype:
            raise RuntimeError(f"{name}: out must have dtype {spec.out_dtype} (see out_dtype), got {out.dtype}")
    if not call.inplace:
        return
    if residual is None:
        raise ValueError(f"{name}: inplace={call.inplace!r} needs a residual to overwrite, got None")
    if residual.dtype != spec.sum_dtype:
        raise RuntimeError(
            f"{name}: in place, residual must have the sum's dtype {spec.sum_dtype}, got {residual.dtype}"
        )
    if call.inplace != "residual" and (dtype := given["input"].dtype) != spec.out_dtype:
        raise RuntimeError(f"{name}: in place, input must have the result's dtype {spec.out_dtype}, got {dtype}")


def norm_spec(call: NormCall, arguments: Sequence[Any]) -> NormSpec:
    """`arguments` holds NORM_INPUTS, then `out`."""
    name = call.name
    gated, quantised = name == "gated_rms_norm", name.endswith("_quant")
    required = ("input", "gate") if gated else ("input",)
    given = _checks.tensors(name, dict(zip((*NORM_INPUTS, "out"), arguments, strict=True)), required)
    input, residual, weight = given["input"], given.get("residual"), given.get("weight")

    dims = _row_dims(call, input.shape)
    row = input.shape[len(input.shape) - dims :]
    for slot in ("residual", "gate"):
        _checks.shape(name, slot, given.get(slot), input.shape)
    for slot in ("weight", "bias", "input_bias"):
        _checks.shape(name, slot, given.get(slot), row)
    _check_scale(name, given.get("scale"))
    _checks.choice(name, "rounding", call.rounding, ("once", "llama"))
    _checks.choice(name, "activation", call.activation, ("silu", "sigmoid"))
    _checks.choice(name, "inplace", call.inplace, (False, True, "residual"))
    _checks.float_dtype(name, "residual_dtype", call.residual_dtype)
    if quantised:
        _checks.choice(name, "dtype", call.out_dtype, tuple(QUANTISED_MAX))
    else:
        _checks.float_dtype(name, "out_dtype", call.out_dtype)
    center = "layer_norm" in name
    if center and call.eps is None:
        raise TypeError(f"{name}: eps must be a number, got None")

    sum_dtype = None
    if name.startswith("add_") or residual is not None:
        promoted = input.dtype if residual is None else torch.promote_types(input.dtype, residual.dtype)
        sum_dtype = call.residual_dtype or promoted
    source_dtype = sum_dtype or input.dtype
    normalised_dtype = product_dtype = None
    if call.rounding == "llama":
        narrower = call.out_dtype is not None and call.out_dtype.itemsize < source_dtype.itemsize
        normalised_dtype = call.out_dtype if narrower and call.out_dtype is not None else source_dtype
        product_dtype = torch.promote_types(normalised_dtype, normalised_dtype if weight is None else weight.dtype)

    spec = NormSpec(
        center=center,
        dims=dims,
        group_size=_group_size(call, row),
        eps=_checks.eps(name, call.eps, source_dtype),
        weight_offset=_checks.number(name, "weight_offset", call.weight_offset),
        out_dtype=call.out_dtype or product_dtype or source_dtype,
        sum_dtype=sum_dtype,
        normalised_dtype=normalised_dtype,
        product_dtype=product_dtype,
        gate_first=bool(call.gate_first),
        silu=gated and call.activation == "silu",
    )
    _check_destinations(call, spec, given)
    return spec
