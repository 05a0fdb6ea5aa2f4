"""Finds out whether a graph can be captured, by watching one ordinary run. A capture that fails does harm."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ... import _compat

_KNOWN_LIBRARIES = ("aten", "prims", "xpunorm")
_NEED_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = ("aten::index", "aten::index_put", "aten::index_put_", "aten::_index_put_impl_")
_WAIT_INSIDE = ("aten::lift_fresh", "aten::_grouped_mm", "aten::histc", "aten::multinomial")


class Findings(NamedTuple):
    refusal: str | None  # why the graph cannot be captured
    written: frozenset[int]  # the places of the arguments that it writes to


def plain_parts(tensor: Tensor) -> list[Tensor]:
    """Returns the tensors that hold its memory: itself, or those that a subclass such as torchao's wraps."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    return [part for name in tensor.__tensor_flatten__()[0] for part in plain_parts(getattr(tensor, name))]


def _tensors_in(tree: object) -> list[Tensor]:
    return [part for each in tree_leaves(tree) if isinstance(each, Tensor) for part in plain_parts(each)]


def _memory(tree: object) -> set[int]:
    return {each.untyped_storage().data_ptr() for each in _tensors_in(tree) if each.layout == torch.strided} - {0}


def _waits(op: Any, args: Sequence[object]) -> bool:  # noqa: ANN401
    name = op.name().partition(".")[0]
    if name in _INDEXING:  # only a mask has to be counted
        return any(each.dtype in (torch.bool, torch.uint8) for each in _tensors_in(args[1]))
    return name in _WAIT_INSIDE or not _NEED_VALUES.isdisjoint(op.tags)


class _Watcher(TorchDispatchMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.written = device, set[int]()
        self.refusal: str | None = None

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> object:  # noqa: ANN401
        result = op(*args, **(kwargs := kwargs or {}))
        for at, name in _compat.written_arguments(op) or ():
            self.written |= _memory(args[at] if at < len(args) else kwargs.get(name))
        if op.namespace not in _KNOWN_LIBRARIES:
            self.refusal = self.refusal or f"it calls {op}, of which we cannot tell whether it waits for the device"
        elif _waits(op, args):
            self.refusal = self.refusal or f"it calls {op}, which waits for the device"
        elif any(each.device != self.device for each in _tensors_in((args, kwargs))):
            self.refusal = self.refusal or f"it calls {op} on a tensor that is not on {self.device}"
        return result


def _refusal_of_results(results: Sequence[object], arguments: Sequence[object], device: torch.device) -> str | None:
    """A replay returns copies, so each result must be a dense tensor that shares its memory with nothing."""
    seen = _memory(arguments)
    for each in (each for each in results if not isinstance(each, int)):
        if type(each) is not Tensor or each.layout != torch.strided or each.device != device:
            return f"one of its results is not a plain tensor on {device}"
        if each.requires_grad:
            return "it needs gradients"
        if seen & _memory(each) or torch.empty_like(each, device="meta").stride() != each.stride():
            return "one of its results is a view"
        seen |= _memory(each)
    return None


def watched(
    run: Callable[..., Sequence[object]], arguments: Sequence[object], device: torch.device
) -> tuple[Sequence[object], Findings]:
    """Makes the call, and returns its results with what it showed."""
    with _Watcher(device) as watcher:
        results = run(*arguments)
    written = frozenset(at for at, each in enumerate(arguments) if _memory(each) & watcher.written)
    return results, Findings(watcher.refusal or _refusal_of_results(results, arguments, device), written)
