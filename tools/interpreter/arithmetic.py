"""The instructions that compute: each becomes a function that reads its sources, applies a formula, and writes."""

import operator
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from . import numbers
from .decode import Instruction, Operand, Register
from .errors import Unknown
from .kernel import Kernel
from .numbers import FLOATS, Array
from .threads import Action, Reader, Threads, lane_chooser, predicate_reader, reader, write_flag, writer

Formula = Callable[..., Array]

_TESTS: dict[str, Formula] = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_TESTS["un"] = lambda a, b: np.isnan(a) | np.isnan(b)
_LOGIC: dict[str, Formula] = {"and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert}
_WORD = 0xFFFFFFFF
_BIT = np.arange(32)
_FORMULAS: dict[str, Formula] = {
    **_LOGIC,
    "mov": lambda a: a,
    "add": operator.add,
    "add3": lambda a, b, c: a + b + c,
    "mul": operator.mul,
    "mad": lambda a, b, c: a + b * c,
    "rndz": np.trunc,
    "rndd": np.floor,
    "rnde": np.rint,
    "cbit": lambda a: (a[..., None] >> _BIT & 1).sum(-1),
    "bfrev": lambda a: ((a[..., None] >> _BIT & 1) << _BIT[::-1]).sum(-1),
    "fbl": lambda a: np.where(a & _WORD == 0, -1, (((a & -a) - 1)[..., None] >> _BIT & 1).sum(-1)),
    "lzd": lambda a: ((a & _WORD)[..., None] >> _BIT == 0).sum(-1),
    "math.inv": lambda a: 1 / a,
    "math.sqt": np.sqrt,
    "math.rsqt": lambda a: 1 / np.sqrt(a),
    "math.exp": np.exp2,
    "math.log": np.log2,
}
_KEEPS_DENORMALS = 0x4C0  # the control register's bits for float16, float32 and float64


def _wide_reader(kernel: Kernel, instruction: Instruction, operand: Operand) -> Reader:
    """Returns a function that reads a source in a wide type, with its modifiers applied."""
    read, type = reader(kernel, instruction, operand)
    if not isinstance(operand, Register):
        constant = numbers.widened(read(None), type)  # type: ignore[arg-type]
        return lambda threads: constant
    modifiers, is_logic = operand.modifiers, instruction.opcode in _LOGIC

    def read_wide(threads: Threads) -> Array:
        value = numbers.widened(read(threads), type)
        if not modifiers:
            return value
        value = abs(value) if "abs" in modifiers else value
        return value if modifiers == "(abs)" else ~value if is_logic else -value

    return read_wide


def _boolean_function(table: int) -> Formula:
    """Returns the formula of `bfn`. Bit `a + 2 * b + 4 * c` of the table is the result for those three bits."""

    def formula(*sources: Array) -> Array:
        result = np.zeros((1, 1), np.int64)
        for row in (row for row in range(8) if table >> row & 1):
            a, b, c = (source if row >> at & 1 else ~source for at, source in enumerate(sources))
            result = result | a & b & c
        return result

    return formula


def _shift(opcode: str, destination: str, source: str) -> Formula:
    most, bits = 63 if "q" in destination + source else 31, 8 * numbers.size(source)
    if opcode == "shl":
        return lambda a, count: a << (count & most)
    if opcode == "asr":
        return lambda a, count: a << 64 - bits >> 64 - bits >> (count & most)
    kept = np.uint64((1 << bits) - 1)
    return lambda a, count: ((a.view(np.uint64) & kept) >> (count & most).view(np.uint64)).view(np.int64)


def _rotate_left(type: str, direction: int) -> Formula:
    bits = 8 * numbers.size(type)
    if bits == 64:
        raise Unknown("a rotation of 64 bits")
    return lambda a, count: (a := a % (1 << bits)) << (count := direction * count % bits) | a >> bits - count


def _comparison(instruction: Instruction, types: list[str]) -> Formula:
    if instruction.condition is None or instruction.condition.test not in _TESTS:
        raise Unknown("this condition")
    test = _TESTS[instruction.condition.test]
    return (lambda a, b: test(a.view(np.uint64), b.view(np.uint64))) if "uq" in types else test


def _formula(instruction: Instruction, destination: str, types: list[str]) -> Formula:
    """Returns the instruction's result as a function of its sources' wide values."""
    opcode, variant = instruction.opcode, instruction.variant
    if opcode in ("shl", "shr", "asr"):
        return _shift(opcode, destination, types[0])
    if opcode in ("rol", "ror"):
        return _rotate_left(types[0], 1 if opcode == "rol" else -1)
    if opcode == "bfn":
        return _boolean_function(int(variant, 16))
    if opcode == "madm" or (opcode == "mad" and "df" in types):
        return lambda a, b, c: numbers.fused_multiply_add(b, c, a)
    if opcode == "mov" and types == ["uq"] and destination in FLOATS:
        return lambda a: a.view(np.uint64)
    if opcode == "csel":
        test = _comparison(instruction, types)
        return lambda a, b, c: np.where(test(c, np.zeros_like(c)), a, b)
    if opcode == "sel":  # with a condition it is min or max, which prefer a number to a NaN
        test = _comparison(instruction, types)
        return lambda a, b: np.where(test(a, b) | (b != b), a, b)
    if (name := f"{opcode}.{variant}" if variant else opcode) not in _FORMULAS:
        raise Unknown(f"the instruction {name}")
    return _FORMULAS[name]


class _Builder:
    """Makes the action of one instruction. Each public method serves one kind."""

    def __init__(self, kernel: Kernel, instruction: Instruction) -> None:
        self._kernel, self._instruction = kernel, instruction
        self.destination, self.sources = instruction.operands()
        self.types = [reader(kernel, instruction, source)[1] for source in self.sources]
        self._reads = [_wide_reader(kernel, instruction, source) for source in self.sources]
        self._write = writer(kernel, instruction, self.destination)
        # A predicate on `sel` chooses between the sources, and masks nothing.
        self._lanes = lane_chooser(instruction, predicated=instruction.opcode != "sel")

    def _wide(self, threads: Threads) -> list[Array]:
        return [read(threads) for read in self._reads]

    def _narrowed(self, threads: Threads, value: Array) -> Array:
        type = self.destination.type
        mode = threads.rounding_mode() if type in FLOATS else numbers.NEAREST
        return numbers.narrowed(value, type, mode, bool(self.destination.modifiers))

    def _finish(self, threads: Threads, stored: Array) -> None:
        """Writes the result. A condition compares that with zero."""
        instruction, lanes = self._instruction, self._lanes(threads)
        if (condition := instruction.condition) and instruction.opcode not in ("sel", "csel"):
            value = numbers.widened(stored, self.destination.type)
            write_flag(threads, instruction, condition.flag, _comparison(instruction, [])(value, 0), lanes)
        self._write(threads, stored, lanes)

    def _accumulator_writer(self) -> Callable[[Threads, Array], None]:
        write = writer(self._kernel, self._instruction, Register("acc", 0, 0, "1", "ud", ""))
        return lambda threads, value: write(threads, value.astype(np.uint32), self._lanes(threads))

    def only_moves_bits(self) -> bool:
        """Whether the result is a source's bits. Moves that are typed as floats carry integers and pointers too."""
        modified = any(isinstance(each, Register) and each.modifiers for each in (self.destination, *self.sources))
        return not modified and set(self.types) == {self.destination.type}

    def move(self) -> Action:
        read = reader(self._kernel, self._instruction, self.sources[0])[0]
        return lambda threads: self._finish(threads, read(threads))

    def select(self) -> Action:
        holds = predicate_reader(self._instruction)
        if self.only_moves_bits():
            a, b = (reader(self._kernel, self._instruction, source)[0] for source in self.sources)
            return lambda threads: self._finish(threads, np.where(holds(threads), a(threads), b(threads)))
        return lambda t: self._finish(t, self._narrowed(t, np.where(holds(t), *self._wide(t))))

    def compare(self) -> Action:
        instruction, test = self._instruction, _comparison(self._instruction, self.types)
        type, condition = self.destination.type, instruction.condition
        assert condition is not None

        def action(threads: Threads) -> None:
            holds, lanes = test(*self._wide(threads)), self._lanes(threads)
            write_flag(threads, instruction, condition.flag, holds, lanes)
            self._write(threads, (-holds.astype(f"i{numbers.size(type)}")).view(numbers.STORED[type]), lanes)

        return action

    def compute(self) -> Action:
        formula = _formula(self._instruction, self.destination.type, self.types)
        is_float = self.types[0] in FLOATS
        keeps_product = self._instruction.opcode == "mul" and self.destination[:2] == ("acc", 0) and not is_float

        def action(threads: Threads) -> None:
            values = self._wide(threads)
            if is_float and threads.control[threads.chosen[0]] & _KEEPS_DENORMALS != _KEEPS_DENORMALS:
                raise Unknown("arithmetic that flushes denormals")
            if is_float and threads.rounding_mode() != numbers.NEAREST:  # float64 would round to nearest on the way
                values = [value.astype(np.longdouble) for value in values]
            result = formula(*values)
            if keeps_product:
                threads.product = result
            self._finish(threads, self._narrowed(threads, result))

        return action

    def finish_product(self) -> Action:
        """Serves `macl` and `mach`. A `mul` has left the first source times the low 16 bits of the second."""
        instruction, keep = self._instruction, self._accumulator_writer()
        # Arc A has no `macl`. There, `mach` stands for it unless it also writes the accumulator.
        gives_high = instruction.opcode == "mach" and (
            self._kernel.register_bytes == 64 or "AccWrEn" in instruction.options
        )

        def action(threads: Threads) -> None:
            a, b = self._wide(threads)
            product = threads.product + (a * (b >> 16) << 16)
            if gives_high:
                keep(threads, product)
            self._finish(threads, self._narrowed(threads, product >> 32 if gives_high else product))

        return action

    def with_carry(self) -> Action:
        """Serves `addc` and `subb`, which leave their carry or borrow in the accumulator."""
        sign, keep = 1 if self._instruction.opcode == "addc" else -1, self._accumulator_writer()

        def action(threads: Threads) -> None:
            a, b = self._wide(threads)
            total = (a & _WORD) + sign * (b & _WORD)
            keep(threads, total >> 32 & 1)
            self._finish(threads, self._narrowed(threads, total))

        return action

    def first_guess(self) -> Action:
        """Serves `math.invm` and `math.rsqtm`, which begin an exact division or square root that `madm` refines.

        Their flag says that a lane needs no refining. A GPU sets it for zeros, infinities and NaNs. Here it is also
        set for extreme operands, since the extra exponent bits that `madm` has for those are not kept.
        """
        instruction, divides = self._instruction, self._instruction.variant == "invm"
        condition, largest = instruction.condition, float(np.finfo(numbers.STORED[self.types[0]]).max) ** 0.25
        assert condition is not None

        def action(threads: Threads) -> None:
            values, lanes = self._wide(threads), self._lanes(threads)
            exact = values[0] / values[1] if divides else np.sqrt(values[0])
            is_final = np.isnan(exact)
            for value in values:
                is_final = is_final | ~((abs(value) < largest) & (abs(value) > 1 / largest))
            fraction, exponent = np.frexp(1 / (values[1] if divides else exact))
            guess = np.ldexp(fraction.astype(np.float32).astype(np.float64), exponent)
            write_flag(threads, instruction, condition.flag, is_final, lanes)
            self._write(threads, self._narrowed(threads, np.where(is_final, exact, guess)), lanes)

        return action


def action_of(kernel: Kernel, instruction: Instruction) -> Action:
    opcode = instruction.opcode
    if instruction.variant == "rsqtm":  # whose second source, if it is printed, is not used
        instruction = replace(instruction, words=instruction.words[:2])
    if instruction.words[:1] and instruction.words[0].startswith("null") and opcode in ("mov", "add"):
        if instruction.condition is None:  # it only passes time, and may read the null register
            return lambda threads: None
    builder = _Builder(kernel, instruction)
    if opcode == "mov" and builder.only_moves_bits():
        return builder.move()
    if opcode == "sel" and instruction.predicate:
        return builder.select()
    if opcode == "cmp":
        return builder.compare()
    if opcode in ("macl", "mach"):
        return builder.finish_product()
    if opcode in ("addc", "subb"):
        return builder.with_carry()
    return builder.first_guess() if instruction.variant in ("invm", "rsqtm") else builder.compute()
