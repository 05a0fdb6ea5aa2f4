"""The gradients that the backward may have to sum: those of the parameters, and of the broadcast operands.

SUMMING is the name of a `Summing` of _schema/abi.py, or empty if the gradient is not wanted.
"""

import triton
import triton.language as tl

from .rows import store
from .steps import product, write


@triton.jit
def add_terms(totals, a, b, target, index, tile, span, live, F, SUMMING: tl.constexpr):
    """Takes a * b, or a alone, as the terms of some rows. Gives the new totals."""
    if SUMMING == "none":
        store(target + index * F.WIDTH, span, a if b is None else a * b, live, F)
    elif SUMMING == "along_row":
        tl.store(target + index * F.TILES + tile, tl.sum(a if b is None else product(a, b), 1)[:, None], live)
    elif SUMMING != "":
        totals = totals + a if b is None else tl.fma(a, b, totals)
    return totals


@triton.jit
def finish(totals, target, others, ends, plane, span, F, SUMMING: tl.constexpr):
    """Stores a program's sums. `ends` has its offsets: in a gradient, in `partials` and in `segment_partials`.

    Both of those are (gradient, block, column), and hold only the gradients that are summed in that way. So each
    gradient moves one offset on, and gives the new ones.
    """
    own, all_rows, segment = ends
    total, always = tl.sum(totals, 0)[None, :], tl.full((1, 1), True, tl.int1)
    if SUMMING == "all_rows":
        store(others.partials + all_rows, span, total, always, F)
        all_rows += plane
    elif SUMMING == "segment":
        store(others.segment_partials + segment, span, total, always, F)
        segment += plane
    elif SUMMING == "whole_segment":
        store(target + own, span, total, always, F)
    return own, all_rows, segment


@triton.jit
def _offer(target, position, gradient, index, total, inside):
    """Stores `total` if it is this gradient's. Returns the position of the next in `partials`."""
    if target is not None:
        write(target + index, total, inside & (position == gradient))
        position += 1
    return position


@triton.jit(do_not_specialize=["segments", "blocks"])
def sum_partials(
    partials, grad_weight, grad_bias, grad_input_bias, grad_input_scale, grad_modulation_scale, grad_modulation_shift,
    segments, blocks, COLUMNS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Adds up the blocks of `partials`, which is (gradient, segment, block, column), in a fixed order."""
    TILES: tl.constexpr = (COLUMNS + BLOCK - 1) // BLOCK
    plane = tl.program_id(0) // TILES
    columns = tl.program_id(0) % TILES * BLOCK + tl.arange(0, BLOCK)
    totals = tl.zeros((ROWS, BLOCK), partials.dtype.element_ty)
    for first in range(0, blocks, ROWS):
        block = first + tl.arange(0, ROWS)[:, None]
        offsets = (plane * blocks + block).to(tl.int64) * COLUMNS + columns[None, :]
        totals += tl.load(partials + offsets, (block < blocks) & (columns[None, :] < COLUMNS), other=0.0)
    total, inside, gradient, index = tl.sum(totals, 0), columns < COLUMNS, plane, columns
    if segments is not None:
        gradient, index = plane // segments, (plane % segments).to(tl.int64) * COLUMNS + columns
    position = _offer(grad_weight, gradient * 0, gradient, index, total, inside)
    position = _offer(grad_bias, position, gradient, index, total, inside)
    position = _offer(grad_input_bias, position, gradient, index, total, inside)
    position = _offer(grad_input_scale, position, gradient, index, total, inside)
    position = _offer(grad_modulation_scale, position, gradient, index, total, inside)
    _offer(grad_modulation_shift, position, gradient, index, total, inside)
