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

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._core.spec import Activation as _Activation
from ._core.spec import GluActivation as _GluActivation
from ._core.spec import HeadNorm as _HeadNorm
from ._core.spec import InPlace as _InPlace
from ._core.spec import Rounding as _Rounding
from ._ops.gemm import entry as _gemm
from ._ops.gemm.call import GemmCall as _GemmCall
from ._ops.gemm.norm_linear import norm_linear as _norm_linear
from ._ops.gemm.weights import QuantizedWeight
from ._ops.gemm.weights import Weight as _Weight
from ._ops.norm.call import NormCall as _Call
from ._ops.norm.call import Rotation as _Rotation
from ._ops.norm.entry import norm as _norm
from ._ops.symbolic import is_symbolic as _is_symbolic
from ._ops.symbolic import record as _record
from ._runtime.shortcuts import quick as _quick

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
    "linear_rms_norm",
    "qk_norm_rope",
    "rms_norm",
    "rms_norm_linear",
    "rms_norm_quant",
    "scaled_add",
]

# A tensor, a tuple or None, as the arguments say. A union would make each typed caller check which.
_OneOrSeveral = Any
_TensorOrNone = Any


class Quantized(NamedTuple):
    """`data * scale` is about the norm's result; `amax` is that result's largest magnitude."""

    data: Tensor
    scale: Tensor
    amax: Tensor
    residual_out: Tensor | None


@_quick
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    bias: Tensor | None = None,
    weight_offset: float = 0.0,
    rounding: _Rounding = "once",
    group_size: int | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
    memory_efficient: bool = False,
    out: Tensor | None = None,
    modulation_scale: Tensor | None = None,
    modulation_shift: Tensor | None = None,
    modulation_offset: float = 1.0,
) -> Tensor:
    """`input / sqrt(mean(input^2) + eps) * weight + bias` over the trailing dimensions, as `F.rms_norm`."""
    if _is_symbolic(input, weight):
        return _record(rms_norm, locals())
    shape = tuple(normalized_shape) if isinstance(normalized_shape, list) else normalized_shape
    call = _Call(
        "rms_norm",
        eps,
        weight_offset,
        backend,
        shape,
        rounding,
        group_size,
        out_dtype,
        memory_efficient,
        modulation_offset,
    )
    return _norm(
        call,
        {
            "input": input,
            "weight": weight,
            "bias": bias,
            "modulation_scale": modulation_scale,
            "modulation_shift": modulation_shift,
            "out": out,
        },
    )["out"]


@_quick
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    weight_offset: float = 0.0,
    rounding: _Rounding = "once",
    group_size: int | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
    memory_efficient: bool = False,
    out: Tensor | None = None,
    modulation_scale: Tensor | None = None,
    modulation_shift: Tensor | None = None,
    modulation_offset: float = 1.0,
) -> Tensor:
    """`(input - mean) / sqrt(var + eps) * weight + bias` over the trailing dimensions, as `F.layer_norm`."""
    if _is_symbolic(input, weight):
        return _record(layer_norm, locals())
    shape = tuple(normalized_shape) if isinstance(normalized_shape, list) else normalized_shape
    call = _Call(
        "layer_norm",
        eps,
        weight_offset,
        backend,
        shape,
        rounding,
        group_size,
        out_dtype,
        memory_efficient,
        modulation_offset,
    )
    return _norm(
        call,
        {
            "input": input,
            "weight": weight,
            "bias": bias,
            "modulation_scale": modulation_scale,
            "modulation_shift": modulation_shift,
            "out": out,
        },
    )["out"]


