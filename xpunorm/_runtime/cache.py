"""Keeps finished programs, and finds the one that serves a call."""

import os
import threading
from collections import deque
from collections.abc import Callable, Hashable
from typing import ClassVar

from .._core.layout import Tensors
from .._core.program import Program
from .._core.trace import Trace
from . import executor
from .executor import Sizes

MAX_PROGRAMS = 4096
MAX_ALIKE = 64  # under one key, where each one more is one more to try


class Prepared:
    """A program, ready to run."""

    __slots__ = ("execute", "match", "program")

    # What callers use. It is `execute` itself, unless observe.py has put an observer in its place.
    run: ClassVar[Callable[["Prepared", Tensors, Sizes], Tensors]]

    def __init__(self, program: Program) -> None:
        self.program = program
        self.match, self.execute = executor.functions(program)


UNOBSERVED = Prepared.run = vars(Prepared)["execute"]

Found = tuple[Prepared, Sizes]
# Readers take no lock, so a tuple here is replaced and never changed.
_programs: dict[Hashable, tuple[Prepared, ...]] = {}
_arrivals: deque[Hashable] = deque()  # the key of each program, the oldest first
_lock = threading.Lock()


def _key(settings: Hashable, tensors: Tensors) -> Hashable:
    """Enough to leave few programs to try. Each of those checks the tensors in full."""
    for first in tensors.values():
        return settings, first.shape[-1], first.dtype, *tensors
    return None


def find(settings: Hashable, tensors: Tensors) -> Found | None:
    """`settings` are all that the program was made from, apart from the tensors. Neither need be valid."""
    try:
        for prepared in _programs.get(_key(settings, tensors), ()):
            if (sizes := prepared.match(tensors)) is not None:
                return prepared, sizes
    except (IndexError, RuntimeError, TypeError):  # no dimensions, no strides or no hash, which validation reports
        pass
    return None


def add(settings: Hashable, tensors: Tensors, plan: Callable[[Trace], Program]) -> Found:
    """Makes and keeps the program for a valid call."""
    trace = Trace(tensors)
    prepared, key = Prepared(trace.finish(plan(trace))), _key(settings, tensors)
    with _lock:
        if len(_programs.get(key, ())) >= MAX_ALIKE:
            _drop_oldest(key)
        elif len(_arrivals) >= MAX_PROGRAMS:
            _drop_oldest(_arrivals[0])
        _programs[key] = (prepared, *_programs.get(key, ()))
        _arrivals.append(key)
    sizes = prepared.match(tensors)
    if sizes is None:
        raise RuntimeError("xpunorm: a tensor was changed while its call was being prepared")
    return prepared, sizes


def _drop_oldest(key: Hashable) -> None:
    _arrivals.remove(key)
    if kept := _programs[key][:-1]:
        _programs[key] = kept
    else:
        del _programs[key]


def size() -> int:
    return sum(map(len, _programs.values()))


def forget() -> None:
    with _lock:
        _programs.clear()
        _arrivals.clear()


def _after_fork() -> None:
    global _lock  # which another thread may have held
    _lock = threading.Lock()
    forget()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
