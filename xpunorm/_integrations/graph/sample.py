"""A few nodes of a graph, cut down to small sizes, to run on the CPU in float64.

Casts do nothing there. So two samples that agree do so to the last digits, and any difference is one of formula.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from ... import _compat, functional
from .nodes import Argument, argument, assigned, call, first, is_ours, keywords, kind, name
from .values import is_known, shape, tensors_in, traced, value

_KEPT_SIZE = 4  # and any below it
_SMALL_SIZES = (2, 4, 6)  # even, so that a weight can still be halved
_ANY_FLOAT = 0.3  # for a number that is one of the graph's arguments, which may change from call to call


class Leaf(NamedTuple):
    """An input: a tensor's shape, or a number."""

    shape: tuple[int, ...] | None
    is_complex: bool = False
    number: float = 0.0


@dataclass(frozen=True)
class _Result:
    """Of an earlier step. The leaves come first."""

    index: int


class _Step(NamedTuple):
    target: Callable[..., object] | str
    args: tuple[Argument, ...]
    kwargs: dict[str, Argument]


def _middles(reshape: Node) -> tuple[list[int], list[int], dict[int, int]]:
    """The sizes that it splits or merges, before and after; and where each other dimension of its result was."""
    before, after = traced(shape(first(reshape))), traced(shape(reshape))
    old, new = ([dim for dim, size in enumerate(sizes) if size != 1] for sizes in (before, after))
    kept = {}
    for end in (0, -1):
        while old and new and before[old[end]] == after[new[end]]:
            kept[new.pop(end)] = old.pop(end)
    return [before[dim] for dim in old], [after[dim] for dim in new], kept


def _parts(node: Node) -> list[int]:
    """Their sizes, if it joins or splits two or more along a dimension other than the last."""
    if kind(node) == "cat":
        tensors, dim = tensors_in([*map(value, first(node))]), argument(node, 1, "dim", 0)
    elif name(node) == "split_with_sizes":
        tensors, dim = tensors_in(value(node)), argument(node, 2, "dim", 0)
    else:
        return []
    rank = tensors[0].ndim
    is_plain = (
        len(tensors) > 1 and all(each.ndim == rank and is_known(each) for each in tensors) and dim % rank < rank - 1
    )
    return [traced(each.shape)[dim] for each in tensors] if is_plain else []


def _reshaped(tensor: Tensor, sizes: Sequence[int | tuple[int]]) -> Tensor:
    """`(dim,)` stands for the tensor's own size along that dimension."""
    return tensor.reshape([size if isinstance(size, int) else tensor.shape[size[0]] for size in sizes])


