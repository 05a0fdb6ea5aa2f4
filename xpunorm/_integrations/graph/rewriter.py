"""Replaces a region of a graph, once it has seen that nothing will change by it.

A region is the nodes between the outputs that a rule names and the nodes that their replacement reads, its leaves.
"""

from collections.abc import Callable, Collection, Iterator, Sequence

import torch
from torch.fx import Node

from ... import _compat
from ..._core.dtypes import FLOATS
from ..._core.rows import MAX_WIDTH
from ..._ops.gemm.weights import is_torchaos
from . import probe
from .backward import can_share_a_node, inherit, kept_arguments, kept_memory, runs_once
from .builder import Builder, Path, like, stand_for
from .effects import is_repeatable, written_by
from .hazards import Hazards
from .nodes import VIEWS, Arguments, Function, is_ours, keywords, kind, operands, reached
from .sample import Sample
from .values import dtype, fakes, is_known, is_number, is_tensor, memory, needs_gradient, same, shape, traced, value

Nodes = Sequence[Node]
Build = Callable[[Builder], Nodes]


class Refusal(Exception):
    """The reason why a region stays as it is."""


def region_of(outputs: Nodes, leaves: Collection[Node]) -> tuple[list[Node], list[Node]]:
    """Returns the region's nodes in order, and its leaves. A number that can change must be a leaf or its width."""
    widths = [shape(leaf)[-1:] for leaf in leaves if is_tensor(leaf)]

    def onward(node: Node) -> list[Node]:
        if node in leaves or (is_number(node) and any(same([value(node)], width) for width in widths)):
            return []
        if not kind(node) or is_number(node):
            raise Refusal("it reads more than our op would")
        return operands(node)

    found = sorted(reached(outputs, onward).difference(leaves))
    return [node for node in found if not is_number(node)], [*leaves, *filter(is_number, found)]


def check_tensors(nodes: Nodes) -> None:
    tensors = fakes(*nodes)
    if not all((_compat.is_plain_fake(each) and each.layout == torch.strided) or is_torchaos(each) for each in tensors):
        raise Refusal("it has a tensor of a subclass, or one that is not dense")
    if not all(map(is_known, tensors)):
        raise Refusal("its shape is not known, or is empty")
    if len({each.device for each in tensors}) > 1:
        raise Refusal("its tensors are on several devices")


def _check_rounding(region: Nodes, ends: Nodes) -> None:
    """Refuses a region that rounds to a dtype which holds none that it takes or gives, since our op skips that."""
    inner, outer = ({each.dtype for each in fakes(*nodes)} for nodes in (region, ends))
    outer = outer.intersection(FLOATS)
    if not all(any(torch.promote_types(own, each) == own for each in outer) for own in inner):
        raise Refusal("it rounds to a narrower dtype than any that it takes or gives")


def _replaced(region: Nodes, outputs: Nodes) -> set[Node]:
    """Returns the region's nodes that go, as nothing else reads them."""
    found = set(outputs)
    for node in reversed(region):
        if found.issuperset(node.users):
            found.add(node)
    return found


def _check_readers(region: Nodes, outputs: Nodes, rows: Nodes) -> None:
    """Refuses a region whose work on the rows would have to be done twice. Views and casts may be shared."""
    derived, computed = set(rows), set[Node]()
    for node in region:
        if derived.isdisjoint(sources := operands(node)):
            continue
        derived.add(node)
        if kind(node) not in ("cast", *VIEWS) or not computed.isdisjoint(sources):
            computed.add(node)
    staying = set(region) - _replaced(region, outputs)
    if staying & computed or memory(*staying) & memory(*outputs):
        raise Refusal("something else reads one of its inner values")


def _place(region: Nodes, outputs: Nodes, leaves: Nodes) -> tuple[Node, list[Node]]:
    """Returns the node that the replacement is to go before, and the later nodes that must move ahead of it."""
    inside, earliest = set(region), min(outputs)
    reader = min(user for node in outputs for user in node.users if user not in inside)
    if max(leaves) < reader:
        return earliest if max(leaves) < earliest else max(leaves).next, []
    late = reached(leaves, lambda node: node.all_input_nodes if node >= reader else ())
    for node in (moved := sorted(node for node in late if node >= reader)):
        is_free = is_number(node) or (is_tensor(node) and memory(node) <= memory(*node.all_input_nodes))  # or a view
        can_move = (kind(node) and not written_by(node)) or (is_free and is_repeatable(node))
        if node in inside or not can_move or any(each in outputs for each in node.all_input_nodes):
            raise Refusal("one of its results is needed before all its inputs are there")
    return reader, moved


