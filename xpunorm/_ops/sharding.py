"""DTensor arguments: each rank runs the op on its own rows."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .._core.layout import Tensors, dense_strides
from .._schema.operands import DESTINATIONS, OF_K, Table, leading_dims
from . import route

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
        self._dims = [
            each.dim % input.ndim if keep else -1 for each, keep in zip(input.placements, self._kept, strict=True)
        ]
        pairs = zip(input.placements, self._kept, strict=True)
        self.placements = [each if keep else self.api.Replicate() for each, keep in pairs]

    def _reduced(self, op: str) -> list[_Placement]:
        """Returns the placements of a sum or a maximum that each rank has taken over its own rows."""
        return [self.api.Partial(op) if keep else self.api.Replicate() for keep in self._kept]

    def local(self, tensor: _DTensor, dims: range, every_row: bool) -> Tensor:
        """Returns this rank's part of a tensor that has those `dims` of the input. It broadcasts unless `every_row`.

        Wherever the ranks get the same values, its gradient comes back as partial sums, with no communication.
        """
        tensor = tensor[(None,) * dims.start] if dims.start else tensor
        own = [dim in dims and (every_row or tensor.shape[dim] != 1) for dim in self._dims]

        def where_own(others: list[_Placement]) -> list[_Placement]:
            return [each if mine else other for mine, each, other in zip(own, self.placements, others, strict=True)]

        if list(tensor.placements) != (placements := where_own([self.api.Replicate()] * self.mesh.ndim)):
            tensor = tensor.redistribute(self.mesh, placements)
        return tensor.to_local(grad_placements=where_own(self._reduced("sum")))

    def distributed(self, local: Tensor, leading: Sequence[int]) -> Tensor:
        """Makes a DTensor of a result. Its whole shape is stated, because the shards may be uneven."""
        shape = type(self.shape)((*leading, *local.shape[len(leading) :]))
        return self.api.DTensor.from_local(local, self.mesh, self.placements, shape=shape, stride=dense_strides(shape))

    def largest(self, local: Tensor) -> Tensor:
        return self.api.DTensor.from_local(local, self.mesh, self._reduced("max"))


def run_on_own_rows(op: str, table: Table, tensors: Tensors, dims: range, run: Callable[[Tensors], Tensors]) -> Tensors:
    """Calls `run` with this rank's part of each tensor, and distributes its results. `dims` count the input's rows."""
    for name, tensor in tensors.items():
        if not is_distributed({name: tensor}):
            raise RuntimeError(f"{op}: {name} must be a DTensor, as another argument is, got a plain tensor")
    rows, ranks = _Rows(tensors["input"], dims), {name: tensor.ndim for name, tensor in tensors.items()}
    written: dict[str, _DTensor] = {name: tensors[name] for name in DESTINATIONS if name in tensors}
    for name, tensor in written.items():
        if list(placements := tensor.placements) != rows.placements:
            raise RuntimeError(f"{op}: to be written to, {name} must be placed {rows.placements}, got {placements}")

    def local(name: str, tensor: Tensor) -> Tensor:
        return rows.local(tensor, leading_dims(table[name], ranks, ranks["input"]), table[name].has_rows)

    def distributed(name: str, result: Tensor) -> Tensor:
        leading = tensors["input" + OF_K * name.endswith(OF_K)].shape[: dims.stop]
        return rows.largest(result) if name == "amax" else rows.distributed(result, leading)

    results = run(route.unwrapped(tensors, local)).items()
    return {n: written[n] if n in written else distributed(n, t) for n, t in results if not n.startswith("stats")}
