"""Takes a public norm call down the eager route or the traced one."""

from ... import _compat
from ..._backends.torch import formulas
from ..._backends.torch.backend import without_autocast
from ..._core.layout import Tensors
from ..._core.spec import NormSpec
from ..._runtime import cache, selection
from ..._schema.operands import DESTINATIONS, STAGES
from .. import route, sharding
from . import autograd, programs, traced, validate
from .call import NormCall
from .shapes import Forward, result_names


def norm(call: NormCall, arguments: route.Arguments) -> Tensors:
    """NORM_RESULTS, from NORM_INPUTS and `out`. The input comes first."""
    tensors = route.plain(arguments)
    if tensors is None:
        return _traced(call, arguments)
    training, backend = route.needs_grad(tensors), selection.requested(call.backend)
    if call.inplace:
        tensors |= _overwritten(call, tensors)
    settings = (call, training, backend)
    if (found := cache.find(settings, tensors)) is None:
        found = programs.add_forward(settings, _checked(call, arguments), tensors, backend)
    if training:
        return autograd.run_eagerly(found, tensors, backend, call.memory_efficient)
    if call.inplace or "out" in tensors:
        return programs.run_into(found, tensors)
    return found[0].run(tensors, found[1])


def _overwritten(call: NormCall, tensors: Tensors) -> Tensors:
    """The destinations that `inplace` makes of the arguments."""
    names = {"residual_out": "residual"} if call.inplace == "residual" else {"out": "input", "residual_out": "residual"}
    if "out" in names and "out" in tensors:
        raise ValueError(f"{call.op}: out must be None with inplace=True, which writes into input")
    return {destination: tensors[name] for destination, name in names.items() if name in tensors}


def _checked(call: NormCall, arguments: route.Arguments) -> Forward:
    spec, tensors = validate.norm_spec(call, arguments), route.present(arguments)
    if training := route.needs_grad(tensors):
        validate.trainable(call, tensors)
    return Forward(spec, keep_sum=bool(call.return_residual) or training, keep_stats=training)


def _traced(call: NormCall, arguments: route.Arguments) -> Tensors:
    forward, tensors = _checked(call, arguments), route.present(arguments)
    written = {name: tensor for name, tensor in tensors.items() if name in DESTINATIONS}
    inputs = {name: tensor for name, tensor in tensors.items() if name not in DESTINATIONS}
    if call.inplace:
        written.update(_overwritten(call, tensors))
    if sharding.is_distributed(tensors):
        return _sharded(call, forward.spec, tensors, written)
    if _compat.is_transformed():
        return _transformed(call, forward.spec, inputs, written)
    if not written:
        return traced.norm(forward, inputs, selection.scoped(call.backend))
    # The op that writes returns nothing, so it is given every result to fill.
    input, spec = inputs["input"], forward.spec
    for name in result_names(forward, written):
        written[name] = input.new_empty(input.shape, dtype=spec.out_dtype if name == "out" else spec.sum_dtype)
    traced.norm_into(spec, inputs, written, selection.scoped(call.backend))
    return written


def _sharded(call: NormCall, spec: NormSpec, tensors: Tensors, written: Tensors) -> Tensors:
    def run(local: Tensors) -> Tensors:
        return {name: t for name, t in norm(call, local).items() if name not in written and name != "stats"}

    targets = [name for name, tensor in tensors.items() if any(tensor is each for each in written.values())]
    row_dims = range(tensors["input"].ndim - spec.dims)
    return sharding.run_on_own_rows(call.op, STAGES["forward"], tensors, row_dims, targets, run) | written


def _transformed(call: NormCall, spec: NormSpec, inputs: Tensors, written: Tensors) -> Tensors:
    route.require_torch_backend(call.op, call.backend)
    with without_autocast(inputs["input"].device):
        results = formulas.forward(spec, inputs, with_stats=False)
    return results | {name: destination.copy_(results[name]) for name, destination in written.items()}
