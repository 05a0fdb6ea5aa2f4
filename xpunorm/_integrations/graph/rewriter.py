"""Replaces a region of a graph, once it has seen that nothing will change by it.

A region is the nodes between the outputs that a rule names and the nodes that their replacement reads, its leaves.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import torch
from torch.fx import GraphModule, Node

from ... import _compat, functional
from ..._core.rows import MAX_WIDTH
from ..._ops.gemm.weights import is_torchaos
from . import probe
from .builder import Builder, Like, Path
from .effects import Effects, is_pure, lend_storages, own_storages
from .nodes import VIEWS, Argument, keywords, kind, operands
from .sample import sample
from .values import STOCK, dtype, is_known, is_number, same, shape, tensors_in, traced, value

_MOST_NODES = 128
_KEEP_THEIR_SUMS = (functional.add_rms_norm, functional.add_layer_norm, functional.add_rms_norm_linear)

Build = Callable[[Builder], Sequence[Node]]


class Refusal(Exception):
    """Why a region stays as it is."""


def region_of(outputs: Sequence[Node], leaves: Collection[Node]) -> tuple[list[Node], list[Node]]:
    """Its nodes in order, and its leaves, with any of the graph's numbers that it reads."""
    inside, found, waiting = set[Node](), dict.fromkeys(leaves), list(outputs)
    while waiting:
        if (node := waiting.pop()) in inside or node in found:
            continue
        if is_number(node):
            found[node] = None
            continue
        if not node.op.startswith("call") or not is_pure(node) or len(inside) == _MOST_NODES:
            raise Refusal("it reads more than our op would")
        inside.add(node)
        waiting += operands(node)
    return sorted(inside), list(found)


def check_tensors(nodes: Sequence[Node]) -> None:
    tensors = tensors_in([value(node) for node in nodes])
    if not all((_compat.is_plain_fake(each) and each.layout == torch.strided) or is_torchaos(each) for each in tensors):
        raise Refusal("it has a tensor of a subclass, or one that is not dense")
    if not all(map(is_known, tensors)):
        raise Refusal("its shape is not known, or is empty")
    if len({each.device for each in tensors}) > 1:
        raise Refusal("its tensors are on several devices")


def _coarsest(nodes: Sequence[Node]) -> float:
    tensors = tensors_in([value(node) for node in nodes])
    if not all(each.is_floating_point() or each.is_complex() for each in tensors):
        raise Refusal("it has a tensor of integers")
    return max((torch.finfo(each.dtype).eps for each in tensors), default=0.0)


def _check_readers(region: Sequence[Node], outputs: Sequence[Node], rows: Sequence[Node]) -> None:
    """What is worked out from the rows would be worked out twice. Views and casts of them may be shared."""
    derived, computed = set(rows), set[Node]()
    for node in region:
        if derived.isdisjoint(sources := operands(node)):
            continue
        derived.add(node)
        if kind(node) not in ("cast", *VIEWS) or not computed.isdisjoint(sources):
            computed.add(node)
    inside = set(region)
    readers = (user for node in computed.difference(outputs) for user in node.users)
    if not inside.issuperset(readers):
        raise Refusal("something else reads one of its inner values")


def _kept(new: Builder, leaves: Sequence[Node], rows: Sequence[Node]) -> Sequence[Node]:
    """What our backward may keep of the leaves. A rotation alone needs its rows only for its tables' gradients."""
    others = [node for node in leaves if node not in rows]
    rotates = all(keywords(node).get("norm", "") is None for node in new.nodes if kind(node) == "ours")
    return others if rotates and not any(each.requires_grad for each in tensors_in([*map(value, others)])) else leaves


