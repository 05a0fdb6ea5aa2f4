"""Times several functions against each other on one device."""

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from types import ModuleType
from typing import TypeVar

import torch

from .._integrations.replay import trial

Function = Callable[[], object]
_Result = TypeVar("_Result")
_ROUNDS = 7
HOST_ROUNDS = _ROUNDS + 1  # the first is not counted
# A window between two events holds enough calls that the events' own cost is a hundredth of it, within these bounds.
_WINDOW_IN_OVERHEADS, _FEWEST_CALLS, _MOST_CALLS = 100, 8, 1024
_BALLAST_ELEMENTS = 2**25  # negating these takes any GPU longer than it takes the host to ask
_LEAST_GAIN = 0.005  # a smaller gain never counts, however quiet the rounds were


def _module(device: torch.device) -> ModuleType:
    return getattr(torch, device.type)


@contextlib.contextmanager
def side_stream(device: torch.device) -> Iterator[None]:
    """Runs on a stream of its own. The default one cannot be captured, and a backward runs on its forward's stream."""
    module = _module(device)
    with contextlib.nullcontext() if device.type == "cpu" else module.stream(module.Stream(device)):
        yield
    module.synchronize(device)


def _between_events(lead: Function, timed: Function, device: torch.device) -> float:
    """Returns the device's seconds for `timed`. `lead` keeps the device busy while the rest is enqueued."""
    start, end = (_module(device).Event(enable_timing=True) for _ in range(2))
    lead()
    start.record()
    timed()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


def captured(function: Function, device: torch.device, pool: object = None) -> Function:
    """Returns a function that replays this one as a graph.

    Call it inside `side_stream`, and only if `trial.why_no_capture` has no reason.
    Graphs with the same `pool` use the same memory for what they allocate.
    """
    graph = getattr(_module(device), f"{device.type.upper()}Graph")()
    _module(device).synchronize(device)
    graph.capture_begin(pool=pool)
    try:
        function()
    finally:
        graph.capture_end()
    return graph.replay


class _GpuTimer:
    """Times a GPU's work and not the host's."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        ballast = torch.ones(_BALLAST_ELEMENTS, device=device)
        self._overhead = statistics.median(_between_events(ballast.neg_, lambda: None, device) for _ in range(_ROUNDS))
        self._ballast_seconds = self._seconds(ballast.neg_, ballast.neg_)
        self._ballast = ballast.neg_ if trial.why_no_capture(device) else None

    def _seconds(self, lead: Function, timed: Function) -> float:
        return max(_between_events(lead, timed, self._device) - self._overhead, 1e-8)

    def _window(self, functions: Sequence[Function], calls: int, pool: object) -> Callable[[], float]:
        """Returns a stopwatch for the calls.

        They replay as a graph, or else queue behind work that outlasts the host's.
        """

        def call_all() -> None:
            for at in range(calls):
                functions[at % len(functions)]()

        if (ballast := self._ballast) is None:
            replay = captured(call_all, self._device, pool)
            return lambda: self._seconds(replay, replay) / calls
        times = math.ceil(2 * _host_seconds(call_all) / self._ballast_seconds)
        return lambda: self._seconds(lambda: [ballast() for _ in range(times)], call_all) / calls

    def _stopwatch(self, functions: Sequence[Function], pool: object) -> Callable[[], float]:
        fewest = max(_FEWEST_CALLS, len(functions))
        window = self._window(functions, fewest, pool)
        calls = min(math.ceil(_WINDOW_IN_OVERHEADS * self._overhead / min(window(), window())), _MOST_CALLS)
        return self._window(functions, calls, pool) if calls > fewest else window

    def stopwatches(self, variants: Mapping[str, Sequence[Function]]) -> dict[str, Callable[[], float]]:
        """Returns for each variant a function that gives the seconds of one call."""
        # The graphs run one at a time and their results are dropped, so one graph's memory serves them all.
        pool = None if self._ballast else _module(self._device).graph_pool_handle()
        return {name: self._stopwatch(functions, pool) for name, functions in variants.items()}


_gpu_timer = cache(_GpuTimer)


def _host_seconds(function: Function) -> float:
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def timed(function: Callable[[], _Result], device: torch.device) -> tuple[_Result, float]:
    """Returns the function's result, and the seconds until the device has done all that it asked for."""
    _module(device).synchronize(device)
    began = time.perf_counter()
    result = function()
    _module(device).synchronize(device)
    return result, time.perf_counter() - began


def device_rounds(variants: Mapping[str, Sequence[Function]], device: torch.device) -> dict[str, list[float]]:
    """Returns the microseconds of a call in each round, with the variants interleaved. Call it inside `side_stream`.

    A variant has one function for each copy of its data; taking them in turn keeps the cache cold.
    """
    for functions in variants.values():
        functions[0]()
    stopwatches: Mapping[str, Callable[[], float]]
    if device.type == "cpu":
        stopwatches = {name: partial(_host_seconds, functions[0]) for name, functions in variants.items()}
    else:
        stopwatches = _gpu_timer(device).stopwatches(variants)
    rounds = [{name: stopwatch() * 1e6 for name, stopwatch in stopwatches.items()} for _ in range(_ROUNDS)]
    return {name: [each[name] for each in rounds] for name in variants}


def medians(rounds: Mapping[str, Sequence[float]]) -> dict[str, float]:
    return {name: round(statistics.median(times), 2) for name, times in rounds.items()}


def beats(times: Sequence[float], others: Sequence[float]) -> bool:
    """Whether the first rounds were faster than the others, by more than both sets' interquartile ranges."""
    (low, median, high), (other_low, other_median, other_high) = map(statistics.quantiles, (times, others))
    return other_median - median > max(high - low + other_high - other_low, _LEAST_GAIN * other_median)


def host_microseconds(variants: Mapping[str, Function], device: torch.device, calls: int = 200) -> dict[str, float]:
    """Returns the median wall time of an eager call, when the device is faster than the host that feeds it."""

    def once(function: Function) -> float:
        _module(device).synchronize(device)
        began = time.perf_counter()
        for _ in range(calls):
            function()
        return (time.perf_counter() - began) / calls

    rounds = [{name: once(function) for name, function in variants.items()} for _ in range(HOST_ROUNDS)][1:]
    return {name: round(statistics.median(each[name] for each in rounds) * 1e6, 2) for name in variants}
