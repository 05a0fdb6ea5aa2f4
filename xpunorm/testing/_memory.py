"""Allocators that show a kernel which leaves its buffers, or leaves part of one unwritten."""

import contextlib
import ctypes
import math
import mmap
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .._runtime import observe

_POISON = 0xFF  # a NaN in every floating-point type
_CANARY_BYTES = 256


def _placed(raw: Tensor, start: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Returns a tensor inside `raw`. It is made with set_, so that autograd does not take it for a view."""
    strides = torch.empty(tuple(shape), device="meta").stride()
    return raw.new_empty(0, dtype=dtype).set_(raw.untyped_storage(), start // dtype.itemsize, shape, strides)


class Canaries:
    """Buffers full of NaN, with more of it on both sides."""

    def __init__(self) -> None:
        self._fences: list[Tensor] = []

    def __call__(self, shape: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        padded = size + -size % _CANARY_BYTES + 2 * _CANARY_BYTES
        raw = torch.full((padded,), _POISON, dtype=torch.uint8, device=device)
        self._fences += [raw[:_CANARY_BYTES], raw[_CANARY_BYTES + size :]]
        return _placed(raw, _CANARY_BYTES, shape, dtype)

    def assert_intact(self) -> None:
        assert not self._fences or bool((torch.cat(self._fences) == _POISON).all()), "a kernel wrote outside a buffer"


class GuardPages(Canaries):
    """An allocator whose CPU buffers touch an unreadable page at one end, so that a stray read kills the process."""

    def __init__(self, end: bool) -> None:
        super().__init__()
        self._end = end

    def __call__(self, shape: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        size, page = math.prod(shape) * dtype.itemsize, mmap.PAGESIZE
        inner = size + -size % page
        raw = torch.frombuffer(mmap.mmap(-1, inner + 2 * page), dtype=torch.uint8).fill_(_POISON)
        for guard in (0, page + inner):
            if ctypes.CDLL(None).mprotect(ctypes.c_void_p(raw.data_ptr() + guard), ctypes.c_size_t(page), 0):
                raise OSError("mprotect failed")
        start = page + inner - size if self._end else page
        self._fences += [raw[page:start], raw[start + size : page + inner]]
        return _placed(raw, start, shape, dtype)


@contextlib.contextmanager
def allocating_from(allocator: Canaries) -> Iterator[None]:
    """Makes programs take their results and temporaries from the allocator, and checks it afterwards."""
    with observe.watching(lambda call: allocator):
        yield
    allocator.assert_intact()
