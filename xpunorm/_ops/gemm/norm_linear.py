"""`rms_norm_linear` and `add_rms_norm_linear`: sorts out their weights, and makes launches of them."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import _compat
from ..._core.layout import Tensors
from ..._core.spec import GemmSpec
from ..._runtime import selection
from ..._schema.operands import MAX_WEIGHTS, PRODUCTS, Product, product
from ..._schema.ops import ADD_NORM_FIRST
from .. import checks, nested, route
from ..norm.call import NormCall
from ..norm.entry import norm
from . import dequantise, entry, programs, validate, weights
from .call import GemmCall
from .weights import QuantizedWeight, Weight

Pairs = Sequence[tuple[Weight, Tensor | None]]  # each weight, and its bias
Outputs = tuple[list[Tensor], Tensor | None]  # and the sum
_PLAIN = (Tensor, torch.nn.Parameter, QuantizedWeight)


def _arguments(shared: route.Arguments, names: Sequence[Product], pairs: Pairs) -> route.Arguments:
    made = dict(shared)
    for each, (weight, bias) in zip(names, pairs):  # noqa: B905
        if isinstance(weight, QuantizedWeight):
            made[each.weight], made[each.scale], made[each.zero_point] = weight
        else:
            made[each.weight] = weight
        made[each.bias] = bias
    return made


def _all_names(pairs: Pairs) -> list[Product]:
    return [product(index) for index in range(len(pairs))]


def _trains(arguments: route.Arguments) -> bool:
    return torch.is_grad_enabled() and any(isinstance(t, Tensor) and t.requires_grad for t in arguments.values())


def _gated(call: GemmCall, gate: Tensor, up: Tensor) -> list[Tensor]:
    glu = NormCall("glu", None, 0.0, call.backend, out_dtype=call.out_dtype, activation=call.glu or "")
    return [norm(glu, {"input": up, "gate": gate})["out"]]


def _ungated(call: GemmCall) -> GemmCall:
    """Spelled out, since torch 2.8 cannot trace `_replace`."""
    return GemmCall(
        call.op, call.eps, call.weight_offset, None, call.fuse, call.backend, residual_dtype=call.residual_dtype
    )


def _outputs(launches: list[Tensors]) -> Outputs:
    outs = [out for results in launches for name, out in results.items() if name != "residual_out"]
    return outs, launches[0].get("residual_out")


def _on_our_ops(call: GemmCall, shared: route.Arguments, pairs: Pairs, only_fused: bool = False) -> Outputs:
    """With `only_fused`, there are no outputs unless every launch is."""
    dtype = entry.autocast_dtype(shared["input"])
    if dtype is not None:
        pairs = [(entry.cast(weight, dtype), entry.cast(bias, dtype)) for weight, bias in pairs]  # type: ignore[arg-type, misc]
    launches = [_arguments(shared, PRODUCTS, pairs[first:]) for first in range(0, len(pairs), MAX_WEIGHTS)]
    # The backward of a gate needs both products, so then it is a kernel of its own.
    apart = call.glu is not None and route.keeps_for_backward(_trains(launches[0]))
    # As a whole, so that an error gives a weight's place among all, and comes before any launch.
    if (apart or len(launches) > 1) and not nested.is_nested(shared):
        validate.gemm_spec(checks.with_numbers(call), _arguments(shared, _all_names(pairs), pairs), dtype)
    results = entry.run(_ungated(call) if apart else call, launches, dtype, only_fused)
    outs, total = _outputs(results) if results else ([], None)
    return _gated(call, *outs) if apart and outs else outs, total


def _on_own_linears(call: GemmCall, shared: route.Arguments, pairs: Pairs) -> Outputs:
    """Our norm, and then `F.linear`, which a subclass or autocast takes over."""
    names, autocast = _all_names(pairs), entry.autocast_dtype(shared["input"])
    arguments = _arguments(shared, names, pairs)
    if not nested.is_nested(shared):
        validate.gemm_spec(checks.with_numbers(call), arguments, autocast, cast=False)
    tensors = route.present(arguments)
    for tensor in tensors.values() if autocast is not None else ():
        entry.require_storage(tensor)
    dtype = validate.operand_dtype(tensors["input"], autocast)
    norm_call = NormCall(
        "add_rms_norm" if call.op == ADD_NORM_FIRST else "rms_norm",
        call.eps,
        call.weight_offset,
        call.backend,
        () if call.op == ADD_NORM_FIRST else (tensors["input"].size(-1),),
        out_dtype=dtype,
        residual_dtype=call.residual_dtype,
    )
    results = norm(
        norm_call, {"input": shared["input"], "residual": shared.get("residual"), "weight": shared["norm_weight"]}
    )
    outs = [
        F.linear(results["out"], dequantise.dense(tensors, each, dtype, call.backend), tensors.get(each.bias))
        for each in names
    ]
    outs = _gated(call, *outs) if call.glu else [out.to(call.out_dtype or out.dtype) for out in outs]
    return outs, results.get("residual_out")


def _most_fused_rows(call: GemmCall, shared: route.Arguments, pairs: Pairs) -> int:
    """Up to how many rows a call with these weights may fuse. An eager one goes on to ask its own program."""
    input = shared["input"]
    assert input is not None
    if route.plain(shared) is not None and not input.is_meta:
        return programs.FEW_ROWS
    autocast, arguments = entry.autocast_dtype(input), _arguments(shared, _all_names(pairs), pairs)
    spec = validate.gemm_spec(checks.with_numbers(call), arguments, autocast, cast=False)
    parts = route.present(_arguments({}, PRODUCTS, pairs)).items()
    # Without its numbers, which may be symbolic, and on which fusing does not depend.
    spec = GemmSpec(1.0, spec.out_dtype, True, sum_dtype=spec.sum_dtype, glu=spec.glu, operand_dtype=spec.operand_dtype)
    return programs.most_fused_rows(
        tuple(spec),
        tuple([(name, tuple([int(size) for size in part.shape]), part.dtype) for name, part in parts]),
        input.device,
        selection.scoped(call.backend),
    )


def _with_subclasses(call: GemmCall, shared: route.Arguments, pairs: Pairs) -> Outputs:
    """torchao's tensors are taken apart where that lets the call fuse, or is the only way to a gradient."""
    parts: list[tuple[Weight, Tensor | None]] = []
    for weight, bias in pairs:
        found = None
        if weights.is_torchaos(weight):
            validate.no_gradient(call.op, [weight])
            found = weights.torchaos_parts(weight)
        parts.append((weight if found is None else found, bias))
    input, trains = shared["input"], _trains(shared)
    if call.fuse:
        if whole := [type(weight).__name__ for weight, _ in parts if weights.is_torchaos(weight)]:
            raise RuntimeError(
                f"{call.op}: fuse=True takes only weight-only tensors of torchao, and this {whole[0]} is not"
            )
        return _on_our_ops(call, shared, parts)
    if isinstance(input, Tensor) and not any(weights.has_own_linear(weight) for weight, _ in parts):
        if trains and any(weights.has_no_backward(weight) for weight, _ in pairs):
            return _on_our_ops(call, shared, parts)
        if call.fuse is None and not trains and not input.is_nested:
            if math.prod(input.shape[:-1]) <= _most_fused_rows(call, shared, parts):
                outs, total = _on_our_ops(call, shared, parts, only_fused=True)
                if outs:
                    return outs, total
    return _on_own_linears(call, shared, pairs)


