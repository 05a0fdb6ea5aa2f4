"""How a norm's rows are dealt out to work-groups, and where the backward's sums go. Both planners use this."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from .._core.layout import Layout
from .._core.rows import MAX_STRIDED_ROWS, NormTask, terms_name
from .._core.sizes import clamp, divide_up
from .._core.walks import Pattern, Walk, pattern_of, walk_of
from .._schema import operands
from .._schema.abi import Summing
from .._schema.operands import BROADCAST_GRADIENTS, SUMMED_GRADIENTS

_UNLIMITED = 2**24  # work-groups, where each is to take one step
_SHORT_SEGMENT = 16  # rows; partial sums for each of many shorter ones would rival the input in size
_FEW_BLOCKS = 8


class Side(NamedTuple):
    """The share of q, or of k, in one launch. Most ops have only the first."""

    task: NormTask
    tensors: dict[str, str]  # the tensor for each of the kernel's pointers
    tiles: int
    share: int  # how many work-groups this side gets before it is the other's turn
    blocks: int = 0  # backward: work-groups for each tile of each group


class Grid(NamedTuple):
    sides: list[Side]
    turns: int
    summing: dict[str, Summing]  # of the gradients in SUMMED_GRADIENTS that the launch gives
    walk: Walk | None = None
    pieces: int = 1  # blocks that share a segment

    @property
    def groups(self) -> int:
        return self.turns * sum(side.share for side in self.sides)


class Sum(NamedTuple):
    """A launch of `sum_partials`."""

    tensors: dict[str, str]
    segments: int | None
    blocks: int
    columns: int

    @property
    def planes(self) -> int:
        return (len(self.tensors) - 1) * (1 if self.segments is None else self.segments)

    @property
    def has_few_blocks(self) -> bool:
        """Whether each column has few partial sums. A parameter's never does, so one kernel serves every row count."""
        return self.segments is not None and self.blocks <= _FEW_BLOCKS


class BackwardGrids(NamedTuple):
    grids: list[Grid]  # several only where the gradients need the rows in different orders
    sums: list[Sum]
    scratch: dict[str, Layout]


def _tensors(task: NormTask, side: int) -> dict[str, str]:
    named = {name: operands.name_on(side, name) for name in operands.sides(task.layouts)[0]}
    return named | {"sin": "cos"} if task.rope and task.rope.matrices else named


