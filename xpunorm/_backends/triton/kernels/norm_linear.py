"""A norm and then a GEMM: the residual add, the main loop, and an epilogue of rstd, the bias and the gate.

With None as `eps` there is no norm, and this is `linear`.
"""

import triton
import triton.language as tl

from .gemm import Source, add_product, add_squares, factor, load_tiles, read_source, row_rstd, rstd_of
from .one_row import multiply_one_row
from .steps import activation, narrow, read, round_to, shrink_factor, write
from .weights import quantised_tile, rows_of


@triton.jit
def _right(weight, start, inside, k, Q, DTYPE: tl.constexpr, EVEN: tl.constexpr):
    if Q.KIND == "":
        at = start + tl.arange(0, inside.shape[0])
        return tl.load(weight.data + at[None, :], inside[None, :], other=0.0).T
    else:
        return quantised_tile(weight, start, k, Q, DTYPE, inside.shape[0], EVEN)


@triton.jit
def _multiply(
    source, live, weight, up, described, norm_weight, early_rstd, k, weight_offset, Q, NORM: tl.constexpr,
    SUM: tl.constexpr, DTYPE: tl.constexpr, NARROW: tl.constexpr, EVEN: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Runs the K loop on the matrix engine. Returns the products with `weight` and `up`, and the sums of squares."""
    ROWS: tl.constexpr = source.input.shape[0]
    sums = tl.zeros((ROWS, weight.data.shape[0]), tl.float32)
    up_sums = sums
    # A thread holds 8 neighbours, so adding those moves no data. A tall tile needs the registers that it saves.
    squares = tl.zeros((ROWS, DEPTH // 8 if ROWS > 64 else DEPTH), tl.float32)
    SQUARED_AS_IS: tl.constexpr = (NORM and early_rstd is None) and (norm_weight is None and SUM is None)
    for start in range(0, k, DEPTH):
        at = start + tl.arange(0, DEPTH)
        inside = tl.full((DEPTH,), True, tl.int1) if EVEN else at < k
        a, x = load_tiles(source.input, live, described, start, inside, SQUARED_AS_IS)
        if described is None:
            b = _right(weight, start, inside, k, Q, DTYPE, EVEN)
        else:
            b = described[1].load([described[3], start]).T
        x = x.to(tl.float32)
        if source.residual is not None:
            x += read(source.residual + at[None, :], live & inside[None, :], tl.float32)
        if SUM is not None:
            x = round_to(x, SUM)
            a = x
        if early_rstd is None:
            squares = add_squares(squares, x)
        else:
            x *= early_rstd
            a = x
        if norm_weight is not None:
            w = tl.load(norm_weight + at[None, :], inside[None, :], other=0.0)
            a = a * w if NARROW else x * factor(w, weight_offset)
        a = narrow(a, DTYPE)
        sums = add_product(sums, a, b)
        if up is not None:
            up_sums = add_product(up_sums, a, _right(up, start, inside, k, Q, DTYPE, EVEN))
    return sums, up_sums, tl.sum(squares, 1)[:, None]


@triton.jit
def _products(
    source, live, weight, up, described, norm_weight, residual_out, number, tiles, k, eps, weight_offset, Q,
    SUM: tl.constexpr, DTYPE: tl.constexpr, NARROW: tl.constexpr, EVEN: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Returns the products of the normalised rows. The programs that have these rows share storing their sum."""
    # In float16, input * weight overflows for large rows and vanishes for small ones, where the
    # normalised value does neither. So there, rstd is taken first and applied before the rounding.
    NORM: tl.constexpr = eps is not None
    EARLY: tl.constexpr = NORM and (DTYPE == tl.float16 and live.shape[0] > 1)
    if EARLY:
        rstd = row_rstd(source, k, 1.0, eps, SUM, DEPTH)
        if tl.min(rstd) == 0:
            rstd = tl.where(rstd == 0, row_rstd(source, k, shrink_factor(tl.float32), eps, SUM, 32), rstd)
    if live.shape[0] == 1:
        y, y_up, squares = multiply_one_row(source, weight, up, norm_weight, k, weight_offset, Q, SUM, DEPTH)
    else:
        y, y_up, squares = _multiply(
            source, live, weight, up, described, norm_weight, rstd if EARLY else None, k, weight_offset, Q, NORM,
            SUM, DTYPE, NARROW, EVEN, DEPTH,
        )  # fmt: skip
    if residual_out is not None:
        for piece in tl.range(number, tl.cdiv(k, DEPTH), tiles, num_stages=1):
            at = piece * DEPTH + tl.arange(0, DEPTH)[None, :]
            write(residual_out + at, read_source(source, at, at < k, None), live & (at < k))
    if NORM and not EARLY:
        rstd = rstd_of(squares, source, k, eps, SUM)
        y, y_up = y * rstd, y_up * rstd
    return y, y_up


@triton.jit
def scale_weight(weight0, input_norm_weight, scaled, pitch, k, weight_offset, BLOCK: tl.constexpr):
    """Multiplies the norm's weight into a copy of the GEMM's, for `prescale`. The input can then stay as it is."""
    row = tl.program_id(0).to(tl.int64)
    for start in range(0, k, BLOCK):
        at = start + tl.arange(0, BLOCK)
        scale = factor(tl.load(input_norm_weight + at, at < k), weight_offset)
        write(scaled + row * k + at, read(weight0 + row * pitch + at, at < k, tl.float32) * scale, at < k)


@triton.jit
def _typed(weight, scale, zero_point, codebook, bias, out, strides, n, any_bias):
    """Returns one weight's arguments, with pointers in place of None, so that every weight's have the same types."""
    return (
        weight, weight if scale is None else scale, weight if zero_point is None else zero_point,
        weight if codebook is None else codebook, any_bias if bias is None else bias,
        tl.cast(bias is not None, tl.int1), out, tl.cast(n, tl.int32),
        tl.cast(strides[0], tl.int64), tl.cast(strides[1], tl.int64), tl.cast(strides[2], tl.int64),
        tl.cast(strides[3], tl.int64), tl.cast(strides[4], tl.int64),
    )  # fmt: skip


@triton.jit
def _pick(tile, chosen, weight, scale, zero_point, codebook, bias, out, strides, n, COLUMNS: tl.constexpr):
    """Moves on to this weight if the tile lies past the chosen one. Each weight begins a new tile."""
    a, b, c, d, own_bias, e, f, own_n, g, h, i, j, k = chosen
    if out is not None:
        if tile >= tl.cdiv(own_n, COLUMNS):
            tile -= tl.cdiv(own_n, COLUMNS)
            a, b, c, d, own_bias, e, f, own_n, g, h, i, j, k = _typed(
                weight, scale, zero_point, codebook, bias, out, strides, n, own_bias
            )
    return tile, (a, b, c, d, own_bias, e, f, own_n, g, h, i, j, k)


@triton.jit(do_not_specialize=["m", "tiles"])
def rms_norm_linear(
    input, input_residual, input_norm_weight, input_sum, any_bias, input_tiles, weight_tiles,
    weight0, scale0, zero_point0, codebook0, bias0, out0, strides0,
    weight1, scale1, zero_point1, codebook1, bias1, out1, strides1,
    weight2, scale2, zero_point2, codebook2, bias2, out2, strides2,
    weight3, scale3, zero_point3, codebook3, bias3, out3, strides3,
    pitches, ns, m, k, tiles, eps, weight_offset, Q, SUM: tl.constexpr, DTYPE: tl.constexpr, GLU: tl.constexpr,
    NARROW: tl.constexpr, EVEN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Makes one tile of one product. With GLU there is no `out1`, and the tile takes both weights' columns."""
    # Columns vary fastest, so that programs that run together share their input rows in cache.
    number = tl.program_id(0) % tiles
    first_row = tl.program_id(0) // tiles * ROWS
    rows = (first_row + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    some_bias = weight0 if any_bias is None else any_bias
    chosen = _typed(weight0, scale0, zero_point0, codebook0, bias0, out0, strides0, ns[0], some_bias)
    tile, chosen = _pick(number, chosen, weight1, scale1, zero_point1, codebook1, bias1, out1, strides1, ns[1], COLUMNS)
    tile, chosen = _pick(tile, chosen, weight2, scale2, zero_point2, codebook2, bias2, out2, strides2, ns[2], COLUMNS)
    tile, chosen = _pick(tile, chosen, weight3, scale3, zero_point3, codebook3, bias3, out3, strides3, ns[3], COLUMNS)
    weight, scale, zero, codebook, bias, has_bias, out, n, pitch, scale_row, scale_step, zero_row, zero_step = chosen
    columns = tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    # Rows and columns past the end repeat the last one, so that every address is valid.
    own_rows = tl.minimum(rows, m - 1)
    weight_rows = tl.minimum(tile * COLUMNS + tl.arange(0, COLUMNS), n - 1).to(tl.int64)[:, None]
    y, y_up = _products(
        Source(
            input + own_rows * pitches[0], None if input_residual is None else input_residual + own_rows * pitches[1]
        ),
        rows < m,
        rows_of(weight, scale, zero, codebook, (pitch, scale_row, scale_step, zero_row, zero_step), weight_rows, Q),
        None if GLU is None else rows_of(
            weight1, weight1 if scale1 is None else scale1, weight1 if zero_point1 is None else zero_point1,
            weight1 if codebook1 is None else codebook1, strides1, weight_rows, Q,
        ),
        None if input_tiles is None else (input_tiles, weight_tiles, first_row, tile * COLUMNS),
        input_norm_weight, None if input_sum is None else input_sum + rows * k,
        number, tiles, k, None if eps is None else tl.cast(eps, tl.float32), weight_offset, Q,
        SUM, DTYPE, NARROW, EVEN, DEPTH,
    )  # fmt: skip
    if any_bias is not None:
        y += read(bias + columns, has_bias & (columns < n), tl.float32)
    if GLU is not None:
        if bias1 is not None:
            y_up += read(bias1 + columns, columns < n, tl.float32)
        y = activation(y, GLU) * y_up
    write(out + rows * n + columns, y, (rows < m) & (columns < n))
