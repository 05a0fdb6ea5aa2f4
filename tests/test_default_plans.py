"""With no table, a norm keeps enough bytes in flight at any model's width. The bounds are from an H200's times."""

from dataclasses import replace

import pytest
import torch

from tools import problems
from tools.gpus import GPUS, H100
from xpunorm import testing
from xpunorm._backends.sycl import plan_norm as sycl
from xpunorm._backends.triton import plan_norm as triton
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
        assert (1 + config.prefetch) * config.resident * config.rows * task.width * task.bytes_read >= 40960, task.width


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
