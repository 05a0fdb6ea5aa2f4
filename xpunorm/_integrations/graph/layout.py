"""Our ops give contiguous results. Where something relies on the model's having another layout, this restores it."""

from torch import Tensor
from torch.fx import GraphModule, Node

from ..._core.layout import inverse, memory_order
from .effects import Effects, is_pure, written_by
from .nodes import ATTENTION, first, kind, name
from .values import STOCK, VALUE, is_tensor, traced, value

_READ_STRIDES = ("view", "view_as", "as_strided", "view_as_complex", "stride", "storage_offset", "is_contiguous")


def _order(fake: Tensor) -> list[int]:
    return memory_order(traced(fake.shape), traced(fake.stride()))


def _has_its_own_layout(node: Node) -> bool:
    """Whatever that of its operands."""
    if kind(node) in ("ours", "linear", "matmul", "bmm") or name(node) == "contiguous":
        return True
    return kind(node) == "cat" and is_tensor(node) and _order(value(node)) == list(range(value(node).ndim))


def _relied_on(module: GraphModule) -> set[Node]:
    effects, found = Effects(module), set[Node]()
    for node in reversed(module.graph.nodes):
        if name(node) and (written := written_by(node)):
            found.update(written)
        elif not is_pure(node) and name(node) != ATTENTION:  # whose dropout alone does not follow the layout
            found.update(node.all_input_nodes)
        elif name(node) in _READ_STRIDES or (kind(node) in ("cast", "reshape") and effects.is_written(node)):
            found.add(first(node))  # the latter is a view or a copy, as the strides allow
        elif node in found and not _has_its_own_layout(node):
            found.update(node.all_input_nodes)
    return found


def _may_have_changed(node: Node) -> bool:
    """The layout of attention's result depends on the kernel that torch picks."""
    return STOCK in node.meta and (name(node) == ATTENTION or _order(node.meta[STOCK]) != _order(value(node)))


def restore(module: GraphModule) -> None:
    graph = module.graph
    changed = list(filter(_may_have_changed, graph.nodes))
    relied_on = _relied_on(module) if changed else set()
    for node in filter(relied_on.__contains__, changed):
        order, users = _order(node.meta[STOCK]), list(node.users)
        with graph.inserting_before(node.next):
            if order == sorted(order):
                restored = graph.call_method("contiguous", (node,))
            else:
                copy = graph.call_method("contiguous", (graph.call_method("permute", (node, order)),))
                restored = graph.call_method("permute", (copy, inverse(order)))
        restored.meta[VALUE] = node.meta[STOCK]
        for user in users:
            user.replace_input_with(node, restored)
