"""The public functions, and what sets each apart."""

from typing import NamedTuple

from .formats import QUANTISED_WEIGHTS


class NormOp(NamedTuple):
    center: bool = False  # LayerNorm: the mean is subtracted
    adds: bool = False  # it makes a rounded sum, even with no residual
    gated: bool = False
    quantised: bool = False
    elementwise: bool = False  # it takes no statistics
    rotary: bool = False

    @property
    def takes_shape(self) -> bool:
        """Whether it has a `normalized_shape`. The others take the last dimension."""
        return not (self.adds or self.gated or self.quantised or self.rotary)


NORM_OPS = {
    "rms_norm": NormOp(),
    "layer_norm": NormOp(center=True),
    "add_rms_norm": NormOp(adds=True),
    "add_layer_norm": NormOp(center=True, adds=True),
    "gated_rms_norm": NormOp(gated=True),
    "rms_norm_quant": NormOp(quantised=True),
    "layer_norm_quant": NormOp(center=True, quantised=True),
    "qk_norm_rope": NormOp(rotary=True),
    "glu": NormOp(gated=True, elementwise=True),
    "scaled_add": NormOp(adds=True, elementwise=True),
}
NORM_OP_NAMES = {op: name for name, op in NORM_OPS.items()}
# What two of the functions call their operands.
ROTARY_LABELS = {"input": "q", "input_k": "k", "weight": "q_weight", "weight_k": "k_weight"}
LABELS = {"qk_norm_rope": ROTARY_LABELS, "glu": {"input": "up"}}
STEPS = ("input_scale", "modulation", "blocks", "no_norm")  # in a tuning file, those that set a call apart

GEMM_OPS = ("rms_norm_linear", "linear_rms_norm", "add_rms_norm_linear", "linear")
NORM_LINEAR, LINEAR_NORM, ADD_NORM_LINEAR, LINEAR = GEMM_OPS
GEMM_STEPS = ("glu", *QUANTISED_WEIGHTS)
GLU_ACTIVATIONS = ("silu", "sigmoid", "gelu", "gelu_tanh")
