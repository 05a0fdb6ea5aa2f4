"""Describes a call's tensors to a planner, with `Size`s for all that may differ in the next call."""

from dataclasses import replace
from typing import cast

from .._schema.operands import Table
from .layout import Layout, Tensors, dense_strides
from .program import Program
from .sizes import Guards, Size, Symbol, formula_of, replace_all


class Trace:
    def __init__(self, tensors: Tensors) -> None:
        self.tensors = tensors
        self._guards: Guards = {}

    def _size(self, symbol: Symbol, value: int) -> int:
        return cast(int, Size(symbol, value, self._guards))

    def layouts(self, table: Table, row_dims: range) -> dict[str, Layout]:
        """Of tensors that have been checked against the table. `row_dims` count the rows."""
        first, lead = next((name, tensor) for name, tensor in self.tensors.items() if table[name].has_rows)
        counts = {dim: self._size(Symbol(first, "size", dim), lead.shape[dim]) for dim in row_dims}
        layouts = {}
        for name, tensor in self.tensors.items():
            shape, strides = tuple(tensor.shape), tensor.stride()
            if table[name].has_rows:
                is_dense = strides == dense_strides(shape)
                shape = tuple(counts.get(dim, size) for dim, size in enumerate(shape))
                own = tuple(self._size(Symbol(name, "stride", dim), step) for dim, step in enumerate(strides))
                strides = dense_strides(shape) if is_dense else own
            address = self._size(Symbol(name, "address"), tensor.data_ptr())
            layouts[name] = Layout(shape, strides, tensor.dtype, tensor.device, address)
        return layouts

    def finish(self, program: Program) -> Program:
        """With formulas in place of `Size`s, and with the guards that planning it has left."""
        return replace(replace_all(program, Size, formula_of), guards=tuple(self._guards))
