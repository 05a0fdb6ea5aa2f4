"""The sets of shapes that `xpunorm bench --suite` names."""

from .._schema.formats import QUANTISED_WEIGHTS
from .._schema.ops import ADD_NORM_LINEAR, LINEAR, NORM_OPS
from .gemms import GLU, QKV, Form
from .workload import Workload

_STAGES = ("forward", "backward")
WIDTHS = (64, 128, 576, 768, 1024, 2048, 2880, 3584, 4096, 5120, 7168, 8192, 12288, 16384)
_MODEL_WIDTHS = (
    256, 320, 384, 512, 576, 640, 768, 896, 1024, 1152, 1280, 1536, 2048, 2304, 2560, 2880, 3072, 3584, 4096, 4608,
    5120, 5376, 6144, 7168, 8192,
)  # fmt: skip
_PLAIN_NORMS = ("rms_norm", "layer_norm", "add_rms_norm")
_HEADLINE = ((524288, 128), (65536, 1024), (16384, 4096), (16384, 5120), (8192, 8192), (4096, 16384), (2048, 32768))
_NORM_LINEAR = (
    (1, 4096, 6144),
    (16, 4096, 6144),
    (16, 2048, 3072),
    (16, 4096, 28672),
    (4096, 4096, 6144),
    (16384, 1024, 1024),
    (32768, 512, 512),
)
_LINEAR_NORM = (
    (1, 4096, 4096),
    (16, 14336, 4096),
    (4096, 4096, 4096),
    (32768, 1536, 576),
    (32768, 512, 512),
    (65536, 1024, 128),
)
_LAYERS = (
    *((width, width + 2048, QKV) for width in (2048, 3072, 4096)),
    *((width, 2 * inner, GLU) for width, inner in ((2048, 6144), (3072, 8192), (4096, 14336))),
)
_AFTER_NO_NORM = ((2048, 2048), (6144, 2048), (4096, 4096), (14336, 4096))  # o_proj and down_proj of two models
_MODULATED = (
    ((9216, 3072), "modulated per batch"),
    ((32760, 1536), "modulated in float32"),
    ((8192, 3072), "modulated per token"),
)
_STEPS = (
    *((op, *each) for op in ("layer_norm", "add_layer_norm") for each in _MODULATED),
    ("qk_norm_rope", (16384, 4096), "per head"),
    ("qk_norm_rope", (16384, 4096), "no norm"),
    ("qk_norm_rope", (9216, 3072), "interleaved"),
    ("qk_norm_rope", (32760, 1536), "all heads"),
    ("qk_norm_rope", (32760, 1536), "all heads, spaced tables"),
    ("glu", (8192, 6144), ""),
    ("glu", (4096, 14336), ""),
    ("scaled_add", (16384, 4096), ""),
    *(("rms_norm_quant", shape, form) for shape in ((16384, 4096), (8192, 7168)) for form in ("FP8 by 128", "MXFP8")),
)


def large(op: str, stage: str, dtype: str, width: int, input_bytes: int = 2**27) -> Workload:
    """Returns a workload that by default has 128 MiB of input, which no cache holds."""
    return Workload(op, stage, dtype, -(-input_bytes // (width * (4 if dtype == "float32" else 2))), width)


def _trainable(op: str) -> tuple[str, ...]:
    return _STAGES[:1] if NORM_OPS[op].quantised else _STAGES


SUITES = {
    "quick": [Workload("rms_norm", stage, "bfloat16", 4096, 4096) for stage in _STAGES],
    "rms": [Workload("rms_norm", stage, "bfloat16", *shape) for stage in _STAGES for shape in _HEADLINE],
    "family": [
        large(op, stage, "bfloat16", width)
        for op, kind in NORM_OPS.items()
        if not (kind.elementwise or kind.rotary)
        for stage in _trainable(op)
        for width in (1024, 4096, 8192)
    ],
    "steps": [
        Workload(op, stage, "bfloat16", *shape, form=form) for op, shape, form in _STEPS for stage in _trainable(op)
    ]
    + [Workload("qk_norm_rope", "forward", "bfloat16", 16384, 4096, form="no norm, in place")],
    "widths": [
        large(op, stage, dtype, width)
        for op in _PLAIN_NORMS
        for stage in _STAGES
        for dtype in ("bfloat16", "float32")
        for width in WIDTHS
    ],
    "model-widths": [
        large(op, stage, "bfloat16", width) for op in _PLAIN_NORMS for stage in _STAGES for width in _MODEL_WIDTHS
    ],
    "awkward": [
        *(large("rms_norm", stage, "bfloat16", width) for stage in _STAGES for width in (2560, 4097, 32768, 131072)),
        large("layer_norm", "backward", "bfloat16", 2561),
        *(Workload("rms_norm", stage, "bfloat16", 524288, 128, heads=32) for stage in _STAGES),
    ],
    "few-rows": [Workload("rms_norm", "forward", "bfloat16", rows, 4096) for rows in (1, 16, 64, 256)],
    "scaling": [Workload("rms_norm", stage, "bfloat16", rows, 4096) for stage in _STAGES for rows in (8192, 81920)],
    "gemm": [
        *(Workload("rms_norm_linear", "forward", "bfloat16", *shape) for shape in _NORM_LINEAR),
        *(Workload("linear_rms_norm", "forward", "bfloat16", *shape) for shape in _LINEAR_NORM),
    ],
    "decoding": [
        Workload(ADD_NORM_LINEAR, "forward", "bfloat16", rows, k, n, form=layer)
        for rows in (1, 4, 16)
        for k, n, layer in _LAYERS
    ],
    "linear": [
        Workload(LINEAR, "forward", "bfloat16", rows, k, n, form=weights)
        for weights in ("", "int8", "int4", "nf4")
        for rows in (1, 4, 16)
        for k, n in _AFTER_NO_NORM
    ],
    "quantised": [
        Workload(ADD_NORM_LINEAR, "forward", "bfloat16", 1, k, n, form=str(Form(layer, weights)))
        for weights in QUANTISED_WEIGHTS
        for k, n, layer in _LAYERS
        if k * n >= 16_000_000
    ],
}
