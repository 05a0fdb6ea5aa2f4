"""Integers that a program takes as arguments: row counts, the strides of views, and addresses.

A planner is handed `Size`s in place of those ints, and need not know it. Arithmetic on a `Size` gives
another, which remembers its formula as a `Term`. A comparison gives the answer for the call at hand, and
notes it as a guard. So the program that results is right for every call whose sizes pass its guards.

A `Size` does not convert to an int, and has no hash: nothing can come to depend on its value unnoticed.
"""

import dataclasses
import operator
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar, cast

_Tree = TypeVar("_Tree")
_Leaf = TypeVar("_Leaf")

_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "min": min,
    "max": max,
}
_COMPARISONS = {"==": operator.eq, "!=": operator.ne, "<": operator.lt, ">=": operator.ge}
_OPPOSITES = {"==": "!=", "!=": "==", "<": ">=", ">=": "<"}


@dataclasses.dataclass(frozen=True)
class Symbol:
    """A number that is read from a tensor at each call."""

    tensor: str
    kind: str  # "size", "stride" or "address"
    dim: int | None = None

    def __repr__(self) -> str:
        return f"{self.tensor}_{self.kind}{'' if self.dim is None else self.dim}"


@dataclasses.dataclass(frozen=True)
class Term:
    """One arithmetic operation, or one comparison, in a formula. It prints as Python."""

    operator: str
    left: "Formula"
    right: "Formula"

    def __repr__(self) -> str:
        if self.operator.isalpha():
            return f"{self.operator}({self.left}, {self.right})"
        return f"({self.left} {self.operator} {self.right})"


Formula = int | Symbol | Term
Guards = dict[Term, None]  # a set that keeps its order


class _Product(NamedTuple):
    """A formula as a number times sorted factors, so that equal products look alike, and need no guard."""

    number: int
    factors: tuple[Formula, ...]

    @classmethod
    def of(cls, formula: Formula) -> "_Product":
        if isinstance(formula, Term) and formula.operator == "*":
            return cls.of(formula.left).times(cls.of(formula.right))
        return cls(formula, ()) if isinstance(formula, int) else cls(1, (formula,))

    def times(self, other: "_Product") -> "_Product":
        return _Product(self.number * other.number, tuple(sorted(self.factors + other.factors, key=repr)))

    def formula(self) -> Formula:
        result: Formula = self.number
        for factor in self.factors if self.number else ():
            result = factor if result == 1 else Term("*", result, factor)
        return result


def _simplified(name: str, left: Formula, right: Formula) -> Formula:
    if name == "*":
        return _Product.of(left).times(_Product.of(right)).formula()
    if name == "+" and right == 0:
        return left
    if name in ("//", "%") and isinstance(right, int) and (product := _Product.of(left)).number % right == 0:
        return 0 if name == "%" else _Product(product.number // right, product.factors).formula()
    return Term(name, left, right)


class Size:
    __slots__ = ("_guards", "formula", "value")

    def __init__(self, formula: Formula, value: int, guards: Guards) -> None:
        self.formula, self.value, self._guards = formula, value, guards

    def combine(self, name: str, other: int) -> int:
        if not isinstance(other, (int, Size)):
            raise TypeError(f"a Size has no arithmetic with a {type(other).__name__}")
        formula = _simplified(name, self.formula, formula_of(other))
        value = _ARITHMETIC[name](self.value, value_of(other))
        return value if isinstance(formula, int) else cast(int, Size(formula, value, self._guards))

    def _decide(self, name: str, left: object, right: object) -> bool:
        answer: bool = _COMPARISONS[name](value_of(left), value_of(right))
        if formula_of(left) != formula_of(right):
            self._guards[Term(name if answer else _OPPOSITES[name], formula_of(left), formula_of(right))] = None
        return answer

    def __add__(self, other: int) -> int:
        return self.combine("+", other)

    def __mul__(self, other: int) -> int:
        return self.combine("*", other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: int) -> int:
        return self + -1 * other

    def __floordiv__(self, other: int) -> int:
        return self.combine("//", other)

    def __rfloordiv__(self, other: int) -> int:
        return Size(other, other, self._guards).combine("//", cast(int, self))

    def __mod__(self, other: int) -> int:
        return self.combine("%", other)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, (int, Size)) and self._decide("==", self, other)

    def __bool__(self) -> bool:
        return self != 0

    def __lt__(self, other: int) -> bool:
        return self._decide("<", self, other)

    def __ge__(self, other: int) -> bool:
        return self._decide(">=", self, other)

    def __gt__(self, other: int) -> bool:
        return self._decide("<", other, self)

    def __le__(self, other: int) -> bool:
        return self._decide(">=", other, self)

    def __repr__(self) -> str:
        return repr(self.value)


def formula_of(number: object) -> Formula:
    return number.formula if isinstance(number, Size) else cast(int, number)


def value_of(number: object) -> int:
    """Returns the number's value in the call at hand, and leaves no guard."""
    return number.value if isinstance(number, Size) else cast(int, number)


def _extreme(name: str, number: object, bound: int) -> int:
    if isinstance(bound, Size) and not isinstance(number, Size):
        number, bound = bound, cast(int, number)
    return number.combine(name, bound) if isinstance(number, Size) else _ARITHMETIC[name](cast(int, number), bound)


def clamp(number: int, least: int, most: int) -> int:
    """Returns `max(least, min(number, most))` as one formula. The built-in ones would guard on which side won."""
    return _extreme("max", _extreme("min", number, most), least)


def divide_up(a: int, b: int) -> int:
    return (a + (b - 1)) // b


def replace_all(tree: _Tree, kinds: type[_Leaf] | tuple[type[_Leaf], ...], new: Callable[[_Leaf], object]) -> _Tree:
    """Returns a copy of nested dataclasses, tuples and dicts, with `new(leaf)` for each leaf of those kinds."""

    def visit(node: object) -> object:
        if isinstance(node, kinds):
            return new(node)
        if isinstance(node, tuple):
            return getattr(node, "_make", tuple)(map(visit, node))
        if isinstance(node, dict):
            return {key: visit(value) for key, value in node.items()}
        if dataclasses.is_dataclass(node) and not isinstance(node, type):
            return type(node)(**{name: visit(value) for name, value in vars(node).items()})
        return node

    return cast(_Tree, visit(tree))


def concrete(tree: _Tree) -> _Tree:
    """Returns a copy with each `Size` replaced by the int that it is in the call at hand."""
    return replace_all(tree, Size, value_of)


def evaluate(tree: _Tree, values: Mapping[Symbol, int]) -> _Tree:
    """Returns a copy with each formula replaced by the int that it is for those values."""

    def value(formula: object) -> int:
        if isinstance(formula, Term):
            return _ARITHMETIC[formula.operator](value(formula.left), value(formula.right))
        return values[formula] if isinstance(formula, Symbol) else cast(int, formula)

    return replace_all(tree, (Symbol, Term), value)
