"""Rotary position embedding. A pair (a, b) becomes (a * cos_a - b * sin_a, b * cos_b + a * sin_b)."""

from collections import namedtuple

import triton
import triton.language as tl

from .rows import locate, members, paired, pairs_of, starts
from .steps import read

# As the kernels take them. Each table is (start, step, apart, pitch), as `Table` in _schema/abi.py.
Tables = namedtuple(
    "Tables", "cos sin positions cos_table sin_table max_position cos_strides sin_strides positions_strides"
)


@triton.jit
def _table_starts(base, strides, table, position, place, ALIGN: tl.constexpr):
    if position is None:
        return starts(base, strides, place, ALIGN)
    else:
        return base + position * (table[3] // ALIGN) * ALIGN


@triton.jit
def _coefficients(base, strides, table, position, place, usable, start, F, BLOCK: tl.constexpr):
    """Reads one table's values for the pairs' first members, and those for their second."""
    ALIGN: tl.constexpr = F.ALIGN if F.DENSE_TABLES else 1
    row_starts = _table_starts(base, strides, table, position, place, ALIGN)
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
def _turn_at(tables, position, place, usable, start, F, BLOCK: tl.constexpr):
    if F.WHOLE_MATRICES:
        entries = 2 * start + tl.arange(0, 2 * BLOCK)[None, :]
        pointers = _table_starts(tables.cos, tables.cos_strides, tables.cos_table, position, place, 4) + entries
        left, right = members(read(pointers, usable & (entries < 2 * F.ROTARY_DIM), F.REAL))
        cos_a, sin_b = members(left)
        sin_a, cos_b = members(right)
    else:
        cos_a, cos_b = _coefficients(
            tables.cos, tables.cos_strides, tables.cos_table, position, place, usable, start, F, BLOCK
        )
        sin_a, sin_b = _coefficients(
            tables.sin, tables.sin_strides, tables.sin_table, position, place, usable, start, F, BLOCK
        )
    return cos_a, cos_b, sin_a, sin_b


@triton.jit
def turn_of(tables, rows, span, F):
    """Reads cos_a, cos_b, sin_a and sin_b for a tile."""
    BLOCK: tl.constexpr = span.inside.shape[1]
    place, live = rows
    if tables.positions is None:
        return _turn_at(tables, None, place, live, span.start, F, BLOCK)
    else:
        position = tl.load(starts(tables.positions, tables.positions_strides, place, 1), live, other=0).to(tl.int64)
        known = live & (position >= 0) & (position < tables.max_position)
        cos_a, cos_b, sin_a, sin_b = _turn_at(tables, tl.where(known, position, 0), place, known, span.start, F, BLOCK)
        return tl.where(known == live, cos_a, float("nan")), tl.where(known == live, cos_b, float("nan")), sin_a, sin_b


@triton.jit
def table_rows(first, place, live, rows, middle, inner, F):
    """Returns the place of a tile's rows in the tables, and which exist. `first` is the number of its first row."""
    if F.SAME_ANGLES:
        row = first + tl.zeros((1,), tl.int64)
        return locate(row, place[3], middle, inner, F.STRIDED), (row < rows)[:, None]
    else:
        return place, live


@triton.jit
def rotate(x, turn, span, F, BACKWARD: tl.constexpr):
    cos_a, cos_b, sin_a, sin_b = turn
    if not F.MATRICES:
        sin_a *= -1
    if BACKWARD:
        sin_a, sin_b = sin_b, sin_a
    a, b = members(x)
    new_a, new_b = tl.fma(a, cos_a, b * sin_a), tl.fma(b, cos_b, a * sin_b)
    if F.ROTARY_DIM != F.HEAD_DIM:
        _, pair = pairs_of(span.start, F, x.shape[1])
        new_a, new_b = tl.where(pair < F.ROTARY_DIM // 2, new_a, a), tl.where(pair < F.ROTARY_DIM // 2, new_b, b)
    return paired(new_a, new_b)


@triton.jit
def q_or_k(Q_SHARE: tl.constexpr, K_SHARE: tl.constexpr):
    """Whether this program is q's, and its number among its side's.

    The sides take turns, so that both read a token's tables while those are in cache.
    """
    turn, within = tl.program_id(0) // (Q_SHARE + K_SHARE), tl.program_id(0) % (Q_SHARE + K_SHARE)
    is_q = within < Q_SHARE
    return is_q, tl.where(is_q, turn * Q_SHARE + within, turn * K_SHARE + within - Q_SHARE)
