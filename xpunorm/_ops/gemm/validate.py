"""Checks a call to a GEMM op, and resolves it to a `GemmSpec`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._core.dtypes import FLOATS
from ..._core.layout import Tensors
from ..._core.spec import GemmSpec
from ..._core.weights import in_features
from ..._schema.formats import QUANTISED_WEIGHTS, WHOLE_ZERO_POINTS
from ..._schema.operands import Product, product
from ..._schema.ops import GLU_ACTIVATIONS, NORM_FIRST, NORM_LAST
from .. import checks
from ..route import Arguments
from .call import GemmCall

_QUANTISED = tuple(getattr(torch, name) for name in QUANTISED_WEIGHTS)
_ZERO_POINTS = (*FLOATS, *(getattr(torch, name) for name in WHOLE_ZERO_POINTS))


def _products(tensors: Arguments) -> list[Product]:
    """The names of each weight and its bias. There may be more than one launch takes."""
    return [each for each in [product(index) for index in range(len(tensors))] if each.weight in tensors]


def _labels(products: list[Product], tensors: Arguments) -> dict[str, str]:
    """What the user calls each weight and bias, and the parts of a quantised weight."""
    labels = {}
    for index, each in enumerate(products):
        suffix = f"[{index}]" if len(products) > 1 else ""
        labels.update({each.weight: f"weight{suffix}", each.bias: f"bias{suffix}"})
        if each.scale in tensors:
            labels[each.weight] = f"weight{suffix}.data"
            labels.update({each.scale: f"weight{suffix}.scale", each.zero_point: f"weight{suffix}.zero_point"})
    return labels


def _tensors(op: str, arguments: Arguments, required: list[str]) -> Tensors:
    """Those that are present, once each is a tensor of a dtype that its place takes."""
    products = _products(arguments)
    labels, dtypes = _labels(products, arguments), {}
    for each in products:
        required = [*required, labels[each.weight]]
        if each.scale in arguments:
            required.append(labels[each.scale])
            dtypes.update({labels[each.weight]: _QUANTISED, labels[each.zero_point]: _ZERO_POINTS})
    checks.tensors(op, {labels.get(name, name): value for name, value in arguments.items()}, required, dtypes)
    return {name: tensor for name, tensor in arguments.items() if tensor is not None}


def no_gradient(op: str, parts: Sequence[object]) -> None:
    if torch.is_grad_enabled() and any(isinstance(part, Tensor) and part.requires_grad for part in parts):
        raise RuntimeError(f"{op}: a quantised weight has no gradient, and this one requires it; detach it")


def _groups(op: str, tensors: Tensors, each: Product, labels: dict[str, str]) -> None:
    data, scale = tensors[each.weight], tensors[each.scale]
    n, k = data.shape[0], in_features(data.dtype, data.shape[1])
    if scale.ndim != 2 or scale.shape[0] != n or scale.shape[1] == 0:
        raise RuntimeError(f"{op}: {labels[each.scale]} must have shape ({n}, groups), got {list(scale.shape)}")
    if k % scale.shape[1]:
        raise RuntimeError(f"{op}: the {scale.shape[1]} groups of {labels[each.scale]} must divide in_features, {k}")
    checks.shape(op, labels[each.zero_point], tensors.get(each.zero_point), scale.shape)


def lone_weight(tensors: Tensors) -> None:
    """As a backward dequantises it."""
    op = "the backward of a GEMM, whose saved tensors must stay as the forward left them"
    _tensors(op, tensors, [])
    if tensors["weight0"].ndim != 2:
        raise RuntimeError(f"{op}: weight.data must have 2 dimensions, got shape {list(tensors['weight0'].shape)}")
    _groups(op, tensors, product(0), _labels([product(0)], tensors))


def operand_dtype(input: Tensor, autocast: torch.dtype | None) -> torch.dtype:
    return input.dtype if autocast is None or input.dtype == torch.float64 else autocast


def _operands(op: str, tensors: Tensors, dtype: torch.dtype | None, gated: bool) -> None:
    """`dtype` is that of the weights and biases, unless autocast is yet to give them one."""
    products, input, first = _products(tensors), tensors["input"], tensors["weight0"]
    labels, norm_first = _labels(products, tensors), op != NORM_LAST
    batched = not norm_first and first.ndim == 3
    if input.ndim == 0 or (batched and input.ndim != 3):
        needed = "3 dimensions, as weight has" if batched else "at least 1 dimension"
        raise RuntimeError(f"{op}: input must have {needed}, got shape {list(input.shape)}")
    batch = tuple(input.shape[:1]) if batched else ()

    def check_vector(name: str, size: int) -> None:
        checks.shape(
            op, labels.get(name, name), tensors.get(name), *([(size,), (*batch, size)] if batched else [(size,)])
        )

    for each in products:
        weight = tensors[each.weight]
        if weight.ndim != len(batch) + 2:
            raise RuntimeError(f"{op}: {labels[each.weight]} must have shape (out, in), got {list(weight.shape)}")
        if weight.dtype != torch.uint8:
            checks.shape(op, labels[each.weight], weight, (*batch, weight.shape[-2], input.shape[-1]))
        elif 2 * weight.shape[1] != input.shape[-1]:
            raise RuntimeError(
                f"{op}: {labels[each.weight]} has two values to a byte, so it must be half as wide as the input, "
                f"{input.shape[-1]}, got shape {list(weight.shape)}"
            )
        if each.scale in tensors:
            _groups(op, tensors, each, labels)
        check_vector(each.bias, weight.shape[-2])
        for name in (each.bias,) if each.scale in tensors else (each.weight, each.bias):
            if name in tensors and dtype is not None and tensors[name].dtype != dtype:
                raise RuntimeError(
                    f"{op}: {labels[name]} must have the input's dtype, {dtype}, got {tensors[name].dtype}"
                )
    sizes = [tensors[each.weight].shape[0] for each in products]
    if gated and (len(sizes) != 2 or sizes[0] != sizes[1]):
        raise RuntimeError(f"{op}: with glu there must be two weights of one shape, got out_features {sizes}")
    check_vector("norm_weight", input.shape[-1] if norm_first else first.shape[-2])
    checks.shape(
        op,
        "residual",
        tensors.get("residual"),
        (*input.shape[:-1], (input.shape[-1] if norm_first else first.shape[-2])),
    )


def traced(spec: GemmSpec, tensors: Tensors) -> None:
    """A graph may run on other tensors than it was traced with. Under autocast, a norm's input may be the wider."""
    _tensors(spec.op, tensors, [])
    if any(each.scale in tensors for each in _products(tensors)) and spec.operand_dtype is None:
        raise RuntimeError(f"{spec.op}: a quantised weight needs an operand_dtype")
    dtype = operand_dtype(tensors["input"], spec.operand_dtype or tensors["weight0"].dtype if spec.norm_first else None)
    _operands(spec.op, tensors, dtype, spec.glu is not None)


