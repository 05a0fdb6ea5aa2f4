"""The family of the norms, and the few calls of theirs that one program cannot serve."""

import torch
import torch.nn.functional as F

from ... import _compat
from ..._backends.torch import formulas
from ..._core.layout import Tensors
from ..._core.spec import NormSpec
from ..._runtime import selection
from ..._schema.operands import DESTINATIONS, NORM_RESULTS, STAGES, SUM_TERMS, UP_TO_THE_BIAS, joined, sides
from ..._schema.ops import NORM_OPS
from .. import dispatch, nested, overlap, registry, route
from ..family import Arguments, Detour, Family
from . import backward, validate
from .validate import NormCall
from .validate_rope import sides_differ

_IN_PLACE = {name: NORM_RESULTS[name].may_replace[0] for name in DESTINATIONS}


def norm(call: NormCall, arguments: Arguments) -> Tensors:
    """Runs any public function but the GEMMs. `arguments` has some of NORM_INPUTS, the input first, and `out`."""
    validate.sizes(call)
    if call.inplace:
        overwritten = {"residual_out": "residual"} if call.inplace == "residual" else _IN_PLACE
        if "out" in overwritten and arguments.get("out") is not None:
            raise ValueError(f"{call.op}: out must be None with inplace=True, which writes into input")
        arguments = {**arguments, **{destination: arguments.get(name) for destination, name in overwritten.items()}}
    return dispatch.run(NORM, call, arguments)


def _detour(call: NormCall, arguments: Arguments) -> Detour | None:
    if nested.is_nested(arguments):
        return _on_nested
    if any(_compat.is_per_sample_weight(arguments.get(name)) for name in ("weight", "bias")):
        return _with_per_sample_weights
    return _one_side_at_a_time if sides_differ(route.present(arguments)) else None


def _one_side_at_a_time(call: NormCall, arguments: Arguments) -> Tensors:
    """Takes q and k in a launch each. Both are checked before either is written to."""
    validate.resolve(call, arguments)
    tensors = route.present(arguments)
    if call.inplace and route.plain(tensors) is not None and route.has_memory(tensors):
        overlap.checked_destinations(tensors)
    return joined([dispatch.run(NORM, call, side) for side in sides(tensors)])


def _on_nested(call: NormCall, arguments: Arguments) -> Tensors:
    tensors, shape = route.present(arguments), call.normalized_shape
    input, dims = tensors["input"], len(shape) or (2 if NORM_OPS[call.op].rotary else 1)
    if input.layout != torch.jagged:
        if call.inplace or "out" in tensors:
            raise NotImplementedError(f"{call.op}: out and inplace take jagged nested tensors, and this one is strided")
        call = call._replace(backend=selection.requested(call.backend) or "torch")
    elif nested.is_ragged_within(input, dims):  # only torch's own layer_norm can normalise along that dimension
        is_torchs = call == NormCall("layer_norm", eps=call.eps, backend=call.backend, normalized_shape=shape)
        is_torchs = is_torchs and selection.requested(call.backend) in (None, "torch")
        if is_torchs and tensors.keys() <= {"input", "weight", "bias"}:
            return {"out": F.layer_norm(input, shape, arguments["weight"], arguments["bias"], call.eps or 0.0)}
    elif NORM_OPS[call.op].quantised and input.lengths() is not None:  # type: ignore[attr-defined]
        raise NotImplementedError(f"{call.op}: amax would count the gaps in this jagged input; call contiguous() on it")
    return nested.run_on_rows(call.op, NORM.operands, arguments, dims, lambda dense: dispatch.run(NORM, call, dense))


def _with_per_sample_weights(call: NormCall, arguments: Arguments) -> Tensors:
    """Hands the weight and the bias to `F.layer_norm`, which `call_for_per_sample_grads` needs."""
    tensors = route.present(arguments)
    spec = validate.resolve(call, {name: getattr(each, "orig_weight", each) for name, each in tensors.items()})
    other_steps = tensors.keys() - {*UP_TO_THE_BIAS, "modulation_scale", "modulation_shift"}
    if not spec.center or spec.group_size or NORM_OPS[call.op].quantised or other_steps:
        raise NotImplementedError(f"{call.op}: torch has per-sample gradients only for a LayerNorm with no groups")
    total, results = tensors["input"], {}
    if spec.sum_dtype is not None:
        terms = {name: each for name, each in tensors.items() if name in SUM_TERMS}
        adding = NormSpec(0.0, spec.sum_dtype, normalise=False, input_factor=spec.input_factor)
        total = results["residual_out"] = NORM.formula(adding, terms)["out"]
    rows, row = total.to(tensors["weight" if "weight" in tensors else "bias"].dtype), total.shape[-spec.dims :]
    out = F.layer_norm(rows, row, tensors.get("weight"), tensors.get("bias"), spec.eps)
    if "weight" in tensors and spec.weight_offset:
        out = out + spec.weight_offset * F.layer_norm(rows, row, eps=spec.eps)
    if "modulation_scale" in tensors:
        out = out * (tensors["modulation_scale"] + spec.modulation_offset)
    return {"out": (out + tensors.get("modulation_shift", 0)).to(spec.out_dtype), **results}


NORM = Family(
    name="traced_norm",
    spec_type=NormSpec,
    operands=STAGES["forward"],
    width=lambda tensors: tensors["input"].shape[-1],
    row_dims=lambda spec, tensors: range(tensors["input"].ndim - spec.dims),
    check=validate.forward,
    formula=lambda spec, tensors: formulas.forward(spec, tensors, with_stats=False),
    resolve=validate.resolve,
    detour=_detour,
    backward=backward.keep,
    variant=backward.variant,
)
registry.register(NORM)
registry.register(NORM, writes=True)
