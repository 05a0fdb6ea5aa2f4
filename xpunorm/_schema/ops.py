"""The public functions, and what sets each apart."""

from typing import NamedTuple


class NormOp(NamedTuple):
    center: bool = False  # LayerNorm: the mean is subtracted
    adds: bool = False  # it makes a rounded sum, even with no residual
    gated: bool = False
    quantised: bool = False

    @property
    def takes_shape(self) -> bool:
        """Whether it has a `normalized_shape`. The others take the last dimension."""
        return not (self.adds or self.gated or self.quantised)


NORM_OPS = {
    "rms_norm": NormOp(),
    "layer_norm": NormOp(center=True),
    "add_rms_norm": NormOp(adds=True),
    "add_layer_norm": NormOp(center=True, adds=True),
    "gated_rms_norm": NormOp(gated=True),
    "rms_norm_quant": NormOp(quantised=True),
    "layer_norm_quant": NormOp(center=True, quantised=True),
}
NORM_OP_NAMES = {op: name for name, op in NORM_OPS.items()}

NORM_FIRST, NORM_LAST = GEMM_OPS = ("rms_norm_linear", "linear_rms_norm")
