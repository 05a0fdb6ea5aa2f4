"""The traces of one function, which never meet Dynamo's limit on recompiling, and need none of its settings changed.

Dynamo keeps traces with a function's code, and counts them there. So each trace here gets a copy of the code.
"""

import functools
import itertools
import threading
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule

from ..._core.errors import first_line
from ..._runtime import selection
from ..graph import dynamo_compat
from ..graph.backends import Rewritten, Run

MOST_TRACES = 16  # a model that needs more would spend longer tracing than it saves
MISSED = NotImplemented  # what a call returns that no trace serves. It has then done nothing
_numbers = itertools.count()


def _entry(function: Callable[..., object], *arguments: object) -> object:
    return function(*arguments) if torch.compiler.is_dynamo_compiling() else NotImplemented


class Traces:
    def __init__(self, function: Callable[..., object], backend: str | None) -> None:
        self._function, self._backend = function, backend
        # Dynamo notes by a function's name which sizes have changed, and makes those dynamic in the next trace.
        self._name = f"{function.__name__}_{next(_numbers)}"
        self._traces: list[Run] = []
        self._graphs: list[Rewritten] = []
        self._failure: str | None = None

    @property
    def is_empty(self) -> bool:
        return not self._traces

    @property
    def refusal(self) -> str | None:
        """Why no more traces are made."""
        is_full = len(self._traces) >= MOST_TRACES
        return self._failure or (f"it has been traced {MOST_TRACES} times already" if is_full else None)

    def run(self, *arguments: object, reorder: bool = False) -> Any:  # noqa: ANN401
        """Makes the call by the first trace that serves it. With `reorder`, that one is tried first from now on."""
        for trace in (traces := self._traces):
            if (result := trace(self._function, *arguments)) is not MISSED:
                if reorder and trace is not traces[0]:
                    self._traces = [trace, *(each for each in self._traces if each is not trace)]
                return result
        return MISSED

    def add(self, *arguments: object, replay: bool = False, dynamic: bool | None = None) -> Any:  # noqa: ANN401
        """Traces the call, in one graph, and makes it, under `turns.tracing`. `dynamic` is as in `torch.compile`."""
        if self.refusal:
            return MISSED
        code = _entry.__code__.replace(co_name=self._name)
        entry, has_run = types.FunctionType(code, dict(globals())), threading.Event()
        backend = functools.partial(_compile, self._graphs, self._backend, replay, has_run)
        try:
            result = torch.compile(entry, backend=backend, fullgraph=True, dynamic=dynamic)(self._function, *arguments)
        except Exception as error:
            if has_run.is_set():
                raise
            cause = getattr(error, "inner_exception", error)  # Dynamo wraps what its backend raises
            self._failure = f"it cannot be traced: {first_line(cause)}"
            return MISSED
        finally:
            if has_run.is_set():
                self._traces = [*self._traces, dynamo_compat.without_tracing_anew(entry)]
        if result is MISSED:
            self._failure = "Dynamo is turned off"
        return result

    def refuse(self, reason: str) -> None:
        """Drops every trace, with its captured graphs, and makes no more."""
        self._traces, self._failure = [], reason
        while self._graphs:
            self._graphs.pop().release()


def _compile(
    graphs: list[Rewritten], backend: str | None, replay: bool, has_run: threading.Event, module: GraphModule, _: object
) -> Run:
    graphs.append(graph := Rewritten(module, replay))

    def run(*arguments: object) -> object:
        if not has_run.is_set():
            has_run.set()
        if backend is None:
            return graph(*arguments)
        with selection.scope(backend):
            return graph(*arguments)

    return run
