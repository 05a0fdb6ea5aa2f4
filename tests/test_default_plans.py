"""With no table, a norm keeps enough bytes in flight at any model's width. The bounds are from an H200's times."""

from dataclasses import replace

import pytest
import torch

from tools import problems
from tools.gpus import GPUS, H100
from xpunorm import testing
from xpunorm._backends.sycl import plan_norm as sycl
from xpunorm._backends.triton import plan_norm as triton
from xpunorm._backends.triton.backend import BACKEND
from xpunorm._backends.tuned import arrange

WIDTHS = range(256, 8193, 64)
NORMS = {"rms_norm": ("weight",), "layer_norm": ("weight", "bias")}


def tasks(op, stage):
    case = testing.Case(op, (4, 256), torch.bfloat16, dict.fromkeys(NORMS[op]))
    task = arrange(problems.problems_of([case])[stage == "backward"])
    return [replace(task, width=width) for width in WIDTHS]


@pytest.mark.parametrize(("op", "limits"), [("rms_norm", H100), ("layer_norm", H100), ("rms_norm", GPUS["bmg"])])
def test_each_work_item_of_a_sycl_forward_has_well_over_one_read_in_flight(op, limits):
    configs = {task.width: sycl.default_config(task, limits) for task in tasks(op, "forward")}
    assert [width for width, config in configs.items() if width / (8 * config.lanes) < 1.5 or config.prefetch] == []


@pytest.mark.parametrize("op", NORMS)
def test_a_sycl_backward_has_40_kib_in_flight_on_each_multiprocessor(op):
    for task in tasks(op, "backward"):
        config = sycl.default_config(task, H100)
        in_flight = config.resident * config.rows * task.width * task.bytes_read
        is_staged = sycl.plan(task, config, H100).calls[0].constants["staged"]
        assert in_flight > 40960 or config.prefetch or is_staged, task.width
        assert (1 + config.prefetch + is_staged) * in_flight >= 40960, task.width


@pytest.mark.parametrize("op", NORMS)
def test_padding_does_not_starve_triton(op):
    limits = pytest.importorskip("tools.triton_audit").limits_of("sm_90")
    for task in tasks(op, "forward"):
        config = triton.default_config(task, limits)
        assert config.rows * task.width / (32 * config.warps) >= (16 if task.width > 512 else 10), task.width
    for task in tasks(op, "backward"):
        config = triton.default_config(task, limits)
        assert (config.stages - 1) * config.resident * config.rows * task.width * task.bytes_read > 32768, task.width


@pytest.mark.parametrize(
    ("limits", "width", "settings"),
    [
        (H100, 4096, {"vectors": 2}),
        (H100, 576, {"lanes": 64}),
        (GPUS["bmg"], 4096, {"vectors": 2}),
        (GPUS["bmg"], 256, {"rows": 1}),
    ],
)
def test_an_entry_with_few_settings_does_not_depend_on_the_defaults_geometry(limits, width, settings):
    task = replace(tasks("rms_norm", "forward")[0], width=width)
    config = sycl.PLANNER.completed(task, limits, settings)
    assert settings.items() <= config.items() and 8 * config["vectors"] * config["lanes"] >= width
    assert sycl.PLANNER.plan(task, limits, settings).calls[0].group_size == config["lanes"] * config["rows"]


# Between them, these take each way in which a plan for NVIDIA depends on the width.
MODEL_WIDTHS = (256, 320, 384, 576, 640, 896, 1152, 2304, 3584, 4608, 5376, 8192)


def model_cases(width, rows):
    both = dict.fromkeys(NORMS["layer_norm"])
    yield testing.Case("layer_norm", (rows, width), torch.bfloat16, both)
    yield testing.Case("layer_norm", (rows, width), torch.bfloat16, both, values="some_huge", grads="none")
    yield testing.Case("rms_norm", (rows, width), torch.float16, {"weight": None}, {"weight_offset": 1.0})
    yield testing.Case("add_rms_norm", (rows, width), torch.bfloat16, {"weight": None})


@pytest.mark.parametrize("width", MODEL_WIDTHS)
def test_a_gpus_plans_are_right_where_each_team_takes_several_rows(kernels, device, width):
    if device == "cpu":
        pytest.skip("needs a GPU")
    for case in model_cases(width, rows=2**22 // width | 1):
        testing.check(case, kernels, device)


@pytest.mark.parametrize("width", [320, 576, 1152, 4608])
def test_nvidias_triton_tiles_are_right_in_the_interpreter(width, monkeypatch, fresh_plans):
    if reason := BACKEND.unavailable(torch.device("cpu")):
        pytest.skip(reason)
    limits = replace(pytest.importorskip("tools.triton_audit").limits_of("sm_90"), compute_units=1)
    monkeypatch.setattr(BACKEND, "limits", lambda device: limits)
    for case in model_cases(width, rows=11):
        testing.check(case, "triton", "cpu")


def test_a_backward_is_staged_only_if_its_row_fits_in_local_memory():
    task, narrow = (replace(tasks("layer_norm", "backward")[0], width=width) for width in (16384, 4096))
    settings = {"vectors": 4, "lanes": 512, "rows": 1, "resident": 1, "ahead": 1, "reread": 0}
    too_wide, usual = sycl.PLANNER.plan(task, H100, settings).calls[0], sycl.PLANNER.plan(narrow, H100, {}).calls[0]
    assert (too_wide.constants["staged"], too_wide.local_bytes) == (False, 8192)
    assert (usual.constants["staged"], usual.local_bytes) == (True, 2 * 4096 * 2 + 8 * 16)


@pytest.mark.parametrize("op", NORMS)
def test_a_backward_that_is_wider_than_a_models_never_gets_five_vectors(op):
    wide = (replace(tasks(op, "backward")[0], width=width) for width in range(8256, 32769, 64))
    assert [task.width for task in wide if sycl.default_config(task, H100).vectors == 5] == []
