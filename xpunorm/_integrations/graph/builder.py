"""Makes the nodes of a replacement, with their fake values. They wait at the graph's end until they are accepted."""

import operator
from collections.abc import Mapping, Sequence

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from ... import _compat
from .nodes import Argument, Arguments, Function, call
from .values import STOCK, VALUE, Size, Value, constant, shape, share_memory, tensors_in, value

Path = tuple[int, ...]  # to a result, through the tuples that a call returns
Like = tuple[Sequence[Size], torch.dtype]


class Builder:
    def __init__(self, graph: Graph, sizes: Mapping[object, Node], has_gradients: bool) -> None:
        self._graph, self._sizes, self._has_gradients = graph, sizes, has_gradients
        self.nodes: list[Node] = []

    def _add(self, target: Function, args: Argument, kwargs: Argument, fake: Value) -> Node:
        op = "call_method" if isinstance(target, str) else "call_function"
        with self._graph.inserting_before(self._graph.output_node()):
            node = self._graph.create_node(op, target, args, kwargs)
        node.meta[VALUE] = fake
        self.nodes.append(node)
        return node

    def torch(self, target: Function, *args: Argument) -> Node:
        """Adds a call of one of torch's functions, or of a tensor's method by its name."""
        fakes = map_arg(args, value)
        with _compat.without_guards(tensors_in(fakes)[0]):
            return self._add(target, args, {}, call(target, tuple(fakes), {}))

    def copy(self, node: Node, before: Node) -> Node:
        """Adds a clone of the node, which runs just before another of the new nodes."""
        clone = self.torch("clone", node)
        self.nodes.insert(self.nodes.index(before), self.nodes.pop())
        return clone

    def index(self, node: Node, index: Argument) -> Node:
        return self.torch(operator.getitem, node, index)

    def size(self, node: Node, dim: int) -> Node | int:
        size = shape(node)[dim]
        if (known := constant(size)) is not None:
            return known
        return self._sizes.get(_compat.size_formula(size)) or self.torch("size", node, dim)  # type: ignore[arg-type]

    def permuted(self, node: Node, order: Sequence[int]) -> Node:
        """Adds a permutation of the node, after any leading dimensions that broadcasting would give it."""
        for _ in range(len(order) - len(shape(node))):
            node = self.torch("unsqueeze", node, 0)
        return self.torch("permute", node, list(order))

    def call(self, function: Function, arguments: Arguments, results: Mapping[Path, Like]) -> list[Node]:
        """Adds a call with those keywords, and returns a node for each of its results."""
        given = tensors_in(map_arg(list(arguments.values()), value))
        trains = self._has_gradients and any(each.requires_grad for each in given)
        with _compat.without_guards(given[0]):
            fakes = {path: given[0].new_empty(n, dtype=t, requires_grad=trains) for path, (n, t) in results.items()}
        made: dict[Path, Node] = {}
        for path in sorted({own[:depth] for own in results for depth in range(len(own) + 1)}):
            fake = fakes[path] if path in fakes else [each for own, each in fakes.items() if own[: len(path)] == path]
            target, args = (operator.getitem, (made[path[:-1]], path[-1])) if path else (function, ())
            made[path] = self._add(target, args, {} if path else dict(arguments), fake)
        return [made[path] for path in results]

    def discard(self) -> None:
        for node in reversed(self.nodes):
            self._graph.erase_node(node)


def like(node: Node) -> Like:
    return shape(node), value(node).dtype


def stand_for(node: Node, old: Node) -> None:
    """Gives the node the old one's readers and memory, and notes the layout that the model had there."""
    node.meta[STOCK] = old.meta.get(STOCK, value(old))
    share_memory(node, old)
    old.replace_all_uses_with(node)