def gemm_spec(call: GemmCall, arguments: Arguments, autocast: torch.dtype | None, cast: bool = True) -> GemmSpec:
    """`cast` says that the weights have had their turn with autocast."""
    op = call.op
    checks.backend(op, call.backend)
    tensors = _tensors(op, arguments, ["input"])
    dtype = operand_dtype(tensors["input"], autocast)
    checks.choice(op, "glu", call.glu, (None, *GLU_ACTIVATIONS))
    _operands(op, tensors, dtype if cast or autocast is None else None, call.glu is not None)
    checks.choice(op, "fuse", call.fuse, (None, True, False))
    checks.float_dtype(op, "out_dtype", call.out_dtype)
    checks.float_dtype(op, "residual_dtype", call.residual_dtype)

    total = dtype if op == NORM_LAST else tensors["input"].dtype
    if "residual" in tensors:
        total = torch.promote_types(total, tensors["residual"].dtype)
    total = call.residual_dtype or total
    return GemmSpec(
        eps=checks.eps(op, call.eps, total),
        out_dtype=call.out_dtype or (total if op == NORM_LAST else dtype),
        norm_first=op != NORM_LAST,
        weight_offset=checks.number(op, "weight_offset", call.weight_offset),
        alpha=checks.number(op, "alpha", call.alpha),
        beta=checks.number(op, "beta", call.beta),
        sum_dtype=None if op == NORM_FIRST else total,
        glu=call.glu,
        operand_dtype=dtype if any(each.scale in tensors for each in _products(tensors)) else None,
    )
