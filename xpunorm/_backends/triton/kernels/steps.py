"""Rounding, statistics and activations, shared by the Triton kernels."""

import os

import triton
import triton.language as tl

from .. import compat

# The interpreter truncates to bfloat16, and cannot multiply matrices of it.
INTERPRETED = tl.constexpr(os.environ.get("TRITON_INTERPRET") == "1")
# Intel's compiler before 2.38 removes a conversion to float16 and back. The interpreter tests the way round that.
AVOID_ROUND_TRIPS = tl.constexpr(INTERPRETED.value or compat.is_triton_xpu())
PEAK, CUBIC = tl.constexpr(0.3989422804014327), tl.constexpr(0.044715)  # the normal density at 0; gelu_tanh's constant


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
def write(pointers, x, mask):
    tl.store(pointers, narrow(x, pointers.dtype.element_ty), mask)


@triton.jit
def _round_float16(x):
    """Rounds to float16 in the adder.

    A float32 has 13 bits more, and adding 2^13 times its power of two pushes those out.
    """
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
    """Returns a * b, in the form that a sum over a row needs.

    A compiler may fuse a bare product into the first addition between threads. Their copies of the sum then
    differ in the last bit, and race where they are written to one address. An fma cannot be fused again.
    """
    return tl.fma(a, b, tl.zeros((1, 1), a.dtype))


@triton.jit
def sum_both(a, b):
    """Returns the sums of each row of two tiles, for one barrier."""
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
    """Returns a power of two that is small enough to give the squares of any finite row a finite sum."""
    if REAL == tl.float64:
        return tl.full((), 2.0**-530, REAL)
    else:
        return tl.full((), 2.0**-76, REAL)


@triton.jit
def is_finite(x):
    return tl.abs(x) < float("inf")


@triton.jit
def all_finite(column):
    """Whether all its values are finite. It reduces one axis at a time, which moves no data if there is one row."""
    return tl.min(tl.min(is_finite(column).to(tl.int32), 1), 0) == 1


@triton.jit
def _constant(value: tl.constexpr, like):
    """Returns the value in the dtype of `like`. A bare literal would be a float32."""
    return tl.full((), value, like.dtype)


@triton.jit
def _bounded(gate):
    """Clamps the gate to the range beyond which either GELU's distribution function is 0 or 1."""
    return tl.where(gate > 39, 39.0, tl.where(gate < -39, -39.0, gate))


@triton.jit
def _level(gate, ACTIVATION: tl.constexpr):
    """Returns the distribution function that each activation is made of."""
    if ACTIVATION == "gelu":
        level = 0.5 + 0.5 * tl.erf(gate * _constant(0.7071067811865476, gate))
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(z)) / 2 is sigmoid(2 z)
        x = _bounded(gate)
        level = 1 / (1 + tl.exp(x * _constant(-4 * PEAK, x) * (1 + _constant(CUBIC, x) * x * x)))
    else:
        level = 1 / (1 + tl.exp(-gate))
    return level


@triton.jit
def activation(gate, ACTIVATION: tl.constexpr):
    value = _level(gate, ACTIVATION)
    if ACTIVATION != "sigmoid":
        value *= gate
    return value


@triton.jit
def activation_slope(gate, ACTIVATION: tl.constexpr):
    level = _level(gate, ACTIVATION)
    if ACTIVATION == "gelu":
        slope = level + gate * _constant(PEAK, gate) * tl.exp(gate * gate * -0.5)
    elif ACTIVATION == "gelu_tanh":
        x = _bounded(gate)
        slope = level + level * (1 - level) * gate * _constant(4 * PEAK, x) * (1 + _constant(3 * CUBIC, x) * x * x)
    elif ACTIVATION == "silu":
        slope = level * (1 + gate * (1 - level))
    else:
        slope = level * (1 - level)
    return slope