class Rewriter:
    def __init__(self, module: GraphModule) -> None:
        self.graph, self._effects = module.graph, Effects(module)
        inputs = [node for node in self.graph.nodes if node.op == "placeholder"]
        self._sizes = {_compat.size_formula(value(n)): n for n in inputs if isinstance(value(n), torch.SymInt)}
        made = [
            value(node) for node in self.graph.nodes if node.op.startswith("call") and not self._effects.is_input(node)
        ]
        self.trains = any(tensor.requires_grad for tensor in tensors_in(made))
        self.refused: dict[Node, str] = {}  # the norms and rotations that stay as they were, and why

    def each(self, *targets: object) -> Iterator[Node]:
        """The nodes of those kinds or functions that are there now, and still are when their turn comes."""
        calls = [node for node in self.graph.nodes if node.op.startswith("call")]
        found = [node for node in calls if kind(node) in targets or (callable(node.target) and node.target in targets)]
        return (node for node in found if node.users)

    def _place(
        self, region: Sequence[Node], outputs: Sequence[Node], leaves: Sequence[Node]
    ) -> tuple[Node, list[Node]]:
        """The node that the replacement is to go before, and the later nodes that must then move ahead of it."""
        inside, earliest = set(region), min(outputs)
        reader = min(user for node in outputs for user in node.users if user not in inside)
        if max(leaves) < reader:
            return earliest if max(leaves) < earliest else max(leaves).next, []
        moved, waiting = set[Node](), list(leaves)
        while waiting:
            if (node := waiting.pop()) >= reader and node not in moved:
                if node in inside or not is_pure(node) or any(each in outputs for each in node.all_input_nodes):
                    raise Refusal("one of its results is needed before all its inputs are there")
                moved.add(node)
                waiting += node.all_input_nodes
        return reader, sorted(moved)

    def _check_effects(self, nodes: Sequence[Node], leaves: Sequence[Node], place: Node, free: Sequence[Node]) -> None:
        """`free` are the outputs that may be written to later."""
        effects, start, end = self._effects, min(*nodes, place), max(*nodes, place)
        if effects.mode(start) != effects.mode(end):
            raise Refusal("autocast, gradients or another mode is switched within it")
        read = effects.storages(*{each for node in nodes for each in node.all_input_nodes}.difference(nodes), *leaves)
        early = any(each < end for each in effects.writers(effects.storages(*free)))
        if early or effects.writers(effects.storages(*nodes) - read - effects.storages(*free)):
            raise Refusal("something writes to one of its inner values")
        if any(start <= each < end for each in effects.writers(read)):
            raise Refusal("something writes to one of its inputs")

    def _accept(self, new: Builder, outputs: Sequence[Node], made: Sequence[Node], rows: Sequence[Node]) -> None:
        fresh = set(new.nodes)
        read = dict.fromkeys(each for node in new.nodes for each in node.all_input_nodes if each not in fresh)
        region, leaves = region_of(outputs, read)
        check_tensors([*leaves, *region])
        if not all(dtype(a) == dtype(b) and same(shape(a), shape(b)) for a, b in zip(outputs, made, strict=True)):
            raise Refusal("its result has another shape or dtype than our op's")
        if _coarsest(region) > _coarsest([*leaves, *outputs]):
            raise Refusal("it rounds to a narrower dtype than any that it takes or gives")
        _check_readers(region, outputs, rows)
        place, moved = self._place(region, outputs, leaves)
        keeps_sum = self.trains and any(node.target in _KEEP_THEIR_SUMS for node in new.nodes)
        self._check_effects([*region, *moved], leaves, place, () if keeps_sum else outputs)
        if self.trains and any(
            each >= place for each in self._effects.writers(own_storages(*_kept(new, leaves, rows)))
        ):
            raise Refusal("something later writes to one of its inputs, which our backward may need")
        if reason := probe.difference(sample(leaves, [*region, *new.nodes], [*outputs, *made])):
            raise Refusal(reason)
        if len({value(node).requires_grad for node in outputs}) > 1:  # one call would give all of them a gradient
            made = [b if value(a).requires_grad else new.torch("detach", b) for a, b in zip(outputs, made, strict=True)]
        self._swap(new.nodes, moved, place, dict(zip(outputs, made, strict=True)))
        for node in reversed(region):
            if not node.users:
                self.graph.erase_node(node)

    def _swap(self, nodes: Sequence[Node], moved: Sequence[Node], place: Node, made: dict[Node, Node]) -> None:
        for node in (*moved, *nodes):
            place.prepend(node)
        for old, node in made.items():
            node.meta[STOCK] = old.meta.get(STOCK, value(old))
            lend_storages(node, own_storages(old))
            old.replace_all_uses_with(node)

    def replace(self, outputs: Sequence[Node], rows: Sequence[Node], build: Build) -> Sequence[Node] | Refusal:
        """Gives the nodes that `build` made for the outputs. `rows` are the leaves that the main work is done on."""
        new = Builder(self.graph, self._sizes, any(value(node).requires_grad for node in outputs))
        try:
            check_tensors([*rows, *outputs])
            if any(traced(shape(node))[-1] > MAX_WIDTH for node in rows):
                raise Refusal(f"its rows have more than {MAX_WIDTH} elements")
            made = build(new)
            self._accept(new, outputs, made, rows)
        except Exception as error:
            new.discard()
            if isinstance(error, Refusal):
                return error
            raise
        return made

    def call(
        self,
        outputs: Sequence[Node],
        rows: Sequence[Node],
        function: Callable[..., object],
        arguments: Mapping[str, Argument],
        results: Mapping[Path, Like],
    ) -> Sequence[Node] | Refusal:
        """`replace`, with just one call of ours."""
        return self.replace(outputs, rows, lambda new: new.ours(function, arguments, results))
