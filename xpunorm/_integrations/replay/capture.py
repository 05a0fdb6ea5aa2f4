"""One captured call of a graph."""

import operator
import threading
import weakref
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from ... import _compat
from . import graphs
from .audit import plain_parts

Run = Callable[..., Sequence[object]]


def blank_like(result: object) -> object:
    """Returns a tensor's layout, without its memory. Anything else is returned as it is."""
    return torch.empty_like(result, device="meta") if isinstance(result, Tensor) else result


def _record(run: Run, buffers: Sequence[object], *arguments: object) -> None:
    for buffer, result in zip(buffers, run(*arguments), strict=True):
        if isinstance(buffer, Tensor) and isinstance(result, Tensor):
            buffer.copy_(result)


class Capture:
    """A device graph reads and writes fixed addresses.

    So each tensor argument is either *pinned*, and must be the same tensor at the same address in every call, or is
    copied to a buffer first. The results go to buffers outside the pool, which the next graph may overwrite, and the
    caller gets copies of those.
    """

    def __init__(self, arguments: Sequence[object], copied: Collection[int], blanks: Sequence[object]) -> None:
        tensors = {at: each for at, each in enumerate(arguments) if isinstance(each, Tensor)}
        self._device = next(iter(tensors.values())).device
        self._pool, self._lock = graphs.Pool.of(self._device), threading.Lock()
        self._places = [at for at in tensors if at not in copied]
        self._pinned = [weakref.ref(tensors[at]) for at in self._places]
        parts = [part for at in self._places for part in plain_parts(tensors[at])]
        self._parts, self._addresses = [weakref.ref(part) for part in parts], [part.data_ptr() for part in parts]
        with torch.inference_mode(False):
            self._inputs = {
                at: torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device=self._device)
                for at, each in tensors.items()
                if at in copied
            }
            self._outputs = [torch.empty_like(b, device=self._device) if isinstance(b, Tensor) else b for b in blanks]
        self._launch: graphs.Launch | None = None

    def record(self, run: Run, arguments: Sequence[object]) -> bool:
        """Captures the call, unless that has to wait. Returns whether it did."""
        own = [self._inputs.get(at, each) for at, each in enumerate(arguments)]
        self._launch = self._pool.capture(_record, run, self._outputs, *own)
        return self._launch is not None

    @property
    def copied(self) -> set[int]:
        return set(self._inputs)

    def is_in_place(self) -> bool:
        """Whether every pinned tensor is still at its address."""
        try:
            with _compat.without_subclasses():
                return list(map(Tensor.data_ptr, [part() for part in self._parts])) == self._addresses  # type: ignore[arg-type]
        except TypeError:  # one of them is gone
            return False

    def replaced(self, arguments: Sequence[object]) -> list[int]:
        """Returns the places at which the call has another tensor than the pinned one."""
        return [at for at, pinned in zip(self._places, self._pinned, strict=True) if arguments[at] is not pinned()]

    def serves(self, arguments: Sequence[object]) -> bool:
        given, pinned = map(arguments.__getitem__, self._places), [each() for each in self._pinned]
        return all(map(operator.is_, given, pinned)) and self.is_in_place()

    def memory(self, apart_from: Sequence[Tensor]) -> list[object]:
        """Returns the storages of the pinned tensors. For as long as those are held, a launch reads valid memory."""
        others, parts = set(map(id, apart_from)), (each() for each in self._parts)
        with _compat.without_subclasses():
            return [each.untyped_storage() for each in parts if each is not None and id(each) not in others]

    def launch(self) -> None:
        assert self._launch is not None
        self._launch()

    def results(self) -> Sequence[object]:
        return tuple(each.clone() if isinstance(each, Tensor) else each for each in self._outputs)

    def replay(self, arguments: Sequence[object]) -> Sequence[object]:
        with self._lock:
            for at, buffer in self._inputs.items():
                buffer.copy_(arguments[at])  # type: ignore[arg-type]
            self.launch()
            return self.results()
