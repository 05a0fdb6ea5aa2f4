"""The last step of a quantised forward. Magnitudes travel as their bits, which order as they do, with NaN above all."""

import triton
import triton.language as tl


@triton.jit
def magnitude_bits(x, inside):
    return tl.where(inside, x.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF, 0)


@triton.jit
def _larger(a, b):
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def largest_bits(x, inside, F):
    """Returns the bits of each row's largest magnitude. A GPU that has float8 takes one instruction for each value."""
    if F.NATIVE_FP8:
        return magnitude_bits(tl.reduce(tl.where(inside, tl.abs(x.to(tl.float32)), 0.0), 1, _larger), True)
    else:
        return tl.max(magnitude_bits(x, inside), 1)


@triton.jit
def scale_of(largest, given, F):
    """Returns the scale for that largest magnitude, as it is stored, and its inverse.

    Zeros get a scale of one, and no scale is too small to invert.
    """
    if given is not None:
        unit = tl.load(given)
        inverse = 1 / unit
    elif F.POWER_OF_TWO:  # the difference of the exponents, and one more where the first mantissa is the larger
        limit = tl.full((), F.LIMIT, tl.float32).to(tl.int32, bitcast=True)
        biased = tl.maximum(((largest - limit + 0x7FFFFF) >> 23) + 127, 0)
        biased = tl.where(largest == 0, 127, tl.where(largest == 0x7F800000, 254, biased))
        bits = tl.where(largest > 0x7F800000, 0x7FC00000, tl.maximum((254 - biased) << 23, 1 << 22))
        unit, inverse = tl.where(largest > 0x7F800000, 255, biased).to(tl.uint8), bits.to(tl.float32, bitcast=True)
    else:
        unit = largest.to(tl.float32, bitcast=True) * (1 / F.LIMIT)
        unit = tl.where(largest == 0, 1.0, tl.where(unit < 2.0**-126, 2.0**-126, unit))
        inverse = 1 / unit
    return unit, inverse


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


@triton.jit
def store_blocks(y, out, scales, start, live, F):
    """Quantises a tile of whole blocks, a power of two each. Gives each block's largest bits."""
    ROWS: tl.constexpr = y.shape[0]
    BLOCKS: tl.constexpr = y.shape[1] // F.BLOCK_SIZE
    columns = start + tl.arange(0, y.shape[1])[None, :]
    largest = tl.max(tl.reshape(magnitude_bits(y, columns < F.WIDTH), (ROWS, BLOCKS, F.BLOCK_SIZE)), 2)
    unit, inverse = scale_of(largest, None, F)
    scaled = tl.reshape(tl.reshape(y.to(tl.float32), (ROWS, BLOCKS, F.BLOCK_SIZE)) * inverse[:, :, None], y.shape)
    tl.store(out + columns, quantise(scaled, F.LIMIT, F.NATIVE_FP8), live & (columns < F.WIDTH))
    blocks = start // F.BLOCK_SIZE + tl.arange(0, BLOCKS)[None, :]
    tl.store(scales + blocks, unit, live & (blocks * F.BLOCK_SIZE < F.WIDTH))
    return largest


@triton.jit
def raise_amax(amax, largest, live):
    overall = tl.max(tl.max(tl.where(live, largest, 0), 1), 0)
    so_far = amax.to(tl.pointer_type(tl.int32))
    tl.atomic_max(so_far, overall, mask=overall > tl.load(so_far), sem="relaxed")  # most rows skip the atomic
