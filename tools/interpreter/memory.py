"""The memory that a launch can reach. Every access is checked, and one that is wrong on a GPU raises.

Both kinds read and write `size` bytes at each of a list of addresses, and are told which thread asks for each.
"""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from .errors import Fault
from .numbers import Array

_NOBODY, _SEVERAL = -1, -2
_NOT_NULL = 1 << 28  # the compiler sets this bit in a local pointer, to tell address 0 from null
_JUNK = 0xFF  # a NaN in every floating-point type


class Span(NamedTuple):
    """The bytes of one tensor, from its first element to its last."""

    start: int
    end: int


def _windows(array: Array, length: int, count: int) -> Array:
    """Views a flat array as overlapping items, so that item i is the `count` elements that begin with element i."""
    item = np.dtype((np.void, count * array.itemsize))
    first = np.frombuffer((ctypes.c_char * item.itemsize).from_address(array.ctypes.data), item)
    return as_strided(first, (length,), (array.itemsize,))


def _gather(array: Array, length: int, places: Array, count: int) -> Array:
    return _windows(array, length, count)[places].view(array.dtype).reshape(len(places), count)


def _scatter(array: Array, length: int, places: Array, values: Array) -> None:
    windows = _windows(array, length, values.shape[1])
    windows[places] = np.ascontiguousarray(values, array.dtype).view(windows.dtype)[:, 0]


class Tensors:
    """Some spans of this process's own memory, which a kernel reaches by their real addresses."""

    def __init__(self, spans: Sequence[Span], first_address: int = 0) -> None:
        """With `first_address`, the kernel's addresses count from there."""
        starts, ends = np.array(sorted(spans), np.int64).T
        self._starts, self._ends = starts - first_address, np.maximum.accumulate(ends) - first_address
        self._length = int(ends.max() - starts[0])
        self._first = np.frombuffer((ctypes.c_char * 1).from_address(int(starts[0])), np.uint8)

    def check(self, addresses: Array, size: int) -> None:
        which = np.searchsorted(self._starts, addresses, "right") - 1
        if (is_outside := (which < 0) | (addresses > self._ends[which] - size)).any():
            address, nearest = int(addresses[is_outside][0]), max(int(which[is_outside][0]), 0)
            start, end = int(self._starts[nearest]), int(self._ends[nearest])
            raise Fault(f"an access outside a tensor: {size} bytes at byte {address - start} of {end - start}")

    def read(self, addresses: Array, size: int, threads: Array) -> Array:
        self.check(addresses, size)
        return _gather(self._first, self._length, addresses - self._starts[0], size)

    def write(self, addresses: Array, data: Array, threads: Array) -> None:
        self.check(addresses, data.shape[1])
        _scatter(self._first, self._length, addresses - self._starts[0], data)


class LocalMemory:
    """The local memory of some work-groups.

    It notes which thread wrote and read each byte since the last barrier. So a missing barrier is caught whichever
    order the threads happen to run in.
    """

    def __init__(self, groups: int, size: int, threads_per_group: int) -> None:
        self._size, self._threads_per_group, self._length = size, threads_per_group, groups * size
        self._bytes = np.full(self._length, _JUNK, np.uint8)
        self._writers, self._readers = np.full((2, self._length), _NOBODY, np.int8)

    def barrier(self) -> None:
        self._writers[:] = self._readers[:] = _NOBODY

    def _places(self, addresses: Array, size: int, threads: Array) -> tuple[Array, Array]:
        """Returns the accesses' places in our arrays, and for each of their bytes the thread's index in its group."""
        addresses = addresses & ~_NOT_NULL
        if (is_outside := (addresses < 0) | (addresses > self._size - size)).any():
            raise Fault(f"an access outside local memory: {size} bytes at {addresses[is_outside][0]} of {self._size}")
        group, own = np.divmod(threads, self._threads_per_group)
        return group * self._size + addresses, np.repeat(own.astype(np.int8)[:, None], size, 1)

    def _others(self, record: Array, places: Array, own: Array) -> Array:
        """Returns for each byte whether the record names any other thread."""
        noted = _gather(record, self._length, places, own.shape[1])
        return (noted != _NOBODY) & (noted != own)

    def read(self, addresses: Array, size: int, threads: Array) -> Array:
        places, own = self._places(addresses, size, threads)
        if self._others(self._writers, places, own).any():
            raise Fault("a barrier is missing: a thread reads local memory that another has just written")
        is_shared = self._others(self._readers, places, own)
        _scatter(self._readers, self._length, places, own)
        is_shared |= self._others(self._readers, places, own)  # with another thread of this very message
        self._readers[(places[:, None] + np.arange(size))[is_shared]] = _SEVERAL
        return _gather(self._bytes, self._length, places, size)

    def write(self, addresses: Array, data: Array, threads: Array) -> None:
        places, own = self._places(addresses, data.shape[1], threads)
        is_race = self._others(self._readers, places, own) | self._others(self._writers, places, own)
        _scatter(self._writers, self._length, places, own)
        if (is_race | self._others(self._writers, places, own)).any():
            raise Fault("a barrier is missing: a thread writes local memory that another has just read or written")
        _scatter(self._bytes, self._length, places, data)


class Memories(NamedTuple):
    tensors: Tensors
    local: LocalMemory
    heap: Tensors  # the launch's arguments and local ids, which a kernel's first instructions load
