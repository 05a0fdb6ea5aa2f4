"""What the model's backward keeps and frees, and how a call of ours in its place would change that."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

from torch.fx import Graph, Node

from ... import _compat, functional
from .effects import written_by
from .hazards import Hazards
from .nodes import is_ours, keywords, kind, reached
from .values import fakes, is_tensor, memory_of, needs_gradient, same, shape, tensors_in, value

_FUNCTIONS = "xpunorm_grad_fns"  # in a node's `meta`: the autograd nodes that tracing it made
_SAVING = "mul div addcmul pow square silu sigmoid gelu rms_norm layer_norm linear matmul attention ours".split()
_KEEP_THEIR_SUMS = (functional.add_rms_norm, functional.add_layer_norm, functional.add_rms_norm_linear)


def note_functions(graph: Graph) -> None:
    """Notes each node's autograd functions, from its fake's history. They show what it saves on this device."""
    seen: set[Any] = {None}
    # Tensors that were written to come last, since their history takes in that of later nodes.
    for node in sorted(graph.nodes, key=lambda node: any(map(_compat.may_be_written, fakes(node)))):
        with contextlib.suppress(RuntimeError):  # some views have no history once their base has been written to
            last: set[Any] = {each.grad_fn for each in fakes(node)} - seen
            node.meta[_FUNCTIONS] = reached(last, lambda function: {each for each, _ in function.next_functions} - seen)
            seen.update(node.meta[_FUNCTIONS])


def runs_once(node: Node) -> bool:
    """Whether its backward is known to keep a tensor, which the first run then frees."""
    return kind(node) in _SAVING and needs_gradient(node)


def kept_arguments(call: Node) -> list[str]:
    """Names the tensors that a new call's backward may keep, apart from a linear's weights, which torch keeps too."""
    given, unkept = keywords(call), {"residual"}
    if not is_ours(call):  # attention, which keeps its other tensors as it did
        return ["key", "value"]
    if call.target in (*_KEEP_THEIR_SUMS, functional.scaled_add) and not needs_gradient(given.get("input_scale")):
        unkept |= {"input", "input_bias"}
    if call.target is functional.linear:  # which the rules make, with gradients on, only for a quantised weight
        unkept.add("input")
    if given.get("norm", "") is None and not needs_gradient(given["cos"], given["sin"]):  # a rotation alone
        unkept |= {"q", "k"}
    if (shift := given.get("modulation_shift")) is not None:
        unkept |= {"modulation_shift"} if same(shape(shift), shape(given["input"])) else set()
    elif "modulation_scale" not in given:
        unkept.add("bias")
    return [name for name, each in given.items() if is_tensor(each) and name not in unkept]


def kept_memory(node: Node) -> set[object]:
    """Returns the memory that the node's backward keeps, or that the backward of what it has replaced kept."""
    saved = []
    for function in node.meta.get(_FUNCTIONS, ()):
        for name in (name for name in dir(function) if name.startswith("_saved_") or name == "saved_tensors"):
            with contextlib.suppress(RuntimeError):  # a later node has overwritten it
                saved.append(getattr(function, name))
    if is_ours(node) and needs_gradient(node):
        saved += (value(keywords(node)[name]) for name in kept_arguments(node))
        saved += (value(user) for user in node.users if node.target in _KEEP_THEIR_SUMS and user.args[1:] == (1,))
    return set(map(memory_of, tensors_in(saved)))


def inherit(call: Node, replaced: Iterable[Node]) -> None:
    """Makes the call count as keeping all that the model kept in its place."""
    call.meta[_FUNCTIONS] = [function for node in replaced for function in node.meta.get(_FUNCTIONS, ())]


def _starts(hazards: Hazards) -> dict[Node, set[Node]]:
    """Maps each node to the tensors in others' hands whose `backward()` would run through it."""
    starts = {node: set[Node]() for node in hazards.graph.nodes}
    for node in filter(needs_gradient, reversed(hazards.graph.nodes)):
        is_stored = any(written_by(user) and not kind(user) for user in node.users)
        if node.op != "placeholder" or not value(node).is_leaf:  # a parameter has nothing to free
            own = {node} if node.op == "placeholder" or is_stored or hazards.is_handed_over(node) else set()
            starts[node] = own.union(*(starts[user] for user in node.users))
    return starts


def can_share_a_node(outputs: Sequence[Node], hazards: Hazards) -> bool:
    """Whether the outputs may come from one call.

    A backward through any of them would then run, and free, all that lies behind the others. That changes nothing if
    every backward reaches them all. Nor does it if they are parts of one result, and the tensors concerned, such as a
    KV cache's, already share a node that the first of their backwards frees.
    """
    if len(outputs := list(filter(needs_gradient, outputs))) < 2:
        return True
    starts = _starts(hazards)
    of_any, of_all = (join(*(starts[node] for node in outputs)) for join in (set.union, set.intersection))
    behind = reached(outputs, lambda node: (n for n in node.all_input_nodes if starts[n] and not of_any <= starts[n]))
    concerned = of_any.union(*(starts[node] for node in behind))
    return of_all == of_any or (bool(of_all) and any(concerned <= starts[node] for node in filter(runs_once, starts)))
