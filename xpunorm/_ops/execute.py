"""Runs a checked norm on real tensors. The eager route and the registered ops both end here."""

from collections.abc import Mapping
from typing import Any

import torch

from .. import _dispatch
from .._backends.base import Tensors
from .._spec import (
    GRAD_INPUTS,
    GRAD_OUTPUTS,
    NORM_INPUTS,
    QUANTISED_MAX,
    SLOTS,
    Described,
    GradSpec,
    NormSpec,
    Problem,
    Results,
    row_split,
    statistics_dtype,
)
from . import overlap, route

OUT, RESIDUAL_OUT, STATS, ROW_SCALE, AMAX = range(len(NORM_INPUTS), len(SLOTS["forward"]))


def forward_results(spec: NormSpec, given: Mapping[str, Described], keep_sum: bool, keep_stats: bool) -> Results:
    shape = given["input"].shape
    leading, groups, _ = row_split(spec, shape)
    results: Results = {"out": (shape, spec.out_dtype)}
    if spec.sum_dtype is not None and keep_sum:
        results["residual_out"] = (shape, spec.sum_dtype)
    if keep_stats:
        real = statistics_dtype([spec.out_dtype, spec.sum_dtype, *(each.dtype for each in given.values())])
        results["stats"] = ((*leading, groups, 3 if spec.center else 1), real)
    if spec.out_dtype in QUANTISED_MAX:
        results["amax"] = ((), torch.float32)
        if "scale" not in given:
            results["row_scale"] = ((*leading, 1), torch.float32)
    return results


def backward_results(spec: NormSpec, grads: GradSpec, given: Mapping[str, Described]) -> Results:
    shape = given["source"].shape
    dtypes: dict[str, Any] = grads._asdict() | {"grad_gate": given["gate"].dtype if "gate" in given else None}
    return {
        slot: (shape if at < GRAD_OUTPUTS.index("grad_weight") else shape[len(shape) - spec.dims :], dtypes[slot])
        for at, slot in enumerate(GRAD_OUTPUTS)
        if dtypes[slot] is not None
    }


def forward_problem(spec: NormSpec, signature: route.Signature, keep_sum: bool, keep_stats: bool) -> Problem:
    given = route.by_slot(SLOTS["forward"], route.layouts(signature))
    return Problem.of("forward", spec, given, forward_results(spec, given, keep_sum, keep_stats))


def backward_problem(spec: NormSpec, grads: GradSpec, signature: route.Signature) -> Problem:
    given = route.by_slot(GRAD_INPUTS, route.layouts(signature))
    return Problem.of("backward", spec, given, backward_results(spec, grads, given), from_output=grads.from_output)


@_dispatch.cached
def prepare_forward(
    spec: NormSpec, signature: route.Signature, keep_sum: bool, keep_stats: bool, backend: str | None
) -> _dispatch.Prepared:
    return _dispatch.prepare(forward_problem(spec, signature, keep_sum, keep_stats), backend)


@_dispatch.cached
def _prepare_backward(
    spec: NormSpec, grads: GradSpec, signature: route.Signature, backend: str | None
) -> _dispatch.Prepared:
    return _dispatch.prepare(backward_problem(spec, grads, signature), backend)


def run_into(prepared: _dispatch.Prepared, tensors: Tensors) -> Tensors:
    """Runs a forward whose `out` or `residual_out` is the caller's tensor."""
    overlap.check_destinations(route.by_slot(SLOTS["forward"], tensors))
    written = [tensor for tensor in tensors[OUT:STATS] if tensor is not None]
    if not torch.is_inference_mode_enabled() and any(tensor.is_inference() for tensor in written):
        raise RuntimeError("a tensor made in inference_mode can be written to only in inference_mode")
    prepared.run(tensors)
    # A kernel writes behind autograd's back, which must still notice if it has saved the tensor.
    torch.autograd.graph.increment_version(written)
    return tensors


def backward(
    spec: NormSpec, grads: GradSpec, inputs: Tensors, signature: route.Signature, backend: str | None
) -> Tensors:
    """GRAD_OUTPUTS, from GRAD_INPUTS."""
    tensors = _prepare_backward(spec, grads, signature, backend).run([*inputs, None, None, None, None, None, None])
    return tensors[len(GRAD_INPUTS) : len(SLOTS["backward"])]
