"""The backward of every norm. With g = dy * w:  dx = rstd * (g - mean(g) - xhat * mean(g * xhat)).

A program keeps one tile of columns and walks down the rows, so the summed gradients add up in its
registers, and it writes them once. A row of several tiles takes two launches, with each tile's two
sums in `row_sums` between. `F` is the kernel's constants, a `Form` of ../form.py.
"""

from collections import namedtuple

import triton
import triton.language as tl

from .rotation import Tables, q_or_k, rotate, turn_of
from .rows import load, load_broadcast, locate, span_of, starts, store
from .steps import activation, activation_slope, product, sum_both
from .sums import add_terms, finish

# Pointers, or None. A second `Rows` holds the strides of the first.
Rows = namedtuple("Rows", "grad_out grad_residual_out source gate input input_scale modulation_scale")
Others = namedtuple("Others", "weight bias input_bias stats row_sums partials segment_partials")
Gradients = namedtuple("Gradients", "input residual gate input_scale modulation_scale modulation_shift")
Walk = namedtuple("Walk", "segments steps run after pieces")  # as in _schema/abi.py


@triton.jit
def _read(base, strides, place, span, live, F):
    return load(starts(base, strides, place, F.ALIGN), span, live, F)


@triton.jit
def _read_broadcast(base, strides, place, span, live, F, FLAT: tl.constexpr):
    return load_broadcast(starts(base, strides, place, 1 if FLAT else F.ALIGN), span, live, F, FLAT)


@triton.jit
def _input_scale(given, strides, place, span, live, F):
    return _read_broadcast(given.input_scale, strides.input_scale, place, span, live, F, F.FLAT_INPUT_SCALE)


@triton.jit
def _modulation(given, strides, place, span, live, F):
    FLAT: tl.constexpr = F.FLAT_MODULATION_SCALE
    scale = _read_broadcast(given.modulation_scale, strides.modulation_scale, place, span, live, F, FLAT)
    return scale + tl.full((), F.MODULATION_OFFSET, F.REAL)


@triton.jit
def _weight(weight, group, span, every_row, F):
    if weight is None:
        w = tl.full(span.inside.shape, 1, F.REAL)
    else:
        w = load(weight + group * F.WIDTH, span, every_row, F)
        if F.WEIGHT_OFFSET != 0:
            w += tl.full((), F.WEIGHT_OFFSET, F.REAL)
    return w


@triton.jit
def _without_padding(terms, F):
    """Makes the padding's zeros -0.0. Adding that changes nothing, so the compiler drops all the work on them."""
    if F.PADDING > 0:
        negative_zero = tl.full((), -(2**31), tl.int32).to(tl.float32, bitcast=True)  # as a literal it loses its sign
        terms = tl.where(tl.arange(0, F.BLOCK)[None, :] < F.BLOCK - F.PADDING, terms, negative_zero)
    return terms


@triton.jit
def _row_sums(g, xhat, row_sums, index, live, F):
    """Returns each row's sum of g * xhat, and for LayerNorm its sum of g."""
    if F.TILES > 1 and not F.MEASURE:
        tiles = tl.arange(0, F.TILE_SLOTS)[None, :]
        saved, present = row_sums + (index * F.TILES + tiles) * 2, live & (tiles < F.TILES)
        projection = tl.sum(tl.load(saved, present, other=0.0), 1)
        total = tl.sum(tl.load(saved + 1, present, other=0.0), 1) if F.CENTER else projection
    elif F.CENTER:
        projection, total = sum_both(_without_padding(product(g, xhat), F), _without_padding(g, F))
    else:
        projection = tl.sum(_without_padding(product(g, xhat), F), 1)
        total = projection
    return projection[:, None], total[:, None]


