"""A quantised weight as a dense one, for the vendor's GEMM: the program, and both routes to it."""

import torch
from torch import Tensor

from ... import _compat
from ..._backends.torch.weights import dequantise
from ..._core.layout import Layout, Layouts, Tensors
from ..._core.problem import WeightProblem, to_allocate
from ..._core.program import Program
from ..._core.trace import Trace
from ..._core.weights import in_features
from ..._runtime import cache, selection
from ..._schema.operands import GEMM_INPUTS, PRODUCTS, Product
from .. import registry, route
from . import validate

_FIRST = PRODUCTS[0]


def as_first(names: Product) -> dict[str, str]:
    """The program takes the first weight's names. For each, that weight's."""
    return {_FIRST.weight: names.weight, _FIRST.scale: names.scale, _FIRST.zero_point: names.zero_point}


def _shape(data: Tensor | Layout) -> tuple[int, int]:
    return data.shape[0], in_features(data.dtype, data.shape[1])


def program(given: Layouts, dtype: torch.dtype, backend: str | None) -> Program:
    results = to_allocate(given, {_FIRST.out: (_shape(given[_FIRST.weight]), dtype)})
    # No kernel has anything to do for an empty weight, and none takes float64.
    in_torch = not all(results[_FIRST.out].shape) or torch.float64 in (dtype, *(each.dtype for each in given.values()))
    return selection.program(WeightProblem(dict(given), results, dtype), "torch" if in_torch else backend)


def _run(tensors: Tensors, dtype: torch.dtype, backend: str | None) -> Tensor:
    key = ("dequantise", dtype, backend, tensors[_FIRST.weight].shape, *tensors)
    if (found := cache.find(key, tensors)) is None:
        validate.lone_weight(tensors)

        def plan(trace: Trace) -> Program:
            return program(trace.layouts(GEMM_INPUTS, range(0)), dtype, backend)

        found = cache.add(key, tensors, plan)
    return found[0].run(tensors, found[1])[_FIRST.out]


def _real(tensors: list[Tensor], names: str, dtype: torch.dtype, backend: str | None = None) -> list[Tensor]:
    return [_run(registry.named(tensors, names), dtype, selection.requested(backend))]


def _fake(tensors: list[Tensor], names: str, dtype: torch.dtype, backend: str | None = None) -> list[Tensor]:
    return [tensors[0].new_empty(_shape(tensors[0]), dtype=dtype)]


_TRACED = registry.define(
    "traced_dequantise(Tensor[] tensors, str names, *, ScalarType dtype, str? backend=None) -> Tensor[]", _real, _fake
)


def dense(tensors: Tensors, names: Product, dtype: torch.dtype, backend: str | None) -> Tensor:
    """That weight, by whichever route fits. One that is not quantised comes back as it is."""
    if names.scale not in tensors:
        return tensors[names.weight]
    if _compat.is_transformed() or _compat.is_exporting_to_onnx():
        return dequantise(tensors[names.weight], tensors[names.scale], tensors.get(names.zero_point), dtype)
    parts = {own: tensors[name] for own, name in as_first(names).items() if name in tensors}
    if route.plain(parts) is None or not route.has_memory(parts):
        return _TRACED(*registry.listed(parts), dtype=dtype, backend=selection.scoped(backend))[0]
    return _run(parts, dtype, selection.requested(backend))
