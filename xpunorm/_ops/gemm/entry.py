"""The family of the GEMM ops, and the ways into it: casting for autocast, and sorting weights into launches."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ... import _compat
from ..._core.layout import Tensors
from ..._core.problem import Problem
from ..._core.program import Program
from ..._core.spec import GemmSpec
from ..._runtime import fusing, memory, selection, shortcuts
from ..._schema.operands import GEMM_OPERANDS, MAX_WEIGHTS, product
from ..._schema.ops import LINEAR
from .. import checks, dispatch, nested, registry, route
from ..family import Arguments, Family
from ..norm.entry import NORM, norm
from ..norm.validate import NormCall
from . import backward, split, validate, weights
from .validate import GemmCall
from .weights import QuantizedWeight, Weight

Layers = Sequence[tuple[Weight, Tensor | None]]  # each weight, with its bias
_PLAIN = (Tensor, torch.nn.Parameter, QuantizedWeight)
_PRODUCTS = [product(index) for index in range(MAX_WEIGHTS)]


def _plan(problem: Problem[GemmSpec], backend: str | None) -> Program:
    if isinstance(fused := fusing.fused_program(problem, backend), Program):
        return fused
    made = split.program(problem, backend)
    return replace(made, explanation=made.explanation._replace(reason=f"{made.explanation.reason}; split, as {fused}"))


GEMM = Family(
    name="traced_gemm",
    spec_type=GemmSpec,
    operands=GEMM_OPERANDS,
    width=lambda tensors: tensors["weight0"].shape,  # a model has several weights for one width of input
    # A batch goes with its own weight, so it does not count as rows.
    row_dims=lambda spec, tensors: range(tensors["weight0"].ndim - 2, tensors["input"].ndim - 1),
    check=validate.forward,
    formula=lambda spec, tensors: split.run_steps(spec, tensors, NORM.formula),
    plan=_plan,
    resolve=validate.resolve,
    backward=backward.keep,
)
registry.register(GEMM)


def _require_storage(tensors: Tensors) -> None:
    """Refuses freed tensors before they reach torch's own ops, which would read the freed memory."""
    for name, tensor in tensors.items():
        if route.plain({name: tensor}) and route.has_memory({name: tensor}):
            memory.require_storage(name, tensor)


def _cast(call: GemmCall, arguments: Arguments, prefixes: tuple[str, ...]) -> Arguments:
    """Casts the operands whose names begin so, as autocast does for `nn.Linear`."""
    if _compat.is_any_autocast_enabled():
        shortcuts.do_not_learn()  # a shortcut's key does not say for which device autocast is on, or to what dtype
    if call.autocast is None:
        return arguments
    tensors = {name: each for name, each in route.present(arguments).items() if name.rstrip("0123456789") in prefixes}
    tensors = {n: t for n, t in tensors.items() if t.dtype in (torch.float32, torch.float16, torch.bfloat16)}
    _require_storage(tensors)
    return {**arguments, **{name: tensor.to(call.autocast) for name, tensor in tensors.items()}}


def _on_dense_rows(call: GemmCall, arguments: Arguments, run: Callable[[Arguments], Tensors]) -> Tensors:
    return (
        nested.run_on_rows(call.op, GEMM_OPERANDS, arguments, 1, run) if nested.is_nested(arguments) else run(arguments)
    )


def linear_norm(call: GemmCall, arguments: Arguments) -> Tensors:
    """Runs `linear_rms_norm`."""
    arguments = _cast(call, arguments, ("input", "weight", "bias"))
    return _on_dense_rows(call, arguments, lambda dense: dispatch.run(GEMM, call, dense))


def _arguments(shared: Arguments, layers: Layers) -> Arguments:
    arguments = dict(shared)
    for index, (weight, bias) in enumerate(layers):
        names = _PRODUCTS[index] if index < MAX_WEIGHTS else product(index)
        if isinstance(weight, QuantizedWeight):
            arguments[names.weight], arguments[names.scale] = weight.data, weight.scale
            arguments[names.zero_point], arguments[names.codebook] = weight.zero_point, weight.codebook
        else:
            arguments[names.weight] = weight
        arguments[names.bias] = bias
    return arguments


