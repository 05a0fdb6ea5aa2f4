"""Our ops give contiguous tensors, or views of those. Where that could be noticed, this restores the model's layout."""

import torch
from torch import Tensor
from torch.fx import Node

from ... import _compat
from ..._core.layout import memory_order
from .effects import only_describes, written_by
from .hazards import Hazards
from .nodes import first, kind, name
from .values import STOCK, VALUE, is_tensor, traced, value

_NEED_THEIR_STRIDES = ("view", "view_as", "view_as_complex")  # no other listed op does


def laid_out(tensor: Tensor, order: list[int], always_copy: bool) -> Tensor:
    """Returns the tensor, with its dimensions in that order in memory. A copy is no view."""
    if not always_copy and tensor.permute(order).is_contiguous():
        return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def _order(fake: Tensor) -> list[int]:
    return memory_order(traced(fake.shape), traced(fake.stride()))


def _has_its_own_layout(node: Node) -> bool:
    """Whether its layout is the same whatever that of its operands."""
    if kind(node) in ("ours", "linear", "matmul") or name(node) == "contiguous":
        return True
    return kind(node) == "cat" and is_tensor(node) and _order(value(node)) == list(range(value(node).ndim))


def _relied_on(hazards: Hazards) -> set[Node]:
    """Returns the nodes whose strides may matter. Only a listed op is known to take any."""
    found = set[Node]()
    for node in reversed(hazards.graph.nodes):
        if written := written_by(node):
            found.update(written)
        elif not kind(node) and not only_describes(node):
            found.update(node.all_input_nodes)
        elif name(node) in _NEED_THEIR_STRIDES or (kind(node) in ("cast", "reshape") and not hazards.is_private(node)):
            found.add(first(node))  # the latter is a view or a copy, as the strides allow
        elif node in found and not _has_its_own_layout(node):
            found.update(node.all_input_nodes)
    return found


def restore(hazards: Hazards) -> None:
    graph, relied_on = hazards.graph, _relied_on(hazards)
    for node in [node for node in graph.nodes if STOCK in node.meta]:
        stock, users = node.meta[STOCK], list(node.users)
        # torch forbids some writes to a view, such as one with gradients on to a view that was made with them off.
        became_a_view = _compat.is_view(value(node)) and not _compat.is_view(stock) and not hazards.is_private(node)
        may_differ = kind(node) == "attention" or _order(stock) != _order(value(node))  # attention's follows its kernel
        if became_a_view or (may_differ and node in relied_on):
            with graph.inserting_before(node.next):
                restored = graph.call_function(laid_out, (node, _order(stock), became_a_view))
            restored.meta[VALUE] = stock
            for user in users:
                user.replace_input_with(node, restored)
