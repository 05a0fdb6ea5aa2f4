"""The backward of both GEMM ops: the vendor's GEMMs around the norm's backward kernel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._backends import matrices
from .._backends.base import Tensors
from .._backends.torch import formulas
from .._backends.torch.backend import without_autocast
from .._spec import GEMM_INPUTS, MAX_WEIGHTS, GemmSpec, GradSpec, NormSpec
from . import autograd, execute, norm_ops, route
from .gemm_execute import BIAS, RESIDUAL_OUT, STATS, WEIGHT, flat


def save(ctx: Any, stage: str, spec: GemmSpec, backend: str | None, tensors: Sequence[Any]) -> None:
    """The normalised input of `rms_norm_linear` is not kept; the backward makes it again."""
    kept = (tensors[RESIDUAL_OUT], tensors[STATS]) if stage == "linear_rms_norm" else (None, None)
    ctx.save_for_backward(tensors[0], tensors[1], *kept, *tensors[WEIGHT:BIAS])
    ctx.set_materialize_grads(False)
    inputs = tensors[: len(GEMM_INPUTS)]
    ctx.gemm = stage, spec, backend, [t.dtype if t is not None and t.requires_grad else None for t in inputs]
    ctx.bias_dims = 0 if tensors[BIAS] is None else tensors[BIAS].ndim


def _normalise(spec: NormSpec, input: Tensor, weight: Tensor | None, backend: str | None) -> Sequence[Any]:
    """The output and the statistics, by whichever route fits."""
    inputs: Tensors = [input, None, None, weight, None, None, None]
    if torch.is_grad_enabled() or route.is_transformed():
        values = formulas.forward(spec, *inputs, with_stats=True)
        return values["out"], values["stats"]
    if (signature := route.plain_signature(inputs)) is None:
        return norm_ops.norm(*inputs, *spec, False, True, backend)[:3:2]
    tensors = execute.prepare_forward(spec, signature, False, True, backend).run(inputs + [None] * 5)
    return tensors[execute.OUT], tensors[execute.STATS]


def _norm_first(saved: Sequence[Any], spec: GemmSpec, backend: str | None, wanted: Tensors, grads: Tensors) -> Tensors:
    input, norm_weight, _, _, *weights = saved
    results: Tensors = [None] * len(GEMM_INPUTS)
    norm_spec = matrices.norm_spec(spec, None, weights[0].dtype)
    normalised, stats = _normalise(norm_spec, input, norm_weight, backend)
    total = None
    for index in range(MAX_WEIGHTS):
        if weights[index] is None or grads[index] is None:
            continue
        grad = flat(grads[index]).to(normalised.dtype)
        if wanted[WEIGHT + index]:
            results[WEIGHT + index] = grad.mT @ flat(normalised)
        if wanted[BIAS + index]:
            results[BIAS + index] = grad.sum(0)
        if wanted[0] or wanted[1]:
            total = grad @ weights[index] if total is None else torch.addmm(total, grad, weights[index])
    del normalised
    if total is not None:
        inputs = [total.view(input.shape), None, input, None, norm_weight, None, stats]
        norm_grads = autograd.run_backward(norm_spec, GradSpec(False, input.dtype, None, wanted[1]), backend, inputs)
        results[0], results[1] = norm_grads[0], norm_grads[3]
    return results


def _norm_last(
    saved: Sequence[Any], spec: GemmSpec, backend: str | None, wanted: Tensors, grads: Tensors, bias_dims: int
) -> Tensors:
    input, norm_weight, total, stats, weight = saved[:5]
    grad_out, grad_sum = grads
    results: Tensors = [None] * len(GEMM_INPUTS)
    if grad_out is None and grad_sum is None:
        return results
    norm_spec = matrices.norm_spec(spec, norm_weight, spec.out_dtype)._replace(sum_dtype=total.dtype)
    per_batch = norm_spec.dims == 2

    def view(tensor: Any) -> Any:
        return tensor.transpose(0, 1) if per_batch and tensor is not None else tensor

    if per_batch:
        stats = _normalise(norm_spec._replace(sum_dtype=None), view(total), norm_weight, backend)[1]
    own_residual = wanted[2] if wanted[2] != weight.dtype else None
    summed_bias = wanted[BIAS] if bias_dims == 1 and not per_batch else None
    grad_spec = GradSpec(False, weight.dtype, own_residual, wanted[1], None, summed_bias)
    grad_out = torch.zeros_like(total) if grad_out is None else grad_out
    inputs = [view(grad_out), view(grad_sum), view(total), None, norm_weight, None, stats]
    grad, grad_residual, _, results[1], _, results[BIAS] = autograd.run_backward(norm_spec, grad_spec, backend, inputs)
    grad = view(grad)

    def scaled(tensor: Tensor, factor: float) -> Tensor:
        return tensor if factor == 1 else tensor * factor

    if wanted[0]:
        results[0] = scaled(grad @ weight, spec.alpha)
    if wanted[2]:
        results[2] = scaled(view(grad_residual) if own_residual else grad, spec.beta)
    if wanted[WEIGHT]:
        results[WEIGHT] = scaled(grad.mT @ input if weight.ndim == 3 else flat(grad).mT @ flat(input), spec.alpha)
    if wanted[BIAS] and not summed_bias:
        results[BIAS] = grad.sum(1 if bias_dims == 2 else (0, 1))
    return results


def gradients(ctx: Any, grad_sum: Tensor | None, grad_outs: Tensors) -> Tensors:
    """For GEMM_INPUTS."""
    stage, spec, backend, wanted = ctx.gemm
    saved = ctx.saved_tensors
    with without_autocast(saved[0].device):
        if stage == "rms_norm_linear":
            return _norm_first(saved, spec, backend, wanted, grad_outs)
        return _norm_last(saved, spec, backend, wanted, [grad_outs[0], grad_sum], ctx.bias_dims)


class EagerGemm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: tuple[Any, ...], *inputs: Any) -> tuple[Any, ...]:
        prepared, stage, spec, backend = plan
        tensors = prepared.run([*inputs, None, None, None, None, None, None])
        save(ctx, stage, spec, backend, tensors)
        return (tensors[RESIDUAL_OUT], None, *tensors[STATS + 1 : STATS + 1 + MAX_WEIGHTS])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        return (None, *gradients(ctx, grads[0], list(grads[2:])))
