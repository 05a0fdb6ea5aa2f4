"""Describes a call's tensors to a planner, with `Size`s for all that may differ in the next call."""

from dataclasses import replace
from typing import cast

from .._schema.operands import Extent, Table, leading_dims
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
        """Returns the layouts of the tensors, which must fit the table. `row_dims` are those that count rows."""
        first, lead = min(self.tensors.items(), key=lambda each: table[each[0]].extent is not Extent.ELEMENT)
        if "cos" in self.tensors:  # q and k each have their own count of heads
            row_dims = range(lead.ndim - 2)
        counts = {dim: self._size(Symbol(first, "size", dim), lead.shape[dim]) for dim in row_dims}
        ranks, layouts = {name: tensor.ndim for name, tensor in self.tensors.items()}, {}
        for name, tensor in ({first: lead} | self.tensors).items():  # it comes first, as the others use its sizes
            shape, strides = tuple(tensor.shape), tensor.stride()
            if dims := leading_dims(table[name], ranks, lead.ndim):
                is_dense = strides == dense_strides(shape)
                shared = {at: dim for at, dim in enumerate(dims[: len(shape)]) if dim in counts}
                shape = tuple(
                    counts[shared[at]] if at in shared and (size != 1 or table[name].has_rows) else size
                    for at, size in enumerate(shape)
                )
                own = tuple(self._size(Symbol(name, "stride", dim), step) for dim, step in enumerate(strides))
                strides = dense_strides(shape) if is_dense else own
            address = self._size(Symbol(name, "address"), tensor.data_ptr())
            layouts[name] = Layout(shape, strides, tensor.dtype, tensor.device, address)
        return layouts

    def finish(self, program: Program) -> Program:
        """Returns the program with formulas in place of `Size`s, and with the guards that planning it has left."""
        return replace(replace_all(program, Size, formula_of), guards=tuple(self._guards))