def _weights(task: NormTask) -> list[int]:
    """Returns the ratio of q's row count to k's, at which both get through the tokens at one pace."""
    heads = [side.shape[-2] if task.k and task.spec.dims == 1 else 1 for side in task.sides]
    return [count // math.gcd(*heads) for count in heads]


def _sides(task: NormTask, tile: int) -> list[Side]:
    """Returns q's part of a launch, and k's if there is one. A `tile` of 0 spans the row."""
    sides = []
    for at, (own, weight) in enumerate(zip(task.sides, _weights(task), strict=True)):
        tiles = divide_up(own.width, tile) if tile else 1
        sides.append(Side(own, _tensors(own, at), tiles, weight * own.groups * tiles))
    return sides


def forward_grid(task: NormTask, rows_at_once: int, tile: int) -> Grid:
    sides = _sides(task, tile if task.elementwise else 0)
    return Grid(sides, divide_up(task.rows, rows_at_once * _weights(task)[0]), {})


class _Backward:
    def __init__(self, task: NormTask, rows_at_once: int, tile: int, resident: int) -> None:
        self.task, self.rows_at_once, self.sides = task, rows_at_once, _sides(task, tile)
        self.most_turns = max(1, (resident or _UNLIMITED) // sum(side.share for side in self.sides))
        self.scratch: dict[str, Layout] = {}
        self.sums: list[Sum] = []

    def temporary(self, name: str, *shape: int) -> str:
        self.scratch[name] = Layout.dense(shape, self.task.real, self.task.layouts["grad_out"].device)
        return name

    def _classify(self, name: str) -> Summing | Pattern:
        """Decides how a gradient is summed.

        One that the kernel cannot finish gets a temporary, which torch then sums.
        """
        task, own = self.task, self.task.layouts[name].shape
        own, at = (1,) * (len(task.shape) - len(own)) + own, len(task.shape) - task.spec.dims
        leading, row = task.shape[:at], task.shape[at:]
        if own[at:] != row and math.prod(own[at:]) == 1:
            self.temporary(terms_name(name), *leading, *own[at + 1 :], task.groups * self.sides[0].tiles)
            return Summing.along_row
        pattern = pattern_of(leading, own[:at]) if task.rows else ()
        walkable = not any(pattern) or (task.rows < MAX_STRIDED_ROWS and walk_of(leading, pattern) is not None)
        if own[at:] != row or not (walkable or all(pattern)):
            self.temporary(terms_name(name), *(own[:at] if walkable else leading), *row)
        return Summing.none if all(pattern) or not walkable else pattern if any(pattern) else Summing.all_rows

    def _is_crowded(self, walk: Walk) -> bool:
        return walk.steps < _SHORT_SEGMENT and walk.segments > self.most_turns

    def _pieces(self, walk: Walk) -> int:
        """Returns how many work-groups share a segment.

        That is as many as run at once, or enough for four waves where that would leave an eighth of the device idle.
        """
        wanted = self.most_turns // walk.segments
        if 8 * wanted * walk.segments < 7 * self.most_turns:
            wanted = clamp(walk.steps // (2 * _SHORT_SEGMENT), 1, divide_up(4 * self.most_turns, walk.segments))
        return clamp(divide_up(walk.steps, self.rows_at_once), 1, wanted)

    def _grid(self, summing: dict[str, Summing], walk: Walk | None, number: int) -> Grid:
        weights, pieces = _weights(self.task), 1
        if walk is None:
            turns = clamp(divide_up(self.task.rows, self.rows_at_once * weights[0]), 1, self.most_turns)
        else:
            pieces = 1 if Summing.whole_segment in summing.values() else self._pieces(walk)
            turns = walk.segments * pieces
        sides = []
        for at, side in enumerate(self.sides):
            tensors = {
                pointer: terms_name(name) if terms_name(name) in self.scratch else name
                for pointer, name in side.tensors.items()
                if pointer in summing or pointer not in SUMMED_GRADIENTS
            }
            blocks, columns = turns * weights[at], side.task.groups * side.task.width
            for array, kind in (("partials", Summing.all_rows), ("segment_partials", Summing.segment)):
                if gradients := {name: tensors[name] for name in summing if name in tensors and summing[name] is kind}:
                    name = operands.name_on(at, f"{array}{number or ''}")
                    tensors[array] = self.temporary(name, len(gradients), blocks, columns)
                    segments, each = (walk.segments, pieces) if walk and kind is Summing.segment else (None, blocks)
                    self.sums.append(Sum({"partials": name, **gradients}, segments, each, columns))
            if self.task.spec.normalise and any(each.tiles > 1 for each in self.sides):
                rows = side.task.rows * side.task.groups
                tensors["row_sums"] = self.temporary(operands.name_on(at, "row_sums"), rows, side.tiles, 2)
            sides.append(side._replace(tensors=tensors, blocks=blocks))
        return Grid(sides, turns, summing, walk, pieces)

    def _orders(self) -> Iterator[tuple[dict[str, Summing], Walk | None]]:
        wanted = [name for name in SUMMED_GRADIENTS if any(name in side.tensors for side in self.sides)]
        kinds = {name: self._classify(name) if name in BROADCAST_GRADIENTS else Summing.all_rows for name in wanted}
        in_any_order = {name: kind for name, kind in kinds.items() if isinstance(kind, Summing)}
        patterns = dict.fromkeys(kind for kind in kinds.values() if isinstance(kind, tuple))
        for pattern in patterns:
            walk = walk_of(self.task.shape[: -self.task.spec.dims], pattern)
            assert walk is not None
            crowded = self._is_crowded(walk)
            own = {
                name: Summing.whole_segment if crowded else Summing.segment for name in kinds if kinds[name] == pattern
            }
            if not (crowded and Summing.all_rows in in_any_order.values()):
                own, in_any_order = own | in_any_order, {}
            yield {name: own[name] for name in kinds if name in own}, walk
        if in_any_order or not patterns:
            yield in_any_order, None

    def grids(self) -> BackwardGrids:
        grids = [self._grid(summing, walk, number) for number, (summing, walk) in enumerate(self._orders())]
        return BackwardGrids(grids, self.sums, self.scratch)


def backward_grids(task: NormTask, rows_at_once: int, tile: int, resident: int) -> BackwardGrids:
    """Deals out a backward's rows. About `resident` work-groups run in all; with 0, each takes its rows once."""
    return _Backward(task, rows_at_once, tile, resident).grids()
