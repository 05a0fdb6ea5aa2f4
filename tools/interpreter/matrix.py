"""`dpas`, the matrix engine's instruction. `dpas.8xR D C B A` computes `D = C + A @ B`, and names B before A.

A has R rows of 16 elements, one after another. B has 16 rows, with a column for each lane; each 32-bit word of it holds
one column's elements from two rows. C and D have a register for each row.
"""

import numpy as np

from . import numbers
from .decode import Instruction, Register
from .errors import Unknown
from .kernel import Kernel
from .numbers import Array
from .threads import Action, Threads, lanes_run, place_of

_DEPTH = 16


def action_of(kernel: Kernel, instruction: Instruction) -> Action:
    steps, rows = map(int, instruction.variant.split("x"))
    lanes, choose = instruction.count, lanes_run(instruction)
    result, sources = instruction.operands()
    total, right, left = (source for source in sources if isinstance(source, Register))
    if (
        steps != 8
        or result.type != "f"
        or total.type != "f"
        or left.type not in ("hf", "bf")
        or right.type != left.type
    ):
        raise Unknown("a dpas of these types")
    if total.file == "null" and result.number == right.number == left.number and "Atomic" in instruction.options:
        return lambda threads: None  # a dummy, with which the compiler works round an erratum of Arc A

    def columns(register: Register, count: int) -> slice:
        first = place_of(kernel, "r", register.number) // numbers.size(register.type) + register.element
        return slice(first, first + count)

    def read(threads: Threads, register: Register, count: int) -> Array:
        stored = threads.typed[register.type][threads.chosen, columns(register, count)]
        return numbers.widened(stored, register.type)

    def action(threads: Threads) -> None:
        a = read(threads, left, rows * _DEPTH).reshape(-1, rows, _DEPTH)
        b = read(threads, right, _DEPTH * lanes).reshape(-1, _DEPTH // 2, lanes, 2).swapaxes(2, 3)
        product = (a @ b.reshape(-1, _DEPTH, lanes)).reshape(-1, rows * lanes)
        if total.file != "null":
            product += read(threads, total, rows * lanes)
        where, written = (threads.chosen, columns(result, rows * lanes)), choose(threads)[threads.chosen]
        if not written.all():
            product = np.where(np.tile(written, rows), product, threads.typed["f"][where])
        threads.typed["f"][where] = product

    return action
