"""The table of cases. An op added here is checked on every backend and device, and audited."""

import itertools
from collections.abc import Iterator
from functools import cache

import torch
from torch import bfloat16, float16, float32, float64

from . import _decoding_table, _step_table
from ._case import Case, Options
from ._pairwise import ABSENT, case_of, pairwise

_W: dict[str, torch.dtype | None] = {"weight": None}
_WB: dict[str, torch.dtype | None] = {"weight": None, "bias": None}

# Every width is a multiple of 8 or of 5, so that `group_size` has a divisor to take.
_COMMON: dict[str, list[object]] = {
    "shape": [(5, 3, 64), (3, 2, 1040), (2, 3, 35)],
    "dtype": [bfloat16, float16, float32],
    "layout": ["dense", "padded", "heads"],
    "weight": [None, float32, ABSENT],
    "weight_offset": [ABSENT, 1.0],
}
_OPTIONS: dict[str, list[object]] = _COMMON | {
    "rounding": [ABSENT, "llama"],
    "group_size": [ABSENT, "fifth or eighth"],
    "out_dtype": [ABSENT, float32, bfloat16],
    "mode": ["train", "memory_efficient", "infer", "out"],
}
_ADD: dict[str, list[object]] = {
    "residual": [None, float32, ABSENT],
    "input_bias": [ABSENT, None],
    "residual_dtype": [ABSENT, float32],
    "return_residual": [ABSENT, False],
    "mode": ["train", "memory_efficient", "infer", "out", "inplace", "inplace_residual"],
}
_GEMM: dict[str, list[object]] = {
    "shape": [(1, 96), (2, 5, 100), (70, 160)],
    "dtype": [bfloat16, float16, float32],
    "layout": ["dense", "padded", "offset", "transposed"],
    "norm_weight": [None, float32, ABSENT],
    "bias0": [ABSENT, None],
    "weight_offset": [ABSENT, 1.0],
    "out_dtype": [ABSENT, float32],
    "fuse": [True, False],
    "mode": ["train", "infer"],
}
_FACTORS: list[dict[str, list[object]]] = [
    _OPTIONS | {"op": ["rms_norm", "layer_norm"], "bias": [ABSENT, None, float32], "eps": [ABSENT, 0.1]},
    _OPTIONS | _ADD | {"op": ["add_rms_norm", "add_layer_norm"], "bias": [ABSENT, None]},
    _OPTIONS
    | {
        "op": ["gated_rms_norm"],
        "gate": [None, float32],
        "gate_first": [ABSENT, True],
        "activation": [ABSENT, "sigmoid"],
    },
    _COMMON
    | {
        "op": ["rms_norm_quant", "layer_norm_quant"],
        "quantised": [torch.float8_e4m3fn, torch.float8_e5m2, torch.int8],
        "scale": [ABSENT, float32],
        "residual": [ABSENT, None],
        "bias": [ABSENT, None],
    },
    _GEMM | {"op": ["rms_norm_linear"], "outputs": [(48,), (64, 32, 32), (17, 100)]},
    _GEMM
    | {
        "op": ["linear_rms_norm"],
        "outputs": [(48,), (513,), (1104,)],
        "residual": [ABSENT, None, float32],
        "alpha": [ABSENT, 0.5],
        "beta": [ABSENT, -1.5],
        "return_residual": [ABSENT, True],
        "residual_dtype": [ABSENT, float32],
    },
]


def _is_allowed(choice: dict[str, object]) -> bool:
    if choice["op"] == "rms_norm_quant":
        return bool(choice["bias"] == ABSENT)
    if choice.get("mode") not in ("inplace", "inplace_residual"):
        return True
    if choice["residual"] == ABSENT:
        return False
    # In place, no dtype may change.
    residual = choice["residual"] or choice["dtype"]
    out = residual if choice["rounding"] == ABSENT or choice["weight"] != float32 else float32
    out = out if choice["out_dtype"] == ABSENT else choice["out_dtype"]
    return choice["residual_dtype"] in (ABSENT, residual) and (choice["mode"] != "inplace" or out == choice["dtype"])


