"""A foreign norm module's formula, in terms of our functions."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import functional


class Recipe(NamedTuple):
    """Names are attributes of the module, read at each call, so that later changes to them count."""

    center: bool
    weight: str | None
    bias: str | None
    eps: str | None  # None: the module has no such attribute, and uses `fixed_eps`
    dims: int
    fixed_eps: float | None = None
    weight_offset: float = 0.0
    rounding: str = "once"
    group_size: int | None = None
    gate: str | None = None  # the name of forward's second argument
    gate_first: bool = False
    activation: Any = "silu"
    gate_is_optional: bool = False
    # What the module returned for each `situation`. Where there is no entry, its own forward runs.
    dtypes: tuple[tuple[tuple[Any, ...], torch.dtype], ...] = ()


def situation(module: torch.nn.Module, recipe: Recipe, input: Tensor) -> tuple[Any, ...]:
    """All that a norm's output dtype depends on."""
    kind = input.device.type
    autocast = (kind, torch.get_autocast_dtype(kind)) if kind != "meta" and torch.is_autocast_enabled(kind) else None
    return input.dtype, getattr(module, recipe.weight).dtype if recipe.weight else None, autocast


def apply(
    module: torch.nn.Module,
    recipe: Recipe,
    input: Tensor,
    gate: Tensor | None,
    residual: Tensor | None,
    out_dtype: torch.dtype,
    backend: str | None,
) -> Any:
    weight = getattr(module, recipe.weight) if recipe.weight else None
    bias = getattr(module, recipe.bias) if recipe.bias else None
    eps = getattr(module, recipe.eps) if recipe.eps else recipe.fixed_eps
    options: dict[str, Any] = {"weight_offset": recipe.weight_offset, "rounding": recipe.rounding, "backend": backend}
    options["group_size"], options["out_dtype"] = recipe.group_size, out_dtype
    if gate is not None:
        return functional.gated_rms_norm(
            input, gate, weight, eps, gate_first=recipe.gate_first, activation=recipe.activation, **options
        )
    if residual is not None:
        add_norm: Any = functional.add_layer_norm if recipe.center else functional.add_rms_norm
        return add_norm(input, residual, weight, eps=eps, bias=bias, **options)
    norm: Any = functional.layer_norm if recipe.center else functional.rms_norm
    return norm(input, input.shape[-recipe.dims :], weight, eps=eps, bias=bias, **options)
