"""Plans a fused GEMM for the Triton kernels: a pure function of the task and the device's limits."""

from dataclasses import dataclass
from typing import Any

import torch

from ..._spec import BIASES, MAX_WEIGHTS, WEIGHTS
from .. import matrices
from ..matrices import GemmTask
from ..plan import Plan, divide_up, next_power_of_two, require
from . import plan_norm
from .step import Limits, Step, check_config

_SMALLEST_TILE = 16  # what tl.dot needs in each dimension
_WIDEST_ROW = 1024  # that a program normalises itself, unless a configuration says otherwise


@dataclass(frozen=True)
class GemmConfig:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    sweep: int = 0  # linear_rms_norm: 1 has a program take every tile of its rows, so one kernel does it all
    prescale: int = 0  # rms_norm_linear: 1 first makes a copy of the weight times the norm's weight


def _shared_bytes(task: GemmTask, config: GemmConfig) -> int:
    """Small tiles do not use the asynchronous matrix instructions, and hold one stage fewer."""
    loads = 2 if task.norm_first and (config.prescale or "norm_weight" not in task.layouts) else 1
    per_step = loads * config.rows * task.layouts["input"].dtype.itemsize + config.columns * task.dtype.itemsize
    return per_step * config.depth * max(1, config.stages - (config.rows < 64))


