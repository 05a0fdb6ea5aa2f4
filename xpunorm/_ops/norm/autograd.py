"""The one autograd formula of every norm, on every backend and both routes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, cast

import torch
from torch import Tensor

from ... import _compat
from ..._backends.torch import formulas
from ..._core.layout import Tensors
from ..._core.spec import NormSpec, row_split
from ..._runtime import cache, memory, selection, shortcuts
from ..._schema.operands import NORM_INPUTS, NORM_RESULTS, Gradient, Saved, gradient_name, joined, sides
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
_ALWAYS_WRITTEN, _AS_INPUT, _IN_TORCH = (
    {name for name, each in NORM_INPUTS.items() if each.gradient is kind}
    for kind in (Gradient.ALWAYS, Gradient.AS_INPUT, Gradient.IN_TORCH)
)
_OF_THE_SUM = ("input", "input_bias", "input_scale")
_NOT_FROM_OUTPUT = {"gate", "modulation_scale", "modulation_shift"}


def can_rebuild_from_output(spec: NormSpec, tensors: Tensors) -> bool:
    """Whether the normalised value can be had from the output. This waits for the device."""
    input, weight, bias = tensors["input"], tensors.get("weight"), tensors.get("bias")
    if not _NOT_FROM_OUTPUT.isdisjoint(tensors) or input.numel() == 0:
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
    saved: dict[str, str]  # the names of those tensors, and the names that they had in the forward
    inputs: dict[str, str | None]  # in order, each with the name of its gradient if it needs one
    incoming: tuple[str, ...]  # the outputs' gradients. The statistics, the last, need not have been returned


_Gradients = Sequence[Tensor | None]
_Backward = Callable[[Sequence[Tensor], _Gradients], _Gradients]  # from the saved tensors and the outputs' gradients


class _Context(registry.Context, Protocol):
    kept: _Kept
    gradients: _Backward  # on the eager route
    needs_input_grad: tuple[bool, ...]


def _passes_through(spec: NormSpec, name: str, tensor: Tensor, tensors: Tensors) -> bool:
    """Whether the operand's gradient is one that there is anyway: the input's, or the result's."""
    input = tensors["input"]
    if name in _AS_INPUT:
        return not spec.normalise or (tensor.dtype == input.dtype and not _is_scaled(spec, tensors))
    return name == "modulation_shift" and tensor.shape == input.shape


def _is_scaled(spec: NormSpec, tensors: Tensors) -> bool:
    return spec.input_factor != 1 or "input_scale" in tensors


def _to_keep(spec: NormSpec, backend: str | None, tensors: Tensors, results: Tensors, from_output: bool) -> _Kept:
    """What is saved does not depend on the backend: checkpointing may recompute it on another."""
    inputs = {name: _GRADIENT_NAMES[name] if tensor.requires_grad else None for name, tensor in tensors.items()}
    wanted = {
        _GRADIENT_NAMES[name]: tensor.dtype
        for name, tensor in tensors.items()
        if name in _ALWAYS_WRITTEN
        or (inputs[name] and name not in _IN_TORCH and not _passes_through(spec, name, tensor, tensors))
    }
    remade = from_output or "gate" in tensors or "grad_modulation_scale" in wanted
    to_save = _SAVED_WITH_OUTPUT if remade else _ALWAYS_SAVED
    if "grad_input_scale" in wanted:
        to_save = to_save | _SAVED[Saved.WITH_SCALE]
    if "grad_modulation_shift" in wanted:
        to_save = to_save | _SAVED[Saved.FOR_SHAPE]

    saved = {}
    if spec.normalise or "gate" in tensors or inputs.get("cos") or inputs.get("sin"):
        saved["source"] = "out" if from_output else "input" if spec.sum_dtype is None else "residual_out"
        if "input_k" in tensors:
            saved["source_k"] = "input_k"
    saved |= {name: name for name in tensors if name in to_save}
    saved |= {name: name for name in ("stats", "stats_k") if name in results}
    incoming = tuple(_GRADIENT_NAMES[name] for name in results)
    return _Kept(Backward(spec, tuple(wanted.items()), from_output), backend, saved, inputs, incoming)


def _save(ctx: _Context, kept: _Kept, tensors: Tensors) -> None:
    """`tensors` has the results too."""
    ctx.save_for_backward(*map(tensors.__getitem__, kept.saved.values()))
    ctx.set_materialize_grads(False)
    ctx.kept = kept


def run_backward(
    backward: Backward, tensors: Tensors, backend: str | None, grad_stats: Tensor | None = None
) -> Tensors:
    """The wanted gradients from BACKWARD_INPUTS, by whichever route fits."""
    differentiable = torch.is_grad_enabled() or grad_stats is not None
    plain = route.plain(tensors) is not None and not tensors["grad_out"].is_meta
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


