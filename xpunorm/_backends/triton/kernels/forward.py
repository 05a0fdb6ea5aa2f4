"""The forward of every norm: load (scale, add, gate), reduce, scale (weight, bias, gate, modulate, rotate), store.

A program takes ROWS rows. A row that fits in BLOCK columns is read once and held; a wider one is
read again on each pass. `F` is the kernel's constants, a `Form` of ../form.py.
"""

from collections import namedtuple

import triton
import triton.language as tl

from .quantise import largest_bits, quantise, raise_amax, scale_of, store_blocks
from .rotation import Tables, q_or_k, rotate, table_rows, turn_of
from .rows import Span, load, load_broadcast, load_parameter, locate, span_of, starts, store
from .steps import activation, all_finite, inverse_root, is_finite, product, round_to, shrink_factor, sum_both

# Pointers to the start of each row, or None: for the steps before the statistics, those after, and the store.
Before = namedtuple("Before", "input input_bias input_scale residual gate")
After = namedtuple("After", "weight bias gate modulation_scale modulation_shift tables rows")
Results = namedtuple("Results", "out residual_out stats scale row_scale amax")
# What was read before the statistics, of that which comes after them, or None.
Early = namedtuple("Early", "weight modulation_scale modulation_shift turn")
# The mean is a sum of two, because one number cannot hold it closely enough when it dwarfs the spread.
Moments = namedtuple("Moments", "rstd mean rest")


@triton.jit
def _source(before, span, live, F):
    """Returns what is normalised; zero outside the row."""
    x = load(before.input, span, live, F)
    if before.input_bias is not None:
        x += load(before.input_bias, span, live, F)
    if before.input_scale is not None:
        x = product(x, load_broadcast(before.input_scale, span, live, F, F.FLAT_INPUT_SCALE))
    if F.INPUT_FACTOR != 1:
        x = product(x, tl.full((), F.INPUT_FACTOR, F.REAL))
    if before.residual is not None:
        x += load(before.residual, span, live, F)
    x = round_to(x, F.SUM)
    if before.gate is not None:
        x *= activation(load(before.gate, span, live, F), F.ACTIVATION)
    return x


@triton.jit
def _average(total, WIDTH: tl.constexpr):
    """Returns total / WIDTH. One refinement makes that exact where it can be, so a constant row centres to zero."""
    inverse = tl.full((), 1 / WIDTH, total.dtype)
    rough = total[:, None] * inverse
    return tl.fma(tl.fma(rough, tl.full((), -WIDTH, total.dtype), total[:, None]), inverse, rough)


@triton.jit
def _term(x, scale, mean, span, CENTRED: tl.constexpr):
    if CENTRED:
        return tl.where(span.inside, x * scale - mean, 0.0)
    else:
        return x * scale


@triton.jit
def _measure(held, scale, before, live, F, BLOCK: tl.constexpr):
    """Returns the variance of row * scale, its mean, and the rest of the mean that one number cannot hold."""
    mean = tl.zeros(live.shape, F.REAL)
    rest = mean
    for second in tl.static_range(0 if F.CENTER else 1, 2):
        if held is not None:
            sums = _term(held, scale, mean, span_of(0, F, BLOCK), F.CENTER and second)
            squares = product(sums, sums)
            if before.gate is not None:
                sums += 0.0  # or it would be a bare product (see `product`)
        else:
            sums = tl.zeros((live.shape[0], BLOCK), F.REAL)
            squares = sums
            for start in range(0, F.WIDTH, BLOCK):
                span = span_of(start, F, BLOCK)
                x = _term(_source(before, span, live, F), scale, mean, span, F.CENTER and second)
                sums += x
                squares = tl.fma(x, x, squares)
        if not F.CENTER:
            variance = _average(tl.sum(squares, 1), F.WIDTH)
        elif second:
            square_total, total = sum_both(squares, sums)
            rest = _average(total, F.WIDTH)
            variance = _average(square_total, F.WIDTH) - rest * rest
            variance = tl.where(variance < 0, 0.0, variance)
        else:
            mean = _average(tl.sum(sums, 1), F.WIDTH)
    return variance, mean, rest


@triton.jit
def _scale(after, span, live, F):
    return load_broadcast(after.modulation_scale, span, live, F, F.FLAT_MODULATION_SCALE)


