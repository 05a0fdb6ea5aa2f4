"""An H100's GEMM plans and tiles on the CPU device, with its matrix instructions emulated."""

import shutil
from functools import partial
from pathlib import Path

import pytest
import torch

from tools.gpus import H100
from xpunorm import testing
from xpunorm._backends.sycl import backend as sycl
from xpunorm._backends.sycl import plan_gemm, plan_norm
from xpunorm._backends.sycl.kernel_call import KernelCall
from xpunorm._build import catalog, images, paths, specialise, toolchain
from xpunorm._core.program import Launch
from xpunorm._runtime import observe

CPU, EMULATED = torch.device("cpu"), catalog.Target("spv", 32)
CASES = [case for case in testing.cases() if case.options.get("fuse") and all(case.shape) and case.layout != "far"]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("emulated")
    sources = shutil.copytree(paths.sources(), folder / "sources")
    shutil.copyfile(Path(__file__).with_name("emulated_nvidia.hpp"), sources / "gemm" / "nvidia.hpp")
    for header in ("gemm/few_rows.hpp", "gemm/many_rows.hpp", "gemm/dequantise.hpp"):
        kernels = [each for each in catalog.KERNELS if each.header == header and catalog.PTX in each.targets]
        images.compile_kernels(toolchain.find(), kernels, EMULATED, folder, sources)
    return folder


@pytest.fixture
def as_an_h100(built, monkeypatch, fresh_plans):
    """Only for the GEMM's own kernel: a norm that follows it keeps the CPU's plan."""
    image, norm_plan, own = KernelCall.image, plan_norm.PLANNER.plan, sycl.BACKEND.limits(CPU)

    def emulated(call):
        if call.target is not catalog.PTX:
            return image(call)
        return specialise.specialise_spirv((built / call.kernel.file(EMULATED)).read_bytes(), call.constants)

    def planned_for(limits, plan, task, _, settings):
        return plan(task, limits, settings)

    monkeypatch.setattr(KernelCall, "image", emulated)
    monkeypatch.setattr(plan_norm.PLANNER, "plan", partial(planned_for, own, norm_plan))
    monkeypatch.setattr(plan_gemm.PLANNER, "plan", partial(planned_for, H100, plan_gemm.PLANNER.plan))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_it_is_right(as_an_h100, case):
    with observe.recording() as calls:
        testing.check(case, "sycl", CPU)
    launches = [action for call in calls for action in call.program.actions if isinstance(action, Launch)]
    assert any(".sg32." in launch.kernel.variant for launch in launches)
