"""Addressing, rounding and activations, shared by the Triton kernels."""

import os

import triton
import triton.language as tl

from .... import _compat

# The interpreter truncates to bfloat16, and cannot multiply matrices of it.
INTERPRETED = tl.constexpr(os.environ.get("TRITON_INTERPRET") == "1")
# Intel's compiler before 2.38 removes a conversion to float16 and back. The interpreter tests the way round that.
AVOID_ROUND_TRIPS = tl.constexpr(INTERPRETED.value or _compat.is_triton_xpu())


@triton.jit
def locate(row, group, middle, inner, STRIDED: tl.constexpr):
    """Row numbers as indices into the leading dimensions, with the group last."""
    if STRIDED:
        above = row.to(tl.int32) // inner
        outer = above // middle
        return outer.to(tl.int64), (above - outer * middle).to(tl.int64), row - above * inner, group
    else:
        return 0, 0, row, group


@triton.jit
def starts(base, strides, place, ALIGN: tl.constexpr):
    """A column of pointers. Dividing and multiplying shows the compiler that they are aligned."""
    offset = place[2] * (strides[2] // ALIGN) + place[3].to(tl.int64) * (strides[3] // ALIGN)
    offset += place[0] * (strides[0] // ALIGN) + place[1] * (strides[1] // ALIGN)
    return base + offset[:, None] * ALIGN


@triton.jit
def narrow(x, dtype: tl.constexpr):
    """Rounds to nearest even."""
    if dtype != tl.float64:
        if x.dtype == tl.float64:
            x = x.to(tl.float32)
    if INTERPRETED and dtype == tl.bfloat16:
        x = x.to(tl.float32)
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, bits + 0x7FFF + ((bits >> 16) & 1), 0x7FC00000)
        return (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(dtype)


@triton.jit
def widen(x, REAL: tl.constexpr):
    if x.dtype == REAL:
        return x
    else:
        return x.to(tl.float32).to(REAL)


@triton.jit
def read(pointers, mask, REAL: tl.constexpr):
    return widen(tl.load(pointers, mask, other=0.0), REAL)


@triton.jit
def parameter(base, columns, live, WIDTH: tl.constexpr, REAL: tl.constexpr):
    """Read for each row, from cache. One copy for all rows would drag the tile into that copy's layout."""
    pointers = tl.broadcast_to(base + columns, (live.shape[0], columns.shape[1]))
    return read(pointers, live & (columns < WIDTH), REAL)


@triton.jit
def write(pointers, x, mask):
    tl.store(pointers, narrow(x, pointers.dtype.element_ty), mask)


@triton.jit
def _round_float16(x):
    """The adder rounds: a float32 has 13 bits more, so adding 2^13 times the power of two pushes those out."""
    bits = x.to(tl.int32, bitcast=True)
    power = tl.minimum(tl.maximum(bits & 0x7F800000, (127 - 14) << 23), (127 + 16) << 23)
    large, magnitude = (power + (13 << 23)).to(tl.float32, bitcast=True), bits & 0x7FFFFFFF
    rounded = (magnitude.to(tl.float32, bitcast=True) + large) - large
    rounded = tl.where(rounded > 65504, float("inf"), rounded)
    return (rounded.to(tl.int32, bitcast=True) | (bits ^ magnitude)).to(tl.float32, bitcast=True)


@triton.jit
def round_to(x, dtype: tl.constexpr):
    if AVOID_ROUND_TRIPS and dtype == tl.float16:
        x = widen(_round_float16(x.to(tl.float32)), x.dtype)
    elif dtype is not None:
        x = widen(narrow(x, dtype), x.dtype)
    return x


@triton.jit
def product(a, b):
    """a * b, for a sum over a row.

    A compiler may fuse a bare product into the first addition between threads. Their copies of the sum then
    differ in the last bit, and race where they are written to one address. An fma cannot be fused again.
    """
    return tl.fma(a, b, tl.zeros((1, 1), a.dtype))


@triton.jit
def sum_both(a, b):
    """The sums of each row of two tiles, for one barrier."""
    if INTERPRETED:  # NumPy adds pairwise only along the last axis, and one by one is too coarse
        return tl.sum(a, 1), tl.sum(b, 1)
    else:
        return tl.split(tl.sum(tl.join(a, b), 1))


@triton.jit
def inverse_root(x):
    if x.dtype == tl.float64:
        return 1.0 / tl.sqrt(x)
    else:
        return tl.rsqrt(x)


@triton.jit
def shrink_factor(REAL: tl.constexpr):
    """Small enough that the squares of any finite row have a finite sum, and exact."""
    if REAL == tl.float64:
        return tl.full((), 2.0**-530, REAL)
    else:
        return tl.full((), 2.0**-76, REAL)


@triton.jit
def is_finite(x):
    return tl.abs(x) < float("inf")


@triton.jit
def all_finite(column):
    """One axis at a time, which moves no data where there is one row."""
    return tl.min(tl.min(is_finite(column).to(tl.int32), 1), 0) == 1


@triton.jit
def activation(gate, SILU: tl.constexpr):
    value = 1 / (1 + tl.exp(-gate))
    if SILU:
        value *= gate
    return value


@triton.jit
def activation_slope(gate, SILU: tl.constexpr):
    sigmoid = activation(gate, False)
    if SILU:
        return sigmoid * (1 + gate * (1 - sigmoid))
    else:
        return sigmoid * (1 - sigmoid)


@triton.jit
def quantise(x, LIMIT: tl.constexpr, NATIVE: tl.constexpr):
    """Saturates to the 8-bit type whose largest value is LIMIT, and returns the bytes.

    Without a conversion instruction, adding 2^23 units in the last place makes the adder round to
    nearest even, and leaves the count of those units in the low bits.
    """
    if LIMIT == 127:
        x = tl.where(x == x, tl.minimum(tl.maximum(x, -128.0), 127.0), 0.0)
        return (x + 1.5 * 2**23).to(tl.int32, bitcast=True).to(tl.uint8)
    elif NATIVE:
        return x.to(tl.float8e4nv if LIMIT == 448 else tl.float8e5).to(tl.uint8, bitcast=True)
    else:
        DROPPED: tl.constexpr = 20 if LIMIT == 448 else 21
        LOWEST: tl.constexpr = (127 - 6 if LIMIT == 448 else 127 - 14) << 23
        magnitude = tl.minimum(tl.abs(x), LIMIT)
        exponent = tl.maximum(magnitude.to(tl.int32, bitcast=True) & 0x7F800000, LOWEST)
        total = magnitude + (exponent + (DROPPED << 23)).to(tl.float32, bitcast=True)
        code = (total.to(tl.int32, bitcast=True) & 0xFF) + ((exponent - LOWEST) >> DROPPED)
        return (tl.where(x == x, code, 0x7F) | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)
