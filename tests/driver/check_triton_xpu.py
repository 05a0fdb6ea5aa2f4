"""The Triton backend through Triton-XPU's own driver and launcher. Only torch.xpu is stood in for."""

import argparse
import contextlib

import pytest
import torch

from tools import absent_gpu, problems, triton_audit
from xpunorm import testing
from xpunorm._backends.triton import backend
from xpunorm._backends.triton.kernel_call import INTEL_LANES
from xpunorm._backends.tuned import arrange
from xpunorm._core.program import Address, CurrentStream

XPU = torch.device("xpu", 0)
CASES = [
    testing.Case("add_rms_norm", (4, 4096), torch.float16, {"weight": None, "residual": None}),
    testing.Case("qk_norm_rope", (4, 2, 64), torch.bfloat16, dict.fromkeys(("k", "cos", "sin"))),
    testing.Case("rms_norm_linear", (4, 64), torch.bfloat16, {}, {"fuse": True}, grads="none", outputs=(64,)),
]


@pytest.fixture(autouse=True)
def _torch_xpu(monkeypatch):
    properties = triton_audit.intel_properties(absent_gpu.name())
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "device": contextlib.nullcontext(),
        "current_stream": argparse.Namespace(sycl_queue=absent_gpu.queue()),
        "get_device_capability": properties,
        "get_device_properties": argparse.Namespace(**properties),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.xpu, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch._C, "_xpu_getDevice", lambda: 0, raising=False)


def test_the_limits_are_those_that_the_audit_plans_with():
    assert backend.BACKEND.limits(XPU) == triton_audit.limits_of(absent_gpu.name())


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.op)
def test_the_driver_takes_each_launch_as_it_was_planned(log, case):
    stand_ins, planned = {Address: absent_gpu.device_memory(2**20), CurrentStream: absent_gpu.queue()}, []
    for task in map(arrange, problems.problems_of([case])):
        plan = backend.BACKEND.plan(task, backend.BACKEND.limits(XPU))
        for call in plan.calls:
            launch = backend.BACKEND.compile(call, task.layouts | plan.scratch, XPU)
            launch.kernel.launch(
                launch.groups, *(stand_ins.get(type(each), each) for each in launch.arguments.values())
            )
            planned.append((call.kernel, call.programs, call.warps * INTEL_LANES))
    assert planned and log.launches(one_struct=False) == planned
