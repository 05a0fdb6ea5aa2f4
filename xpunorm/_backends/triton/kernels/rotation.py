"""Rotary position embedding. A pair (a, b) becomes (a * cos_a - b * sin_a, b * cos_b + a * sin_b)."""

from collections import namedtuple

import triton
import triton.language as tl

from .rows import members, paired, pairs_of, starts
from .steps import read

# As the kernels take them. Each table is (start, step, apart, pitch), as `Table` in _schema/abi.py.
Tables = namedtuple(
    "Tables", "cos sin positions cos_table sin_table max_position cos_strides sin_strides positions_strides"
)


@triton.jit
def _coefficients(base, strides, table, position, place, usable, start, F, BLOCK: tl.constexpr):
    """One table's values for the first members and for the second."""
    ALIGN: tl.constexpr = F.ALIGN if F.DENSE_TABLES else 1
    if position is None:
        row_starts = starts(base, strides, place, ALIGN)
    else:
        row_starts = base + position * (table[3] // ALIGN) * ALIGN
    if F.DENSE_TABLES and not F.HALVES:
        columns = start + tl.arange(0, BLOCK)[None, :]
        within = columns if F.WIDTH == F.HEAD_DIM else columns % F.HEAD_DIM
        pointers = row_starts + within
        if F.WIDTH != F.HEAD_DIM:
            pointers += (columns // F.HEAD_DIM).to(tl.int64) * (strides[3] // ALIGN) * ALIGN
        first, second = members(read(pointers, usable & (columns < F.WIDTH) & (within < F.ROTARY_DIM), F.REAL))
    else:
        head, pair = pairs_of(start, F, BLOCK)
        mask = usable & (pair < F.ROTARY_DIM // 2)
        pointers = row_starts + pair if F.DENSE_TABLES else row_starts + table[0] + pair.to(tl.int64) * table[1]
        if F.WIDTH != F.HEAD_DIM:
            pointers += head.to(tl.int64) * (strides[3] // ALIGN) * ALIGN
            mask &= head < F.WIDTH // F.HEAD_DIM
        first = read(pointers, mask, F.REAL)
        second = first
        if not F.PER_PAIR:
            second = read(pointers + (F.ROTARY_DIM // 2 if F.DENSE_TABLES else table[2]), mask, F.REAL)
    return first, second


@triton.jit
def _turn(x, tables, position, place, usable, start, F, BACKWARD: tl.constexpr):
    BLOCK: tl.constexpr = x.shape[1]
    cos_a, cos_b = _coefficients(
        tables.cos, tables.cos_strides, tables.cos_table, position, place, usable, start, F, BLOCK
    )
    sin_a, sin_b = _coefficients(
        tables.sin, tables.sin_strides, tables.sin_table, position, place, usable, start, F, BLOCK
    )
    if not F.MATRICES:
        sin_a *= -1
    if BACKWARD:
        sin_a, sin_b = sin_b, sin_a
    a, b = members(x)
    new_a, new_b = tl.fma(a, cos_a, b * sin_a), tl.fma(b, cos_b, a * sin_b)
    if position is not None:
        new_a, new_b = tl.where(usable, new_a, float("nan")), tl.where(usable, new_b, float("nan"))
    if F.ROTARY_DIM != F.HEAD_DIM:
        _, pair = pairs_of(start, F, BLOCK)
        new_a, new_b = tl.where(pair < F.ROTARY_DIM // 2, new_a, a), tl.where(pair < F.ROTARY_DIM // 2, new_b, b)
    return paired(new_a, new_b)


@triton.jit
def rotate(x, tables, place, span, live, F, BACKWARD: tl.constexpr):
    if tables.positions is None:
        return _turn(x, tables, None, place, live, span.start, F, BACKWARD)
    else:
        position = tl.load(starts(tables.positions, tables.positions_strides, place, 1), live, other=0).to(tl.int64)
        known = live & (position >= 0) & (position < tables.max_position)
        turned = _turn(x, tables, tl.where(known, position, 0), place, known, span.start, F, BACKWARD)
        return tl.where(live & span.inside, turned, 0.0)


@triton.jit
def own_side(F, F_k):
    """Whether this program is q's, and its number among its side's.

    The sides take turns, so that both read a token's tables while those are in cache.
    """
    Q_SHARE: tl.constexpr = F.SHARE
    K_SHARE: tl.constexpr = 0 if F_k is None else F_k.SHARE
    turn, within = tl.program_id(0) // (Q_SHARE + K_SHARE), tl.program_id(0) % (Q_SHARE + K_SHARE)
    is_q = within < Q_SHARE
    return is_q, tl.where(is_q, turn * Q_SHARE + within, turn * K_SHARE + within - Q_SHARE)
