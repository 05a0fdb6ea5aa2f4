"""Where a tile of rows lies, and how it is read and written.

`F` is a kernel's constants. With F.HALVES, a tile's neighbouring columns are the two members of a pair of RoPE,
which lie half a rotation apart in memory. So a thread holds both, and a rotation in place needs no barrier.
"""

from collections import namedtuple

import triton
import triton.language as tl

from .steps import read, widen, write

# Some columns of a row: which of them it has, and where each lies; with F.HALVES, where each pair's members lie.
Span = namedtuple("Span", "start inside present first second")


@triton.jit
def locate(row, group, middle, inner, STRIDED: tl.constexpr):
    """Turns row numbers into indices of the leading dimensions, with the group last."""
    if STRIDED:
        above = row.to(tl.int32) // inner
        outer = above // middle
        return outer.to(tl.int64), (above - outer * middle).to(tl.int64), row - above * inner, group
    else:
        return 0, 0, row, group


@triton.jit
def starts(base, strides, place, ALIGN: tl.constexpr):
    """Returns a column of pointers to the rows. Dividing and multiplying shows the compiler that they are aligned."""
    offset = place[2] * (strides[2] // ALIGN) + place[3].to(tl.int64) * (strides[3] // ALIGN)
    offset += place[0] * (strides[0] // ALIGN) + place[1] * (strides[1] // ALIGN)
    return base + offset[:, None] * ALIGN


@triton.jit
def pairs_of(start, F, BLOCK: tl.constexpr):
    """Returns, for each pair of the columns from `start` on, its head and its number within that head."""
    pairs = start // 2 + tl.arange(0, BLOCK // 2)[None, :]
    if F.WIDTH == F.HEAD_DIM:
        return 0, pairs
    else:
        return pairs // (F.HEAD_DIM // 2), pairs % (F.HEAD_DIM // 2)


@triton.jit
def span_of(start, F, BLOCK: tl.constexpr):
    offsets = tl.arange(0, BLOCK)
    if F.ACCESS > 0:
        offsets = tl.max_contiguous(offsets, F.ACCESS)
    columns = start + offsets[None, :]
    inside = tl.full((1, BLOCK), True, tl.int1) if F.WIDTH % BLOCK == 0 else columns < F.WIDTH
    if F.HALVES:
        head, pair = pairs_of(start, F, BLOCK)
        HALF: tl.constexpr = F.ROTARY_DIM // 2
        if F.ROTARY_DIM == F.HEAD_DIM:
            first, second = pair, pair + HALF
        else:  # the rest of the head is cut in two as well
            first, second = pair + tl.where(pair < HALF, 0, HALF), pair + tl.where(pair < HALF, HALF, F.HEAD_DIM // 2)
        present = start // 2 + tl.arange(0, BLOCK // 2)[None, :] < F.WIDTH // 2
        return Span(start, inside, present, head * F.HEAD_DIM + first, head * F.HEAD_DIM + second)
    else:
        return Span(start, inside, inside, columns, columns)


@triton.jit
def members(x):
    """Splits a tile into its even columns and its odd ones."""
    return tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))


@triton.jit
def paired(a, b):
    return tl.reshape(tl.join(a, b), (a.shape[0], 2 * a.shape[1]))


@triton.jit
def _read_tile(pointers, mask, F):
    x = tl.load(pointers, mask, other=0.0)
    if x.dtype == tl.bfloat16:  # on NVIDIA, a conversion takes two instructions for the high half of a word
        x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return widen(x, F.REAL)


@triton.jit
def load(row_starts, span, live, F):
    """Reads a tile, with zeros outside the rows. `row_starts` may be one pointer, to a parameter.

    That is read for each row, from cache: one copy for all rows would drag the tile into that copy's layout.
    """
    SHAPE: tl.constexpr = (live.shape[0], span.first.shape[1])
    x = _read_tile(tl.broadcast_to(row_starts + span.first, SHAPE), live & span.present, F)
    if F.HALVES:
        x = paired(x, _read_tile(tl.broadcast_to(row_starts + span.second, SHAPE), live & span.present, F))
    return x


@triton.jit
def load_parameter(start, span, live, F):
    """Reads a weight or a bias, even for rows past the last. The assembler then merges a thread's equal loads."""
    return load(start, span, tl.full(live.shape, True, tl.int1), F)


@triton.jit
def load_broadcast(row_starts, span, live, F, FLAT: tl.constexpr):
    """Reads a tile of an operand that broadcasts. A FLAT one has one value for the whole row."""
    if FLAT:
        return read(row_starts, live, F.REAL)
    else:
        return load(row_starts, span, live, F)


@triton.jit
def store(row_starts, span, x, live, F):
    if F.HALVES:
        a, b = members(x)
        write(row_starts + span.first, a, live & span.present)
        write(row_starts + span.second, b, live & span.present)
    else:
        write(row_starts + span.first, x, live & span.present)