def _call_for(call: GemmCall, layers: Layers, gate_apart: bool = False) -> GemmCall:
    """Returns the call as it is for those layers alone. With `gate_apart`, it stops before the gate."""
    high_first = weights.high_first_bits(call.op, [weight for weight, _ in layers])
    if not high_first and not gate_apart:
        return call
    out_dtype, glu = (None, None) if gate_apart else (call.out_dtype, call.glu)
    # Spelled out, since torch 2.8 cannot trace `_replace`, or a slice.
    first = call.op, call.eps, call.weight_offset, out_dtype, call.fuse, call.backend, call.autocast
    return GemmCall(*first, residual_dtype=call.residual_dtype, glu=glu, high_first=high_first)


def _checked(call: GemmCall, shared: Arguments, layers: Layers) -> GemmSpec:
    """Checks the call as a whole, before autocast has cast its weights, and returns its spec."""
    return validate.resolve(checks.with_numbers(_call_for(call, layers)), _arguments(shared, layers), are_cast=False)


def _on_our_ops(call: GemmCall, shared: Arguments, layers: Layers, only_fused: bool = False) -> Tensors:
    """Takes the weights in as few launches as will do. With `only_fused`, returns nothing if any would be split."""
    starts = range(0, len(layers), MAX_WEIGHTS)
    batches = [layers[start : start + MAX_WEIGHTS] for start in starts]
    launches = [_cast(call, _arguments(shared, each), ("weight", "bias")) for each in batches]
    # The backward of a gate needs both products, so the gate is then a kernel of its own.
    gate_apart = call.glu is not None and route.keeps_for_backward(route.present(launches[0]))
    calls = [_call_for(call, each, gate_apart) for each in batches]
    if gate_apart or len(launches) > 1:  # checked as a whole, so that an error gives a weight's place among all
        _checked(call, shared, layers)
    elif not only_fused:
        return dispatch.run(GEMM, calls[0], launches[0])
    # All are prepared first, so that any error comes before any launch.
    prepared = [dispatch.prepare(GEMM, own, arguments) for own, arguments in zip(calls, launches)]  # noqa: B905
    if only_fused and any(each is not None and not each[0][0].program.fused for each in prepared):
        return {}
    results: Tensors = {}
    for start, own, arguments, eager in zip(starts, calls, launches, prepared):  # noqa: B905
        for at, (name, result) in enumerate(dispatch.run(GEMM, own, arguments, eager=eager).items()):
            results.setdefault(name if name == "input_sum" else f"out{start + at}", result)
    if gate_apart:
        gate = NormCall("glu", backend=call.backend, out_dtype=call.out_dtype, activation=call.glu or "")
        results["out0"] = norm(gate, {"input": results.pop("out1"), "gate": results["out0"]})["out"]
    return results


def _on_own_linears(call: GemmCall, shared: Arguments, layers: Layers) -> Tensors:
    """Runs any norm of ours and then `F.linear`, which a weight's subclass, or autocast, takes over."""
    spec, tensors = _checked(call, shared, layers), route.present(_arguments(shared, layers))
    _require_storage(tensors if call.autocast is not None else {})
    backend = selection.scoped(call.backend) if _compat.is_intercepted() else selection.requested(call.backend)
    return split.run_steps(spec, tensors, lambda step, given: dispatch.run(NORM, step, given, backend), backend)


def described(layers: Layers) -> fusing.Weights:
    """Returns what decides whether those layers fuse, for a call that is being traced."""
    parts = route.present(_arguments({}, layers)).items()
    return tuple([(name, tuple([int(size) for size in part.shape]), part.dtype) for name, part in parts])


