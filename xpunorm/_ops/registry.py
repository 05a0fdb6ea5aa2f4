"""Helpers for defining ops under `torch.ops.xpunorm`.

A traced op takes its tensors as a list, with their names in a string, and its spec as keywords. So a new
operand leaves its schema as it is, a new option adds a keyword with a default, and saved graphs keep loading.
"""

import hashlib
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Protocol, get_type_hints

import torch
from torch import Tensor

from .. import _compat
from .._core.layout import Tensors
from .._core.problem import Results
from .._core.spec import GemmSpec, NormSpec
from .._version import __version__

LIBRARY = torch.library.Library("xpunorm", "DEF")
SCHEMA_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    bool: "bool",
    int: "int",
    float: "float",
    str: "str",
    torch.dtype: "ScalarType",
}
SCHEMA_TYPES |= {kind | None: f"{name}?" for kind, name in SCHEMA_TYPES.items()}  # type: ignore[operator]

_DEFAULTS = {NormSpec: NormSpec._field_defaults, GemmSpec: GemmSpec._field_defaults}
_FIELDS = {NormSpec: NormSpec._fields, GemmSpec: GemmSpec._fields}

Keyword = Any  # of a traced op, as the dispatcher hands it over once it has checked it against the schema
TracedOp = Callable[..., list[Tensor]]


class Context(Protocol):
    """What autograd hands to a formula."""

    saved_tensors: tuple[Tensor, ...]
    trainable: bool  # ours: whether a traced op kept what its backward needs

    def save_for_backward(self, *tensors: Tensor) -> None: ...
    def set_materialize_grads(self, value: bool) -> None: ...
    def mark_non_differentiable(self, *tensors: Tensor) -> None: ...


def spec_schema(spec: type[NormSpec] | type[GemmSpec]) -> str:
    """A spec's fields as keywords, so that a traced graph holds the whole call."""
    defaults = {name: f"={value}" for name, value in _DEFAULTS[spec].items()}
    return ", ".join(
        f"{SCHEMA_TYPES[kind]} {name}{defaults.get(name, '')}" for name, kind in get_type_hints(spec).items()
    )


def keywords(spec: NormSpec | GemmSpec) -> dict[str, object]:
    """Without those that have their defaults, since the dispatcher takes a microsecond over each."""
    defaults = _DEFAULTS[type(spec)]
    fields = zip(_FIELDS[type(spec)], spec)  # noqa: B905  (torch 2.8's Dynamo traces no `_asdict`, `_fields` or `strict`)
    return {name: value for name, value in fields if name not in defaults or value != defaults[name]}


def define(schema: str, real: Callable[..., object], fake: Callable[..., object]) -> TracedOp:
    # Any strides will do, so Inductor need not copy to restore those that it traced with.
    LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout))
    name = schema.partition("(")[0]
    LIBRARY.impl(name, real, "CompositeExplicitAutograd")

    def tagging_fake(*args: Keyword, **kwargs: Keyword) -> object:
        # torch keys its caches on a graph's ops, not on what they do. A compiler runs the fakes before it looks there.
        _compat.add_to_compile_cache_keys(_formulas_tag())
        return fake(*args, **kwargs)

    torch.library.register_fake(f"xpunorm::{name}", tagging_fake, lib=LIBRARY)
    return getattr(torch.ops.xpunorm, name).default


def define_composite(schema: str, function: Callable[..., object]) -> None:
    """An op that tracers see through, to the ops that `function` calls."""
    LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(schema.partition("(")[0], function, "CompositeImplicitAutograd")


def listed(tensors: Tensors) -> tuple[list[Tensor], str]:
    return list(tensors.values()), " ".join(list(tensors))


def named(tensors: Sequence[Tensor], names: str) -> Tensors:
    """A tensor that has two names, such as "out=input", is both read and written."""
    return {name: tensor for word, tensor in zip(names.split(), tensors, strict=True) for name in word.split("=")}


def require_trainable(ctx: Context) -> None:
    if not ctx.trainable:
        raise RuntimeError("this op was traced with no gradient needed; trace it again to train through it")


@cache
def _formulas_tag() -> str:
    """Changes with all the code whose effect a compiled graph keeps: fakes, backward formulas and decompositions."""
    package = Path(__file__).parent.parent
    files = sorted(
        file for folder in ("_ops", "_schema", "_core", "_backends/torch") for file in (package / folder).rglob("*.py")
    )
    sources = b"".join(file.read_bytes() for file in (*files, *sorted(package.glob("*.py"))))
    return f" xpunorm-{__version__}-{hashlib.sha256(sources).hexdigest()[:16]}"


def fake_results(like: Tensor, results: Results) -> list[Tensor]:
    return [like.new_empty(shape, dtype=dtype) for shape, dtype in results.values()]
