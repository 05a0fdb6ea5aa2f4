"""The cases of a GEMM with an add before its norm, no norm at all, a gate after it, or quantised weights."""

from collections.abc import Iterator

import torch
from torch import bfloat16, float16, float32, float64, int8, int32, uint8

from .._schema.ops import ADD_NORM_LINEAR, GLU_ACTIVATIONS, LINEAR, LINEAR_NORM, NORM_LINEAR
from ._case import Case, Options
from ._quantised import Quantisation

_Operands = dict[str, torch.dtype | None]
_NORM: _Operands = {"norm_weight": None}
_ADDED: _Operands = _NORM | {"residual": None}
_FUSED = Options(fuse=True)
_FP8 = torch.float8_e4m3fn
_TORCHAOS = Quantisation(uint8, 32, bfloat16, int8, transposed=True)
_NF4 = Quantisation(uint8, 64, codebook=float32, high_first=True)  # as bitsandbytes has it
_W4A16, _W8A16 = Quantisation(uint8, 128, bfloat16), Quantisation(int32, 0, bfloat16)  # as compressed-tensors has them


def _layers() -> Iterator[Case]:
    """Yields a layer at each row count that has a tile of its own, with a K that the loop does not cover evenly."""
    rows = ((1, bfloat16), (2, float16), (3, float32), (7, bfloat16), (16, float16), (16, bfloat16), (37, bfloat16))
    for at, (m, dtype) in enumerate(rows):
        gated = _FUSED | Options(glu=GLU_ACTIVATIONS[at % 4])
        yield Case(
            ADD_NORM_LINEAR, (m, 1312), dtype, _ADDED | {"bias2": None}, _FUSED, outputs=(72, 16, 19), grads="none"
        )
        yield Case(
            ADD_NORM_LINEAR, (m, 1024), dtype, _ADDED | {f"bias{at % 2}": None}, gated, outputs=(88, 88), grads="none"
        )
    silu = _FUSED | Options(glu="silu")
    for dtype in (bfloat16, float16):  # the loop for many rows, with a last block that is short
        yield Case(NORM_LINEAR, (150, 160), dtype, _NORM | {"bias1": None}, silu, outputs=(144, 144), grads="none")
        yield Case(
            NORM_LINEAR, (40, 96), dtype, _NORM, _FUSED | {"weight_offset": 1.0}, outputs=(272, 16), grads="none"
        )
        for n in (112, 272):
            returned = _FUSED | Options(return_residual=True, beta=0.5)
            yield Case(LINEAR_NORM, (300, 224), dtype, _ADDED | {"bias0": None}, returned, outputs=(n,), grads="none")
    # Large enough for the widest tile of Intel's GPUs, with last blocks that are short both ways.
    yield Case(NORM_LINEAR, (270, 64), bfloat16, _NORM | {"bias0": None}, silu, outputs=(752, 752), grads="none")
    yield Case(LINEAR_NORM, (260, 96), float16, _ADDED, _FUSED, outputs=(1104,), grads="none")
    wide: _Operands = _NORM | {"residual": float32}
    yield Case(ADD_NORM_LINEAR, (2, 3, 64), bfloat16, wide, _FUSED, outputs=(24,), values="some_huge", grads="none")
    yield Case(ADD_NORM_LINEAR, (9, 64), float16, wide, silu, outputs=(32, 32), values="outliers", grads="none")
    yield Case(
        ADD_NORM_LINEAR,
        (5, 37),
        bfloat16,
        _ADDED,
        silu | {"out_dtype": float32},
        "offset",
        outputs=(9, 9),
        grads="none",
    )
    yield Case(ADD_NORM_LINEAR, (5, 64), bfloat16, _NORM, _FUSED | {"residual_dtype": float32}, "padded", outputs=(8,))
    for fuse in (True, False):
        options = Options(fuse=fuse, weight_offset=1.0)
        yield Case(ADD_NORM_LINEAR, (2, 3, 40), bfloat16, wide | {"bias0": None}, options, outputs=(16, 3, 8, 1, 5))
        yield Case(
            ADD_NORM_LINEAR, (6, 48), float32, _ADDED | {"bias1": None}, options | {"glu": "gelu"}, outputs=(20, 20)
        )
        yield Case(
            ADD_NORM_LINEAR, (0, 32), bfloat16, _ADDED, options | {"glu": "silu"}, outputs=(16, 16), grads="none"
        )
    yield Case(
        NORM_LINEAR, (70, 48), bfloat16, _NORM, Options(fuse=False, glu="gelu_tanh"), outputs=(20, 20), grads="none"
    )
    yield Case(ADD_NORM_LINEAR, (5, 24), float64, _ADDED, Options(glu="sigmoid"), outputs=(9, 9))


