"""Finds or makes the program of a checked norm. The eager route and the traced ops both end here."""

import torch

from ..._core.layout import Layout, Tensors
from ..._core.problem import NormProblem, to_allocate
from ..._core.program import Program
from ..._core.trace import Trace
from ..._runtime import cache, selection
from ..._schema.operands import DESTINATIONS, STAGES
from . import overlap, validate
from .shapes import Backward, Forward, backward_results, forward_results


def forward_program(forward: Forward, given: dict[str, Layout], backend: str | None) -> Program:
    results = to_allocate(given, forward_results(forward, given))
    return selection.program(NormProblem(given, results, forward.spec), backend)


def add_forward(key: cache.Key, forward: Forward, tensors: Tensors, backend: str | None) -> cache.Found:
    def plan(trace: Trace) -> Program:
        row_dims = range(tensors["input"].ndim - forward.spec.dims)
        return forward_program(forward, trace.layouts(STAGES["forward"], row_dims), backend)

    return cache.add(key, tensors, plan)


def run_into(found: cache.Found, tensors: Tensors) -> Tensors:
    """Runs a forward whose `out` or `residual_out` is the caller's tensor. The results include those."""
    overlap.check_destinations(tensors)
    written = {name: tensors[name] for name in DESTINATIONS if name in tensors}
    if not torch.is_inference_mode_enabled() and any(tensor.is_inference() for tensor in written.values()):
        raise RuntimeError("a tensor made in inference_mode can be written to only in inference_mode")
    results = found[0].run(tensors, found[1])
    # A kernel writes behind autograd's back, which must still notice if it has saved the tensor.
    torch.autograd.graph.increment_version(list(written.values()))
    return results | written


def run_forward(forward: Forward, tensors: Tensors, backend: str | None) -> Tensors:
    key = cache.key_of((forward, backend), tensors, "input")
    if (found := cache.find(key, tensors)) is None:
        validate.forward(forward, tensors)
        found = add_forward(key, forward, tensors, backend)
    return (
        run_into(found, tensors) if "out" in tensors or "residual_out" in tensors else found[0].run(tensors, found[1])
    )


def run_backward(backward: Backward, tensors: Tensors, backend: str | None) -> Tensors:
    """The wanted gradients, from BACKWARD_INPUTS."""

    def plan(trace: Trace) -> Program:
        given = trace.layouts(STAGES["backward"], range(tensors["source"].ndim - backward.spec.dims))
        results = to_allocate(given, backward_results(backward, given))
        return selection.program(NormProblem(given, results, backward.spec, "backward", backward.from_output), backend)

    key = cache.key_of((backward, backend), tensors, "source")
    if (found := cache.find(key, tensors)) is None:
        validate.backward(backward, tensors)
        found = cache.add(key, tensors, plan)
    return found[0].run(tensors, found[1])
