"""Registers each family's traced op under `torch.ops.xpunorm`, with its fake and its backward.

A traced op takes its tensors as a list, with their names in a string, and its spec as keywords. So a new operand
leaves its schema as it is, a new option adds a keyword with a default, and saved graphs keep loading. The overload is
named after the version of that format.
"""

import functools
import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, get_type_hints

import torch
from torch import Tensor

from .. import _compat
from .._core.layout import Tensors
from .._core.results import result_names, results_of
from .._runtime import cache, selection, shortcuts
from .._schema.operands import Gradient
from .._version import __version__
from . import autograd, dispatch
from .family import Family

LIBRARY = torch.library.Library("xpunorm", "DEF")
SCHEMA_TYPES: dict[object, str] = {kind: kind.__name__ for kind in (Tensor, bool, int, float, str)}
SCHEMA_TYPES[torch.dtype] = "ScalarType"
SCHEMA_TYPES |= {kind | None: f"{name}?" for kind, name in SCHEMA_TYPES.items()}  # type: ignore[operator]

Keyword = Any  # an argument of a registered op, which torch's dispatcher has checked against the schema


def schema_default(value: object) -> str:
    """Spells a default value as an op's schema does."""
    return json.dumps(value) if isinstance(value, str) else "float" if value is torch.float32 else repr(value)


def define_composite(schema: str, function: Callable[..., object]) -> None:
    """Defines an op that tracers see through, to the ops that `function` calls."""
    LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(schema.partition("(")[0], function, "CompositeImplicitAutograd")


def named(tensors: Sequence[Tensor], names: str) -> Tensors:
    """Pairs a traced op's tensors with their names. One with two, such as "out=input", is both read and written."""
    return {name: tensor for word, tensor in zip(names.split(), tensors, strict=True) for name in word.split("=")}


@functools.cache
def _formulas_tag() -> str:
    """Returns a digest of all the code whose effect a compiled graph keeps: fakes, backwards and decompositions."""
    package, folders = Path(__file__).parent.parent, ("functional", "_ops", "_schema", "_core", "_backends/torch")
    files = sorted([*package.glob("*.py"), *(file for folder in folders for file in (package / folder).rglob("*.py"))])
    return f" xpunorm-{__version__}-{hashlib.sha256(b''.join(map(Path.read_bytes, files))).hexdigest()[:16]}"


def register(family: Family, writes: bool = False) -> None:
    """Defines the family's op. With `writes`, defines instead the one that fills a second list of tensors."""
    defaults = {name: f"={schema_default(value)}" for name, value in vars(family.spec_type)["_field_defaults"].items()}
    hints = get_type_hints(family.spec_type).items()
    keywords = ", ".join(f"{SCHEMA_TYPES[kind]} {name}{defaults.get(name, '')}" for name, kind in hints)

    def unpack(*args: Keyword, backend: str | None = None, **fields: Keyword) -> tuple[Keyword, Tensors, str | None]:
        *lists, names = args
        return family.spec_type(**fields), named([tensor for each in lists for tensor in each], names), backend

    def launch(*args: Keyword, **kwargs: Keyword) -> tuple[Tensor, ...]:
        spec, tensors, backend = unpack(*args, **kwargs)
        # A backward does not follow `use_backend`, since its forward has noted that backend.
        backend = backend or (selection.from_environment() if spec.stage == "backward" else selection.requested(None))
        if (found := dispatch.find(family, spec, tensors, tensors, backend, False)) is None:
            raise NotImplementedError(f"{family.name}: every tensor must be dense, and on a device that has memory")
        return tuple(shortcuts.run(dispatch.run_into if writes else cache.execute, found, tensors).values())

    def real(*args: Keyword, **kwargs: Keyword) -> list[Tensor] | None:
        results: Keyword = shortcuts.caller()(launch, args, kwargs)
        return None if writes else list(results)

    def fake(*args: Keyword, **kwargs: Keyword) -> list[Tensor] | None:
        # torch keys its caches on a graph's ops, not on what they do. A compiler runs the fakes before it looks there.
        _compat.add_to_compile_cache_keys(_formulas_tag())
        results = results_of(*unpack(*args, **kwargs)[:2]).values()
        return None if writes else [args[0][0].new_empty(shape, dtype=dtype) for shape, dtype in results]

    def setup_context(ctx: Keyword, inputs: Keyword, keyword_only_inputs: Keyword, output: list[Tensor]) -> None:
        spec, tensors, backend = unpack(*inputs, **keyword_only_inputs)
        results = dict(zip(result_names(spec, tensors), output, strict=True))
        ctx.mark_non_differentiable(*(results[n] for n in results if family.operands[n].gradient is Gradient.NONE))
        ctx.gradients = None
        if spec.trainable and family.backward is not None:
            kept = family.backward(spec, tensors, results, selection.scoped(backend), None)
            ctx.gradients = autograd.by_position(kept, tensors)
            autograd.save(ctx, kept, tensors | results)

    def backward(ctx: Keyword, grads: autograd.Gradients) -> tuple[autograd.Gradients, None]:
        if ctx.gradients is None:
            raise RuntimeError("this op was traced with no gradient needed; trace it again to train through it")
        return list(ctx.gradients(ctx.saved_tensors, grads)), None

    name = f"{family.name}_into.v3" if writes else f"{family.name}.v3"
    destinations, returns = ("Tensor(a!)[] destinations, ", "()") if writes else ("", "Tensor[]")
    schema = f"{name}(Tensor[] tensors, {destinations}str names, *, str? backend=None, {keywords}) -> {returns}"
    # Any strides will do, so Inductor need not copy to restore those that it traced with.
    LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout))
    LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"xpunorm::{name}", fake, lib=LIBRARY)
    if family.backward is not None and not writes:
        torch.library.register_autograd(f"xpunorm::{name}", backward, setup_context=setup_context, lib=LIBRARY)