class Rewriter:
    def __init__(self, hazards: Hazards) -> None:
        self.graph, self.hazards = hazards.graph, hazards
        inputs = [node for node in self.graph.nodes if node.op == "placeholder"]
        self._sizes = {_compat.size_formula(value(n)): n for n in inputs if isinstance(value(n), torch.SymInt)}
        self.refused: dict[Node, str] = {}  # the norms and rotations that stay as they were, and why
        self.slow_linears: dict[str, str] = {}  # the place of each linear that cannot take the decoding kernel, and why
        self.reason = ""  # why the last replacement was refused

    def each(self, *targets: object) -> Iterator[Node]:
        """Returns the nodes of those kinds or functions that are there now, and still are when their turn comes."""
        listed = filter(kind, self.graph.nodes)
        found = [node for node in listed if kind(node) in targets or (is_ours(node) and node.target in targets)]
        return (node for node in found if node.users)

    def _check_order(self, nodes: Nodes, replaced: set[Node], place: Node) -> None:
        """Refuses nodes whose work cannot all be done at `place`, because they would notice what comes between them."""
        start, end = min(*nodes, place), max(*nodes, place)
        if self.hazards.stretch(start) != self.hazards.stretch(end):
            raise Refusal("a mode is switched within it, or something runs there that xpunorm cannot see into")
        touched = {*nodes, *(each for node in nodes for each in operands(node))}
        if any(start <= each < end and each not in replaced for each in self.hazards.writers(*touched)):
            raise Refusal("something writes to one of its inputs or inner values")

    def _check_gradients(self, region: Nodes, outputs: Nodes, replaced: set[Node]) -> None:
        bypassed = {each for node in region for each in operands(node)} & {*outputs, *(set(region) - replaced)}
        if any(needs_gradient(node) and self.hazards.is_visible(node) for node in bypassed):
            raise Refusal("one of its inner values is returned or hooked, and its gradient would change")
        if not any(map(runs_once, region)):
            raise Refusal("its backward keeps nothing, and so may run twice, which ours cannot")
        # A tensor that is written may come to need a gradient only then, which its fake does not show.
        if (len(outputs) > 1 and self.hazards.writers(*outputs)) or not can_share_a_node(outputs, self.hazards):
            raise Refusal("its results may each have a backward of their own")

    def _keep_no_more(self, new: Builder, made: dict[Node, Node], region: list[Node], place: Node) -> None:
        """Gives our backward a copy of each tensor that can change, and that the model's backward would not keep."""

        def is_at_risk(node: Node) -> bool:
            writers = (each for each in self.hazards.writers(node) if each >= place and each not in replaced)
            can_change = self.hazards.escapes(node) or any(writers)
            return can_change and not any(memory(node) <= kept_memory(each) for each in region)

        replaced = _replaced(region, list(made))
        for call in [node for node in new.nodes if node.kwargs and needs_gradient(node)]:
            if any(memory(node) <= kept_memory(call) and is_at_risk(old) for old, node in made.items()):
                raise Refusal("our backward would keep one of its results, which may be written to")
            for name in kept_arguments(call):
                if is_at_risk(kept := keywords(call)[name]):
                    call.update_kwarg(name, new.copy(kept, before=call))
            inherit(call, replaced)

    def _accept(self, new: Builder, outputs: Nodes, made: Nodes, rows: Nodes, probed: bool) -> None:
        fresh = set(new.nodes)
        read = dict.fromkeys(each for node in new.nodes for each in node.all_input_nodes if each not in fresh)
        region, leaves = region_of(outputs, read)
        check_tensors([*leaves, *region])
        if not all(dtype(a) == dtype(b) and same(shape(a), shape(b)) for a, b in zip(outputs, made, strict=True)):
            raise Refusal("its result has another shape or dtype than our op's")
        if all(written_by(node) or kind(node) in VIEWS for node in region):
            raise Refusal("it works in place, and our op would need more memory")
        _check_rounding(region, [*leaves, *outputs])
        _check_readers(region, outputs, rows)
        (place, moved), replaced = _place(region, outputs, leaves), _replaced(region, outputs)
        self._check_order([*region, *moved], replaced, place)
        if probed and (reason := probe.difference(Sample(leaves, [*region, *new.nodes], [*outputs, *made]))):
            raise Refusal(reason)
        if needs_gradient(*outputs):
            self._check_gradients(region, outputs, replaced)
            self._keep_no_more(new, dict(zip(outputs, made, strict=True)), region, place)
            # One call gives a gradient to all its results.
            made = [b if needs_gradient(a) else new.torch("detach", b) for a, b in zip(outputs, made, strict=True)]
        for node in (*moved, *new.nodes):
            place.prepend(node)
        for old, node in zip(outputs, made, strict=True):
            stand_for(node, old)
        for node in sorted(replaced, reverse=True):
            self.hazards.erase(node)

    def replace(self, outputs: Nodes, rows: Nodes, build: Build, probed: bool = True) -> Nodes:
        """Returns the nodes that `build` made for the outputs, or none if they are refused, and `reason` then says why.

        `rows` are the leaves that the main work is done on. A step that brings in no arithmetic need not be `probed`.
        """
        new = Builder(self.graph, self._sizes, needs_gradient(*outputs))
        try:
            check_tensors([*rows, *outputs])
            if any(traced(shape(node))[-1] > MAX_WIDTH for node in rows):
                raise Refusal(f"its rows have more than {MAX_WIDTH} elements")
            self._accept(new, outputs, made := build(new), rows, probed)
        except Exception as error:
            new.discard()
            if not isinstance(error, Refusal):
                raise
            self.reason, made = str(error), ()
        return made

    def call(self, outputs: dict[Path, Node], rows: Nodes, function: Function, arguments: Arguments) -> Nodes:
        """Replaces the outputs with one call of ours. `outputs` has each under its path through the call's results."""
        results = {path: like(node) for path, node in outputs.items()}
        return self.replace(list(outputs.values()), rows, lambda new: new.call(function, arguments, results))
