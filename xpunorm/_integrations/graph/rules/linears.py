"""Hands an RMSNorm to the linears that read it, with their gate. Whether that is one kernel is decided in each call."""

from typing import NamedTuple

import torch
from torch.fx import Node

from .... import functional
from ...._ops.gemm.weights import is_torchaos
from ...._schema.operands import MAX_WEIGHTS
from ..builder import Builder, like
from ..nodes import Argument, Arguments, argument, first, item, keywords, kind, only_user, permutation
from ..rewriter import Rewriter
from ..values import constant, dtype, is_float, needs_gradient, same, shape, value

_RENAMED = {"weight": "norm_weight"}
_TAKEN = {"input", "residual", "weight", "eps", "weight_offset", "residual_dtype", "backend"}
_DROPPED = {"normalized_shape", "out_dtype", "return_residual"}


class _Linear(NamedTuple):
    node: Node
    weight: Node
    bias: Node | None


def _linear(node: Node, input: Node) -> _Linear | None:
    weight, bias = argument(node, 1, "weight"), argument(node, 2, "bias")
    if kind(node) == "matmul" and kind(weight) == "permute" and permutation(weight) == [1, 0]:
        weight = first(weight)
    elif kind(node) != "linear":
        return None
    fits = first(node) is input and input not in (weight, bias) and is_float(weight) and len(shape(weight)) == 2
    if not fits or (bias is not None and not (is_float(bias) and same(shape(bias), shape(weight)[:1]))):
        return None
    return None if is_torchaos(value(weight)) and value(weight).requires_grad else _Linear(node, weight, bias)


def _linears(normalised: Node, input: Node) -> list[_Linear]:
    """Returns the linears that read the normalised rows, if nothing else does and one launch can take them all."""
    found = [_linear(user, normalised) for user in sorted(normalised.users)]
    linears = [each for each in found if each is not None]
    kinds = {(type(value(each.weight)), dtype(each.weight), dtype(each.node)) for each in linears}
    if len(linears) < len(found) or len(linears) > MAX_WEIGHTS or len(kinds) != 1:
        return []
    _, stored, computed = kinds.pop()
    # Without autocast, our op wants its input in the weights' dtype. Only autocast gives a product of another.
    fits = dtype(input) == computed or len({stored, computed, dtype(normalised)}) > 1
    return linears if fits and (torch.float64 == dtype(input)) == (torch.float64 == computed) else []


def _gate(gate: Node | None, up: Node | None) -> Node | None:
    """Returns the `glu` that alone reads the two, in either order."""
    user = gate and only_user(gate)
    return user if user and user.target is functional.glu and up and only_user(up) is user else None


def _halved_gate(linears: list[_Linear]) -> Node | None:
    """Returns the `glu` of the halves of one linear's result."""
    halves = only_user(linears[0].node)
    if len(linears) > 1 or halves is None or halves.target not in ("chunk", torch.chunk) or len(halves.users) != 2:
        return None
    whole, weight = shape(linears[0].node), value(linears[0].weight)
    is_last = argument(halves, 2, "dim", 0) in (-1, len(whole) - 1) and argument(halves, 1, "chunks") == 2
    # Autocast would not remember its cast of half a weight.
    can_be_cut = not is_torchaos(weight) and weight.dtype == dtype(linears[0].node) and constant(whole[-1])
    return _gate(item(halves, 0), item(halves, 1)) if is_last and can_be_cut else None


def _products(new: Builder, linears: list[_Linear], gate: Node | None) -> Arguments:
    weights: list[Argument] = [each.weight for each in linears]
    biases: list[Argument] = [each.bias for each in linears]
    if gate is not None and len(linears) == 1:
        order = [argument(keywords(gate)[name], 1, "") for name in ("gate", "up")]
        weights, biases = (
            [whole and new.index(new.torch("chunk", whole, 2), at) for at in order] for whole in (*weights, *biases)
        )
    elif gate is not None and keywords(gate)["gate"] is linears[1].node:
        weights, biases = weights[::-1], biases[::-1]
    arguments = {"weight": weights} | ({"bias": biases} if any(biases) else {})
    return arguments | ({} if gate is None else {"glu": keywords(gate)["activation"]})


def _fuse(rewriter: Rewriter, norm: Node, normalised: Node, total: Node | None) -> None:
    own = {_RENAMED.get(name, name): each for name, each in keywords(norm).items() if name not in _DROPPED}
    linears = _linears(normalised, own["input"])
    # Where only the weights train, the model's backward keeps the normalised rows alone, and ours would keep more.
    if not linears or (needs_gradient(*(each.node for each in linears)) and not needs_gradient(normalised)):
        return
    gate = _gate(linears[0].node, linears[1].node) if len(linears) == 2 else None
    if not needs_gradient(linears[0].node):  # the gradients of a weight's halves would have to be joined
        gate = gate or _halved_gate(linears)
    outputs = [gate] if gate else [each.node for each in linears]
    adds = norm.target is functional.add_rms_norm
    lead = (0,) if adds else ()
    results = {lead if gate else (*lead, at): like(each) for at, each in enumerate(outputs)}
    if total is not None:
        outputs, results = [*outputs, total], results | {(1,): like(total)}

    def build(new: Builder) -> list[Node]:
        arguments = own | {"norm_weight": own.get("norm_weight"), "out_dtype": dtype(outputs[0])}
        function = functional.add_rms_norm_linear if adds else functional.rms_norm_linear
        return new.call(function, arguments | _products(new, linears, gate), results)

    rewriter.replace(outputs, [], build)


def fuse(rewriter: Rewriter) -> None:
    for norm in rewriter.each(functional.rms_norm, functional.add_rms_norm):
        if not norm.kwargs.keys() <= _TAKEN | _DROPPED or len(keywords(norm).get("normalized_shape", ())) > 1:
            continue
        normalised, total = (norm, None) if is_float(norm) else (item(norm, 0), item(norm, 1))
        if normalised is not None:
            _fuse(rewriter, norm, normalised, total)
