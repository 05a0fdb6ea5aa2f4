"""What a node computes, from the fake tensor that Dynamo left on it. Nothing here adds a guard to the graph."""

from collections.abc import Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.fx import Node

from ... import _compat
from ..._core.dtypes import FLOATS

VALUE = "example_value"  # Dynamo's key in a node's `meta`
STOCK = "xpunorm_stock"  # in that of a node of ours: the value that the model had in its place
_SAME_AS = "xpunorm_same_as"  # an attribute of a fake's storage: the storage that it really stands for
Size = int | torch.SymInt
Value = Any  # a fake tensor, a symbolic number, or a tuple of those


def value(node: object) -> Value:
    """Returns the node's fake value. A constant stands for itself."""
    return node.meta.get(VALUE) if isinstance(node, Node) else node


def is_tensor(node: object) -> TypeGuard[Node]:
    return isinstance(node, Node) and isinstance(value(node), Tensor)


def is_float(node: object) -> TypeGuard[Node]:
    """Whether it is a tensor of a dtype that our ops take, with a last dimension."""
    return is_tensor(node) and dtype(node) in FLOATS and len(shape(node)) > 0


def is_number(node: object) -> bool:
    """Whether it is a number: a constant, or one of the graph's arguments."""
    return type(value(node)) in (int, float, torch.SymInt, torch.SymFloat)


def tensors_in(found: object) -> list[Tensor]:
    if isinstance(found, (list, tuple)):
        return [tensor for each in found for tensor in tensors_in(each)]
    return [found] if isinstance(found, Tensor) else []


def fakes(*nodes: object) -> list[Tensor]:
    return tensors_in([*map(value, nodes)])


def needs_gradient(*nodes: object) -> bool:
    return any(each.requires_grad for each in fakes(*nodes))


def memory_of(fake: Tensor) -> object:
    """Returns an object that is the same for all the views of a tensor."""
    storage = _compat.fake_storage(fake)
    return getattr(storage, _SAME_AS, storage)


def memory(*nodes: Node) -> set[object]:
    return set(map(memory_of, fakes(*nodes)))


def share_memory(node: Node, other: Node) -> None:
    """Says that the node's tensor, and every view of it, stands for the other's memory, which no fake shows."""
    if _compat.is_plain_fake(value(node)) and value(node).layout == torch.strided:
        setattr(_compat.fake_storage(value(node)), _SAME_AS, memory_of(value(other)))


def shape(node: Node) -> tuple[Size, ...]:
    return tuple(value(node).shape)


def dtype(node: Node) -> torch.dtype:
    return value(node).dtype


def same(sizes: Sequence[Size], others: Sequence[Size]) -> bool:
    """Whether the sizes are equal in every call that the graph serves."""
    return len(sizes) == len(others) and all(_compat.always_holds(a == b) for a, b in zip(sizes, others, strict=True))


def constant(size: Size) -> int | None:
    formula = size if isinstance(size, int) else _compat.size_formula(size)
    return formula if isinstance(formula, int) else None


def static_bytes(node: Node) -> float:
    """Returns the node's tensor's size, or infinity if it has none that holds for every call."""
    is_static = is_tensor(node) and all(constant(size) is not None for size in shape(node))
    return int(value(node).numel()) * dtype(node).itemsize if is_static else float("inf")


def is_known(tensor: Tensor) -> bool:
    """Whether it has elements, and a shape that does not depend on another tensor's values."""
    return all(_compat.traced_size(size) for size in tensor.shape)


def traced(sizes: Sequence[Size]) -> tuple[int, ...]:
    """Returns the sizes as they were in the call that was traced, with 0 for one that is not known."""
    return tuple(_compat.traced_size(size) or 0 for size in sizes)


def is_like(node: object, other: Node) -> TypeGuard[Node]:
    """Whether it is a float tensor of the other's shape."""
    return is_float(node) and same(shape(node), shape(other))


def is_vector_for(node: object, rows: Node) -> TypeGuard[Node]:
    return is_float(node) and same(shape(node), shape(rows)[-1:])


def broadcasts_to(node: object, rows: Node) -> TypeGuard[Node]:
    """Whether it broadcasts to the rows as our operands may: along any dimension but the last."""
    if not is_float(node) or len(shape(node)) > len(shape(rows)) or not same(shape(node)[-1:], shape(rows)[-1:]):
        return False
    return all(same([a], [1]) or same([a], [b]) for a, b in zip(shape(node)[::-1], shape(rows)[::-1], strict=False))
