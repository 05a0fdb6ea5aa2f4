"""Takes a public norm call down the eager route or the traced one."""

import torch
import torch.nn.functional as F

from ... import _compat
from ..._backends.torch import formulas
from ..._backends.torch.backend import without_autocast
from ..._core.layout import Tensors
from ..._core.spec import NormSpec
from ..._runtime import cache, selection, shortcuts
from ..._schema.operands import DESTINATIONS, NORM_RESULTS, STAGES, joined, sides
from ..._schema.ops import NORM_OPS
from .. import checks, nested, route, sharding
from . import autograd, programs, traced, validate
from .call import NormCall
from .shapes import Forward, result_names
from .validate_rotation import sides_differ

_IN_PLACE = {name: NORM_RESULTS[name].may_replace[0] for name in DESTINATIONS}
_AFFINE = ("weight", "bias")


def norm(call: NormCall, arguments: route.Arguments) -> Tensors:
    """NORM_RESULTS, from NORM_INPUTS and `out`. The input comes first."""
    tensors = route.plain(arguments)
    if tensors is None:
        return _traced(call, arguments)
    training, backend = route.needs_grad(tensors), call.backend
    if backend is None:
        backend = selection.requested(None)
    if call.inplace:
        tensors |= _overwritten(call, tensors)
    try:
        width = sum(call.normalized_shape) if call.normalized_shape else tensors["input"].shape[-1]
    except (LookupError, RuntimeError, TypeError, ValueError):
        return _traced(call, arguments)  # which takes a nested input, and otherwise names what is wrong
    # 8.0 equals 8, but is not taken for it, and the answer must not depend on what the cache holds.
    key = (call, training, backend, type(call.group_size), type(call.block_size), type(width), width, *tensors)
    if (found := cache.find(key, tensors)) is None:
        if not route.has_memory(tensors):
            return _traced(call, arguments)
        if (with_numbers := checks.with_numbers(call)) is not call:
            return norm(with_numbers, arguments)
        forward = _checked(call, arguments)
        if sides_differ(tensors):
            return _one_side_at_a_time(call, arguments)
        found = programs.add_forward(key, forward, tensors, backend)
    if training:
        return shortcuts.run(autograd.run_eagerly, found, tensors, backend, call.memory_efficient)
    return shortcuts.run(programs.run_into if call.inplace or "out" in tensors else shortcuts.plainly, found, tensors)


def _overwritten(call: NormCall, tensors: Tensors) -> Tensors:
    """The destinations that `inplace` makes of the arguments."""
    names = {"residual_out": "residual"} if call.inplace == "residual" else _IN_PLACE
    if "out" in names and "out" in tensors:
        raise ValueError(f"{call.op}: out must be None with inplace=True, which writes into input")
    return {destination: tensors[name] for destination, name in names.items() if name in tensors}


def _one_side_at_a_time(call: NormCall, arguments: route.Arguments) -> Tensors:
    tensors = route.present(arguments)
    if call.inplace and route.plain(arguments) is not None and route.has_memory(tensors):
        programs.check_writable(tensors | _overwritten(call, tensors))
    return joined([norm(call, side) for side in sides(tensors)])


def _checked(call: NormCall, arguments: route.Arguments) -> Forward:
    spec, tensors = validate.norm_spec(call, arguments), route.present(arguments)
    if training := route.needs_grad(tensors):
        validate.trainable(call, tensors)
    keep = route.keeps_for_backward(training) and not (call.inplace or "out" in tensors or NORM_OPS[call.op].quantised)
    return Forward(spec, keep_sum=bool(call.return_residual) or keep, keep_stats=keep)


def _traced(call: NormCall, arguments: route.Arguments) -> Tensors:
    call = checks.with_numbers(call)
    if nested.is_nested(arguments):
        return _nested(call, arguments)
    if any(_compat.is_per_sample_weight(arguments.get(name)) for name in _AFFINE):
        return _with_per_sample_weights(call, arguments)
    forward, tensors = _checked(call, arguments), route.present(arguments)
    if sides_differ(tensors):
        return _one_side_at_a_time(call, arguments)
    written = {name: tensor for name, tensor in tensors.items() if name in DESTINATIONS}
    inputs = {name: tensor for name, tensor in tensors.items() if name not in DESTINATIONS}
    if call.inplace:
        written.update(_overwritten(call, tensors))
    if sharding.is_distributed(tensors):
        return _sharded(call, forward.spec, tensors, written)
    if route.needs_torch_ops(call.op, call.backend):
        return _in_torch_ops(forward.spec, inputs, written)
    if not written:
        return traced.norm(forward, inputs, selection.scoped(call.backend))
    # The op that writes returns nothing, so it is given every result to fill.
    input, spec = inputs["input"], forward.spec
    for name in result_names(forward, [*written, *inputs]):
        written[name] = input.new_empty(input.shape, dtype=spec.out_dtype if name == "out" else spec.sum_dtype)
    traced.norm_into(spec, inputs, written, selection.scoped(call.backend))
    return written


