"""Makes the nodes of a replacement, with their fake values. They wait at the graph's end until they are accepted."""

import operator
from collections.abc import Callable, Mapping, Sequence

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from ... import _compat
from .nodes import Argument, call
from .values import VALUE, Size, Value, constant, shape, tensors_in, value

Path = tuple[int, ...]  # to a result, through the tuples that a call returns
Like = tuple[Sequence[Size], torch.dtype]


class Builder:
    def __init__(self, graph: Graph, sizes: Mapping[object, Node], has_gradients: bool) -> None:
        self._graph, self._sizes, self._has_gradients = graph, sizes, has_gradients
        self.nodes: list[Node] = []

    def add(self, target: Callable[..., object] | str, args: Argument, kwargs: Argument, fake: Value) -> Node:
        with self._graph.inserting_before(self._graph.output_node()):
            node = self._graph.create_node(
                "call_method" if isinstance(target, str) else "call_function", target, args, kwargs
            )
        node.meta[VALUE] = fake
        self.nodes.append(node)
        return node

    def torch(self, target: Callable[..., object] | str, *args: Argument) -> Node:
        """A function of torch's, or a tensor's method by its name."""
        fakes = map_arg(args, value)
        with _compat.without_guards(tensors_in(fakes)[0]):
            return self.add(target, args, {}, call(target, tuple(fakes), {}))

    def index(self, node: Node, index: Argument) -> Node:
        return self.torch(operator.getitem, node, index)

    def size(self, node: Node, dim: int) -> Node | int:
        size = shape(node)[dim]
        if (known := constant(size)) is not None:
            return known
        return self._sizes.get(_compat.size_formula(size)) or self.torch("size", node, dim)  # type: ignore[arg-type]

    def permuted(self, node: Node, order: Sequence[int]) -> Node:
        """A node that has fewer dimensions gets them in front first, as in broadcasting."""
        for _ in range(len(order) - len(shape(node))):
            node = self.torch("unsqueeze", node, 0)
        return self.torch("permute", node, list(order))

    def ours(
        self, function: Callable[..., object], arguments: Mapping[str, Argument], results: Mapping[Path, Like]
    ) -> list[Node]:
        """A call of one of our functions, and a node for each of its results."""
        given = tensors_in(map_arg(list(arguments.values()), value))
        source, needs_gradient = given[0], self._has_gradients and any(each.requires_grad for each in given)
        made: dict[Path, Node] = {(): self.add(function, (), dict(arguments), None)}
        for path, (sizes, dtype) in results.items():
            for depth in range(1, len(path) + 1):
                if path[:depth] not in made:
                    made[path[:depth]] = self.add(
                        operator.getitem, (made[path[: depth - 1]], path[depth - 1]), {}, None
                    )
            with _compat.without_guards(source):
                made[path].meta[VALUE] = source.new_empty(sizes, dtype=dtype, requires_grad=needs_gradient)
        return [made[path] for path in results]

    def put_for(self, old: Node, result: Node) -> None:
        """Accepts the nodes, in the place of one."""
        for node in self.nodes:
            old.prepend(node)
        old.replace_all_uses_with(result)
        self._graph.erase_node(old)

    def discard(self) -> None:
        for node in reversed(self.nodes):
            self._graph.erase_node(node)


def like(node: Node) -> Like:
    return shape(node), value(node).dtype
