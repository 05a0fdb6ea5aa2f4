"""The forward of a patched norm."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _dispatch
from .recipe import Recipe, apply, situation


class NormState(NamedTuple):
    recipe: Recipe
    dtypes: dict[tuple[Any, ...], torch.dtype]
    backend: str | None


def _left_to_compiler(state: NormState) -> bool:
    """A compiler's own forward norm is as fast as ours, and a registered op's host time slows decoding by 40%."""
    return torch.compiler.is_compiling() and not torch.is_grad_enabled() and not _dispatch.is_named(state.backend)


def out_dtype(module: Any, input: Any) -> torch.dtype | None:
    """What the module would return for `input`; None where its own forward is to run."""
    state = module._xpunorm
    if state is None or not isinstance(input, Tensor) or _left_to_compiler(state):
        return None
    row = (
        getattr(module, state.recipe.weight).shape if state.recipe.weight else getattr(module, "normalized_shape", None)
    )
    if isinstance(row, tuple) and input.shape[-len(row) :] != row:  # the module broadcasts, or raises
        return None
    return state.dtypes.get(situation(module, state.recipe, input))


def make_forward(original: Any) -> Any:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        dtype = out_dtype(self, args[0]) if args else None
        if dtype is not None:
            recipe, _, backend = self._xpunorm
            by_name = recipe.gate is not None and recipe.gate in kwargs
            gate = kwargs[recipe.gate] if by_name else args[1] if len(args) > 1 else None
            if recipe.gate is None:
                usual = len(args) + len(kwargs) == 1
            elif gate is None:
                usual = recipe.gate_is_optional and len(args) + len(kwargs) <= 2 and len(kwargs) == by_name
            else:
                usual = len(args) + len(kwargs) == 2 and isinstance(gate, Tensor) and gate.shape == args[0].shape
            if usual:
                return apply(self, recipe, args[0], gate, None, dtype, backend)
        return original(self, *args, **kwargs)

    return forward
