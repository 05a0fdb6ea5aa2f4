"""RMSNorm and LayerNorm kernels for PyTorch on Intel GPUs: standalone, residual-fused and GEMM-fused."""

from . import nn
from ._dispatch import Explanation, available_backends, explain, use_backend
from ._integrations.patching import PatchReport, patch, unpatch
from ._ops import public as _public  # noqa: F401  (defines torch.ops.xpunorm)
from .functional import (
    Quantized,
    add_layer_norm,
    add_rms_norm,
    gated_rms_norm,
    layer_norm,
    layer_norm_quant,
    linear_rms_norm,
    rms_norm,
    rms_norm_linear,
    rms_norm_quant,
)

__version__ = "0.1.0"

__all__ = [
    "Explanation",
    "PatchReport",
    "Quantized",
    "add_layer_norm",
    "add_rms_norm",
    "available_backends",
    "explain",
    "gated_rms_norm",
    "layer_norm",
    "layer_norm_quant",
    "linear_rms_norm",
    "nn",
    "patch",
    "rms_norm",
    "rms_norm_linear",
    "rms_norm_quant",
    "unpatch",
    "use_backend",
]
