"""The cases of the steps around a norm: modulation, input_scale, RoPE, the gates and block scales."""

import itertools
from collections.abc import Iterator
from functools import partial

import torch
from torch import bfloat16, float8_e4m3fn, float8_e5m2, float8_e8m0fnu, float16, float32, float64, int32, int64

from ._case import Case, Options
from ._pairwise import ABSENT, case_of, pairwise

_Operands = dict[str, torch.dtype | None]
_BOTH: _Operands = {"modulation_scale": None, "modulation_shift": None}
_EVERY: _Operands = dict.fromkeys(("weight", "bias", "residual", "input_bias", "input_scale")) | _BOTH
_QK: _Operands = dict.fromkeys(("k", "q_weight", "k_weight", "cos", "sin"))
_TABLES: _Operands = dict.fromkeys(("k", "cos", "sin"))
_MASKS: list[object] = ["x1x", "xxx", "x", "xx1"]  # per batch, per element, per column and per token

_COMMON: dict[str, list[object]] = {
    "shape": [(3, 5, 64), (2, 3, 1040), (2, 3, 35)],
    "dtype": [bfloat16, float16, float32],
    "layout": ["dense", "padded", "heads"],
}
_SCALED: dict[str, list[object]] = {
    "residual": [None, float32],
    "input_bias": [ABSENT, None],
    "input_scale": [ABSENT, None, float32],
    "input_scale@": _MASKS,
    "factor": [ABSENT, -0.3],
}
_MODULATED: dict[str, list[object]] = _COMMON | {
    "op": ["rms_norm", "layer_norm", "add_rms_norm", "add_layer_norm"],
    "weight": [None, ABSENT],
    "bias": [ABSENT, None],
    "modulation_scale": [None, float32, ABSENT],
    "modulation_scale@": _MASKS,
    "modulation_shift": [None, float32, ABSENT],
    "modulation_shift@": _MASKS,
    "modulation_offset": [ABSENT, 0.0],
    "rounding": [ABSENT, "llama"],
    "group_size": [ABSENT, "fifth or eighth"],
    "mode": ["train", "memory_efficient", "out"],
}
_ROTARY: dict[str, list[object]] = _COMMON | {
    "op": ["qk_norm_rope"],
    "shape": [(2, 3, 4, 64), (2, 3, 2, 80), (2, 2, 3, 38)],
    "layout": ["dense", "heads", "sliced"],
    "k": [None, ABSENT],
    "k_heads": [ABSENT, 1],
    "norm": ["head", "all_heads", None],
    "q_weight": [None, float32, ABSENT],
    "q_weight@": ["x", "xx"],
    "cos": [None, float32],
    "cos@": ["x1", "xx1", "xxx"],
    "tables": ["elements", "pairs", "spaced_pairs", "matrices"],
    "positions": [ABSENT, int64],
    "interleaved": [ABSENT, True],
    "rotary_dim": ["all", 32],
    "rounding": [ABSENT, "llama"],
    "mode": ["train", "inplace"],
}


def _can_modulate(choice: dict[str, object]) -> bool:
    return choice["input_scale"] == ABSENT or choice["factor"] == ABSENT


def _modulated() -> Iterator[Case]:
    for choice in pairwise(_MODULATED | _SCALED, _can_modulate):
        adds = str(choice["op"]).startswith("add")
        yield case_of({name: value for name, value in choice.items() if adds or name not in _SCALED})

    def case(shape: tuple[int, ...], *masks: str, dtype: torch.dtype = bfloat16, **more: object) -> Case:
        """Returns a case with every operand, so that every gradient is summed at once."""
        own = dict(zip(("input_scale", *_BOTH), masks, strict=True))
        return Case("add_layer_norm", shape, dtype, _EVERY, masks=own, **more)  # type: ignore[arg-type]

    yield case((3, 70, 64), "x1x", "x1x", "x1x")  # several work-groups for each batch
    yield case((2, 40, 8), "xx", "xx", "x1x")  # many short segments, and two orders of the rows
    yield case((2, 2, 3, 16), "x1x", "x1xx", "11x1")
    yield case((2, 2, 2, 2, 8), "x1x1x", "1x1xx", "")  # more dimensions than a kernel has
    yield case((2, 2, 20000), "x1x", "xx1", "xxx")
    yield case((2, 3, 70), "x11", "x1x", "x1x", dtype=float64)
    yield case((2, 3, 64), "x1x", "x1x", "x1x", grads="residual_out")
    yield case((2, 3, 64), "x1x", "x1x", "x1x", grads="input", layout="offset")
    yield case((2, 3, 64), "x1x", "x1x", "x1x", grads="sum", layout="transposed")
    yield case((2, 0, 64), "x1x", "x1x", "x")
    yield case((2, 3, 64), "x1x", "xxx", "x1x", options={"inplace": True})
    yield Case(
        "layer_norm", (2, 3, 4, 8), float32, _BOTH, dims=2, masks={"modulation_scale": "x1x1", "modulation_shift": "x"}
    )
    yield Case("rms_norm", (7, 64), bfloat16, _BOTH, values="some_huge", masks={"modulation_scale": "x"})


