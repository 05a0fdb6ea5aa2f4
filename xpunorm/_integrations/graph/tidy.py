"""Drops what a graph does not need. Each node costs host time, and would stand in the way of the rules."""

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from ... import _compat
from .effects import Effects, is_leftover, is_pure, lend_storages, own_storages
from .nodes import VIEWS, argument, first, kind, name, pairs
from .values import dtype, is_float, is_tensor, same, shape, value

# `Effects` does not count the writes of `assigned`, and does not see the memory behind a tuple of our results.
_OWN_MEMORY = ("blank", "clone", "assigned", "ours")


def _is_returned(node: Node) -> bool:
    return any(user.op == "output" for user in node.users)


def share_sizes(module: GraphModule) -> None:
    """Takes each size from the first node that has it, so that no tensor is kept just to be measured."""
    known: dict[object, Node] = {}
    for node in module.graph.nodes:
        if isinstance(value(node), torch.SymInt):
            formula = _compat.size_formula(value(node))
            source = formula if isinstance(formula, int) else known.setdefault(formula, node)
            for user in [user for user in node.users if user.op != "output"] if source is not node else ():
                swapped = {node: source}
                user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda each: swapped.get(each, each))  # noqa: B023


def _is_contiguous(node: Node) -> bool:
    """By construction. A fake's strides are only a forecast, and the rules change some."""
    if name(node) in ("view", "reshape", "flatten", "unflatten"):
        return _is_contiguous(first(node))
    return name(node) == "contiguous" and not node.kwargs


def _returns_its_operand(node: Node) -> bool:
    """The very object."""
    if not is_tensor(node) or not is_tensor(source := first(node)):
        return False
    if name(node) == "contiguous":
        return _is_contiguous(node) and _is_contiguous(source)
    if "dropout" in kind(node):
        return argument(node, 2, "training", node.kwargs.get("train", True)) is False or argument(node, 1, "p") == 0
    converts = name(node) in ("to", "type", "type_as", "float", "half", "bfloat16", "double", "long")
    has_options = node.kwargs.keys() & {"memory_format", "copy"} or any(each is True for each in node.args)
    return converts and not has_options and (dtype(node), value(node).device) == (dtype(source), value(source).device)


def _rejoined(node: Node) -> Node | None:
    """The x of `cat([x[:, :n], x[:, n:]], 1)`, along any dimension."""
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


def _equals_its_operand(node: Node) -> Node | None:
    """That operand, if the node gives the same values in the same layout."""
    if kind(node) in ("reshape", "index", "expand") and is_tensor(node) and is_tensor(source := first(node)):
        return source if same(shape(node), shape(source)) else None
    if kind(node) == "cat" and is_float(node) and (whole := _rejoined(node)) is not None:
        return whole if dtype(node) == dtype(whole) and same(value(node).stride(), value(whole).stride()) else None
    factors = pairs(node, "div")[:1] if "rounding_mode" not in node.kwargs else []
    for source, factor in factors or pairs(node, "mul"):
        if is_float(source) and type(factor) in (int, float) and factor == 1:
            return source if same(value(node).stride(), value(source).stride()) else None
    return None


def drop_identities(module: GraphModule) -> None:
    """Casts that change nothing, and dropout that is off. The fake of the latter may be a copy, which is put right."""
    really: dict[int, set[int]] = {}
    for node in module.graph.nodes:
        if not really.keys().isdisjoint(storages := own_storages(node)):
            lend_storages(node, {each for storage in storages for each in really.get(storage, [storage])})
        if _returns_its_operand(node):
            really |= dict.fromkeys(own_storages(node) - own_storages(first(node)), own_storages(first(node)))
            node.replace_all_uses_with(first(node))
            module.graph.erase_node(node)
        elif name(node) == "type_as" and kind(node) == "cast":  # which would keep the other tensor alive
            node.target, node.args, node.kwargs = "to", (first(node), dtype(node)), {}


def _needless(node: Node, effects: Effects) -> Node | None:
    """The operand that can stand for the node."""
    if (source := _equals_its_operand(node)) is None or effects.is_written(node):
        return None
    if value(source).requires_grad and (not value(node).requires_grad or value(node).is_leaf):  # gradients were off
        return None
    is_copy = kind(node) in ("mul", "div", "cat")
    return None if (effects.is_written(source) or effects.escapes(node) if is_copy else _is_returned(node)) else source


def drop_idle(module: GraphModule) -> None:
    """Views of a whole tensor, products with 1, and a tensor that is cut in two and joined again."""
    effects = Effects(module)
    for node in module.graph.nodes:
        if source := _needless(node, effects):
            node.replace_all_uses_with(source)
            module.graph.erase_node(node)


def _can_be_shared(node: Node, effects: Effects) -> bool:
    if not node.op.startswith("call") or not is_pure(node) or kind(node) in _OWN_MEMORY or "empty" in name(node):
        return False
    is_view = kind(node) in VIEWS and own_storages(node) <= own_storages(first(node))
    return not effects.writers(own_storages(node)) and not (_is_returned(node) if is_view else effects.escapes(node))


def drop_repeats(module: GraphModule) -> None:
    effects, known = Effects(module), dict[object, Node]()
    for node in filter(lambda node: _can_be_shared(node, effects), module.graph.nodes):
        key = (node.target, repr((node.args, node.kwargs)), effects.mode(node), effects.versions(node))
        if (earlier := known.setdefault(key, node)) is not node:
            node.replace_all_uses_with(earlier)
            module.graph.erase_node(node)


def drop_unused(module: GraphModule) -> None:
    for node in reversed(module.graph.nodes):
        if not node.users and (is_pure(node) or is_leftover(node)):
            module.graph.erase_node(node)
