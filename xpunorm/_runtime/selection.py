"""Picks a backend, and can say why."""

import contextlib
import os
import threading
import warnings
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial

import torch

from .. import _compat
from .._backends.base import Backend
from .._backends.sycl.backend import BACKEND as SYCL
from .._backends.torch.backend import BACKEND as TORCH
from .._backends.triton.backend import BACKEND as TRITON
from .._backends.tuned import TunedBackend
from .._core.errors import NoFloat64, Unsupported
from .._core.problem import Problem
from .._core.program import Program

KERNEL_BACKENDS: dict[str, TunedBackend] = {"sycl": SYCL, "triton": TRITON}
BACKENDS: dict[str, Backend] = {**KERNEL_BACKENDS, "torch": TORCH}
_DEFAULTS = {"xpu": ("sycl", "triton", "torch"), "cuda": ("triton", "torch"), "cpu": ("sycl", "torch")}

from_environment = _compat.environment_reader("XPUNORM_BACKEND")
_ambient = threading.local()
# A shortcut's key holds what these two return, which is all that `requested(None)` depends on. Both are in C.
FACTS = (partial(getattr, _ambient, "__dict__"), _compat.environment_bytes("XPUNORM_BACKEND"))
distrusted: set[tuple[torch.device, str]] = set()  # backends that failed a trial there, and so are no default
_warned: set[tuple[torch.device, str]] = set()


def check_name(name: object, source: str) -> None:
    if not isinstance(name, str) or name not in BACKENDS:
        raise ValueError(f"{source} must be 'sycl', 'triton' or 'torch', got {name!r}")


def scoped(backend: str | None) -> str | None:
    """Returns the `backend=` argument, else the innermost `use_backend`. torch.compile guards on the latter."""
    return getattr(_ambient, "name", None) if backend is None else backend


def requested(backend: str | None) -> str | None:
    """Returns the backend that was asked for by name, in any of the three ways."""
    return (_ambient.__dict__.get("name") or from_environment()) if backend is None else backend


def is_named(backend: str | None) -> bool:
    """Whether `requested` gives a name, in a form that torch.compile traces."""
    return scoped(backend) is not None or bool(os.environ.get("XPUNORM_BACKEND"))


def defaults(device: torch.device) -> tuple[str, ...]:
    return tuple(name for name in _DEFAULTS.get(device.type, ("torch",)) if (device, name) not in distrusted)


def program(problem: Problem, name: str | None, only: Collection[str] = BACKENDS) -> Program:
    """Makes the program on the named backend, or on the first of the device's defaults that can run the problem."""
    device = problem.device
    if name is not None:
        check_name(name, "backend (or XPUNORM_BACKEND)")
    refusals, kind = list[str](), Unsupported
    for candidate in (name,) if name else [default for default in defaults(device) if default in only]:
        try:
            if reason := BACKENDS[candidate].unavailable(device):
                raise Unsupported(reason)
            made = BACKENDS[candidate].program(problem)
        except Unsupported as refusal:
            kind = NoFloat64 if isinstance(refusal, NoFloat64) else kind
            refusals.append(f"the {candidate} backend cannot run this call on {device}: {refusal}")
            continue
        if refusals and device.type != "cpu" and (device, candidate) not in _warned:
            warnings.warn(f"xpunorm is using its {candidate} backend, because {'; '.join(refusals)}", stacklevel=2)
            _warned.add((device, candidate))
        why = "asked for by name" if name else "; ".join(refusals) or f"the default on {device.type}"
        reason = "; ".join(filter(None, (why, made.explanation.reason)))
        return replace(made, explanation=made.explanation._replace(reason=reason))
    raise kind("; ".join(refusals) or f"only the torch backend runs on {device}")


def indexed(device: torch.device | str | int) -> torch.device:
    """Returns the device as a tensor on it would report it."""
    device = torch.device(device)
    if device.type == "cpu":
        return torch.device("cpu")
    module = getattr(torch, device.type, None)
    if device.index is None and module is not None and hasattr(module, "current_device") and module.is_available():
        return torch.device(device.type, module.current_device())
    return device


def available_backends(device: torch.device | str | int) -> list[str]:
    """Returns the backends that can run on `device`, the default first."""
    device = indexed(device)
    order = dict.fromkeys((*defaults(device), *BACKENDS))
    return [name for name in order if BACKENDS[name].unavailable(device) is None]


@contextlib.contextmanager
def scope(name: str | None) -> Iterator[None]:
    """Sets this thread's backend meanwhile. With None, calls run as they do outside any `use_backend`."""
    previous = getattr(_ambient, "name", None)
    _ambient.name = name
    try:
        yield
    finally:
        _ambient.name = previous


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Runs this thread's calls that have no `backend=`, and later their backwards, on `name`."""
    check_name(name, "use_backend: name")
    with scope(name):
        yield