@triton.jit
def _shift(after, span, live, F):
    return load_broadcast(after.modulation_shift, span, live, F, F.FLAT_MODULATION_SHIFT)


@triton.jit
def _result(y, moments, early, after, span, live, F):
    if F.NORMALISE:
        y = round_to((y - moments.mean - moments.rest if F.CENTER else y) * moments.rstd, F.NORMALISED)
    if after.weight is not None:
        w = early.weight if early.weight is not None else load_parameter(after.weight, span, live, F)
        if F.WEIGHT_OFFSET != 0:
            w += tl.full((), F.WEIGHT_OFFSET, F.REAL)
        unweighted, y = y, round_to(y * w, F.PRODUCT)
    if after.bias is not None:
        b = load_parameter(after.bias, span, live, F)
        y = tl.fma(unweighted, w, b) if after.weight is not None and F.PRODUCT is None else y + b
    if after.gate is not None:
        y *= activation(load(after.gate, span, live, F), F.ACTIVATION)
    if after.modulation_scale is not None:
        scale = early.modulation_scale if early.modulation_scale is not None else _scale(after, span, live, F)
        y *= scale + tl.full((), F.MODULATION_OFFSET, F.REAL)
    if after.modulation_shift is not None:
        y += early.modulation_shift if early.modulation_shift is not None else _shift(after, span, live, F)
    if F.ROTARY_DIM > 0:
        turn = early.turn if early.turn is not None else turn_of(after.tables, after.rows, span, F)
        y = rotate(y, turn, span, F, False)
    return y


