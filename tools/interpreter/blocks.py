"""The 2D block messages of Xe2 and Max, which move a rectangle of a matrix between memory and registers.

The hardware checks none of their limits, and is silently wrong past them. They are those of the OpenCL extension
cl_intel_subgroup_2d_block_io.
"""

from typing import NamedTuple

import numpy as np

from .decode import Instruction
from .errors import Fault, Unknown
from .kernel import Kernel
from .numbers import Array
from .payload import Message, signed
from .threads import Threads, lanes_run

_LINE_BYTES, _MOST = 64, 2**24


class _Request(NamedTuple):
    """A message's first register. Each array has a value for each thread that sends it."""

    threads: Array
    base: Array
    surface_bytes: Array  # the width of the whole matrix
    surface_rows: Array
    pitch: Array
    x: Array  # where the block begins, in elements
    y: Array
    width: int  # of one block, in elements
    height: int
    blocks: int  # side by side


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


class Block:
    def __init__(self, kernel: Kernel, instruction: Instruction, message: Message) -> None:
        self._kernel, self._message, self._lanes = kernel, message, lanes_run(instruction)
        self._size = 1 << message.field(9, 3)
        self._transposes, self._packs = bool(message.field(15, 1)), bool(message.field(7, 1))
        if self._size > 8 or (self._transposes and self._packs):
            raise Unknown("this kind of 2D block")

    def _request(self, threads: Threads, most_rows: int) -> _Request | None:
        sending = np.flatnonzero(self._lanes(threads)[:, 0])
        if not len(sending):
            return None
        payload = self._message.addresses(threads, 32)[sending]
        base, words = payload.view(np.int64)[:, 0], payload.view(np.int32).astype(np.int64).T
        if (words[7] != words[7, 0]).any():
            raise Unknown("2D blocks whose shape differs between threads")
        x, y = words[5] + signed(self._message.extended >> 12, 10), words[6] + signed(self._message.extended >> 22, 10)
        width, height, count = (int(each) + 1 for each in payload[0, 28:31])
        request = _Request(sending, base, words[2] + 1, words[3] + 1, words[4] + 1, x, y, width, height, count)
        if not self._message.is_prefetch:  # which gives no result, and which Intel's own kernels take past the limits
            self._check(request, most_rows)
        return request

    def _check(self, request: _Request, most_rows: int) -> None:
        size, surface, pitch, rows = self._size, request.surface_bytes, request.pitch, request.surface_rows
        row_bytes = request.width * request.blocks * size
        limits = {
            "its base must be aligned to 64 bytes": request.base % _LINE_BYTES == 0,
            "its surface must be 64 to 2^24 bytes wide": (surface >= _LINE_BYTES) & (surface <= _MOST),
            "its surface's width must be a multiple of 4 bytes": surface % max(4, size) == 0,
            "its surface must have 1 to 2^24 rows": (rows >= 1) & (rows <= _MOST),
            "its pitch must be a multiple of 16 bytes, from the width to 2^24": (
                (pitch % 16 == 0) & (pitch >= surface) & (pitch <= _MOST)
            ),
            "it must begin and end on a multiple of 4 bytes": (request.x * size | request.width * size) % 4 == 0,
            f"it must have at most {most_rows} rows of 64 bytes": request.height <= most_rows and row_bytes <= 64,
            "transposed, it must be one block of words, at most 32 bytes wide": (
                not self._transposes or (size >= 4 and request.blocks == 1 and row_bytes <= 32)
            ),
        }
        for limit, holds in limits.items():
            if not np.all(holds):
                raise Fault(f"a 2D block breaks a limit: {limit}")

    def _pieces(self, threads: Threads, request: _Request) -> tuple[Array, Array, Array, int]:
        """Cuts the rectangle into rows, or into elements if the surface ends within a row.

        Returns which pieces lie inside the surface, the addresses and threads of those, and the bytes of one.
        """
        first, row_bytes = request.x * self._size, request.width * request.blocks * self._size
        piece = row_bytes if ((first >= 0) & (first + row_bytes <= request.surface_bytes)).all() else self._size
        thread, base, width, height, pitch, _, y = (each[:, None, None] for each in request[:7])
        row, byte = y + np.arange(request.height)[:, None], first[:, None, None] + np.arange(0, row_bytes, piece)
        inside = (row >= 0) & (row < height) & (byte >= 0) & (byte < width)
        addresses, thread = (base + row * pitch + byte)[inside], np.broadcast_to(thread, inside.shape)[inside]
        if threads.counts and not self._message.is_prefetch:
            threads.counts.touch(thread, addresses, piece)
        return inside, addresses, thread, piece

    def _in_registers(self, request: _Request, rectangle: Array) -> Array:
        """Lays the elements out as the message does. Rows are padded to a power of two, and blocks to a register."""
        blocks = rectangle.reshape(-1, request.height, request.blocks, request.width).swapaxes(1, 2)
        blocks = blocks.swapaxes(2, 3) if self._transposes else blocks
        *leading, height, width = blocks.shape
        if padding := _power_of_two(width) - width:
            blocks = np.pad(blocks, [(0, 0), (0, 0), (0, 0), (0, padding)])
        if self._packs:  # each word takes one column's elements from several rows, as `dpas` wants its B
            blocks = blocks.reshape(*leading, height * self._size // 4, 4 // self._size, -1).swapaxes(3, 4)
        blocks = blocks.reshape(*leading, -1)
        if padding := -blocks.shape[2] % (self._kernel.register_bytes // self._size):
            blocks = np.pad(blocks, [(0, 0), (0, 0), (0, padding)])
        return np.ascontiguousarray(blocks).reshape(len(blocks), -1).view(np.uint8)

    def load(self, threads: Threads) -> None:
        if (request := self._request(threads, most_rows=32)) is None:
            return
        inside, addresses, thread, piece = self._pieces(threads, request)
        rectangle = np.zeros((*inside.shape, piece), np.uint8)  # outside the surface, a load gives zero
        rectangle[inside] = threads.memories.tensors.read(addresses, piece, thread)
        if not self._message.is_prefetch:
            data = self._in_registers(request, rectangle.view(f"u{self._size}"))
            first = self._message.result_place(data.shape[1])
            threads.bytes[request.threads, first : first + data.shape[1]] = data

    def store(self, threads: Threads) -> None:
        if (request := self._request(threads, most_rows=8)) is None:
            return
        if self._transposes or self._packs or request.blocks > 1 or _power_of_two(request.width) != request.width:
            raise Unknown("this kind of 2D store")
        inside, addresses, thread, piece = self._pieces(threads, request)
        data = self._message.data(threads, inside[0].size * piece, address_bytes=32)[request.threads]
        threads.memories.tensors.write(addresses, data.reshape(*inside.shape, piece)[inside], thread)
