"""DTensor arguments: each rank runs the op on its own rows."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from .._spec import NORM_INPUTS, QUANTISED_MAX, GemmCall, NormCall, NormSpec


def _dtensors() -> Any:
    """`torch.distributed.tensor` is slow to import, and there are no DTensors until someone has."""
    return sys.modules.get("torch.distributed.tensor")


def is_distributed(tensors: Sequence[Any]) -> bool:
    return any(type(tensor).__name__ == "DTensor" for tensor in tensors)


class Rows:
    """Keeps the input's shards along `dims`, and gathers the rest."""

    def __init__(self, name: str, arguments: dict[str, Any], dims: range) -> None:
        api = _dtensors()
        for slot, tensor in arguments.items():
            if tensor is not None and not isinstance(tensor, api.DTensor):
                raise RuntimeError(f"{name}: {slot} must be a DTensor, as another argument is, got a plain tensor")
        input = arguments["input"]
        self.mesh, self.shape = input.device_mesh, input.shape
        kept = [hasattr(each, "dim") and each.dim % input.ndim in dims for each in input.placements]
        self.placements = [each if keep else api.Replicate() for each, keep in zip(input.placements, kept, strict=True)]
        self._kept = kept

    def reduced(self, op: str) -> list[Any]:
        """The placements of something that each rank takes over its own rows."""
        api = _dtensors()
        return [api.Partial(op) if keep else api.Replicate() for keep in self._kept]

    def local(self, tensor: Any) -> Any:
        return None if tensor is None else tensor.redistribute(self.mesh, self.placements).to_local()

    def local_parameter(self, tensor: Any) -> Any:
        """The whole parameter. Its gradient comes back as partial sums, with no communication."""
        if tensor is None:
            return None
        replicated = [_dtensors().Replicate()] * self.mesh.ndim
        if list(tensor.placements) != replicated:
            tensor = tensor.redistribute(self.mesh, replicated)
        return tensor.to_local(grad_placements=self.reduced("sum"))

    def distributed(self, local: Any, last: int | None = None) -> Any:
        """The shape is stated, because the shards may be uneven."""
        shape = self.shape if last is None else type(self.shape)((*self.shape[:-1], last))
        strides = [1]
        for size in reversed(shape[1:]):
            strides.insert(0, strides[0] * size)
        return _dtensors().DTensor.from_local(local, self.mesh, self.placements, shape=shape, stride=tuple(strides))


def norm(
    run: Callable[[NormCall, tuple[Any, ...]], Sequence[Any]], call: NormCall, spec: NormSpec, arguments: Sequence[Any]
) -> list[Any]:
    named = dict(zip((*NORM_INPUTS, "out"), arguments, strict=True))
    rows = Rows(call.name, named, range(arguments[0].ndim - spec.dims))
    written = {"out": named["out"], "residual": named["residual"] if call.inplace else None}
    written["input"] = named["input"] if call.inplace and call.inplace != "residual" else None
    for slot, tensor in written.items():
        if tensor is not None and list(tensor.placements) != rows.placements:
            raise RuntimeError(
                f"{call.name}: to be written to, {slot} must be placed {rows.placements}, got {tensor.placements}"
            )

    row_slots = ("input", "residual", "gate", "out")
    local = run(
        call, tuple([rows.local(t) if slot in row_slots else rows.local_parameter(t) for slot, t in named.items()])
    )
    results = [written["input"] if written["out"] is None else written["out"], written["residual"], None, None, None]
    if results[0] is None:
        results[0] = rows.distributed(local[0])
    if results[1] is None and spec.sum_dtype is not None and call.return_residual:
        results[1] = rows.distributed(local[1])
    if spec.out_dtype in QUANTISED_MAX:
        results[3] = rows.distributed(local[3], last=1) if named["scale"] is None else None
        results[4] = _dtensors().DTensor.from_local(local[4], rows.mesh, rows.reduced("max"))
    return results


def gemm(
    run: Callable[[tuple[Any, ...]], tuple[list[Any], Any]], call: GemmCall, arguments: Sequence[Any]
) -> tuple[list[Any], Any]:
    input, norm_weight, residual, *parameters = arguments
    named = {"input": input, "norm_weight": norm_weight, "residual": residual}
    named |= {f"each weight and bias (number {at})": tensor for at, tensor in enumerate(parameters)}
    # A batch of the input goes with its own weight, so batches are gathered.
    rows = Rows(call.name, named, range(parameters[0].ndim - 2, input.ndim - 1))
    local = [rows.local(input), rows.local_parameter(norm_weight), rows.local(residual)]
    outs, residual_out = run((*local, *[rows.local_parameter(tensor) for tensor in parameters]))
    outs = [rows.distributed(out, last=out.shape[-1]) for out in outs]
    return outs, rows.distributed(residual_out, last=outs[0].shape[-1]) if call.return_residual else None
