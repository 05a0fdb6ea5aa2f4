"""Finds or makes the program of a checked norm. The eager route and the traced ops both end here."""

import torch

from ..._core.layout import Layout, Tensors
from ..._core.problem import NormProblem, to_allocate
from ..._core.program import Program
from ..._core.spec import NormSpec
from ..._core.trace import Trace
from ..._runtime import cache, selection, shortcuts
from ..._schema.operands import DESTINATIONS, STAGES
from . import overlap, validate
from .shapes import Backward, Forward, backward_results, forward_results


def _counted_dims(spec: NormSpec, input: torch.Tensor) -> range:
    """Those whose sizes are a program's arguments. q and k each have their own count of heads."""
    return range(input.ndim - (2 if spec.rotary_dim else spec.dims))


def forward_program(forward: Forward, given: dict[str, Layout], backend: str | None) -> Program:
    results = to_allocate(given, forward_results(forward, given))
    return selection.program(NormProblem(given, results, forward.spec), backend)


def add_forward(key: cache.Key, forward: Forward, tensors: Tensors, backend: str | None) -> cache.Found:
    def plan(trace: Trace) -> Program:
        given = trace.layouts(STAGES["forward"], _counted_dims(forward.spec, tensors["input"]))
        return forward_program(forward, given, backend)

    return cache.add(key, tensors, plan)


def check_writable(tensors: Tensors) -> Tensors:
    """Gives the destinations."""
    overlap.check_destinations(tensors)
    written = {name: tensors[name] for name in DESTINATIONS if name in tensors}
    if not torch.is_inference_mode_enabled() and any(tensor.is_inference() for tensor in written.values()):
        raise RuntimeError("a tensor made in inference_mode can be written to only in inference_mode")
    return written


def run_into(found: cache.Found, tensors: Tensors) -> Tensors:
    """Runs a forward that writes to tensors of the caller's. The results include those."""
    written = check_writable(tensors)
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


def _add_backward(key: cache.Key, backward: Backward, tensors: Tensors, backend: str | None) -> cache.Found:
    def plan(trace: Trace) -> Program:
        given = trace.layouts(STAGES["backward"], _counted_dims(backward.spec, tensors["grad_out"]))
        results = to_allocate(given, backward_results(backward, given))
        return selection.program(NormProblem(given, results, backward.spec, "backward", backward.from_output), backend)

    validate.backward(backward, tensors)
    return cache.add(key, tensors, plan)


def run_backward(backward: Backward, tensors: Tensors, backend: str | None) -> Tensors:
    """The wanted gradients, from BACKWARD_INPUTS."""
    key = cache.key_of((backward, backend), tensors, "grad_out")
    found = cache.find(key, tensors) or _add_backward(key, backward, tensors, backend)
    return shortcuts.run(shortcuts.plainly, found, tensors)