def _widths() -> Iterator[Case]:
    for width in (1, 33, 128, 576, 4096, 5120, 7168, 16384, 32768, 65537):
        rows = 67 if width <= 576 else 5
        yield Case("rms_norm", (rows, width), bfloat16, _W)
        yield Case("layer_norm", (rows, width), float32, _WB)
    yield Case("rms_norm", (2, 2**20), bfloat16, _W)
    yield Case("rms_norm", (5, 4097), bfloat16, _W)  # NVIDIA's backward holds ten elements in each work-item
    yield Case("rms_norm", (3001, 40), float16, _W)  # many rows for each work-group of the backward
    yield Case("add_layer_norm", (2, 8192), bfloat16, _WB | {"residual": None, "input_bias": None})
    yield Case("add_layer_norm", (3, 16000), float32, _WB | {"residual": None})
    yield Case("add_layer_norm", (3, 40000), bfloat16, _WB | {"residual": None, "input_bias": None})
    yield Case("add_rms_norm", (3, 40000), float16, _W | {"residual": None}, {"inplace": True})
    yield Case(
        "gated_rms_norm", (3, 2 * 20000), bfloat16, _W | {"gate": None}, {"gate_first": True, "group_size": 20000}
    )
    yield Case("gated_rms_norm", (3, 20001), float32, _W | {"gate": None})
    yield Case("layer_norm_quant", (3, 40000), bfloat16, _WB | {"residual": None}, {"dtype": torch.float8_e4m3fn})


def _layouts() -> Iterator[Case]:
    for op, operands in (("rms_norm", _W), ("add_layer_norm", _WB | {"residual": None})):
        for layout in ("offset", "spaced", "transposed", "odd_pitch", "expanded", "sliced"):
            yield Case(op, (2, 2, 64), bfloat16, operands, layout=layout)
        yield Case(op, (2, 3, 4, 64), bfloat16, operands, layout="heads")
        yield Case(op, (2, 3, 2, 3, 16), bfloat16, operands, layout="shuffled")
        yield Case(op, (3, 64), bfloat16, operands, layout="far")
        yield Case(op, (0, 64), bfloat16, operands)
        yield Case(op, (3, 0), bfloat16, operands)
        yield Case(op, (64,), bfloat16, operands)
        for grads in ("sum", "input"):
            yield Case(op, (9, 64), bfloat16, operands, grads=grads)
    for grads in ("out", "residual_out"):
        yield Case("add_rms_norm", (9, 64), bfloat16, _W | {"residual": float32, "input_bias": None}, grads=grads)
    for layout in ("dense", "heads", "padded"):
        yield Case("layer_norm", (3, 4, 32), float32, _WB, dims=2, layout=layout)
        yield Case("rms_norm", (3, 4, 32), bfloat16, _W, {"group_size": 32}, dims=2, layout=layout)
    yield Case("add_rms_norm", (4, 64), float32, _W | {"residual": None}, {"inplace": True}, layout="transposed")
    yield Case("rms_norm_quant", (0, 64), bfloat16, _W, {"dtype": torch.int8})


def _values() -> Iterator[Case]:
    for (op, operands), width in itertools.product((("rms_norm", _W), ("layer_norm", _WB)), (64, 4096)):
        yield Case(op, (7, width), float32, operands, values="huge")
        yield Case(op, (7, width), bfloat16, operands, values="some_huge")
    for width in (64, 4097, 40000):
        yield Case("layer_norm", (4, width), float32, _WB, values="large_mean")
    yield Case("layer_norm", (2, 40000), float32, _WB, values="huge")
    yield Case("rms_norm", (7, 64), float64, _W, values="huge")
    for dtype in (bfloat16, float16):
        yield Case("rms_norm", (9, 64), dtype, _W, {"memory_efficient": True}, values="dead_weights")
    yield Case(
        "layer_norm", (9, 64), float32, _WB, {"memory_efficient": True, "weight_offset": 1.0}, values="dead_weights"
    )
    yield Case("rms_norm", (9, 70), float64, {"weight": float32}, {"eps": 1e-3, "weight_offset": 0.1})
    yield Case("rms_norm", (9, 70), float32, {"weight": float64})
    yield Case("add_layer_norm", (5, 3000), float64, _WB | {"residual": None, "input_bias": None})
    yield Case("gated_rms_norm", (9, 70), float64, _W | {"gate": None})
    yield Case("rms_norm_quant", (9, 70), float64, _W, {"dtype": torch.float8_e4m3fn})


