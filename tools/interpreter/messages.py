"""`send`, by which a thread asks a shared unit to load, store, fence, signal a barrier, or end the thread.

    send.ugm (16|M0) r20     r16        r8:4                 0x0                  0x08403580
    unit     lanes   result  addresses  data, and its length extended descriptor  descriptor

The listing's comment spells each message out. This file reads the descriptors' bits, as the hardware does.
"""

import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from . import blocks
from .decode import Instruction
from .errors import Fault, Unknown
from .kernel import Kernel
from .memory import LocalMemory, Tensors
from .numbers import Array
from .payload import Message, message_of, signed
from .threads import Action, Threads, lanes_run

_LOAD, _LOAD_2D, _STORE, _STORE_2D, _FENCE = 0, 3, 4, 7, 31
_ATOMIC_LOAD = 10
# What each atomic on 32 bits leaves in memory, given the old value and its operand.
_ATOMICS: dict[int, Callable[[int, int], int]] = {
    _ATOMIC_LOAD: lambda old, new: old,
    11: lambda old, new: new,
    12: operator.add,
    17: max,
    25: operator.or_,
}
_COUNTS = (1, 2, 3, 4, 8, 16, 32, 64)
# For each code of a data size: the bytes of an element in memory, and in a register.
_SIZES = {2: (4, 4), 3: (8, 8), 4: (1, 4), 5: (2, 4)}
_FLAT, _BINDING_TABLE, _HEAP_SURFACE = 0, 3, 255
_OLD_BLOCK_READ = 0x840FD  # Arc A loads its arguments with an older message: an aligned block, from the heap


class _Access(NamedTuple):
    """The shape of a load, a store or an atomic. Each lane has an address, and some elements there."""

    memory: str  # a field of `Memories`
    address_size: int
    offset: int
    elements: int
    size: int
    slot: int  # the bytes that an element takes in a register
    stride: int  # the bytes from one element of a lane to its next, among the registers


def _access(kernel: Kernel, instruction: Instruction, message: Message) -> _Access:
    surface, is_block = message.field(29, 2), bool(message.field(15, 1))
    if surface == _BINDING_TABLE and message.extended >> 24 == _HEAP_SURFACE:
        memory, offset = "heap", signed(message.extended >> 12, 12)
    elif surface == _FLAT:
        memory, offset = "local" if instruction.variant == "slm" else "tensors", signed(message.extended >> 12, 20)
    else:
        raise Unknown("a message to a surface, as for a spill")
    if message.field(9, 3) not in _SIZES or message.field(7, 2) < 2:
        raise Unknown("a message with these sizes")
    size, slot = _SIZES[message.field(9, 3)]
    # A block lies in the registers as it does in memory. Otherwise element j of all lanes fills registers of its own.
    stride = slot if is_block else max(kernel.register_bytes, slot * instruction.count)
    address_size = 1 << message.field(7, 2)
    return _Access(memory, address_size, offset, _COUNTS[message.field(12, 3)], size, slot, stride)


