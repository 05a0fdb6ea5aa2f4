"""Device graphs, through the calls that `torch.cuda` and `torch.xpu` have in common."""

import contextlib
import functools
import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ... import _compat

Launch = Callable[[], object]

_lock = threading.Lock()  # held during a capture
_generating: list[int] = []  # the threads that are inside `generate`
_pools: weakref.WeakValueDictionary[tuple[torch.device, int], "Pool"] = weakref.WeakValueDictionary()


def why_none(device: torch.device) -> str | None:
    """Says why torch has no graphs for that device, or returns None if it has."""
    has_graphs = hasattr(getattr(torch, device.type, None), f"{device.type.upper()}Graph")
    return None if has_graphs else f"this torch has no graphs on {device.type}"


def is_capturing(device: torch.device) -> bool:
    return bool(getattr(torch, device.type).is_current_stream_capturing())


def stream_of(device: torch.device) -> int:
    """Returns a number that stands for the device's current stream."""
    return _compat.raw_stream_getter(device.type)(device.index)


@contextlib.contextmanager
def generating() -> Iterator[None]:
    """Keeps other threads from capturing meanwhile. torch refuses to sample on a device while any thread captures."""
    with _lock:
        _generating.append(thread := threading.get_ident())
    try:
        yield
    finally:
        _generating.remove(thread)


@functools.cache
def _side_stream(device: torch.device, stream: int) -> Any:  # noqa: ANN401
    """Returns the stream on which to capture. The default one cannot be, and cuBLAS keeps memory for each new one."""
    return getattr(torch, device.type).Stream(device)


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Turns off the collector, which could destroy a graph, and autocast's copies, which a graph would outlive."""
    collects, caches = gc.isenabled(), torch.is_autocast_cache_enabled()
    gc.disable()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(caches)
        if collects:
            gc.enable()


class Pool:
    """The memory for what graphs allocate. Those that replay on one stream run one at a time, and so share it."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._module = device, getattr(torch, device.type)
        self._handle = self._module.graph_pool_handle()
        self._newest: object = None  # torch gives up a pool that has no graph left

    @classmethod
    def of(cls, device: torch.device) -> "Pool":
        key = (device, stream_of(device))
        return _pools.get(key) or _pools.setdefault(key, cls(device))

    def capture(self, function: Callable[..., object], *arguments: object) -> Launch | None:
        """Records what the call would do, and runs none of it. Returns None if another thread is generating."""
        with _lock:
            if set(_generating) - {threading.get_ident()}:
                return None
            try:
                return self._record(function, *arguments)
            except Exception:
                self._recover()
                raise

    def _record(self, function: Callable[..., object], *arguments: object) -> Launch:
        graph = getattr(self._module, f"{self._device.type.upper()}Graph")()
        # By default, CUDA would end the capture as soon as any other thread waits for the device.
        options = {"capture_error_mode": "thread_local"} if self._device.type == "cuda" else {}
        with self._module.stream(_side_stream(self._device, stream_of(self._device))), _undisturbed():
            graph.capture_begin(pool=self._handle, **options)
            try:
                function(*arguments)
            finally:
                graph.capture_end()
        self._newest = graph
        return graph.replay

    def _recover(self) -> None:
        """Clears the marks on the allocator and on the random generator, which only a capture that succeeds does."""
        with contextlib.suppress(RuntimeError):
            _compat.stop_allocating_to_pool(self._device, self._handle)
        self._handle = self._module.graph_pool_handle()
        with contextlib.suppress(RuntimeError):
            self._record(lambda: torch.zeros(1, device=self._device))
