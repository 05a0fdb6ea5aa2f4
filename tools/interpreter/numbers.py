"""The data types of operands, and the conversions to and from the wide types in which the interpreter computes.

Integers are widened to int64, and floating-point numbers to float64, or to x86's long double where that is needed.
"""

import re
from typing import Any

import numpy as np

from .decode import Immediate
from .errors import Unknown

Array = Any  # a numpy array, whose first axis counts threads and whose second counts lanes; either may broadcast

# How each type is stored. numpy has no bfloat16.
STORED = {
    name: np.dtype(code)
    for name, code in zip(
        "ub b uw w ud d uq q hf bf f df".split(), "u1 i1 u2 i2 u4 i4 u8 i8 f2 u2 f4 f8".split(), strict=True
    )
}
FLOATS = ("hf", "bf", "f", "df")
NEAREST, UP, DOWN, TOWARDS_ZERO = range(4)  # the rounding modes, as the control register numbers them


def size(type: str) -> int:
    if type not in STORED:
        raise Unknown(f"the type :{type}")
    return int(STORED[type].itemsize)


def constant(immediate: Immediate, lanes: int) -> tuple[Array, str]:
    """Returns an immediate's value as it would be stored, and its type."""
    text, type = immediate
    if type in ("v", "uv"):  # eight nibbles, one for each lane
        nibbles = int(text, 16) >> np.arange(lanes) % 8 * 4 & 15
        return ((nibbles ^ 8) - 8 if type == "v" else nibbles).astype(np.int16)[None], "w"
    bits = 8 * size(type)
    if nan := re.fullmatch(r"(-?)([qs])nan\((\w+)\)", text):
        fraction = np.finfo(STORED[type]).nmant
        exponent, quiet = (1 << bits - 1) - (1 << fraction), (nan[2] == "q") << fraction - 1
        text = hex(bool(nan[1]) << bits - 1 | exponent | quiet | int(nan[3], 16))
    if type not in FLOATS or text.startswith("0x"):  # a float is printed as its bits unless a short decimal is exact
        return np.array([[int(text, 0) % (1 << bits)]], f"u{bits // 8}").view(STORED[type]), type
    return narrowed(np.array([[float(text)]]), type, NEAREST, False), type


def widened(stored: Array, type: str) -> Array:
    if type == "bf":
        stored = (stored.astype(np.uint32) << 16).view(np.float32)
    return stored.astype(np.float64 if type in FLOATS else np.int64)


def _rounded(value: Array, dtype: np.dtype, mode: int) -> Array:
    nearest = value.astype(dtype)
    if mode == NEAREST:
        return nearest
    is_past = {UP: nearest < value, DOWN: nearest > value, TOWARDS_ZERO: abs(nearest) > abs(value)}[mode]
    back = np.nextafter(nearest, dtype.type({UP: np.inf, DOWN: -np.inf, TOWARDS_ZERO: 0}[mode]))
    return np.where(is_past, back, nearest)


def _as_bfloat16(value: Array) -> Array:
    bits = value.astype(np.float32).view(np.uint32)
    return np.where(np.isnan(value), 0x7FC0, bits + 0x7FFF + (bits >> 16 & 1) >> 16).astype(np.uint16)


def narrowed(value: Array, type: str, mode: int, saturate: bool) -> Array:
    """Converts a wide value to a destination's type. `saturate` clamps it: to 0 and 1, or to an integer's range."""
    dtype = STORED[type]
    if type in FLOATS:
        if value.dtype.kind != "f":
            value = value.astype(np.longdouble)  # which holds any int64, so that it is rounded only once
        if saturate:
            value = np.fmin(np.fmax(value, 0), 1)
        return _as_bfloat16(value) if type == "bf" else _rounded(value, dtype, mode)
    if value.dtype.kind == "f":  # which always saturates, and makes zero of a NaN
        value, saturate = np.where(np.isnan(value), 0, value).astype(np.longdouble), True
    if saturate:
        value = np.clip(value, np.iinfo(dtype).min, np.iinfo(dtype).max)
    return value.astype(dtype)


def _exact_product(a: Array, b: Array) -> tuple[Array, Array]:
    """Returns the product of two long doubles, and what rounding it lost, by Dekker's method."""

    def halves(x: Array) -> tuple[Array, Array]:
        scaled = x * np.longdouble(2**32 + 1)
        high = scaled - (scaled - x)
        return high, x - high

    product, (a_high, a_low), (b_high, b_low) = a * b, halves(a), halves(b)
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


def _exact_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """Returns the sum, and what rounding it lost, by Knuth's method."""
    total = a + b
    return total, (a - (total - (total - a))) + (b - (total - a))


def fused_multiply_add(a: Array, b: Array, addend: Array) -> Array:
    """Returns `a * b + addend` for doubles, as a long double that rounds to the double that the exact value does."""
    product, lost = _exact_product(a.astype(np.longdouble), b.astype(np.longdouble))
    rough, more_lost = _exact_sum(product, addend)
    total, rest = _exact_sum(rough, lost + more_lost)
    # A total that lies just between two doubles is moved off that tie, to the side of what is left over.
    mirrored = 2 * total - total.astype(np.float64)
    is_tie = (mirrored != total) & (mirrored.astype(np.float64) == mirrored) & (rest != 0)
    total = np.where(is_tie, np.nextafter(total, rest * np.inf), total)
    return np.where(np.isfinite(rough) & (lost + more_lost != 0), total, rough)
