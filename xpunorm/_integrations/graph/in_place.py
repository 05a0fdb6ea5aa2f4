"""Makes pure functions of writes that nothing else can see, such as `x += residual` on a result with no views."""

import operator
from collections import defaultdict

import torch
from torch.fx import GraphModule, Node

from .effects import Effects
from .nodes import argument, assigned, first, kind, name
from .values import VALUE, dtype, is_float, is_number, value

_METHODS = {f"{each}_": each for each in ("add", "sub", "mul", "div", "pow", "addcmul", "sqrt", "rsqrt")}
_OPERATORS = {operator.iadd: "add", operator.isub: "sub", operator.imul: "mul", operator.itruediv: "div"}


def _pure_method(node: Node) -> str | None:
    """That gives what the node writes, in the same dtype."""
    method = _METHODS.get(name(node)) if node.op == "call_method" else _OPERATORS.get(node.target)  # type: ignore[arg-type]
    keeps_dtype = is_float(node) and all(
        is_number(each) or (is_float(each) and torch.promote_types(dtype(each), dtype(node)) == dtype(node))
        for each in node.all_input_nodes
    )
    # Autocast widens these, unless they work in place.
    return method if keeps_dtype and (method in _OPERATORS.values() or dtype(node) == torch.float32) else None


def _take_over(writer: Node, before: list[Node]) -> None:
    for each in before:
        each.replace_all_uses_with(writer, lambda user: user > writer)


def _fills_a_blank(made: Node, writers: list[Node]) -> bool:
    """By slices, before anything reads it."""
    by_slices = all(each.target is operator.setitem and is_float(argument(each, 2, "")) for each in writers)
    early = {user for user in made.users if user <= writers[-1]}
    return kind(made) in ("blank", "clone") and by_slices and early == set(writers)


def make_pure(module: GraphModule) -> None:
    effects, holders = Effects(module), defaultdict[int, list[Node]](list)
    for node in module.graph.nodes:
        for storage in effects.storages(node) if node.op != "output" and effects.is_written(node) else ():
            holders[storage].append(node)
    for storage, (made, *aliases) in holders.items():
        writers = effects.writers([storage])
        if not writers or not is_float(made) or effects.is_input(made) or not name(made):
            continue
        if effects.mode(made) != effects.mode(writers[-1]):
            continue
        if [each for each in aliases if each <= writers[-1]] not in ([], writers):
            continue
        if any(first(each) not in (made, *writers) for each in writers):
            continue
        fills = _fills_a_blank(made, writers)
        if not fills and not all(map(_pure_method, writers)):
            continue
        for at, writer in enumerate(writers):
            writer.op, writer.target = ("call_function", assigned) if fills else ("call_method", _pure_method(writer))  # type: ignore[assignment]
            writer.meta[VALUE] = value(made)
            _take_over(writer, [made, *writers[:at]])
