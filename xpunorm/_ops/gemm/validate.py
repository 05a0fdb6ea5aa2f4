"""Checks a call of a GEMM op and resolves it to a `GemmSpec`, or checks tensors against an earlier spec."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ... import _compat
from ..._core.dtypes import FLOATS
from ..._core.layout import Tensors
from ..._core.results import in_features
from ..._core.spec import DequantiseSpec, GemmSpec, is_high_first
from ..._schema.formats import CODEBOOK_SIZE, VALUES_PER_ELEMENT, WHOLE_ZERO_POINTS
from ..._schema.operands import MAX_WEIGHTS, Product, products_in
from ..._schema.ops import ADD_NORM_LINEAR, GLU_ACTIVATIONS, LINEAR, LINEAR_NORM
from .. import checks, route
from ..family import Arguments

_QUANTISED = tuple(getattr(torch, name) for name in VALUES_PER_ELEMENT)
_ZERO_POINTS = (*FLOATS, *(getattr(torch, name) for name in WHOLE_ZERO_POINTS))
_PACKINGS = {
    torch.uint8: "has two values to a byte, so it must be half as wide as the input",
    torch.int32: "has four 8-bit values to a word, so it must be a quarter as wide as the input",
}
_LABELS = {f"{place}_{name}": name for place in ("input", "output") for name in ("residual", "norm_weight")}


class GemmCall(NamedTuple):
    """The arguments of a public GEMM function that are not tensors, as given and unchecked."""

    op: str
    eps: float | None
    weight_offset: float
    out_dtype: torch.dtype | None
    fuse: bool | None
    backend: str | None
    autocast: torch.dtype | None  # what autocast casts to on the input's device, if it is on
    residual_dtype: torch.dtype | None = None
    glu: str | None = None
    alpha: float = 1.0
    beta: float = 1.0
    return_residual: bool = False
    high_first: int = 0  # as in `GemmSpec`


def _check_types(op: str, arguments: Arguments, required: list[str]) -> dict[str, str]:
    """Checks that each argument is a tensor of a dtype that its place takes. Returns what the user calls each."""
    products, labels, dtypes = products_in(arguments), dict(_LABELS), {}
    for index, each in enumerate(products):
        weight, bias = (f"{name}[{index}]" if len(products) > 1 else name for name in ("weight", "bias"))
        labels.update({each.weight: weight, each.bias: bias})
        required = [*required, each.weight]
        if each.scale in arguments:
            labels.update({each.weight: f"{weight}.data", each.scale: f"{weight}.scale"})
            labels.update({each.zero_point: f"{weight}.zero_point", each.codebook: f"{weight}.codebook"})
            dtypes.update({each.weight: _QUANTISED, each.zero_point: _ZERO_POINTS})
            required.append(each.scale)
    checks.tensors(op, arguments, required, labels, dtypes)
    return labels


def no_gradient(op: str, parts: Sequence[object]) -> None:
    if torch.is_grad_enabled() and any(isinstance(part, Tensor) and part.requires_grad for part in parts):
        raise RuntimeError(f"{op}: a quantised weight has no gradient, and this one requires it; detach it")


def _check_codes(op: str, tensors: Tensors, names: Product, labels: dict[str, str], high_first: bool) -> None:
    """Checks what only a 4-bit weight may have."""
    dtype, has_codebook = tensors[names.weight].dtype, names.codebook in tensors
    if dtype != torch.uint8 and (has_codebook or high_first):
        needed = f"needs 4-bit data, which is uint8, and {labels[names.weight]} is {dtype}"
        raise RuntimeError(f"{op}: {labels[names.codebook] if has_codebook else 'high_first'} {needed}")
    if has_codebook:
        if names.zero_point in tensors:
            raise RuntimeError(f"{op}: {labels[names.codebook]} goes with no zero point, and this weight has both")
        checks.shape(op, labels[names.codebook], tensors[names.codebook], (CODEBOOK_SIZE,))


def _check_weight(op: str, tensors: Tensors, names: Product, labels: dict[str, str], rank: int) -> None:
    weight, scale = tensors[names.weight], tensors.get(names.scale)
    if weight.ndim != rank:
        raise RuntimeError(f"{op}: {labels[names.weight]} must have shape (out, in), got {list(weight.shape)}")
    if scale is not None:
        n, k, label = weight.shape[0], in_features(weight), labels[names.scale]
        if scale.ndim != 2 or scale.shape[0] != n or scale.shape[1] == 0:
            raise RuntimeError(f"{op}: {label} must have shape ({n}, groups), got {list(scale.shape)}")
        if k % scale.shape[1]:
            raise RuntimeError(f"{op}: the {scale.shape[1]} groups of {label} must divide in_features, {k}")
        checks.shape(op, labels[names.zero_point], tensors.get(names.zero_point), scale.shape)


def quantised_weight(spec: DequantiseSpec, tensors: Tensors) -> None:
    op = "the backward of a GEMM, whose saved tensors must stay as the forward left them"
    names, labels = products_in(tensors)[0], _check_types(op, tensors, ["weight0", "scale0"])
    _check_codes(op, tensors, names, labels, spec.high_first)
    _check_weight(op, tensors, names, labels, 2)


def _check_operands(op: str, spec: GemmSpec, tensors: Tensors, labels: dict[str, str], are_cast: bool) -> None:
    """Checks shapes and dtypes. The weights and biases may have any dtype unless they `are_cast` already."""
    products, input, first = products_in(tensors), tensors["input"], tensors["weight0"]
    batched = first.ndim == 3 and spec.output_norm and not spec.input_norm and "scale0" not in tensors
    if input.ndim == 0 or (batched and input.ndim != 3):
        needed = "3 dimensions, as weight has" if batched else "at least 1 dimension"
        raise RuntimeError(f"{op}: input must have {needed}, got shape {list(input.shape)}")
    batch, k = tuple(input.shape[:1]) if batched else (), input.shape[-1]
    vectors = {"input_norm_weight": k}
    for index, each in enumerate(products):
        _check_codes(op, tensors, each, labels, is_high_first(spec, index))
        _check_weight(op, tensors, each, labels, len(batch) + 2)
        weight, label = tensors[each.weight], labels[each.weight]
        if weight.dtype not in _PACKINGS:
            checks.shape(op, label, weight, (*batch, weight.shape[-2], k))
        elif in_features(weight) != k:
            raise RuntimeError(f"{op}: {label} {_PACKINGS[weight.dtype]}, {k}, got shape {list(weight.shape)}")
        vectors[each.bias] = weight.shape[-2]
        for name in (each.bias,) if each.scale in tensors else (each.weight, each.bias):
            if are_cast and name in tensors and (dtype := tensors[name].dtype) != spec.operand_dtype:
                raise RuntimeError(
                    f"{op}: {labels[name]} must have the input's dtype, {spec.operand_dtype}, got {dtype}"
                )
    sizes = [tensors[each.weight].shape[0] for each in products]
    if spec.glu and (len(sizes) != 2 or sizes[0] != sizes[1]):
        raise RuntimeError(f"{op}: with glu there must be two weights of one shape, got out_features {sizes}")
    for name, size in {**vectors, "output_norm_weight": first.shape[-2]}.items():
        checks.shape(op, labels[name], tensors.get(name), *([(size,), (*batch, size)] if batched else [(size,)]))
    checks.shape(op, "residual", tensors.get("input_residual"), input.shape)
    checks.shape(op, "residual", tensors.get("output_residual"), (*input.shape[:-1], first.shape[-2]))


def forward(spec: GemmSpec, tensors: Tensors) -> None:
    """Checks tensors against a spec that a trace made from other tensors."""
    labels, count = _check_types(spec.op, tensors, ["input", "weight0"]), len(products_in(tensors))
    if not spec.input_norm and (dtype := tensors["input"].dtype) != spec.operand_dtype:
        raise RuntimeError(f"{spec.op}: input must have dtype {spec.operand_dtype}, as when it was traced, got {dtype}")
    if count > (2 if spec.glu else 1 if spec.output_norm or "output_residual" in tensors else MAX_WEIGHTS):
        raise RuntimeError(f"{spec.op}: one call cannot take {count} weights with {spec}")
    _check_operands(spec.op, spec, tensors, labels, are_cast=True)


def resolve(call: GemmCall, arguments: Arguments, are_cast: bool = True) -> GemmSpec:
    """Checks the call, and returns its spec. `are_cast` is False if the weights are yet to be cast by autocast."""
    op, norm_is_last, tensors = call.op, call.op == LINEAR_NORM, route.present(arguments)
    labels = _check_types(op, arguments, ["input"])
    checks.backend_for_call(op, call.backend)
    checks.choice(op, "glu", call.glu, (None, *GLU_ACTIVATIONS))
    checks.choice(op, "fuse", call.fuse, (None, True, False))
    checks.float_dtype(op, "out_dtype", call.out_dtype)
    checks.float_dtype(op, "residual_dtype", call.residual_dtype)
    if call.fuse and _compat.is_transformed():
        raise RuntimeError(f"{op}: torch.func and forward-mode AD need fuse=None or False, got True")
    input, keeps = tensors["input"], route.keeps_for_backward(tensors)
    dtype = input.dtype if call.autocast is None or input.dtype == torch.float64 else call.autocast
    residual = tensors.get("output_residual" if norm_is_last else "input_residual", input)
    sum_dtype = call.residual_dtype or torch.promote_types(input.dtype, residual.dtype)
    spec = GemmSpec(
        eps=checks.eps(op, call.eps, sum_dtype),
        out_dtype=call.out_dtype or (sum_dtype if norm_is_last else dtype),
        operand_dtype=dtype,
        weight_offset=checks.number(op, "weight_offset", call.weight_offset),
        input_sum_dtype=sum_dtype if op == ADD_NORM_LINEAR else None,
        input_norm=op not in (LINEAR, LINEAR_NORM),
        alpha=checks.number(op, "alpha", call.alpha),
        glu=call.glu,
        beta=checks.number(op, "beta", call.beta),
        output_sum_dtype=sum_dtype if norm_is_last and (call.return_residual or keeps) else None,
        output_norm=norm_is_last,
        trainable=keeps if norm_is_last else call.glu is None,  # a norm before the product is simply run again
        fuse=call.fuse,
        high_first=call.high_first,
    )
    _check_operands(op, spec, tensors, labels, are_cast or call.autocast is None)
    return spec
