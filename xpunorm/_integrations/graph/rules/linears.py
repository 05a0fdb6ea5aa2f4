"""Hands linears that read one input to one call of ours, with their gate and any RMSNorm before them.

Whether that is one kernel is decided in each call.
"""

import math

import torch
from torch.fx import Node

from .... import functional
from ...._ops.gemm.entry import described
from ...._ops.gemm.weights import QuantizedWeight, has_own_linear, is_torchaos
from ...._runtime import fusing
from ...._schema.operands import MAX_WEIGHTS
from .. import report
from ..builder import Builder, like
from ..nodes import Argument, Arguments, argument, item, keywords, only_user
from ..rewriter import Rewriter
from ..values import constant, dtype, is_float, needs_gradient, shape, value
from .products import Linear, all_linears, as_linear

_RENAMED = {"weight": "norm_weight"}
_TAKEN = {"input", "residual", "weight", "eps", "weight_offset", "residual_dtype", "backend"}
_DROPPED = {"normalized_shape", "out_dtype", "return_residual"}


def _linears(normalised: Node, input: Node) -> list[Linear]:
    """Returns the linears that read the normalised rows, if nothing else does and one launch can take them all."""
    found = [as_linear(user) for user in sorted(normalised.users)]
    linears = [each for each in found if each is not None and each.input is normalised]
    if len(linears) < len(found) or len(linears) > MAX_WEIGHTS or len({each.format for each in linears}) != 1:
        return []
    if any(has_own_linear(each.parts) for each in linears):  # such as one that quantises its input
        return []
    stored, computed = linears[0].dtypes
    # Without autocast, our op wants its input in the weights' dtype. Only autocast gives a product of another.
    fits = dtype(input) == computed or len({stored, computed, dtype(normalised)}) > 1
    return linears if fits and (torch.float64 == dtype(input)) == (torch.float64 == computed) else []


def _gate(gate: Node | None, up: Node | None) -> Node | None:
    """Returns the `glu` that alone reads the two, in either order."""
    user = gate and only_user(gate)
    return user if user and user.target is functional.glu and up and only_user(up) is user else None


def _halved_gate(linears: list[Linear]) -> Node | None:
    """Returns the `glu` of the halves of one linear's result."""
    halves = only_user(linears[0].node)
    if len(linears) > 1 or halves is None or halves.target not in ("chunk", torch.chunk) or len(halves.users) != 2:
        return None
    whole, (stored, computed) = shape(linears[0].node), linears[0].dtypes
    is_last = argument(halves, 2, "dim", 0) in (-1, len(whole) - 1) and argument(halves, 1, "chunks") == 2
    # Autocast would not remember its cast of half a weight.
    can_be_cut = not is_torchaos(value(linears[0].weight)) and stored == computed and constant(whole[-1])
    return _gate(item(halves, 0), item(halves, 1)) if is_last and can_be_cut else None


def _gate_of(linears: list[Linear]) -> Node | None:
    gate = _gate(linears[0].node, linears[1].node) if len(linears) == 2 else None
    if needs_gradient(linears[0].node):  # the gradients of a weight's halves would have to be joined
        return gate
    return gate or _halved_gate(linears)


def _half(new: Builder, whole: Argument, at: int) -> Argument:
    """Returns the first or the second half of the outputs of a weight, of one of its parts, or of a bias."""
    if isinstance(whole, QuantizedWeight):
        return whole._replace(
            **{part: _half(new, getattr(whole, part), at) for part in ("data", "scale", "zero_point")}
        )
    return whole and new.index(new.torch("chunk", whole, 2), at)


def _products(new: Builder, linears: list[Linear], gate: Node | None) -> Arguments:
    weights: list[Argument] = [each.weight for each in linears]
    biases: list[Argument] = [each.bias for each in linears]
    if gate is not None and len(linears) == 1:
        order = [argument(keywords(gate)[name], 1, "") for name in ("gate", "up")]
        weights, biases = ([_half(new, whole, at) for at in order] for whole in (*weights, *biases))
    elif gate is not None and keywords(gate)["gate"] is linears[1].node:
        weights, biases = weights[::-1], biases[::-1]
    arguments: Arguments = {"weight": weights} | ({"bias": biases} if any(biases) else {})
    arguments |= {"backend": linears[0].backend} if linears[0].backend else {}
    return arguments | ({} if gate is None else {"glu": keywords(gate)["activation"]})


