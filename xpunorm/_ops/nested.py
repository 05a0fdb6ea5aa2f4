"""Nested tensors: the op runs on all their rows at once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._core.layout import Tensors
from .._schema.operands import NORM_INPUTS, Extent, Table, leading_dims, names
from . import route
from .family import Arguments

Run = Callable[[Arguments], Tensors]
_Jagged = Any  # torch has no public name for its type
_MAY_BROADCAST = names(NORM_INPUTS, Extent.BROADCAST, Extent.TABLE)


def is_nested(arguments: Arguments) -> bool:
    input = arguments["input"]
    return isinstance(input, Tensor) and input.is_nested


def is_ragged_within(input: Tensor, dims: int) -> bool:
    """Whether the last `dims` dimensions of a jagged tensor include the one that varies."""
    return input.layout == torch.jagged and _compat.ragged_dim(input) >= input.ndim - dims


def _with_rows(op: str, table: Table, arguments: Arguments, shape_of: Callable[[Tensor], object]) -> Tensors:
    """Returns the arguments that have the input's rows, once it has seen that they are nested as the input is."""
    found: Tensors = {}
    for name, tensor in arguments.items():
        if isinstance(tensor, Tensor) and (table[name].has_rows or (tensor.is_nested and name in _MAY_BROADCAST)):
            input = found.setdefault("input", tensor)
            if not tensor.is_nested or tensor.layout != input.layout or shape_of(tensor) != shape_of(input):
                raise RuntimeError(f"{op}: {name} must be nested as the input is, with the same lengths and offsets")
            found[name] = tensor
    return found


def _broadcast_operands(
    op: str, table: Table, arguments: Arguments, ragged: int, batch_of_rows: Callable[[], Tensor] | None
) -> Tensors:
    """Returns the dense operands that broadcast, reshaped for rows that have been joined along `ragged`.

    One that differs from batch to batch is copied for each row.
    """
    tensors = route.present(arguments)
    ranks, input, found = {name: tensor.ndim for name, tensor in tensors.items()}, tensors["input"], {}
    for name, tensor in tensors.items():
        dims = leading_dims(table[name], ranks, input.ndim)
        if name not in _MAY_BROADCAST or tensor.is_nested or not dims or dims.start > ragged:
            continue
        tensor = tensor[(None,) * dims.start]
        batches = (1, input.size(0)) if batch_of_rows else (1,)
        if (
            dims.start < 0
            or tensor.shape[0] not in batches
            or tuple(tensor.shape[ragged : ragged + 1]) not in ((), (1,))
        ):
            shape = list(tensors[name].shape)
            raise RuntimeError(f"{op}: {name} must be nested as the input is, or broadcast to it, got {shape}")
        found[name] = tensor[batch_of_rows(), 0] if batch_of_rows and tensor.shape[0] != 1 else tensor[0]
    return found


def _renested(table: Table, results: Tensors, nest: Callable[[Tensor], Tensor]) -> Tensors:
    """Nests each result that has rows, and drops the statistics. A GEMM may have more products than its table names."""
    kept = {name: result for name, result in results.items() if not name.startswith("stats")}
    return {name: nest(each) if name not in table or table[name].has_rows else each for name, each in kept.items()}


def _run_jagged(op: str, table: Table, arguments: Arguments, input: _Jagged, run: Run) -> Tensors:
    ragged = _compat.ragged_dim(input)
    jagged = _with_rows(op, table, arguments, lambda tensor: tensor.shape[: ragged + 1])
    values = route.unwrapped(jagged, lambda name, tensor: tensor.values())

    def batch_of_rows() -> Tensor:
        rows = torch.arange(values["input"].shape[0], device=input.device)
        return torch.searchsorted(input.offsets()[1:-1].contiguous(), rows, right=True)

    shared = _broadcast_operands(op, table, arguments, ragged, batch_of_rows if ragged == 1 else None)

    def nest(result: Tensor) -> Tensor:
        written = [jagged[name] for name, each in values.items() if each is result]
        return written[0] if written else _compat.jagged_like(jagged["input"], result)

    return _renested(table, run({**arguments, **values, **shared}), nest)


def _run_strided(op: str, table: Table, arguments: Arguments, input: Tensor, dims: int, run: Run) -> Tensors:
    """Runs the op on a copy of the rows, joined into one tensor."""
    parts, rank = input.unbind(), input.ndim - 1 - dims
    if not parts or rank < 0 or len({part.shape[rank:] for part in parts}) > 1:
        raise RuntimeError(f"{op}: a nested input's tensors must all end in the shape that is normalised")
    nested = _with_rows(op, table, arguments, lambda tensor: [part.shape[:rank] for part in tensor.unbind()])
    leading = [part.shape[:rank] for part in parts]

    def joined(tensor: Tensor) -> Tensor:
        return torch.cat([part.reshape(part.shape[:rank].numel(), *part.shape[rank:]) for part in tensor.unbind()])

    def batch_of_rows() -> Tensor:
        return torch.repeat_interleave(torch.tensor([shape.numel() for shape in leading], device=input.device))

    def nest(result: Tensor) -> Tensor:
        pieces = zip(result.split([shape.numel() for shape in leading]), leading, strict=True)
        return torch.nested.as_nested_tensor([piece.view(*shape, *piece.shape[1:]) for piece, shape in pieces])

    if rank != 1 and any(isinstance(arguments.get(name), Tensor) and name not in nested for name in _MAY_BROADCAST):
        raise NotImplementedError(
            f"{op}: beside a strided nested input, only (batch, tokens, ...) takes an operand that broadcasts"
        )
    shared = _broadcast_operands(op, table, arguments, 1, batch_of_rows)
    rows = {name: joined(tensor) for name, tensor in nested.items()}
    return _renested(table, run({**arguments, **rows, **shared}), nest)


def run_on_rows(op: str, table: Table, arguments: Arguments, dims: int, run: Run) -> Tensors:
    """Calls `run` with dense tensors that keep the last `dims` dimensions, and nests its results."""
    input = route.present(arguments)["input"]
    if input.layout != torch.jagged:
        return _run_strided(op, table, arguments, input, dims, run)
    if is_ragged_within(input, dims):
        raise NotImplementedError(
            f"{op}: a jagged input's rows must be of one length, and these include its ragged dimension"
        )
    return _run_jagged(op, table, arguments, input, run)
