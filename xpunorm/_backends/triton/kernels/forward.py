"""The forward of every norm: load (add, gate), reduce, scale (weight, bias, gate), store (quantise).

A program takes ROWS rows. A row that fits in BLOCK columns is read once and held; a wider one is
read again on each pass.
"""

from collections import namedtuple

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

# Pointers to the start of each row, or None: for the steps before the statistics, those after, and the store.
Before = namedtuple("Before", "input input_bias residual gate")
After = namedtuple("After", "weight bias gate")
Results = namedtuple("Results", "out residual_out stats scale row_scale amax")
# The mean is a sum of two, because one number cannot hold it closely enough when it dwarfs the spread.
Moments = namedtuple("Moments", "rstd mean rest")
# The kernel's constants.
Form = namedtuple("Form", "WIDTH REAL EPS SUM SILU CENTER WEIGHT_OFFSET NORMALISED PRODUCT LIMIT NATIVE_FP8")


@triton.jit
def _source(before, columns, live, F):
    """What is normalised; zero outside the row."""
    inside = live & (columns < F.WIDTH)
    x = read(before.input + columns, inside, F.REAL)
    if before.input_bias is not None:
        x += parameter(before.input_bias, columns, live, F.WIDTH, F.REAL)
    if before.residual is not None:
        x += read(before.residual + columns, inside, F.REAL)
    x = round_to(x, F.SUM)
    if before.gate is not None:
        x *= activation(read(before.gate + columns, inside, F.REAL), F.SILU)
    return x


@triton.jit
def _average(total, WIDTH: tl.constexpr):
    """One refinement makes the quotient exact where it can be, so a constant row centres to zero."""
    inverse = tl.full((), 1 / WIDTH, total.dtype)
    rough = total[:, None] * inverse
    return tl.fma(tl.fma(rough, tl.full((), -WIDTH, total.dtype), total[:, None]), inverse, rough)


@triton.jit
def _measure(held, scale, before, live, F, BLOCK: tl.constexpr):
    """The variance of row * scale, its mean, and the rest of the mean that one number cannot hold."""
    mean = tl.zeros(live.shape, F.REAL)
    rest = mean
    for second in tl.static_range(0 if F.CENTER else 1, 2):
        # Adding to -0.0 vanishes. That suits a held row's values, and would leave a bare product (see `product`).
        squares = tl.zeros((live.shape[0], BLOCK), F.REAL)
        sums = squares if held is None else tl.full((live.shape[0], BLOCK), -0.0, F.REAL)
        for start in range(0, F.WIDTH, BLOCK):
            columns = start + tl.arange(0, BLOCK)[None, :]
            x = held if held is not None else _source(before, columns, live, F)
            x *= scale
            if F.CENTER and second:
                x = tl.where(columns < F.WIDTH, x - mean, 0.0)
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
def _result(x, moments, held_weight, after, columns, live, F):
    y = round_to((x - moments.mean - moments.rest if F.CENTER else x) * moments.rstd, F.NORMALISED)
    if after.weight is not None:
        w = held_weight if held_weight is not None else parameter(after.weight, columns, live, F.WIDTH, F.REAL)
        if F.WEIGHT_OFFSET != 0:
            w += tl.full((), F.WEIGHT_OFFSET, F.REAL)
        unweighted, y = y, round_to(y * w, F.PRODUCT)
    if after.bias is not None:
        b = parameter(after.bias, columns, live, F.WIDTH, F.REAL)
        y = tl.fma(unweighted, w, b) if after.weight is not None and F.PRODUCT is None else y + b
    if after.gate is not None:
        y *= activation(read(after.gate + columns, live & (columns < F.WIDTH), F.REAL), F.SILU)
    return y


@triton.jit
def _unit(bits, scale, LIMIT: tl.constexpr):
    """What one unit of the quantised result is worth, from the bits of each row's largest magnitude."""
    if scale is not None:
        return tl.load(scale)
    else:  # a zero row gets a scale of one, and no scale is too small to invert
        unit = bits.to(tl.float32, bitcast=True) * (1 / LIMIT)
        return tl.where(bits == 0, 1.0, tl.where(unit < 2.0**-126, 2.0**-126, unit))


