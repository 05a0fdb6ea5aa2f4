"""Lets the rules read a write that nothing else can see, such as `x += residual`, as the op that it applies.

Later readers are pointed at the writing node, and each version of the tensor gets a fake of its own. The node still
works in place, unless a fusion takes it in.
"""

import operator
from collections import defaultdict

import torch
from torch.fx import Graph, Node

from ... import _compat
from .effects import written_by
from .hazards import Hazards
from .nodes import argument, assigned, first, kind, name, read_as
from .values import VALUE, is_float, memory, needs_gradient, value

_APPLIES = {f"{each}_": each for each in ("add", "sub", "mul", "div", "pow", "addcmul", "sqrt", "rsqrt")}
_APPLIES |= {f"i{each}": each for each in ("add", "sub", "mul", "truediv")}


def _fills_a_blank(made: Node, writers: list[Node]) -> bool:
    """Whether they assign to slices of a new tensor, before anything reads it."""
    by_slices = all(each.target is operator.setitem and is_float(argument(each, 2, "")) for each in writers)
    early = {user for user in made.users if user <= writers[-1]}
    return kind(made) in ("blank", "clone") and by_slices and early == set(writers)


def _give_versions(versions: list[Node]) -> None:
    """Gives each version of a tensor its own readers and fake. The first node makes it, and the others write to it."""
    last = value(versions[0])
    for at, node in enumerate(versions):
        for earlier in versions[:at]:
            earlier.replace_all_uses_with(node, lambda user: user > node)  # noqa: B023
        with _compat.without_guards(last):
            trains = last.requires_grad and needs_gradient(*node.all_input_nodes)
            node.meta[VALUE] = last if node is versions[-1] else torch.empty_like(last, requires_grad=trains)


def name_versions(graph: Graph) -> None:
    hazards, holders = Hazards(graph), defaultdict[object, list[Node]](list)
    for node in graph.nodes:
        for each in memory(node) if not hazards.is_outside(node) and hazards.writers(node) else ():
            holders[each].append(node)
    for made, *aliases in holders.values():
        writers = hazards.writers(made)
        if not is_float(made) or not _compat.is_plain_fake(value(made)) or not name(made) or written_by(made):
            continue
        has_views = [each for each in aliases if each <= writers[-1]] not in ([], writers)
        if has_views or hazards.stretch(made) != hazards.stretch(writers[-1]):
            continue
        if any(first(each) not in (made, *writers) for each in writers):
            continue
        if _fills_a_blank(made, writers):
            for each in writers:
                each.target = assigned
        elif not all(name(each) in _APPLIES for each in writers):
            continue
        _give_versions([made, *writers])
        for each in writers:
            read_as(each, _APPLIES.get(name(each), ""))
