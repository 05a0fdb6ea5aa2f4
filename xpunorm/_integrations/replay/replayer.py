"""Runs a graph as it is until a call repeats, and from then on replays that call."""

import contextlib
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..._core.errors import first_line
from ..._runtime import selection
from . import audit, graphs, trial
from .capture import Capture, blank_like

MOST_KINDS = 8  # of calls that one graph remembers, each with at most one capture
_WARMING_UP = "a call is captured only once it has repeated"
Outcome = tuple[Sequence[object], str | None]  # a call's results, and why it was not replayed


class Replayed(NamedTuple):
    capture: Capture
    written: list[object]  # the arguments that it wrote to
    results: Sequence[object]


class _Thread(threading.local):
    replays: list[Replayed] | None = None


_thread = _Thread()


@contextlib.contextmanager
def with_lasting_inputs() -> Iterator[list[Replayed]]:
    """For a caller who passes the same tensors each time, so that none is ever copied. Yields the replays meanwhile."""
    _thread.replays = []
    try:
        yield _thread.replays
    finally:
        _thread.replays = None


class _Seen(NamedTuple):
    """A call that ran as it is. That loaded its kernels, and made this thread's handles, as a capture may not."""

    thread: int
    tensors: dict[int, "weakref.ref[Tensor]"]
    blanks: list[object]  # the layouts of its results
    changing: set[int]  # the places of the arguments that are known to differ from call to call


def _without_host_copies(module: GraphModule) -> None:
    """Has the device fill each tensor of one number itself, since a copy from the host cannot be captured."""
    for node in module.graph.find_nodes(op="call_function", target=torch.tensor):
        if len(node.args) == 1 and isinstance(node.args[0], (int, float)) and node.kwargs.keys() <= {"device", "dtype"}:
            node.target, node.args = torch.full, ((), *node.args)
    module.recompile()


class Replayer:
    def __init__(self, module: GraphModule) -> None:
        _without_host_copies(module)
        self._module = module
        fakes = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
        tensors = {at: each for at, each in enumerate(fakes) if isinstance(each, Tensor)}
        self._tensors, self._numbers = list(tensors), [at for at in range(len(fakes)) if at not in tensors]
        self._dynamic = [at for at, t in tensors.items() if not all(type(n) is int for n in (*t.shape, *t.stride()))]
        self._device = next((each.device for each in tensors.values()), torch.device("cpu"))
        self._written: frozenset[int] | None = None  # None until the first call has shown it
        self._kinds: dict[object, Capture | _Seen] = {}  # the least recently used first
        self._lock = threading.Lock()
        self._refusal = graphs.why_none(self._device)
        if len({each.device for each in tensors.values()}) > 1:
            self._refusal = "its inputs are on several devices"
        elif not all(isinstance(fakes[at], (int, torch.SymInt)) for at in self._numbers):
            self._refusal = "one of its inputs is neither a tensor nor a size"

    def _run(self, *arguments: object) -> Sequence[object]:
        return self._module.forward(*arguments)

    def release(self) -> None:
        self._kinds.clear()

    def __call__(self, arguments: Sequence[object]) -> Outcome:
        backend = selection.requested(None)
        if refusal := self._refusal or trial.why_no_replay(self._device, backend):
            return self._run(*arguments), refusal
        if graphs.is_capturing(self._device):
            return self._run(*arguments), "the caller is capturing it"
        if self._written is None:
            results, (self._refusal, self._written) = audit.watched(self._run, arguments, self._device)
            return results, self._refusal or _WARMING_UP
        key = self._key(arguments, self._written, backend)
        with self._lock:
            known = self._kinds.pop(key, None)
        if isinstance(known, _Seen) and known.thread == threading.get_ident():
            known = self._captured(known, arguments, self._written, backend) or known
        if isinstance(known, Capture) and known.serves(arguments):
            self._remember(key, known)
            results = known.replay(arguments)
            if _thread.replays is not None:
                _thread.replays.append(Replayed(known, [arguments[at] for at in self._written], results))
            return results, None
        results = self._run(*arguments)
        tensors = {at: weakref.ref(each) for at, each in enumerate(arguments) if isinstance(each, Tensor)}
        blanks = list(map(blank_like, results))
        changing = _changing(known, arguments) if _thread.replays is None else set()
        self._remember(key, _Seen(threading.get_ident(), tensors, blanks, changing))
        return results, self._refusal or _WARMING_UP

    def _key(self, arguments: Sequence[object], written: frozenset[int], backend: str | None) -> object:
        """Returns what calls must have in common to share a capture, beyond what Dynamo has checked."""
        layouts = [(each.shape, each.stride()) for at in self._dynamic if isinstance(each := arguments[at], Tensor)]
        numbers, targets = [arguments[at] for at in self._numbers], [id(arguments[at]) for at in written]
        return (graphs.stream_of(self._device), backend, *layouts, *numbers, *targets)

    def _remember(self, key: object, known: Capture | _Seen) -> None:
        with self._lock:
            self._kinds[key] = known
            if len(self._kinds) > MOST_KINDS:
                del self._kinds[next(iter(self._kinds))]

    def _captured(
        self, seen: _Seen, arguments: Sequence[object], written: frozenset[int], backend: str | None
    ) -> Capture | None:
        """Captures the call. The tensors that the last one had too are pinned, and the others are copied."""
        copied = seen.changing | {at for at in self._tensors if arguments[at] is not seen.tensors[at]()}
        if not copied.isdisjoint(written) or not all(_can_be_copied(arguments[at]) for at in copied):
            return None
        capture = Capture(arguments, copied, seen.blanks)
        is_plain = trial.needs_plain_attention(self._device, backend)
        try:
            with sdpa_kernel(SDPBackend.MATH) if is_plain else contextlib.nullcontext():
                return capture if capture.record(self._run, arguments) else None
        except RuntimeError as error:
            self._refusal = f"capturing it failed: {first_line(error)}"
            return None


def _can_be_copied(argument: object) -> bool:
    """Whether it is a plain tensor that is no weight, and no two of whose elements share memory."""
    return type(argument) is Tensor and argument.layout == torch.strided and not _is_expanded(argument)


def _is_expanded(tensor: Tensor) -> bool:
    return any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _changing(known: Capture | _Seen | None, arguments: Sequence[object]) -> set[int]:
    """Returns the places of the arguments to copy from now on, so that one which often changes costs one capture."""
    if not isinstance(known, Capture):
        return known.changing if known else set()
    replaced = known.replaced(arguments)
    return known.copied | set(replaced) if all(_can_be_copied(arguments[at]) for at in replaced) else known.copied
