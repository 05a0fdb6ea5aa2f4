"""Which results a GEMM op has, and their shapes and dtypes. Programs and fakes both go by this."""

from collections.abc import Mapping
from typing import NamedTuple

from ..._core.dtypes import statistics_dtype
from ..._core.layout import Described
from ..._core.problem import Results
from ..._core.spec import GemmSpec
from ..._schema.operands import PRODUCTS


class Gemm(NamedTuple):
    """What a GEMM's program depends on, apart from its tensors and its backend."""

    spec: GemmSpec
    fuse: bool | None = None
    keep_sum: bool = False
    keep_stats: bool = False


def result_names(gemm: Gemm, given: Mapping[str, Described]) -> list[str]:
    """The outputs, and then what else is kept. stats is the last."""
    names = [each.out for each in PRODUCTS if each.weight in given]
    if gemm.spec.norm_first:
        return (names[:1] if gemm.spec.glu else names) + ["residual_out"] * (gemm.spec.sum_dtype is not None)
    # With a norm weight for each batch, the backward takes the statistics again in its own order.
    per_batch = "norm_weight" in given and len(given["norm_weight"].shape) == 2
    return names + ["residual_out"] * gemm.keep_sum + ["stats"] * (gemm.keep_stats and not per_batch)


def results(gemm: Gemm, given: Mapping[str, Described]) -> Results:
    spec, leading = gemm.spec, tuple(given["input"].shape[:-1])
    possible: Results = {
        each.out: ((*leading, given[each.weight].shape[-2]), spec.out_dtype)
        for each in PRODUCTS
        if each.weight in given
    }
    real = statistics_dtype([spec.out_dtype, spec.sum_dtype, *(each.dtype for each in given.values())])
    total = tuple(given["input"].shape) if spec.norm_first else possible["out0"][0]
    possible |= {"residual_out": (total, spec.sum_dtype or real), "stats": ((*leading, 1, 1), real)}
    return {name: possible[name] for name in result_names(gemm, given)}
