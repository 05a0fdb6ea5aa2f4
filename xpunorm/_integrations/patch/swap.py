"""Changes a module's forward by giving it a subclass of its own class.

An instance's `forward` attribute would not do. transformers deletes it when it applies hub kernels,
accelerate owns it for its hooks, and a deep copy or a replica of the module would call the original.
The subclass keeps its base's name, because transformers, PEFT and FSDP go by class names.
"""

import contextlib
import inspect
import threading
import types
from collections.abc import Callable, Iterator
from functools import cache, update_wrapper
from typing import NamedTuple, Protocol

import torch
from torch.nn import Module

from ... import _compat

STATE = "_xpunorm"  # the attribute of a swapped module that holds what its forward needs; None runs its own
Settings = dict[str, str | None]  # what the user asked of `patch`, which is all that a pickle holds
_is_compiling = torch.compiler.is_dynamo_compiling
_thread = threading.local()


class State(Protocol):
    @property
    def settings(self) -> Settings: ...

    @property
    def forward(self) -> Callable[..., object]:
        """The class's forward, as it was probed."""

    @property
    def runs_in_exports(self) -> bool:
        """Whether an exported or traced model is to hold our ops. Without them, it loads without xpunorm."""

    def run(self, module: Module, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        """Returns the forward's result. Returns NotImplemented, with nothing done, if the module's own is to run."""


class _Swapped(NamedTuple):
    base: type[Module]
    role: str


# For each role, what probes a module that has been loaded or copied. A pickle that held the findings
# would tie them to one release, of xpunorm and of the module's own code.
ROLES: dict[str, Callable[[Module, Settings], State | None]] = {}
# For some roles, what gives the further members of the subclass of a given class.
MEMBERS: dict[str, Callable[[type[Module]], dict[str, object]]] = {}
_RENEWED_ROLES: set[str] = set()  # whose states hold tensors that are made from the module's own
_CHANGING_METHODS = ("_apply", "_load_from_state_dict")  # which `to` and `load_state_dict` call on each module


def add_renewed_role(role: str, make: Callable[[Module, str | None], State]) -> None:
    """Adds a role whose state is made anew whenever the module is moved, cast or loaded. `make` takes the backend."""
    ROLES[role] = lambda module, settings: make(module, settings.get("backend"))
    _RENEWED_ROLES.add(role)


def made(role: str, module: Module, settings: Settings) -> State | None:
    """Returns a new state for the module. Any tensor in it can serve a later backward."""
    with torch.inference_mode(False), torch.no_grad():
        return ROLES[role](module, settings)


def renew(module: Module) -> None:
    if (state := vars(module).get(STATE)) is not None:
        vars(module)[STATE] = made(role_of(module) or "", module, state.settings)


def _renewing(method: Callable[..., object]) -> Callable[..., object]:
    def change(self: Module, *args: object, **kwargs: object) -> object:
        result = method(self, *args, **kwargs)
        renew(self)
        return result

    return change


def role_of(module: Module) -> str | None:
    swapped: _Swapped | None = getattr(type(module), "_xpunorm_swapped", None)
    return swapped and swapped.role


def original_class(module: Module) -> type[Module]:
    swapped: _Swapped | None = getattr(type(module), "_xpunorm_swapped", None)
    return type(module) if swapped is None else swapped.base


def state_of(module: Module) -> object:
    return vars(module).get(STATE)


def patched_module(base: type[Module], role: str) -> Module:
    """Returns an empty module of that class. Once pickle has filled it, it is patched in that role, such as "norm"."""
    return object.__new__(_subclass(base, role))  # type: ignore[arg-type]  # mypy takes the class for unhashable


patched_module.__module__ = "xpunorm.saved"


@contextlib.contextmanager
def tracing_own_forwards() -> Iterator[None]:
    """Has this thread's traces pass over what `patch` did. The rewriter finds the same norms, in half the time."""
    _thread.traces_own_forwards = True
    try:
        yield
    finally:
        _thread.traces_own_forwards = False


@_compat.constant_while_tracing
def _traces_own_forwards() -> bool:
    return getattr(_thread, "traces_own_forwards", False)


def _run(
    module: Module, base: type[Module], can_be_skipped: bool, args: tuple[object, ...], kwargs: dict[str, object]
) -> object:
    if can_be_skipped and _is_compiling() and _traces_own_forwards():
        return base.forward(module, *args, **kwargs)
    state: State | None = getattr(module, STATE, None)  # a wrapper may keep this forward after it has been undone
    if state is not None and state.forward is base.forward and (state.runs_in_exports or not _compat.is_exporting()):
        if (result := state.run(module, args, kwargs)) is not NotImplemented:
            return result
    return base.forward(module, *args, **kwargs)


def _forward_of(base: type[Module], can_be_skipped: bool) -> Callable[..., object]:
    run = _run

    def forward(self: Module, *args: object, **kwargs: object) -> object:
        return run(self, base, can_be_skipped, args, kwargs)

    # torch.jit.script compiles the source of the function that this wraps, but with this one's globals.
    names = getattr(inspect.unwrap(base.forward), "__globals__", globals())
    return update_wrapper(types.FunctionType(forward.__code__, names, closure=forward.__closure__), base.forward)


def is_our_forward(code: types.CodeType) -> bool:
    return code.co_filename == __file__


@cache
def _subclass(base: type[Module], role: str) -> type[Module]:
    def reduce(self: Module, protocol: int) -> tuple[object, ...]:
        contents, state = dict(self.__getstate__()), vars(self).get(STATE)
        return patched_module, (base, role), contents | {STATE: state and state.settings}

    def fill(self: Module, contents: dict[str, object]) -> None:
        base.__setstate__(self, contents | {STATE: None})
        if isinstance(settings := contents.get(STATE), dict):
            vars(self)[STATE] = made(role, self, settings) if role in _RENEWED_ROLES else ROLES[role](self, settings)

    ignored = [*getattr(base, "__jit_ignored_attributes__", ()), STATE]
    members = {
        "__jit_ignored_attributes__": ignored,
        "forward": _forward_of(base, can_be_skipped=role not in _RENEWED_ROLES),
        "__reduce_ex__": reduce,
        "__setstate__": fill,
    }
    members |= {name: _renewing(getattr(base, name)) for name in _CHANGING_METHODS if role in _RENEWED_ROLES}
    members |= MEMBERS[role](base) if role in MEMBERS else {}
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    kind = type(base.__name__, (base,), {**members, **names, STATE: None, "_xpunorm_swapped": _Swapped(base, role)})
    _compat.quantise_as(kind, base)
    return kind


def bound_forwards(module: Module) -> list[str]:
    """Names the instance attributes that hold the class's forward, as accelerate's `_old_forward` does."""
    own = type(module).forward
    return [
        name
        for name, v in vars(module).items()
        if isinstance(v, types.MethodType) and v.__func__ is own and v.__self__ is module
    ]


def obstacle(module: Module) -> str | None:
    if "forward" in vars(module) and not bound_forwards(module):
        return "something else has replaced its forward"
    if torch.nn.utils.parametrize.is_parametrized(module):
        return "its parameters are parametrized"
    return None


def _set_class(module: Module, kind: type[Module]) -> None:
    bound = bound_forwards(module)
    module.__class__ = kind
    for name in bound:
        vars(module)[name] = types.MethodType(kind.forward, module)


def swap(module: Module, role: str, state: State | None) -> None:
    vars(module)[STATE] = state
    if original_class(module) is type(module):
        _set_class(module, _subclass(type(module), role))  # type: ignore[arg-type]


def restore(module: Module) -> None:
    """Unpatches a module. Where FSDP has put a class of its own on top, only the state can go."""
    vars(module).pop(STATE, None)
    if "_xpunorm_swapped" in vars(type(module)):
        _set_class(module, original_class(module))