def _of_the_sum(kept: _Kept, grad_sum: Tensor, saved: Tensors) -> Tensors:
    """Where no norm's result was used. Autograd casts each gradient to its tensor's dtype."""
    spec, wanted = kept.backward.spec, dict(kept.backward.wanted)
    results = {"grad_input": grad_sum, "grad_residual": grad_sum}
    if _is_scaled(spec, saved) or (not spec.normalise and "grad_input_bias" in wanted):
        own = tuple((gradient, wanted[gradient]) for gradient in map(gradient_name, _OF_THE_SUM) if gradient in wanted)
        alone = Backward(NormSpec(0.0, grad_sum.dtype, normalise=False, input_factor=spec.input_factor), own)
        tensors = {"grad_out": grad_sum} | {name: saved[name] for name in _OF_THE_SUM if name in saved}
        return results | run_backward(alone, tensors, kept.backend)
    if "grad_input_bias" in wanted:
        results["grad_input_bias"] = grad_sum.to(saved["stats"].dtype).sum_to_size(grad_sum.shape[-1:])
    return results


def _of_a_rotation(kept: _Kept, tensors: Tensors) -> Tensors:
    """Of those sides whose results were used."""
    each_side, each_wanted = sides(tensors), sides(dict(kept.backward.wanted))
    used = [at for at, side in enumerate(each_side) if "grad_out" in side]
    tensors = joined([{"grad_out": each_side[at]["grad_out"]} | each_side[at] for at in used])
    backward = kept.backward._replace(wanted=tuple(joined([each_wanted[at] for at in used]).items()))
    results = run_backward(backward, tensors, kept.backend)
    results = joined([{}, results]) if used == [1] else results
    if kept.inputs["cos"] or kept.inputs.get("sin"):
        # Under a dispatch mode, torch cannot add a number to one of its zero tensors.
        real = {name: each.clone() if _compat.is_zero_tensor(each) else each for name, each in tensors.items()}
        results |= formulas.table_gradients(backward.spec, real)
    return results


def _gradients(kept: _Kept, saved_tensors: Sequence[Tensor], grad_outputs: _Gradients) -> list[Tensor | None]:
    """For each input, from those of the outputs."""
    backward, backend, saved_names, inputs, incoming_names = kept
    saved = dict(zip(saved_names, saved_tensors, strict=True))
    incoming = {name: grad for name, grad in zip(incoming_names, grad_outputs, strict=False) if grad is not None}
    if (grad_stats := incoming.pop("grad_stats", None)) is not None and "grad_out" not in incoming:
        incoming = {"grad_out": torch.zeros_like(saved["source"])} | incoming
    if not incoming:
        return [None] * len(inputs)
    if backward.spec.rotary_dim:
        results = _of_a_rotation(kept, incoming | saved)
    elif "grad_out" in incoming and "source" in saved:
        results = run_backward(backward, incoming | saved, backend, grad_stats)
        results.setdefault("grad_residual", results["grad_input"])
        results.setdefault("grad_modulation_shift", incoming["grad_out"])
    else:
        results = _of_the_sum(kept, next(iter(incoming.values())), saved)
    return list(map(results.get, inputs.values()))  # type: ignore[arg-type]


def _with_shortcuts(kept: _Kept) -> _Backward:
    def gradients(saved: Sequence[Tensor], grads: _Gradients) -> _Gradients:
        return None, *_gradients(kept, saved, grads)  # the first input is the plan

    return shortcuts.quick(gradients)


_Plan = tuple[cache.Found, Tensors, str | None, bool]  # the program, its tensors, the backend, and from_output


class EagerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, plan: _Plan, *_: Tensor) -> tuple[Tensor, ...]:
        (prepared, sizes), tensors, backend, from_output = plan
        results = prepared.run(tensors, sizes)
        shift = tensors.get("modulation_shift")
        alike = (from_output, ctx.needs_input_grad, shift is None or shift.shape == tensors["input"].shape)
        if alike not in prepared.notes:
            kept = _to_keep(cast(NormSpec, prepared.program.problem.spec), backend, tensors, results, from_output)
            prepared.notes[alike] = kept, _with_shortcuts(kept)
        kept, ctx.gradients = prepared.notes[alike]
        _save(ctx, kept, tensors | results)
        # From the output, rstd cannot be taken again, so a double backward needs it to be a result.
        if not from_output:
            results.pop("stats", None)
            results.pop("stats_k", None)
        return tuple(results.values())

    @staticmethod
    def backward(ctx: _Context, *grads: Tensor | None) -> _Gradients:
        return ctx.gradients(ctx.saved_tensors, grads)


_apply = _compat.bare_apply(EagerNorm)  # the eager route has ruled out torch.func


def run_eagerly(found: cache.Found, tensors: Tensors, backend: str | None, memory_efficient: bool) -> Tensors:
    """A forward whose results have gradients."""
    problem = found[0].program.problem
    from_output = memory_efficient and can_rebuild_from_output(cast(NormSpec, problem.spec), tensors)
    return dict(zip(problem.results, _apply((found, tensors, backend, from_output), *tensors.values())))  # noqa: B905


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
        _save(ctx, _to_keep(forward.spec, backend, tensors, results, from_output=False), tensors | results)


def _traced_backward(ctx: _Context, grads: list[Tensor | None]) -> tuple[list[Tensor | None], None]:
    registry.require_trainable(ctx)
    return _gradients(ctx.kept, ctx.saved_tensors, grads), None


torch.library.register_autograd(
    "xpunorm::traced_norm", _traced_backward, setup_context=_setup_context, lib=registry.LIBRARY
)
