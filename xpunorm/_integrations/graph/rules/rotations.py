"""Finds RoPE, however it is spelled.

A candidate is any group of nodes that only moves a row's elements about, multiplies them by tables, and adds them.
`pairing.py` then finds out what it does by running it.
"""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch.fx import Node

from .... import functional
from ..builder import Builder, like
from ..nodes import MOVES, Argument, first, kind, operands, pairs, permutation, reached
from ..rewriter import Refusal, Rewriter, check_tensors, region_of
from ..sample import Sample
from ..values import constant, dtype, fakes, is_float, is_like, is_tensor, same, shape, traced, value
from .pairing import Run, Turn, turn_of

_MOVES = (*MOVES, "blank", "clone", "assigned")
_SUMS = ("add", "sub")
_MOST_DEPTH = 32
_turns: dict[object, Turn | None] = {}  # what has been found, for the other layers

Tables = dict[Node, int]  # each, and how many of its last dimensions go with the row's


class _Derivations:
    """The nodes that are made from `rows` in the way that a rotation is, each with the tables that it uses."""

    def __init__(self, rows: Node) -> None:
        self._rows, self._leading = rows, shape(rows)[:-1]
        self._known: dict[Node, Tables | None] = {rows: {}}

    def _keeps_rows(self, node: Node) -> bool:
        count = len(self._leading)
        if kind(node) == "permute" and permutation(node)[:count] != list(range(count)):
            return False
        return all(each.ndim > count and same(each.shape[:count], self._leading) for each in fakes(node))

    def _tables(self, node: Node, depth: int) -> Tables | None:
        if node < self._rows or kind(node) not in (*_MOVES, *_SUMS, "mul") or not self._keeps_rows(node):
            return None
        if depth > _MOST_DEPTH or not all(is_tensor(a) for each in _SUMS for a, _ in pairs(node, each)):
            return None
        for moved, table in pairs(node, "mul"):
            if is_tensor(moved) and is_tensor(table) and self.tables(moved, depth + 1) == {}:
                own = min(len(shape(node)) - len(self._leading), len(shape(table)))
                return {table: own} if own and self.tables(table, depth + 1) is None else None
        found = [self.tables(each, depth + 1) for each in operands(node)]
        if kind(node) == "mul" or not found or None in found:
            return None
        return {table: own for each in found for table, own in (each or {}).items()}

    def tables(self, node: Node, depth: int = 0) -> Tables | None:
        if node not in self._known:
            self._known[node] = self._tables(node, depth)
        return self._known[node]

    def ends(self, seed: Node) -> list[Node]:
        """Returns what follows from the seed and has the rows' shape, the last first."""
        found = reached([seed], lambda node: node.users if self.tables(node) else ())
        return sorted((node for node in found if self.tables(node) and is_like(node, self._rows)), reverse=True)


def _product(node: Argument) -> Node | None:
    while kind(node) in ("cast", "neg"):
        node = first(node)
    return node if any(is_tensor(a) and is_tensor(b) for a, b in pairs(node, "mul")) else None


def _origins(seed: Node) -> Iterator[Node]:
    """Yields what the rows may be, the earliest first."""
    products = [seed] if kind(seed) == "mul" else [_product(each) for each in pairs(seed, kind(seed))[0]]
    is_complex_product = _product(seed) is not None and value(seed).is_complex()
    if None in products or (kind(seed) == "mul" and not is_complex_product):
        return
    for node in sorted(pairs(products[0], "mul")[0], key=lambda each: -math.prod(traced(shape(each)))):
        chain = [node]
        while kind(node) in _MOVES and len(chain) < _MOST_DEPTH:
            chain.append(node := first(node)[0] if isinstance(first(node), (list, tuple)) else first(node))
        yield from (each for each in reversed(chain) if is_float(each) and (constant(shape(each)[-1]) or 1) % 2 == 0)


def _table(new: Builder, tables: Tables, run: Run, real: torch.dtype) -> Node:
    """Returns a node for one run of a table. That is a view, unless it must be negated or narrowed."""
    table, own = list(tables.items())[run.table]
    if value(table).is_complex():
        table, own = new.torch(torch.view_as_real, new.torch("resolve_conj", table)), own + 1
    table = new.torch("flatten", table, -own) if own > 1 else table
    if (run.start, run.step, run.length) != (0, 1, constant(shape(table)[-1])):
        table = new.index(table, (..., slice(run.start, run.start + run.step * run.length, run.step)))
    if dtype(table) == torch.float64 != real:  # which would make all the arithmetic float64
        table = new.torch("float", table)
    return new.torch("neg", table) if run.negated else table


def _build(new: Builder, rows: Node, out: Node, tables: Tables, turn: Turn) -> list[Node]:
    runs = [_table(new, tables, run, dtype(out)) for run in turn.runs]
    cos, sin = runs if len(runs) == 2 else (new.torch("unflatten", new.torch(torch.stack, runs, -1), -1, (2, 2)), None)
    pairing = {"interleaved": turn.interleaved, "rotary_dim": turn.rotary_dim}
    arguments = {"q": rows, "k": None, "cos": cos, "sin": sin, "norm": None, "out_dtype": dtype(out), **pairing}
    (rotated,) = new.call(functional.qk_norm_rope, arguments, {(0,): like(out)})
    if turn.regrouped:
        rotated = new.torch("flatten", new.torch("transpose", new.torch("unflatten", rotated, -1, (-1, 2)), -1, -2), -2)
    return [rotated]


def _turn(rows: Node, out: Node, tables: Tables) -> Turn | None:
    if len(shape(rows)) < 2 or None in [constant(size) for each, own in tables.items() for size in shape(each)[-own:]]:
        return None
    try:
        region, leaves = region_of([out], [rows, *tables])
        check_tensors([*leaves, *region])
    except Refusal:
        return None
    key = (sample := Sample(leaves, region, [out])).key, tuple(tables.values())
    return _turns[key] if key in _turns else _turns.setdefault(key, turn_of(sample, key[1]))


def _fuse(rewriter: Rewriter, seed: Node) -> None:
    for rows in _origins(seed):
        derivations = _Derivations(rows)
        for out in derivations.ends(seed):
            if turn := _turn(rows, out, tables := derivations.tables(out) or {}):
                if rewriter.replace([out], [rows], partial(_build, rows=rows, out=out, tables=tables, turn=turn)):
                    rewriter.refused.pop(seed, None)
                    return
                rewriter.refused[seed] = f"a rotation: {rewriter.reason}"


def find(rewriter: Rewriter) -> None:
    for seed in rewriter.each(*_SUMS, "mul"):
        _fuse(rewriter, seed)
