"""Times several functions against each other on one device."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType

import torch

Function = Callable[[], object]
_ROUNDS = 7
HOST_ROUNDS = _ROUNDS + 1  # the first is not counted
_CALLS_PER_REPLAY = 8


def _module(device: torch.device) -> ModuleType:
    return getattr(torch, device.type)


@contextlib.contextmanager
def side_stream(device: torch.device) -> Iterator[None]:
    """A graph cannot be captured on the default stream, and a backward runs on its forward's stream."""
    module = _module(device)
    with contextlib.nullcontext() if device.type == "cpu" else module.stream(module.Stream(device)):
        yield
    module.synchronize(device)


def _replayable(functions: Sequence[Function], device: torch.device) -> tuple[Function, int]:
    """Many calls in one, and how many. As a graph where there are graphs, so that no host time counts."""
    calls = 1 if device.type == "cpu" else max(_CALLS_PER_REPLAY, len(functions))

    def call_all() -> None:
        for at in range(calls):
            functions[at % len(functions)]()

    functions[0]()
    graph_type = getattr(_module(device), f"{device.type.upper()}Graph", None)
    if graph_type is None:
        return call_all, calls
    graph = graph_type()
    _module(device).synchronize(device)
    graph.capture_begin()
    try:
        call_all()
    finally:
        graph.capture_end()
    return graph.replay, calls


def _seconds(function: Function, device: torch.device) -> float:
    if device.type == "cpu":
        began = time.perf_counter()
        function()
        return time.perf_counter() - began
    start, end = (_module(device).Event(enable_timing=True) for _ in range(2))
    function()  # keeps the device busy while the timed one is enqueued
    start.record()
    function()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


def device_microseconds(variants: Mapping[str, Sequence[Function]], device: torch.device) -> dict[str, float]:
    """The median time of a call, with the variants interleaved. Call it inside `side_stream`.

    A variant has one function for each copy of its data; taking them in turn keeps the cache cold.
    """
    replays = {name: _replayable(functions, device) for name, functions in variants.items()}
    rounds = [
        {name: _seconds(replay, device) / calls for name, (replay, calls) in replays.items()} for _ in range(_ROUNDS)
    ]
    return {name: round(statistics.median(each[name] for each in rounds) * 1e6, 2) for name in variants}


def host_microseconds(variants: Mapping[str, Function], device: torch.device, calls: int = 200) -> dict[str, float]:
    """The median wall time of an eager call, when the device is faster than the host that feeds it."""

    def once(function: Function) -> float:
        _module(device).synchronize(device)
        began = time.perf_counter()
        for _ in range(calls):
            function()
        return (time.perf_counter() - began) / calls

    rounds = [{name: once(function) for name, function in variants.items()} for _ in range(HOST_ROUNDS)][1:]
    return {name: round(statistics.median(each[name] for each in rounds) * 1e6, 2) for name in variants}
