"""Picks a backend, and can say why."""

import contextlib
import importlib
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar, cast

import torch

from ._backends.base import Backend, Tensors, Unsupported
from ._spec import Problem

BACKENDS = ("sycl", "triton", "torch")
_DEFAULTS = {"xpu": ("sycl", "triton", "torch"), "cuda": ("triton", "torch"), "cpu": ("sycl", "torch")}
_CACHED_CALLS = 4096

_Function = TypeVar("_Function", bound=Callable[..., Any])
_caches: list[Any] = []
_environment, _VARIABLE = os.environ._data, os.environ.encodekey("XPUNORM_BACKEND")  # type: ignore[attr-defined]
_ambient = threading.local()
_warned: set[tuple[torch.device, str]] = set()


class Explanation(NamedTuple):
    """Which backend and kernel a call gets, and why."""

    backend: str
    kernel: str
    reason: str


Watcher = Callable[["Prepared", Tensors], None]
watchers: list[Watcher] = []  # each is told of every call, before it runs


class Prepared:
    """A call that is ready to run on any tensors with the layouts it was prepared for."""

    __slots__ = ("_run", "explanation", "problem")

    def __init__(self, problem: Problem, explanation: Explanation, run: Callable[[Tensors], None]) -> None:
        self.problem, self.explanation, self._run = problem, explanation, run

    def run(self, tensors: Tensors) -> Tensors:
        """Puts the results into their slots of `tensors`."""
        for watcher in watchers:
            watcher(self, tensors)
        self._run(tensors)
        return tensors


def cached(function: _Function) -> _Function:
    """Caches something that holds a choice of backend or of launch configuration."""
    _caches.append(lru_cache(_CACHED_CALLS)(function))
    return cast(_Function, _caches[-1])


def forget() -> None:
    for cache in _caches:
        cache.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=forget)


def get_backend(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"._backends.{name}.backend", __package__).BACKEND)


def check_name(name: Any, source: str) -> None:
    if name not in BACKENDS:
        raise ValueError(f"{source} must be 'sycl', 'triton' or 'torch', got {name!r}")


def scoped(backend: str | None) -> str | None:
    """The `backend=` argument, else the innermost `use_backend`. torch.compile guards on the latter."""
    return getattr(_ambient, "name", None) if backend is None else backend


def from_environment() -> str | None:
    # os.environ.get takes a microsecond to miss, and this runs on every call.
    return (os.environ["XPUNORM_BACKEND"] or None) if _VARIABLE in _environment else None


def requested(backend: str | None) -> str | None:
    """The backend that was asked for by name, in any of the three ways."""
    return (_ambient.__dict__.get("name") or from_environment()) if backend is None else backend


def is_named(backend: str | None) -> bool:
    """Whether `requested` gives a name, in a form that torch.compile traces."""
    return scoped(backend) is not None or bool(os.environ.get("XPUNORM_BACKEND"))


def defaults(device: torch.device) -> tuple[str, ...]:
    return _DEFAULTS.get(device.type, ("torch",))


def prepare(problem: Problem, name: str | None, only: tuple[str, ...] = BACKENDS) -> Prepared:
    """On the named backend, or on the first of the device's defaults that can run the problem."""
    device = problem.device
    if name is not None:
        check_name(name, "backend (or XPUNORM_BACKEND)")
    refusals: list[str] = []
    for candidate in (name,) if name else [default for default in defaults(device) if default in only]:
        backend = get_backend(candidate)
        try:
            if reason := backend.unavailable(device):
                raise Unsupported(reason)
            kernel, run = backend.prepare(problem)
        except Unsupported as refusal:
            refusals.append(f"the {candidate} backend cannot run this call on {device}: {refusal}")
            continue
        if refusals and device.type != "cpu" and (device, candidate) not in _warned:
            warnings.warn(f"xpunorm is using its {candidate} backend, because {'; '.join(refusals)}", stacklevel=2)
            _warned.add((device, candidate))
        why = "asked for by name" if name else "; ".join(refusals) or f"the default on {device.type}"
        return Prepared(problem, Explanation(candidate, kernel, why), run)
    raise Unsupported("; ".join(refusals) or f"only the torch backend runs on {device}")


def indexed(device: torch.device | str | int) -> torch.device:
    """The device as a tensor on it would report it."""
    device = torch.device(device)
    if device.type == "cpu":
        return torch.device("cpu")
    module = getattr(torch, device.type, None)
    if device.index is None and module is not None and hasattr(module, "current_device") and module.is_available():
        return torch.device(device.type, module.current_device())
    return device


def available_backends(device: torch.device | str | int) -> list[str]:
    """The backends that can run on `device`, the default first."""
    device = indexed(device)
    order = dict.fromkeys((*defaults(device), *BACKENDS))
    return [name for name in order if get_backend(name).unavailable(device) is None]


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Runs this thread's calls that have no `backend=`, and later their backwards, on `name`."""
    check_name(name, "use_backend: name")
    previous = getattr(_ambient, "name", None)
    _ambient.name = name
    try:
        yield
    finally:
        _ambient.name = previous


@contextlib.contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    watchers.append(watcher)
    try:
        yield
    finally:
        watchers.remove(watcher)


@contextlib.contextmanager
def recording() -> Iterator[list[tuple[Prepared, Tensors]]]:
    """Each call that runs meanwhile, on any thread, with the tensors that it was given."""
    calls: list[tuple[Prepared, Tensors]] = []
    with watching(lambda prepared, tensors: calls.append((prepared, list(tensors)))):
        yield calls


class _Explained(BaseException):
    """Stops a call at its first launch. Not an Exception, so that the caller's handlers let it by."""


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Says how the first xpunorm op in `fn(*args, **kwargs)` would run, and stops before it does."""
    thread = threading.get_ident()

    def stop(prepared: Prepared, _: Tensors) -> None:
        if threading.get_ident() == thread:
            raise _Explained(prepared.explanation)

    try:
        with watching(stop):
            fn(*args, **kwargs)
    except _Explained as stopped:
        return cast(Explanation, stopped.args[0])
    raise ValueError(f"explain: fn must run an xpunorm op on real tensors, and {fn!r} ran none")
