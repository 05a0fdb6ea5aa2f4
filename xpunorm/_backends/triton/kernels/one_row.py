"""The main loop for one row, in plain arithmetic. The matrix engine would need a quantised weight converted twice."""

import triton
import triton.language as tl

from .gemm import factor, read_source
from .steps import read
from .weights import Rows, group_of, look_up, unbiased, value_of

# A 4-bit code is put just below a float's exponent, and is then this much more than half of itself.
NIBBLE_BIAS = tl.constexpr(8)


@triton.jit
def _input(source, norm_weight, at, k, weight_offset, SUM: tl.constexpr):
    """Returns what is normalised, and that times the norm's weight."""
    x = read_source(source, at, at < k, SUM)
    if norm_weight is None:
        return x, x
    else:
        return x, x * factor(tl.load(norm_weight + at, at < k, other=0.0), weight_offset)


@triton.jit
def _with_byte(INTO: tl.constexpr, PLACE: tl.constexpr, words, AT: tl.constexpr, Q):
    """Returns the float whose bits are INTO, with byte AT of each word as byte PLACE."""
    if Q.NVIDIA:
        pick: tl.constexpr = 0x7654 + (AT - 4 - PLACE) * 16**PLACE
        operands = [words, tl.full(words.shape, INTO, tl.int32), tl.full(words.shape, pick, tl.int32)]
        bits = tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", operands, tl.int32, True, 1)
    else:
        bits = (words >> 8 * AT & 0xFF) << 8 * PLACE | INTO
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _value(words, group, Q, AT: tl.constexpr):
    """Returns value AT of each word. A whole 4-bit one is halved and biased, and still has its zero point.

    `group` is the zero point and the codebook.
    """
    zero, codebook = group
    NIBBLE: tl.constexpr = AT ^ (1 if Q.HIGH_FIRST else 0)
    if Q.KIND == "nf4":
        return look_up(codebook, words >> 4 * NIBBLE, Q)
    elif Q.KIND == "int4":
        return _with_byte(0x41000000, 2, (words >> 1 if NIBBLE % 2 else words << 3) & 0x78787878, AT // 2, Q)
    elif Q.KIND == "int8" or Q.KIND == "uint8":
        return unbiased(_with_byte(0x4B000000, 0, words ^ -0x7F7F7F80 if Q.KIND == "int8" else words, AT, Q), zero, Q)
    elif Q.NVIDIA:
        two = (words >> AT // 2 * 16).to(tl.int16)
        pair = tl.inline_asm_elementwise("cvt.rn.f16x2.e4m3x2 $0, $1;", "=r,h", [two], tl.int32, True, 1)
        return (pair >> AT % 2 * 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) - zero
    else:
        return value_of(words >> 8 * AT & 0xFF, zero, codebook, Q)


@triton.jit
def _even_and_odd(x):
    return tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))


@triton.jit
def _add_two(sums, words, x, group, Q, FIRST: tl.constexpr, STEP: tl.constexpr):
    """Adds the products of values FIRST and FIRST + STEP of each word. `x` has those along its last axis."""
    even, odd = _even_and_odd(x)
    sums = tl.fma(_value(words, group, Q, FIRST), tl.reshape(even, (1, x.shape[0])), sums)
    return tl.fma(_value(words, group, Q, FIRST + STEP), tl.reshape(odd, (1, x.shape[0])), sums)


@triton.jit
def _add_four(sums, words, x, group, Q, FIRST: tl.constexpr, STEP: tl.constexpr):
    """Does `_add_two` for four values of each word. Triton 3.4 takes no function that calls itself."""
    even, odd = _even_and_odd(x)
    sums = _add_two(sums, words, even, group, Q, FIRST, 2 * STEP)
    return _add_two(sums, words, odd, group, Q, FIRST + STEP, 2 * STEP)


@triton.jit
def _add_words(sums, words, x, group, Q):
    if x.shape[1] == 4:
        return _add_four(sums, words, x, group, Q, 0, 1)
    else:
        even, odd = _even_and_odd(x)
        return _add_four(_add_four(sums, words, even, group, Q, 0, 2), words, odd, group, Q, 1, 2)


@triton.jit
def _flat(column, PIECES: tl.constexpr):
    return tl.reshape(tl.broadcast_to(column, (column.shape[0], PIECES)), (column.shape[0] * PIECES,))


