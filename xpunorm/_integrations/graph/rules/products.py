"""Reads a node as a linear layer: torch's, in either spelling, or our own with a quantised weight."""

from typing import NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from .... import _compat, functional
from ...._ops.gemm.weights import QuantizedWeight, Weight, is_torchaos, taken_apart
from ..nodes import Argument, argument, first, keywords, kind, permutation
from ..rewriter import Rewriter
from ..values import constant, dtype, is_float, same, shape, tensors_in, traced, value


class Linear(NamedTuple):
    node: Node
    input: Node
    weight: Argument  # a node, or a `QuantizedWeight` of nodes
    bias: Node | None
    backend: str | None = None

    @property
    def parts(self) -> Weight:
        """The weight's fakes, as our kernels would read them."""
        fakes: Weight = map_arg(self.weight, value)
        with _compat.without_guards(value(self.input)):
            return taken_apart(fakes)

    @property
    def is_static(self) -> bool:
        """Whether the weight has elements, and one shape in every call."""
        return all(constant(size) for part in tensors_in(self.parts) for size in part.shape)

    @property
    def dtypes(self) -> tuple[torch.dtype, torch.dtype]:
        """The dtype that the weight stands for, and the one that is multiplied. They differ under autocast."""
        if isinstance(self.weight, QuantizedWeight):
            return dtype(self.input), dtype(self.input)
        return dtype(self.weight), dtype(self.node)

    @property
    def format(self) -> object:
        """What linears of one input must have in common, to share a launch."""
        if not isinstance(self.weight, QuantizedWeight):
            return type(value(self.weight)), self.dtypes
        fakes: QuantizedWeight = map_arg(self.weight, value)
        parts = tuple(getattr(each, "dtype", each) for each in fakes)
        return parts, traced(fakes.scale.shape)[1], dtype(self.node), self.backend


def as_linear(node: Node) -> Linear | None:
    if node.target is functional.linear and isinstance(node.kwargs["weight"], QuantizedWeight):
        given = keywords(node)
        return Linear(node, given["input"], given["weight"], given["bias"], given["backend"])
    input, weight, bias = first(node), argument(node, 1, "weight"), argument(node, 2, "bias")
    if kind(node) == "matmul" and kind(weight) == "permute" and permutation(weight) == [1, 0]:
        weight = first(weight)
    elif kind(node) != "linear":
        return None
    fits = is_float(input) and input not in (weight, bias) and is_float(weight) and len(shape(weight)) == 2
    if not fits or (bias is not None and not (is_float(bias) and same(shape(bias), shape(weight)[:1]))):
        return None
    return None if is_torchaos(value(weight)) and value(weight).requires_grad else Linear(node, input, weight, bias)


def all_linears(rewriter: Rewriter) -> list[Linear]:
    nodes = rewriter.each("linear", "matmul", functional.linear)
    return [each for each in map(as_linear, nodes) if each and _compat.is_plain_fake(value(each.input))]
