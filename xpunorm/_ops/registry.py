"""Helpers for defining ops under `torch.ops.xpunorm`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, get_type_hints

import torch
from torch import Tensor

from .._spec import Results

LIBRARY = torch.library.Library("xpunorm", "DEF")
_SCHEMA_TYPES: dict[Any, str] = {
    bool: "bool",
    int: "int",
    float: "float",
    torch.dtype: "ScalarType",
    torch.dtype | None: "ScalarType?",
}


def spec_schema(spec: type) -> str:
    """A spec's fields as arguments, so that a traced graph holds the whole call."""
    return ", ".join(f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in get_type_hints(spec).items())


def tensor_schema(slots: Iterable[str], required: Sequence[str]) -> str:
    return ", ".join(f"Tensor{'' if slot in required else '?'} {slot}" for slot in slots)


def define(name: str, signature: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    # Any strides will do, so Inductor need not copy to restore those that it traced with.
    LIBRARY.define(name + signature, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout))
    LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"xpunorm::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.xpunorm, name).default


def with_placeholders(like: Tensor, tensors: Iterable[Tensor | None]) -> tuple[Tensor, ...]:
    """An op has a fixed number of results, so an absent one is an empty tensor."""
    return tuple(like.new_empty(0) if tensor is None else tensor for tensor in tensors)


def fake_results(like: Tensor, slots: Iterable[str], results: Results) -> tuple[Tensor, ...]:
    made = {slot: like.new_empty(shape, dtype=dtype) for slot, (shape, dtype) in results.items()}
    return with_placeholders(like, map(made.get, slots))


def require_statistics(ctx: Any) -> None:
    if not ctx.kept_stats:
        raise RuntimeError("this op was traced with no gradient needed; trace it again to train through it")


def for_each_argument(ctx: Any, grads: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    return (*grads, *[None] * (len(ctx.needs_input_grad) - len(grads)))
