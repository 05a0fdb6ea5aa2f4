"""Drops the nodes that would stand between the parts of a fusion. No large tensor lives longer for it."""

from collections.abc import Collection

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from ... import _compat, functional
from .effects import is_repeatable, only_describes
from .hazards import Hazards
from .nodes import MOVES, VIEWS, argument, first, kind, name, operands, pairs, reached
from .values import dtype, is_float, is_tensor, memory, needs_gradient, same, shape, static_bytes, value

_TINY_BYTES = 512  # the least that torch allocates on a GPU; such a result costs a launch, and next to no memory


def _replace(node: Node, by: Node) -> None:
    node.replace_all_uses_with(by)
    node.graph.erase_node(node)


def _is_plain(*nodes: Node) -> bool:
    return all(is_tensor(each) and _compat.is_plain_fake(value(each)) for each in nodes)


def share_sizes(graph: Graph) -> None:
    """Takes each size from the first node that has it, so that no tensor is kept just to be measured."""
    known: dict[object, Node] = {}
    for node in graph.nodes:
        if isinstance(value(node), torch.SymInt) and _compat.traced_size(value(node)) is not None:
            formula = _compat.size_formula(value(node))
            source = formula if isinstance(formula, int) else known.setdefault(formula, node)
            for user in [user for user in node.users if user.op != "output"] if source is not node else ():
                swapped = {node: source}
                user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda each: swapped.get(each, each))  # noqa: B023


def _returns_its_operand(node: Node) -> bool:
    """Whether the node returns its operand itself, and not a view or a copy."""
    if not name(node) or not _is_plain(node, source := first(node)):
        return False
    if name(node) == "dropout":
        return argument(node, 2, "training", node.kwargs.get("train", True)) is False or argument(node, 1, "p") == 0
    converts = name(node) in ("to", "type", "type_as", "float", "half", "bfloat16", "double", "long")
    has_options = node.kwargs.keys() & {"memory_format", "copy"} or any(each is True for each in node.args)
    return converts and not has_options and (dtype(node), value(node).device) == (dtype(source), value(source).device)


def drop_identities(graph: Graph) -> None:
    """Drops casts that change nothing, and dropout that is off."""
    for node in graph.nodes:
        if _returns_its_operand(node):
            _replace(node, first(node))
        elif name(node) == "type_as" and kind(node) == "cast":  # which would count as a reader of the other tensor
            node.target, node.args, node.kwargs = "to", (first(node), dtype(node)), {}


def _rejoined(node: Node) -> Node | None:
    """Returns the x of `cat([x[:, :n], x[:, n:]], 1)`, along any dimension."""
    parts, dim = first(node), argument(node, 1, "dim", 0)
    if not isinstance(parts, (list, tuple)) or len(parts) != 2 or type(dim) is not int or "axis" in node.kwargs:
        return None
    if any(name(part) != "getitem" or kind(part) != "index" or first(part) is not first(parts[0]) for part in parts):
        return None
    whole = (slice(None),) * (dim % len(shape(node)))
    head, tail = (part.args[1] if isinstance(part.args[1], tuple) else (part.args[1],) for part in parts)
    cut = getattr(head[len(whole)], "stop", None) if len(head) > len(whole) else None
    rest = (slice(None),) * (len(head) - len(whole) - 1)
    fits = cut is not None and (head, tail) == ((*whole, slice(cut), *rest), (*whole, slice(cut, None), *rest))
    return first(parts[0]) if fits else None


def _equal_operand(node: Node) -> Node | None:
    """Returns the operand whose values the node gives again, if it has the node's shape too."""
    if kind(node) in ("reshape", "index", "expand"):
        return first(node)
    if kind(node) == "cat":
        return _rejoined(node) if is_float(node) else None
    factors = pairs(node, "div")[:1] or pairs(node, "mul")
    return next((x for x, factor in factors if is_float(x) and type(factor) in (int, float) and factor == 1), None)


def drop_idle(hazards: Hazards) -> None:
    """Drops views of a whole tensor, products with 1, and the `cat` of a tensor that has just been cut in two."""
    for node in hazards.graph.nodes:
        if (source := _equal_operand(node)) is None or not _is_plain(node, source):
            continue
        if dtype(node) != dtype(source) or not same(*((*shape(n), *value(n).stride()) for n in (node, source))):
            continue
        if hazards.stretch(source) != hazards.stretch(node):  # gradients may be off for one of them
            continue
        if memory(node) == memory(source):
            is_unseen = not hazards.is_visible(node) and not hazards.writers(node)
        else:  # a copy of a view lets the rest of that view's tensor go
            is_unseen = hazards.is_private(node) and hazards.is_private(source) and kind(source) not in VIEWS
        if is_unseen:
            _replace(node, source)


def share_repeats(hazards: Hazards, tables: Collection[Node] = ()) -> None:
    """Makes one node of equal views, of equal tiny results, and of each two equal nodes among `tables`."""
    known: dict[object, Node] = {}
    for node in hazards.graph.nodes:
        is_tiny = static_bytes(node) <= _TINY_BYTES and is_repeatable(node) and not needs_gradient(node)
        if is_view := kind(node) in MOVES and bool(memory(node)) and memory(node) <= memory(first(node)):
            can_share = not hazards.is_visible(node) and not (hazards.writers(node) and needs_gradient(node))
        else:
            can_share = (node in tables or is_tiny) and hazards.is_private(node)
        if not can_share:
            continue
        writes = 0 if is_view else sum(each < node for each in hazards.writers(*node.all_input_nodes))
        key = (node.target, repr((node.args, node.kwargs)), hazards.stretch(node), writes)
        if (earlier := known.setdefault(key, node)) is not node:
            _replace(node, earlier if is_view or is_tiny else known.pop(key))


def share_tables(hazards: Hazards) -> None:
    """Gives q's rotation and k's the same nodes as tables. A copy serves those two, and no later layer."""
    rotations = hazards.graph.find_nodes(op="call_function", target=functional.qk_norm_rope)
    moves, tables = (*MOVES, "repeat_interleave"), (node.kwargs[each] for node in rotations for each in ("cos", "sin"))
    made = reached(tables, lambda node: operands(node) if kind(node) in moves else ())
    share_repeats(hazards, {node for node in made if kind(node) in moves})


def drop_unused(hazards: Hazards) -> None:
    for node in reversed(hazards.graph.nodes):
        if not node.users and (kind(node) or only_describes(node)):
            hazards.erase(node)
