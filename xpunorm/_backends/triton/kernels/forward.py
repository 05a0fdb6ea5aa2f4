"""The forward of every norm: load (add, gate), reduce, scale (weight, bias, gate), store (quantise).

A program takes ROWS rows. A row that fits in BLOCK columns is read once and held; a wider one is
read again on each pass.
"""

import triton
import triton.language as tl

from .steps import (
    activation,
    all_finite,
    inverse_root,
    is_finite,
    locate,
    parameter,
    quantise,
    read,
    round_to,
    shrink_factor,
    starts,
    sum_both,
    write,
)


@triton.jit
def _source(
    input, input_bias, residual, gate, columns, live,
    WIDTH: tl.constexpr, REAL: tl.constexpr, SUM: tl.constexpr, SILU: tl.constexpr,
):  # fmt: skip
    """What is normalised; zero outside the row."""
    inside = live & (columns < WIDTH)
    x = read(input + columns, inside, REAL)
    if input_bias is not None:
        x += parameter(input_bias, columns, live, WIDTH, REAL)
    if residual is not None:
        x += read(residual + columns, inside, REAL)
    x = round_to(x, SUM)
    if gate is not None:
        x *= activation(read(gate + columns, inside, REAL), SILU)
    return x


@triton.jit
def _average(total, WIDTH: tl.constexpr):
    """One refinement makes the quotient exact where it can be, so a constant row centres to zero."""
    inverse = tl.full((), 1 / WIDTH, total.dtype)
    rough = total[:, None] * inverse
    return tl.fma(tl.fma(rough, tl.full((), -WIDTH, total.dtype), total[:, None]), inverse, rough)


