"""A foreign norm module's formula, in terms of our functions."""

from collections.abc import Callable
from typing import Literal, NamedTuple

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
    kind = input.device.type
    autocast = (kind, torch.get_autocast_dtype(kind)) if kind != "meta" and torch.is_autocast_enabled(kind) else None
    return input.dtype, None if weight is None else weight.dtype, autocast


class Norm:
    """A recipe, with all that one call of it needs."""

    def __init__(self, recipe: Recipe, operands: Operands, out_dtype: torch.dtype, backend: str | None) -> None:
        self._recipe, (weight, self._bias, eps) = recipe, operands
        self._options: dict[str, object] = {
            "weight": weight,
            "eps": eps,
            "weight_offset": recipe.weight_offset,
            "rounding": recipe.rounding,
            "group_size": recipe.group_size,
            "out_dtype": out_dtype,
            "backend": backend,
        }

    def of(self, input: Tensor, gate: Tensor | None = None) -> Tensor:
        recipe = self._recipe
        if gate is not None:
            gated: Callable[..., Tensor] = functional.gated_rms_norm
            return gated(input, gate, gate_first=recipe.gate_first, activation=recipe.activation, **self._options)
        norm: Callable[..., Tensor] = functional.layer_norm if recipe.center else functional.rms_norm
        return norm(input, tuple(input.shape)[-recipe.dims :], bias=self._bias, **self._options)

    def of_sum(self, input: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        norm: Callable[..., tuple[Tensor, Tensor]] = (
            functional.add_layer_norm if self._recipe.center else functional.add_rms_norm
        )
        return norm(input, residual, bias=self._bias, **self._options)
