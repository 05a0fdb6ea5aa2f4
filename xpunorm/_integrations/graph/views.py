"""Makes one view of a run of them. Each costs the host a microsecond or two, and a decoder layer has a dozen."""

from torch.fx import Node

from .hazards import Hazards
from .nodes import first, kind, name, only_user, permutation
from .values import VALUE, constant, is_known, needs_gradient, shape, value


def _keeps_order(node: Node) -> bool:
    """Whether it lists the elements of its operand in the same order."""
    if kind(node) != "permute":
        return kind(node) == "reshape" or (kind(node) == "cast" and name(node) == "contiguous")
    if not all(type(each) in (int, list, tuple) for each in node.args[1:]) or len(node.all_input_nodes) > 1:
        return False
    moved = [dim for dim in permutation(node) if constant(shape(first(node))[dim]) != 1]
    return moved == sorted(moved)


def _takes_any_strides(user: Node) -> bool:
    return kind(user) in ("ours", "linear", "attention") or name(user) == "index_copy_"


def shorten(hazards: Hazards) -> None:
    graph = hazards.graph
    for last in [node for node in graph.nodes if _keeps_order(node) and all(map(_takes_any_strides, node.users))]:
        run = [last]
        while _keeps_order(before := first(run[-1])) and only_user(before) is run[-1]:
            run.append(before)
        sizes = [constant(size) or -1 for size in shape(last)]
        if len(run) < 2 or sizes.count(-1) > 1 or needs_gradient(*run) or not is_known(value(last)):
            continue
        is_copied_for_attention = "contiguous" in map(name, run) and "attention" in map(kind, last.users)
        if is_copied_for_attention or not all(map(hazards.is_private, (*run, first(run[-1])))):
            continue
        with graph.inserting_before(last):
            view = graph.call_method("reshape", (first(run[-1]), sizes))
        view.meta[VALUE] = value(last)
        last.replace_all_uses_with(view)
        for node in run:
            hazards.erase(node)