@triton.jit
def _measure(
    held, scale, input, input_bias, residual, gate, live,
    WIDTH: tl.constexpr, REAL: tl.constexpr, SUM: tl.constexpr, SILU: tl.constexpr,
    CENTER: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The variance of row * scale, its mean, and the rest of the mean that one number cannot hold."""
    mean = tl.zeros(live.shape, REAL)
    rest = mean
    for second in tl.static_range(0 if CENTER else 1, 2):
        # -0.0 is the identity of addition, so that for a held row the first addition vanishes.
        sums = tl.full((live.shape[0], BLOCK), -0.0, REAL)
        squares = sums
        for start in range(0, WIDTH, BLOCK):
            columns = start + tl.arange(0, BLOCK)[None, :]
            x = (
                held
                if held is not None
                else _source(input, input_bias, residual, gate, columns, live, WIDTH, REAL, SUM, SILU)
            )
            x *= scale
            if CENTER and second:
                x = tl.where(columns < WIDTH, x - mean, 0.0)
            sums += x
            squares = tl.fma(x, x, squares)
        if not CENTER:
            variance = _average(tl.sum(squares, 1), WIDTH)
        elif second:
            square_total, total = sum_both(squares, sums)
            rest = _average(total, WIDTH)
            variance = _average(square_total, WIDTH) - rest * rest
            variance = tl.where(variance < 0, 0.0, variance)
        else:
            mean = _average(tl.sum(sums, 1), WIDTH)
    return variance, mean, rest


@triton.jit
def _result(
    x, rstd, mean, rest, held_weight, weight, bias, gate, columns, live,
    WIDTH: tl.constexpr, REAL: tl.constexpr, SILU: tl.constexpr, CENTER: tl.constexpr,
    WEIGHT_OFFSET: tl.constexpr, NORMALISED: tl.constexpr, PRODUCT: tl.constexpr,
):  # fmt: skip
    y = round_to((x - mean - rest if CENTER else x) * rstd, NORMALISED)
    if weight is not None:
        w = held_weight if held_weight is not None else parameter(weight, columns, live, WIDTH, REAL)
        if WEIGHT_OFFSET != 0:
            w += tl.full((), WEIGHT_OFFSET, REAL)
        unweighted, y = y, round_to(y * w, PRODUCT)
    if bias is not None:
        b = parameter(bias, columns, live, WIDTH, REAL)
        y = tl.fma(unweighted, w, b) if weight is not None and PRODUCT is None else y + b
    if gate is not None:
        y *= activation(read(gate + columns, live & (columns < WIDTH), REAL), SILU)
    return y


@triton.jit
def _step(bits, scale, LIMIT: tl.constexpr):
    """What one unit of the quantised result is worth, from the bits of each row's largest magnitude."""
    if scale is not None:
        return tl.load(scale)
    else:  # a zero row gets a scale of one, and no scale is too small to invert
        step = bits.to(tl.float32, bitcast=True) * (1 / LIMIT)
        return tl.where(bits == 0, 1.0, tl.where(step < 2.0**-126, 2.0**-126, step))


@triton.jit
def _finish(
    held, held_weight, rstd, mean, rest, index, live,
    input, residual, first_gate, last_gate, weight, bias, input_bias, scale, out, residual_out, stats, row_scale, amax,
    WIDTH: tl.constexpr, REAL: tl.constexpr, SUM: tl.constexpr, SILU: tl.constexpr, CENTER: tl.constexpr,
    WEIGHT_OFFSET: tl.constexpr, NORMALISED: tl.constexpr, PRODUCT: tl.constexpr,
    LIMIT: tl.constexpr, NATIVE_FP8: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Scales and stores. A quantised result first takes a pass for its largest magnitude."""
    if held is not None:
        y = _result(
            held, rstd, mean, rest, held_weight, weight, bias, last_gate, tl.arange(0, BLOCK)[None, :], live,
            WIDTH, REAL, SILU, CENTER, WEIGHT_OFFSET, NORMALISED, PRODUCT,
        )  # fmt: skip
    largest = tl.zeros(live.shape, tl.int32)
    for storing in tl.static_range(0 if LIMIT > 0 else 1, 2):
        for start in range(0, WIDTH, BLOCK):
            columns = start + tl.arange(0, BLOCK)[None, :]
            inside = live & (columns < WIDTH)
            source = (
                held
                if held is not None
                else _source(input, input_bias, residual, first_gate, columns, live, WIDTH, REAL, SUM, SILU)
            )
            result = y if held is not None else _result(
                source, rstd, mean, rest, None, weight, bias, last_gate, columns, live,
                WIDTH, REAL, SILU, CENTER, WEIGHT_OFFSET, NORMALISED, PRODUCT,
            )  # fmt: skip
            if not storing:  # magnitudes order as their bits do, with NaN above all
                bits = result.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF
                largest = tl.maximum(largest, tl.max(tl.where(columns < WIDTH, bits, 0), 1)[:, None])
            else:
                # Not earlier: a wide row is read again, and in place this overwrites the residual.
                if residual_out is not None:
                    write(residual_out + columns, source, inside)
                if LIMIT > 0:
                    scaled = result.to(tl.float32) * (1 / _step(largest, scale, LIMIT))
                    tl.store(out + columns, quantise(scaled, LIMIT, NATIVE_FP8), inside)
                else:
                    write(out + columns, result, inside)
    if LIMIT > 0:
        if scale is None:
            tl.store(row_scale + index, _step(largest, scale, LIMIT), live)
        overall, so_far = tl.max(tl.max(tl.where(live, largest, 0), 1), 0), amax.to(tl.pointer_type(tl.int32))
        tl.atomic_max(so_far, overall, mask=overall > tl.load(so_far), sem="relaxed")  # most rows skip the atomic
    if stats is not None:
        tl.store(stats + index * (3 if CENTER else 1), rstd, live)
        if CENTER:
            tl.store(stats + index * 3 + 1, mean, live)
            tl.store(stats + index * 3 + 2, rest, live)


@triton.jit(do_not_specialize=["rows", "middle", "inner"])
def forward(
    input, residual, gate, weight, bias, input_bias, scale, out, residual_out, stats, row_scale, amax,
    input_strides, residual_strides, gate_strides, out_strides, residual_out_strides,
    rows: tl.int64, middle, inner,
    WIDTH: tl.constexpr, GROUPS: tl.constexpr, STRIDED: tl.constexpr, ALIGN: tl.constexpr,
    REAL: tl.constexpr, CENTER: tl.constexpr, WEIGHT_OFFSET: tl.constexpr,
    GATE_FIRST: tl.constexpr, SILU: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    EPS: tl.constexpr, SUM: tl.constexpr, NORMALISED: tl.constexpr, PRODUCT: tl.constexpr,
    LIMIT: tl.constexpr, NATIVE_FP8: tl.constexpr,
):  # fmt: skip
    group = tl.program_id(0) % GROUPS
    row = (tl.program_id(0) // GROUPS).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = (row < rows)[:, None]
    index = (row * GROUPS + group)[:, None]
    place = locate(row, group, middle, inner, STRIDED)
    input = starts(input, input_strides, place, ALIGN)
    out = starts(out, out_strides, place, ALIGN)
    if residual is not None:
        residual = starts(residual, residual_strides, place, ALIGN)
    if gate is not None:
        gate = starts(gate, gate_strides, place, ALIGN)
    if input_bias is not None:
        input_bias += group * WIDTH
    if weight is not None:
        weight += group * WIDTH
    if bias is not None:
        bias += group * WIDTH
    if residual_out is not None:
        residual_out = starts(residual_out, residual_out_strides, place, ALIGN)
    first_gate = gate if GATE_FIRST else None
    last_gate = None if GATE_FIRST else gate

    lanes = tl.arange(0, BLOCK)[None, :]
    held = (
        _source(input, input_bias, residual, first_gate, lanes, live, WIDTH, REAL, SUM, SILU)
        if WIDTH <= BLOCK
        else None
    )
    # Asked for now, so that it arrives during the reduction; a wide row has no registers for that.
    EARLY: tl.constexpr = WIDTH <= BLOCK and BLOCK <= 8192
    held_weight = parameter(weight, lanes, live, WIDTH, REAL) if EARLY and weight is not None else None
    eps = tl.full((), EPS, REAL)
    variance, mean, rest = _measure(
        held, 1.0, input, input_bias, residual, first_gate, live, WIDTH, REAL, SUM, SILU, CENTER, BLOCK
    )
    rstd = inverse_root(variance + eps)

    # Each branch finishes by itself: a value that left the rare one would drag its layout into the other.
    if all_finite(variance):
        _finish(
            held, held_weight, rstd, mean, rest, index, live,
            input, residual, first_gate, last_gate, weight, bias, input_bias, scale, out, residual_out,
            stats, row_scale, amax,
            WIDTH, REAL, SUM, SILU, CENTER, WEIGHT_OFFSET, NORMALISED, PRODUCT, LIMIT, NATIVE_FP8, BLOCK,
        )  # fmt: skip
    else:  # rare: the squares overflowed, so measure again at a smaller scale
        PIECE: tl.constexpr = BLOCK if BLOCK < 1024 else 1024
        shrink = shrink_factor(REAL)
        small, small_mean, small_rest = _measure(
            None, shrink, input, input_bias, residual, first_gate, live, WIDTH, REAL, SUM, SILU, CENTER, PIECE
        )
        small_rstd = tl.where(small == 0, inverse_root(small + eps), inverse_root(small) * shrink)
        finite = is_finite(variance)
        _finish(
            None, None, tl.where(finite, rstd, small_rstd),
            tl.where(finite, mean, small_mean / shrink), tl.where(finite, rest, small_rest / shrink), index, live,
            input, residual, first_gate, last_gate, weight, bias, input_bias, scale, out, residual_out,
            stats, row_scale, amax,
            WIDTH, REAL, SUM, SILU, CENTER, WEIGHT_OFFSET, NORMALISED, PRODUCT, LIMIT, NATIVE_FP8, PIECE,
        )  # fmt: skip
