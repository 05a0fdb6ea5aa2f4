"""The fused GEMMs: one main loop, with an RMSNorm before it or after it."""

import triton
import triton.language as tl

from .steps import (
    INTERPRETED,
    all_finite,
    inverse_root,
    is_finite,
    narrow,
    product,
    read,
    round_to,
    shrink_factor,
    write,
)


@triton.jit
def _row_rstd(rows, width, scale, eps, BLOCK: tl.constexpr):
    """rstd of whole rows, from their values times `scale`. `rows` is a column of pointers."""
    squares = tl.zeros((rows.shape[0], BLOCK), tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        x = read(rows + columns, columns < width, tl.float32) * scale
        squares = tl.fma(x, x, squares)
    return inverse_root(tl.sum(squares, 1)[:, None] / width + eps * scale * scale) * scale


@triton.jit
def _rstd(total, rows, width, eps):
    """From the sum of squares. In the rare tile where that overflowed, the rows are read again."""
    rstd = inverse_root(total / width + eps)
    if not all_finite(total):
        rstd = tl.where(is_finite(total), rstd, _row_rstd(rows, width, shrink_factor(tl.float32), eps, 32))
    return rstd


@triton.jit
def _factor(norm_weight, weight_offset):
    return norm_weight.to(tl.float32) + tl.cast(weight_offset, tl.float32)


@triton.jit
def _load_tiles(input, live, weight, described, start, inside, SQUARED_AS_IS: tl.constexpr):
    """The input's tile for the product, the same tile for its squares, and the weight's.

    Triton 3.6 gives too few buffers to a tile that goes both to an asynchronous product and to
    registers, and overwrites it while the product reads it. SQUARED_AS_IS keeps the two apart.
    """
    if described is not None:
        input_tiles, weight_tiles, first_row, first_column = described
        x = input_tiles.load([first_row, start])
        a = x
        if SQUARED_AS_IS and not INTERPRETED:  # a factor of one that the compiler cannot see through
            a *= (first_row >= 0).to(a.dtype)
        b = weight_tiles.load([first_column, start]).T
    else:
        at = start + tl.arange(0, inside.shape[0])
        a = tl.load(input + at[None, :], live & inside[None, :], other=0.0)
        x = (
            tl.load(input + at[None, :], live & inside[None, :], other=0.0, cache_modifier=".cg")
            if SQUARED_AS_IS
            else a
        )
        b = tl.load(weight + at[:, None], inside[:, None], other=0.0)
    return a, x, b


@triton.jit
def _multiply(
    input, live, weight, described, norm_weight, early_rstd, k, weight_offset,
    NARROW: tl.constexpr, SQUARES: tl.constexpr, EVEN: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """The product of a column of input rows and a row of weight rows, and the input's squares."""
    sums = tl.zeros((input.shape[0], weight.shape[1]), tl.float32)
    # A thread holds 8 neighbours, so adding those moves no data. A tall tile needs the registers that it saves.
    JOINED: tl.constexpr = 8 if input.shape[0] > 64 else 1
    squares = tl.zeros((input.shape[0], DEPTH // JOINED), tl.float32)
    for start in range(0, k, DEPTH):
        at = start + tl.arange(0, DEPTH)
        inside = tl.full((DEPTH,), True, tl.int1) if EVEN else at < k
        a, x, b = _load_tiles(input, live, weight, described, start, inside, SQUARES and norm_weight is None)
        x = x.to(tl.float32)
        if SQUARES and JOINED == 1:
            squares = tl.fma(x, x, squares)
        elif SQUARES:
            squares += tl.sum(tl.reshape(product(x, x), (input.shape[0], DEPTH // JOINED, JOINED)), 2)
        if early_rstd is not None:
            x *= early_rstd
            a = x
        if norm_weight is not None:
            w = tl.load(norm_weight + at[None, :], inside[None, :], other=0.0)
            a = a * w if NARROW else x * _factor(w, weight_offset)
        a = narrow(a, b.dtype)
        if INTERPRETED:
            a, b = a.to(tl.float32), b.to(tl.float32)
        if b.dtype == tl.float32:
            # Each step is summed apart, as one long chain of additions is several times less accurate.
            # The compiler would fold a plain `+` back into the chain.
            sums = tl.fma(tl.dot(a, b, input_precision="ieee"), tl.full((), 1, tl.float32), sums)
        else:
            sums = tl.dot(a, b, sums)
    return sums, tl.sum(squares, 1)[:, None]


@triton.jit
def scale_weight(weight0, norm_weight, scaled, pitch, k, weight_offset, BLOCK: tl.constexpr):
    """For `prescale`: puts the norm's weight into a copy of the GEMM's, which leaves the input as it is."""
    row = tl.program_id(0).to(tl.int64)
    for start in range(0, k, BLOCK):
        at = start + tl.arange(0, BLOCK)
        factor = _factor(tl.load(norm_weight + at, at < k), weight_offset)
        write(scaled + row * k + at, read(weight0 + row * pitch + at, at < k, tl.float32) * factor, at < k)


@triton.jit
def _pick(tile, chosen, weight, bias, out, pitch, n, COLUMNS: tl.constexpr):
    """Moves on to this weight if the tile lies past the chosen one. Each weight begins a new tile."""
    own_weight, own_bias, has_bias, own_out, own_pitch, own_n = chosen
    if weight is not None:
        if tile >= tl.cdiv(own_n, COLUMNS):
            tile -= tl.cdiv(own_n, COLUMNS)
            own_weight, own_out, has_bias = weight, out, tl.cast(bias is not None, tl.int1)
            own_pitch, own_n = tl.cast(pitch, tl.int64), tl.cast(n, tl.int32)
            if bias is not None:
                own_bias = bias
    return tile, (own_weight, own_bias, has_bias, own_out, own_pitch, own_n)


@triton.jit(do_not_specialize=["m", "tiles"])
def rms_norm_linear(
    input, norm_weight, weight0, weight1, weight2, weight3, bias0, bias1, bias2, bias3, out0, out1, out2, out3,
    input_tiles, weight_tiles, input_pitch, pitches, ns, m, k, tiles, eps, weight_offset,
    NARROW: tl.constexpr, BIASED: tl.constexpr, EVEN: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    # Columns vary fastest, so that programs that run together share their input rows in cache.
    tile = tl.program_id(0) % tiles
    first_row = tl.program_id(0) // tiles * ROWS
    rows = (first_row + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    chosen = (
        weight0, weight0 if bias0 is None else bias0, tl.cast(bias0 is not None, tl.int1),
        out0, tl.cast(pitches[0], tl.int64), tl.cast(ns[0], tl.int32),
    )  # fmt: skip
    tile, chosen = _pick(tile, chosen, weight1, bias1, out1, pitches[1], ns[1], COLUMNS)
    tile, chosen = _pick(tile, chosen, weight2, bias2, out2, pitches[2], ns[2], COLUMNS)
    tile, chosen = _pick(tile, chosen, weight3, bias3, out3, pitches[3], ns[3], COLUMNS)
    weight, bias, has_bias, out, pitch, n = chosen
    columns = tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    # Rows and columns past the end repeat the last one, so that every address is valid.
    input += tl.minimum(rows, m - 1) * input_pitch
    weight += tl.minimum(columns, n - 1) * pitch
    eps = tl.cast(eps, tl.float32)

    # In float16, input * weight overflows for large rows and vanishes for small ones, where the
    # normalised value does neither. So there, rstd is taken first and applied before the rounding.
    early_rstd = None
    if weight0.dtype.element_ty == tl.float16:
        early_rstd = _row_rstd(input, k, 1.0, eps, DEPTH)
        if tl.min(early_rstd) == 0:
            early_rstd = tl.where(early_rstd == 0, _row_rstd(input, k, shrink_factor(tl.float32), eps, 32), early_rstd)
    described = None if input_tiles is None else (input_tiles, weight_tiles, first_row, tile * COLUMNS)
    y, squares = _multiply(
        input, rows < m, weight, described, norm_weight, early_rstd, k, weight_offset,
        NARROW, early_rstd is None, EVEN, DEPTH,
    )  # fmt: skip
    if early_rstd is None:
        y *= _rstd(squares, input, k, eps)
    if BIASED:
        y += read(bias + columns, has_bias & (columns < n), tl.float32)
    write(out + rows * n + columns, y, (rows < m) & (columns < n))


@triton.jit
def _normalise(held, stored, rstd, norm_weight, weight_offset, stats, out, live, N: tl.constexpr, BLOCK: tl.constexpr):
    """Scales and stores rows that are `held` in registers, or else `stored` at a column of pointers."""
    if stats is not None:
        tl.store(stats, rstd, live)
    for start in range(0, N, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        y = (read(stored + columns, columns < N, tl.float32) if held is None else held) * rstd
        if norm_weight is not None:
            y *= _factor(tl.load(norm_weight + columns, columns < N), weight_offset)
        write(out + columns, y, live & (columns < N))


@triton.jit(do_not_specialize=["m"])
def linear_rms_norm(
    input, norm_weight, residual, weight, bias, total, stats, out, input_tiles, weight_tiles,
    pitches, batch_steps, m, k, eps, weight_offset, alpha, beta,
    N: tl.constexpr, SPAN: tl.constexpr, EVEN: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A program covers SPAN columns, a tile at a time, and writes their sum to `total` if that is given.

    With `out`, it spans the row and normalises it too: from registers if the row is one tile, and
    otherwise from `total`, which is still in cache.
    """
    SPANS: tl.constexpr = (N + SPAN - 1) // SPAN
    row_tiles = tl.cdiv(m, ROWS)
    batch = (tl.program_id(0) // SPANS // row_tiles).to(tl.int64)
    first_row = tl.program_id(0) // SPANS % row_tiles * ROWS
    rows = (first_row + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    live, last_or_own = rows < m, tl.minimum(rows, m - 1)
    dense = (batch * m + last_or_own) * N
    input += batch * batch_steps[0] + last_or_own * pitches[0]
    weight += batch * batch_steps[1]
    lanes = tl.arange(0, COLUMNS)[None, :]
    eps = tl.cast(eps, tl.float32)

    squares = tl.zeros((ROWS, 1), tl.float32)
    x = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, SPAN, COLUMNS):
        first_column = tl.program_id(0) % SPANS * SPAN + start
        columns = first_column + lanes
        described = None if input_tiles is None else (input_tiles, weight_tiles, first_row, first_column)
        weight_rows = weight + tl.minimum(columns, N - 1).to(tl.int64) * pitches[1]
        x, _ = _multiply(input, live, weight_rows, described, None, None, k, 0.0, False, False, EVEN, DEPTH)
        inside = tl.full(columns.shape, True, tl.int1) if N % COLUMNS == 0 else columns < N
        if alpha is not None:
            x *= tl.cast(alpha, tl.float32)
        if bias is not None:
            x += read(bias + batch * batch_steps[3] + columns, inside, tl.float32)
        if residual is not None:
            added = read(residual + batch * batch_steps[2] + last_or_own * pitches[2] + columns, inside, tl.float32)
            x += added if beta is None else added * tl.cast(beta, tl.float32)
        if total is not None:
            write(total + dense + columns, x, live & inside)
            x = round_to(x, total.dtype.element_ty)
        x = tl.where(inside, x, 0.0)
        squares += tl.sum(product(x, x), 1)[:, None]

    if out is not None:
        if stats is not None:
            stats += batch * m + rows
        if norm_weight is not None:
            norm_weight += batch * batch_steps[4]
        if N <= COLUMNS:
            rstd = inverse_root(squares / N + eps)
            _normalise(x, None, rstd, norm_weight, weight_offset, stats, out + dense, live, N, COLUMNS)
        # Where the squares overflowed, which is rare, held rows are done a second time. A branch
        # before the first time would cost the tile a change of layout.
        if N > COLUMNS or not all_finite(squares):
            tl.debug_barrier()  # other threads of this program wrote the row
            if total is not None:
                PIECE: tl.constexpr = COLUMNS if N > COLUMNS else 32
                again = _rstd(squares, total + dense, N, eps)
                _normalise(None, total + dense, again, norm_weight, weight_offset, stats, out + dense, live, N, PIECE)
            else:
                small = x * shrink_factor(tl.float32)
                again = inverse_root(tl.sum(product(small, small), 1)[:, None] / N) * shrink_factor(tl.float32)
                again = tl.where(is_finite(squares), rstd, again)
                _normalise(x, None, again, norm_weight, weight_offset, stats, out + dense, live, N, COLUMNS)
