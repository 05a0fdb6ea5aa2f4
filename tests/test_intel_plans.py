"""What each Intel GPU would be given: checked against its limits, and run on the CPU device."""

import itertools
import math
from dataclasses import replace

import pytest
import torch

import xpunorm
from tools import problems
from tools.gpus import GPUS
from xpunorm import testing
from xpunorm._backends.sycl import backend as sycl
from xpunorm._backends.sycl import plan_gemm
from xpunorm._backends.triton import backend as triton
from xpunorm._backends.tuned import arrange
from xpunorm._core.errors import OverKernelLimit, Unsupported
from xpunorm._core.layout import Layout
from xpunorm._runtime import cache
from xpunorm.testing._check import Way, check_ways
from xpunorm.testing._memory import GuardPages

CPU = torch.device("cpu")


@pytest.fixture
def plan_for(sycl_cpu, monkeypatch, fresh_plans):
    runtime = sycl.BACKEND.runtime(CPU)

    def switch(limits):
        # The joint_matrix images need AMX, and matrix/check_amx.py runs them. Here the plain tile stands in.
        monkeypatch.setattr(runtime, "limits", replace(limits, matrix_types=()))
        cache.forget()

    return switch


def test_each_gpus_plan_runs_between_guard_pages(plan_for, planned_case):
    ran = []
    for gpu, limits in GPUS.items():
        plan_for(limits)
        try:
            for end in (True, False):  # which changes the alignment, so bits are compared within each
                check_ways(planned_case, "sycl", CPU, [Way("between guard pages", GuardPages(end)) for _ in range(2)])
            ran.append(gpu)
        except testing.SkipCase as reason:
            if "float64" not in str(reason):
                pytest.skip(str(reason))
    assert set(GPUS) - set(ran) <= {"dg2-g10"}


@pytest.mark.parametrize("gpu", ["bmg", "dg2-g10"])
@pytest.mark.parametrize(
    "case",
    [
        testing.Case("add_layer_norm", (3, 9000), torch.float16, dict.fromkeys(("weight", "bias", "residual"))),
        testing.Case("gated_rms_norm", (21, 35), torch.bfloat16, dict.fromkeys(("weight", "gate"))),
        testing.Case("linear_rms_norm", (20, 64), torch.bfloat16, {"norm_weight": None}, {"fuse": True}, outputs=(48,)),
    ],
    ids=lambda case: case.op,
)
def test_tritons_plans_for_intel_run_in_the_interpreter(fresh_plans, monkeypatch, gpu, case):
    if reason := triton.BACKEND.unavailable(CPU):
        pytest.skip(reason)
    monkeypatch.setitem(triton.BACKEND._devices, CPU, pytest.importorskip("tools.triton_audit").limits_of(gpu))
    check_ways(case, "triton", CPU, [Way("between guard pages", GuardPages(True))])


def test_no_plan_exceeds_its_devices_limits():
    tasks = [arrange(problem) for problem in problems.all_problems()]
    for (gpu, full), most in itertools.product(GPUS.items(), (1024, 512)):
        limits = replace(full, max_group=most)
        for task in tasks:
            doubles = any(layout.dtype == torch.float64 for layout in task.layouts.values())
            for call in sycl.BACKEND.plan(task, limits).calls if limits.float64 or not doubles else ():
                assert call.group_size <= most and call.group_size % call.target.sub_group == 0, (gpu, call)
                assert call.target.sub_group in limits.sub_groups and call.target in call.kernel.targets
                assert limits.matrix_types or not call.kernel.on_the_engine


@pytest.mark.parametrize("gpu", ["bmg", "dg2-g10"])
def test_the_tuner_has_candidates_for_a_gemm_that_is_not_aligned(gpu):
    case = testing.Case("rms_norm_linear", (1, 35), torch.bfloat16, {}, {"fuse": True}, grads="none", outputs=(17,))
    (problem,) = problems.problems_of([case])
    assert list(problems.settings_by_image(problem, GPUS[gpu])) == ["gemm_general_4x2"]


@pytest.mark.parametrize(
    ("rows", "outputs", "settings", "columns"),
    [(256, 4096, {}, 96), (255, 4096, {}, 64), (256, 512, {}, 64), (256, 4096, {"tile_columns": 64, "across": 2}, 64)],
)
def test_the_wide_tile_takes_only_large_products_and_leaves_a_tuned_one(rows, outputs, settings, columns):
    case = testing.Case(
        "rms_norm_linear", (rows, 64), torch.bfloat16, {}, {"fuse": True}, grads="none", outputs=(outputs,)
    )
    (problem,) = problems.problems_of([case])
    assert sycl.BACKEND.plan(arrange(problem), GPUS["bmg"], settings).calls[-1].constants["columns"] == columns


