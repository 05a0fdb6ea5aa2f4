"""What a graph's nodes do besides giving a value: write to tensors, draw random numbers, or switch a mode."""

import bisect
import functools
import inspect
import operator
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from ... import _compat
from .nodes import VIEWS, Argument, argument, first, is_pythons, kind, name
from .values import tensors_in, value

_LENT = "xpunorm_storages"
_INPUTS = 0  # the storage of all the graph's inputs, since a later call may pass some that overlap
_AUGMENTED = {f"i{each}" for each in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()}
_ASSERTIONS = ("_check", "_assert", "_assert_scalar", "_assert_async", "sym_constrain_range")
_PURE_METHODS = ("bool", "int", "long", *(f"__{each}__" for each in "eq ne lt le gt ge and or invert".split()))
_AUTOGRAD = ("backward", "retain_grad", "register_hook", "record_stream", "data", "grad")


def _nodes_in(*arguments: Argument) -> list[Node]:
    found: list[Node] = []
    map_arg(arguments, lambda node: found.append(node) or node)  # type: ignore[func-returns-value]
    return found


def subgraph(node: Node) -> GraphModule:
    """Of a checkpoint."""
    return operator.attrgetter(first(node).target)(node.graph.owning_module)


def _is_told_in_place(node: Node) -> bool:
    if not inspect.isfunction(node.target):
        return False
    return bool(inspect.signature(node.target).bind(*node.args, **node.kwargs).arguments.get("inplace"))


def is_leftover(node: Node) -> bool:
    """Of tracing: a module that a forward made, or a question that Dynamo has answered already."""
    return getattr(node.target, "__name__", "") in ("_log_api_usage_once", "_are_functorch_transforms_active")


def _is_harmless(node: Node) -> bool:
    return is_leftover(node) or getattr(node.target, "__name__", "").partition(".")[0] in _ASSERTIONS


def _aten_op(spelling: str) -> object:
    return getattr(torch.ops.aten, spelling, None) if spelling and not spelling.startswith("_") else None


@functools.cache
def _writes_by_schema(spelling: str) -> bool:
    """Whether torch has an op that writes to an argument, although its name does not say so."""
    return not spelling.endswith("_") and bool(_compat.written_arguments(getattr(_aten_op(spelling), "default", None)))


def written_by(node: Node) -> list[Node]:
    """The arguments that it may write to."""
    spelling = name(node)
    if not node.op.startswith("call") or kind(node) in ("ours", "assigned") or _is_harmless(node):
        return []
    if _compat.is_checkpoint(node.target):
        return node.all_input_nodes if Effects(subgraph(node)).writes_inputs else []
    if (places := _compat.written_arguments(node.target)) is not None:
        return _nodes_in(*(argument(node, place, keyword) for place, keyword in places))
    renormalises = spelling.startswith("embedding") and argument(node, 3, "max_norm") is not None
    if "batch_norm" in spelling or "instance_norm" in spelling:  # their running statistics, which no schema shows
        return node.all_input_nodes[1:]
    if (
        spelling in (*_AUTOGRAD, "setattr")
        or renormalises
        or _writes_by_schema(spelling)
        or _compat.writes_unseen(node.target)
    ):
        return node.all_input_nodes
    if not spelling:  # it may do anything, but it has done that to the fakes too
        return [each for each in node.all_input_nodes if any(map(_compat.may_be_written, tensors_in(value(each))))]
    if is_pythons(node):
        in_place = spelling in (*_AUGMENTED, "setitem", "delitem")
    elif spelling.startswith("__"):
        in_place = spelling.strip("_") in (*_AUGMENTED, "setitem")
    else:
        in_place = spelling.endswith("_") or _is_told_in_place(node)
    return _nodes_in(first(node) if in_place else None, node.kwargs.get("out"))


@functools.cache
def _is_repeatable(spelling: str) -> bool:
    """Whether torch has an op of that name, and it draws no random numbers."""
    op = None if spelling.startswith("fractional_") else _aten_op(spelling)  # whose wrappers draw for them
    tags = [getattr(op, overload).tags for overload in getattr(op, "overloads", list)()]
    return bool(tags) and not any(torch.Tag.nondeterministic_seeded in each for each in tags)


def is_pure(node: Node) -> bool:
    """Whether it is known to give the same value each time, and to do nothing else."""
    if node.op == "get_attr" or kind(node) in ("ours", "assigned", "cast", *VIEWS):
        return True
    if not node.op.startswith("call") or written_by(node):
        return False
    if node.target is torch.ops.xpunorm.traced_norm.default:
        return True
    return is_pythons(node) or name(node) in _PURE_METHODS or _is_repeatable(name(node))


def _switches_a_mode(node: Node) -> bool:
    """Such as autocast, gradients or the stream. It takes and gives no tensor, so it is there for something else."""
    if not node.op.startswith("call") or tensors_in([value(each) for each in (node, *node.all_input_nodes)]):
        return False
    return not _is_harmless(node) and not is_pure(node) and not isinstance(value(node), (torch.SymInt, torch.SymFloat))


def own_storages(*nodes: Node) -> set[int]:
    """As they were when the graph was traced, unless `lend_storages` has said otherwise."""
    found = (node.meta.get(_LENT) or map(_compat.storage_id, tensors_in(value(node))) for node in nodes)
    return {storage for each in found for storage in each}


def lend_storages(node: Node, storages: set[int]) -> None:
    """For a node whose fake does not show which memory it stands for."""
    node.meta[_LENT] = storages


class Effects:
    """Nodes compare by their places in the graph, so this holds while pure nodes come and go."""

    def __init__(self, module: GraphModule) -> None:
        nodes = list(module.graph.nodes)
        given = [node for node in nodes if node.op in ("placeholder", "get_attr")]
        self._inputs = own_storages(*given)
        self._switches = [node for node in nodes if _switches_a_mode(node)]
        self._writers: dict[int, list[Node]] = defaultdict(list)
        for node in nodes:
            for storage in self.storages(*(written := written_by(node))) | own_storages(*written):
                self._writers[storage].append(node)
        self._returned = self.storages(*nodes[-1].all_input_nodes)
        self.writes_inputs = _INPUTS in self._writers

    def storages(self, *nodes: Node) -> set[int]:
        return {_INPUTS if storage in self._inputs else storage for storage in own_storages(*nodes)}

    def is_input(self, node: Node) -> bool:
        """Or a view of one."""
        return _INPUTS in self.storages(node)

    def escapes(self, node: Node) -> bool:
        """Whether the caller gets its memory, and so may write to it."""
        return bool(self.storages(node) & self._returned)

    def writers(self, storages: Iterable[int]) -> list[Node]:
        return [node for storage in storages for node in self._writers.get(storage, ())]

    def is_written(self, node: Node) -> bool:
        """Anywhere in the graph, through any view."""
        return bool(self._writers and self.writers(self.storages(node)))

    def versions(self, node: Node) -> tuple[int, ...]:
        """How often each of its arguments has been written when it runs."""
        storages = sorted(self.storages(*node.all_input_nodes)) if self._writers else ()
        return tuple(bisect.bisect_left(self._writers.get(storage, []), node) for storage in storages)

    def mode(self, node: Node) -> int:
        """Nodes with the same number run in the same modes."""
        return bisect.bisect_left(self._switches, node)
