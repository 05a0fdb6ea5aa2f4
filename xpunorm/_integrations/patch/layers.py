"""Fuses the residual add after attention into the norm that follows it, in Llama-style layers.

    x = x + attention(first_norm(x), ...)
    return x + mlp(second_norm(x))

A layer is taken to be that only after its own forward has been seen to do exactly that.
"""

import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ... import _compat
from . import norms, swap
from .listed import OF_A_LAYER, ListedOps, Unrecognised
from .reads import Reader
from .recipe import add_and_apply
from .watches import Reads

_MAX_SWITCHES = 3  # boolean attributes that are tried in every position


class Children(NamedTuple):
    """The names of a layer's four children, in the order in which they run."""

    first_norm: str
    attention: str
    second_norm: str
    mlp: str


_Found = tuple[Children, str | None]  # with the keyword of `LayerState`


class LayerState(NamedTuple):
    children: Children
    keyword: str | None  # by which attention takes the hidden states; None: as its first argument
    parameters: tuple[str, ...]  # of the layer's forward, after the hidden states
    defaults: dict[str, object]
    singled_out: tuple[str, ...]  # other keywords that the forward may not simply pass on
    reads: Reads
    forward: Callable[..., object]

    @property
    def runs_in_exports(self) -> bool:
        return False

    @property
    def settings(self) -> swap.Settings:
        return {}

    def run(self, module: Module, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        x = args[0] if args else None
        if not isinstance(x, Tensor) or not norms.is_ordinary(x) or len(args) > len(self.parameters) + 1:
            return NotImplemented
        first_norm, attention, second_norm, mlp = [getattr(module, name, None) for name in self.children]
        if (
            first_norm is None
            or attention is None
            or second_norm is None
            or mlp is None
            or not self.reads.hold_for(module)
        ):
            return NotImplemented
        if any(name in kwargs for name in self.singled_out):
            return NotImplemented
        by_position = dict(zip(self.parameters, args[1:]))  # noqa: B905  (torch 2.8's Dynamo reads any `strict` as True)
        passed = {**self.defaults, **by_position, **kwargs}
        normalised = first_norm(x)
        attended = (
            attention(**{self.keyword: normalised}, **passed) if self.keyword else attention(normalised, **passed)
        )[0]
        normalised, total = _add_and_normalise(second_norm, attended, x)
        result = mlp(normalised)
        return total + (result[0] if isinstance(result, tuple) else result)


def _add_and_normalise(module: Module, attended: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the norm of the sum, and the sum. That is one kernel if calling the norm would only run our forward."""
    state = getattr(module, swap.STATE, None)
    if (
        isinstance(state, norms.NormState)
        and state.recipe.dims == 1
        and state.recipe.gate is None
        and state.forward is swap.original_class(module).forward
        and "forward" not in module.__dict__
        and not _compat.has_hooks(module)
        and attended.shape == x.shape
        and x.dtype == torch.promote_types(x.dtype, attended.dtype)
        and norms.is_in_order(x)
        and (norm := state.norm_for(module, x)) is not None
    ):
        return add_and_apply(norm, attended, x)
    total = x + attended
    return module(total), total


class _Call(NamedTuple):
    child: str
    args: tuple[object, ...]
    kwargs: dict[str, object]
    result: Tensor

    def took_only(self, tensor: Tensor) -> bool:
        return len(self.args) == 1 and _is(self.args[0], tensor) and not self.kwargs


class _Stub(Module):
    """Stands in for a child: it notes its arguments, and returns values that nothing else has."""

    def __init__(self, name: str, log: list[_Call], pair: bool) -> None:
        super().__init__()
        self.name, self.log, self.pair = name, log, pair
        self.results = [(_values(seed), _values(seed)) for seed in range(1, len(Children._fields) + 1)]

    def forward(self, *args: object, **kwargs: object) -> Tensor | tuple[Tensor, None]:
        result, as_it_was = self.results[len(self.log)]
        self.log.append(_Call(self.name, args, kwargs, as_it_was))
        return (result, None) if self.pair else result


def _values(seed: int) -> Tensor:
    return 100 * torch.randn(2, 3, 8, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")


def _is(value: object, tensor: Tensor) -> bool:
    return isinstance(value, Tensor) and value.dtype == tensor.dtype and torch.equal(value, tensor)


def _verify(reader: Reader, pairs: list[str], given: dict[str, object], defaults: dict[str, object]) -> _Found | None:
    """Runs the forward on stubs, of which those in `pairs` return a pair. The first of those must be attention."""
    log: list[_Call] = []
    children = _compat.children_of(reader.twin)
    children.update({name: _Stub(name, log, name in pairs) for name in children})
    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng([]):
        result = reader.run(ListedOps(OF_A_LAYER), input := _values(0), **given)
    if len(log) != len(Children._fields) or not _is(input, _values(0)):
        return None
    first, attention, second, mlp = log
    total, expected = _values(0) + attention.result, defaults | given
    keyword = next((name for name, value in attention.kwargs.items() if _is(value, first.result)), None)
    passed = {name: value for name, value in attention.kwargs.items() if name != keyword}
    holds = (
        first.took_only(_values(0))
        and (not attention.args if keyword else attention._replace(kwargs={}).took_only(first.result))
        and attention.child == pairs[0]
        and passed.keys() == expected.keys()
        and all(passed[name] is expected[name] for name in passed)
        and second.took_only(total)
        and mlp.took_only(second.result)
        and _is(result, total + mlp.result)
    )
    return (Children(*(call.child for call in log)), keyword) if holds else None


def _words(function: Callable[..., object] | None) -> Iterator[str]:
    """Yields the strings in a forward and its decorators, among which is any keyword that they rename or drop."""
    while inspect.isfunction(function):
        values = (*function.__code__.co_consts, *inspect.getclosurevars(function).nonlocals.values())
        yield from (value for value in values if isinstance(value, str) and value.isidentifier())
        function = getattr(function, "__wrapped__", None)


def _in_every_mode(reader: Reader, attempt: Callable[[], set[_Found | None]]) -> _Found | None:
    found: set[_Found | None] = set()
    try:
        for reader.twin.training in (False, True):
            found |= attempt()
    except Exception:
        return None  # such as where the wrong children return pairs
    return found.pop() if len(found) == 1 else None


def _reads_that_matter(reader: Reader, attempt: Callable[[], set[_Found | None]], found: _Found) -> Reads:
    """Returns what the forward read, without any switch that changes nothing, such as one for checkpointing."""
    reads = reader.reads()
    switches = [name for name, value in reads.own_values().items() if isinstance(value, bool)][:_MAX_SWITCHES]
    for positions in itertools.product((False, True), repeat=len(switches)) if switches else ():
        vars(reader.twin).update(zip(switches, positions, strict=True))
        if _in_every_mode(reader, attempt) != found:
            return reads
    return reader.reads().without(*switches)


def recognise(layer: Module) -> LayerState | None:
    children, kind = _compat.children_of(layer), swap.original_class(layer)
    patched = {
        name
        for name, child in children.items()
        if child is not None and isinstance(swap.state_of(child), norms.NormState)
    }
    others = [name for name in children if name not in patched]
    # A parameter or a buffer of its own, such as a scale that starts at one, could change unnoticed.
    owns_tensors = any(True for _ in (*layer.parameters(recurse=False), *layer.buffers(recurse=False)))
    if len(patched) != 2 or len(others) != 2 or owns_tensors or swap.obstacle(layer):
        return None
    arguments = list(inspect.signature(kind.forward).parameters.values())[2:]
    named = [each for each in arguments if each.kind == each.POSITIONAL_OR_KEYWORD]
    if len(named) + 1 != len(arguments) or arguments[-1].kind != inspect.Parameter.VAR_KEYWORD:
        return None
    parameters = tuple(each.name for each in named)
    defaults = {each.name: each.default for each in named if each.default is not each.empty}
    singled_out = tuple(sorted(set(_words(kind.forward)) - set(parameters)))
    everything = {name: object() for name in (*parameters, "anything_else")}
    least = {name: object() for name in parameters if name not in defaults}
    for pairs in (others[:1], others[1:], others, others[::-1]):
        reader = Reader(layer, kind)

        def attempt(reader: Reader = reader, pairs: list[str] = pairs) -> set[_Found | None]:
            return {_verify(reader, pairs, given, defaults) for given in (everything, least)}

        if (found := _in_every_mode(reader, attempt)) and {found[0].first_norm, found[0].second_norm} == patched:
            try:
                reads = _reads_that_matter(reader, attempt, found)
            except Unrecognised:
                return None
            return LayerState(*found, parameters, defaults, singled_out, reads, kind.forward)
    return None


swap.ROLES["layer"] = lambda layer, settings: recognise(layer)