@triton.jit
def _backward(program, given, strides, others, grads, tables, walk, rows, middle, inner, blocks, F):
    # Tiles vary fastest, then groups, so that neighbouring programs read neighbouring memory.
    tile, group, block = program % F.TILES, program // F.TILES % F.GROUPS, program // (F.TILES * F.GROUPS)
    span = span_of(tile * F.BLOCK, F, F.BLOCK)
    every_row, inverse_width = tl.full((F.ROWS, 1), True, tl.int1), tl.full((), 1 / F.WIDTH, F.REAL)
    piece, pieces, count, first_row = block, blocks, rows, tl.zeros((F.ROWS,), tl.int64)
    if F.SEGMENTED:
        segment, piece, pieces, count = block // walk.pieces, block % walk.pieces, walk.pieces, walk.steps
        first_row += segment // walk.after * walk.run * walk.after + segment % walk.after

    # What all of this program's rows share is read once. An operand whose gradient adds up here is such.
    SAME_SCALE: tl.constexpr = F.GRAD_INPUT_SCALE == "all_rows" or F.GRAD_INPUT_SCALE == "segment"
    SAME_MODULATION: tl.constexpr = F.GRAD_MODULATION_SCALE == "all_rows" or F.GRAD_MODULATION_SCALE == "segment"
    if not F.RELOAD:
        w, first = _weight(others.weight, group, span, every_row, F), locate(first_row, group, middle, inner, F.STRIDED)
        if SAME_SCALE:
            scale = _input_scale(given, strides, first, span, every_row, F)
        if SAME_MODULATION:
            modulation = _modulation(given, strides, first, span, every_row, F)
    if others.bias is not None:
        b = load(others.bias + group * F.WIDTH, span, every_row, F)
    of_weight = tl.zeros((F.ROWS, F.BLOCK), F.REAL)
    of_bias, of_input_bias, of_scale, of_modulation, of_shift = of_weight, of_weight, of_weight, of_weight, of_weight

    for step in tl.range(piece, tl.cdiv(count, F.ROWS).to(tl.int32), pieces, num_stages=F.STAGES):
        row = tl.cast(step, tl.int64) * F.ROWS + tl.arange(0, F.ROWS)
        live = (row < count)[:, None]
        if F.SEGMENTED:
            lap, within = row.to(tl.int32) // walk.run, row.to(tl.int32) % walk.run
            row = first_row + (lap * walk.segments * walk.run + within * walk.after)
        index, place = (row * F.GROUPS + group)[:, None], locate(row, group, middle, inner, F.STRIDED)
        if F.NORMALISE or given.gate is not None:
            x = _read(given.source, strides.source, place, span, live, F)
            xhat = x
        g = _read(given.grad_out, strides.grad_out, place, span, live, F)
        if given.gate is not None:
            z = _read(given.gate, strides.gate, place, span, live, F)
        if F.RELOAD:
            w = _weight(others.weight, group, span, every_row, F)

        if F.NORMALISE:
            rstd = tl.load(others.stats + index * (3 if F.CENTER else 1), live, other=0.0)
            if F.FROM_OUTPUT:
                xhat = (x - b if others.bias is not None else x) * tl.where(span.inside, 1 / w, 0.0)
            else:
                if F.GATE_FIRST:
                    xhat *= activation(z, F.ACTIVATION)
                if F.CENTER:
                    xhat -= tl.load(others.stats + index * 3 + 1, live, other=0.0)
                    xhat -= tl.load(others.stats + index * 3 + 2, live, other=0.0)
                    xhat = tl.where(span.inside, xhat, 0.0)
                xhat *= rstd
        if F.ROTARY_DIM > 0:
            if F.DIRECT_TABLES:  # what is loaded in a branch does not pass through the stages in shared memory
                nothing = tl.zeros((F.ROWS, F.BLOCK // 2), F.REAL)
                turn = (nothing, nothing, nothing, nothing)
                if step >= piece:
                    turn = turn_of(tables, (place, live), span, F)
            else:
                turn = turn_of(tables, (place, live), span, F)
            g = rotate(g, turn, span, F, True)
        of_shift = add_terms(
            of_shift, g, None, grads.modulation_shift, index, tile, span, live, F, F.GRAD_MODULATION_SHIFT
        )
        if given.modulation_scale is not None:
            y = xhat * w + b if others.bias is not None else xhat * w
            of_modulation = add_terms(
                of_modulation, g, y, grads.modulation_scale, index, tile, span, live, F, F.GRAD_MODULATION_SCALE
            )
            g *= modulation if SAME_MODULATION and not F.RELOAD else _modulation(given, strides, place, span, live, F)
        if given.gate is not None and not F.GATE_FIRST:
            if not F.MEASURE:
                y = xhat * w + b if others.bias is not None else xhat * w
                store(grads.gate + index * F.WIDTH, span, g * y * activation_slope(z, F.ACTIVATION), live, F)
            g *= activation(z, F.ACTIVATION)
        if F.NORMALISE:
            of_weight = add_terms(of_weight, g, xhat, None, index, tile, span, live, F, F.GRAD_WEIGHT)
            of_bias = add_terms(of_bias, g, None, None, index, tile, span, live, F, F.GRAD_BIAS)
            g = product(g, w)
            projection, total = _row_sums(g, xhat, others.row_sums, index, live, F)

        if F.MEASURE:
            tl.store(others.row_sums + (index * F.TILES + tile) * 2, projection, live)
            if F.CENTER:
                tl.store(others.row_sums + (index * F.TILES + tile) * 2 + 1, total, live)
        else:
            dx = g
            if F.NORMALISE:
                dx = tl.fma(xhat, -projection * inverse_width, g)
                if F.CENTER:
                    dx -= total * inverse_width
                dx *= rstd
            if given.grad_residual_out is not None:
                dx += _read(given.grad_residual_out, strides.grad_residual_out, place, span, live, F)
            if F.GATE_FIRST:
                store(grads.gate + index * F.WIDTH, span, dx * x * activation_slope(z, F.ACTIVATION), live, F)
                dx *= activation(z, F.ACTIVATION)
            grad_sum = dx
            if given.input_scale is not None:
                dx *= scale if SAME_SCALE and not F.RELOAD else _input_scale(given, strides, place, span, live, F)
            if F.INPUT_FACTOR != 1:
                dx *= tl.full((), F.INPUT_FACTOR, F.REAL)
            if F.GRAD_INPUT_SCALE != "":
                scaled = _read(given.input, strides.input, place, span, live, F)
                if others.input_bias is not None:
                    scaled += load(others.input_bias + group * F.WIDTH, span, live, F)
                of_scale = add_terms(
                    of_scale, grad_sum, scaled, grads.input_scale, index, tile, span, live, F, F.GRAD_INPUT_SCALE
                )
            of_input_bias = add_terms(of_input_bias, dx, None, None, index, tile, span, live, F, F.GRAD_INPUT_BIAS)
            store(grads.input + index * F.WIDTH, span, dx, live, F)
            if grads.residual is not None:
                store(grads.residual + index * F.WIDTH, span, grad_sum, live, F)

    start, plane = (block.to(tl.int64) * F.GROUPS + group) * F.WIDTH, blocks.to(tl.int64) * (F.GROUPS * F.WIDTH)
    ends = finish(of_weight, None, others, (start, start, start), plane, span, F, F.GRAD_WEIGHT)
    ends = finish(of_bias, None, others, ends, plane, span, F, F.GRAD_BIAS)
    ends = finish(of_input_bias, None, others, ends, plane, span, F, F.GRAD_INPUT_BIAS)
    ends = finish(of_scale, grads.input_scale, others, ends, plane, span, F, F.GRAD_INPUT_SCALE)
    ends = finish(of_modulation, grads.modulation_scale, others, ends, plane, span, F, F.GRAD_MODULATION_SCALE)
    finish(of_shift, grads.modulation_shift, others, ends, plane, span, F, F.GRAD_MODULATION_SHIFT)


@triton.jit(do_not_specialize=["rows", "middle", "inner", "blocks", "segments", "steps", "run", "after", "pieces"])
def backward(
    grad_out, grad_residual_out, source, gate, input, input_scale, modulation_scale,
    grad_out_strides, grad_residual_out_strides, source_strides, gate_strides, input_strides, input_scale_strides,
    modulation_scale_strides,
    weight, bias, input_bias, stats, row_sums, partials, segment_partials,
    grad_input, grad_residual, grad_gate, grad_input_scale, grad_modulation_scale, grad_modulation_shift,
    segments, steps, run, after, pieces, rows: tl.int64, middle, inner, blocks, F,
):  # fmt: skip
    _backward(
        tl.program_id(0),
        Rows(grad_out, grad_residual_out, source, gate, input, input_scale, modulation_scale),
        Rows(
            grad_out_strides, grad_residual_out_strides, source_strides, gate_strides, input_strides,
            input_scale_strides, modulation_scale_strides,
        ),
        Others(weight, bias, input_bias, stats, row_sums, partials, segment_partials),
        Gradients(grad_input, grad_residual, grad_gate, grad_input_scale, grad_modulation_scale, grad_modulation_shift),
        None, Walk(segments, steps, run, after, pieces), rows, middle, inner, blocks, F,
    )  # fmt: skip


@triton.jit
def _rotated_side(
    program, grad_out, source, weight, stats, row_sums, partials, grad_input, grad_out_strides, source_strides,
    tables, rows, middle, inner, blocks, F,
):  # fmt: skip
    _backward(
        program,
        Rows(grad_out, None, source, None, None, None, None),
        Rows(grad_out_strides, None, source_strides, None, None, None, None),
        Others(weight, None, None, stats, row_sums, partials, None),
        Gradients(grad_input, None, None, None, None, None),
        tables, None, rows, middle, inner, blocks, F,
    )  # fmt: skip


@triton.jit(
    do_not_specialize=["rows", "middle", "inner", "blocks", "rows_k", "middle_k", "inner_k", "blocks_k", "max_position"]
)
def rotary_backward(
    cos, sin, positions, cos_table, sin_table, max_position,
    grad_out, source, weight, stats, row_sums, partials, grad_input, grad_out_strides, source_strides,
    cos_strides, sin_strides, positions_strides, rows: tl.int64, middle, inner, blocks, F,
    grad_out_k, source_k, weight_k, stats_k, row_sums_k, partials_k, grad_input_k, grad_out_strides_k, source_strides_k,
    cos_strides_k, sin_strides_k, positions_strides_k, rows_k: tl.int64, middle_k, inner_k, blocks_k, F_k,
):  # fmt: skip
    is_q, program = q_or_k(F.Q_SHARE, F.K_SHARE)
    if is_q:
        _rotated_side(
            program, grad_out, source, weight, stats, row_sums, partials, grad_input, grad_out_strides, source_strides,
            Tables(
                cos, sin, positions, cos_table, sin_table, max_position, cos_strides, sin_strides, positions_strides
            ),
            rows, middle, inner, blocks, F,
        )  # fmt: skip
    elif F.K_SHARE > 0:
        _rotated_side(
            program, grad_out_k, source_k, weight_k, stats_k, row_sums_k, partials_k, grad_input_k,
            grad_out_strides_k, source_strides_k,
            Tables(
                cos, sin, positions, cos_table, sin_table, max_position, cos_strides_k, sin_strides_k,
                positions_strides_k,
            ),
            rows_k, middle_k, inner_k, blocks_k, F_k,
        )  # fmt: skip
