"""The timer, on a simulated GPU with an Arc B580's costly events."""

import random
import statistics
import weakref
from types import SimpleNamespace

import pytest
import torch

from xpunorm._bench import timing, workers
from xpunorm._integrations.replay import trial

XPU, MICRO = torch.device("xpu", 0), 1e-6
EVENT_PAIR, HOST_CALL = 120 * MICRO, 25 * MICRO


class Graph:
    """As torch's XPUGraph: it marks the generator before it can be refused, and its pool is cached until it is gone."""

    def __init__(self, gpu):
        self._gpu, self._work = gpu, []

    def capture_begin(self, pool=None):
        self._gpu.is_generator_marked = True
        if self._gpu.graphs == "refused":
            raise RuntimeError("this adapter cannot record")
        self._gpu.recorded = self._work
        self._gpu.pools.setdefault(pool or object(), weakref.WeakSet()).add(self)
        self._gpu.most_pools = max(self._gpu.most_pools, len(self._gpu.pools))

    def capture_end(self):
        self._gpu.recorded, self._gpu.is_generator_marked = None, False

    def replay(self):
        self._gpu.run(sum(self._work))


class Gpu:
    """A queue that runs each piece of work once the host has sent it, and the last piece is done."""

    def __init__(self, graphs):
        self.host = self.idle_from = 0.0
        self.graphs, self.recorded, self._jitter = graphs, None, random.Random(0)
        self.is_generator_marked, self.pools, self.most_pools = False, {}, 0
        self.module = SimpleNamespace(
            Event=self._event, synchronize=lambda device: self._wait(), graph_pool_handle=object
        )
        self.module.XPUGraph = lambda: Graph(self)

    def empty_cache(self):
        self.pools = {pool: graphs for pool, graphs in self.pools.items() if graphs}

    def run(self, seconds):
        self.host += HOST_CALL
        if self.recorded is None:
            self.idle_from = max(self.host, self.idle_from) + seconds
        else:
            self.recorded.append(seconds)

    def _wait(self):
        self.host = max(self.host, self.idle_from)

    def _event(self, enable_timing):
        def record():
            self.run(EVENT_PAIR * self._jitter.uniform(0.9, 1.1))
            event.time = self.idle_from

        event = SimpleNamespace(record=record, synchronize=self._wait)
        event.elapsed_time = lambda end: (end.time - event.time) * 1e3
        return event


@pytest.fixture
def gpu(monkeypatch, graphs):
    gpu = Gpu(graphs)
    monkeypatch.setattr(timing, "_module", lambda device: gpu.module)
    monkeypatch.setattr(timing, "_gpu_timer", timing._GpuTimer)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: gpu.host))
    monkeypatch.setattr(torch, "ones", lambda *_, **__: SimpleNamespace(neg_=lambda: gpu.run(650 * MICRO)))
    monkeypatch.setattr(torch.xpu, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.xpu, "empty_cache", gpu.empty_cache)
    monkeypatch.setattr(trial, "why_no_capture", lambda device: "it was refused" if graphs == "refused" else None)
    return gpu


def rounds_of(gpu, microseconds):
    return timing.device_rounds({name: [lambda t=t: gpu.run(t * MICRO)] for name, t in microseconds.items()}, XPU)


@pytest.mark.parametrize("graphs", ["working", "refused"])
def test_neither_the_events_nor_the_host_count_and_the_generator_still_works(gpu):
    wanted = {"one row": 3.0, "a little more": 3.1, "many rows": 650.0}
    rounds = rounds_of(gpu, wanted)
    assert {name: statistics.median(times) for name, times in rounds.items()} == pytest.approx(wanted, rel=0.005)
    assert timing.beats(rounds["one row"], rounds["a little more"]) and not gpu.is_generator_marked


@pytest.mark.parametrize("graphs", ["working"])
def test_one_job_holds_the_memory_of_one_graph_at_a_time(gpu):
    workloads = [dict.fromkeys(("ours", "torch", "floor"), 5.0)] * 4
    assert len(list(workers.measure_all(print, lambda each: rounds_of(gpu, each), workloads, jobs=1))) == 4
    assert gpu.most_pools == 1 and not gpu.pools


@pytest.mark.parametrize(("gain", "noise", "beats"), [(0.02, 0.001, True), (0.02, 0.03, False), (0.003, 0, False)])
def test_a_gain_must_stand_clear_of_the_noise(gain, noise, beats):
    others = [1 + noise * step for step in (0, 1, -1, 0.5, -0.5, 2, -2)]
    assert timing.beats([time - gain for time in others], others) == beats
