"""Spares a linear the copy that joins its input from two parts, by multiplying each with its share of the weight."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from ... import _compat
from .effects import Effects
from .nodes import argument, first, kind, only_user
from .values import constant, dtype, is_float, shape, traced, value

_FEWEST_ROWS = 256  # below this the copy costs less than a second product's launch
_ALIGNMENT = 64  # elements, so that each share of the weight starts on a line of the cache
_DTYPES = (torch.bfloat16, torch.float32)  # in float16, one part's product could overflow where the whole does not


def linear_of_parts(parts: Sequence[Tensor], weight: Tensor, bias: Tensor | None) -> Tensor:
    head, tail = parts
    out = F.linear(head.flatten(0, -2), weight[:, : head.shape[-1]], bias)
    return out.addmm_(tail.flatten(0, -2), weight[:, head.shape[-1] :].mT).unflatten(0, head.shape[:-1])


def _pays(joined: Node, linear: Node) -> bool:
    """The copy reads and writes the input, and the second product reads and writes the result."""
    *rows, width = traced(shape(joined))
    widths = [constant(shape(part)[-1]) for part in first(joined)]
    is_aligned = all(each and each % _ALIGNMENT == 0 for each in widths)
    return is_aligned and math.prod(rows) >= _FEWEST_ROWS and width >= 2 * traced(shape(linear))[-1]


def _is_exact(joined: Node, linear: Node) -> bool:
    parts, rank = first(joined), len(shape(joined))
    if not isinstance(parts, (list, tuple)) or len(parts) != 2 or argument(joined, 1, "dim", 0) not in (-1, rank - 1):
        return False
    weight, bias = argument(linear, 1, "weight"), argument(linear, 2, "bias")
    ranks = [*((each, rank) for each in (*parts, linear)), (weight, 2), *([] if bias is None else [(bias, 1)])]
    return joined not in (weight, bias) and all(
        is_float(node)
        and _compat.is_plain_fake(value(node))
        and (len(shape(node)), dtype(node)) == (dims, dtype(joined))
        for node, dims in ranks
    )


def split_linears(module: GraphModule) -> None:
    """Not where there are gradients, since those of the weight's shares would have to be joined."""
    effects = Effects(module)
    for joined in [node for node in module.graph.nodes if kind(node) == "cat" and is_float(node)]:
        linear = only_user(joined)
        if linear is None or kind(linear) != "linear" or value(linear).requires_grad or dtype(joined) not in _DTYPES:
            continue
        if not _is_exact(joined, linear) or not _pays(joined, linear):
            continue
        if not any(joined < each < linear for each in effects.writers(effects.storages(*first(joined)))):
            arguments = (first(joined), argument(linear, 1, "weight"), argument(linear, 2, "bias"))
            linear.target, linear.args, linear.kwargs = linear_of_parts, arguments, {}
            module.graph.erase_node(joined)
