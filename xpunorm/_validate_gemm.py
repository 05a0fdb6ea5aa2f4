"""Checks a call to a GEMM op and resolves it to a `GemmSpec`. Works on tensors and on their layouts."""

from collections.abc import Sequence
from typing import Any

import torch

from . import _checks
from ._spec import Described, GemmCall, GemmSpec


def _check_operands(name: str, given: dict[str, Described], labels: Sequence[str], autocast: bool) -> None:
    input, first = given["input"], given[labels[0]]
    batched = name == "linear_rms_norm" and len(first.shape) == 3
    if len(input.shape) == 0 or (batched and len(input.shape) != 3):
        needed = "3 dimensions, as weight has" if batched else "at least 1 dimension"
        raise RuntimeError(f"{name}: input must have {needed}, got shape {list(input.shape)}")
    # Under autocast, the input of a norm stays as wide as it came.
    dtype = first.dtype if autocast and name == "rms_norm_linear" and input.dtype != torch.float64 else input.dtype
    batch = tuple(input.shape[:1]) if batched else ()
    for label in labels:
        weight, bias_label = given[label], label.replace("weight", "bias")
        if len(weight.shape) != len(batch) + 2:
            raise RuntimeError(f"{name}: {label} must have shape (out, in), got {list(weight.shape)}")
        n = weight.shape[-2]
        _checks.shape(name, label, weight, (*batch, n, input.shape[-1]))
        _checks.shape(name, bias_label, given.get(bias_label), *([(n,), (*batch, n)] if batched else [(n,)]))
        for slot in (label, bias_label):
            if slot in given and given[slot].dtype != dtype:
                raise RuntimeError(f"{name}: {slot} must have the input's dtype, {dtype}, got {given[slot].dtype}")
    if name == "rms_norm_linear":
        _checks.shape(name, "norm_weight", given.get("norm_weight"), input.shape[-1:])
    else:
        _checks.shape(name, "norm_weight", given.get("norm_weight"), *([(n,), (*batch, n)] if batched else [(n,)]))
        _checks.shape(name, "residual", given.get("residual"), (*input.shape[:-1], n))


def gemm_spec(call: GemmCall, arguments: Sequence[Any], autocast: bool) -> GemmSpec:
    """`arguments` holds input, norm_weight and residual, then the weights, then as many biases."""
    name, count = call.name, (len(arguments) - 3) // 2
    labels = ["weight"] if count == 1 else [f"weight[{index}]" for index in range(count)]
    slots = ["input", "norm_weight", "residual", *labels, *[label.replace("weight", "bias") for label in labels]]
    given = _checks.tensors(name, dict(zip(slots, arguments, strict=True)), ["input", *labels])
    _check_operands(name, given, labels, autocast)
    _checks.choice(name, "fuse", call.fuse, (None, True, False))
    _checks.float_dtype(name, "out_dtype", call.out_dtype)
    _checks.float_dtype(name, "residual_dtype", call.residual_dtype)

    dtype = given[labels[0]].dtype
    if "residual" in given:
        dtype = torch.promote_types(dtype, given["residual"].dtype)
    dtype = call.residual_dtype or dtype
    return GemmSpec(
        eps=_checks.eps(name, call.eps, dtype),
        weight_offset=_checks.number(name, "weight_offset", call.weight_offset),
        out_dtype=call.out_dtype or dtype,
        alpha=_checks.number(name, "alpha", call.alpha),
        beta=_checks.number(name, "beta", call.beta),
        sum_dtype=dtype if name == "linear_rms_norm" else None,
    )
