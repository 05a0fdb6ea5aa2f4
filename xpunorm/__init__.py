"""RMSNorm and LayerNorm kernels for PyTorch on Intel GPUs: standalone, residual-fused and GEMM-fused."""

from . import _public_ops, _released, comfy, nn  # noqa: F401  (the first two define torch.ops.xpunorm)
from ._core.program import Explanation
from ._integrations.fusions import fusions
from ._integrations.graph.report import FusionReport
from ._integrations.optimize import optimize, unoptimize
from ._integrations.patch.patching import PatchReport, patch, unpatch
from ._runtime.observe import explain
from ._runtime.selection import available_backends, use_backend
from ._version import __version__ as __version__
from .functional import (
    Quantized,
    QuantizedWeight,
    add_layer_norm,
    add_rms_norm,
    add_rms_norm_linear,
    gated_rms_norm,
    glu,
    layer_norm,
    layer_norm_quant,
    linear,
    linear_rms_norm,
    qk_norm_rope,
    rms_norm,
    rms_norm_linear,
    rms_norm_quant,
    scaled_add,
)

# Their pickles then name this module, and not a private one.
Explanation.__module__ = FusionReport.__module__ = PatchReport.__module__ = QuantizedWeight.__module__ = __name__

__all__ = [
    "Explanation",
    "FusionReport",
    "PatchReport",
    "Quantized",
    "QuantizedWeight",
    "add_layer_norm",
    "add_rms_norm",
    "add_rms_norm_linear",
    "available_backends",
    "comfy",
    "explain",
    "fusions",
    "gated_rms_norm",
    "glu",
    "layer_norm",
    "layer_norm_quant",
    "linear",
    "linear_rms_norm",
    "nn",
    "optimize",
    "patch",
    "qk_norm_rope",
    "rms_norm",
    "rms_norm_linear",
    "rms_norm_quant",
    "scaled_add",
    "unoptimize",
    "unpatch",
    "use_backend",
]
