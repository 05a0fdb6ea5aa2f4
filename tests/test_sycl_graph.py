"""Graph capture and launches that are not waited for, as on an Intel GPU, on the CPU device."""

import ctypes
from ctypes import c_void_p
from pathlib import Path

import pytest
import torch

import xpunorm
from xpunorm._backends.sycl import backend as sycl
from xpunorm._backends.sycl import libsycl, queues
from xpunorm._build import toolchain


def test_record_and_replay(sycl_cpu, fresh_plans, monkeypatch, tmp_path):
    runtime, library = libsycl.loaded(), tmp_path / "recorder.so"
    include = runtime.parent.parent / "include"
    source = Path(__file__).with_name("graph_recorder.cpp")
    toolchain.run(
        "g++",
        "-std=c++17",
        "-shared",
        "-fPIC",
        "-w",
        f"-I{include}",
        f"-I{include}/sycl",
        source,
        runtime,
        "-o",
        library,
    )
    recorder = ctypes.CDLL(str(library))
    recorder.begin_recording.restype = c_void_p
    address = queues.open_cpu()._current_queue()
    x, weight, out = torch.randn(9, 64), torch.randn(64), torch.zeros(9, 64)
    monkeypatch.setitem(sycl.BACKEND.runtimes, x.device, queues.QueueRuntime(lambda: address, "cpu", wait=False))

    graph = c_void_p(recorder.begin_recording(c_void_p(address)))
    if not graph:
        pytest.skip("this runtime has no graphs on the CPU device")
    # The first use of each kernel, so that it is also built while the queue records.
    xpunorm.rms_norm(x, (64,), weight, out=out, backend="sycl")
    xpunorm.layer_norm(out, (64,), out=out, backend="sycl")
    recorder.end_recording(graph)
    assert not out.any()
    for _ in range(2):
        x.normal_()
        recorder.replay(c_void_p(address), graph)
        torch.testing.assert_close(out, torch.layer_norm(torch.rms_norm(x, (64,), weight), (64,)))
