"""Checks a call to a GEMM op, and resolves it to a `GemmSpec`."""

import torch

from ..._core.layout import Tensors
from ..._core.spec import GemmSpec
from ..._schema.operands import Product, product
from ..._schema.ops import NORM_FIRST
from .. import checks
from ..route import Arguments
from .call import GemmCall


def _products(tensors: Arguments) -> list[Product]:
    """The names of each weight and its bias. There may be more than one launch takes."""
    return [each for each in [product(index) for index in range(len(tensors))] if each.weight in tensors]


def _labels(products: list[Product]) -> dict[str, str]:
    """What the user calls each weight and bias."""
    labels = {}
    for index, each in enumerate(products):
        suffix = f"[{index}]" if len(products) > 1 else ""
        labels.update({each.weight: f"weight{suffix}", each.bias: f"bias{suffix}"})
    return labels


def operands(op: str, tensors: Tensors, autocast: bool) -> None:
    """With `autocast`, the input of a norm may be wider than the weights."""
    products, input, first = _products(tensors), tensors["input"], tensors["weight0"]
    labels, norm_first = _labels(products), op == NORM_FIRST
    batched = not norm_first and first.ndim == 3
    if input.ndim == 0 or (batched and input.ndim != 3):
        needed = "3 dimensions, as weight has" if batched else "at least 1 dimension"
        raise RuntimeError(f"{op}: input must have {needed}, got shape {list(input.shape)}")
    dtype = first.dtype if autocast and norm_first and input.dtype != torch.float64 else input.dtype
    batch = tuple(input.shape[:1]) if batched else ()

    def check_vector(name: str, size: int) -> None:
        checks.shape(
            op, labels.get(name, name), tensors.get(name), *([(size,), (*batch, size)] if batched else [(size,)])
        )

    for each in products:
        weight = tensors[each.weight]
        if weight.ndim != len(batch) + 2:
            raise RuntimeError(f"{op}: {labels[each.weight]} must have shape (out, in), got {list(weight.shape)}")
        checks.shape(op, labels[each.weight], weight, (*batch, weight.shape[-2], input.shape[-1]))
        check_vector(each.bias, weight.shape[-2])
    for name, tensor in tensors.items():
        checks.same_device(op, labels.get(name, name), tensor, input)
        if name in labels and tensor.dtype != dtype:
            raise RuntimeError(f"{op}: {labels[name]} must have the input's dtype, {dtype}, got {tensor.dtype}")
    check_vector("norm_weight", input.shape[-1] if norm_first else first.shape[-2])
    checks.shape(op, "residual", tensors.get("residual"), (*input.shape[:-1], first.shape[-2]))


def gemm_spec(call: GemmCall, arguments: Arguments, autocast: bool) -> GemmSpec:
    op, products = call.op, _products(arguments)
    labels = _labels(products)
    required = ["input", *[labels[each.weight] for each in products]]
    checks.backend(op, call.backend)
    checks.tensors(op, {labels.get(name, name): value for name, value in arguments.items()}, required)
    tensors = {name: tensor for name, tensor in arguments.items() if tensor is not None}
    operands(op, tensors, autocast)
    checks.choice(op, "fuse", call.fuse, (None, True, False))
    checks.float_dtype(op, "out_dtype", call.out_dtype)
    checks.float_dtype(op, "residual_dtype", call.residual_dtype)

    dtype = tensors["weight0"].dtype
    if "residual" in tensors:
        dtype = torch.promote_types(dtype, tensors["residual"].dtype)
    dtype = call.residual_dtype or dtype
    return GemmSpec(
        eps=checks.eps(op, call.eps, dtype),
        out_dtype=call.out_dtype or dtype,
        norm_first=op == NORM_FIRST,
        weight_offset=checks.number(op, "weight_offset", call.weight_offset),
        alpha=checks.number(op, "alpha", call.alpha),
        beta=checks.number(op, "beta", call.beta),
        sum_dtype=None if op == NORM_FIRST else dtype,
    )
