"""The launcher on queues and device memory that are not its own. `make matrix` provides dpctl."""

import struct
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import dpctl
import dpctl.memory
import numpy
import pytest
import torch

from tools import problems
from tools.gpus import GPUS
from xpunorm import testing
from xpunorm._backends.sycl import backend as sycl
from xpunorm._backends.sycl.queues import QueueRuntime
from xpunorm._backends.tuned import arrange
from xpunorm._cli import doctor
from xpunorm._core.errors import Unsupported

ROWS, WIDTH, LAUNCHES = 64, 512, 20


def chain(queue, runtime, call, seed):
    """Each launch reads what the last one wrote, with no wait between them."""
    generator = torch.Generator().manual_seed(seed)
    x, weight = torch.randn(ROWS, WIDTH, generator=generator), 1 + torch.rand(WIDTH, generator=generator) / 8
    buffers = [dpctl.memory.MemoryUSMDevice(tensor.nbytes, queue=queue) for tensor in (x, x, weight)]
    for buffer, tensor in zip(buffers, (x, x, weight), strict=True):
        buffer.copy_from_host(tensor.numpy().view(numpy.uint8).ravel())
    block, values = call.block(dict.fromkeys(("input", "out", "weight")))
    submit = runtime.bind(call, struct.Struct(block).pack)
    for launch in range(LAUNCHES):
        pointers = {"input": buffers[launch % 2], "out": buffers[1 - launch % 2], "weight": buffers[2]}
        values |= {name: buffer._pointer for name, buffer in pointers.items()}
        submit(call.groups, *values.values())
        x = torch.rms_norm(x, (WIDTH,), weight)
    queue.wait()
    torch.testing.assert_close(torch.from_numpy(buffers[0].copy_to_host().view(numpy.float32)).view_as(x), x)
    return True


def arc_call():
    (problem,) = problems.problems_of(
        [testing.Case("rms_norm", (ROWS, WIDTH), torch.float32, {"weight": None}, grads="none")]
    )
    return sycl.BACKEND.plan(arrange(problem), GPUS["bmg"]).calls[0]


def test_threads_share_one_foreign_queue():
    queue, call = dpctl.SyclQueue("cpu", property="in_order"), arc_call()
    runtime = QueueRuntime(queue.addressof_ref, "intel", wait=False)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda seed: chain(queue, runtime, call, seed), range(12)))


def test_queues_with_contexts_of_their_own():
    device = dpctl.SyclDevice("cpu")
    streams = [dpctl.SyclQueue(dpctl.SyclContext([device]), device, property="in_order") for _ in range(2)]
    runtime, call = QueueRuntime(lambda: streams[0].addressof_ref(), "intel", wait=False), arc_call()
    for seed in range(4):
        assert chain(streams[0], runtime, call, seed)
        streams.reverse()


def test_doctor_lists_what_dpctl_sees():
    assert "opencl:cpu" in "\n".join(doctor.report())


def test_a_failed_build_or_launch_names_its_kernel(monkeypatch):
    queue, call = dpctl.SyclQueue("cpu", property="in_order"), arc_call()
    runtime = QueueRuntime(queue.addressof_ref, "intel", wait=True)
    handle = runtime.kernel(call, queue.addressof_ref())
    with pytest.MonkeyPatch.context() as patches, pytest.raises(RuntimeError, match=f"launching {call} failed"):
        patches.setattr(runtime, "kernel", lambda *_: handle)
        runtime.bind(replace(call, group_size=2**20), lambda: bytes(call.kernel.args()))(1)
    monkeypatch.setattr(type(call.kernel), "entry", "no_such_kernel")
    with pytest.raises(Unsupported, match=f"building {call} failed"):
        runtime.kernel(replace(call, constants=call.constants | {"center": 1}), queue.addressof_ref())


def test_dpctls_library_serves_where_our_launcher_cannot(python):
    code = """
        import pathlib, re, sys, torch, xpunorm
        xpunorm._build.paths.launcher_name = lambda major: "absent"
        print(xpunorm.rms_norm(torch.full((2, 8), 3.0), (8,), backend="sycl").sum().round().item(), end=" ")
        loaded = set(re.findall(r"/\\S*libsycl\\.so\\S*", pathlib.Path("/proc/self/maps").read_text()))
        print(type(xpunorm._backends.sycl.launchers.chosen()).__name__, len(loaded), "dpctl" in sys.modules)
    """
    assert python(code, XPUNORM_LAUNCHER="") == "16.0 DpctlLauncher 1 False"