class _Transfer:
    """A load, a store or an atomic."""

    def __init__(self, kernel: Kernel, instruction: Instruction, message: Message) -> None:
        self._message, self._lanes = message, lanes_run(instruction)
        self._access = access = _access(kernel, instruction, message)
        self._needs_alignment = access.elements > 1 or bool(message.field(15, 1))
        self._address_bytes = access.address_size * instruction.count
        # Where each element of each lane lies, counted in slots from the first register.
        self._slots = np.arange(instruction.count)[:, None] + np.arange(access.elements) * (
            access.stride // access.slot
        )
        self._type = "uq" if access.slot == 8 else "ud"
        self._bytes = (int(self._slots.max()) + 1) * access.slot

    def _requests(self, threads: Threads) -> tuple[Tensors | LocalMemory, Array, Array, Array]:
        """Returns the memory, and for each lane that takes part: its address, its thread and its number."""
        access, (thread, lane) = self._access, self._lanes(threads).nonzero()
        payload = self._message.addresses(threads, self._address_bytes).view(f"i{access.address_size}")
        addresses = payload[thread, lane].astype(np.int64) + access.offset
        if self._needs_alignment and (addresses % access.size).any():
            raise Fault(f"an access of several elements is not aligned to their {access.size} bytes")
        if threads.counts and access.memory == "tensors" and not self._message.is_prefetch:
            threads.counts.touch(thread, addresses, access.elements * access.size)
        return getattr(threads.memories, access.memory), addresses, thread, lane

    def _data(self, threads: Threads, thread: Array, lane: Array) -> Array:
        """Returns the bytes that each of those lanes sends."""
        slots = self._message.data(threads, self._bytes, self._address_bytes).view(f"u{self._access.slot}")
        elements = slots[thread[:, None], self._slots[lane]].astype(f"u{self._access.size}")
        return elements.view(np.uint8)

    def _deliver(self, threads: Threads, thread: Array, lane: Array, data: Array) -> None:
        columns = self._message.result_place(self._bytes) // self._access.slot + self._slots[lane]
        threads.typed[self._type][thread[:, None], columns] = data.view(f"u{self._access.size}")

    def load(self, threads: Threads) -> None:
        memory, addresses, thread, lane = self._requests(threads)
        data = memory.read(addresses, self._access.elements * self._access.size, thread)
        if not self._message.is_prefetch:
            self._deliver(threads, thread, lane, data)

    def store(self, threads: Threads) -> None:
        memory, addresses, thread, lane = self._requests(threads)
        memory.write(addresses, self._data(threads, thread, lane), thread)

    def atomic(self, threads: Threads) -> None:
        if self._access.memory != "tensors" or self._access.size != 4:
            raise Unknown("an atomic on local memory, or not on 32 bits")
        memory, addresses, thread, lane = self._requests(threads)
        operation = self._message.operation
        if (addresses % 4).any():
            raise Fault("an atomic is not aligned")
        before = np.zeros((len(thread), 1), np.uint32)
        operands = before if operation == _ATOMIC_LOAD else self._data(threads, thread, lane).view(np.uint32)
        for at in range(len(thread)):  # one at a time, since many have the same address
            one = slice(at, at + 1)
            before[one] = memory.read(addresses[one], 4, thread[one]).view(np.uint32)
            after = _ATOMICS[operation](int(before[at, 0]), int(operands[at, 0])) % 2**32
            memory.write(addresses[one], np.array([[after]], np.uint32).view(np.uint8), thread[one])
        if self._message.result is not None:
            self._deliver(threads, thread, lane, before)
        if threads.counts:
            threads.counts.atomics += len(thread)


def _load_arguments_on_arc_a(message: Message) -> Action:
    size = message.result_bytes

    def action(threads: Threads) -> None:
        addresses = message.addresses(threads, 12).view(np.uint32)[threads.chosen, 2].astype(np.int64)
        first = message.result_place(size)
        threads.bytes[threads.chosen, first : first + size] = threads.memories.heap.read(
            addresses, size, threads.chosen
        )

    return action


def action_of(kernel: Kernel, instruction: Instruction) -> Action:
    """Returns the action of a message to memory. Those to the gateway steer the threads, so control.py has them."""
    unit, message = instruction.variant, message_of(kernel, instruction)
    if unit == "dc0" and message.descriptor & 0xFF8FF == _OLD_BLOCK_READ:
        return _load_arguments_on_arc_a(message)
    if unit not in ("ugm", "slm"):
        raise Unknown(f"a message to {unit}")
    if message.operation == _FENCE:  # every access here is complete before the next begins
        return lambda threads: None
    if message.operation in (_LOAD_2D, _STORE_2D):
        block = blocks.Block(kernel, instruction, message)
        return block.load if message.operation == _LOAD_2D else block.store
    if message.operation in (_LOAD, _STORE, *_ATOMICS):
        transfer = _Transfer(kernel, instruction, message)
        return {_LOAD: transfer.load, _STORE: transfer.store}.get(message.operation, transfer.atomic)
    raise Unknown(f"the message with operation {message.operation}")
