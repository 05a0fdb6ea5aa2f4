"""Counts what a launch executes, and estimates from that whether memory or the issue of instructions bounds it.

The cycles are a model, and nothing here was timed on a GPU. An instruction takes one cycle for each 16 lanes, twice
that for a 64-bit result, and four times for `math`. A `dpas` takes 16.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from .decode import Instruction
from .numbers import FLOATS, Array

LINE_BYTES = 64
_LANES_PER_CYCLE, _MATH_CYCLES, _DPAS_CYCLES = 16, 4, 16
_PIPES = ("float", "integer", "math", "matrix", "other")

Issue = Counter[str]  # the cycles on each pipe, and the counts of "instructions" and "dpas"


def issue_of(instructions: Iterable[Instruction]) -> Issue:
    """Returns what one thread issues for those instructions."""
    total = Issue()
    for each in instructions:
        type = each.words[0].partition(":")[2] if each.words and each.opcode != "send" else ""
        cycles = -(-each.count // _LANES_PER_CYCLE) * (2 if type in ("q", "uq", "df") else 1)
        if each.opcode == "dpas":
            total.update(matrix=_DPAS_CYCLES, dpas=1)
        elif each.opcode == "math":
            total["math"] += _MATH_CYCLES * cycles
        else:
            total["float" if type in FLOATS else "integer" if type else "other"] += cycles if type else 1
        total["instructions"] += 1
    return total


@dataclass
class Counts:
    """What some launches executed, summed over their threads. Prefetches touch no lines here."""

    issued: Issue = field(default_factory=Issue)
    atomics: int = 0
    lines_touched: int = 0  # a cache line counts once for each message that touches it
    _lines: set[int] = field(default_factory=set)

    def issue(self, block: Issue, threads: int) -> None:
        for name, count in block.items():
            self.issued[name] += count * threads

    def touch(self, threads: Array, addresses: Array, size: int) -> None:
        """Notes one message of each of those threads, which accesses `size` bytes at each address."""
        steps = np.append(np.arange(0, size, LINE_BYTES), size - 1)
        lines = (addresses[:, None] + steps) // LINE_BYTES
        self.lines_touched += len(np.unique(lines << 16 | threads[:, None]))
        self._lines.update(np.unique(lines).tolist())

    @property
    def distinct_lines(self) -> int:
        return len(self._lines)

    @property
    def bytes(self) -> int:
        """How much must cross between the GPU and its memory, if the caches are perfect."""
        return self.distinct_lines * LINE_BYTES

    def load(self, cycles_per_byte: float) -> tuple[float, float]:
        """Returns the time to issue over the time to move the bytes. Over 1, the kernel is bound by issue.

        At the low end, the pipes all issue at once. At the high end, they share one port.
        """
        cycles = [self.issued[pipe] for pipe in _PIPES]
        return max(cycles) / (self.bytes * cycles_per_byte), sum(cycles) / (self.bytes * cycles_per_byte)