@_quick
def add_rms_norm(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    bias: Tensor | None = None,
    input_bias: Tensor | None = None,
    residual_dtype: torch.dtype | None = None,
    return_residual: bool = True,
    inplace: _InPlace = False,
    weight_offset: float = 0.0,
    rounding: _Rounding = "once",
    group_size: int | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
    memory_efficient: bool = False,
    out: Tensor | None = None,
    modulation_scale: Tensor | None = None,
    modulation_shift: Tensor | None = None,
    modulation_offset: float = 1.0,
    input_scale: Tensor | float | None = None,
) -> _OneOrSeveral:
    """`residual_out = residual + input_scale * (input + input_bias)`, then `out = rms_norm(residual_out)`.

    Returns `(out, residual_out)`, or `out` alone with `return_residual=False`. The sum is rounded to
    `residual_dtype` before the statistics. `inplace=True` overwrites `input` with `out` and `residual`
    with `residual_out`; `inplace="residual"` does only the latter.
    """
    if _is_symbolic(input, weight):
        return _record(add_rms_norm, locals())
    scale, factor = (input_scale, None) if isinstance(input_scale, Tensor) else (None, input_scale)
    call = _Call(
        "add_rms_norm",
        eps,
        weight_offset,
        backend,
        (),
        rounding,
        group_size,
        out_dtype,
        memory_efficient,
        modulation_offset,
        residual_dtype=residual_dtype,
        return_residual=return_residual,
        inplace=inplace,
        input_factor=factor,
    )
    results = _norm(
        call,
        {
            "input": input,
            "residual": residual,
            "weight": weight,
            "bias": bias,
            "input_bias": input_bias,
            "input_scale": scale,
            "modulation_scale": modulation_scale,
            "modulation_shift": modulation_shift,
            "out": out,
        },
    )
    return (results["out"], results["residual_out"]) if return_residual else results["out"]


@_quick
def add_layer_norm(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    input_bias: Tensor | None = None,
    residual_dtype: torch.dtype | None = None,
    return_residual: bool = True,
    inplace: _InPlace = False,
    weight_offset: float = 0.0,
    rounding: _Rounding = "once",
    group_size: int | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
    memory_efficient: bool = False,
    out: Tensor | None = None,
    modulation_scale: Tensor | None = None,
    modulation_shift: Tensor | None = None,
    modulation_offset: float = 1.0,
    input_scale: Tensor | float | None = None,
) -> _OneOrSeveral:
    """As `add_rms_norm`, with `out = layer_norm(residual_out)`."""
    if _is_symbolic(input, weight):
        return _record(add_layer_norm, locals())
    scale, factor = (input_scale, None) if isinstance(input_scale, Tensor) else (None, input_scale)
    call = _Call(
        "add_layer_norm",
        eps,
        weight_offset,
        backend,
        (),
        rounding,
        group_size,
        out_dtype,
        memory_efficient,
        modulation_offset,
        residual_dtype=residual_dtype,
        return_residual=return_residual,
        inplace=inplace,
        input_factor=factor,
    )
    results = _norm(
        call,
        {
            "input": input,
            "residual": residual,
            "weight": weight,
            "bias": bias,
            "input_bias": input_bias,
            "input_scale": scale,
            "modulation_scale": modulation_scale,
            "modulation_shift": modulation_shift,
            "out": out,
        },
    )
    return (results["out"], results["residual_out"]) if return_residual else results["out"]


