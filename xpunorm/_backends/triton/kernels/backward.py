"""The backward of every norm. With g = dy * w:  dx = rstd * (g - mean(g) - xhat * mean(g * xhat)).

A program keeps one tile of columns and walks down the rows, so the parameter gradients add up in
its registers. It writes them once, as one row of `partials`. A row of several tiles takes two
launches, with each tile's two sums in `row_sums` between.
"""

import triton
import triton.language as tl

from .steps import activation, activation_slope, locate, parameter, product, read, starts, sum_both, write


@triton.jit
def _scale(weight, columns, every_row, WIDTH: tl.constexpr, REAL: tl.constexpr, WEIGHT_OFFSET: tl.constexpr):
    if weight is None:
        w = tl.full(columns.shape, 1, REAL)
    else:
        w = parameter(weight, columns, every_row, WIDTH, REAL)
        if WEIGHT_OFFSET != 0:
            w += tl.full((), WEIGHT_OFFSET, REAL)
    return w


@triton.jit(do_not_specialize=["rows", "middle", "inner", "blocks"])
def backward(
    grad_out, grad_residual_out, source, gate, weight, bias, stats,
    grad_input, grad_residual, grad_gate, row_sums, partials,
    grad_out_strides, grad_residual_out_strides, source_strides, gate_strides,
    rows: tl.int64, middle, inner, blocks,
    WIDTH: tl.constexpr, GROUPS: tl.constexpr, STRIDED: tl.constexpr, ALIGN: tl.constexpr,
    REAL: tl.constexpr, CENTER: tl.constexpr, WEIGHT_OFFSET: tl.constexpr,
    GATE_FIRST: tl.constexpr, SILU: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    FROM_OUTPUT: tl.constexpr, GRAD_WEIGHT: tl.constexpr, GRAD_BIAS: tl.constexpr, GRAD_INPUT_BIAS: tl.constexpr,
    MEASURE: tl.constexpr, TILE_SLOTS: tl.constexpr, STAGES: tl.constexpr, RELOAD: tl.constexpr,
):  # fmt: skip
    # Tiles vary fastest, then groups, so that neighbouring programs read neighbouring memory.
    TILES: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    tile = tl.program_id(0) % TILES
    group = tl.program_id(0) // TILES % GROUPS
    block = tl.program_id(0) // (TILES * GROUPS)
    columns = tile * BLOCK + tl.arange(0, BLOCK)[None, :]
    in_row = tl.full((1, BLOCK), True, tl.int1) if WIDTH % BLOCK == 0 else columns < WIDTH
    every_row = tl.full((ROWS, 1), True, tl.int1)
    inverse_width = tl.full((), 1 / WIDTH, REAL)

    if weight is not None:
        weight += group * WIDTH
    if not RELOAD:
        w = _scale(weight, columns, every_row, WIDTH, REAL, WEIGHT_OFFSET)
    if bias is not None:
        b = parameter(bias + group * WIDTH, columns, every_row, WIDTH, REAL)
    grad_weight = tl.zeros((ROWS, BLOCK), REAL)
    grad_bias = grad_weight
    grad_input_bias = grad_weight

    for step in tl.range(block, tl.cdiv(rows, ROWS).to(tl.int32), blocks, num_stages=STAGES):
        row = tl.cast(step, tl.int64) * ROWS + tl.arange(0, ROWS)
        live = (row < rows)[:, None]
        inside = live & in_row
        index = (row * GROUPS + group)[:, None]
        dense = index * WIDTH + columns
        place = locate(row, group, middle, inner, STRIDED)
        x = read(starts(source, source_strides, place, ALIGN) + columns, inside, REAL)
        g = read(starts(grad_out, grad_out_strides, place, ALIGN) + columns, inside, REAL)
        if gate is not None:
            z = read(starts(gate, gate_strides, place, ALIGN) + columns, inside, REAL)
        if RELOAD:  # from cache, for a tile too wide to keep it in registers
            w = _scale(weight, columns, every_row, WIDTH, REAL, WEIGHT_OFFSET)
        rstd = tl.load(stats + index * (3 if CENTER else 1), live, other=0.0)

        if FROM_OUTPUT:
            xhat = (x - b if bias is not None else x) * tl.where(in_row, 1 / w, 0.0)
        else:
            xhat = x * activation(z, SILU) if GATE_FIRST else x
            if CENTER:
                xhat -= tl.load(stats + index * 3 + 1, live, other=0.0)
                xhat -= tl.load(stats + index * 3 + 2, live, other=0.0)
                xhat = tl.where(in_row, xhat, 0.0)
            xhat *= rstd
        if gate is not None and not GATE_FIRST:
            if not MEASURE:
                y = xhat * w + b if bias is not None else xhat * w
                write(grad_gate + dense, g * y * activation_slope(z, SILU), inside)
            g *= activation(z, SILU)
        if GRAD_WEIGHT:
            grad_weight = tl.fma(g, xhat, grad_weight)
        if GRAD_BIAS:
            grad_bias += g
        g = product(g, w)

        if TILES > 1 and not MEASURE:
            tiles = tl.arange(0, TILE_SLOTS)[None, :]
            saved = row_sums + (index * TILES + tiles) * 2
            projection = tl.sum(tl.load(saved, live & (tiles < TILES), other=0.0), 1)[:, None]
            total = tl.sum(tl.load(saved + 1, live & (tiles < TILES), other=0.0), 1)[:, None] if CENTER else None
        elif CENTER:
            projection, total = sum_both(product(g, xhat), g)
            projection, total = projection[:, None], total[:, None]
        else:
            projection = tl.sum(product(g, xhat), 1)[:, None]

        if MEASURE:
            tl.store(row_sums + (index * TILES + tile) * 2, projection, live)
            if CENTER:
                tl.store(row_sums + (index * TILES + tile) * 2 + 1, total, live)
        else:
            dx = tl.fma(xhat, -projection * inverse_width, g)
            if CENTER:
                dx -= total * inverse_width
            dx *= rstd
            if grad_residual_out is not None:
                dx += read(starts(grad_residual_out, grad_residual_out_strides, place, ALIGN) + columns, inside, REAL)
            if GATE_FIRST:
                write(grad_gate + dense, dx * x * activation_slope(z, SILU), inside)
                dx *= activation(z, SILU)
            if GRAD_INPUT_BIAS:
                grad_input_bias += dx
            write(grad_input + dense, dx, inside)
            if grad_residual is not None:
                write(grad_residual + dense, dx, inside)

    # `partials` is (gradient, block, column), and holds only the gradients that are wanted.
    if GRAD_WEIGHT or (GRAD_BIAS or GRAD_INPUT_BIAS):
        target = partials + block.to(tl.int64) * (GROUPS * WIDTH) + group * WIDTH + columns
        plane = blocks.to(tl.int64) * (GROUPS * WIDTH)
        if GRAD_WEIGHT:
            tl.store(target, tl.sum(grad_weight, 0)[None, :], in_row)
            target += plane
        if GRAD_BIAS:
            tl.store(target, tl.sum(grad_bias, 0)[None, :], in_row)
            target += plane
        if GRAD_INPUT_BIAS:
            tl.store(target, tl.sum(grad_input_bias, 0)[None, :], in_row)


