"""Lets a repeated call of a public function go from its arguments straight to its program.

All that a public function decides follows from its arguments, its tensors' layouts, and the facts that `caller` lists.
So the first call takes the whole route, and is watched. If it did nothing but run one program on its own tensors and
return that program's results, a shortcut is kept. The native executor takes it for any later call that is alike.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from .. import _compat
from .._core.layout import Tensors
from . import cache, native, observe, selection
from .executor import Sizes

_Kind = TypeVar("_Kind", bound=type)
Function = Callable[..., object]
Runner = Callable[..., Tensors]  # takes the `Found`, the tensors, and then any settings

_sequence_types: list[type] = [tuple, list, torch.Size]
_is_compiling = torch.compiler.is_dynamo_compiling


class _Run(NamedTuple):
    prepared: cache.Prepared
    tensors: Tensors
    results: Tensors
    runner: Runner
    settings: tuple[object, ...]


class _Watch(threading.local):
    runs: list[_Run] | None = None


class _NotAlike(Exception):
    """The call did more than a shortcut would."""


_watch = _Watch()


def allow_in_keys(kind: _Kind) -> _Kind:
    """Marks a named tuple that the public functions take, so that calls with one can have shortcuts."""
    _sequence_types.append(kind)
    return kind


def run(runner: Runner, found: cache.Found, tensors: Tensors, *settings: object) -> Tensors:
    """Runs a program through `runner`, and notes that for any shortcut that is being learned."""
    results = runner(found, tensors, *settings)
    if (runs := _watch.runs) is not None:
        runs.append(_Run(found[0], dict(tensors), dict(results), runner, settings))
    return results


def do_not_learn() -> None:
    """Keeps the call that is under way from leaving a shortcut."""
    if not _is_compiling():
        _watch.runs = None


def _finish(
    prepared: cache.Prepared, runner: Runner, settings: Sequence[object], tensors: Tensors, sizes: Sizes
) -> Tensors:
    return runner((prepared, sizes), tensors, *settings)


def _form(returned: object, places: dict[int, str | int]) -> object:
    """Returns the same nest of tuples, with each tensor replaced by its result's name or its argument's number."""
    if isinstance(returned, tuple):
        return getattr(returned, "_make", tuple)(_form(each, places) for each in returned)
    if returned is not None and id(returned) not in places:
        raise _NotAlike
    return places.get(id(returned))


def _shortcut(
    extension: ModuleType, function: Function, done: _Run, leaves: Sequence[Tensor], returned: object
) -> object:
    prepared, numbers = done.prepared, {id(leaf): at for at, leaf in enumerate(leaves)}
    # Where one tensor is passed twice, there is no telling which of its places an operand came from.
    if prepared.native is None or len(numbers) < len(leaves) or set(map(id, done.tensors.values())) != set(numbers):
        raise _NotAlike
    sources = {name: numbers[id(tensor)] for name, tensor in done.tensors.items()}
    form = _form(returned, {**numbers, **{id(tensor): name for name, tensor in done.results.items()}})
    finish = functools.partial(_finish, prepared, done.runner, done.settings)
    is_direct = done.runner is cache.execute and prepared.native.execute is not None
    operands = tuple(sources[name] for name in prepared.program.problem.given)
    return extension.shortcut(
        (function, prepared.native.capsule, operands, tuple(sources.items()), finish, is_direct, form)
    )


def _learn(
    extension: ModuleType,
    function: Function,
    args: tuple[object],
    kwargs: dict[str, object],
    key: bytes,
    leaves: tuple[Tensor],
) -> object:
    """Makes the call, and keeps a shortcut for it if one would do the same. `leaves` are its tensor arguments."""
    outer, runs = _watch.runs, list[_Run]()
    _watch.runs = runs
    try:
        returned = function(*args, **kwargs)
    finally:
        _watch.runs = outer
    try:
        if len(runs) == 1:
            cache.add_shortcut(key, _shortcut(extension, function, runs[0], leaves, returned))
    except _NotAlike:
        pass
    return returned


def _without_shortcuts(function: Function, args: tuple[object], kwargs: dict[str, object]) -> object:
    return function(*args, **kwargs)


@functools.cache
def caller() -> Function:
    """Returns a function that takes `(function, args, kwargs)` and makes that call, by a shortcut if it has one."""
    if (extension := native.extension()) is None:
        return _without_shortcuts
    kinds = ((Tensor, torch.nn.Parameter), tuple(_sequence_types), torch.dtype)
    facts = (*_compat.MODE_FACTS, *selection.FACTS)
    learn = functools.partial(_learn, extension)
    return extension.caller(
        (cache.shortcuts, learn, observe.watchers, torch.is_grad_enabled, *kinds, _compat.INTERCEPTIONS, facts)
    )


def with_shortcuts(function: Function) -> Function:
    """Returns the same function, with shortcuts. It takes positional arguments only."""
    return lambda *args: function(*args) if _is_compiling() else caller()(function, args, {})
