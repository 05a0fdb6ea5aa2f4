"""The parts of a main loop and of a norm that the fused GEMMs share."""

from collections import namedtuple

import triton
import triton.language as tl

from .steps import INTERPRETED, all_finite, inverse_root, is_finite, product, read, round_to, shrink_factor

# Columns of pointers to rows. What is normalised is their sum, rounded to SUM; there may be no residual.
Source = namedtuple("Source", "input residual")


@triton.jit
def read_source(source, columns, inside, SUM: tl.constexpr):
    x = read(source.input + columns, inside, tl.float32)
    if source.residual is not None:
        x += read(source.residual + columns, inside, tl.float32)
    return round_to(x, SUM)


@triton.jit
def row_rstd(source, width, scale, eps, SUM: tl.constexpr, BLOCK: tl.constexpr):
    """Measures whole rows, and returns their rstd. The values are multiplied by `scale` before they are squared."""
    squares = tl.zeros((source.input.shape[0], BLOCK), tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        x = read_source(source, columns, columns < width, SUM) * scale
        squares = tl.fma(x, x, squares)
    return inverse_root(tl.sum(squares, 1)[:, None] / width + eps * scale * scale) * scale


@triton.jit
def rstd_of(total, source, width, eps, SUM: tl.constexpr):
    """Returns rstd from the sum of squares. In the rare tile where that overflowed, the rows are read again."""
    rstd = inverse_root(total / width + eps)
    if not all_finite(total):
        rstd = tl.where(is_finite(total), rstd, row_rstd(source, width, shrink_factor(tl.float32), eps, SUM, 32))
    return rstd


@triton.jit
def factor(norm_weight, weight_offset):
    return norm_weight.to(tl.float32) + tl.cast(weight_offset, tl.float32)


@triton.jit
def load_tiles(input, live, described, start, inside, SQUARED_AS_IS: tl.constexpr):
    """Returns the input's tile for the product, and the same tile for its squares.

    `described` is None, or the input's descriptor, the weight's, the first row and the first column.

    Triton 3.6 gives too few buffers to a tile that goes both to an asynchronous product and to
    registers, and overwrites it while the product reads it. SQUARED_AS_IS keeps the two apart.
    """
    if described is not None:
        x = described[0].load([described[2], start])
        a = x
        if SQUARED_AS_IS and not INTERPRETED:  # a factor of one that the compiler cannot see through
            a *= (described[2] >= 0).to(a.dtype)
    else:
        pointers, mask = input + (start + tl.arange(0, inside.shape[0]))[None, :], live & inside[None, :]
        a = tl.load(pointers, mask, other=0.0)
        x = tl.load(pointers, mask, other=0.0, cache_modifier=".cg") if SQUARED_AS_IS else a
    return a, x


@triton.jit
def add_squares(squares, x):
    """Adds the squares of x to the running sums. If those are narrower than x, neighbours are added up first."""
    if squares.shape[1] == x.shape[1]:
        return tl.fma(x, x, squares)
    else:
        return squares + tl.sum(
            tl.reshape(product(x, x), (x.shape[0], squares.shape[1], x.shape[1] // squares.shape[1])), 2
        )


@triton.jit
def add_product(sums, a, b):
    if INTERPRETED:
        a, b = a.to(tl.float32), b.to(tl.float32)
    if b.dtype == tl.float32:
        # Each step is summed apart, as one long chain of additions is several times less accurate.
        # The compiler would fold a plain `+` back into the chain.
        return tl.fma(tl.dot(a, b, input_precision="ieee"), tl.full((), 1, tl.float32), sums)
    else:
        return tl.dot(a, b, sums)
