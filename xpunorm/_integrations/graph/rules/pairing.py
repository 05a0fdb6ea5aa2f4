"""Finds out which elements a candidate rotation pairs, and where in its tables each factor is.

Every entry of the tables is given a number of its own, its code. With ones in the first member of each pair and
zeros in the second, or the other way round, each result is then the code of the entry that it was multiplied by.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..sample import Leaf, Sample


class Run(NamedTuple):
    """A run of evenly spaced entries of one table, whose own dimensions are taken as one."""

    table: int
    start: int
    step: int
    length: int
    negated: bool


class Turn(NamedTuple):
    rotary_dim: int
    interleaved: bool
    regrouped: bool  # the pairs are read side by side, and their first members are then put before all the second
    runs: tuple[Run, ...]  # cos and sin; or the four entries of each pair's matrix


def _entries(leaf: Leaf, own: int) -> int:
    assert leaf.shape is not None
    return math.prod(leaf.shape[-own:]) * (2 if leaf.is_complex else 1)


def _coded(leaf: Leaf, own: int, first_code: int) -> Tensor:
    assert leaf.shape is not None
    codes = torch.arange(first_code, first_code + _entries(leaf, own), dtype=torch.float64)
    codes = torch.view_as_complex(codes.view(-1, 2)) if leaf.is_complex else codes
    return codes.view(leaf.shape[-own:]).expand(leaf.shape)


def _run(codes: Tensor, first_codes: Sequence[int]) -> Run | None:
    """Finds the run that has those codes. `first_codes` has each table's first code, and then the one past the end."""
    negated = bool(codes[0] < 0)
    codes = -codes if negated else codes
    step = int(codes[1] - codes[0]) if len(codes) > 1 else 1
    if step < 1 or not torch.equal(codes, codes[0].floor() + step * torch.arange(len(codes))):
        return None
    for table, (first, end) in enumerate(itertools.pairwise(first_codes)):
        if first <= codes[0] and codes[-1] < end:
            return Run(table, int(codes[0]) - first, step, len(codes), negated)
    return None


def _layouts(from_a: Tensor, from_b: Tensor, is_a: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Yields the codes that our op's tables would need: for each pair, for each element, or as matrices."""
    cos, sin = torch.where(is_a, from_a, from_b), torch.where(is_a, -from_b, from_a)
    if torch.equal(cos[is_a], cos[~is_a]) and torch.equal(sin[is_a], sin[~is_a]):
        yield cos[is_a], sin[is_a]
    yield cos, sin
    yield from_a[is_a], from_b[is_a], from_a[~is_a], from_b[~is_a]


def turn_of(sample: Sample, own_dims: tuple[int, ...]) -> Turn | None:
    """Finds the rotation that a sample makes. Its leaves are the rows, a table for each of `own_dims`, and numbers."""
    rows, *rest = sample.leaves
    tables, numbers = list(zip(rest, own_dims, strict=False)), [leaf.number for leaf in rest[len(own_dims) :]]
    assert rows.shape is not None
    sizes, width = rows.shape, rows.shape[-1]
    first_codes = list(itertools.accumulate((_entries(*each) for each in tables), initial=1))
    coded = [_coded(*each, first) for each, first in zip(tables, first_codes, strict=False)]

    def response(row: Tensor, tables: Sequence[Tensor]) -> Tensor:
        return sample.run([row.double().expand(sizes).contiguous(), *tables, *numbers])[0].reshape(-1, width)[0]

    try:
        passed_on = response(torch.ones(width), [torch.zeros_like(each) for each in coded])
    except Exception:  # whatever the model's own nodes raise
        return None
    size = int((passed_on == 0).sum())
    if size == 0 or size % 2 or not passed_on.isfinite().all() or passed_on[:size].any():
        return None
    columns = torch.arange(width)
    as_pairs = columns.view(2, -1).T.flatten()
    for interleaved, regrouped in ((False, False), (True, False), (True, True))[: 3 if size == width else 2]:
        is_a = columns % 2 == 0 if interleaved else columns < size // 2
        from_a, from_b = (response(each, coded)[as_pairs if regrouped else columns[:size]] for each in (is_a, ~is_a))
        for codes in _layouts(from_a, from_b, is_a[:size]):
            if all(runs := [_run(each, first_codes) for each in codes]):
                return Turn(size, interleaved, regrouped, tuple(filter(None, runs)))
    return None
