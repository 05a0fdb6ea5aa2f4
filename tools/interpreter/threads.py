"""The registers of many hardware threads, and the functions that read and write an instruction's operands.

Every instruction computes for all the threads at once, and writes only to those that are running it.
"""

from collections.abc import Callable

import numpy as np

from . import numbers
from .counts import Counts
from .decode import Flag, Immediate, Instruction, Operand, Register
from .errors import Fault, Unknown
from .kernel import Kernel
from .memory import Memories
from .numbers import Array

JUNK = 0x7F  # what a register holds at first: a huge number in every type, and no valid address
MAX_LANES = 32
_LANE_BITS = (1 << np.arange(MAX_LANES)).astype(np.uint32)
# The registers that are not general ones lie after those, in the same array: their first byte, and the size of each.
_SPECIAL = {"f": (0, 4), "ce": (32, 4), "cr": (48, 16), "a": (64, 64), "s": (128, 64), "acc": (192, 0)}
_SPECIAL_BYTES = 192 + 8 * 64  # with eight accumulators


def place_of(kernel: Kernel, file: str, number: int = 0) -> int:
    """Returns where a register begins, among a thread's bytes."""
    if file == "r":
        return number * kernel.register_bytes
    first, size = _SPECIAL[file]
    return kernel.registers * kernel.register_bytes + first + number * (size or kernel.register_bytes)