def _replace(rewriter: Rewriter, linears: list[Linear], function: Argument, own: Arguments, total: Node | None) -> bool:
    """Replaces the linears and their gate with a call that also takes `own`. `total` is the sum before their norm."""
    gate = _gate_of(linears)
    outputs = [gate] if gate else [each.node for each in linears]
    lead = (0,) if function is functional.add_rms_norm_linear else ()
    results = {lead if gate else (*lead, at): like(each) for at, each in enumerate(outputs)}
    if total is not None:
        outputs, results = [*outputs, total], results | {(1,): like(total)}

    def build(new: Builder) -> list[Node]:
        return new.call(function, own | {"out_dtype": dtype(outputs[0])} | _products(new, linears, gate), results)

    # A probe has only floats, and so cannot stand for a quantised weight's parts.
    return bool(rewriter.replace(outputs, [], build, probed=not isinstance(linears[0].weight, QuantizedWeight)))


def _fuse(rewriter: Rewriter, norm: Node, normalised: Node, total: Node | None) -> None:
    own = {_RENAMED.get(name, name): each for name, each in keywords(norm).items() if name not in _DROPPED}
    linears = _linears(normalised, own["input"])
    # Where only the weights train, the model's backward keeps the normalised rows alone, and ours would keep more.
    if not linears or (needs_gradient(*(each.node for each in linears)) and not needs_gradient(normalised)):
        return
    if len({own.get("backend"), linears[0].backend} - {None}) < 2:
        adds = norm.target is functional.add_rms_norm
        function = functional.add_rms_norm_linear if adds else functional.rms_norm_linear
        _replace(rewriter, linears, function, own | {"norm_weight": own.get("norm_weight")}, total)


def after_norms(rewriter: Rewriter) -> None:
    for norm in rewriter.each(functional.rms_norm, functional.add_rms_norm):
        if not norm.kwargs.keys() <= _TAKEN | _DROPPED or len(keywords(norm).get("normalized_shape", ())) > 1:
            continue
        normalised, total = (norm, None) if is_float(norm) else (item(norm, 0), item(norm, 1))
        if normalised is not None:
            _fuse(rewriter, norm, normalised, total)


def _may_be_faster(linears: list[Linear]) -> bool:
    """Whether some call of this graph would take the decoding kernel for those linears together."""
    first, (stored, computed) = linears[0], linears[0].dtypes
    weights = [each.parts for each in linears]
    if needs_gradient(*(each.node for each in linears)) or any(map(has_own_linear, weights)):
        return False
    if not stored == computed == dtype(first.input) or not all(each.is_static for each in linears):
        return False
    fewest_rows = math.prod(constant(size) or 2 for size in shape(first.input)[:-1])  # Dynamo makes a 1 static
    glu, layers = "silu" if len(linears) == 2 and _gate_of(linears) else None, [(each, None) for each in weights]
    most = fusing.most_rows(computed, False, None, glu, described(layers), value(first.input).device, first.backend)
    return fewest_rows <= most


def on_their_own(rewriter: Rewriter) -> None:
    """Takes the linears that follow no norm, or whose norm something else reads too, as a LoRA adapter does."""
    alike: dict[object, list[Linear]] = {}
    for each in all_linears(rewriter):
        alike.setdefault((each.input, each.format), []).append(each)
    for found in alike.values():
        for nodes in ([each.node for each in found[at : at + MAX_WEIGHTS]] for at in range(0, len(found), MAX_WEIGHTS)):
            if not _on_its_own(rewriter, nodes) and len(nodes) > 1:
                for node in nodes:
                    _on_its_own(rewriter, [node])


def _on_its_own(rewriter: Rewriter, nodes: list[Node]) -> bool:
    linears = [each for each in map(as_linear, nodes) if each]  # read again, as their input may have been replaced
    own = {"input": linears[0].input}
    return _may_be_faster(linears) and _replace(rewriter, linears, functional.linear, own, None)


def note_obstacles(rewriter: Rewriter) -> None:
    """Notes each linear that cannot take the decoding kernel, while the graph still says where it is."""
    for each in all_linears(rewriter):
        if has_own_linear(each.parts):
            reason: str | None = (
                f"its weight is a {type(each.parts).__name__} that is not weight-only, or that we do not know"
            )
        elif each.is_static:
            device = value(each.input).device
            reason = fusing.obstacle(each.dtypes[1], described([(each.parts, None)]), device, each.backend)
        else:
            reason = None
        if reason:
            rewriter.slow_linears[report.place(each.node)] = reason
