"""The norms in differentiable torch ops. Double backward and `torch.func` use these too."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._core.dtypes import QUANTISED_MAX, statistics_dtype
from ..._core.layout import Tensors
from ..._core.spec import GELUS, NormSpec, column_shape, row_split
from ..._schema.operands import BROADCAST, NORM_INPUTS, UP_TO_THE_BIAS, Extent, gradient_name, joined, sides
from . import rotation
from .quantise import quantise

_PEAK, _CUBIC = (2 * math.pi) ** -0.5, 0.044715  # the normal distribution's density at 0, and gelu_tanh's constant
_SATURATED = 39  # beyond this, either GELU's distribution is 0 or 1


def _grouped(spec: NormSpec, tensor: Tensor, real: torch.dtype) -> Tensor:
    """Converts a tensor to `real`, and reshapes it to (..., groups, width)."""
    leading, groups, width = row_split(spec, tensor.shape)
    return tensor.to(real).reshape(*leading, groups, width)


def _rounded(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    return x if dtype is None else x.to(dtype).to(x.dtype)


def _activation(spec: NormSpec, gate: Tensor) -> Tensor:
    if spec.activation in GELUS:
        return F.gelu(gate, approximate=GELUS[spec.activation])
    return F.silu(gate) if spec.activation == "silu" else torch.sigmoid(gate)


def _activation_slope(spec: NormSpec, gate: Tensor) -> Tensor:
    if spec.activation == "gelu":
        return torch.special.ndtr(gate) + gate * _PEAK * torch.exp(gate.square() / -2)
    if spec.activation == "gelu_tanh":
        square = gate.clamp(-_SATURATED, _SATURATED).square()
        level = torch.sigmoid(4 * _PEAK * gate * (1 + _CUBIC * square))
        return level + level * (1 - level) * gate * (4 * _PEAK) * (1 + 3 * _CUBIC * square)
    sigmoid = torch.sigmoid(gate)
    return sigmoid * (1 + gate * (1 - sigmoid)) if spec.activation == "silu" else sigmoid * (1 - sigmoid)


def _statistics(spec: NormSpec, x: Tensor) -> Tensor:
    """Returns each group's rstd. For LayerNorm, its mean and that mean's rounding error follow."""
    if not spec.center:
        return torch.rsqrt(x.square().mean(-1, keepdim=True) + spec.eps)
    mean = x.mean(-1, keepdim=True)
    rest = (x - mean).mean(-1, keepdim=True)
    return torch.cat([torch.rsqrt((x - mean - rest).square().mean(-1, keepdim=True) + spec.eps), mean, rest], -1)


def _normalise(spec: NormSpec, x: Tensor, stats: Tensor) -> Tensor:
    return (x - stats[..., 1:2] - stats[..., 2:3] if spec.center else x) * stats[..., :1]


def _native(spec: NormSpec, source: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor | None:
    """Returns the result of torch's own norm, or None where that cannot express the call."""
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


def _scaled(spec: NormSpec, x: Tensor, tensors: Tensors) -> Tensor:
    """Multiplies by input_scale, whether that is a tensor or a number."""
    if "input_scale" in tensors:
        return x * tensors["input_scale"].to(x.dtype)
    return x if spec.input_factor == 1 else x * spec.input_factor


def _plus(x: Tensor, term: Tensor | None) -> Tensor:
    return x if term is None else x + term.to(x.dtype)


def _modulated(spec: NormSpec, x: Tensor, tensors: Tensors) -> Tensor:
    """Multiplies by the modulation's scale, if there is one. The shift is not added."""
    scale = tensors.get("modulation_scale")
    return x if scale is None else x * (scale.to(x.dtype) + spec.modulation_offset)


def _weight(spec: NormSpec, weight: Tensor, like: Tensor) -> Tensor:
    return weight.to(like.dtype).reshape(like.shape[-spec.dims :]) + spec.weight_offset


def _forward(spec: NormSpec, tensors: Tensors, with_stats: bool) -> Tensors:
    input, gate, weight, bias = tensors["input"], tensors.get("gate"), tensors.get("weight"), tensors.get("bias")
    real = statistics_dtype([spec.out_dtype, spec.sum_dtype, *(tensor.dtype for tensor in tensors.values())])
    results: Tensors = {}
    source = input
    if spec.sum_dtype is not None or not spec.normalise:
        source = _plus(
            _scaled(spec, _plus(input.to(real), tensors.get("input_bias")), tensors), tensors.get("residual")
        )
    if spec.sum_dtype is not None:
        source = results["residual_out"] = source.to(spec.sum_dtype, copy=source is input)

    ends_with_norm = spec.normalise and all(name in UP_TO_THE_BIAS for name in tensors)
    if ends_with_norm and (out := _native(spec, source, weight, bias)) is not None:
        if with_stats:
            results["stats"] = _statistics(spec, _grouped(spec, source, real))
        return results | {"out": out}

    y = source.to(real)
    if spec.normalise:
        x = _grouped(spec, y, real)
        if gate is not None and spec.gate_first:
            x = x * _activation(spec, _grouped(spec, gate, real))
        results["stats"] = _statistics(spec, x)
        y = _rounded(_normalise(spec, x, results["stats"]), spec.normalised_dtype).reshape(input.shape)
    if weight is not None:
        y = _rounded(y * _weight(spec, weight, y), spec.product_dtype)
    y = _plus(y, bias)
    if gate is not None and not spec.gate_first:
        y = y * _activation(spec, gate.to(real))
    y = _plus(_modulated(spec, y, tensors), tensors.get("modulation_shift"))
    if spec.rotary_dim:
        y = rotation.rotate(spec, y, tensors)
    if spec.out_dtype in QUANTISED_MAX:
        return results | quantise(spec, y, tensors.get("scale"))
    return results | {"out": y.to(spec.out_dtype, copy=y is input)}