class Threads:
    """The threads of some work-groups. Those of one work-group are next to each other."""

    def __init__(self, kernel: Kernel, count: int, memories: Memories, counts: Counts | None) -> None:
        self.count, self.memories, self.counts = count, memories, counts
        self.bytes = np.full((count, place_of(kernel, "f") + _SPECIAL_BYTES), JUNK, np.uint8)
        self.typed = {name: self.bytes.view(dtype) for name, dtype in numbers.STORED.items()}
        words = self.typed["ud"]
        self.flags = words[:, place_of(kernel, "f") // 4 :]
        self.lane_mask = words[:, place_of(kernel, "ce") // 4]  # a bit for each lane that has not branched elsewhere
        self.control = words[:, place_of(kernel, "cr") // 4]
        self.control[:] = 0
        # The whole product of the last `mul` into the accumulator, which keeps more than 32 bits for `mach`.
        self.product: Array = None
        self.run(np.ones(count, bool))

    def run(self, running: Array) -> None:
        """Says which threads the next instructions are for."""
        self.running, self.chosen = running[:, None], np.flatnonzero(running)
        self.are_all_running = len(self.chosen) == self.count
        self.enabled = lanes_of(self.lane_mask) & self.running
        self.lanes_on_in_all = int(np.bitwise_and.reduce(self.lane_mask)) if self.are_all_running else 0

    def rounding_mode(self) -> int:
        return int(self.control[self.chosen[0]]) >> 4 & 3


Action = Callable[[Threads], None]
Reader = Callable[[Threads], Array]
Writer = Callable[[Threads, Array, Array | None], None]  # takes the value as it is stored, and the lanes to write


def lanes_of(bits: Array) -> Array:
    """Turns a word for each thread into a truth value for each lane."""
    return bits[:, None] & _LANE_BITS != 0


def bits_of(lanes: Array, first: int = 0) -> Array:
    """Turns a truth value for each lane into a word for each thread, from bit `first` on."""
    return lanes @ _LANE_BITS[first : first + lanes.shape[1]]


def lane_elements(region: str, count: int) -> Array:
    """Returns which element each lane takes, counted from the operand's first.

    In `<V;W,H>`, lanes form rows of W. Within a row they step by H, and from row to row by V. The shorter forms have
    one step: `<H>`, and `<V;H>`, which steps by V if H is 0.
    """
    lane, steps = np.arange(count), [int(each) for each in region.replace(";", ",").split(",")]
    if len(steps) == 3:
        return lane // steps[1] * steps[0] + lane % steps[1] * steps[2]
    return lane * (steps[-1] or steps[0])


def _columns(kernel: Kernel, register: Register, count: int) -> slice | Array:
    """Returns the index of an operand in the array of its type. It is a slice if it can be, since that is no copy."""
    size = numbers.size(register.type)
    first = place_of(kernel, register.file, register.number) // size + register.element
    columns = first + lane_elements(register.region, count)
    if register.file == "r" and columns.max() * size >= kernel.registers * kernel.register_bytes:
        raise Fault("an operand passes the last register")
    steps = set(np.diff(columns).tolist())
    if steps <= {0}:
        return slice(first, first + 1)
    return slice(first, int(columns[-1]) + 1, steps.pop()) if len(steps) == 1 else columns


def _indirect_columns(kernel: Kernel, register: Register, count: int) -> Callable[[Threads, Array], Array]:
    """Does what `_columns` does, for an operand whose place in bytes is in the address register."""
    size, first = numbers.size(register.type), place_of(kernel, "a") // 2 + register.element
    pointers, elements = np.array([first]), lane_elements(register.region, count)
    if "," in register.region and ";" not in register.region:  # `<W,H>`: each row of lanes has an address of its own
        width, step = map(int, register.region.split(","))
        pointers, elements = first + np.arange(count) // width, np.arange(count) % width * step

    def columns(threads: Threads, used: Array) -> Array:
        places = threads.typed["uw"][:, pointers].astype(np.int64) + register.number + elements * size
        if (used & ((places % size != 0) | (places < 0) | (places >= place_of(kernel, "f")))).any():
            raise Fault("an indirect operand is misaligned, or outside the registers")
        return np.where(used, places // size, 0)

    return columns


def reader(kernel: Kernel, instruction: Instruction, operand: Operand) -> tuple[Reader, str]:
    """Returns a function that reads a source as it is stored, and the source's type."""
    if isinstance(operand, Immediate):
        value, type = numbers.constant(operand, instruction.count)
        return lambda threads: value, type
    type = operand.type
    if operand.file == "null":
        raise Unknown("a read of the null register")
    if operand.file == "indirect":
        find, used = _indirect_columns(kernel, operand, instruction.count), lanes_run(instruction)
        return lambda threads: np.take_along_axis(threads.typed[type], find(threads, used(threads)), 1), type
    columns = _columns(kernel, operand, instruction.count)
    return lambda threads: threads.typed[type][:, columns], type


def writer(kernel: Kernel, instruction: Instruction, register: Register) -> Writer:
    type, count = register.type, instruction.count
    if register.file == "null":
        return lambda threads, value, lanes: None
    if register.file == "indirect":
        find = _indirect_columns(kernel, register, count)

        def scatter(threads: Threads, value: Array, lanes: Array | None) -> None:
            lanes = np.broadcast_to(True if lanes is None else lanes, (threads.count, count))
            where = lanes.nonzero()[0], find(threads, lanes)[lanes]
            threads.typed[type][where] = np.broadcast_to(value, lanes.shape)[lanes]

        return scatter
    columns = _columns(kernel, register, count)

    def write(threads: Threads, value: Array, lanes: Array | None) -> None:
        np.copyto(threads.typed[type][:, columns], value, where=True if lanes is None else lanes)

    return write


def predicate_reader(instruction: Instruction) -> Reader:
    """Returns a function that says for each lane whether the instruction's predicate holds."""
    assert instruction.predicate is not None
    flag, inverted, across, group = instruction.predicate
    first, count = 16 * flag.half + instruction.first, instruction.count
    lane = np.arange(first, first + count)
    masks = (((1 << group) - 1) << lane // group * group if across else 1 << lane).astype(np.uint32)

    def read(threads: Threads) -> Array:
        bits = threads.flags[:, flag.register, None] & masks
        holds = bits == masks if across == "all" else bits != 0
        return ~holds if inverted else holds

    return read


def write_flag(threads: Threads, instruction: Instruction, flag: Flag, value: Array, lanes: Array | None) -> None:
    """Sets the flag's bits of the lanes that ran the instruction, and keeps the others."""
    shape, first = (threads.count, instruction.count), 16 * flag.half + instruction.first
    changed = bits_of(np.broadcast_to(True if lanes is None else lanes, shape), first)
    bits, word = bits_of(np.broadcast_to(value, shape), first), threads.flags[:, flag.register]
    word ^= (word ^ bits) & changed


def lane_chooser(instruction: Instruction, predicated: bool = True) -> Callable[[Threads], Array | None]:
    """Returns a function that says which lanes run the instruction. It gives None if all do, in every thread."""
    first, count = instruction.first, instruction.count
    needed = ((1 << count) - 1) << first

    def unpredicated(threads: Threads) -> Array | None:
        if instruction.no_mask:
            return None if threads.are_all_running else threads.running
        return None if threads.lanes_on_in_all & needed == needed else threads.enabled[:, first : first + count]

    if instruction.predicate is None or not predicated:
        return unpredicated
    holds = predicate_reader(instruction)
    return lambda threads: holds(threads) if (lanes := unpredicated(threads)) is None else holds(threads) & lanes


def lanes_run(instruction: Instruction) -> Reader:
    """Does what `lane_chooser` does, with a truth value for every lane of every thread."""
    choose = lane_chooser(instruction)

    def whole(threads: Threads) -> Array:
        lanes = choose(threads)
        return np.broadcast_to(True if lanes is None else lanes, (threads.count, instruction.count))

    return whole
