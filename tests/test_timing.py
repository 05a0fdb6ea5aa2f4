"""The timer, on a simulated GPU with an Arc B580's costly events."""

import random
import statistics
from types import SimpleNamespace

import pytest
import torch

from xpunorm._bench import timing

XPU, MICRO = torch.device("xpu", 0), 1e-6
EVENT_PAIR, HOST_CALL = 120 * MICRO, 25 * MICRO


class Gpu:
    """A queue that runs each piece of work once the host has sent it, and the last piece is done."""

    def __init__(self, graphs):
        self.host = self.idle_from = 0.0
        self._recorded, self._jitter = None, random.Random(0)
        self.module = SimpleNamespace(Event=self._event, synchronize=lambda device: self._wait())
        if graphs != "absent":
            self.module.XPUGraph = lambda: self._graph(graphs == "working")

    def run(self, seconds):
        self.host += HOST_CALL
        if self._recorded is None:
            self.idle_from = max(self.host, self.idle_from) + seconds
        else:
            self._recorded.append(seconds)

    def _wait(self):
        self.host = max(self.host, self.idle_from)

    def _event(self, enable_timing):
        def record():
            self.run(EVENT_PAIR * self._jitter.uniform(0.9, 1.1))
            event.time = self.idle_from

        event = SimpleNamespace(record=record, synchronize=self._wait)
        event.elapsed_time = lambda end: (end.time - event.time) * 1e3
        return event

    def _graph(self, captures):
        work = []

        def begin():
            if not captures:
                raise RuntimeError("this adapter cannot record")
            self._recorded = work

        def end():
            self._recorded = None

        return SimpleNamespace(capture_begin=begin, capture_end=end, replay=lambda: self.run(sum(work)))


@pytest.mark.parametrize("graphs", ["working", "refused", "absent"])
def test_neither_the_events_nor_the_host_count(monkeypatch, graphs):
    gpu = Gpu(graphs)
    monkeypatch.setattr(timing, "_module", lambda device: gpu.module)
    monkeypatch.setattr(timing, "_gpu_timer", timing._GpuTimer)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: gpu.host))
    monkeypatch.setattr(torch, "ones", lambda *_, **__: SimpleNamespace(neg_=lambda: gpu.run(650 * MICRO)))
    wanted = {"one row": 3.0, "a little more": 3.1, "many rows": 650.0}
    rounds = timing.device_rounds({name: [lambda t=t: gpu.run(t * MICRO)] for name, t in wanted.items()}, XPU)
    assert {name: statistics.median(times) for name, times in rounds.items()} == pytest.approx(wanted, rel=0.005)
    assert timing.beats(rounds["one row"], rounds["a little more"])


@pytest.mark.parametrize(("gain", "noise", "beats"), [(0.02, 0.001, True), (0.02, 0.03, False), (0.003, 0, False)])
def test_a_gain_must_stand_clear_of_the_noise(gain, noise, beats):
    others = [1 + noise * step for step in (0, 1, -1, 0.5, -0.5, 2, -2)]
    assert timing.beats([time - gain for time in others], others) == beats
