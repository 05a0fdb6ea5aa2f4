"""What one node does besides giving a value.

A node is *understood* if we know that it only reads its arguments, or only changes the values of certain ones. Any
other is a *barrier*: it may read, write, hook or keep its arguments, or switch a mode such as autocast.
"""

import functools

import torch
from torch.fx import Graph, Node

from ... import _compat
from .nodes import OPAQUE, argument, assigned, first, is_pythons, is_told_in_place, kind, name, read_as
from .values import fakes, is_tensor, share_memory, value

_AUGMENTED = {f"i{each}" for each in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()}
_COMPARISONS = [f"__{each}__" for each in "eq ne lt le gt ge and or invert".split()]
_READING_METHODS = {"bool", "int", "long", "float", "half", "bfloat16", "double", "type", *_COMPARISONS}
_LEFTOVERS = ("_log_api_usage_once", "_are_functorch_transforms_active")
# Ops that do more than their schemas show: they act on autograd, update running statistics, or resize a tensor.
_UNDECLARED = ("backward", "data", "requires_grad_", "batch_norm", "instance_norm", "addbmm_")


@functools.cache
def _tags(spelling: str) -> set[torch.Tag] | None:
    """Returns the tags of torch's op of that name. None unless there is one that writes only where its name says so."""
    op = None if not spelling or spelling.startswith("_") else getattr(torch.ops.aten, spelling, None)
    overloads = [getattr(op, each) for each in getattr(op, "overloads", list)()]
    if not overloads or any(each in spelling for each in _UNDECLARED):
        return None
    if not spelling.endswith("_") and _compat.written_arguments(getattr(op, "default", None)):
        return None
    tags = {tag for each in overloads for tag in each.tags}
    return None if torch.Tag.inplace_view in tags else tags


def is_registered(node: Node) -> bool:
    """Whether it calls a library's custom op. Its schema says what it writes, but it may keep any argument."""
    is_op = _compat.written_arguments(node.target) is not None and not str(node.target).startswith("aten.")
    return is_op and OPAQUE not in node.meta and not kind(node) and bool(fakes(*node.all_input_nodes))


def only_describes(node: Node) -> bool:
    """Whether it asks for a size or for a fact such as `is_cpu`, or is what Dynamo leaves of a module's constructor."""
    is_fact = node.target is getattr and isinstance(value(node), bool)
    return is_fact or name(node) == "size" or getattr(node.target, "__name__", "") in _LEFTOVERS


def is_barrier(node: Node) -> bool:
    if not node.op.startswith("call") or kind(node) or is_registered(node) or only_describes(node):
        return False
    spelling = name(node)
    if "out" in node.kwargs or (spelling.startswith("embedding") and argument(node, 3, "max_norm") is not None):
        return True  # the first may resize a tensor, and the second rescales the weight's rows
    if is_pythons(node) and spelling and node.target.__module__ != "builtins":  # an operator, or a function of `math`
        return False
    is_method = spelling in _READING_METHODS or (spelling.startswith("__") and spelling.strip("_") in _AUGMENTED)
    return value(node) is None or not (is_method or spelling.startswith("sym_") or _tags(spelling) is not None)


def written_by(node: Node) -> list[Node]:
    """Returns the arguments whose values a node that is no barrier may change."""
    if is_registered(node):
        written = [argument(node, *place) for place in _compat.written_arguments(node.target) or ()]
    elif is_pythons(node) or name(node).startswith("__"):
        written = [first(node)] if name(node).strip("_") in (*_AUGMENTED, "setitem", "delitem") else []
    else:
        in_place = node.target is assigned or name(node).endswith("_") or (name(node) and is_told_in_place(node))
        written = [first(node)] if in_place else []
    return [each for one in written for each in (one if isinstance(one, (list, tuple)) else [one]) if is_tensor(each)]


def is_repeatable(node: Node) -> bool:
    """Whether it is known to give the same value each time, and to do nothing else."""
    if not name(node) or is_barrier(node) or written_by(node) or "empty" in name(node):
        return False
    draws_in_python = name(node).startswith("fractional_")  # whose op is given its random numbers
    return not draws_in_python and torch.Tag.nondeterministic_seeded not in (_tags(name(node)) or ())


def copies_for_certain(dropout: Node) -> bool:
    """Whether a dropout is on in every call. One that is off returns its operand, although its fake is a copy."""
    is_on = argument(dropout, 2, "training", dropout.kwargs.get("train", True)) is True
    return name(dropout) == "dropout" and is_on and isinstance(p := argument(dropout, 1, "p", 0.5), float) and p > 0


def correct_fakes(graph: Graph) -> None:
    """Notes where Dynamo's fakes mislead.

    A fake shows its tensor as it was when tracing ended. So where a barrier may have changed one's shape or memory, as
    `transpose_` and `.data = ...` do, the nodes that make or read that tensor become barriers too.
    """
    changed = set[int]()
    for node in graph.nodes:
        if "dropout" in name(node) and is_tensor(node) and not copies_for_certain(node):
            share_memory(node, first(node))
        if is_barrier(node):
            in_place = str(getattr(node.target, "__name__", node.target)).endswith("_")
            changed |= {id(each) for each in fakes(*node.all_input_nodes) if in_place or _compat.may_be_written(each)}
    for node in graph.nodes if changed else ():
        if any(id(each) in changed for each in fakes(node, *node.all_input_nodes)):
            node.meta[OPAQUE] = True
            read_as(node, "")
