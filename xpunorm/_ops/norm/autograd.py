"""The one autograd formula of every norm, on every backend and both routes."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, cast

import torch
from torch import Tensor

from ... import _compat
from ..._backends.torch import formulas
from ..._core.layout import Tensors
from ..._core.spec import NormSpec, row_split
from ..._runtime import cache, memory, selection
from ..._schema.operands import NORM_INPUTS, NORM_RESULTS, Gradient, Saved, gradient_name
from .. import registry, route
from . import programs, traced, validate
from .shapes import Backward, result_names

# Dividing by the weight magnifies the output's rounding, its subnormals most of all.
_SMALLEST_SAFE_WEIGHT = 2.0**-10
_LARGEST_BIAS_RATIO = 4

_GRADIENT_NAMES = {name: gradient_name(name) for name in NORM_INPUTS | NORM_RESULTS}
# As sets of names, which are quicker to ask than the table.
_SAVED = {kind: {name for name, each in NORM_INPUTS.items() if each.saved is kind} for kind in Saved}
_ALWAYS_SAVED, _SAVED_WITH_OUTPUT = _SAVED[Saved.ALWAYS], _SAVED[Saved.ALWAYS] | _SAVED[Saved.WITH_OUTPUT]
_ALWAYS_WRITTEN, _AS_INPUT = (
    {name for name, each in NORM_INPUTS.items() if each.gradient is kind}
    for kind in (Gradient.ALWAYS, Gradient.AS_INPUT)
)


def can_rebuild_from_output(spec: NormSpec, tensors: Tensors) -> bool:
    """Whether the normalised value can be had from the output. This waits for the device."""
    input, weight, bias = tensors["input"], tensors.get("weight"), tensors.get("bias")
    if "gate" in tensors or input.numel() == 0:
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


class _Kept(NamedTuple):
    """What a forward leaves for its backward, beside the saved tensors."""

    backward: Backward
    backend: str | None
    saved: tuple[str, ...]  # the names of those tensors
    inputs: dict[str, bool]  # in order, with whether each needs a gradient
    outputs: tuple[str, ...]  # stats, which is the last, need not have been returned


class _Context(registry.Context, Protocol):
    kept: _Kept


def _save(
    ctx: _Context, spec: NormSpec, backend: str | None, tensors: Tensors, results: Tensors, from_output: bool
) -> None:
    """What is saved does not depend on the backend: checkpointing may recompute it on another."""
    input, to_save = tensors["input"], _SAVED_WITH_OUTPUT if from_output or "gate" in tensors else _ALWAYS_SAVED
    saved = {"source": results["out"] if from_output else input if spec.sum_dtype is None else results["residual_out"]}
    wanted, inputs = [], {}
    for name, tensor in tensors.items():
        if name in to_save:
            saved[name] = tensor
        inputs[name] = needed = tensor.requires_grad
        if name in _ALWAYS_WRITTEN or (needed and not (name in _AS_INPUT and tensor.dtype == input.dtype)):
            wanted.append((_GRADIENT_NAMES[name], tensor.dtype))
    saved["stats"] = results["stats"]
    ctx.save_for_backward(*saved.values())
    ctx.set_materialize_grads(False)
    ctx.kept = _Kept(Backward(spec, tuple(wanted), from_output), backend, tuple(saved), inputs, tuple(results))


def run_backward(
    backward: Backward, tensors: Tensors, backend: str | None, grad_stats: Tensor | None = None
) -> Tensors:
    """The wanted gradients from BACKWARD_INPUTS, by whichever route fits."""
    differentiable = torch.is_grad_enabled() or grad_stats is not None
    plain = route.plain(tensors) is not None and not tensors["source"].is_meta
    if plain and not differentiable:
        return programs.run_backward(backward, tensors, backend)
    if not differentiable and not _compat.is_transformed():
        return traced.norm_backward(backward, tensors, backend)
    validate.backward(backward, tensors)
    if plain:
        memory.make_readable(tensors)
    spec, wanted, from_output = backward
    values = formulas.backward(spec, tensors, from_output=from_output, differentiable=True, grad_stats=grad_stats)
    return {name: values[name].to(dtype) for name, dtype in wanted}


def _gradients(ctx: _Context, grad_outputs: Sequence[Tensor | None]) -> list[Tensor | None]:
    """For each input, from those of the outputs."""
    backward, backend, saved_names, inputs, outputs = ctx.kept
    saved = dict(zip(saved_names, ctx.saved_tensors, strict=True))
    incoming = {
        _GRADIENT_NAMES[name]: grad for name, grad in zip(outputs, grad_outputs, strict=False) if grad is not None
    }
    grad_stats = incoming.pop("grad_stats", None)
    if "grad_out" in incoming:
        results = run_backward(backward, incoming | saved, backend, grad_stats)
    elif grad_stats is not None:
        results = run_backward(
            backward, {"grad_out": torch.zeros_like(saved["source"])} | incoming | saved, backend, grad_stats
        )
    elif (grad_sum := incoming.get("grad_residual_out")) is not None:
        # Only the sum was used; autograd casts each gradient to its tensor's dtype.
        results = {"grad_input": grad_sum}
        if inputs.get("input_bias"):
            results["grad_input_bias"] = grad_sum.to(saved["stats"].dtype).sum_to_size(grad_sum.shape[-1:])
    else:
        return [None] * len(inputs)
    results.setdefault("grad_residual", results["grad_input"])
    return [results.get(_GRADIENT_NAMES[name]) if needed else None for name, needed in inputs.items()]


_Plan = tuple[cache.Found, Tensors, str | None, bool]  # the program, its tensors, the backend, and from_output


class EagerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, plan: _Plan, *_: Tensor) -> tuple[Tensor, ...]:
        (prepared, sizes), tensors, backend, from_output = plan
        results = prepared.run(tensors, sizes)
        _save(ctx, cast(NormSpec, prepared.program.problem.spec), backend, tensors, results, from_output)
        # From the output, rstd cannot be taken again, so a double backward needs it to be a result.
        if not from_output:
            del results["stats"]
        return tuple(results.values())

    @staticmethod
    def backward(ctx: _Context, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *_gradients(ctx, grads)


_apply = _compat.bare_apply(EagerNorm)  # the eager route has ruled out torch.func


def run_eagerly(found: cache.Found, tensors: Tensors, backend: str | None, memory_efficient: bool) -> Tensors:
    """A forward whose results have gradients."""
    problem = found[0].program.problem
    from_output = memory_efficient and can_rebuild_from_output(cast(NormSpec, problem.spec), tensors)
    return dict(zip(problem.results, _apply((found, tensors, backend, from_output), *tensors.values()), strict=False))


def _setup_context(
    ctx: _Context,
    inputs: tuple[list[Tensor], str],
    keyword_only_inputs: dict[str, registry.Keyword],
    output: list[Tensor],
) -> None:
    options, tensors = dict(keyword_only_inputs), registry.named(*inputs)
    backend = selection.scoped(options.pop("backend"))
    forward = traced.forward_of(**options)
    results = dict(zip(result_names(forward, tensors), output, strict=True))
    ctx.mark_non_differentiable(*(t for name, t in results.items() if NORM_RESULTS[name].gradient is Gradient.NONE))
    ctx.trainable = forward.keep_stats
    if forward.keep_stats:
        _save(ctx, forward.spec, backend, tensors, results, from_output=False)


def _traced_backward(ctx: _Context, grads: list[Tensor | None]) -> tuple[list[Tensor | None], None]:
    registry.require_trainable(ctx)
    return _gradients(ctx, grads), None


torch.library.register_autograd(
    "xpunorm::traced_norm", _traced_backward, setup_context=_setup_context, lib=registry.LIBRARY
)
