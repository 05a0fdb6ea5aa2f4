"""Joins a family's backward to torch's autograd, in the same way for the eager route and the traced op."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._core.layout import Tensors
from .._runtime import cache, shortcuts
from .._schema.operands import gradient_name
from .family import Family, Kept

Context = Any  # autograd's `ctx`, on which we leave the function `gradients`
Gradients = Sequence[Tensor | None]


def by_position(kept: Kept, inputs: Tensors) -> Callable[[Sequence[Tensor], Gradients], Gradients]:
    """Returns the backward as a function from the saved tensors and the outputs' gradients to the inputs' gradients."""
    wanted = [gradient_name(name) if tensor.requires_grad else "" for name, tensor in inputs.items()]
    incoming = list(map(gradient_name, kept.outputs))

    def gradients(saved: Sequence[Tensor], grads: Gradients) -> Gradients:
        tensors = {name: grad for name, grad in zip(incoming, grads, strict=False) if grad is not None}
        results = kept.gradients(tensors | dict(zip(kept.saved, saved, strict=True))) if tensors else {}
        return tuple(map(results.get, wanted))

    return gradients


def save(ctx: Context, kept: Kept, inputs_and_results: Tensors) -> None:
    ctx.save_for_backward(*map(inputs_and_results.__getitem__, kept.saved.values()))
    ctx.set_materialize_grads(False)


class Xpunorm(torch.autograd.Function):
    """An eager call that needs a gradient. Its tensors follow `call` only so that autograd sees them."""

    @staticmethod
    def forward(ctx: Context, call: tuple[cache.Found, Tensors, Family, str | None], *_: Tensor) -> tuple[Tensor, ...]:
        (prepared, sizes), tensors, family, backend = call
        variant = family.variant(spec := prepared.program.problem.spec, tensors)
        results = prepared.run(tensors, sizes)
        if (key := (variant, ctx.needs_input_grad)) not in prepared.backwards:
            assert family.backward is not None
            kept = family.backward(spec, tensors, results, backend, variant)
            prepared.backwards[key] = kept, shortcuts.with_shortcuts(by_position(kept, tensors))
        kept, ctx.gradients = prepared.backwards[key]
        save(ctx, kept, tensors | results)
        return tuple(map(results.__getitem__, kept.outputs))

    @staticmethod
    def backward(ctx: Context, *grads: Tensor | None) -> Gradients:
        return None, *ctx.gradients(ctx.saved_tensors, grads)


_apply = _compat.apply_without_transforms(Xpunorm)  # the eager route has ruled out torch.func


def run_eagerly(found: cache.Found, tensors: Tensors, family: Family, backend: str | None) -> Tensors:
    """Runs a program, and returns those of its results that have gradients."""
    outputs = _apply((found, tensors, family, backend), *tensors.values())
    return dict(zip(found[0].program.problem.results, outputs))  # noqa: B905