class _Sizes:
    """The small size that stands for each real one. Those that a node's constants depend on stay as they are."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._small: dict[int, int] = {}
        self._factors: dict[int, list[int]] = {}
        self._terms: dict[int, list[int]] = {}
        self._choices = itertools.cycle(_SMALL_SIZES)
        self._keeps_width = not any(kind(node) in ("linear", "matmul") for node in nodes)  # a weight would be large
        for node in nodes:
            self._small.update({size: size for size in self._fixed_by(node)})
        for total in self._terms.keys() & {*self._small, *self._factors}:
            self._small.update({size: size for size in (total, *self._terms[total], *self._factors.get(total, ()))})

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
        elif (parts := _parts(node)) and self._terms.setdefault(sum(parts), parts) == parts:
            return
        elif kind(node) in ("index", "cat", "split") and name(node) != "chunk":
            tensors = tensors_in([value(each) for each in (node, *node.all_input_nodes)])
            for sizes in zip(*(traced(each.shape)[:-1] for each in tensors), strict=False):
                yield from sizes if len(set(sizes)) > 1 and len({each.ndim for each in tensors}) == 1 else ()

    def small(self, size: int) -> int:
        if size in self._terms and size not in self._small:
            return sum(map(self.small, self._terms[size]))
        if size in self._factors and size not in self._small:
            return math.prod(map(self.small, self._factors[size]))
        return (
            size if size <= _KEPT_SIZE else self._small.get(size) or self._small.setdefault(size, next(self._choices))
        )

    def leaf(self, node: Node) -> Leaf:
        if isinstance(found := value(node), torch.SymInt):
            return Leaf(None, number=_compat.traced_size(found) or 0)
        if not isinstance(found, Tensor):
            return Leaf(None, number=_ANY_FLOAT)
        sizes = traced(found.shape)
        whole = sizes[-1:] if self._keeps_width else ()
        return Leaf((*map(self.small, sizes[: len(sizes) - len(whole)]), *whole), found.is_complex())


def _step(node: Node, results: dict[Node, _Result], sizes: _Sizes) -> _Step:
    if kind(node) == "cast":
        return _Step("contiguous", (results[first(node)],), {})
    if kind(node) == "reshape":
        kept = _middles(node)[2]
        wanted = [(kept[dim],) if dim in kept else sizes.small(size) for dim, size in enumerate(traced(shape(node)))]
        return _Step(_reshaped, (results[first(node)], wanted), {})
    if name(node) == "split_with_sizes" and (parts := _parts(node)):
        return _Step(name(node), (results[first(node)], [*map(sizes.small, parts)], argument(node, 2, "dim", 0)), {})
    if kind(node) == "blank":
        return _Step(torch.full_like, (results[first(node)], 0.0 if name(node) == "zeros_like" else torch.nan), {})
    args, kwargs = map_aggregate(
        map_arg((node.args, node.kwargs), results.__getitem__),  # type: ignore[arg-type]
        lambda each: torch.float64 if isinstance(each, torch.dtype) else each,
    )
    if node.target is torch.ops.xpunorm.traced_norm.default:  # what its backward needs comes after its results
        kwargs = dict(kwargs) | {"backend": "torch", "keep_sum": True, "keep_stats": True}
    return _Step(node.target, tuple(args), dict(kwargs) | ({"backend": "torch"} if is_ours(node) else {}))


def _with_row_shape(step: _Step) -> _Step:
    """A norm's `normalized_shape` follows its input's."""
    args, kwargs = list(step.args), step.kwargs
    if "normalized_shape" in kwargs:
        input = args[0] if args else kwargs["input"]
        kwargs["normalized_shape"] = input.shape[-len(kwargs["normalized_shape"]) :]
    elif getattr(step.target, "__name__", "") in ("rms_norm", "layer_norm"):
        args[1] = args[0].shape[-len(args[1]) :]
    return _Step(step.target, tuple(args), kwargs)


@dataclass(frozen=True)
class Sample:
    """Those from the layers of one model compare equal, so that what is found of one holds for the rest."""

    leaves: tuple[Leaf, ...]
    outputs: tuple[int, ...]
    text: str
    steps: tuple[_Step, ...] = field(compare=False)

    def run(self, inputs: Sequence[Tensor | float]) -> list[Tensor]:
        results: list[Argument] = list(inputs)
        for step in self.steps:
            args, kwargs = map_aggregate(
                (step.args, step.kwargs), lambda each: results[each.index] if isinstance(each, _Result) else each
            )
            args = (args[0].clone(), *args[1:]) if step.target is assigned else args
            results.append(call(*_with_row_shape(_Step(step.target, args, dict(kwargs)))))
        return [results[index] for index in self.outputs]


def sample(leaves: Sequence[Node], nodes: Sequence[Node], outputs: Sequence[Node]) -> Sample:
    """`nodes` are in an order that can run, and read only each other and the leaves."""
    results = {node: _Result(index) for index, node in enumerate((*leaves, *nodes))}
    sizes = _Sizes(nodes)
    steps = tuple(_step(node, results, sizes) for node in nodes)
    return Sample(tuple(map(sizes.leaf, leaves)), tuple(results[node].index for node in outputs), repr(steps), steps)
