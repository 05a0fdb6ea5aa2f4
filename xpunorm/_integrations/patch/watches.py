"""What a forward read while it was probed. A finding holds only for as long as all of that stays the same."""

import enum
from collections.abc import Callable
from typing import NamedTuple

import torch

Path = tuple[str, ...]  # of attributes: ("config", "scale") is `config.scale`
Place = tuple[Callable[[], object] | None, Path]  # from what that function returns, or with None from the module


class Missing:
    """Stands for an attribute that was looked for and not found."""


def is_plain(value: object) -> bool:
    """Whether it can be copied, and compared by its value."""
    if isinstance(value, (tuple, list)):
        return all(map(is_plain, value))
    return value is None or isinstance(value, (bool, int, float, str, torch.dtype))


def is_constant(value: object) -> bool:
    """Whether it never changes, and is compared by its identity."""
    return value is Missing or isinstance(value, enum.Enum)


def _follow(module: torch.nn.Module, place: Place) -> object:
    found = module if place[0] is None else place[0]()
    for name in place[1]:
        found = getattr(found, name, Missing)
    return found


class Reads(NamedTuple):
    equal: tuple[tuple[Place, object], ...]
    same: tuple[tuple[Place, object], ...]  # functions, and other things that have no equality to go by
    methods: tuple[tuple[str, Callable[..., object]], ...]  # the class's functions that it called on itself

    def hold_for(self, module: torch.nn.Module) -> bool:
        for place, value in self.equal:
            if isinstance(value, dict) and torch.compiler.is_dynamo_compiling():  # which compares dicts in its own way
                return False
            found = _follow(module, place)
            if isinstance(found, torch.Tensor) or found != value:
                return False
        for place, value in self.same:
            if _follow(module, place) is not value:
                return False
        for name, function in self.methods:
            if name in module.__dict__ or getattr(type(module), name, None) is not function:
                return False
        return True

    def own_values(self) -> dict[str, object]:
        """Returns the plain values among the module's own attributes that were read."""
        return {path[0]: value for (root, path), value in self.equal if root is None and len(path) == 1}

    def without(self, *names: str | None) -> "Reads":
        """Leaves out attributes of the module that are read anew at each call, or that make no difference."""
        dropped = [(None, (name,)) for name in names]
        return self._replace(equal=tuple(read for read in self.equal if read[0] not in dropped))
