"""Runs programs in Python, by turning each into two straight-line functions.

A loop over a program's actions would cost more host time than its launch does. For an RMSNorm, in short:

    def match(tensors):
        input = tensors["input"]
        input_size0, _ = shape = input.shape
        start, input_address = input.storage_offset() * 2, input.data_ptr()
        if shape != (input_size0, 4096) or input.stride() != (4096, 1) or input.dtype is not c0: return None
        if input.is_neg() or input.untyped_storage().nbytes() < start + 2 * input_size0 * 4096: return None
        if not ((input_size0 != 0) and ((input_address % 16) == 0)): return None
        return (input_size0, input_address)

    def execute(tensors, sizes):
        (input_size0, input_address) = sizes
        out = allocate((input_size0, 4096), (4096, 1), c1)
        c2(input_size0, input_address, out.data_ptr(), input_size0)
        return {"out": out}

Only names from the table of operands, and integers, are written as text. All else is passed as an object.
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from .. import _compat
from .._core.layout import Layout, Tensors
from .._core.program import Action, Address, Allocate, Compute, Copy, CurrentStream, Fill, Launch, Program, Ref
from .._core.sizes import Symbol, Term, replace_all

Sizes = tuple[int, ...]  # a program's arguments, in the order of `arguments_of`
Allocator = Callable[..., torch.Tensor]  # as torch.empty(shape, dtype=, device=)


class Functions(NamedTuple):
    match: Callable[[Tensors], Sizes | None]  # None if the program does not serve these tensors
    execute: Callable[[Tensors, Sizes], Tensors]  # gives the results that it allocated


def symbols(tree: object) -> list[Symbol]:
    """Returns the symbols that occur in a nest of formulas, in order."""
    found: dict[Symbol, None] = {}

    def note(leaf: object) -> None:
        found.update(dict.fromkeys(symbols((leaf.left, leaf.right)) if isinstance(leaf, Term) else [leaf]))  # type: ignore[list-item]

    replace_all(tree, (Symbol, Term), note)
    return list(found)


def _varies(tree: object) -> bool:
    """Whether anything in the nest can differ from call to call."""
    found: list[object] = []
    replace_all(tree, (Symbol, Term, Ref, CurrentStream), found.append)
    return bool(found)


class _Writer:
    def __init__(self, program: Program, allocate: Allocator | None) -> None:
        self.program, device = program, program.problem.device

        def substitute(shape: Sizes, strides: Sizes, dtype: torch.dtype) -> torch.Tensor | None:
            return allocate and allocate(shape, dtype=dtype, device=device)

        self.objects: dict[str, object] = {"allocate": substitute if allocate else _compat.allocator(device)}

    def value(self, value: object) -> str:
        if value is None or type(value) in (int, bool) or isinstance(value, (Symbol, Term, Ref)):
            return repr(value)
        if isinstance(value, Address):
            given = self.program.problem.given.get(value.tensor.name)
            return repr(given.address) if given and symbols(given.address) else f"{value.tensor}.data_ptr()"
        if isinstance(value, CurrentStream):
            device = self.program.problem.device
            return f"{self.constant(_compat.raw_stream_getter(device.type))}({device.index:d})"
        if isinstance(value, tuple) and (type(value) is tuple or _varies(value)):
            items = f"({''.join(f'{self.value(item)}, ' for item in value)})"
            return items if type(value) is tuple else self.constant(type(value)) + items
        return self.constant(value)

    def constant(self, value: object) -> str:
        self.objects[name := f"c{len(self.objects)}"] = value
        return name

    def _unpacking(self, name: str, numbers: tuple[int, ...], kind: str) -> str:
        """Returns the code that binds symbols to a tensor's shape or strides.

        Another rank makes it raise ValueError.
        """
        own = [repr(each) if each == Symbol(name, kind, dim) else "_" for dim, each in enumerate(numbers)]  # type: ignore[comparison-overlap]
        return f"{', '.join(own)}, = " if set(own) - {"_"} else ""

    def _admit(self, name: str, layout: Layout) -> Iterator[str]:
        """Yields the lines that hold a tensor to what its program was planned for. No other place does that."""
        address, size = Symbol(name, "address"), layout.dtype.itemsize
        yield f"{name} = tensors[{name!r}]"
        yield f"{self._unpacking(name, layout.shape, 'size')}shape = {name}.shape"
        differences = [
            f"shape != {self.value(layout.shape)}",
            f"{name}.dtype is not {self.constant(layout.dtype)}",
            f"{name}.device != {self.constant(layout.device)}",
        ]
        if unpacking := self._unpacking(name, layout.strides, "stride"):  # a view, whose strides the guards check
            yield f"{unpacking}{name}.stride()"
            span = "1" + "".join(f" + ({count} - 1) * {step}" for count, step in zip(*layout[:2], strict=True))
        else:
            differences.append(f"{name}.stride() != {self.value(layout.strides)}")
            span = _fixed_span(layout)
        yield f"if {' or '.join(differences)}: return None"
        # It may be negated lazily, have no memory at all, or have had its storage freed. See memory.py.
        yield f"start, {address} = {name}.storage_offset() * {size}, {name}.data_ptr()"
        missing = f"{address} == start or {name}.untyped_storage().nbytes() < start + {size} * ({span})"
        yield f"if {name}.is_neg() or (({missing}) and {name}.numel()): return None"

    def match(self, sizes: str) -> Iterator[str]:
        for name, layout in self.program.problem.given.items():
            yield from self._admit(name, layout)
        if self.program.guards:
            yield f"if not ({' and '.join(map(repr, self.program.guards))}): return None"
        yield f"return {sizes}"

    def _action(self, action: Action) -> Iterator[str]:
        match action:
            case Allocate(target, layout):
                yield f"{target} = allocate{self.value((layout.shape, layout.strides, layout.dtype))}"
            case Fill(target, value):
                yield f"{target}.fill_({value})" if value else f"{target}.zero_()"
            case Copy(target, source):
                yield f"{target}.copy_({source}.detach())"
            case Launch(kernel, groups, arguments):
                yield self.constant(kernel.launch) + self.value((groups, *arguments.values()))
            case Compute(function, settings, operands, results):
                arguments_text = ", ".join([_dictionary(operands), *map(self.constant, settings)])
                yield f"computed = {self.constant(function)}({arguments_text})"
                yield from (f"{target} = computed[{name!r}]" for name, target in results.items())

    def execute(self, sizes: str) -> Iterator[str]:
        yield f"{sizes} = sizes"
        lines = [line for action in self.program.actions for line in self._action(action)]
        words = set(re.findall(r"\w+", " ".join(lines)))
        yield from (f"{name} = tensors[{name!r}]" for name in self.program.problem.given if name in words)
        yield from lines
        yield f"return {_dictionary({name: Ref(name) for name in self.program.problem.results})}"


def _fixed_span(layout: Layout) -> str:
    """Returns the elements from the first to the last, where the tensor is dense or all its numbers are constants."""
    if symbols(layout.shape):
        return f"{layout.shape[0]} * {layout.strides[0]}"
    return str(1 + sum((count - 1) * step for count, step in zip(layout.shape, layout.strides, strict=True)))


def _dictionary(tensors: dict[str, Ref]) -> str:
    return "{" + ", ".join(f"{name!r}: {tensor}" for name, tensor in tensors.items()) + "}"


def arguments_of(program: Program) -> list[Symbol]:
    """Returns the row counts, strides and addresses that `match` reads from the tensors, and hands to `execute`."""
    return symbols(program.problem.given)


def functions(program: Program, allocate: Allocator | None = None) -> Functions:
    """Writes a program's two functions. With `allocate` in place of torch's, a test can put canaries around buffers."""
    writer = _Writer(program, allocate)
    sizes = writer.value(tuple(arguments_of(program)))
    definitions = {"match(tensors)": writer.match(sizes), "execute(tensors, sizes)": writer.execute(sizes)}
    source = "".join(f"def {head}:\n" + "".join(f"    {line}\n" for line in body) for head, body in definitions.items())
    made: dict[str, Callable[..., object]] = {}
    exec(compile(source, f"<xpunorm {program.explanation.kernel}>", "exec"), writer.objects, made)
    return Functions(**made)  # type: ignore[arg-type]