@triton.jit
def _store_tiles(held, early, moments, before, after, results, live, F, BLOCK: tl.constexpr):
    """Scales and stores the rows. Any scales are for blocks that a tile holds whole."""
    largest = tl.zeros((live.shape[0], BLOCK // F.BLOCK_SIZE if F.LIMIT > 0 else 1), tl.int32)
    for start in range(0, F.WIDTH, BLOCK):
        span = span_of(start, F, BLOCK)
        source = held if held is not None else _source(before, span, live, F)
        y = _result(source, moments, early, after, span, live, F)
        # Not earlier: a wide row is read again, and in place this overwrites the residual.
        if results.residual_out is not None:
            store(results.residual_out, span, source, live, F)
        if F.LIMIT > 0:
            largest = tl.maximum(largest, store_blocks(y, results.out, results.row_scale, start, live, F))
        else:
            store(results.out, span, y, live, F)
    if F.LIMIT > 0:
        raise_amax(results.amax, largest, live)


@triton.jit
def _store_with_one_scale(
    held, early, moments, before, after, results, block, live, F, SIZE: tl.constexpr, BLOCK: tl.constexpr
):
    """Quantises block number `block` of SIZE elements, after a pass for its largest magnitudes. Gives those."""
    if held is not None:
        y = _result(held, moments, early, after, span_of(0, F, BLOCK), live, F)
    largest = tl.zeros(live.shape, tl.int32)
    for storing in tl.static_range(2):
        if storing:
            unit, inverse = scale_of(largest, results.scale, F)
        for start in range(0, SIZE, BLOCK):
            columns = block * SIZE + start + tl.arange(0, BLOCK)[None, :]
            inside = (columns < F.WIDTH) & (columns < block * SIZE + SIZE) if SIZE < F.WIDTH else columns < F.WIDTH
            span = Span(start, inside, inside, columns, columns)
            source = held if held is not None else _source(before, span, live, F)
            result = y if held is not None else _result(source, moments, early, after, span, live, F)
            if not storing:
                largest = tl.maximum(largest, largest_bits(result, inside, F)[:, None])
            else:
                if results.residual_out is not None:
                    store(results.residual_out, span, source, live, F)
                scaled = result.to(tl.float32) * inverse
                tl.store(results.out + columns, quantise(scaled, F.LIMIT, F.NATIVE_FP8), live & inside)
    if results.scale is None:
        tl.store(results.row_scale + block, unit, live)
    return largest


@triton.jit
def _finish(held, early, moments, before, after, results, live, F, BLOCK: tl.constexpr):
    """Does all that comes after the statistics, and stores the results."""
    if F.LIMIT == 0 or (F.BLOCK_SIZE < F.WIDTH and BLOCK % F.BLOCK_SIZE == 0):
        _store_tiles(held, early, moments, before, after, results, live, F, BLOCK)
    elif F.BLOCK_SIZE == F.WIDTH:
        of_row = _store_with_one_scale(held, early, moments, before, after, results, 0, live, F, F.WIDTH, BLOCK)
        raise_amax(results.amax, of_row, live)
    else:  # blocks of any size, one after the other
        PIECE: tl.constexpr = F.BLOCK_TILE if F.BLOCK_TILE < BLOCK else BLOCK
        largest = tl.zeros(live.shape, tl.int32)
        for block in range(F.BLOCKS):
            own = _store_with_one_scale(
                None, Early(None, None, None, None), moments, before, after, results, block, live, F,
                F.BLOCK_SIZE, PIECE,
            )  # fmt: skip
            largest = tl.maximum(largest, own)
        raise_amax(results.amax, largest, live)
    if results.stats is not None:
        tl.store(results.stats, moments.rstd, live)
        if F.CENTER:
            tl.store(results.stats + 1, moments.mean, live)
            tl.store(results.stats + 2, moments.rest, live)


@triton.jit
def _normalise(held, early, before, after, results, live, F):
    BLOCK: tl.constexpr = F.BLOCK
    eps = tl.full((), F.EPS, F.REAL)
    variance, mean, rest = _measure(held, 1.0, before, live, F, BLOCK)
    rstd = inverse_root(variance + eps)

    # Each branch finishes by itself: a value that left the rare one would drag its layout into the other.
    if all_finite(variance):
        _finish(held, early, Moments(rstd, mean, rest), before, after, results, live, F, BLOCK)
    else:  # rare: the squares overflowed, so measure again at a smaller scale
        PIECE: tl.constexpr = BLOCK if BLOCK < 1024 else 1024
        shrink = shrink_factor(F.REAL)
        small, small_mean, small_rest = _measure(None, shrink, before, live, F, PIECE)
        small_rstd = tl.where(small == 0, inverse_root(small + eps), inverse_root(small) * shrink)
        finite = is_finite(variance)
        again = Moments(
            tl.where(finite, rstd, small_rstd),
            tl.where(finite, mean, small_mean / shrink),
            tl.where(finite, rest, small_rest / shrink),
        )
        _finish(None, Early(None, None, None, None), again, before, after, results, live, F, PIECE)


@triton.jit
def _run(before, after, results, tile, live, F):
    if F.NORMALISE:
        whole = span_of(0, F, F.BLOCK)
        # Asked for now, so that it arrives during the reduction; a wide row has no registers for that.
        EARLY: tl.constexpr = F.WIDTH <= F.BLOCK and F.BLOCK <= (4096 if F.CENTER and F.LIMIT > 0 else 8192)
        ROOMY: tl.constexpr = EARLY and not F.RELOAD
        _normalise(
            _source(before, whole, live, F) if F.WIDTH <= F.BLOCK else None,
            Early(
                load_parameter(after.weight, whole, live, F) if EARLY and after.weight is not None else None,
                _scale(after, whole, live, F) if ROOMY and after.modulation_scale is not None else None,
                _shift(after, whole, live, F) if ROOMY and after.modulation_shift is not None else None,
                turn_of(after.tables, after.rows, whole, F) if ROOMY and F.SAME_ANGLES else None,
            ),
            before, after, results, live, F,
        )  # fmt: skip
    else:
        for piece in range((F.WIDTH - 1) // (F.BLOCK * F.TILES) + 1):
            span = span_of((tile + piece) * F.BLOCK, F, F.BLOCK)
            y = _result(_source(before, span, live, F), None, Early(None, None, None, None), after, span, live, F)
            store(results.out, span, y, live, F)


@triton.jit
def _rows_of(program, rows, middle, inner, F):
    """Returns a program's columns, and for each of its rows: the place, whether it exists, and its index in `stats`."""
    group = program // F.TILES % F.GROUPS
    row = (program // (F.TILES * F.GROUPS)).to(tl.int64) * F.ROWS + tl.arange(0, F.ROWS)
    place = locate(row, group, middle, inner, F.STRIDED)
    return program % F.TILES, place, (row < rows)[:, None], (row * F.GROUPS + group)[:, None]


@triton.jit(do_not_specialize=["rows", "middle", "inner"])
def forward(
    input, residual, gate, weight, bias, input_bias, scale, input_scale, modulation_scale, modulation_shift,
    out, residual_out, stats, row_scale, amax,
    input_strides, residual_strides, gate_strides, input_scale_strides, modulation_scale_strides,
    modulation_shift_strides, out_strides, residual_out_strides, rows: tl.int64, middle, inner, F,
):  # fmt: skip
    tile, place, live, index = _rows_of(tl.program_id(0), rows, middle, inner, F)
    input = starts(input, input_strides, place, F.ALIGN)
    out = starts(out, out_strides, place, F.ALIGN)
    if residual is not None:
        residual = starts(residual, residual_strides, place, F.ALIGN)
    if gate is not None:
        gate = starts(gate, gate_strides, place, F.ALIGN)
    if input_scale is not None:
        input_scale = starts(input_scale, input_scale_strides, place, 1 if F.FLAT_INPUT_SCALE else F.ALIGN)
    if modulation_scale is not None:
        SCALE_ALIGN: tl.constexpr = 1 if F.FLAT_MODULATION_SCALE else F.ALIGN
        modulation_scale = starts(modulation_scale, modulation_scale_strides, place, SCALE_ALIGN)
    if modulation_shift is not None:
        SHIFT_ALIGN: tl.constexpr = 1 if F.FLAT_MODULATION_SHIFT else F.ALIGN
        modulation_shift = starts(modulation_shift, modulation_shift_strides, place, SHIFT_ALIGN)
    if input_bias is not None:
        input_bias += place[3] * F.WIDTH
    if weight is not None:
        weight += place[3] * F.WIDTH
    if bias is not None:
        bias += place[3] * F.WIDTH
    if residual_out is not None:
        residual_out = starts(residual_out, residual_out_strides, place, F.ALIGN)
    if stats is not None:
        stats += index * (3 if F.CENTER else 1)
    if row_scale is not None:
        row_scale += index * F.BLOCKS
    # Made here, and not assigned first, because Triton-XPU 3.3 cannot assign a tuple that holds None.
    _run(
        Before(input, input_bias, input_scale, residual, gate if F.GATE_FIRST else None),
        After(weight, bias, None if F.GATE_FIRST else gate, modulation_scale, modulation_shift, None, None),
        Results(out, residual_out, stats, scale, row_scale, amax),
        tile, live, F,
    )  # fmt: skip


@triton.jit
def _rotate_side(program, input, weight, out, stats, input_strides, out_strides, tables, rows, middle, inner, F):
    tile, place, live, index = _rows_of(program, rows, middle, inner, F)
    first = (program // (F.TILES * F.GROUPS)).to(tl.int64) * F.ROWS
    if weight is not None:
        weight += place[3] * F.WIDTH
    if stats is not None:
        stats += index
    _run(
        Before(starts(input, input_strides, place, F.ALIGN), None, None, None, None),
        After(weight, None, None, None, None, tables, table_rows(first, place, live, rows, middle, inner, F)),
        Results(starts(out, out_strides, place, F.ALIGN), None, stats, None, None, None),
        tile, live, F,
    )  # fmt: skip


@triton.jit(do_not_specialize=["rows", "middle", "inner", "rows_k", "middle_k", "inner_k", "max_position"])
def rotary_forward(
    cos, sin, positions, cos_table, sin_table, max_position,
    input, weight, out, stats, input_strides, out_strides, cos_strides, sin_strides, positions_strides,
    rows: tl.int64, middle, inner, F,
    input_k, weight_k, out_k, stats_k, input_strides_k, out_strides_k, cos_strides_k, sin_strides_k,
    positions_strides_k, rows_k: tl.int64, middle_k, inner_k, F_k,
):  # fmt: skip
    is_q, program = q_or_k(F.Q_SHARE, F.K_SHARE)
    if is_q:
        _rotate_side(
            program, input, weight, out, stats, input_strides, out_strides,
            Tables(
                cos, sin, positions, cos_table, sin_table, max_position, cos_strides, sin_strides, positions_strides
            ),
            rows, middle, inner, F,
        )  # fmt: skip
    elif F.K_SHARE > 0:
        _rotate_side(
            program, input_k, weight_k, out_k, stats_k, input_strides_k, out_strides_k,
            Tables(
                cos, sin, positions, cos_table, sin_table, max_position, cos_strides_k, sin_strides_k,
                positions_strides_k,
            ),
            rows_k, middle_k, inner_k, F_k,
        )  # fmt: skip
