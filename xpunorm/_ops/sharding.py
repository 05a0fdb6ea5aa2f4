"""DTensor arguments: each rank runs the op on its own rows."""

import sys
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor

from .._core.layout import Tensors, dense_strides
from .._schema.operands import Table

# `torch.distributed.tensor` is slow to import, so its types cannot be named here.
_DTensor = Any
_Placement = Any


def is_distributed(tensors: Tensors) -> bool:
    return any(type(tensor).__name__ == "DTensor" for tensor in tensors.values())


class _Rows:
    """Keeps the input's shards along `dims`, and gathers the rest."""

    def __init__(self, input: _DTensor, dims: range) -> None:
        self.api = sys.modules["torch.distributed.tensor"]  # loaded, since there is a DTensor
        self.mesh, self.shape = input.device_mesh, input.shape
        self._kept = [hasattr(each, "dim") and each.dim % input.ndim in dims for each in input.placements]
        pairs = zip(input.placements, self._kept, strict=True)
        self.placements = [each if keep else self.api.Replicate() for each, keep in pairs]

    def _reduced(self, op: str) -> list[_Placement]:
        """The placements of something that each rank takes over its own rows."""
        return [self.api.Partial(op) if keep else self.api.Replicate() for keep in self._kept]

    def local(self, tensor: _DTensor) -> Tensor:
        return tensor.redistribute(self.mesh, self.placements).to_local()

    def whole(self, tensor: _DTensor) -> Tensor:
        """Its gradient comes back as partial sums, with no communication."""
        replicated = [self.api.Replicate()] * self.mesh.ndim
        if list(tensor.placements) != replicated:
            tensor = tensor.redistribute(self.mesh, replicated)
        return tensor.to_local(grad_placements=self._reduced("sum"))

    def distributed(self, local: Tensor, row_dims: int) -> Tensor:
        """The shape is stated, because the shards may be uneven."""
        shape = type(self.shape)((*self.shape[:row_dims], *local.shape[row_dims:]))
        return self.api.DTensor.from_local(local, self.mesh, self.placements, shape=shape, stride=dense_strides(shape))

    def largest(self, local: Tensor) -> Tensor:
        return self.api.DTensor.from_local(local, self.mesh, self._reduced("max"))


def run_on_own_rows(
    op: str, table: Table, tensors: Tensors, dims: range, written: Collection[str], run: Callable[[Tensors], Tensors]
) -> Tensors:
    """`run` gets each rank's tensors. `dims` count the input's rows, and the tensors in `written` are written to."""
    for name, tensor in tensors.items():
        if not is_distributed({name: tensor}):
            raise RuntimeError(f"{op}: {name} must be a DTensor, as another argument is, got a plain tensor")
    rows = _Rows(tensors["input"], dims)
    for name in written:
        if list(placements := tensors[name].placements) != rows.placements:  # type: ignore[attr-defined]
            raise RuntimeError(f"{op}: to be written to, {name} must be placed {rows.placements}, got {placements}")
    results = run({name: rows.local(t) if table[name].has_rows else rows.whole(t) for name, t in tensors.items()})
    # The only result that has no rows is amax.
    return {
        name: rows.distributed(local, dims.stop) if table[name].has_rows else rows.largest(local)
        for name, local in results.items()
    }
