"""A foreign norm module's formula, in terms of our ops."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ... import _compat, functional
from ..._core.spec import Activation, Rounding

# All that a norm's output dtype depends on: the input's dtype, the weight's, and the autocast in force.
Situation = tuple[torch.dtype, torch.dtype | None, tuple[str, torch.dtype] | None]
# For an input whose dimensions are permuted in memory: the result is contiguous, is permuted alike, or it depends.
Order = Literal["contiguous", "kept", "unknown"]


class Recipe(NamedTuple):
    """Names are attributes of the module, read at each call, so that later changes to them count."""

    center: bool
    weight: str | None
    bias: str | None
    eps: str | None  # None: the module has no such attribute, and uses `fixed_eps`
    dims: int
    fixed_eps: float | None = None
    weight_offset: float = 0.0
    rounding: Rounding = "once"
    group_size: int | None = None
    gate: str | None = None  # the name of forward's second argument
    gate_first: bool = False
    activation: Activation = "silu"
    gate_is_optional: bool = False
    order: Order = "unknown"


Operands = tuple[Tensor | None, Tensor | None, float | None]  # the weight, the bias and eps


def operands(module: torch.nn.Module, recipe: Recipe) -> Operands:
    return (
        _compat.parameter(module, recipe.weight) if recipe.weight else None,
        _compat.parameter(module, recipe.bias) if recipe.bias else None,
        getattr(module, recipe.eps, None) if recipe.eps else recipe.fixed_eps,
    )


def situation(input: Tensor, weight: Tensor | None) -> Situation:
    return input.dtype, None if weight is None else weight.dtype, _compat.autocast_dtype(input)


Norm = tuple[Recipe, Operands, torch.dtype, str | None]  # with the dtype to return, and the backend


def _options(norm: Norm) -> dict[str, Any]:
    recipe, (weight, _, eps), out_dtype, backend = norm
    return {
        "weight": weight,
        "eps": eps,
        "weight_offset": recipe.weight_offset,
        "rounding": recipe.rounding,
        "group_size": recipe.group_size,
        "out_dtype": out_dtype,
        "backend": backend,
    }


def apply(norm: Norm, input: Tensor, gate: Tensor | None = None) -> Tensor:
    """Runs the norm. It goes through the public functions, since only those have shortcuts."""
    recipe, (_, bias, _), _, _ = norm
    if gate is not None:
        return functional.gated_rms_norm(
            input, gate, gate_first=recipe.gate_first, activation=recipe.activation, **_options(norm)
        )
    function = functional.layer_norm if recipe.center else functional.rms_norm
    return function(input, tuple(input.shape)[-recipe.dims :], bias=bias, **_options(norm))


def add_and_apply(norm: Norm, input: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the norm of `input + residual`, and that sum."""
    recipe, (_, bias, _), _, _ = norm
    function = functional.add_layer_norm if recipe.center else functional.add_rms_norm
    return function(input, residual, bias=bias, **_options(norm))
