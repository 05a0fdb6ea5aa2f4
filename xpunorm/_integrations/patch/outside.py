"""Finds what a forward has read from outside its module: globals, closures' variables and classes' attributes.

Python has no hook for such reads. So the lines that run are noted, and the names are then taken from their bytecode.
"""

import builtins
import contextlib
import copy
import dis
import itertools
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import torch

from .listed import OF_A_NORM, Unrecognised
from .watches import Missing, Place, Reads, is_constant, is_plain

_HARMLESS_BUILTINS = "len isinstance getattr hasattr callable min max sum abs round pow any all sorted".split()
# What these return is the same in every call, or is varied by the probe.
_HARMLESS_OF_TORCH = "promote_types is_grad_enabled is_autocast_enabled is_compiling is_scripting dropout".split()
_NOT_FOLLOWED = ("STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
Getter = Callable[[], object]


def _global_getter(function: types.FunctionType, name: str) -> Getter:
    """Returns a function that reads that global. Dynamo guards such a read as it does the model's own."""
    return types.FunctionType((lambda: builtins).__code__.replace(co_names=(name,)), function.__globals__)


def _cell_getter(cell: types.CellType) -> Getter:
    return types.FunctionType((lambda: cell).__code__, globals(), closure=(cell,))


def _package(value: object) -> str:
    name = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
    return str(name).partition(".")[0]


def _is_stateless(value: object) -> bool:
    """Whether it is a function or a class, of torch's or of Python's, whose result follows from its arguments."""
    if not callable(value) or isinstance(value, types.MethodType):
        return False
    name = getattr(value, "__name__", "")
    if _package(value) == "builtins":
        return isinstance(value, type) or name in _HARMLESS_BUILTINS
    is_listed = isinstance(value, type) or name in OF_A_NORM or name in _HARMLESS_OF_TORCH
    return _package(value) in ("math", "_operator") or (_package(value) == "torch" and is_listed)


def _own_classes(kind: type) -> list[type]:
    """Returns the class and its bases, apart from torch's `Module` and Python's own."""
    return [
        each
        for each in kind.__mro__
        if each is not torch.nn.Module and _package(each) not in ("builtins", "collections")
    ]


class Lines:
    """The lines that have run while it was noting, by their code."""

    def __init__(self) -> None:
        self._ran = defaultdict[types.CodeType, set[int | None]](set)

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        def note(frame: types.FrameType, event: str, argument: object) -> object:
            self._ran[frame.f_code].add(frame.f_lineno)
            return note

        earlier = sys.gettrace()
        sys.settrace(note)  # type: ignore[arg-type]
        try:
            yield
        finally:
            sys.settrace(earlier)

    def instructions(self, code: types.CodeType) -> Iterator[dis.Instruction]:
        """Yields the instructions on the lines that ran, in the code and in the functions nested in it."""
        ran = [range(start, end) for start, end, line in code.co_lines() if line in self._ran.get(code, ())]
        own = (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
        yield from (each for each in own if any(each.offset in span for span in ran))
        for inner in (each for each in code.co_consts if isinstance(each, types.CodeType)):
            yield from self.instructions(inner)


class _Search:
    def __init__(self, lines: Lines) -> None:
        self._lines, self._searched = lines, set[object]()
        self._classes: list[type] = []  # those that the code can get hold of
        self._names: dict[str, bool] = {}  # the attributes that it names, and whether it may ask for a missing one
        self.equal, self.same = dict[object, tuple[Place, object]](), dict[object, tuple[Place, object]]()

    def follow(self, value: object, label: str) -> None:
        """Goes on into the functions that a value holds. Raises unless the value can be watched."""
        if is_plain(value) or is_constant(value) or _is_stateless(value):
            return
        if isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, property):
            self.follow(value.fget, label)
        elif isinstance(value, (dict, tuple)):  # such as transformers' table of activations
            for each in (type(value), *(dict.values(value) if isinstance(value, dict) else value)):
                self.follow(each, label)
        elif isinstance(value, type):
            self.add_class(value)
        else:
            raise Unrecognised(f"its forward depends on {label}, which could change unnoticed")

    def _read(self, key: object, getter: Getter, label: str, names: Iterable[str]) -> None:
        """Notes a chain of attributes, as far as the first value that is compared whole. `key` names its start."""
        value, path, is_in_torch = getter(), list[str](), False
        for name in names:
            if is_plain(value) or is_constant(value) or isinstance(value, dict):
                break
            is_in_torch |= isinstance(value, types.ModuleType) and _package(value) in ("torch", "math")
            value, path = getattr(value, name, Missing), [*path, name]
        self.follow(value, ".".join((label, *path)))
        if is_in_torch and (callable(value) or isinstance(value, torch.dtype)):
            return
        if is_plain(value) or isinstance(value, dict):
            snapshot = copy.deepcopy(dict(dict.items(value)) if isinstance(value, dict) else value)
            self.equal[key, tuple(path)] = (getter, tuple(path)), snapshot
        else:
            self.same[key, tuple(path)] = (getter, tuple(path)), value

    def _function(self, function: types.FunctionType) -> None:
        if function in self._searched:
            return
        self._searched.add(function)
        code, cells = (
            function.__code__,
            dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)),
        )
        instructions = list(self._lines.instructions(code))
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()) if instructions else ()
        for default in defaults:
            if isinstance(default, (list, dict)):
                raise Unrecognised(f"its forward depends on a default of {code.co_name}, which could change unnoticed")
            self.follow(default, f"a default of {code.co_name}")
        for at, each in enumerate(instructions):
            name, following = each.argval, instructions[at + 1 :]
            attributes = [
                one.argval for one in itertools.takewhile(lambda one: one.opname in _ATTRIBUTE_LOADS, following)
            ]
            if each.opname in _NOT_FOLLOWED or name == "__dict__" or (each.opname == "STORE_DEREF" and name in cells):
                raise Unrecognised(f"its forward reaches {name} in a way that cannot be watched")
            if each.opname == "LOAD_GLOBAL" and name not in function.__globals__:
                self.follow(getattr(builtins, name, Missing), name)
            elif each.opname == "LOAD_GLOBAL":
                self._read((id(function.__globals__), name), _global_getter(function, name), name, attributes)
            elif each.opname == "LOAD_DEREF" and name in cells and name != "__class__":
                self._read(id(cells[name]), _cell_getter(cells[name]), name, attributes)
            elif each.opname in (*_ATTRIBUTE_LOADS, "LOAD_SUPER_ATTR", "LOAD_CONST") and isinstance(name, str):
                # Text such as "." names no attribute, and torch 2.8's Dynamo cannot guard on it.
                could_be_name = each.opname == "LOAD_CONST" and name.isidentifier()
                is_asked_for = could_be_name and not {"type", "__class__"}.isdisjoint(code.co_names)
                self._names[name] = self._names.get(name, False) or is_asked_for

    def add_class(self, kind: type) -> None:
        if kind not in self._classes:
            self._classes.append(kind)
            for member in (member for each in _own_classes(kind) for member in vars(each).values()):
                if isinstance(member, types.FunctionType):
                    self._function(member)

    def read_classes(self) -> None:
        """Watches each class's attribute of any name in the code, which may read it by `type(self)` or `super()`."""
        done = set[tuple[type, str]]()
        while waiting := [pair for pair in itertools.product(self._classes, self._names) if pair not in done]:
            done.update(waiting)
            for kind, name in waiting:
                owners = [each for each in _own_classes(kind) if name in vars(each)]
                for each in (kind, *owners) if owners or self._names[name] else ():
                    is_class_method = isinstance(getattr(each, name, None), types.MethodType)
                    path = [name, "__func__"] if is_class_method else [name]
                    self._read(each, _cell_getter(types.CellType(each)), each.__name__, path)


def reads(kind: type, called: Iterable[tuple[str, object]], lines: Lines) -> Reads:
    """Returns what the called functions, and those that they call, have read.

    Raises Unrecognised if it cannot be watched.
    """
    search = _Search(lines)
    search.add_class(kind)
    for label, function in called:
        search.follow(function, label)
    search.read_classes()
    return Reads(tuple(search.equal.values()), tuple(search.same.values()), ())
