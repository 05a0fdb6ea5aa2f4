"""Notes what a forward reads from its module while it is probed, so that a later change is noticed.

What a probe found holds only for as long as all of that stays the same.
"""

import contextlib
import copy
import enum
import types
from collections.abc import Iterator
from typing import NamedTuple

import torch

Path = tuple[str, ...]  # ("config", "scale") is module.config.scale
_BOOKKEEPING = frozenset([*vars(torch.nn.Module()), "__class__", "__dict__"])  # with `training`, which probes vary


class Unrecognised(Exception):
    """With the reason, as the report gives it."""


class _Missing:
    """Stands for an attribute that was looked for and not found."""


def is_plain(value: object) -> bool:
    if isinstance(value, (tuple, list)):
        return all(map(is_plain, value))
    return value is None or isinstance(value, (bool, int, float, str, torch.dtype))


def _follow(found: object, path: Path) -> object:
    for name in path:
        found = getattr(found, name, _Missing)
    return found


class Reads(NamedTuple):
    equal: tuple[tuple[Path, object], ...]
    same: tuple[tuple[Path, object], ...]  # functions, and other things that have no equality to go by
    methods: tuple[tuple[str, object], ...]  # the class's functions that it called on itself

    def hold_for(self, module: torch.nn.Module) -> bool:
        for path, value in self.equal:
            found = _follow(module, path)
            if isinstance(found, torch.Tensor) or found != value:
                return False
        for path, value in self.same:
            if _follow(module, path) is not value:
                return False
        for name, function in self.methods:
            if name in module.__dict__ or getattr(type(module), name, None) is not function:
                return False
        return True

    def without(self, *names: str | None) -> "Reads":
        """For attributes that are read anew at each call, or that make no difference."""
        return self._replace(equal=tuple(read for read in self.equal if read[0] not in [(name,) for name in names]))


class Reader:
    """Runs a module's own forward on a twin of it, whose parameters and children may be replaced."""

    def __init__(self, module: torch.nn.Module, kind: type[torch.nn.Module]) -> None:
        self._equal: dict[Path, object] = {}
        self._same: dict[Path, object] = {}
        self._methods: dict[str, object] = {}
        self._forward, self._running = kind.forward, False
        self.twin: torch.nn.Module = object.__new__(self._watched_class(kind))
        vars(self.twin).update(
            {name: copy.copy(v) if isinstance(v, (dict, list)) else v for name, v in vars(module).items()}
        )

    def run(self, *args: object, **kwargs: object) -> object:
        with self._noting():
            return self._forward(self.twin, *args, **kwargs)

    def reads(self) -> Reads:
        return Reads(tuple(self._equal.items()), tuple(self._same.items()), tuple(self._methods.items()))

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
                    self._same[(name,)] = _Missing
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
        """What the forward is given for it."""
        if is_plain(value):
            self._equal[path] = copy.deepcopy(value)
        elif isinstance(value, (torch.Tensor, types.MethodType)) or not (callable(value) or hasattr(value, "__dict__")):
            raise Unrecognised(f"its forward depends on {'.'.join(path)}, which could change unnoticed")
        elif callable(value) or isinstance(value, enum.Enum):
            self._same[path] = value
        else:
            return self._watched(path, value)
        return value

    def _watched(self, path: Path, target: object) -> object:
        """A stand-in for something such as a config."""

        def get(_: object, name: str) -> object:
            if name == "__class__":
                return type(target)
            if not hasattr(target, name):
                self._same[(*path, name)] = _Missing
            return self._note((*path, name), getattr(target, name))

        return type("Watched", (), {"__getattribute__": get})()