def _fitted(
    task: GemmTask,
    limits: Limits,
    rows: int,
    columns: int,
    depth: int,
    warps: int,
    stages: int,
    sweep: int = 0,
    prescale: int = 0,
) -> GemmConfig:
    """Cut down to the problem, and to the device's shared memory."""
    depth, columns = (
        min(size, max(_SMALLEST_TILE, next_power_of_two(most)))
        for size, most in ((depth, task.k), (columns, max(task.ns)))
    )
    stages = stages if limits.kind == "cuda" else min(stages, 2)
    while (
        _shared_bytes(task, config := GemmConfig(rows, columns, depth, warps, stages, sweep, prescale))
        > limits.shared_memory - 8192
    ):
        if depth == _SMALLEST_TILE and stages == 1:
            break
        stages, depth = (stages - 1, depth) if stages > 2 or depth == _SMALLEST_TILE else (stages, depth // 2)
    return config


def default_config(task: GemmTask, limits: Limits) -> GemmConfig:
    sweep = int(not task.norm_first and task.ns[0] <= _WIDEST_ROW)
    if task.dtype.itemsize == 4:  # without the matrix engine, large tiles only spill
        return _fitted(task, limits, 16 if task.m <= 16 else 64, 64, 32, 4, 3, sweep)
    if task.m <= 16:
        columns = 128 if sweep else 64 if sum(task.ns) >= 32 * limits.compute_units else 32
        return _fitted(
            task,
            limits,
            16,
            columns,
            128 if sweep else 256,
            4,
            3 if sum(task.ns) > 128 * limits.compute_units else 4,
            sweep,
        )
    if task.norm_first and task.m > 64:
        return _fitted(task, limits, 128, 256 if limits.kind == "cuda" else 128, 64, 8, 3)
    rows = 64 if sweep or task.m <= 64 else 128
    return _fitted(task, limits, rows, 128, 64, rows // 16, 4, sweep)


# (rows, columns, depth, warps, stages)
_FOR_DECODING = (
    (16, 16, 256, 4, 5), (16, 32, 256, 4, 3), (16, 32, 256, 4, 4), (16, 32, 256, 4, 6), (16, 32, 512, 4, 4),
    (16, 64, 128, 4, 6), (16, 64, 256, 4, 3), (16, 64, 256, 4, 4), (16, 64, 256, 4, 5), (16, 64, 256, 8, 4),
    (16, 64, 512, 4, 3), (16, 128, 128, 8, 4),
)  # fmt: skip
_FOR_MANY_ROWS = (
    (64, 64, 64, 4, 4), (64, 128, 64, 4, 3), (64, 128, 64, 4, 4), (64, 256, 64, 4, 3), (128, 64, 64, 4, 3),
    (128, 128, 32, 4, 5), (128, 128, 64, 4, 3), (128, 128, 64, 8, 3), (128, 256, 64, 8, 3), (128, 256, 64, 8, 4),
    (256, 128, 64, 8, 4),
)  # fmt: skip
_FOR_WHOLE_ROWS = (
    (64, 512, 32, 8, 4),
    (64, 512, 32, 8, 5),
    (64, 512, 64, 8, 3),
    (64, 128, 128, 4, 2),
    (64, 128, 32, 4, 6),
    (32, 128, 64, 4, 4),
)


def candidates(task: GemmTask, limits: Limits) -> list[GemmConfig]:
    found = [default_config(task, limits)]
    for tile in _FOR_DECODING if task.m <= 32 else _FOR_MANY_ROWS:
        found.append(_fitted(task, limits, *tile))
        if task.norm_first and task.m > 32:
            found.append(_fitted(task, limits, *tile, 0, 1))
        if not task.norm_first and task.m > 32 and found[-1].columns < task.ns[0] <= 2 * _WIDEST_ROW:
            found.append(_fitted(task, limits, *tile, 1))
    if not task.norm_first and task.ns[0] <= 512:
        found += [_fitted(task, limits, *tile) for tile in _FOR_WHOLE_ROWS]
    return list(dict.fromkeys(found))


def _plan_norm_first(task: GemmTask, config: GemmConfig, values: dict[str, Any], programs: int) -> Plan[Step]:
    slots, pitches = {slot: slot for slot in task.layouts}, [task.pitches.get(slot, 0) for slot in WEIGHTS]
    steps, scratch = [], {}
    # The product of the two weights could leave float16's range.
    if config.prescale and len(task.ns) == 1 and "norm_weight" in slots and task.dtype != torch.float16:
        scratch["scaled"] = task.layouts["weight0"].copied()
        sizes = {"pitch": pitches[0], "k": task.k, "weight_offset": task.spec.weight_offset, "BLOCK": 1024}
        steps.append(Step("gemm", "scale_weight", slots | {"scaled": "scaled"}, sizes, task.ns[0], 4))
        del slots["norm_weight"]
        slots["weight0"], pitches[0] = "scaled", task.k
    values |= {"input_pitch": task.pitches["input"], "pitches": tuple(pitches), "ns": (*task.ns, 0, 0, 0)[:MAX_WEIGHTS]}
    values["BIASED"] = any(slot in slots for slot in BIASES)
    return Plan([*steps, Step("gemm", task.stage, slots, values, programs, config.warps, config.stages)], scratch)


def plan(task: GemmTask, config: GemmConfig, limits: Limits) -> Plan[Step]:
    check_config(config, limits, ("rows", "columns", "depth"))
    smallest = min(config.rows, config.columns, config.depth)
    require(smallest >= _SMALLEST_TILE, f"rows, columns and depth must be at least {_SMALLEST_TILE}, got {smallest}")
    needed = _shared_bytes(task, config)
    require(
        needed <= limits.shared_memory,
        f"its stages need {needed} bytes of shared memory, and there are {limits.shared_memory}",
    )
    spec, row_tiles = task.spec, divide_up(task.m, config.rows) * task.batch
    tiles = sum(divide_up(n, config.columns) for n in task.ns)
    values: dict[str, Any] = {"m": task.m, "k": task.k, "eps": spec.eps, "weight_offset": spec.weight_offset}
    values |= {
        "EVEN": task.k % config.depth == 0,
        "ROWS": config.rows,
        "COLUMNS": config.columns,
        "DEPTH": config.depth,
    }
    slots = {slot: slot for slot in task.layouts}
    if task.norm_first:
        return _plan_norm_first(task, config, values | {"tiles": tiles}, row_tiles * tiles)

    whole = tiles == 1 or config.sweep
    total, scratch = matrices.sum_buffer(task) if tiles > 1 else ("residual_out", {})
    slots |= {"weight": "weight0", "bias": "bias0", "total": total, "out": "out0"}
    later = []
    if not whole:
        slots = {name: slot for name, slot in slots.items() if name not in ("out", "stats", "norm_weight")}
        norm, norm_slots = matrices.second_pass(task)
        later = [
            step.on(norm_slots) for step in plan_norm.plan(norm, plan_norm.default_config(norm, limits), limits).steps
        ]
    values |= {"pitches": tuple(task.pitches.get(slot, 0) for slot in ("input", "weight0", "residual"))}
    values |= {
        "batch_steps": tuple(
            task.batch_steps.get(slot, 0) for slot in ("input", "weight0", "residual", "bias0", "norm_weight")
        )
    }
    values |= {
        "alpha": spec.alpha,
        "beta": spec.beta,
        "N": task.ns[0],
        "SPAN": config.columns * (tiles if whole else 1),
    }
    step = Step("gemm", task.stage, slots, values, row_tiles * (1 if whole else tiles), config.warps, config.stages)
    return Plan([step, *later], scratch)
