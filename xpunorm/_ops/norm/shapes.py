"""Which results a norm has, and their shapes and dtypes. Programs and fakes both go by this."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch

from ..._core.dtypes import QUANTISED_MAX, statistics_dtype
from ..._core.layout import Described
from ..._core.problem import Results
from ..._core.spec import NormSpec, row_split
from ..._schema.operands import BACKWARD_RESULTS, NORM_RESULTS, Dtype, Extent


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
        return tuple(input_shape[len(input_shape) - spec.dims :])
    if extent is Extent.SCALAR:
        return ()
    leading, groups, _ = row_split(spec, input_shape)
    return (*leading, 1) if extent is Extent.ROW else (*leading, groups, 3 if spec.center else 1)


def result_names(forward: Forward, given: Collection[str]) -> list[str]:
    """In the table's order, apart from those that are given."""
    quantised = forward.spec.out_dtype in QUANTISED_MAX
    has = {
        "out": True,
        "residual_out": forward.keep_sum and forward.spec.sum_dtype is not None,
        "stats": forward.keep_stats,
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
    }
    results = [NORM_RESULTS[name] for name in result_names(forward, given)]
    return {each.name: (shape_of(each.extent, spec, given["input"].shape), dtypes[each.dtype]) for each in results}


def backward_results(backward: Backward, given: Mapping[str, Described]) -> Results:
    shape = given["source"].shape
    return {
        name: (shape_of(BACKWARD_RESULTS[name].extent, backward.spec, shape), dtype) for name, dtype in backward.wanted
    }