def _gemms() -> Iterator[Case]:
    fused: Options = {"fuse": True}
    norm: dict[str, torch.dtype | None] = {"norm_weight": None}
    residual: Options = fused | {"return_residual": True}
    sizes = (1, 17, 100, 513, 4097)
    for shift, dtype in enumerate((bfloat16, float16, float32)):  # each size in each role, in each dtype
        for at, m in enumerate(sizes):
            k, n = sizes[(at + shift + 1) % 5], sizes[(at + 2 * shift + 2) % 5]
            grads = "all" if max(m, k, n) < 4097 else "none"
            yield Case("rms_norm_linear", (m, k), dtype, norm, fused, outputs=(n,), grads=grads)
            # With a tiny eps the norm of one column is its sign, and any error near zero is pure chance.
            smooth = residual | Options(eps=1.0) if n == 1 else residual
            yield Case("linear_rms_norm", (m, k), dtype, norm | {"residual": None}, smooth, outputs=(n,), grads=grads)
    for dtype, m in itertools.product((bfloat16, float16), (1, 16, 130)):  # shapes that the matrix engines take
        yield Case(
            "rms_norm_linear",
            (m, 576),
            dtype,
            norm | {"bias1": None},
            fused,
            outputs=(144, 48),
            values="outliers",
            grads="none",
        )
        yield Case(
            "linear_rms_norm", (m, 1040), dtype, norm | {"residual": None}, residual, outputs=(576,), grads="none"
        )
    for op, layout in itertools.product(("rms_norm_linear", "linear_rms_norm"), ("padded", "offset")):
        yield Case(op, (150, 200), bfloat16, norm, fused, layout, outputs=(300,), grads="none")  # ragged tiles
    # Enough tiles and steps to show a race in a pipelined main loop.
    for outputs in ((1024,), (768, 256)):  # Triton loads one weight through descriptors, and several by pointer
        yield Case("rms_norm_linear", (1024, 1024), bfloat16, {}, fused, outputs=outputs, grads="none")
    yield Case("linear_rms_norm", (19, 64), bfloat16, norm, fused, outputs=(1024,), grads="none")
    for n, options in ((32, fused), (48, residual), (320, fused), (1280, fused)):
        yield Case("linear_rms_norm", (20, 64), bfloat16, norm, options, outputs=(n,), values="some_huge", grads="none")
    yield Case("rms_norm_linear", (20, 64), bfloat16, norm, fused, outputs=(32,), values="some_huge", grads="none")
    for fuse in (True, False):
        options = Options(fuse=fuse)
        yield Case("rms_norm_linear", (4, 32), float32, norm | {"bias4": None}, options, outputs=(16, 3, 8, 1, 5))
        yield Case("rms_norm_linear", (0, 32), bfloat16, norm, options, outputs=(16,))
        yield Case("linear_rms_norm", (0, 32), bfloat16, norm, options, outputs=(16,))
        for n, batched in itertools.product((48, 1104), (("weight0",), ("weight0", "norm_weight", "bias0"))):
            operands = norm | {"bias0": None, "residual": None}
            yield Case(
                "linear_rms_norm",
                (3, 18, 64),
                bfloat16,
                operands,
                options | {"return_residual": True, "alpha": 2.0},
                outputs=(n,),
                batched=batched,
            )
    for op in ("rms_norm_linear", "linear_rms_norm"):
        yield Case(op, (5, 24), float64, norm | {"bias0": None}, outputs=(9,))
        yield Case(op, (3, 64), bfloat16, norm, fused, outputs=(32,), layout="far", grads="none")


@cache
def cases() -> tuple[Case, ...]:
    """Returns every op with its options in pairs, then the shapes, layouts and values that break kernels."""
    paired = (case_of(choice) for factors in _FACTORS for choice in pairwise(factors, _is_allowed))
    return (*paired, *_widths(), *_layouts(), *_values(), *_gemms(), *_step_table.cases(), *_decoding_table.cases())