def forward(spec: NormSpec, tensors: Tensors, *, with_stats: bool) -> Tensors:
    """Computes NORM_RESULTS from NORM_INPUTS."""
    return joined([_forward(spec, side, with_stats) for side in sides(tensors)])


def _through_norm(
    spec: NormSpec, g: Tensor, tensors: Tensors, differentiable: bool, grad_stats: Tensor | None
) -> tuple[Tensor, Tensors]:
    """Returns the source's gradient, and those of the operands between it and the result, as terms to be summed."""
    real, shape = g.dtype, g.shape
    grouped = {name: _grouped(spec, tensors[name], real) for name in ("source", "gate", "bias") if name in tensors}
    x, gate, b = grouped["source"], grouped.get("gate"), grouped.get("bias", 0.0)
    w = _grouped(spec, _weight(spec, tensors["weight"], g), real) if "weight" in tensors else 1.0
    stats, terms = tensors["stats"], {}

    if spec.from_output:
        xhat = (x - b) / w
    else:
        gated = x * _activation(spec, gate) if gate is not None and spec.gate_first else x
        stats = _statistics(spec, gated) if differentiable else stats
        xhat = _normalise(spec, gated, stats)
    if "modulation_shift" in tensors:
        terms["modulation_shift"] = g
    if "modulation_scale" in tensors:
        terms["modulation_scale"] = g * (xhat * w + b).reshape(shape)
    g = _grouped(spec, _modulated(spec, g, tensors), real)
    if gate is not None and not spec.gate_first:
        terms["gate"] = g * (xhat * w + b) * _activation_slope(spec, gate)
        g = g * _activation(spec, gate)
    terms |= {"weight": g * xhat, "bias": g}

    g, rstd = g * w, stats[..., :1]
    dx = g - xhat * (g * xhat).mean(-1, keepdim=True)
    dx = (dx - g.mean(-1, keepdim=True) if spec.center else dx) * rstd
    if grad_stats is not None:
        dx = dx - grad_stats[..., :1] * rstd.square() * xhat / xhat.shape[-1]
    if "grad_residual_out" in tensors:
        dx = dx + _grouped(spec, tensors["grad_residual_out"], real)
    if gate is not None and spec.gate_first:
        terms["gate"] = dx * x * _activation_slope(spec, gate)
        dx = dx * _activation(spec, gate)
    return dx.reshape(shape), {name: each.reshape(shape) for name, each in terms.items()}


def _backward(spec: NormSpec, tensors: Tensors, differentiable: bool, grad_stats: Tensor | None) -> Tensors:
    g = tensors["grad_out"].to(statistics_dtype([tensor.dtype for tensor in tensors.values()]))
    terms: Tensors = {}
    if spec.rotary_dim:
        g = rotation.rotate(spec, g, tensors, transposed=True)
    if spec.normalise:
        g, terms = _through_norm(spec, g, tensors, differentiable, grad_stats)
    elif (gate := tensors.get("gate")) is not None:
        terms["gate"] = g * tensors["source"].to(g.dtype) * _activation_slope(spec, gate.to(g.dtype))
        g = g * _activation(spec, gate.to(g.dtype))
    if "input" in tensors:
        terms["input_scale"] = g * _plus(tensors["input"].to(g.dtype), tensors.get("input_bias"))
    dx = _scaled(spec, g, tensors)

    def summed(name: str, each: Tensor) -> Tensor:
        if NORM_INPUTS[name].extent is not Extent.COLUMN:
            return each.sum_to_size(tensors[name].shape) if name in BROADCAST else each
        each = _grouped(spec, each, each.dtype)
        return each.sum_to_size(each.shape[-2:]).reshape(column_shape(spec, g.shape))

    terms |= {"input": dx, "residual": g} | ({} if spec.rotary_dim else {"input_bias": dx})
    return {gradient_name(name): summed(name, each) for name, each in terms.items()}


def backward(
    spec: NormSpec, tensors: Tensors, *, differentiable: bool = False, grad_stats: Tensor | None = None
) -> Tensors:
    """Returns every gradient but the tables', in the statistics dtype, from BACKWARD_INPUTS.

    To be differentiable, the statistics are taken again from `source`. From the output that cannot
    be done, so there rstd is an output of the forward, and `grad_stats` is its gradient.
    """
    return joined([_backward(spec, side, differentiable, grad_stats) for side in sides(tensors)])


def table_gradients(spec: NormSpec, tensors: Tensors) -> Tensors:
    """Computes the gradients of cos and sin, in the statistics dtype, from BACKWARD_INPUTS."""
    real, totals = statistics_dtype([tensor.dtype for tensor in tensors.values()]), dict[str, Tensor]()
    for side in sides(tensors):
        rotated = side["source"].to(real)
        if spec.normalise:
            x = _grouped(spec, rotated, real)
            rotated = _normalise(spec, x, _statistics(spec, x)).reshape(rotated.shape)
        if "weight" in side:
            rotated = rotated * _weight(spec, side["weight"], rotated)
        for name, grad in rotation.table_gradients(spec, rotated, side["grad_out"].to(real), side).items():
            totals[gradient_name(name)] = _plus(grad, totals.get(gradient_name(name)))
    return totals
