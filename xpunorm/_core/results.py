"""Which results a spec has, with their shapes and dtypes. Programs and fake tensors both go by this."""

from collections.abc import Collection, Mapping, Sequence

import torch

from .._schema.formats import VALUES_PER_ELEMENT
from .._schema.operands import BACKWARD_RESULTS, NORM_RESULTS, OF_K, Dtype, Extent, products_in
from .dtypes import QUANTISED_MAX, statistics_dtype
from .layout import Described
from .spec import GemmSpec, NormSpec, Spec, column_shape, row_split

Given = Mapping[str, Described]
Results = dict[str, tuple[Sequence[int], torch.dtype]]  # the shape and the dtype of each
_VALUES_PER_ELEMENT = {getattr(torch, name): count for name, count in VALUES_PER_ELEMENT.items()}


def in_features(weight: Described) -> int:
    """Returns how many values a row of the weight stands for. A 4-bit weight has two in each byte."""
    return weight.shape[-1] * _VALUES_PER_ELEMENT.get(weight.dtype, 1)


def shape_of(extent: Extent, spec: NormSpec, input_shape: Sequence[int]) -> tuple[int, ...]:
    """Returns the shape that a norm's tensor of that extent has beside an input of that shape."""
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


def _norm_results(spec: NormSpec, given: Collection[str]) -> dict[str, bool]:
    stats, quantised = spec.trainable and spec.normalise, spec.out_dtype in QUANTISED_MAX
    return {
        "out": True,
        "out_k": "input_k" in given,
        "residual_out": spec.keep_sum and spec.sum_dtype is not None,
        "stats": stats,
        "stats_k": stats and "input_k" in given,
        "row_scale": quantised and "scale" not in given,
        "amax": quantised,
    }


def has_norm_per_batch(given: Given) -> bool:
    """Whether each batch of a batched GEMM has a weight of its own for the norm after the product."""
    return "output_norm_weight" in given and len(given["output_norm_weight"].shape) == 2


def _gemm_results(spec: GemmSpec, given: Given) -> dict[str, bool]:
    return {
        **{each.out: not spec.glu or each.out == "out0" for each in products_in(given)},
        "input_sum": spec.input_sum_dtype is not None,
        "output_sum": spec.output_sum_dtype is not None,
        # The backward of a norm per batch takes the rows in another order, so it measures them again.
        "stats": spec.trainable and spec.output_norm and not has_norm_per_batch(given),
    }


def result_names(spec: Spec, given: Given) -> list[str]:
    """Lists the results that are not among the given tensors. Those that can have a gradient come first."""
    if isinstance(spec, NormSpec):
        has = dict.fromkeys(spec.wanted_dtypes(), True) if spec.wanted else _norm_results(spec, given)
    else:
        has = _gemm_results(spec, given) if isinstance(spec, GemmSpec) else {"out0": True}
    return [name for name in has if has[name] and name not in given]


def _on_side_of(name: str, other: str) -> str:
    return name + OF_K if other.endswith(OF_K) else name


def _norm_result(name: str, spec: NormSpec, given: Given) -> tuple[Sequence[int], torch.dtype]:
    if spec.wanted:
        extent, dtype = BACKWARD_RESULTS[name].extent, spec.wanted_dtypes()[name]
        if extent is Extent.BROADCAST:
            return tuple(given[name.removeprefix("grad_")].shape), dtype
        return shape_of(extent, spec, given[_on_side_of("grad_out", name)].shape), dtype
    dtypes = {
        Dtype.OUT: spec.out_dtype,
        Dtype.SUM: spec.sum_dtype or spec.out_dtype,
        Dtype.STATISTICS: statistics_dtype([spec.out_dtype, spec.sum_dtype, *(each.dtype for each in given.values())]),
        Dtype.FLOAT32: torch.float32,
        Dtype.SCALE: spec.scale_dtype or torch.float32,
    }
    result = NORM_RESULTS[name]
    return shape_of(result.extent, spec, given[_on_side_of("input", name)].shape), dtypes[result.dtype]


def results_of(spec: Spec, given: Given) -> Results:
    """Returns the shape and the dtype of each result that `result_names` lists."""
    names = result_names(spec, given)
    if isinstance(spec, NormSpec):
        return {name: _norm_result(name, spec, given) for name in names}
    if not isinstance(spec, GemmSpec):
        return {"out0": ((given["weight0"].shape[0], in_features(given["weight0"])), spec.out_dtype)}
    leading = tuple(given["input"].shape[:-1])
    real = statistics_dtype([spec.out_dtype, spec.output_sum_dtype, *(each.dtype for each in given.values())])
    results: Results = {p.out: ((*leading, given[p.weight].shape[-2]), spec.out_dtype) for p in products_in(given)}
    results["input_sum"] = tuple(given["input"].shape), spec.input_sum_dtype or real
    results["output_sum"] = results["out0"][0], spec.output_sum_dtype or real
    results["stats"] = (*leading, 1, 1), real
    return {name: results[name] for name in names}
