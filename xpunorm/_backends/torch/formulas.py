"""The norms in differentiable torch ops. Double backward and `torch.func` use these too."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._core.dtypes import QUANTISED_MAX, statistics_dtype
from ..._core.layout import Tensors
from ..._core.spec import NormSpec, row_split


def _grouped(spec: NormSpec, tensor: Tensor, real: torch.dtype) -> Tensor:
    """As (..., groups, width)."""
    leading, groups, width = row_split(spec, tensor.shape)
    return tensor.to(real).reshape(*leading, groups, width)


def _rounded(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    return x if dtype is None else x.to(dtype).to(x.dtype)


def _activation(spec: NormSpec, gate: Tensor) -> Tensor:
    return F.silu(gate) if spec.silu else torch.sigmoid(gate)


def _activation_slope(spec: NormSpec, gate: Tensor) -> Tensor:
    sigmoid = torch.sigmoid(gate)
    return sigmoid * (1 + gate * (1 - sigmoid)) if spec.silu else sigmoid * (1 - sigmoid)


def _statistics(spec: NormSpec, x: Tensor) -> Tensor:
    """rstd; with centring, then the mean and what remains of it after rounding."""
    if not spec.center:
        return torch.rsqrt(x.square().mean(-1, keepdim=True) + spec.eps)
    mean = x.mean(-1, keepdim=True)
    rest = (x - mean).mean(-1, keepdim=True)
    return torch.cat([torch.rsqrt((x - mean - rest).square().mean(-1, keepdim=True) + spec.eps), mean, rest], -1)


def _normalise(spec: NormSpec, x: Tensor, stats: Tensor) -> Tensor:
    return (x - stats[..., 1:2] - stats[..., 2:3] if spec.center else x) * stats[..., :1]


def _native(spec: NormSpec, source: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor | None:
    """torch's own norm, where it can express the call."""
    if spec.group_size or spec.normalised_dtype or spec.out_dtype != source.dtype or source.numel() == 0:
        return None
    if (spec.weight_offset and weight is not None) or (bias is not None and not spec.center):
        return None
    dtypes = {parameter.dtype for parameter in (weight, bias) if parameter is not None}
    row = list(source.shape[-spec.dims :])
    if not spec.center:  # the ONNX exporter that traces does not know torch's RMSNorm
        usable = dtypes <= {source.dtype} and not torch.jit.is_tracing()
        return F.rms_norm(source, row, weight, spec.eps) if usable else None
    mixed_on_cpu = source.device.type == "cpu" and source.dtype.itemsize == 2 and dtypes == {torch.float32}
    return F.layer_norm(source, row, weight, bias, spec.eps) if dtypes <= {source.dtype} or mixed_on_cpu else None


def _quantise(spec: NormSpec, y: Tensor, scale: Tensor | None) -> Tensors:
    y, limit = y.float(), QUANTISED_MAX[spec.out_dtype]
    largest = y.abs().amax(-1, keepdim=True) if y.shape[-1] else y.new_zeros(*y.shape[:-1], 1)
    results = {"amax": largest.amax() if largest.numel() else y.new_zeros(())}
    if scale is None:
        smallest = torch.finfo(torch.float32).tiny
        scale = results["row_scale"] = torch.where(largest == 0, 1.0, (largest / limit).clamp(min=smallest))
    else:
        scale = scale.reshape(())
    y = y / scale
    y = y.nan_to_num(0.0).round().clamp(-128, limit) if spec.out_dtype == torch.int8 else y.clamp(-limit, limit)
    return results | {"out": y.to(spec.out_dtype)}


def forward(spec: NormSpec, tensors: Tensors, *, with_stats: bool) -> Tensors:
    """From NORM_INPUTS."""
    input, gate, weight, bias = tensors["input"], tensors.get("gate"), tensors.get("weight"), tensors.get("bias")
    real = statistics_dtype([spec.out_dtype, spec.sum_dtype, *(tensor.dtype for tensor in tensors.values())])
    results: Tensors = {}
    source = input
    if spec.sum_dtype is not None:
        total = input.to(real)
        for term in (tensors.get("input_bias"), tensors.get("residual")):
            total = total if term is None else total + term.to(real)
        source = results["residual_out"] = total.to(spec.sum_dtype, copy=total is input)

    if gate is None and (out := _native(spec, source, weight, bias)) is not None:
        if with_stats:
            results["stats"] = _statistics(spec, _grouped(spec, source, real))
        return results | {"out": out}

    x = _grouped(spec, source, real)
    if gate is not None and spec.gate_first:
        x = x * _activation(spec, _grouped(spec, gate, real))
    results["stats"] = _statistics(spec, x)
    y = _rounded(_normalise(spec, x, results["stats"]), spec.normalised_dtype).reshape(input.shape)
    if weight is not None:
        y = _rounded(y * (weight.to(real) + spec.weight_offset), spec.product_dtype)
    if bias is not None:
        y = y + bias.to(real)
    if gate is not None and not spec.gate_first:
        y = y * _activation(spec, gate.to(real))
    if spec.out_dtype in QUANTISED_MAX:
        return results | _quantise(spec, y, tensors.get("scale"))
    return results | {"out": y.to(spec.out_dtype)}


def backward(
    spec: NormSpec,
    tensors: Tensors,
    *,
    from_output: bool,
    differentiable: bool = False,
    grad_stats: Tensor | None = None,
) -> Tensors:
    """Every gradient, in the statistics dtype, from BACKWARD_INPUTS.

    To be differentiable, the statistics are taken again from `source`. From the output that cannot
    be done, so there rstd is an output of the forward, and `grad_stats` is its gradient.
    """
    source, stats = tensors["source"], tensors["stats"]
    grouped = {name: _grouped(spec, tensor, stats.dtype) for name, tensor in tensors.items() if name != "stats"}
    x, g, gate = grouped["source"], grouped["grad_out"], grouped.get("gate")
    w = grouped["weight"] + spec.weight_offset if "weight" in grouped else 1.0
    b = grouped.get("bias", 0.0)
    grads: Tensors = {}

    if from_output:
        xhat = (x - b) / w
    else:
        gated = x * _activation(spec, gate) if gate is not None and spec.gate_first else x
        stats = _statistics(spec, gated) if differentiable else stats
        xhat = _normalise(spec, gated, stats)
    if gate is not None and not spec.gate_first:
        grads["grad_gate"] = g * (xhat * w + b) * _activation_slope(spec, gate)
        g = g * _activation(spec, gate)
    per_row = {"grad_weight": g * xhat, "grad_bias": g}

    g, rstd = g * w, stats[..., :1]
    dx = g - xhat * (g * xhat).mean(-1, keepdim=True)
    dx = (dx - g.mean(-1, keepdim=True) if spec.center else dx) * rstd
    if grad_stats is not None:
        dx = dx - grad_stats[..., :1] * rstd.square() * xhat / xhat.shape[-1]
    if "grad_residual_out" in grouped:
        dx = dx + grouped["grad_residual_out"]
    if gate is not None and spec.gate_first:
        grads["grad_gate"] = dx * x * _activation_slope(spec, gate)
        dx = dx * _activation(spec, gate)

    grads = {
        name: grad.reshape(source.shape) for name, grad in (grads | {"grad_input": dx, "grad_residual": dx}).items()
    }
    row = source.shape[-spec.dims :]
    for name, terms in (per_row | {"grad_input_bias": dx}).items():
        grads[name] = terms.sum_to_size(terms.shape[-2:]).reshape(row)
    return grads
