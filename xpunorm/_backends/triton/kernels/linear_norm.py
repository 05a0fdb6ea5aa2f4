"""A GEMM and then a norm."""

import triton
import triton.language as tl

from .gemm import Source, add_product, factor, load_tiles, rstd_of
from .steps import all_finite, inverse_root, is_finite, product, read, round_to, shrink_factor, write


@triton.jit
def _multiply(input, live, weight, described, k, EVEN: tl.constexpr, DEPTH: tl.constexpr):
    """Returns the product of a column of input rows and a row of weight rows."""
    sums = tl.zeros((input.shape[0], weight.shape[1]), tl.float32)
    for start in range(0, k, DEPTH):
        at = start + tl.arange(0, DEPTH)
        inside = tl.full((DEPTH,), True, tl.int1) if EVEN else at < k
        a, _ = load_tiles(input, live, described, start, inside, False)
        if described is None:
            b = tl.load(weight + at[:, None], inside[:, None], other=0.0)
        else:
            b = described[1].load([described[3], start]).T
        sums = add_product(sums, a, b)
    return sums


@triton.jit
def _normalise(held, stored, rstd, norm_weight, weight_offset, stats, out, live, N: tl.constexpr, BLOCK: tl.constexpr):
    """Scales and stores rows that are `held` in registers, or else `stored` at a column of pointers."""
    if stats is not None:
        tl.store(stats, rstd, live)
    for start in range(0, N, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        y = (read(stored + columns, columns < N, tl.float32) if held is None else held) * rstd
        if norm_weight is not None:
            y *= factor(tl.load(norm_weight + columns, columns < N), weight_offset)
        write(out + columns, y, live & (columns < N))


@triton.jit(do_not_specialize=["m"])
def linear_rms_norm(
    input, output_norm_weight, output_residual, weight, bias, total, stats, out, input_tiles, weight_tiles,
    pitches, batch_steps, m, k, eps, weight_offset, alpha, beta,
    N: tl.constexpr, SPAN: tl.constexpr, EVEN: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Multiplies SPAN columns in each program, a tile at a time, and writes their sum to `total` if that is given.

    With `out`, it spans the row and normalises it too: from registers if the row is one tile, and
    otherwise from `total`, which is still in cache.
    """
    norm_weight, residual = output_norm_weight, output_residual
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
        x = _multiply(input, live, weight_rows, described, k, EVEN, DEPTH)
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
                again = rstd_of(squares, Source(total + dense, None), N, eps, None)
                _normalise(None, total + dense, again, norm_weight, weight_offset, stats, out + dense, live, N, PIECE)
            else:
                small = x * shrink_factor(tl.float32)
                again = inverse_root(tl.sum(product(small, small), 1)[:, None] / N) * shrink_factor(tl.float32)
                again = tl.where(is_finite(squares), rstd, again)
                _normalise(x, None, again, norm_weight, weight_offset, stats, out + dense, live, N, COLUMNS)
