"""Starts a kernel's threads as the driver and the hardware do, and runs them."""

import math
import struct
from collections.abc import Sequence

import numpy as np

from .control import Code
from .counts import Counts
from .errors import Fault, Unknown
from .kernel import Kernel
from .memory import LocalMemory, Memories, Span, Tensors
from .numbers import Array
from .threads import Threads

_THREADS_AT_ONCE = 1024  # enough to hide Python's time for an instruction, and few enough to stay in the caches
_HEAP_SLACK = 256  # a kernel loads its arguments in whole blocks, and so reads past their end
# These are zero: no kernel here has a global offset, or constants in memory.
_ZEROS = ("global_id_offset", "const_base", "global_base", "private_base_stateless", "buffer_offset")


def _shared_data(kernel: Kernel, arguments: Sequence[bytes], groups: tuple[int, int, int], group_size: int) -> bytes:
    """Lays out the arguments, and the implicit ones, where the kernel's metadata says."""
    sizes = (group_size, 1, 1)
    implicit = {"local_size": sizes, "enqueued_local_size": sizes, "group_count": groups}
    implicit["global_size"] = (groups[0] * group_size, groups[1], groups[2])
    data = bytearray(math.ceil(max(piece.offset + piece.size for piece in kernel.pieces) / 32) * 32)
    for kind, offset, size, argument, source_offset in kernel.pieces:
        if kind in ("arg_byvalue", "arg_bypointer"):
            value = arguments[argument][source_offset : source_offset + size]
        elif kind in implicit:
            value = struct.pack("3I", *implicit[kind])[:size]
        elif kind in _ZEROS:
            continue
        else:
            raise Unknown(f"the implicit argument {kind}")
        if len(value) < size:
            raise Fault(f"argument {argument} is shorter than the kernel takes it to be")
        data[offset : offset + size] = value
    return bytes(data)


def _local_ids(kernel: Kernel, threads_per_group: int) -> bytes:
    """Returns for each thread of a work-group the x, y and z of its lanes, as far as the kernel wants them."""
    ids = np.zeros((threads_per_group, kernel.local_id_bytes // 2), np.uint16)
    if kernel.local_id_bytes:
        ids[:, : kernel.lanes] = np.arange(threads_per_group * kernel.lanes).reshape(-1, kernel.lanes)
    return bytes(ids.tobytes())


def _start(threads: Threads, kernel: Kernel, group_ids: Array, groups: tuple[int, int, int], group_size: int) -> None:
    """Fills in register 0, which tells a thread who it is, and turns on the lanes that have work-items."""
    per_group = threads.count // len(group_ids)
    index = np.tile(np.arange(per_group), len(group_ids))
    threads.bytes[:, : kernel.register_bytes] = 0
    for word, ids in zip((1, 6, 7), np.unravel_index(group_ids, groups, order="F"), strict=True):
        threads.typed["ud"][:, word] = np.repeat(ids, per_group)
    threads.bytes[:, 8] = threads.bytes[:, 16] = index  # as the sub-group's id, and for finding its local ids
    threads.bytes[:, 11] = per_group
    threads.lane_mask[:] = (1 << np.minimum(group_size - index * kernel.lanes, kernel.lanes)) - 1


def launch(
    code: Code,
    arguments: Sequence[bytes],
    tensors: Sequence[Span],
    groups: int | tuple[int, int, int],
    group_size: int,
    *,
    more_local_bytes: int = 0,
    counts: Counts | None = None,
) -> None:
    """Executes a kernel, which may touch only `tensors`. Its work-groups have one dimension."""
    kernel, groups = code.kernel, (groups, 1, 1) if isinstance(groups, int) else groups
    per_group = math.ceil(group_size / kernel.lanes)
    shared = _shared_data(kernel, arguments, groups, group_size)
    heap = np.frombuffer(shared[kernel.inline_bytes :] + _local_ids(kernel, per_group) + bytes(_HEAP_SLACK), np.uint8)
    heap_memory = Tensors([Span(heap.ctypes.data, heap.ctypes.data + len(heap))], first_address=heap.ctypes.data)
    at_once = max(1, _THREADS_AT_ONCE // per_group)
    for first in range(0, math.prod(groups), at_once):
        group_ids = np.arange(first, min(first + at_once, math.prod(groups)))
        local = LocalMemory(len(group_ids), kernel.local_bytes + more_local_bytes, per_group)
        threads = Threads(kernel, len(group_ids) * per_group, Memories(Tensors(tensors), local, heap_memory), counts)
        _start(threads, kernel, group_ids, groups, group_size)
        inline = np.frombuffer(shared[: kernel.inline_bytes], np.uint8)
        threads.bytes[:, kernel.register_bytes : kernel.register_bytes + len(inline)] = inline
        with np.errstate(all="ignore"):  # lanes that are off compute on junk
            code.run(threads, per_group)