def _nested(call: NormCall, arguments: route.Arguments) -> Tensors:
    input, shape = arguments["input"], call.normalized_shape
    assert input is not None
    dims = len(shape) if isinstance(shape, tuple) and shape else 2 if call.rotation else 1
    if input.layout != torch.jagged:
        if call.inplace or arguments.get("out") is not None:
            raise NotImplementedError(f"{call.op}: out and inplace take jagged nested tensors, and this one is strided")
        call = call._replace(backend=selection.requested(call.backend) or "torch")
    elif nested.is_ragged_within(input, dims) and _is_torchs_layer_norm(call, arguments):
        return {"out": F.layer_norm(input, shape, arguments["weight"], arguments["bias"], call.eps or 0.0)}
    elif NORM_OPS[call.op].quantised and input.lengths() is not None:  # type: ignore[attr-defined]
        raise NotImplementedError(f"{call.op}: amax would count the gaps in this jagged input; call contiguous() on it")
    return nested.run_on_rows(call.op, STAGES["forward"], arguments, dims, lambda dense: norm(call, dense))


def _is_torchs_layer_norm(call: NormCall, arguments: route.Arguments) -> bool:
    """Which alone can normalise along a ragged dimension."""
    as_torch = NormCall("layer_norm", call.eps, 0.0, call.backend, call.normalized_shape)
    more = route.present(arguments).keys() - {"input", "weight", "bias"}
    return call == as_torch and not more and selection.requested(call.backend) in (None, "torch")


def _with_per_sample_weights(call: NormCall, arguments: route.Arguments) -> Tensors:
    """Under `call_for_per_sample_grads`, the weight and the bias must reach `F.layer_norm` themselves."""
    tensors = route.present(arguments)
    spec = _checked(call, {name: getattr(each, "orig_weight", each) for name, each in tensors.items()}).spec
    if not spec.center or spec.group_size or NORM_OPS[call.op].quantised:
        raise NotImplementedError(f"{call.op}: torch has per-sample gradients only for a LayerNorm with no groups")
    terms = {name: each for name, each in tensors.items() if name in ("input", "residual", "input_bias", "input_scale")}
    total, results = tensors["input"], {}
    if spec.sum_dtype is not None:
        adding = NormSpec(0.0, spec.sum_dtype, normalise=False, input_factor=spec.input_factor)
        total = results["residual_out"] = _in_torch_ops(adding, terms, {})["out"]
    weight, bias = map(tensors.get, _AFFINE)
    rows, row = total.to(tensors["bias" if weight is None else "weight"].dtype), total.shape[-spec.dims :]
    out = F.layer_norm(rows, row, weight, bias, spec.eps)
    if weight is not None and spec.weight_offset:
        out = out + spec.weight_offset * F.layer_norm(rows, row, eps=spec.eps)
    if "modulation_scale" in tensors:
        out = out * (tensors["modulation_scale"] + spec.modulation_offset)
    return {"out": (out + tensors.get("modulation_shift", 0)).to(spec.out_dtype), **results}


def _sharded(call: NormCall, spec: NormSpec, tensors: Tensors, written: Tensors) -> Tensors:
    def run(local: Tensors) -> Tensors:
        return {
            name: t for name, t in norm(call, local).items() if name not in written and not name.startswith("stats")
        }

    targets = [name for name, tensor in tensors.items() if any(tensor is each for each in written.values())]
    row_dims = range(tensors["input"].ndim - spec.dims)
    return sharding.run_on_own_rows(call.op, STAGES["forward"], tensors, row_dims, targets, run) | written


def _in_torch_ops(spec: NormSpec, inputs: Tensors, written: Tensors) -> Tensors:
    with without_autocast(inputs["input"].device):
        results = formulas.forward(spec, inputs, with_stats=False)
    return results | {name: destination.copy_(results[name]) for name, destination in written.items()}
