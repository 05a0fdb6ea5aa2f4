"""The public functions. docs/api.md gives the formulas and the contract.

Options that several functions share:
    weight_offset: scale by `weight + weight_offset`, added in the statistics dtype.
    rounding: "once" rounds only the result. "llama" also rounds the normalised value, and its
        product with the weight, as Llama's reference code does.
    group_size: take statistics over each run of this many elements of the row.
    out_dtype: the result's dtype.
    out: write the result into this tensor. Refused where a gradient is needed.
    memory_efficient: where it is safe, keep the output for the backward instead of the input.
    modulation_scale, modulation_shift, modulation_offset: the result becomes
        `norm * (modulation_scale + modulation_offset) + modulation_shift`. Both tensors broadcast to the input.
    input_scale: a number, or a tensor that broadcasts to the input, which multiplies that before the residual is added.
    backend: "sycl", "triton" or "torch". A named backend runs or raises; it never falls back.
"""

from .._ops.gemm.weights import QuantizedWeight
from ._gemms import add_rms_norm_linear, linear, linear_rms_norm, rms_norm_linear
from ._norms import add_layer_norm, add_rms_norm, gated_rms_norm, layer_norm, rms_norm
from ._quantised import Quantized, layer_norm_quant, rms_norm_quant
from ._steps import glu, qk_norm_rope, scaled_add

Quantized.__module__ = __name__  # which its pickles then name

__all__ = [
    "Quantized",
    "QuantizedWeight",
    "add_layer_norm",
    "add_rms_norm",
    "add_rms_norm_linear",
    "gated_rms_norm",
    "glu",
    "layer_norm",
    "layer_norm_quant",
    "linear",
    "linear_rms_norm",
    "qk_norm_rope",
    "rms_norm",
    "rms_norm_linear",
    "rms_norm_quant",
    "scaled_add",
]
