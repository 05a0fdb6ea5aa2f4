"""The order in which a backward takes the rows, so that a broadcast operand's gradient adds up in registers.

A segment is the rows that share one row of the operand: for (B, 1, D) beside (B, T, D), one batch.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

Pattern = tuple[bool, ...]  # for each leading dimension of the input that is longer than 1: whether the operand has it


class Walk(NamedTuple):
    """The order of the rows, segment by segment. `Walk` in _schema/abi.py has the formula."""

    segments: int
    steps: int  # the rows in each segment
    run: int  # how many of those are evenly spaced
    after: int  # and how far apart they are


def pattern_of(leading: Sequence[int], own: Sequence[int]) -> Pattern:
    return tuple(kept != 1 for size, kept in zip(leading, own, strict=True) if size != 1)


def walk_of(leading: Sequence[int], pattern: Pattern) -> Walk | None:
    """Returns the walk for a pattern whose dimensions merge into (summed, kept, summed, kept) or fewer. Else None."""
    sizes = zip(pattern, [size for size in leading if size != 1], strict=True)
    runs = [math.prod(size for _, size in run) for _, run in itertools.groupby(sizes, lambda each: each[0])]
    runs += [] if pattern[-1] else [1]
    if len(runs) > 4:
        return None
    laps, before, run, after = [1] * (4 - len(runs)) + runs
    return Walk(before * after, laps * run, run, after)
