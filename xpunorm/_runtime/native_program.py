"""Describes a program to the native executor, as tuples in the order of the structs in `sycl_src/executor`.

Each number gets a register, and each tensor a place in the call's frame.
"""

import itertools
import struct
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch

from .. import _compat
from .._core.direct import CudaTarget, Field, OwnSubmit, QueueTarget
from .._core.layout import Layout, Tensors
from .._core.program import Action, Address, Allocate, Compute, Copy, Fill, Launch, Program, Ref
from .._core.sizes import Symbol, Term
from . import executor
from .executor import Sizes

OPERATORS = ("constant", "+", "*", "//", "%", "min", "max", "==", "!=", "<", ">=")
_DEVICES = ("cpu", "cuda", "xpu")
_Description = tuple[object, ...]


class NativeProgram(NamedTuple):
    match: Callable[[Tensors], Sizes | None]
    execute: Callable[[Tensors, Sizes], Tensors] | None  # None if a kernel can be launched only from Python
    capsule: object


def _fill(value: int, tensors: Tensors) -> None:
    tensors["target"].fill_(value) if value else tensors["target"].zero_()


def _copy(tensors: Tensors) -> None:
    tensors["target"].copy_(tensors["source"].detach())


def _compute(function: Callable[..., Tensors], settings: tuple[object, ...], tensors: Tensors) -> Tensors:
    return function(tensors, *settings)


def _device(device: torch.device) -> _Description:
    if (exchange := _compat.dlpack_exchange()) is None:
        return device, 0, 0, None
    kind = 1 if device.type == "cpu" else 10 if torch.version.hip else 2  # DLPack's numbers
    return device, kind, -1 if device.index is None else device.index, exchange


def _queue_target(target: QueueTarget) -> _Description:
    through = ((target.through,), ()) if isinstance(target.through, OwnSubmit) else ((), (target.through,))
    return *through, target.wait, target.kernel_for


def _symbols(name: str, layout: Layout) -> Iterator[tuple[Symbol, object]]:
    """Yields each number of an operand, in the order of its registers, with what it must equal."""
    yield (address := Symbol(name, "address")), address
    for kind, numbers in (("size", layout.shape), ("stride", layout.strides)):
        yield from ((Symbol(name, kind, dim), number) for dim, number in enumerate(numbers))


class _Steps:
    """Works out formulas, each once."""

    def __init__(self, known: dict[object, int], fresh: Iterator[int]) -> None:
        self.known, self._fresh, self.steps = dict(known), fresh, list[_Description]()

    def register(self, formula: Any) -> int:  # noqa: ANN401
        if formula not in self.known:
            if isinstance(formula, Term):
                name, left, right = formula.operator, self.register(formula.left), self.register(formula.right)
            else:
                name, left, right = "constant", int(formula), 0
            self.known[formula] = next(self._fresh)
            self.steps.append((OPERATORS.index(name), self.known[formula], left, right))
        return self.known[formula]

    def registers(self, formulas: Iterable[object]) -> tuple[int, ...]:
        return tuple(map(self.register, formulas))


class _Describer:
    def __init__(self, program: Program) -> None:
        self.program, self.fresh, given = program, itertools.count(), program.problem.given
        self.wanted = {symbol: number for name in given for symbol, number in _symbols(name, given[name])}
        self.loaded: dict[object, int] = {symbol: next(self.fresh) for symbol in self.wanted}
        self.arguments = {symbol: self.loaded[symbol] for symbol in executor.arguments_of(program)}
        self.formulas = _Steps(self.arguments, self.fresh)  # type: ignore[arg-type]
        self.tensors = {name: at for at, name in enumerate(given)}
        self.addresses = {name: self.loaded[Symbol(name, "address")] for name in given}
        self.launches = [action.direct for action in program.actions if isinstance(action, Launch)]
        fields = [field for direct in self.launches if direct for field in direct.fields]
        read = {field.value.tensor.name for field in fields if isinstance(field.value, Address)}
        self.addresses |= {name: next(self.fresh) for name in sorted(read - given.keys())}

    def _named(self, name: str, tensor: Ref) -> _Description:
        return name, self.tensors.setdefault(tensor.name, len(self.tensors)), self.addresses.get(tensor.name, -1)

    def _field(self, field: Field) -> _Description:
        value, size = field.value, struct.calcsize(field.code)
        register = self.addresses[value.tensor.name] if isinstance(value, Address) else self.formulas.register(value)
        least = -(2 ** (8 * size - 1)) if field.code.islower() or size == 8 else 0
        return field.offset, size, least, least + 2 ** (8 * size) - 1, register

    def _launch(self, launch: Launch) -> _Description:
        assert launch.direct is not None
        (on, group_size, stream, fail), size, fields = launch.direct
        constants, varying = bytearray(size), []
        for field in fields:
            if isinstance(field.value, (Address, Symbol, Term)):
                varying.append(self._field(field))
            else:
                struct.pack_into("<" + field.code, constants, field.offset, field.value)
        targets = ((on,), ()) if isinstance(on, CudaTarget) else ((), (_queue_target(on),))
        groups = self.formulas.register(launch.groups)
        return bytes(constants), stream, fail, tuple(varying), groups, group_size, *targets

    def _in_torch(self, function: object, operands: dict[str, Ref], results: dict[str, Ref]) -> _Description:
        named = (tuple(itertools.starmap(self._named, each.items())) for each in (operands, results))
        return (), ((function, *named),), ()

    def _action(self, action: Action) -> _Description:
        match action:
            case Allocate(target, layout):
                numbers = map(self.formulas.registers, (layout.shape, layout.strides))
                return ((self._named(target.name, target), *numbers, layout.dtype),), (), ()
            case Fill(target, value):
                return self._in_torch(partial(_fill, value), {"target": target}, {})
            case Copy(target, source):
                return self._in_torch(_copy, {"target": target, "source": source}, {})
            case Compute(function, settings, operands, results):
                return self._in_torch(partial(_compute, function, settings), operands, results)
            case Launch():
                return (), (), (self._launch(action),)

    def describe(self, with_actions: bool) -> _Description:
        problem, guards = self.program.problem, _Steps(self.loaded, self.fresh)
        guards.registers(Term("==", symbol, each) for symbol, each in self.wanted.items() if each != symbol)  # type: ignore[arg-type]
        guards.registers(self.program.guards)
        operands = tuple(
            (name, layout.dtype, layout.dtype.itemsize, len(layout.shape), self.addresses[name])
            for name, layout in problem.given.items()
        )
        actions = tuple(map(self._action, self.program.actions if with_actions else ()))
        results = tuple(self._named(name, Ref(name)) for name in problem.results)
        steps = (tuple(guards.steps), tuple(self.formulas.steps), tuple(self.arguments.values()))
        return _device(problem.device), operands, *steps, _compat.allocator(problem.device), actions, results


def of(program: Program, extension: ModuleType) -> NativeProgram | None:
    """Hands a program to the native executor. Returns None for one that is past that executor's limits."""
    if program.problem.device.type not in _DEVICES:
        return None
    describer = _Describer(program)
    executes = all(
        direct is not None
        and direct.size <= extension.MAX_BLOCK
        and len(getattr(direct.target.on, "parameters", ())) <= extension.MAX_PARAMETERS
        for direct in describer.launches
    )
    description = describer.describe(executes)
    if next(describer.fresh) > extension.MAX_REGISTERS or len(describer.tensors) > extension.MAX_TENSORS:
        return None
    match, execute = extension.program(description)
    return NativeProgram(match, execute if executes else None, match.__self__)
