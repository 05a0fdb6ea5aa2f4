"""Control flow: where each thread and each of its lanes is, and which of them run next.

A thread has one place in the code, and a mask of its lanes that are there. The other lanes are parked, each with the
place of the `join` at which it wakes. Threads that are at the same place run together, up to the next branch or label.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from . import arithmetic, counts, decode, matrix, messages
from .decode import Instruction
from .errors import Fault, Unknown
from .kernel import Kernel
from .numbers import Array
from .payload import message_of
from .threads import MAX_LANES, Action, Threads, bits_of, lanes_run, predicate_reader

_SIGNAL_BARRIER, _END_THREAD = 4, 16  # messages to the gateway
_WAITS_ON_SCOREBOARD = ("nop", "allrd", "allwr")  # forms of `sync` that do nothing where each instruction completes
_READY, _AT_BARRIER, _ENDED = range(3)
_AWAKE = -1
MOST_BLOCKS = 2_000_000  # after so many, the code is taken to loop for ever


class _Flow:
    """The places of all the threads. Each method serves one instruction, for the threads that are running."""

    def __init__(self, threads: Threads, threads_per_group: int) -> None:
        self.threads, self._threads_per_group = threads, threads_per_group
        self.places, self.states = np.zeros(threads.count, np.int64), np.full(threads.count, _READY)
        self._has_signalled = np.zeros(threads.count, bool)
        self._wakes_at = np.full((threads.count, MAX_LANES), _AWAKE)

    def _jump(self, which: Array, target: int) -> None:
        self.places[self.threads.running[:, 0] & which] = target

    def _park(self, lanes: Array, place: int) -> None:
        self._wakes_at[lanes] = place
        self.threads.lane_mask &= ~bits_of(lanes)

    def jmpi(self, instruction: Instruction, target: int) -> None:
        """Jumps with the whole thread."""
        self._jump(predicate_reader(instruction)(self.threads)[:, 0] if instruction.predicate else True, target)

    def goto(self, instruction: Instruction, next_join: int, target: int, here: int) -> None:
        """Branches with some lanes. The thread stays with those that go to the earlier place, and parks the others."""
        enabled, taking = self.threads.enabled, np.zeros_like(self.threads.enabled)
        taking[:, instruction.first : instruction.first + instruction.count] = lanes_run(instruction)(self.threads)
        taking &= enabled
        if target > here:
            self._park(taking, target)
            self._jump(self.threads.lane_mask == 0, next_join)
        else:
            loops = taking.any(1)
            self._park(enabled & ~taking & loops[:, None], here + 1)
            self._jump(loops, target)

    def join(self, next_join: int, here: int) -> None:
        waking = (self._wakes_at == here) & self.threads.running
        self._wakes_at[waking] = _AWAKE
        self.threads.lane_mask |= bits_of(waking)
        self._jump(self.threads.lane_mask == 0, next_join)

    def signal(self, payload: Callable[[Threads, int], Array]) -> None:
        if (payload(self.threads, 12)[self.threads.chosen, 10:] != self._threads_per_group).any():
            raise Fault("a barrier is told to expect another number of threads than the work-group has")
        self._has_signalled[self.threads.chosen] = True

    def wait(self) -> None:
        if not self._has_signalled[self.threads.chosen].all():
            raise Fault("a thread waits at a barrier that it has not signalled, and would hang")
        self.states[self.threads.chosen] = _AT_BARRIER

    def end(self) -> None:
        self.states[self.threads.chosen] = _ENDED

    def release_barriers(self) -> bool:
        """Lets the waiting threads go on, once no other can run. Returns whether there were any."""
        waiting = self.states == _AT_BARRIER
        by_group = waiting.reshape(-1, self._threads_per_group)
        if (by_group.any(1) & ~by_group.all(1)).any():
            raise Fault("a thread has ended while others of its work-group wait at a barrier")
        self.states[waiting], self._has_signalled[waiting] = _READY, False
        self.threads.memories.local.barrier()
        return bool(waiting.any())


class _Block(NamedTuple):
    """Instructions that run one after another."""

    actions: list[tuple[str, Action]]  # each with its text
    steer: Callable[[_Flow], None] | None  # the last instruction, if it is one of control
    end: int
    issue: counts.Issue


class Code:
    """A kernel's instructions. Each block of them is decoded when a thread first comes to it."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, (self._lines, self._labels) = kernel, decode.listing(kernel.assembly)
        self._starts, self._blocks = set(self._labels.values()), dict[int, _Block]()

    def _steering(self, instruction: Instruction, here: int) -> Callable[[_Flow], None] | None:
        opcode, targets = instruction.opcode, [self._labels[word] for word in instruction.words if word in self._labels]
        if opcode == "jmpi" and targets:
            return partial(_Flow.jmpi, instruction=instruction, target=targets[0])
        if opcode == "goto" and instruction.count >= self.kernel.lanes:
            return partial(_Flow.goto, instruction=instruction, next_join=targets[0], target=targets[1], here=here)
        if opcode == "join":
            return partial(_Flow.join, next_join=targets[0], here=here)
        if (opcode, instruction.variant) == ("sync", "bar") and not instruction.predicate:
            return _Flow.wait
        if (opcode, instruction.variant) == ("send", "gtwy") and not instruction.predicate:
            message = message_of(self.kernel, instruction)
            if message.operation == _SIGNAL_BARRIER:
                return partial(_Flow.signal, payload=message.addresses)
            return _Flow.end if message.operation == _END_THREAD else None
        return None

    def _action(self, instruction: Instruction) -> Action:
        if instruction.opcode == "nop" or (
            instruction.opcode == "sync" and instruction.variant in _WAITS_ON_SCOREBOARD
        ):
            return lambda threads: None
        kind = {"send": messages.action_of, "dpas": matrix.action_of}.get(instruction.opcode, arithmetic.action_of)
        return kind(self.kernel, instruction)

    def _block(self, first: int) -> _Block:
        actions, instructions, steer, here = [], [], None, first
        while steer is None and (here == first or here not in self._starts):
            if here == len(self._lines):
                raise Fault("a thread runs past the last instruction")
            instructions.append(instruction := decode.instruction(self._lines[here]))
            try:
                if (steer := self._steering(instruction, here)) is None:
                    actions.append((instruction.text, self._action(instruction)))
            except (Fault, Unknown) as error:
                raise type(error)(f"{error}, in `{instruction.text}`") from None
            here += 1
        return _Block(actions, steer, here, counts.issue_of(instructions))

    def run(self, threads: Threads, threads_per_group: int) -> None:
        """Runs the threads from the first instruction until all have ended."""
        flow = _Flow(threads, threads_per_group)
        for _ in range(MOST_BLOCKS):
            while not (ready := flow.states == _READY).any():
                if not flow.release_barriers():
                    return
            # The earliest place goes first, so that threads which have gone ahead are caught up with.
            place = int(flow.places[ready].min())
            if place not in self._blocks:
                self._blocks[place] = self._block(place)
            block = self._blocks[place]
            threads.run(ready & (flow.places == place))
            for text, action in block.actions:
                try:
                    action(threads)
                except (Fault, Unknown) as error:
                    raise type(error)(f"{error}, in `{text}`") from None
            flow.places[threads.chosen] = block.end
            if block.steer:
                block.steer(flow)
            if threads.counts:
                threads.counts.issue(block.issue, len(threads.chosen))
        raise Fault("the kernel does not end")
