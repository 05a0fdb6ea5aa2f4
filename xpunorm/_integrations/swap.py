"""Changes a module's forward by giving it a subclass of its own class.

An instance's `forward` attribute would not do. transformers deletes it when it applies hub kernels,
accelerate owns it for its hooks, and a deep copy or a replica of the module would call the original.
The subclass keeps its base's name, because transformers, PEFT and FSDP go by class names.
"""

import types
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch

STATE = "_xpunorm"  # the attribute of a swapped module that holds what its forward needs


def original_class(module: torch.nn.Module) -> Any:
    return getattr(type(module), "_xpunorm_base", type(module))


def is_swapped(module: torch.nn.Module) -> bool:
    return hasattr(type(module), "_xpunorm_base")


def _rebuild(base: Any, make_forward: Callable[[Any], Any]) -> Any:
    return object.__new__(_subclass(base, make_forward))


@cache
def _subclass(base: Any, make_forward: Callable[[Any], Any]) -> type:
    def reduce(self: torch.nn.Module, protocol: int) -> tuple[Any, ...]:
        return _rebuild, (base, make_forward), self.__getstate__()

    members = {"forward": wraps(base.forward)(make_forward(base.forward)), "__reduce_ex__": reduce}
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    return type(base.__name__, (base,), members | names | {"_xpunorm_base": base})


def _bound_forwards(module: torch.nn.Module) -> list[str]:
    """Instance attributes that hold the class's forward, as accelerate's `_old_forward` does."""
    own = type(module).forward
    return [
        name
        for name, v in vars(module).items()
        if isinstance(v, types.MethodType) and v.__func__ is own and v.__self__ is module
    ]


def obstacle(module: torch.nn.Module) -> str | None:
    if "forward" in vars(module) and not _bound_forwards(module):
        return "something else has replaced its forward"
    if torch.nn.utils.parametrize.is_parametrized(module):
        return "its parameters are parametrized"
    return None


def _set_class(module: torch.nn.Module, kind: Any) -> None:
    bound = _bound_forwards(module)
    module.__class__ = kind
    for name in bound:
        vars(module)[name] = types.MethodType(kind.forward, module)


def swap(module: torch.nn.Module, make_forward: Callable[[Any], Any], state: Any) -> None:
    """The new forward is `make_forward(the class's forward)`."""
    vars(module)[STATE] = state
    if not is_swapped(module):
        _set_class(module, _subclass(original_class(module), make_forward))


def restore(module: torch.nn.Module) -> None:
    if "_xpunorm_base" in vars(type(module)):
        _set_class(module, original_class(module))
        del vars(module)[STATE]
    elif is_swapped(module):  # FSDP has put a class of its own on top, so only the state can go
        vars(module)[STATE] = None