@triton.jit
def _pieces(weight, start, k, Q, PIECES: tl.constexpr, PER_WORD: tl.constexpr):
    """Returns the four words of each piece of each row, its scale and its zero point. One thread has all of a piece."""
    ROWS: tl.constexpr = weight.data.shape[0]
    at = start // PER_WORD + tl.arange(0, 4 * PIECES)[None, :]
    pointers = tl.max_contiguous(tl.multiple_of(weight.data.to(tl.pointer_type(tl.int32)) + at, (1, 16)), (1, 4))
    words = tl.load(pointers, at < k // (4 * PER_WORD) * 4, other=0)
    even, odd = tl.split(tl.reshape(words, (ROWS, PIECES, 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    if Q.GROUP == 0:
        scale, zero = group_of(weight, 0, k, Q)
    else:  # in one dimension, or the compiler would give them to other threads than the words
        flat = Rows(
            weight.data, _flat(weight.scale, PIECES), weight.scale_step, _flat(weight.zero, PIECES), weight.zero_step,
            weight.codebook,
        )  # fmt: skip
        scale, zero = group_of(flat, start + tl.arange(0, ROWS * PIECES) % PIECES * 4 * PER_WORD, k, Q)
        scale, zero = tl.reshape(scale, (ROWS, PIECES)), tl.reshape(zero, (ROWS, PIECES))
    return (first, second, third, fourth), scale, zero


@triton.jit
def _add_pieces(sums, pieces, inputs, codebook, Q):
    words, scale, zero = pieces
    own = tl.zeros(sums.shape, tl.float32)
    for i in tl.static_range(4):
        if Q.KIND == "int4":  # once for a word, and not once for each value
            own = tl.fma(-(zero * 0.5 + NIBBLE_BIAS), tl.sum(inputs[i], 1)[None, :], own)
        own = _add_words(own, words[i], inputs[i], (zero, codebook), Q)
    return tl.fma(own, scale * 2 if Q.KIND == "int4" else scale, sums)


@triton.jit
def _quantised(source, weight, up, norm_weight, k, weight_offset, Q, SUM: tl.constexpr, DEPTH: tl.constexpr):
    """Runs the K loop over a quantised weight, in pieces. A piece is 16 bytes of a row, which share a scale."""
    PER_WORD: tl.constexpr = 8 if Q.KIND == "int4" or Q.KIND == "nf4" else 4
    PIECES: tl.constexpr = DEPTH // (4 * PER_WORD)
    sums = tl.zeros((weight.data.shape[0], PIECES), tl.float32)
    up_sums, squares = sums, tl.zeros((PIECES, PER_WORD), tl.float32)
    for start in range(0, k, DEPTH):
        pieces = _pieces(weight, start, k, Q, PIECES, PER_WORD)
        if up is not None:
            up_pieces = _pieces(up, start, k, Q, PIECES, PER_WORD)
        at = start + 4 * PER_WORD * tl.arange(0, PIECES)[:, None] + tl.arange(0, PER_WORD)[None, :]
        a, first = _input(source, norm_weight, at, k, weight_offset, SUM)
        b, second = _input(source, norm_weight, at + PER_WORD, k, weight_offset, SUM)
        c, third = _input(source, norm_weight, at + 2 * PER_WORD, k, weight_offset, SUM)
        d, fourth = _input(source, norm_weight, at + 3 * PER_WORD, k, weight_offset, SUM)
        squares = tl.fma(a, a, tl.fma(b, b, tl.fma(c, c, tl.fma(d, d, squares))))
        sums = _add_pieces(sums, pieces, (first, second, third, fourth), weight.codebook, Q)
        if up is not None:
            up_sums = _add_pieces(up_sums, up_pieces, (first, second, third, fourth), up.codebook, Q)
    return sums, up_sums, tl.sum(squares, 1)[None, :]


@triton.jit
def _plain(source, weight, up, norm_weight, k, weight_offset, SUM: tl.constexpr, DEPTH: tl.constexpr):
    sums = tl.zeros((weight.data.shape[0], DEPTH), tl.float32)
    up_sums, squares = sums, tl.zeros((1, DEPTH), tl.float32)
    for start in range(0, k, DEPTH):
        at = start + tl.arange(0, DEPTH)[None, :]
        x, weighted = _input(source, norm_weight, at, k, weight_offset, SUM)
        squares = tl.fma(x, x, squares)
        sums = tl.fma(read(weight.data + at, at < k, tl.float32), weighted, sums)
        if up is not None:
            up_sums = tl.fma(read(up.data + at, at < k, tl.float32), weighted, up_sums)
    return sums, up_sums, squares


@triton.jit
def multiply_one_row(source, weight, up, norm_weight, k, weight_offset, Q, SUM: tl.constexpr, DEPTH: tl.constexpr):
    """Gives the products with `weight` and with any `up`, and the squares of the source."""
    if Q.KIND == "":
        sums, up_sums, squares = _plain(source, weight, up, norm_weight, k, weight_offset, SUM, DEPTH)
    else:
        sums, up_sums, squares = _quantised(source, weight, up, norm_weight, k, weight_offset, Q, SUM, DEPTH)
    return tl.sum(sums, 1)[None, :], tl.sum(up_sums, 1)[None, :], tl.sum(squares, 1)[:, None]