def test_float64_on_arc_a_gets_a_clear_message(plan_for):
    plan_for(GPUS["dg2-g10"])
    with pytest.raises(RuntimeError, match="Arc A770 has no float64; use float32"):
        xpunorm.rms_norm(torch.ones(2, 8, dtype=torch.float64), (8,), backend="sycl")


@pytest.mark.parametrize(
    ("layout", "k", "usable"),
    [
        *[("dense", 64, True), ("padded", 64, True), ("offset", 64, False), ("odd_pitch", 64, False)],
        *[("dense", 72, False), ("dense", 32, True), ("dense", 16, False), ("padded", 16, False)],
    ],
)
def test_block_loads_get_only_aligned_weights_with_rows_of_64_bytes(layout, k, usable):
    case = testing.Case(
        "rms_norm_linear", (40, k), torch.bfloat16, {}, {"fuse": True}, layout, grads="none", outputs=(32,)
    )
    (problem,) = problems.problems_of([case])
    assert plan_gemm.takes_many_rows(arrange(problem), GPUS["bmg"]) == usable
    shifted = replace(problem, given=problem.given | {"weight0": problem.given["weight0"]._replace(address=32)})
    assert not plan_gemm.takes_many_rows(arrange(shifted), GPUS["bmg"])


def test_a_kernel_with_a_lower_limit_of_its_own_is_planned_again(plan_for, monkeypatch):
    plan_for(GPUS["bmg"])
    runtime, sizes = sycl.BACKEND.runtime(CPU), []
    bind = runtime.bind

    def limited(call, pack):
        sizes.append(call.group_size)
        if call.group_size > 512:
            raise OverKernelLimit("too large", 512)
        return bind(call, pack)

    monkeypatch.setattr(runtime, "bind", limited)
    testing.check(testing.Case("rms_norm", (2, 32768), torch.bfloat16, grads="none"), "sycl", "cpu")
    assert sizes == [1024, 512] * 2  # for the eager route and for the traced one


def test_buffers_over_4_gb_are_planned_with_scratch_that_does_not_grow():
    (_, problem) = problems.problems_of([testing.Case("rms_norm", (2, 4096), torch.bfloat16, {"weight": None})])

    def planned(rows):
        def grown(layouts):
            return {
                slot: Layout.dense((rows, *each.shape[1:]), each.dtype, CPU) if len(each.shape) > 1 else each
                for slot, each in layouts.items()
            }

        task = arrange(replace(problem, given=grown(problem.given), results=grown(problem.results)))
        plan = sycl.BACKEND.plan(task, GPUS["pvc"])
        assert plan.calls[0].fields["space.rows"] == rows
        return sum(math.prod(layout.shape) for layout in plan.scratch.values())

    assert planned(2**14) == planned(2**33)


def test_too_many_work_groups_are_refused():
    (problem,) = problems.problems_of([testing.Case("rms_norm", (2, 4096), torch.bfloat16, grads="none")])
    task = replace(arrange(problem), rows=2**32)
    with pytest.raises(Unsupported, match="work-groups"):
        sycl.BACKEND.plan(task, GPUS["pvc"])


@pytest.mark.parametrize(("reread", "dtype", "width"), [(1, torch.float32, 1000), (2, torch.bfloat16, 2048)])
def test_a_backward_that_reads_its_rows_again(plan_for, monkeypatch, reread, dtype, width):
    """Only NVIDIA's plans ask for it by themselves, and those cannot run here."""
    plan_for(GPUS["bmg"])
    settings, plan, asked = (
        {"vectors": 4, "lanes": 64, "rows": 1, "prefetch": 1, "reread": reread},
        sycl.BACKEND.plan,
        [],
    )

    def with_settings(task, limits, _):
        made = plan(task, limits, settings if task.stage == "backward" else {})
        asked.append(made.calls[0].constants["reread"])
        return made

    monkeypatch.setattr(sycl.BACKEND, "plan", with_settings)
    case = testing.Case("add_layer_norm", (9, width), dtype, dict.fromkeys(("weight", "bias", "residual")))
    check_ways(case, "sycl", CPU, [Way("between guard pages", GuardPages(True))])
    assert reread in asked
