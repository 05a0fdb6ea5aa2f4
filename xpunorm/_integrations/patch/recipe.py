"""A foreign norm module's formula, in terms of our ops."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ... import _compat
from ..._core.layout import Tensors
from ..._core.spec import Activation, Rounding
from ..._ops.norm import entry
from ..._ops.norm.call import NormCall
from ..._schema.ops import NORM_OPS

_OPS = {
    (op.center, op.adds, op.gated): name
    for name, op in NORM_OPS.items()
    if not (op.quantised or op.elementwise or op.rotary)
}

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


def apply(norm: Norm, input: Tensor, gate: Tensor | None = None, residual: Tensor | None = None) -> Tensors:
    """Its results by name. This is every patched module's hot path, so it does what the public functions do itself."""
    recipe, (weight, bias, eps), out_dtype, backend = norm
    kind = _OPS[recipe.center, residual is not None, gate is not None]
    shape = tuple(input.shape)[-recipe.dims :] if residual is None and gate is None else ()
    call = NormCall(kind, eps, recipe.weight_offset, backend, shape, recipe.rounding, recipe.group_size, out_dtype)
    if gate is not None:
        call = call._replace(gate_first=recipe.gate_first, activation=recipe.activation)
    return entry.norm(call, {"input": input, "residual": residual, "gate": gate, "weight": weight, "bias": bias})
