"""A few nodes of a graph, cut down to small sizes, to run on the CPU in float64.

Casts do nothing there. So two samples that agree do so to the last digits, and any difference is one of formula.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from ... import _compat, functional
from .effects import written_by
from .nodes import Argument, call, filled, first, is_ours, keywords, kind, name
from .values import fakes, shape, traced, value

_KEPT_SIZE = 4  # sizes up to this are not cut down
_SMALL_SIZES = (2, 4, 6)  # even, so that a weight can still be halved
_ANY_FLOAT = 0.3  # for a number that is one of the graph's arguments, which may change from call to call


class Leaf(NamedTuple):
    """An input: a tensor's shape, or a number."""

    shape: tuple[int, ...] | None
    is_complex: bool = False
    number: float = 0.0


def _middles(reshape: Node) -> tuple[list[int], list[int], dict[int, int]]:
    """Returns the sizes that a reshape splits or merges, before and after, and where each other dimension was."""
    before, after = traced(shape(first(reshape))), traced(shape(reshape))
    old, new = ([dim for dim, size in enumerate(sizes) if size != 1] for sizes in (before, after))
    kept = {}
    for end in (0, -1):
        while old and new and before[old[end]] == after[new[end]]:
            kept[new.pop(end)] = old.pop(end)
    return [before[dim] for dim in old], [after[dim] for dim in new], kept


class _Sizes:
    """The small size that stands for each real one. Those that a node's constants depend on stay as they are."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._small: dict[int, int] = {}
        self._factors: dict[int, list[int]] = {}
        self._choices = itertools.cycle(_SMALL_SIZES)
        self._keeps_width = not any(kind(node) in ("linear", "matmul") for node in nodes)  # a weight would be large
        for node in nodes:
            self._small.update({size: size for size in self._fixed_by(node)})

    def _fixed_by(self, node: Node) -> Iterator[int]:
        if kind(node) == "reshape":
            merged, parts = sorted(_middles(node)[:2], key=len)
            if len(merged) == 1 and traced(shape(node))[-1:] == traced(shape(first(node)))[-1:] != (1,):
                self._factors[merged[0]] = parts
            else:
                yield from (*merged, *parts)
        elif node.target is functional.qk_norm_rope:
            given = keywords(node)
            yield from traced(shape(given["cos"]))[-3:] if given["sin"] is None else ()
            sides = filter(None, (given["q"], given["k"])) if given["norm"] == "all_heads" else ()
            yield from (traced(shape(each))[-2] for each in sides)  # whose weights keep their widths
        elif kind(node) in ("index", "cat", "split") and name(node) != "chunk":
            tensors = fakes(node, *node.all_input_nodes)
            for sizes in zip(*(traced(each.shape)[:-1] for each in tensors), strict=False):
                yield from sizes if len(set(sizes)) > 1 and len({each.ndim for each in tensors}) == 1 else ()

    def small(self, size: int) -> int:
        if size in self._factors and size not in self._small:
            return math.prod(map(self.small, self._factors[size]))
        if size > _KEPT_SIZE and size not in self._small:
            self._small[size] = next(self._choices)
        return self._small.get(size, size)

    def leaf(self, node: Node) -> Leaf:
        if isinstance(found := value(node), torch.SymInt):
            return Leaf(None, number=_compat.traced_size(found) or 0)
        if not isinstance(found, Tensor):
            return Leaf(None, number=_ANY_FLOAT)
        sizes = traced(found.shape)
        whole = sizes[-1:] if self._keeps_width else ()
        return Leaf((*map(self.small, sizes[: len(sizes) - len(whole)]), *whole), found.is_complex())


class Sample:
    def __init__(self, leaves: Sequence[Node], nodes: Sequence[Node], outputs: Sequence[Node]) -> None:
        """Takes `nodes` in an order that can run. They must read only each other and the leaves."""
        self._given, self._nodes, self.outputs, self._sizes = leaves, nodes, outputs, _Sizes(nodes)
        self.leaves = [self._sizes.leaf(node) for node in leaves]
        names = {node: f"%{index}" for index, node in enumerate((*leaves, *nodes))}
        calls = [(n.target, map_arg((n.args, n.kwargs), names.get)) for n in nodes]
        shapes = [traced(each.shape) for each in fakes(*names)]
        # The same for each layer of a model, so that what is found of one holds for the rest.
        self.key = repr((self.leaves, calls, shapes, [names[node] for node in outputs]))

    def _value(self, node: Node, results: dict[Node, Argument]) -> Argument:
        if kind(node) in ("cast", "expand"):  # broadcasting does the work of the latter
            return results[first(node)].contiguous()
        if kind(node) == "blank":
            return torch.full_like(results[first(node)], 0.0 if name(node) == "zeros_like" else torch.nan)
        if kind(node) == "reshape":
            source, kept, small = results[first(node)], _middles(node)[2], self._sizes.small
            sizes = [source.shape[kept[dim]] if dim in kept else small(n) for dim, n in enumerate(traced(shape(node)))]
            return source.reshape(sizes)
        args, kwargs = filled(node, results, torch.dtype, torch.float64)
        if kind(node) == "ours":  # a traced op gives what its backward needs after its results
            kwargs |= {"backend": "torch"} | ({} if is_ours(node) else {"keep_sum": True, "trainable": True})
        if "normalized_shape" in kwargs:
            kwargs["normalized_shape"] = results[first(node)].shape[-len(kwargs["normalized_shape"]) :]
        elif kind(node) in ("rms_norm", "layer_norm"):
            args[1] = args[0].shape[-len(args[1]) :]
        return call(node.target, [args[0].clone(), *args[1:]] if written_by(node) else args, kwargs)

    def run(self, inputs: Sequence[Tensor | float]) -> list[Tensor]:
        results: dict[Node, Argument] = dict(zip(self._given, inputs, strict=True))
        for node in self._nodes:
            results[node] = self._value(node, results)
        return [results[node] for node in self.outputs]
