"""The Intel GPUs' bfloat16 `joint_matrix` images on the CPU device: compiled for AMX, and run where there is one."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from tools import problems
from tools.gpus import GPUS
from xpunorm import testing
from xpunorm._backends.plan import Planner
from xpunorm._backends.sycl import backend as sycl
from xpunorm._backends.sycl import plan_gemm
from xpunorm._backends.sycl.policy import policy_for
from xpunorm._backends.tuned import arrange
from xpunorm._build import catalog
from xpunorm._runtime import observe

CPU = torch.device("cpu")
_CAN_RUN = {catalog.ENGINE: plan_gemm.engine_can_run, catalog.MANY: plan_gemm.takes_many_rows}


def config_for(loop, task, limits, settings):
    if loop == catalog.MANY:
        return plan_gemm._many_rows(task, limits, *plan_gemm._images(limits, loop))
    return plan_gemm._few_rows(task, limits, policy_for(limits).engine_choice(task, plan_gemm._images(limits, loop)))


def cases_of(gpu, loop):
    for case in testing.cases():
        if case.dtype == torch.bfloat16 and case.options.get("fuse") and not case.weights:
            fused = [each for each in problems.problems_of([case]) if each.stage == case.op]
            if fused and all(_CAN_RUN[loop](arrange(each), GPUS[gpu]) for each in fused):
                yield case


# One GPU of each sub-group size. Arc B's loop for many rows, and those for quantised weights, use no joint_matrix,
# so no CPU can run them.
_LOOPS = (("bmg", catalog.ENGINE), ("dg2-g10", catalog.ENGINE), ("dg2-g10", catalog.MANY))
CASES = {(gpu, loop): list(cases_of(gpu, loop)) for gpu, loop in _LOOPS}


@pytest.fixture
def image(gpu, loop, monkeypatch, fresh_plans):
    """Gives every GEMM this loop, and returns the start of its image's name."""
    planner = Planner(partial(config_for, loop), plan_gemm.candidates, plan_gemm.plan)
    monkeypatch.setattr(sycl.BACKEND.runtime(CPU), "limits", GPUS[gpu])
    monkeypatch.setattr(sycl.BACKEND, "gemm_planner", planner)
    return f"gemm_{loop}_bfloat16"


@pytest.mark.parametrize(("gpu", "loop"), CASES)
def test_it_compiles(image, gpu, loop):
    (problem,) = problems.problems_of([replace(CASES[gpu, loop][0], grads="none")])
    assert image in sycl.BACKEND.program(problem).explanation.kernel


@pytest.mark.skipif("amx_bf16" not in Path("/proc/cpuinfo").read_text(), reason="this CPU has no AMX")
@pytest.mark.parametrize(
    ("gpu", "loop", "case"),
    [(*key, case) for key, cases in CASES.items() for case in cases],
    ids=lambda each: getattr(each, "name", each),
)
def test_it_is_right(image, case):
    with observe.recording() as calls:
        testing.check(case, "sycl", CPU)
    assert any(image in call.explanation.kernel for call in calls)