@triton.jit
def _store(held, held_weight, moments, before, after, results, live, F, BLOCK: tl.constexpr):
    """Scales and stores the rows. A quantised result first takes a pass for its largest magnitudes, and gives those."""
    if held is not None:
        y = _result(held, moments, held_weight, after, tl.arange(0, BLOCK)[None, :], live, F)
    largest = tl.zeros(live.shape, tl.int32)
    for storing in tl.static_range(0 if F.LIMIT > 0 else 1, 2):
        for start in range(0, F.WIDTH, BLOCK):
            columns = start + tl.arange(0, BLOCK)[None, :]
            inside = live & (columns < F.WIDTH)
            source = held if held is not None else _source(before, columns, live, F)
            result = y if held is not None else _result(source, moments, None, after, columns, live, F)
            if not storing:  # magnitudes order as their bits do, with NaN above all
                bits = result.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF
                largest = tl.maximum(largest, tl.max(tl.where(columns < F.WIDTH, bits, 0), 1)[:, None])
            else:
                # Not earlier: a wide row is read again, and in place this overwrites the residual.
                if results.residual_out is not None:
                    write(results.residual_out + columns, source, inside)
                if F.LIMIT > 0:
                    scaled = result.to(tl.float32) * (1 / _unit(largest, results.scale, F.LIMIT))
                    tl.store(results.out + columns, quantise(scaled, F.LIMIT, F.NATIVE_FP8), inside)
                else:
                    write(results.out + columns, result, inside)
    return largest


@triton.jit
def _publish(largest, moments, results, index, live, F):
    """Stores what there is one of for each row, and amax."""
    if F.LIMIT > 0:
        if results.scale is None:
            tl.store(results.row_scale + index, _unit(largest, results.scale, F.LIMIT), live)
        overall = tl.max(tl.max(tl.where(live, largest, 0), 1), 0)
        so_far = results.amax.to(tl.pointer_type(tl.int32))
        tl.atomic_max(so_far, overall, mask=overall > tl.load(so_far), sem="relaxed")  # most rows skip the atomic
    if results.stats is not None:
        tl.store(results.stats + index * (3 if F.CENTER else 1), moments.rstd, live)
        if F.CENTER:
            tl.store(results.stats + index * 3 + 1, moments.mean, live)
            tl.store(results.stats + index * 3 + 2, moments.rest, live)


@triton.jit
def _normalise(before, after, results, index, live, F, BLOCK: tl.constexpr):
    lanes = tl.arange(0, BLOCK)[None, :]
    held = _source(before, lanes, live, F) if F.WIDTH <= BLOCK else None
    # Asked for now, so that it arrives during the reduction; a wide row has no registers for that.
    EARLY: tl.constexpr = F.WIDTH <= BLOCK and BLOCK <= 8192
    held_weight = parameter(after.weight, lanes, live, F.WIDTH, F.REAL) if EARLY and after.weight is not None else None
    eps = tl.full((), F.EPS, F.REAL)
    variance, mean, rest = _measure(held, 1.0, before, live, F, BLOCK)
    rstd = inverse_root(variance + eps)

    # Each branch finishes by itself: a value that left the rare one would drag its layout into the other.
    if all_finite(variance):
        usual = Moments(rstd, mean, rest)
        _publish(
            _store(held, held_weight, usual, before, after, results, live, F, BLOCK), usual, results, index, live, F
        )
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
        _publish(_store(None, None, again, before, after, results, live, F, PIECE), again, results, index, live, F)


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
    # Made here, and not assigned first, because Triton-XPU 3.3 cannot assign a tuple that holds None.
    _normalise(
        Before(input, input_bias, residual, gate if GATE_FIRST else None),
        After(weight, bias, None if GATE_FIRST else gate),
        Results(out, residual_out, stats, scale, row_scale, amax),
        index, live,
        Form(WIDTH, REAL, EPS, SUM, SILU, CENTER, WEIGHT_OFFSET, NORMALISED, PRODUCT, LIMIT, NATIVE_FP8), BLOCK,
    )  # fmt: skip
