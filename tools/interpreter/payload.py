"""The parts of a `send`: its descriptors, and the registers that it sends and fills."""

import re
from dataclasses import dataclass

import numpy as np

from .decode import Instruction
from .errors import Fault, Unknown
from .kernel import Kernel
from .numbers import Array
from .threads import Threads, place_of

_OPERANDS = re.compile(
    r"(?:null|r(?P<result>\d+)) (?:r(?P<addresses>\d+) (?:null|r(?P<data>\d+)):(?P<length>\d+)|r\[s0\.(?P<list>\d+)\])"
    r" (?P<extended>0x\w+) (?P<descriptor>0x\w+)"
)


def signed(value: int, bits: int) -> int:
    """Reads the lowest bits of a number as a signed one."""
    return (value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


@dataclass(frozen=True)
class Message:
    kernel: Kernel
    descriptor: int
    extended: int
    result: int | None  # the first register of each part
    first_address: int | None
    first_data: int | None
    data_registers: int
    # Panther Lake can gather what it sends: the bytes of register s0, from this one on, name the registers.
    first_listed: int | None

    def field(self, first: int, bits: int) -> int:
        return self.descriptor >> first & (1 << bits) - 1

    @property
    def operation(self) -> int:
        return self.field(0, 6)

    @property
    def is_prefetch(self) -> bool:
        return self.result is None and self.operation in (0, 3)

    @property
    def result_bytes(self) -> int:
        registers = self.field(20, 5)
        return (32 if registers == 31 else registers) * self.kernel.register_bytes  # the field cannot hold 32

    def result_place(self, size: int) -> int:
        """Returns where a result of that many bytes goes."""
        if self.result is None or size > self.result_bytes:
            raise Fault(f"a message returns {size} bytes, and has room for {self.result_bytes}")
        return place_of(self.kernel, "r", self.result)

    def _sent(self, threads: Threads, first: int | None, skipped: int, registers: int, size: int) -> Array:
        width = self.kernel.register_bytes
        if size > registers * width:
            raise Fault(f"a message needs {size} bytes, and is sent {registers * width}")
        if self.first_listed is None:
            assert first is not None
            return threads.bytes[:, first * width : first * width + size]
        start = place_of(self.kernel, "s") + self.first_listed + skipped
        listed = threads.bytes[threads.chosen[0], start : start + registers].astype(np.int64)
        return np.ascontiguousarray(threads.bytes[:, (listed[:, None] * width + np.arange(width)).ravel()[:size]])

    def addresses(self, threads: Threads, size: int) -> Array:
        """Returns the first bytes of the part that has the addresses, for each thread."""
        return self._sent(threads, self.first_address, 0, self.field(25, 4), size)

    def data(self, threads: Threads, size: int, address_bytes: int = 0) -> Array:
        """Returns the first bytes of the data, which in a gathered message follow `address_bytes` of addresses."""
        if self.first_listed is None:
            return self._sent(threads, self.first_data, 0, self.data_registers, size)
        skipped = -(-address_bytes // self.kernel.register_bytes)
        return self._sent(threads, None, skipped, self.field(25, 4) - skipped, size)


def message_of(kernel: Kernel, instruction: Instruction) -> Message:
    if not (found := _OPERANDS.fullmatch(" ".join(instruction.words))):
        raise Unknown("a message with these operands, as for a spill")

    def number(name: str) -> int | None:
        return None if found[name] is None else int(found[name])

    descriptors = int(found["descriptor"], 16), int(found["extended"], 16)
    registers = number("result"), number("addresses"), number("data")
    return Message(kernel, *descriptors, *registers, number("length") or 0, number("list"))
