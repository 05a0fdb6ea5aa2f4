"""Keeps finished programs, and finds the one that serves a call."""

import os
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, ClassVar

from .._core.layout import Tensors
from .._core.program import Program
from .._core.trace import Trace
from .._schema.operands import DESTINATIONS
from . import executor, memory, native, native_program
from .executor import Sizes

MAX_PROGRAMS = 4096
MAX_ALIKE = 64  # under one key, where each one more is one more to try


class Prepared:
    """A program, ready to run."""

    __slots__ = ("backwards", "execute", "match", "native", "program")

    # What callers use. It is `execute` itself, unless observe.py has put an observer in its place.
    run: ClassVar[Callable[["Prepared", Tensors, Sizes], Tensors]]

    def __init__(self, program: Program) -> None:
        self.backwards: dict[object, Any] = {}  # what autograd has worked out for calls of it, by their kind
        extension = native.extension()
        self.program, self.native = program, None if extension is None else native_program.of(program, extension)
        if self.native is None:
            self.match, self.execute = executor.functions(program)
        else:
            self.match, self.execute = self.native.match, self.native.execute or executor.functions(program).execute


UNOBSERVED = Prepared.run = vars(Prepared)["execute"]

# All that a program was made from but the tensors' layouts, which it checks itself. It includes the tensors'
# names, and a width, which leaves few programs to try.
Key = tuple[object, ...] | None
Found = tuple[Prepared, Sizes]
# Readers take no lock, so a tuple here is replaced and never changed.
_programs: dict[Key, tuple[Prepared, ...]] = {}
_arrivals: deque[Key] = deque()  # the key of each program, the oldest first
# See shortcuts.py. The native executor reads this very dict.
shortcuts: dict[bytes, tuple[object, ...]] = {}
_shortcut_count = 0
_lock = threading.Lock()


def execute(found: Found, tensors: Tensors) -> Tensors:
    """Runs a program that was found for these tensors, and returns the results that it allocated."""
    return found[0].run(tensors, found[1])


def find(key: Key, tensors: Tensors) -> Found | None:
    """Returns the cached program that serves these tensors, if any. Neither the key nor the tensors need be valid."""
    try:
        for prepared in _programs.get(key, ()):
            try:
                if (sizes := prepared.match(tensors)) is not None:
                    return prepared, sizes
            except ValueError:  # another rank
                continue
    except (RuntimeError, TypeError):  # no strides or no hash, which validation reports
        pass
    return None


def add(key: Key, tensors: Tensors, plan: Callable[[Trace], Program]) -> Found:
    """Makes and keeps the program for a valid call. It may replace some of `tensors` with readable ones."""
    if memory.make_readable(tensors, DESTINATIONS) and (found := find(key, tensors)):
        return found
    trace = Trace(tensors)
    prepared = Prepared(trace.finish(plan(trace)))
    with _lock:
        if len(_programs.get(key, ())) >= MAX_ALIKE:
            _drop_oldest(key)
        elif len(_arrivals) >= MAX_PROGRAMS:
            _drop_oldest(_arrivals[0])
        _programs[key] = (prepared, *_programs.get(key, ()))
        _arrivals.append(key)
    if (sizes := prepared.match(tensors)) is None:
        raise RuntimeError("xpunorm: a tensor was changed while its call was being prepared")
    return prepared, sizes


def add_shortcut(key: bytes, shortcut: object) -> None:
    """Keeps a shortcut. Each holds on to its program and is soon learned, so all go when there are too many."""
    global _shortcut_count
    with _lock:
        _shortcut_count = _shortcut_count + 1 if shortcuts else 1
        if _shortcut_count > MAX_PROGRAMS:
            shortcuts.clear()
        else:
            shortcuts[key] = (shortcut, *shortcuts.get(key, ()))[:MAX_ALIKE]


def _drop_oldest(key: Key) -> None:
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
        shortcuts.clear()


def _after_fork() -> None:
    global _lock  # which another thread may have held
    _lock = threading.Lock()
    forget()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
