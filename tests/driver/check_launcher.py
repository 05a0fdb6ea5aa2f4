"""The launcher on a Level Zero queue. `make driver` starts the driver for these."""

import os
import sys
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import pytest
import torch
from call_log import EVERY_KIND_OF_MEMORY, Launched

from tools import absent_gpu, problems
from tools.gpus import GPUS
from xpunorm import testing
from xpunorm._backends.sycl import backend as sycl
from xpunorm._backends.sycl import libsycl
from xpunorm._backends.sycl.launchers.dpctl import DpctlLauncher
from xpunorm._backends.tuned import arrange
from xpunorm._build import launchers
from xpunorm._core.errors import OverKernelLimit
from xpunorm._runtime import native, observe

PROFILE = GPUS[absent_gpu.name()]
CASES = [case for case in absent_gpu.cases() if 0 not in case.shape]


def test_the_driver_reports_the_limits_that_the_audits_plan_with(runtime, log):
    # This runtime is older than that GPU, and does not report its matrix engine. Calls then take the plain tile.
    unknown = absent_gpu.name() == "ptl-h" and metadata.version("intel-sycl-rt").startswith("2025.1.")
    assert replace(runtime.limits, name=PROFILE.name) == (replace(PROFILE, matrix_types=()) if unknown else PROFILE)
    assert not log.launches()


def test_the_runtime_and_the_adapter_are_those_that_were_asked_for(runtime):
    assert libsycl.loaded().resolve().is_relative_to(Path(sys.prefix).resolve())
    assert isinstance(runtime.launcher, DpctlLauncher) == (os.environ["XPUNORM_LAUNCHER"] == "dpctl")
    assert ("V2" in runtime.device.platform) == (os.environ["SYCL_UR_USE_LEVEL_ZERO_V2"] == "1")


@pytest.fixture
def planned(runtime, monkeypatch, fresh_plans):
    """Grows with each launch that the Python executor asks for."""
    bind, launches = runtime.bind, []

    def noting(call, pack):
        submit = bind(call, pack)

        def noted(groups, *values):
            launches.append(Launched(call.kernel.entry, groups, call.group_size))
            submit(groups, *values)

        return noted

    monkeypatch.setattr(runtime, "bind", noting)
    return launches


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_driver_takes_each_launch_as_it_was_planned(planned, log, case):
    if torch.float64 in (case.dtype, *case.operands.values()) and not PROFILE.float64:
        with pytest.raises(RuntimeError, match="has no float64"):
            problems.call(case, "sycl", absent_gpu.CPU)
        assert not log.launches()
        return
    with observe.watching(lambda call: torch.empty):  # only the Python executor takes an allocator
        problems.call(case, "sycl", absent_gpu.CPU)
    assert planned and log.launches() == (from_python := list(planned))
    problems.call(case, "sycl", absent_gpu.CPU)
    assert planned == from_python, native.why_not() or "the native executor left a program to Python"
    assert log.launches() == planned


@pytest.fixture
def call(runtime):
    (problem,) = problems.problems_of([testing.Case("rms_norm", (2, 64), torch.float32, grads="none")])
    return sycl.BACKEND.plan(arrange(problem), runtime.limits).calls[0]


def test_the_launcher_turns_on_indirect_access_itself(runtime, log, call):
    runtime.kernel(replace(call, constants=call.constants | {"gated": 1}), absent_gpu.queue())  # one that no case has
    log.launches()
    *_, newest = log.kernels.values()
    # SYCL makes the same call, except on the first adapter for a kernel that dpctl hands it.
    is_left_to_us = isinstance(runtime.launcher, DpctlLauncher) and "V2" not in runtime.device.platform
    assert newest["indirect"] == [EVERY_KIND_OF_MEMORY] * (1 if is_left_to_us else 2)


@pytest.mark.parametrize("surplus", [-64, -4, 8])
def test_a_wrong_argument_size_fails(runtime, log, call, surplus):
    if "V2" in runtime.device.platform and launchers.major_of(libsycl.find()) >= 9:
        pytest.skip("this adapter passes no argument sizes")
    submit = runtime.bind(call, lambda: bytes(len(bytes(call.kernel.args())) + surplus))
    with pytest.raises((AssertionError, RuntimeError), match=r"takes an argument of|launching forward.* failed"):
        submit(1)
        log.launches()


def test_an_impossible_group_fails(runtime, log, call, monkeypatch):
    too_large = replace(call, group_size=2 * PROFILE.max_group)
    with pytest.raises(OverKernelLimit):
        runtime.bind(too_large, bytes)
    handle = runtime.kernel(call, absent_gpu.queue())
    monkeypatch.setattr(runtime, "kernel", lambda *_: handle)  # and past our own check, the runtime's
    with pytest.raises(RuntimeError, match=r"launching forward.* failed"):
        runtime.bind(too_large, lambda: bytes(call.kernel.args()))(1)
