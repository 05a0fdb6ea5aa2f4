"""The weight loader: plain, 8-bit or 4-bit. `Q` is a quantised weight's `Quantisation`, of ../form.py."""

from collections import namedtuple

import triton
import triton.language as tl

from .steps import narrow, write

# Pointers to the start of some rows of a weight, of their scales and of their zero points. With each of the last two,
# the stride from group to group. Last comes what `look_up` needs of any codebook.
Rows = namedtuple("Rows", "data scale scale_step zero zero_step codebook")


@triton.jit
def rows_of(data, scale, zero, codebook, strides, rows, Q):
    """Returns pointers to those rows of each part of a weight. An absent part may be any pointer.

    `strides` are the pitch, and then two each for the scale and for the zero point.
    """
    if Q.KIND == "nf4" and Q.NVIDIA:  # Triton takes this for one number, but each lane has its own
        lane = tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], tl.int32, True, 1)
        table = tl.load(codebook + lane % 16).to(tl.float32)
    else:
        table = codebook
    return Rows(
        data + rows * strides[0], scale + rows * strides[1], strides[2], zero + rows * strides[3], strides[4], table
    )


@triton.jit
def look_up(codebook, codes, Q):
    """Returns the codebook's values for the low four bits of int32 codes. On NVIDIA, it asks the lane that has each."""
    if Q.NVIDIA:
        operands = [tl.full(codes.shape, 0, tl.int32) + codebook.to(tl.int32, bitcast=True), codes]
        found = tl.inline_asm_elementwise(
            "shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "=r,r,r", operands, tl.int32, True, 1
        )
        return found.to(tl.float32, bitcast=True)
    else:
        return tl.load(codebook + (codes & 15)).to(tl.float32)


@triton.jit
def group_of(weight, at, k, Q):
    """Returns the scale and the zero point of element `at` of each row. Any 8-bit tensor comes as unsigned bytes."""
    group = tl.minimum(at, k - 1) // Q.GROUP if Q.GROUP > 0 else 0
    scale = tl.load(weight.scale + group * weight.scale_step).to(tl.float32)
    if Q.ZERO == "":
        zero = tl.full(scale.shape, 8 if Q.KIND == "int4" else 128 if Q.KIND == "uint8" else 0, tl.float32)
    else:
        stored = tl.load(weight.zero + group * weight.zero_step)
        zero = (stored.to(tl.int8, bitcast=True) if Q.ZERO == "int8" else stored).to(tl.float32)
    return scale, zero


@triton.jit
def unbiased(biased, zero, Q):
    """Turns 2^23 plus a code, and plus 128 if that is signed, into the code less its zero point.

    A whole zero point joins the bias exactly.
    """
    BIAS: tl.constexpr = 2.0**23 + (128 if Q.KIND == "int8" else 0)
    return biased - BIAS - zero if Q.ZERO == "float" else biased - (zero + BIAS)


@triton.jit
def value_of(code, zero, codebook, Q):
    """Returns int32 codes as floats, less their zero point. They go into a float's bits, since conversions are slow."""
    if Q.KIND == "nf4":
        return look_up(codebook, code, Q)
    elif Q.KIND == "fp8":  # as a float16, it is 256 times too small. A carry out of NaN's bits fills the exponent
        magnitude = code & 0x7F
        bits = (magnitude | ((magnitude + 1) & 0x80)) << 7 | (code & 0x80) << 8
        return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256 - zero
    else:
        return unbiased((code ^ (0x4B000080 if Q.KIND == "int8" else 0x4B000000)).to(tl.float32, bitcast=True), zero, Q)


@triton.jit
def dequantised(weight, start, k, Q, DEPTH: tl.constexpr, EVEN: tl.constexpr):
    """Returns a tile of (rows, DEPTH), in float32. `weight` holds columns of pointers. Past the end it is finite."""
    ROWS: tl.constexpr = weight.data.shape[0]
    if Q.KIND == "int4" or Q.KIND == "nf4":
        at = tl.multiple_of(start // 2, DEPTH // 2) + tl.arange(0, DEPTH // 2)[None, :]
        pairs = (tl.load(weight.data + at) if EVEN else tl.load(weight.data + at, 2 * at < k, other=0)).to(tl.int32)
        joined = tl.join(pairs >> 4, pairs & 15) if Q.HIGH_FIRST else tl.join(pairs & 15, pairs >> 4)
        codes = tl.reshape(joined, (ROWS, DEPTH))
    else:
        at = start + tl.arange(0, DEPTH)[None, :]
        pointers = (weight.data.to(tl.pointer_type(tl.uint8)) if Q.KIND == "uint8" else weight.data) + at
        codes = (tl.load(pointers) if EVEN else tl.load(pointers, at < k, other=0)).to(tl.int32)
    GROUP: tl.constexpr = tl.constexpr(Q.GROUP)
    if GROUP % DEPTH == 0:
        scale, zero = group_of(weight, start, k, Q)
        return value_of(codes, zero, weight.codebook, Q) * scale
    else:
        RUN: tl.constexpr = GROUP & -GROUP  # the longest power of two that never spans two groups
        scale, zero = group_of(weight, start + tl.arange(0, DEPTH // RUN)[None, :] * RUN, k, Q)
        runs = value_of(tl.reshape(codes, (ROWS, DEPTH // RUN, RUN)), zero[:, :, None], weight.codebook, Q)
        return tl.reshape(runs * scale[:, :, None], (ROWS, DEPTH))


@triton.jit
def quantised_tile(weight, start, k, Q, DTYPE: tl.constexpr, DEPTH: tl.constexpr, EVEN: tl.constexpr):
    """Returns a dequantised tile in DTYPE, transposed to be the right operand of a product."""
    return tl.trans(narrow(dequantised(weight, start, k, Q, DEPTH, EVEN), DTYPE))


@triton.jit
def dequantise(
    weight0, scale0, zero_point0, codebook0, out0, strides, n, k, Q, ROWS: tl.constexpr, DEPTH: tl.constexpr
):
    tiles = tl.cdiv(k, DEPTH)
    rows = (tl.program_id(0) // tiles * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    start = tl.program_id(0) % tiles * DEPTH
    zero, codebook = scale0 if zero_point0 is None else zero_point0, scale0 if codebook0 is None else codebook0
    weight = rows_of(weight0, scale0, zero, codebook, strides, tl.minimum(rows, n - 1), Q)
    at = start + tl.arange(0, DEPTH)[None, :]
    write(out0 + rows * k + at, dequantised(weight, start, k, Q, DEPTH, False), (rows < n) & (at < k))
