"""Runs a forward on a twin of its module, and notes all that it reads, so that a later change is noticed."""

import contextlib
import copy
import types
from collections.abc import Callable, Iterator

import torch

from . import outside
from .listed import ListedOps, Unrecognised
from .watches import Missing, Path, Reads, is_constant, is_plain

_BOOKKEEPING = frozenset([*vars(torch.nn.Module()), "__class__", "__dict__"])  # with `training`, which probes vary


class Reader:
    """Runs a module's own forward on a twin of it, whose parameters and children may be replaced."""

    def __init__(self, module: torch.nn.Module, kind: type[torch.nn.Module]) -> None:
        self._equal: dict[Path, object] = {}
        self._same: dict[Path, object] = {}
        self._methods: dict[str, Callable[..., object]] = {}
        self._kind, self._lines, self._running = kind, outside.Lines(), False
        self.twin: torch.nn.Module = object.__new__(self._watched_class(kind))
        vars(self.twin).update(
            {name: copy.copy(v) if isinstance(v, (dict, list)) else v for name, v in vars(module).items()}
        )

    def run(self, ops: ListedOps, /, *args: object, **kwargs: object) -> object:
        with ops.watching(), self._noting(), self._lines.noting():
            return self._kind.forward(self.twin, *args, **kwargs)

    def own_reads(self) -> Reads:
        """Returns what the forward has read from its module."""
        equal, same = (tuple(((None, path), v) for path, v in each.items()) for each in (self._equal, self._same))
        return Reads(equal, same, tuple(self._methods.items()))

    def reads(self) -> Reads:
        """Returns all that the forward has read. Raises Unrecognised if some of that cannot be watched."""
        called = [("forward", self._kind.forward), *((".".join(path), each) for path, each in self._same.items())]
        own, found = self.own_reads(), outside.reads(self._kind, [*called, *self._methods.items()], self._lines)
        return Reads(own.equal + found.equal, own.same + found.same, own.methods)

    @contextlib.contextmanager
    def _noting(self) -> Iterator[None]:
        self._running = True
        try:
            yield
        finally:
            self._running = False

    def _watched_class(self, kind: type[torch.nn.Module]) -> type[torch.nn.Module]:
        def get(twin: torch.nn.Module, name: str) -> object:
            # A property's own reads are noted in their turn.
            if not self._running or name in _BOOKKEEPING or isinstance(getattr(kind, name, None), property):
                return kind.__getattribute__(twin, name)
            try:
                value = kind.__getattribute__(twin, name)
            except AttributeError:
                try:
                    value = kind.__getattr__(twin, name)
                except AttributeError:
                    self._same[(name,)] = Missing
                    raise
                if isinstance(value, (torch.nn.Parameter, torch.nn.Module)):  # which the probe put there
                    return value
            if isinstance(value, types.MethodType) and value.__func__ is getattr(kind, name, None):
                self._methods[name] = value.__func__
                return value
            return self._note((name,), value)

        def put(twin: torch.nn.Module, name: str, value: object) -> None:
            if self._running:
                raise Unrecognised(f"its forward sets the attribute {name}")
            kind.__setattr__(twin, name, value)  # type: ignore[arg-type]

        return type(kind.__name__, (kind,), {"__getattribute__": get, "__setattr__": put})

    def _note(self, path: Path, value: object) -> object:
        """Notes that the forward has read a value, and returns what the forward is to get in its place."""
        if is_plain(value):
            self._equal[path] = copy.deepcopy(value)
        elif isinstance(value, (torch.Tensor, types.MethodType)) or not (callable(value) or hasattr(value, "__dict__")):
            raise Unrecognised(f"its forward depends on {'.'.join(path)}, which could change unnoticed")
        elif callable(value) or is_constant(value):
            self._same[path] = value
        else:
            return self._watched(path, value)
        return value

    def _watched(self, path: Path, target: object) -> object:
        """Returns a stand-in for something such as a config."""

        def get(_: object, name: str) -> object:
            if name == "__class__":
                return type(target)
            if not hasattr(target, name):
                self._same[(*path, name)] = Missing
            return self._note((*path, name), getattr(target, name))

        return type("Watched", (), {"__getattribute__": get})()