def _quantised() -> Iterator[Case]:
    formats = (
        (Quantisation(int8), bfloat16),
        (Quantisation(int8, 64, float16, int8), float16),
        (Quantisation(_FP8), float32),
        (Quantisation(_FP8, 128, bfloat16), bfloat16),
        (Quantisation(uint8, 256, float16), float16),
        (Quantisation(uint8, 96, float32, float32), float32),
        (_TORCHAOS, bfloat16),
    )
    for at, (how, dtype) in enumerate(formats):
        for turn, m in enumerate((1, (3, 16, 6)[at % 3]), at):
            options, outputs = (_FUSED | Options(glu="silu"), (41, 41)) if turn % 2 else (_FUSED, (70, 16, 3))
            operands = _ADDED | {"bias1": None}
            yield Case(ADD_NORM_LINEAR, (m, 2304), dtype, operands, options, outputs=outputs, grads="none", weights=how)
    yield Case(NORM_LINEAR, (16, 256), bfloat16, _NORM, _FUSED, outputs=(48,), grads="none", weights=_TORCHAOS)
    awkward = (
        (Quantisation(uint8, 7, bfloat16, uint8), 70, "dense"),
        (Quantisation(int8, 11, float32, int32), 33, "dense"),
        (Quantisation(_FP8, 32, float16, float16), 64, "offset"),
        (Quantisation(int8, 16), 48, "spaced"),
        (_TORCHAOS, 160, "padded"),
    )
    for how, k, layout in awkward:  # the backward dequantises too
        yield Case(NORM_LINEAR, (5, k), bfloat16, _NORM | {"bias0": None}, _FUSED, layout, outputs=(13,), weights=how)
    for how, dtype in formats[1::2]:
        yield Case(ADD_NORM_LINEAR, (40, 768), dtype, _ADDED, Options(glu="silu"), outputs=(24, 24), weights=how)
    yield Case(
        NORM_LINEAR,
        (33, 640),
        float16,
        _NORM,
        Options(fuse=False, glu="silu"),
        outputs=(9, 9),
        grads="none",
        weights=_TORCHAOS,
    )
    yield Case(NORM_LINEAR, (0, 64), bfloat16, _NORM, _FUSED, outputs=(8,), weights=_TORCHAOS)


def _codebooks_and_words() -> Iterator[Case]:
    """Yields the formats of bitsandbytes and compressed-tensors after a norm, and those awkward to read."""
    silu = _FUSED | Options(glu="silu")
    for m, dtype, how in ((1, bfloat16, _NF4), (5, float16, _NF4), (4, float32, _NF4), (13, bfloat16, _W8A16)):
        yield Case(ADD_NORM_LINEAR, (m, 576), dtype, _ADDED, silu, outputs=(40, 40), grads="none", weights=how)
    yield Case(NORM_LINEAR, (1, 1088), float16, _NORM, _FUSED, outputs=(70, 16, 3), grads="none", weights=_NF4)
    yield Case(NORM_LINEAR, (9, 256), float16, _NORM, _FUSED, values="outliers", outputs=(24,), weights=_W4A16)
    yield Case(
        NORM_LINEAR, (4, 128), bfloat16, _NORM, _FUSED, values="some_huge", outputs=(8,), grads="none", weights=_W4A16
    )
    awkward = (
        (Quantisation(uint8, 7, bfloat16, codebook=bfloat16, high_first=True), 70, "dense"),
        (Quantisation(uint8, 32, float16, codebook=float16), 64, "spaced"),
        (Quantisation(uint8, 10, float32, uint8, high_first=True), 30, "offset"),
        (Quantisation(int32, 12, float32, int32), 36, "odd_pitch"),
    )
    for how, k, layout in awkward:  # the backward dequantises too
        yield Case(LINEAR, (5, k), bfloat16, {"bias0": None}, _FUSED, layout, outputs=(13,), weights=how)


def _linears() -> Iterator[Case]:
    """Yields `linear` on each tile, with each kind of weight."""
    formats = (
        (None, ((1, bfloat16), (3, float32), (16, float16), (70, bfloat16))),
        (_NF4, ((1, bfloat16), (16, bfloat16))),
        (_W4A16, ((1, bfloat16), (2, bfloat16), (16, bfloat16))),
        (Quantisation(uint8, 64, float16, int8, high_first=True), ((1, float16), (7, float16))),
        (_W8A16, ((1, bfloat16),)),
        (Quantisation(int32, 16, float16, uint8), ((3, float16),)),
        (Quantisation(_FP8), ((4, bfloat16),)),
    )
    turns = ((how, m, dtype) for how, rows in formats for m, dtype in rows)
    for turn, (how, m, dtype) in enumerate(turns):
        options, outputs = (
            (_FUSED | Options(glu="silu"), (48, 48)) if turn % 3 == 2 else (_FUSED, (80, 16)[: 1 + turn % 3])
        )
        yield Case(LINEAR, (m, 1152), dtype, {"bias0": None}, options, outputs=outputs, grads="none", weights=how)
    for how in (None, _NF4, _W4A16, Quantisation(int8), Quantisation(_FP8)):
        for m in (1, 6):
            yield Case(
                LINEAR, (m, 256), float16, {}, _FUSED, values="largest", outputs=(24,), grads="none", weights=how
            )
    yield Case(LINEAR, (3, 128), bfloat16, {}, _FUSED, values="huge", outputs=(8,), grads="none", weights=_W4A16)
    wide = _FUSED | Options(out_dtype=float32)
    yield Case(LINEAR, (2, 3, 40), bfloat16, {"bias1": None}, wide, "padded", outputs=(16, 3, 8, 1, 5))
    yield Case(LINEAR, (6, 48), float32, {}, _FUSED | Options(glu="gelu"), outputs=(20, 20))
    yield Case(LINEAR, (2, 20, 192), bfloat16, {"bias0": None}, Options(fuse=False), outputs=(24,), weights=_NF4)
    yield Case(LINEAR, (33, 64), float16, {}, Options(glu="silu"), outputs=(9, 9), weights=_W8A16)
    yield Case(LINEAR, (0, 64), bfloat16, {}, _FUSED, outputs=(8,), weights=_NF4)


def cases() -> Iterator[Case]:
    yield from _layers()
    yield from _quantised()
    yield from _codebooks_and_words()
    yield from _linears()
