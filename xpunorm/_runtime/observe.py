"""Watching calls: for `explain`, the tuner and the harness.

Calls do not ask whether anyone watches. For as long as someone does, `Prepared.run` is another function.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple, cast

from .._core.layout import Tensors
from .._core.problem import Problem
from .._core.program import Explanation, Program
from .._core.sizes import evaluate
from . import cache, executor
from .executor import Allocator, Sizes


class Call(NamedTuple):
    """A program that is about to run."""

    program: Program
    tensors: Tensors
    sizes: Sizes

    @property
    def explanation(self) -> Explanation:
        return self.program.explanation

    @property
    def problem(self) -> Problem:
        """The program's problem, with this call's own sizes in place of its formulas."""
        return evaluate(self.program.problem, dict(zip(executor.arguments_of(self.program), self.sizes, strict=True)))


Watcher = Callable[[Call], Allocator | None]  # an allocator that it returns serves that call

watchers: list[Watcher] = []  # the native executor looks at this very list
_lock = threading.Lock()


def _observed(prepared: cache.Prepared, tensors: Tensors, sizes: Sizes) -> Tensors:
    execute = prepared.execute
    for watcher in tuple(watchers):
        if (allocator := watcher(Call(prepared.program, tensors, sizes))) is not None:
            execute = executor.functions(prepared.program, allocator).execute
    return execute(tensors, sizes)


def _change(update: Callable[[Watcher], None], watcher: Watcher) -> None:
    with _lock:
        update(watcher)
        cache.Prepared.run = _observed if watchers else cache.UNOBSERVED


@contextlib.contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Tells `watcher` of each call, on any thread, before it runs."""
    _change(watchers.append, watcher)
    try:
        yield
    finally:
        _change(watchers.remove, watcher)


@contextlib.contextmanager
def recording() -> Iterator[list[Call]]:
    calls: list[Call] = []
    with watching(calls.append):
        yield calls


class _Explained(BaseException):
    """Stops a call at its first launch. Not an Exception, so that the caller's handlers let it by."""


def explain(fn: Callable[..., object], /, *args: object, **kwargs: object) -> Explanation:
    """Says how the first xpunorm op in `fn(*args, **kwargs)` would run, and stops before it does."""
    thread = threading.get_ident()

    def stop(call: Call) -> None:
        if threading.get_ident() == thread:
            raise _Explained(call.explanation)

    try:
        with watching(stop):
            fn(*args, **kwargs)
    except _Explained as stopped:
        return cast(Explanation, stopped.args[0])
    raise ValueError(f"explain: fn must run an xpunorm op on real tensors, and {fn!r} ran none")