def _may_fuse(call: GemmCall, shared: Arguments, layers: Layers) -> bool:
    """Whether the call has few enough rows to fuse. Only an eager call can go on to ask its own program."""
    input = route.present(shared)["input"]
    if route.plain(shared) is not None and not input.is_meta:
        return math.prod(input.shape[:-1]) <= fusing.FEW_ROWS
    spec = _checked(call, shared, layers)
    steps = (spec.operand_dtype, spec.input_norm, spec.input_sum_dtype, spec.glu)
    return math.prod(input.shape[:-1]) <= fusing.most_rows(
        *steps, described(layers[:MAX_WEIGHTS]), input.device, selection.scoped(call.backend)
    )


def _with_subclasses(call: GemmCall, shared: Arguments, layers: Layers) -> Tensors:
    """Takes torchao's tensors apart where that lets the call fuse, or is the only way to a gradient."""
    validate.no_gradient(call.op, [weight for weight, _ in layers if weights.is_torchaos(weight)])
    parts = [(weights.taken_apart(weight), bias) for weight, bias in layers]
    if call.fuse and (whole := [type(weight).__name__ for weight, _ in parts if weights.is_torchaos(weight)]):
        raise RuntimeError(
            f"{call.op}: fuse=True takes only weight-only tensors of torchao, and this {whole[0]} is not"
        )
    are_plain = isinstance(shared["input"], Tensor) and not any(weights.has_own_linear(each) for each, _ in parts)
    trains = route.needs_grad(route.present(shared))
    if call.fuse or (are_plain and trains and any(weights.has_no_backward(weight) for weight, _ in layers)):
        return _on_our_ops(call, shared, parts)
    if are_plain and call.fuse is None and not trains and _may_fuse(call, shared, parts):
        return _on_our_ops(call, shared, parts, only_fused=True) or _on_own_linears(call, shared, layers)
    return _on_own_linears(call, shared, layers)


def _paired(op: str, given: Sequence[Weight], biases: object) -> Layers:
    if len(given) == 0:
        raise ValueError(f"{op}: weight must hold at least one tensor, got an empty sequence")
    if not isinstance(biases := [None] * len(given) if biases is None else biases, (list, tuple)):
        raise TypeError(f"{op}: bias must be a sequence, as weight is, got {type(biases).__name__}")
    if len(biases) != len(given):
        raise ValueError(f"{op}: bias must have {len(given)} entries, as weight has, got {len(biases)}")
    return list(zip(given, biases))  # noqa: B905


def linears(
    call: GemmCall, shared: Arguments, weight: Weight | Sequence[Weight], bias: object
) -> tuple[Tensor | tuple[Tensor, ...], Tensor | None]:
    """Runs `linear`, `rms_norm_linear` or `add_rms_norm_linear`, and returns its products and any sum.

    `shared` has the tensors that all the weights share: the input, and any norm's weight and residual.
    """
    several = isinstance(weight, (list, tuple)) and not isinstance(weight, QuantizedWeight)
    layers: Layers = _paired(call.op, weight, bias) if several else [(weight, bias)]  # type: ignore[arg-type, list-item]
    if call.glu is not None and len(layers) != 2:
        raise ValueError(f"{call.op}: with glu, weight must be a sequence of two, (gate, up), got {len(layers)}")
    # Under autocast, `F.linear` casts a parameter once for all its calls, which saves more than fusing does.
    shares_casts = call.fuse is None and call.autocast and any(_compat.is_cached_by_autocast(w) for w, _ in layers)
    run: Callable[..., Tensors] = _on_own_linears if shares_casts else _on_our_ops
    for each, _ in layers:
        if isinstance(each, QuantizedWeight):
            validate.no_gradient(call.op, each)
        elif type(each) not in _PLAIN and weights.has_own_linear(each):
            run = _with_subclasses
    if call.op == LINEAR:  # with no norm to round the input, autocast does
        shared = _cast(call, shared, ("input",))
    results = _on_dense_rows(call, shared, lambda dense: run(call, dense, layers))
    total = results.pop("input_sum", None)
    return tuple(results.values()) if several and call.glu is None else results["out0"], total
