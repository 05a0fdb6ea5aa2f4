"""Which results a norm has, and their shapes and dtypes. Programs and fakes both go by this."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch

from ..._core.dtypes import QUANTISED_MAX, statistics_dtype
from ..._core.layout import Described
from ..._core.problem import Results
from ..._core.spec import NormSpec, column_shape, row_split
from ..._schema.operands import BACKWARD_RESULTS, NORM_RESULTS, OF_K, Dtype, Extent


class Forward(NamedTuple):
    """What a forward's program depends on, apart from its tensors and its backend."""

    spec: NormSpec
    keep_sum: bool = False
    keep_stats: bool = False


class Backward(NamedTuple):
    """The same for a backward."""

    spec: NormSpec
    wanted: tuple[tuple[str, torch.dtype], ...]  # the gradients to give
    from_output: bool = False


def shape_of(extent: Extent, spec: NormSpec, input_shape: Sequence[int]) -> tuple[int, ...]:
    if extent is Extent.ELEMENT:
        return tuple(input_shape)
    if extent is Extent.COLUMN:
        return column_shape(spec, input_shape)
    if extent is Extent.SCALAR:
        return ()
    leading, groups, width = row_split(spec, input_shape)
    if extent is Extent.BLOCK:
        return *leading, (width + spec.block_size - 1) // spec.block_size if spec.block_size else 1
    return *leading, groups, 3 if spec.center else 1


def on_side_of(name: str, other: str) -> str:
    return name + OF_K if other.endswith(OF_K) else name


def result_names(forward: Forward, given: Collection[str]) -> list[str]:
    """In the table's order, apart from those that are given."""
    stats, quantised = forward.keep_stats and forward.spec.normalise, forward.spec.out_dtype in QUANTISED_MAX
    has = {
        "out": True,
        "out_k": "input_k" in given,
        "residual_out": forward.keep_sum and forward.spec.sum_dtype is not None,
        "stats": stats,
        "stats_k": stats and "input_k" in given,
        "row_scale": quantised and "scale" not in given,
        "amax": quantised,
    }
    return [name for name in has if has[name] and name not in given]


def forward_results(forward: Forward, given: Mapping[str, Described]) -> Results:
    spec = forward.spec
    dtypes = {
        Dtype.OUT: spec.out_dtype,
        Dtype.SUM: spec.sum_dtype or spec.out_dtype,
        Dtype.STATISTICS: statistics_dtype([spec.out_dtype, spec.sum_dtype, *(each.dtype for each in given.values())]),
        Dtype.FLOAT32: torch.float32,
        Dtype.SCALE: spec.scale_dtype or torch.float32,
    }
    results = [NORM_RESULTS[name] for name in result_names(forward, given)]
    return {
        each.name: (shape_of(each.extent, spec, given[on_side_of("input", each.name)].shape), dtypes[each.dtype])
        for each in results
    }


def backward_results(backward: Backward, given: Mapping[str, Described]) -> Results:
    def shape(name: str) -> Sequence[int]:
        if (extent := BACKWARD_RESULTS[name].extent) is Extent.BROADCAST:
            return given[name.removeprefix("grad_")].shape
        return shape_of(extent, backward.spec, given[on_side_of("grad_out", name)].shape)

    return {name: (tuple(shape(name)), dtype) for name, dtype in backward.wanted}
