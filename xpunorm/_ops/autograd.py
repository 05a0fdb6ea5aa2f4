"""The one autograd formula of every norm, on every backend and both routes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _dispatch
from .._backends.base import Tensors
from .._backends.torch import formulas
from .._spec import GRAD_INPUTS, GRAD_OUTPUTS, NORM_INPUTS, GradSpec, NormSpec, row_split
from . import execute, norm_ops, registry, route

# Dividing by the weight magnifies the output's rounding, its subnormals most of all.
_SMALLEST_SAFE_WEIGHT = 2.0**-10
_LARGEST_BIAS_RATIO = 4


def can_rebuild_from_output(spec: NormSpec, inputs: Sequence[Any]) -> bool:
    """Whether the normalised value can be had from the output. This waits for the device."""
    input, _, gate, weight, bias = inputs[:5]
    if gate is not None or input.numel() == 0:
        return False
    if weight is None and bias is None:
        return True
    is_capturing = getattr(getattr(torch, input.device.type, None), "is_current_stream_capturing", None)
    if is_capturing is not None and is_capturing():
        return False
    with torch.no_grad():
        scale = 1.0 if weight is None else (weight.float() + spec.weight_offset).abs()
        shift = 0.0 if bias is None else bias.float().abs()
        # No normalised value exceeds sqrt(width), so below this the output cannot have overflowed.
        peak = scale * row_split(spec, input.shape)[2] ** 0.5 + shift
        limit = min(torch.finfo(dtype).max for dtype in (spec.out_dtype, spec.product_dtype, torch.float32) if dtype)
        safe = (scale >= _SMALLEST_SAFE_WEIGHT) & (scale * _LARGEST_BIAS_RATIO >= shift) & (peak < limit)
        return bool(torch.as_tensor(safe).all())


def wanted_grads(inputs: Sequence[Any], from_output: bool) -> GradSpec:
    input, residual, _, weight, bias, input_bias = inputs[:6]
    # A residual of the input's dtype shares the input's gradient.
    own_residual = residual is not None and residual.requires_grad and residual.dtype != input.dtype
    return GradSpec(
        from_output,
        input.dtype,
        residual.dtype if own_residual else None,
        weight.dtype if weight is not None and weight.requires_grad else None,
        bias.dtype if bias is not None and bias.requires_grad else None,
        input_bias.dtype if input_bias is not None and input_bias.requires_grad else None,
    )


def _save(ctx: Any, spec: NormSpec, backend: str | None, tensors: Sequence[Any], from_output: bool) -> None:
    """What is saved does not depend on the backend: checkpointing may recompute it on another."""
    input, _, gate, weight, bias, _, _, out, residual_out, stats = tensors[:10]
    source = out if from_output else input if spec.sum_dtype is None else residual_out
    ctx.save_for_backward(source, gate, weight, bias if from_output or gate is not None else None, stats)
    ctx.set_materialize_grads(False)
    ctx.norm = spec, wanted_grads(tensors, from_output), backend


def run_backward(
    spec: NormSpec, grads: GradSpec, backend: str | None, inputs: Tensors, grad_stats: Tensor | None = None
) -> Tensors:
    """GRAD_OUTPUTS from GRAD_INPUTS, by whichever route fits."""
    differentiable = torch.is_grad_enabled() or grad_stats is not None
    if not differentiable and (signature := route.plain_signature(inputs)) is not None:
        return execute.backward(spec, grads, inputs, signature, backend)
    results = execute.backward_results(spec, grads, route.by_slot(GRAD_INPUTS, inputs))
    if differentiable or route.is_transformed():
        values = formulas.backward(spec, grads.from_output, *inputs, differentiable=True, grad_stats=grad_stats)
    else:
        values = dict(zip(GRAD_OUTPUTS, norm_ops.norm_backward(*inputs, *spec, *grads, backend), strict=True))
    return [values[slot].to(results[slot][1]) if slot in results else None for slot in GRAD_OUTPUTS]


def _gradients(
    ctx: Any, needs_residual: bool, grad_out: Tensor | None, grad_sum: Tensor | None, grad_stats: Tensor | None
) -> Tensors:
    """For NORM_INPUTS up to input_bias."""
    spec, grads, backend = ctx.norm
    source, gate, weight, bias, stats = ctx.saved_tensors
    if spec.sum_dtype is None:
        grad_sum = None
    if grad_out is None and grad_stats is None:
        if grad_sum is None:
            return [None] * len(GRAD_OUTPUTS)
        # Only the sum was used; autograd casts each gradient to its tensor's dtype.
        row = grad_sum.shape[-1:]
        grad_input_bias = grad_sum.to(stats.dtype).sum_to_size(row) if grads.grad_input_bias else None
        return [grad_sum, grad_sum if needs_residual else None, None, None, None, grad_input_bias]
    if grad_out is None:
        grad_out = torch.zeros_like(source)
    results = run_backward(spec, grads, backend, [grad_out, grad_sum, source, gate, weight, bias, stats], grad_stats)
    if needs_residual and results[1] is None:
        results[1] = results[0]
    return results


class EagerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: tuple[Any, ...], *inputs: Any) -> tuple[Any, Any, Any]:
        prepared, spec, backend, from_output = plan
        tensors = prepared.run([*inputs, None, None, None, None, None, None])
        _save(ctx, spec, backend, tensors, from_output)
        return tensors[execute.OUT], tensors[execute.RESIDUAL_OUT], tensors[execute.STATS] if from_output else None

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        return (None, *_gradients(ctx, ctx.needs_input_grad[2], *grads))


# Function.apply only adds support for torch.func, which the eager route has already ruled out.
apply_eager = super(torch.autograd.Function, EagerNorm).apply


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    tensors, spec, _, ctx.kept_stats, backend = norm_ops.split_forward(inputs)
    ctx.mark_non_differentiable(*output[1 if spec.sum_dtype is None else 2 :])
    _save(ctx, spec, _dispatch.scoped(backend), [*tensors, *output], from_output=False)


def _op_backward(ctx: Any, grad_out: Tensor | None, grad_sum: Tensor | None, *_: Any) -> tuple[Any, ...]:
    registry.require_statistics(ctx)
    grads = _gradients(ctx, ctx.needs_input_grad[NORM_INPUTS.index("residual")], grad_out, grad_sum, None)
    return registry.for_each_argument(ctx, grads)


torch.library.register_autograd("xpunorm::_norm", _op_backward, setup_context=_setup_context, lib=registry.LIBRARY)
