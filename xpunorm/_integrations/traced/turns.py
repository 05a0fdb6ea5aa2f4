"""Keeps a trace in one thread apart from the forwards of optimised language models in all others.

While any thread traces, `torch.compiler.is_compiling()` is true in the whole process. transformers' code in another
thread would then switch to its branches for tracing in the middle of a call, and those keep their state in globals.
"""

import contextlib
import threading
from collections.abc import Iterator

_LONGEST_WAIT = 60  # seconds. A forward that takes longer may itself be waiting for the thread that wants to trace

_changed = threading.Condition()
_running: set[int] = set()  # the threads that are inside a forward
_tracer: int | None = None  # the thread that traces, or waits to


@contextlib.contextmanager
def running() -> Iterator[None]:
    """Waits for any other thread's trace, and holds off new ones meanwhile. Many threads may run at once."""
    thread = threading.get_ident()
    with _changed:
        if is_outermost := thread not in _running and thread != _tracer:
            _changed.wait_for(lambda: _tracer is None)
            _running.add(thread)
    try:
        yield
    finally:
        if is_outermost:
            with _changed:
                _running.remove(thread)
                _changed.notify_all()


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """Waits until no other thread runs or traces, and keeps it so meanwhile."""
    global _tracer
    if (thread := threading.get_ident()) == _tracer:
        yield
        return
    own = _running & {thread}
    try:
        with _changed:
            _running.difference_update(own)  # or two threads that both want to trace would wait for each other
            _changed.notify_all()
            _changed.wait_for(lambda: _tracer is None)
            _tracer = thread
            _changed.wait_for(lambda: not _running, _LONGEST_WAIT)
        yield
    finally:
        with _changed:
            _tracer = None if _tracer == thread else _tracer
            _running.update(own)
            _changed.notify_all()
