"""Nested tensors: the op runs on all their rows at once."""

from collections.abc import Callable

import torch
from torch import Tensor

from .. import _compat
from .._core.layout import Tensors
from .._schema.operands import Table
from .route import Arguments

Run = Callable[[Arguments], Tensors]


def is_nested(arguments: Arguments) -> bool:
    input = arguments["input"]
    return isinstance(input, Tensor) and input.is_nested


def is_ragged_within(input: Tensor, dims: int) -> bool:
    """Whether the last `dims` dimensions of a jagged tensor include the one that varies."""
    return input.layout == torch.jagged and _compat.ragged_dim(input) >= input.ndim - dims


def _with_rows(op: str, table: Table, arguments: Arguments, shape_of: Callable[[Tensor], object]) -> Tensors:
    """The arguments that have the input's rows, once they are nested as it is."""
    found: Tensors = {}
    for name, tensor in arguments.items():
        if isinstance(tensor, Tensor) and table[name].has_rows:
            input = found.setdefault("input", tensor)
            if not tensor.is_nested or tensor.layout != input.layout or shape_of(tensor) != shape_of(input):
                raise RuntimeError(f"{op}: {name} must be nested as the input is, with the same lengths and offsets")
            found[name] = tensor
    return found


def _run_jagged(op: str, table: Table, arguments: Arguments, run: Run) -> Tensors:
    jagged = _with_rows(op, table, arguments, lambda tensor: tensor.shape[:-1])
    values = {name: tensor.values() for name, tensor in jagged.items()}
    results = run({**arguments, **values})

    def nest(name: str, result: Tensor) -> Tensor:
        for given, each in values.items():
            if each is result:  # it was written to
                return jagged[given]
        return _compat.jagged_like(jagged["input"], result) if table[name].has_rows else result

    return {name: nest(name, result) for name, result in results.items() if name != "stats"}


def _run_strided(op: str, table: Table, arguments: Arguments, dims: int, run: Run) -> Tensors:
    """On a copy of the rows, joined."""
    nested = _with_rows(op, table, arguments, lambda tensor: [part.shape[:-1] for part in tensor.unbind()])
    parts = nested["input"].unbind()
    if not parts or parts[0].ndim < dims or len({part.shape[-dims:] for part in parts}) > 1:
        raise RuntimeError(f"{op}: a nested input's tensors must all end in the shape that is normalised")
    leading = [part.shape[:-dims] for part in parts]

    def joined(tensor: Tensor) -> Tensor:
        return torch.cat([part.reshape(part.shape[:-dims].numel(), *part.shape[-dims:]) for part in tensor.unbind()])

    def nest(result: Tensor) -> Tensor:
        pieces = zip(result.split([shape.numel() for shape in leading]), leading, strict=True)
        return torch.nested.as_nested_tensor([piece.view(*shape, *piece.shape[1:]) for piece, shape in pieces])

    results = run({**arguments, **{name: joined(tensor) for name, tensor in nested.items()}})
    return {
        name: nest(result) if table[name].has_rows else result for name, result in results.items() if name != "stats"
    }


def run_on_rows(op: str, table: Table, arguments: Arguments, dims: int, run: Run) -> Tensors:
    """`run` gets dense tensors, whose last `dims` dimensions are the nested ones'."""
    input = arguments["input"]
    assert input is not None
    if input.layout != torch.jagged:
        return _run_strided(op, table, arguments, dims, run)
    if is_ragged_within(input, dims):
        raise NotImplementedError(
            f"{op}: a jagged input's rows must be of one length, and these include its ragged dimension"
        )
    return _run_jagged(op, table, arguments, run)
