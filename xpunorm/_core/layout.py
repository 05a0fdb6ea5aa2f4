"""All that a planner knows of a tensor."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch

from .sizes import formula_of

ACCESS_BYTES = 16  # the widest load or store of a kernel

Tensors = dict[str, torch.Tensor]  # those that are present, by their names in the table of operands


class Described(Protocol):
    """A tensor or a `Layout`."""

    @property
    def shape(self) -> Sequence[int]: ...
    @property
    def dtype(self) -> torch.dtype: ...


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(size or 1 for size in shape[dim + 1 :]) for dim in range(len(shape)))


def memory_order(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """Returns a tensor's dimensions, the largest stride first, as an elementwise op would lay its result out."""
    order = list(range(len(shape)))
    places = [dim for dim in order if shape[dim] != 1 and strides[dim] != 0]
    ranked: list[int] = []
    for dim in places:  # by hand, because torch.compile cannot sort by strides that vary
        ranked.insert(len([other for other in ranked if strides[other] >= strides[dim]]), dim)
    for place, dim in zip(places, ranked):  # noqa: B905
        order[place] = dim
    return order


def inverse(order: Sequence[int]) -> list[int]:
    """Returns the permutation that undoes this one."""
    return [order.index(dim) for dim in range(len(order))]


class Layout(NamedTuple):
    """A tensor's shape, strides, dtype, device and address. Any of its numbers may be a `Size`."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    address: int = 0  # only its alignment matters, and what we allocate is aligned

    @classmethod
    def dense(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> "Layout":
        return cls(tuple(shape), dense_strides(shape), dtype, device)

    def copied(self) -> "Layout":
        return Layout.dense(self.shape, self.dtype, self.device)

    def transposed(self) -> "Layout":
        """Returns the layout with its first two dimensions exchanged."""
        shape, strides = ((sizes[1], sizes[0], *sizes[2:]) for sizes in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)

    @property
    def is_always_dense(self) -> bool:
        """Whether it is dense at every row count, and so needs no guard on its strides."""
        return _formulas(self.strides) == _formulas(dense_strides(self.shape))

    @property
    def is_dense(self) -> bool:
        return self.is_always_dense or merge_dims(self.shape, [self.strides]) in ([], [(math.prod(self.shape), (1,))])


Layouts = Mapping[str, Layout]


def _formulas(numbers: Sequence[int]) -> list[object]:
    return [formula_of(number) for number in numbers]


def merge_dims(sizes: Sequence[int], strides: Iterable[Sequence[int]]) -> list[tuple[int, tuple[int, ...]]]:
    """Returns the fewest (size, stride of each tensor) dimensions that address the same elements in order."""
    merged: list[tuple[int, tuple[int, ...]]] = []
    for size, steps in zip(sizes, zip(*strides, strict=True), strict=True):
        if size == 1:
            continue
        if merged and merged[-1][1] == tuple(step * size for step in steps):
            size *= merged.pop()[0]
        merged.append((size, steps))
    return merged
