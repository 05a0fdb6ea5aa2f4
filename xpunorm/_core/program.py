"""A prepared call, as data: what it allocates and launches, and where each pointer and count goes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from .direct import Direct
from .dtypes import dtype_name
from .layout import Layout, Tensors
from .problem import Problem
from .sizes import Term, replace_all

_Tree = TypeVar("_Tree")


class Explanation(NamedTuple):
    """The backend and the kernel that a call gets, and the reason."""

    backend: str
    kernel: str
    reason: str


@dataclass(frozen=True)
class Ref:
    """A tensor of the program: an operand, a result or a temporary."""

    name: str

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Address:
    """Where a tensor's first element lies."""

    tensor: Ref

    def __repr__(self) -> str:
        return f"&{self.tensor}"


@dataclass(frozen=True)
class CurrentStream:
    """The stream that is current on the problem's device when the program runs."""

    def __repr__(self) -> str:
        return "the current stream"


@dataclass(frozen=True)
class Allocate:
    target: Ref
    layout: Layout  # a dense one

    def __str__(self) -> str:
        return f"{self.target} = allocate {dtype_name(self.layout.dtype)}{list(self.layout.shape)}"


@dataclass(frozen=True)
class Fill:
    target: Ref
    value: int

    def __str__(self) -> str:
        return f"fill {self.target} with {self.value}"


@dataclass(frozen=True)
class Copy:
    target: Ref
    source: Ref

    def __str__(self) -> str:
        return f"copy {self.source} to {self.target}"


@dataclass(frozen=True)
class Kernel:
    """A compiled kernel, on one device."""

    name: str
    variant: str  # all that was fixed when it was compiled
    block: str  # where the arguments go in its argument block, as a format of `struct`; empty if it has none
    launch: Callable[..., None] = field(compare=False, repr=False)  # takes the work-groups, then the arguments


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    groups: int
    arguments: dict[str, object]  # in order: addresses, tensors, numbers and constants, or tuples of those
    direct: Direct | None = field(default=None, compare=False, repr=False)  # the same launch, where C can make it

    def __str__(self) -> str:
        arguments = ", ".join(f"{name}={value}" for name, value in self.arguments.items() if value is not None)
        return f"launch {self.kernel.name} on {self.groups} groups: {arguments}"


@dataclass(frozen=True)
class Compute:
    """An action in torch's own ops: `function(operands, *settings)` gives the results, both by name."""

    function: Callable[..., Tensors]
    settings: tuple[object, ...]
    operands: dict[str, Ref]
    results: dict[str, Ref]

    def __str__(self) -> str:
        results, operands = (", ".join(map(str, refs.values())) for refs in (self.results, self.operands))
        return f"{results} = {self.function.__name__}({operands})"


Action = Allocate | Fill | Copy | Launch | Compute


@dataclass(frozen=True)
class Program:
    """The actions that run a problem, for any tensors that have its given layouts and pass the guards.

    While it is planned, its numbers may be `Size`s. Once it is finished, those are formulas.
    """

    problem: Problem
    explanation: Explanation
    actions: tuple[Action, ...]
    guards: tuple[Term, ...] = ()
    fused: bool = False  # whether it is a GEMM op whose product runs in a kernel of ours

    def __str__(self) -> str:
        lines = [f"{self.problem.stage} on {self.explanation.backend}, {self.problem.device}: {self.problem.spec}"]
        lines += [
            f"given {name}: {dtype_name(layout.dtype)}{list(layout.shape)}, strides {list(layout.strides)}"
            for name, layout in self.problem.given.items()
        ]
        lines += [f"if {guard}" for guard in self.guards]
        return "\n  ".join([*lines, *map(str, self.actions), f"return {', '.join(self.problem.results)}"])


def renamed(tree: _Tree, names: Mapping[str, str]) -> _Tree:
    """Returns the same actions, with each tensor in `names` replaced by the one that it maps to."""
    return replace_all(tree, Ref, lambda ref: Ref(names.get(ref.name, ref.name)))


def refs(*names: str) -> dict[str, Ref]:
    """Returns the operands or results of a `Compute` whose function knows the tensors by their names in the program."""
    return {name: Ref(name) for name in names}
