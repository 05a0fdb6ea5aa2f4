"""Fuses the residual add after attention into the norm that follows it, in Llama-style layers.

    x = x + attention(first_norm(x), ...)
    return x + mlp(second_norm(x))

A layer is taken to be that only after its own forward has been seen to do exactly that.
"""

import copy
import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.modules import module as torch_module

from . import patched_norm, swap
from .recipe import apply


class LayerState(NamedTuple):
    """The names of the four children, and how the layer's arguments reach attention."""

    first_norm: str
    attention: str
    second_norm: str
    mlp: str
    parameters: tuple[str, ...]  # of the layer's forward, after the hidden states
    defaults: dict[str, Any]
    keyword: str | None  # by which attention takes the hidden states; None: as its first argument
    mlp_returns_pair: bool


class _Stub(torch.nn.Module):
    """Stands in for a child: it notes its arguments, and returns values that nothing else has."""

    def __init__(self, name: str, log: list[Any]) -> None:
        super().__init__()
        self.name, self.log, self.pair = name, log, False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        result = _values(len(self.log) + 1)
        self.log.append((self.name, args, kwargs, result.clone()))
        return (result, None) if self.pair else result


def _values(seed: int) -> Tensor:
    return 100 * torch.randn(2, 3, 8, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")


def _trace(
    layer: torch.nn.Module, pairs: tuple[str, ...], training: bool, given: dict[str, Any]
) -> tuple[list[Any], Any]:
    log: list[Any] = []
    twin = copy.copy(layer)
    twin.__dict__.update(_modules={name: _Stub(name, log) for name in layer._modules}, training=training)
    for name in pairs:
        twin._modules[name].pair = True  # type: ignore[union-attr]
    with torch.no_grad(), torch.random.fork_rng([]):
        return log, swap.original_class(layer).forward(twin, _values(0), **given)


def _is(value: Any, tensor: Tensor) -> bool:
    return isinstance(value, Tensor) and value.dtype == tensor.dtype and torch.equal(value, tensor)


def _verify(
    layer: torch.nn.Module, pairs: tuple[str, ...], training: bool, given: dict[str, Any], defaults: dict[str, Any]
) -> tuple[Any, ...] | None:
    log, result = _trace(layer, pairs, training, given)
    if len(log) != 4:
        return None
    names, args, kwargs, outs = zip(*log, strict=True)
    total = _values(0) + outs[1]
    keyword = next((name for name, value in kwargs[1].items() if _is(value, outs[0])), None)
    passed = {name: value for name, value in kwargs[1].items() if name != keyword}
    expected = defaults | given
    inputs = ((0, _values(0)), (2, total), (3, outs[2]), *(() if keyword else ((1, outs[0]),)))
    holds = (
        all(len(args[at]) == 1 and _is(args[at][0], value) for at, value in inputs)
        and not (kwargs[0] or kwargs[2] or kwargs[3] or (keyword and args[1]))
        and passed.keys() == expected.keys()
        and all(passed[name] is expected[name] for name in passed)
        and _is(result, total + outs[3])
        and names[1] == pairs[0]
    )
    return (*names, keyword, names[3] in pairs) if holds else None


def recognise(layer: torch.nn.Module) -> LayerState | None:
    norms = [
        name
        for name, child in layer._modules.items()
        if child is not None and isinstance(vars(child).get(swap.STATE), patched_norm.NormState)
    ]
    others = [name for name in layer._modules if name not in norms]
    if len(norms) != 2 or len(others) != 2 or swap.obstacle(layer):
        return None
    arguments = list(inspect.signature(swap.original_class(layer).forward).parameters.values())[2:]
    named = [each for each in arguments if each.kind == each.POSITIONAL_OR_KEYWORD]
    if len(named) + 1 != len(arguments) or arguments[-1].kind != inspect.Parameter.VAR_KEYWORD:
        return None
    defaults = {each.name: each.default for each in named if each.default is not each.empty}
    everything = {name: object() for name in (*(each.name for each in named), "anything_else")}
    least = {each.name: object() for each in named if each.name not in defaults}
    for pairs in (others[:1], others[1:], others, others[::-1]):
        try:
            found = {
                _verify(layer, tuple(pairs), training, given, defaults)
                for training in (False, True)
                for given in (everything, least)
            }
        except Exception:
            continue  # these are not the children that return pairs
        if len(found) == 1 and (seen := found.pop()) and {seen[0], seen[2]} == set(norms):
            return LayerState(
                seen[0], seen[1], seen[2], seen[3], tuple(each.name for each in named), defaults, *seen[4:]
            )
    return None


def _runs_bare(norm: torch.nn.Module) -> bool:
    """Whether calling the norm would do nothing but run our forward."""
    hooks = (norm._forward_hooks, norm._forward_pre_hooks, norm._backward_hooks, norm._backward_pre_hooks)
    everywhere = (torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks)
    everywhere += (torch_module._global_backward_hooks, torch_module._global_backward_pre_hooks)  # type: ignore[assignment]
    return not any(hooks + everywhere) and "forward" not in norm.__dict__ and "_xpunorm" in norm.__dict__


def make_forward(original: Any) -> Any:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        state = self._xpunorm
        if state is None or not 0 < len(args) <= len(state.parameters) + 1:
            return original(self, *args, **kwargs)
        x, norm = args[0], getattr(self, state.second_norm)
        passed = {**state.defaults, **dict(zip(state.parameters, args[1:], strict=False)), **kwargs}
        normalised, attention = getattr(self, state.first_norm)(x), getattr(self, state.attention)
        attended = (
            attention(**{state.keyword: normalised}, **passed) if state.keyword else attention(normalised, **passed)
        )[0]

        wider = x if x.dtype == torch.promote_types(x.dtype, attended.dtype) else None
        dtype = patched_norm.out_dtype(norm, wider) if _runs_bare(norm) and attended.shape == x.shape else None
        if dtype is None or norm._xpunorm.recipe.dims != 1 or norm._xpunorm.recipe.gate is not None:
            x = x + attended
            normalised = norm(x)
        else:
            normalised, x = apply(norm, norm._xpunorm.recipe, attended, None, x, dtype, norm._xpunorm.backend)
        result = getattr(self, state.mlp)(normalised)
        return x + (result[0] if state.mlp_returns_pair else result)

    return forward