@triton.jit
def _offer(target, position, gradient, columns, total, inside):
    """Stores `total` if it is this gradient's. Returns the position of the next in `partials`."""
    if target is not None:
        write(target + columns, total, inside & (position == gradient))
        position += 1
    return position


@triton.jit(do_not_specialize=["blocks"])
def sum_partials(
    partials, grad_weight, grad_bias, grad_input_bias, blocks,
    COLUMNS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Adds the rows of `partials`, in a fixed order, into the parameter gradients."""
    TILES: tl.constexpr = (COLUMNS + BLOCK - 1) // BLOCK
    gradient = tl.program_id(0) // TILES
    columns = tl.program_id(0) % TILES * BLOCK + tl.arange(0, BLOCK)
    totals = tl.zeros((ROWS, BLOCK), partials.dtype.element_ty)
    for first in range(0, blocks, ROWS):
        block = first + tl.arange(0, ROWS)[:, None]
        offsets = (gradient * blocks + block).to(tl.int64) * COLUMNS + columns[None, :]
        totals += tl.load(partials + offsets, (block < blocks) & (columns[None, :] < COLUMNS), other=0.0)
    total = tl.sum(totals, 0)
    position = _offer(grad_weight, gradient * 0, gradient, columns, total, columns < COLUMNS)
    position = _offer(grad_bias, position, gradient, columns, total, columns < COLUMNS)
    _offer(grad_input_bias, position, gradient, columns, total, columns < COLUMNS)
