"""The Intel GPUs' bfloat16 `joint_matrix` images on the CPU device: compiled for AMX, and run where there is one."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tools import problems
from tools.gpus import GPUS
from xpunorm import testing
from xpunorm._backends.plan import Planner
from xpunorm._backends.sycl import backend as sycl
from xpunorm._backends.sycl import plan_gemm
from xpunorm._backends.tuned import arrange
from xpunorm._build import catalog
from xpunorm._runtime import observe

CPU = torch.device("cpu")
IMAGES = [
    pytest.param(gpu, shape, id=f"{gpu}-{shape.rows}x{shape.columns}x{shape.depth}")
    for gpu in ("bmg", "dg2-g10")  # one of each sub-group size
    for shape in catalog.GEMM_SHAPES[GPUS[gpu].target]
    if shape.matrix
]


def takes_the_engine(case):
    if case.dtype != torch.bfloat16 or not case.options.get("fuse"):
        return False
    fused = [each for each in problems.problems_of([case]) if each.stage == case.op]
    return fused and all(plan_gemm.engine_can_run(arrange(each), GPUS["bmg"]) for each in fused)


CASES = list(filter(takes_the_engine, testing.cases()))


@pytest.fixture
def image(gpu, shape, monkeypatch, fresh_plans):
    """Gives every GEMM this image, and returns its name."""
    config = plan_gemm.GemmConfig(1, shape.rows, shape.columns, shape.depth, prefetch=1)
    monkeypatch.setattr(sycl.BACKEND.runtime(CPU), "limits", GPUS[gpu])
    monkeypatch.setattr(sycl.BACKEND, "gemm_planner", Planner(lambda *_: config, plan_gemm.candidates, plan_gemm.plan))
    return catalog.gemm(shape, "bfloat16", GPUS[gpu].target).name


@pytest.mark.parametrize(("gpu", "shape"), IMAGES)
def test_it_compiles(image):
    (problem,) = problems.problems_of([replace(CASES[0], grads="none")])
    assert image in sycl.BACKEND.program(problem).explanation.kernel


@pytest.mark.skipif("amx_bf16" not in Path("/proc/cpuinfo").read_text(), reason="this CPU has no AMX")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
@pytest.mark.parametrize(("gpu", "shape"), IMAGES)
def test_it_is_right(image, case):
    with observe.recording() as calls:
        testing.check(case, "sycl", CPU)
    assert any(image in call.explanation.kernel for call in calls)