def _rotary() -> Iterator[Case]:
    def is_allowed(choice: dict[str, object]) -> bool:
        if choice["norm"] is None and choice["q_weight"] != ABSENT:
            return False
        widens = choice["rounding"] == "llama" and choice["q_weight"] == float32
        return not (choice["cos@"] == "xxx" and choice["k_heads"] != ABSENT) and not (
            widens and choice["mode"] != "train"
        )

    for choice in pairwise(_ROTARY, is_allowed):
        more = {"k_weight": ABSENT if choice["k"] == ABSENT else choice["q_weight"], "k_weight@": choice["q_weight@"]}
        more |= {"tables": ABSENT} if choice["tables"] == "matrices" else {"sin": choice["cos"]}
        more |= {"rotary_dim": choice["shape"][-1]} if choice["rotary_dim"] == "all" else {}  # type: ignore[index]
        yield case_of(choice | more)

    case, wide = partial(Case, "qk_norm_rope"), Options(norm="all_heads")
    yield case((70, 6, 128), bfloat16, _QK, k_heads=4)  # several turns of q's work-groups and k's
    yield case((3, 2, 96), bfloat16, _QK, {"interleaved": True, "weight_offset": 1.0, "out_dtype": float32})
    yield case((3, 1, 256), float16, _QK | {"positions": int32}, {"eps": 0.1}, grads="tables")
    matrices: _Operands = {"k": None, "cos": float32}
    yield case((3, 8, 128), bfloat16, matrices, {"norm": None})  # a tile is the heads of one token
    yield case(
        (3, 4, 96), float16, matrices | {"positions": int32}, {"norm": None, "rotary_dim": 64, "interleaved": True}
    )
    yield case((3, 2, 2), float32, _QK, grads="out_k")
    yield case((2, 420, 96), bfloat16, _QK, wide, k_heads=1)
    yield case((2, 420, 96), bfloat16, _QK, wide | Options(inplace=True))
    yield case((1, 1, 5000), float32, _TABLES, {"norm": None, "rotary_dim": 4000}, tables="pairs", grads="tables")
    yield case((3, 2, 64), bfloat16, _QK, values="some_huge")
    yield case((3, 2, 10), float64, {"q_weight": None, "cos": None}, {"interleaved": True}, grads="tables")
    yield case((3, 2, 64), bfloat16, {"k": float32, "q_weight": None, "cos": float32, "sin": None}, layout="offset")
    yield case((2, 2, 2, 2, 16), bfloat16, _QK, layout="transposed", masks={"cos": "x1x1"}, grads="out")
    yield case((0, 2, 64), bfloat16, _QK)
    yield case((3, 0, 64), bfloat16, _QK, k_heads=2)


def _elementwise() -> Iterator[Case]:
    sizes = itertools.cycle(zip(((5, 64), (2, 3, 6200), (3, 35)), (bfloat16, float16, float32), strict=True))
    for activation in ("silu", "sigmoid", "gelu", "gelu_tanh"):
        yield Case("glu", *next(sizes), {"gate": None}, {"activation": activation}, "padded")
    for activation, dtype in itertools.product(("gelu", "gelu_tanh"), (float32, float64)):
        yield Case("glu", (2, 1000), bfloat16, {"gate": dtype}, {"activation": activation})
    yield Case("glu", (2**20 + 8,), float32, {"gate": None}, {"out_dtype": bfloat16})
    yield Case("glu", (0, 8), bfloat16, {"gate": None})
    scaled: _Operands = {"residual": None, "input_bias": None, "input_scale": float32}
    for mask, (shape, dtype) in zip(_MASKS, sizes, strict=False):
        yield Case("scaled_add", (2, *shape)[-3:], dtype, scaled, masks={"input_scale": str(mask)})
    yield Case("scaled_add", (2, 3, 6200), bfloat16, scaled, masks={"input_scale": ""})
    yield Case("scaled_add", (5, 64), bfloat16, {"residual": float32}, {"input_scale": 0.22})
    yield Case("scaled_add", (5, 64), bfloat16, {"residual": None}, {"residual_dtype": float32})
    yield Case("scaled_add", (5, 64), float16, {"input_bias": None}, layout="transposed")


def _blocks() -> Iterator[Case]:
    formats = itertools.cycle((float8_e4m3fn, float8_e4m3fn, float8_e5m2, torch.int8, float8_e4m3fn))
    sizes = ((1024, 128), (1040, 128), (1040, 32), (64, 32), (40000, 32), (35, 8), (1040, 48), (35, 1), (5000, 2100))
    for at, (width, size) in enumerate((*sizes, (64, 128), (1040, 0))):
        options = Options(dtype=next(formats)) | (Options(block_size=size) if size else {})
        options |= {"scale_dtype": float8_e8m0fnu} if size in (32, 1, 0) else {}
        operands: _Operands = {"weight": None, "residual": None} | (_BOTH if at % 3 == 1 else {})
        op, masks = "layer_norm_quant" if at % 2 else "rms_norm_quant", dict.fromkeys(operands.keys() & _BOTH, "x1x")
        yield Case(
            op, (2, 2, width), (bfloat16, float32)[at % 4 == 2], operands, options, masks=dict(sorted(masks.items()))
        )
    blocks = Options(dtype=float8_e4m3fn, block_size=128)
    yield Case("rms_norm_quant", (7, 4096), bfloat16, {"weight": None}, blocks, values="some_huge")
    yield Case("rms_norm_quant", (0, 256), bfloat16, {}, blocks | Options(scale_dtype=float8_e8m0fnu))


def cases() -> Iterator[Case]:
    return itertools.chain(_modulated(), _rotary(), _elementwise(), _blocks())
