"""Takes a call of any op family down the eager route or the traced one.

An empty registered op costs about as much host time as torch's whole norm. So a plain eager call goes straight to a
cached program, and the traced ops serve whatever traces, transforms or subclasses.
"""

import torch

from .. import _compat
from .._backends.torch.backend import without_autocast
from .._core.layout import Tensors
from .._core.problem import problem_of
from .._core.program import Program
from .._core.results import result_names, results_of
from .._core.spec import DequantiseSpec, GemmSpec, NormSpec, Spec
from .._core.trace import Trace
from .._runtime import cache, selection, shortcuts
from .._schema.operands import DESTINATIONS
from . import autograd, checks, overlap, route, sharding
from .family import Arguments, Family, Request

Eager = tuple[cache.Found, Tensors, bool, str | None]  # a program, its tensors, whether they train, and the backend
# torch 2.8's Dynamo cannot read these from a named tuple.
_FIELDS = {spec: (spec._fields, spec._field_defaults) for spec in (NormSpec, GemmSpec, DequantiseSpec)}


def run(
    family: Family, request: Request, arguments: Arguments, backend: str | None = None, eager: Eager | None = None
) -> Tensors:
    """Returns the results of a call or of a spec, by name. `eager` is what `prepare` gave, if that was called already.

    A call names its own backend, and follows `use_backend`. A spec runs on `backend`, or on the default.
    """
    if eager is None and (eager := prepare(family, request, arguments, backend)) is None:
        return _trace(family, request, arguments, backend)
    found, tensors, training, backend = eager
    if training:
        return shortcuts.run(autograd.run_eagerly, found, tensors, family, backend)
    return shortcuts.run(run_into if "out" in tensors or "residual_out" in tensors else cache.execute, found, tensors)


def prepare(family: Family, request: Request, arguments: Arguments, backend: str | None = None) -> Eager | None:
    """Gets an eager call ready to launch. Returns None for one that must take the traced route."""
    if (tensors := route.plain(arguments)) is None:
        return None
    if type(request) is not family.spec_type:
        backend = selection.requested(request.backend)
    training = route.needs_grad(tensors)
    found = find(family, request, arguments, tensors, backend, training)
    return found and (found, tensors, training, backend)


def find(
    family: Family, request: Request, arguments: Arguments, tensors: Tensors, backend: str | None, training: bool
) -> cache.Found | None:
    """Finds the program in the cache, or else validates the request and adds one. None if no program can serve it."""
    try:
        key: cache.Key = (request, training, backend, family.width(tensors), *tensors)
    except (LookupError, RuntimeError):  # the tensor is missing, nested or a scalar, which is dealt with below
        key = None
    if found := cache.find(key, tensors):
        return found
    if is_spec := type(request) is family.spec_type:
        family.check(request, tensors)  # first, since the traced op would take one meta tensor to mean that all are
    if not route.has_memory(tensors):
        return None
    if not is_spec and (checks.with_numbers(request) is not request or family.detour(request, arguments)):
        return None
    spec = request if is_spec else family.resolve(request, arguments)

    def plan(trace: Trace) -> Program:
        return family.plan(problem_of(spec, trace.layouts(family.operands, family.row_dims(spec, tensors))), backend)

    return cache.add(key, tensors, plan)


def run_into(found: cache.Found, tensors: Tensors) -> Tensors:
    """Runs a program that writes to tensors of the caller's, and returns those among its results."""
    written = overlap.checked_destinations(tensors)
    results = cache.execute(found, tensors)
    # A kernel writes behind autograd's back, and autograd must still notice if it has saved the tensor.
    torch.autograd.graph.increment_version(list(written.values()))
    return results | written


def _trace(family: Family, request: Request, arguments: Arguments, backend: str | None) -> Tensors:
    spec = request
    if type(request) is not family.spec_type:
        if (with_numbers := checks.with_numbers(request)) is not request:
            return run(family, with_numbers, arguments)
        if detour := family.detour(request, arguments):
            return detour(request, arguments)
        spec, backend = family.resolve(request, arguments), selection.scoped(request.backend)
    tensors = route.present(arguments)
    if sharding.is_distributed(tensors):
        rows = family.row_dims(spec, tensors)
        return sharding.run_on_own_rows(
            request.op, family.operands, tensors, rows, lambda local: run(family, request, local, backend)
        )
    inputs = {name: tensor for name, tensor in tensors.items() if name not in DESTINATIONS}
    written = {name: tensor for name, tensor in tensors.items() if name in DESTINATIONS}
    if _compat.is_transformed() or _compat.is_exporting_to_onnx():  # which know only torch's own ops
        with without_autocast(next(iter(tensors.values())).device):
            results = family.formula(spec, inputs)
        return results | {name: destination.copy_(results[name]) for name, destination in written.items()}
    return call_op_into(spec, inputs, written, backend) if written else _call_op(family, spec, inputs, backend)


def _keywords(spec: Spec) -> dict[str, object]:
    """Returns the fields that differ from their defaults. torch's dispatcher takes a microsecond over each."""
    fields, defaults = _FIELDS[type(spec)]
    return {name: value for name, value in zip(fields, spec) if name not in defaults or value != defaults[name]}  # noqa: B905


def _call_op(family: Family, spec: Spec, tensors: Tensors, backend: str | None) -> Tensors:
    """Calls the family's traced op, and names its results."""
    op = getattr(torch.ops.xpunorm, family.name).v3
    results = op(list(tensors.values()), " ".join(list(tensors)), backend=backend, **_keywords(spec))
    return dict(zip(result_names(spec, tensors), results))  # noqa: B905


def call_op_into(spec: NormSpec, inputs: Tensors, written: Tensors, backend: str | None) -> Tensors:
    """Calls the norm's op that writes to tensors. It returns nothing, so it is given every result to fill."""
    for name, (shape, dtype) in results_of(spec, {**inputs, **written}).items():
        written[name] = inputs["input"].new_empty(shape, dtype=dtype)
    # A tensor that is overwritten is listed only among the destinations, or the schema would call it unchanged.
    read = {name: tensor for name, tensor in inputs.items() if not any(tensor is each for each in written.values())}
    both = ["=".join([own, *[name for name in inputs if inputs[name] is each]]) for own, each in written.items()]
    op, names = torch.ops.xpunorm.traced_norm_into.v3, " ".join([*read, *both])
    op(list(read.values()), list(written.values()), names, backend=backend, **_keywords(spec))
    return written