@_quick
def gated_rms_norm(
    input: Tensor,
    gate: Tensor,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    gate_first: bool = False,
    activation: _Activation = "silu",
    weight_offset: float = 0.0,
    rounding: _Rounding = "once",
    group_size: int | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
    memory_efficient: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """`rms_norm(input) * activation(gate)`, or `rms_norm(input * activation(gate))` with `gate_first`."""
    if _is_symbolic(input, weight):
        return _record(gated_rms_norm, locals())
    call = _Call(
        "gated_rms_norm",
        eps,
        weight_offset,
        backend,
        (),
        rounding,
        group_size,
        out_dtype,
        memory_efficient=memory_efficient,
        gate_first=gate_first,
        activation=activation,
    )
    return _norm(call, {"input": input, "gate": gate, "weight": weight, "out": out})["out"]


@_quick
def glu(
    gate: Tensor,
    up: Tensor,
    *,
    activation: _GluActivation = "silu",
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
) -> Tensor:
    """`activation(gate) * up`, with "silu", "sigmoid", "gelu" or "gelu_tanh"."""
    if _is_symbolic(gate, up):
        return _record(glu, locals())
    call = _Call("glu", None, 0.0, backend, out_dtype=out_dtype, activation=activation)
    return _norm(call, {"input": up, "gate": gate})["out"]


@_quick
def scaled_add(
    input: Tensor,
    residual: Tensor | None,
    input_scale: Tensor | float | None = None,
    *,
    input_bias: Tensor | None = None,
    residual_dtype: torch.dtype | None = None,
    backend: str | None = None,
) -> Tensor:
    """`residual + input_scale * (input + input_bias)`: the sum of `add_rms_norm`, with no norm after it."""
    if _is_symbolic(input, residual):
        return _record(scaled_add, locals())
    scale, factor = (input_scale, None) if isinstance(input_scale, Tensor) else (None, input_scale)
    call = _Call("scaled_add", None, 0.0, backend, residual_dtype=residual_dtype, input_factor=factor)
    return _norm(call, {"input": input, "residual": residual, "input_bias": input_bias, "input_scale": scale})["out"]


@_quick
def qk_norm_rope(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor | None,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float | None = None,
    *,
    norm: _HeadNorm = "head",
    interleaved: bool = False,
    rotary_dim: int | None = None,
    positions: Tensor | None = None,
    weight_offset: float = 0.0,
    rounding: _Rounding = "once",
    out_dtype: torch.dtype | None = None,
    inplace: bool = False,
    backend: str | None = None,
) -> tuple[Tensor, _TensorOrNone]:
    """RMSNorm of q and k, which are (..., heads, head_dim), and then RoPE, in one launch. Returns `(q, k)`.

    `norm` is "head", "all_heads", or None for RoPE alone. A pair (a, b) becomes
    (a * cos_a - b * sin_a, b * cos_b + a * sin_b). Pairs are (i, i + rotary_dim / 2), or (2i, 2i + 1) if
    `interleaved`. The tables broadcast against q and k in all but their width, so (tokens, 1, width) is usual;
    with `positions` they are (max_position, width). With `sin=None`, `cos` holds (..., pairs, 2, 2) matrices.
    """
    if _is_symbolic(q, cos):
        return _record(qk_norm_rope, locals())
    rotation = _Rotation(norm, interleaved, rotary_dim, type(rotary_dim))
    call = _Call(
        "qk_norm_rope", eps, weight_offset, backend, (), rounding, None, out_dtype, inplace=inplace, rotation=rotation
    )
    results = _norm(
        call,
        {
            "input": q,
            "input_k": k,
            "weight": q_weight,
            "weight_k": k_weight,
            "cos": cos,
            "sin": sin,
            "positions": positions,
        },
    )
    return results["out"], results.get("out_k")


def _quantize(call: _Call, arguments: dict[str, Tensor | None]) -> Quantized:
    results, scale = _norm(call, arguments), arguments["scale"]
    return Quantized(
        results["out"], results["row_scale"] if scale is None else scale, results["amax"], results.get("residual_out")
    )


@_quick
def rms_norm_quant(
    input: Tensor,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    dtype: torch.dtype,
    scale: Tensor | None = None,
    residual: Tensor | None = None,
    weight_offset: float = 0.0,
    backend: str | None = None,
    modulation_scale: Tensor | None = None,
    modulation_shift: Tensor | None = None,
    modulation_offset: float = 1.0,
    block_size: int | None = None,
    scale_dtype: torch.dtype = torch.float32,
) -> Quantized:
    """`rms_norm(input + residual) / scale`, saturated to float8_e4m3fn, float8_e5m2 or int8. For inference.

    Without a `scale`, each row, or each run of `block_size` elements, gets the one that takes its largest
    magnitude to the dtype's maximum. `scale_dtype=torch.float8_e8m0fnu` rounds that up to a power of two.
    """
    if _is_symbolic(input, weight):
        return _record(rms_norm_quant, locals())
    call = _Call(
        "rms_norm_quant",
        eps,
        weight_offset,
        backend,
        out_dtype=dtype,
        modulation_offset=modulation_offset,
        block_size=block_size,
        scale_dtype=scale_dtype,
    )
    return _quantize(
        call,
        {
            "input": input,
            "residual": residual,
            "weight": weight,
            "scale": scale,
            "modulation_scale": modulation_scale,
            "modulation_shift": modulation_shift,
        },
    )


@_quick
def layer_norm_quant(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    dtype: torch.dtype,
    scale: Tensor | None = None,
    residual: Tensor | None = None,
    weight_offset: float = 0.0,
    backend: str | None = None,
    modulation_scale: Tensor | None = None,
    modulation_shift: Tensor | None = None,
    modulation_offset: float = 1.0,
    block_size: int | None = None,
    scale_dtype: torch.dtype = torch.float32,
) -> Quantized:
    """As `rms_norm_quant`, of `layer_norm(input + residual)`."""
    if _is_symbolic(input, weight):
        return _record(layer_norm_quant, locals())
    call = _Call(
        "layer_norm_quant",
        eps,
        weight_offset,
        backend,
        out_dtype=dtype,
        modulation_offset=modulation_offset,
        block_size=block_size,
        scale_dtype=scale_dtype,
    )
    return _quantize(
        call,
        {
            "input": input,
            "residual": residual,
            "weight": weight,
            "bias": bias,
            "scale": scale,
            "modulation_scale": modulation_scale,
            "modulation_shift": modulation_shift,
        },
    )


@_quick
def rms_norm_linear(
    input: Tensor,
    norm_weight: Tensor | None,
    weight: _Weight | Sequence[_Weight],
    bias: Tensor | Sequence[Tensor | None] | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
    fuse: bool | None = None,
    backend: str | None = None,
    glu: _GluActivation | None = None,
) -> _OneOrSeveral:
    """`F.linear(rms_norm(input, norm_weight), weight, bias)`. A sequence of weights gives a tuple.

    With an activation as `glu`, and the weights (gate, up), the result is `activation(first) * second`. A weight may
    be a `QuantizedWeight`, or one of torchao's tensors. `fuse=True` runs one fused kernel or raises, `False` runs the
    norm kernel and the vendor's GEMM, and `None` fuses few rows on a GPU, or does as a tuning table says.
    """
    if _is_symbolic(input, norm_weight):
        return _record(rms_norm_linear, locals())
    call = _GemmCall("rms_norm_linear", eps, weight_offset, out_dtype, fuse, backend, glu=glu)
    return _norm_linear(call, {"input": input, "norm_weight": norm_weight}, weight, bias)[0]


@_quick
def add_rms_norm_linear(
    input: Tensor,
    residual: Tensor | None,
    norm_weight: Tensor | None,
    weight: _Weight | Sequence[_Weight],
    bias: Tensor | Sequence[Tensor | None] | None = None,
    eps: float | None = None,
    *,
    glu: _GluActivation | None = None,
    residual_dtype: torch.dtype | None = None,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
    fuse: bool | None = None,
    backend: str | None = None,
) -> tuple[_OneOrSeveral, Tensor]:
    """`sum = input + residual`, rounded as in `add_rms_norm`. Returns `(rms_norm_linear(sum, ...), sum)`."""
    if _is_symbolic(input, norm_weight):
        return _record(add_rms_norm_linear, locals())
    call = _GemmCall(
        "add_rms_norm_linear", eps, weight_offset, out_dtype, fuse, backend, residual_dtype=residual_dtype, glu=glu
    )
    return _norm_linear(call, {"input": input, "norm_weight": norm_weight, "residual": residual}, weight, bias)  # type: ignore[return-value]


@_quick
def linear_rms_norm(
    input: Tensor,
    weight: Tensor,
    norm_weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float | None = None,
    *,
    residual: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    return_residual: bool = False,
    residual_dtype: torch.dtype | None = None,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
    fuse: bool | None = None,
    backend: str | None = None,
) -> _OneOrSeveral:
    """`rms_norm(alpha * input @ weight.mT + bias + beta * residual, norm_weight)`.

    With `return_residual` the sum is rounded to `residual_dtype` before the statistics, and the result
    is `(out, residual_out)`. A weight of shape (L, out, in) takes an input of shape (L, M, in). `fuse`
    is as in `rms_norm_linear`.
    """
    if _is_symbolic(input, weight):
        return _record(linear_rms_norm, locals())
    call = _GemmCall(
        "linear_rms_norm",
        eps,
        weight_offset,
        out_dtype,
        fuse,
        backend,
        alpha=alpha,
        beta=beta,
        residual_dtype=residual_dtype,
        return_residual=return_residual,
    )
    results = _gemm.linear_norm(
        call, {"input": input, "norm_weight": norm_weight, "residual": residual, "weight0": weight, "bias0": bias}
    )
    return (results["out0"], results["residual_out"]) if return_residual else results["out0"]
