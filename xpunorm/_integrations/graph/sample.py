"""A few nodes of a graph, cut down to small sizes, to run on the CPU in float64.

Casts do nothing there. So two samples that agree do so to the last digits, and any difference is one of formula.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from ... import _compat
from .nodes import Argument, assigned, call, first, is_ours, kind, name
from .values import is_tensor, shape, traced, value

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


def _reshaped(tensor: Tensor, sizes: Sequence[int | tuple[int]]) -> Tensor:
    """`(dim,)` stands for the tensor's own size along that dimension."""
    return tensor.reshape([size if isinstance(size, int) else tensor.shape[size[0]] for size in sizes])


def _kept_dims(before: Sequence[int], after: Sequence[int]) -> dict[int, int]:
    """Those at either end that a reshape neither splits nor merges, from the result's to the operand's."""
    old, new = ([dim for dim, size in enumerate(sizes) if size != 1] for sizes in (before, after))
    kept = {}
    for end in (0, -1):
        while old and new and before[old[end]] == after[new[end]]:
            kept[new.pop(end)] = old.pop(end)
    return kept


def _fixed_sizes(node: Node) -> Iterator[int]:
    """That the node's constants depend on."""
    if kind(node) == "reshape":
        before, after = traced(shape(first(node))), traced(shape(node))
        kept = _kept_dims(before, after)
        yield from (size for dim, size in enumerate(before) if dim not in kept.values())
        yield from (size for dim, size in enumerate(after) if dim not in kept)
    elif kind(node) == "split" and name(node) not in ("chunk", "unbind"):
        whole = traced(shape(first(node)))
        for part in value(node):
            yield from itertools.chain(
                *(pair for pair in zip(whole, traced(part.shape), strict=True) if pair[0] != pair[1])
            )
    elif kind(node) in ("index", "cat"):
        for each in filter(is_tensor, node.all_input_nodes):
            sizes = zip(traced(shape(each))[:-1], traced(shape(node))[:-1], strict=False)
            yield from itertools.chain(*(pair for pair in sizes if pair[0] != pair[1] and _same_rank(each, node)))


def _same_rank(node: Node, other: Node) -> bool:
    return len(shape(node)) == len(shape(other))


def _leaves(leaves: Sequence[Node], nodes: Sequence[Node]) -> Iterator[Leaf]:
    """A row keeps its width, unless a weight would then be large."""
    fixed = {size for node in nodes for size in _fixed_sizes(node)}
    keeps_width = not any(kind(node) in ("linear", "matmul") for node in nodes)
    small, choices = dict[int, int](), itertools.cycle(_SMALL_SIZES)

    def cut(size: int) -> int:
        if size <= _KEPT_SIZE or size in fixed:
            return size
        return small.get(size) or small.setdefault(size, next(choices))

    for found in map(value, leaves):
        if isinstance(found, Tensor):
            sizes = traced(found.shape)
            whole = sizes[-1:] if keeps_width else ()
            yield Leaf((*map(cut, sizes[: len(sizes) - len(whole)]), *whole), found.is_complex())
        else:
            yield Leaf(
                None, number=(_compat.traced_size(found) or 0) if isinstance(found, torch.SymInt) else _ANY_FLOAT
            )


def _step(node: Node, results: dict[Node, _Result]) -> _Step:
    if kind(node) == "cast":
        return _Step("contiguous", (results[first(node)],), {})
    if kind(node) == "reshape":
        after = traced(shape(node))
        kept = _kept_dims(traced(shape(first(node))), after)
        sizes = [(kept[dim],) if dim in kept else size for dim, size in enumerate(after)]
        return _Step(_reshaped, (results[first(node)], sizes), {})
    args, kwargs = map_aggregate(
        map_arg((node.args, node.kwargs), results.__getitem__),
        lambda each: torch.float64 if isinstance(each, torch.dtype) else each,
    )
    if kind(node) == "blank":
        return _Step(torch.full_like, (results[first(node)], 0.0 if name(node) == "zeros_like" else torch.nan), {})
    runs_kernels = is_ours(node) or node.target is torch.ops.xpunorm.traced_norm.default
    return _Step(node.target, tuple(args), dict(kwargs) | ({"backend": "torch"} if runs_kernels else {}))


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
    steps = tuple(_step(node, results) for node in nodes)
    return Sample(tuple(_leaves(leaves, nodes)), tuple(results[node].index for node in outputs), repr(steps), steps)