def _paired(call: GemmCall, given: Sequence[Weight], biases: object) -> Pairs:
    if len(given) == 0:
        raise ValueError(f"{call.op}: weight must hold at least one tensor, got an empty sequence")
    if biases is None:
        biases = [None] * len(given)
    if not isinstance(biases, (list, tuple)):
        raise TypeError(f"{call.op}: bias must be a sequence, as weight is, got {type(biases).__name__}")
    if len(biases) != len(given):
        raise ValueError(f"{call.op}: bias must have {len(given)} entries, as weight has, got {len(biases)}")
    return list(zip(given, biases))  # noqa: B905


def norm_linear(
    call: GemmCall, shared: route.Arguments, weight: Weight | Sequence[Weight], bias: object
) -> tuple[Tensor | tuple[Tensor, ...], Tensor | None]:
    """The result, and the sum. `shared` has the input, the norm's weight and any residual."""
    several = isinstance(weight, (list, tuple)) and not isinstance(weight, QuantizedWeight)
    pairs: Pairs = _paired(call, weight, bias) if several else [(weight, bias)]  # type: ignore[arg-type, list-item]
    # Under autocast, `F.linear` casts a parameter once for all its calls, which saves more than fusing does.
    shares_casts = call.fuse is None and entry.autocast_dtype(shared["input"]) is not None
    run = _on_own_linears if shares_casts and any(_compat.is_cached_by_autocast(w) for w, _ in pairs) else _on_our_ops
    if call.glu is not None and len(pairs) != 2:
        raise ValueError(f"{call.op}: with glu, weight must be a sequence of two, (gate, up), got {len(pairs)}")
    for each, _ in pairs:
        if isinstance(each, QuantizedWeight):
            validate.no_gradient(call.op, each)
        elif type(each) not in _PLAIN and weights.has_own_linear(each):
            run = _with_subclasses
    outs, total = run(call, shared, pairs)
    return tuple(outs) if several and call.glu is None else outs[0], total
