"""Walks over the casts between the steps of a fusion."""

from collections.abc import Iterator

import torch
from torch.fx import Node

from ..nodes import Argument, first, kind, only_user
from ..values import dtype


def is_light_cast(node: Argument) -> bool:
    """Whether it is a cast that our ops can skip. To or from float64 it would change their arithmetic."""
    return kind(node) == "cast" and (dtype(node) == torch.float64) == (dtype(first(node)) == torch.float64)


def before_casts(node: Argument) -> Iterator[Argument]:
    """Yields the node, and then what each cast that led to it was given."""
    yield node
    while is_light_cast(node):
        yield (node := first(node))


def uncast(node: Argument) -> Argument:
    return list(before_casts(node))[-1]


def narrowest(node: Argument) -> Argument:
    """Returns the same values in the fewest bytes: the node as it was before any casts that widened it."""
    while is_light_cast(node) and torch.promote_types(dtype(node), dtype(first(node))) == dtype(node):
        node = first(node)
    return node


def private(node: Argument) -> Node | None:
    """Returns what is before its casts, if nothing else reads that or any of them."""
    chain = list(before_casts(node))
    return chain[-1] if all(isinstance(each, Node) and len(each.users) == 1 for each in chain) else None


def last_cast(node: Node) -> Node:
    """Returns the node, or the last of the casts that alone read it."""
    while (user := only_user(node)) is not None and is_light_cast(user):
        node = user
    return node
