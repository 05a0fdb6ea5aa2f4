"""Plans a norm for the Triton kernels: a pure function of the task and the device's limits."""

import itertools
from dataclasses import dataclass

import torch

from ..._core.errors import require
from ..._core.rows import NormTask
from ..._core.sizes import divide_up
from ..._schema.operands import BROADCAST
from ..plan import Plan, Planner, next_power_of_two
from . import norm_calls, plain_norms
from .form import Form
from .kernel_call import INTEL_LANES, IntelCore, KernelCall, Limits, TileConfig, check_config

_MAX_TILES = 2**31 - 1


@dataclass(frozen=True)
class NormConfig(TileConfig):
    warps: int
    stages: int = 1  # backward: loads run this many steps ahead, less one
    resident: int = 1  # backward: programs per compute unit; with 0, each takes one step
    # 1 saves registers. The backward reads the weight again for each row, and the forward reads the modulation and
    # the tables only after the statistics.
    reload: int = 0


def _rows(tile: int, columns: int) -> int:
    return max(1, min(tile // columns, 128))


def _warps(elements: int, per_thread: int, limits: Limits) -> int:
    return max(1, min(elements // (32 * per_thread), limits.max_warps))


def _has_direct_tables(task: NormTask) -> bool:
    """Whether to read the tables with no staging. Where each head is a row, that takes 1.1x a copy's time, not 1.6x."""
    return task.rope is not None and task.width == task.rope.head_dim


def _has_same_angles(task: NormTask, rows: int) -> bool:
    """Whether each tile of that many rows is heads of one token, and so reads the tables once."""
    return _has_direct_tables(task) and all(side.shape[-2] % rows == 0 for side in task.sides)


def _heads_share_angles(task: NormTask) -> bool:
    """Whether the forward gains by reading its tables once for several rows. Dense ones cost RoPE alone nothing."""
    return task.rope is not None and (task.spec.normalise or not task.rope.dense)


def _one_warp_config(task: NormTask) -> NormConfig | None:
    """Returns a tile of one warp for the heads of one token, if that fits. It takes 1.005x a copy's time, not 1.05x."""
    columns = next_power_of_two(task.widest)
    fits = (
        task.stage == "forward"
        and _heads_share_angles(task)
        and columns <= 512
        and _has_same_angles(task, 512 // columns)
    )
    return NormConfig(512 // columns, columns, 1) if fits else None


def _reads_whole_matrices(task: NormTask, limits: Limits) -> bool:
    return task.rope is not None and task.rope.whole and _has_direct_tables(task) and not limits.intel


def _stages(task: NormTask, limits: Limits, tile: int, resident: int, reload: int, wanted: int) -> int:
    if limits.kind != "cuda":
        return 1
    staged = ["weight"] * reload + ["cos", "sin"] * (not _has_direct_tables(task))
    per_stage = tile * (
        task.bytes_read + sum(task.layouts[name].dtype.itemsize for name in staged if name in task.layouts)
    )
    return min(wanted, 1 + limits.pipelined_bytes // resident // per_stage)


def _per_intel_lane(task: NormTask, core: IntelCore) -> int:
    """Returns the most elements that a lane holds without a spill, as tools/triton_audit.py checks."""
    words = (8 if task.stage == "forward" else 16) * (4 if task.real == torch.float64 else 1)
    # Unaligned elements each have an address of their own. Quantising, and doubles, strain only the smaller registers.
    strained = core.lane_words < 128 and (task.quantised or task.real == torch.float64)
    if task.stage == "forward" and (task.vector == 1 or strained):
        words *= 2
    if task.steps & {"input_scale", "modulation", "blocks"} or task.rope:
        words *= 2
    return max(core.lane_words // words, 2 if task.rope else 1)


def _intel_config(task: NormTask, limits: Limits, core: IntelCore, per_lane: int, fewest_warps: int = 4) -> NormConfig:
    per_warp, padded = INTEL_LANES * per_lane, next_power_of_two(task.widest)
    widest = per_warp * limits.max_warps
    # The forward streams a wider row, and keeps sums and squares beside each piece.
    streamed = task.stage == "forward" and padded > widest
    columns = widest // 4 if streamed else min(padded, widest)
    rows = _rows(min(fewest_warps * per_warp, columns * fewest_warps * INTEL_LANES), columns)
    if task.rope and task.stage == "backward" and task.real == torch.float64 and core.lane_words < 128:
        rows = max(1, rows // 2)  # a pair of doubles in each lane is already too much
    if streamed:
        per_warp = INTEL_LANES * max(2 if task.rope else 1, per_lane // 2)
    warps = min(limits.max_warps, max(fewest_warps, rows * columns // per_warp))
    if task.stage == "forward":
        return NormConfig(rows, columns, warps, reload=int(bool(task.rope) or "modulation" in task.steps))
    return NormConfig(rows, columns, warps, resident=core.threads // warps)


def _elementwise_config(task: NormTask, limits: Limits, tile: int, per_thread: int) -> NormConfig:
    columns = min(next_power_of_two(task.widest), tile)
    rows = _rows(tile, columns)
    warps = _warps(rows * columns, per_thread, limits)
    if not task.summed_grads:  # nothing is gained by keeping a program for more rows
        return NormConfig(rows, columns, warps, resident=0)
    return NormConfig(rows, columns, warps, _stages(task, limits, rows * columns, 4, 0, 3), 4)


def _rotary_config(task: NormTask, limits: Limits, columns: int) -> NormConfig:
    """Returns the configuration for RoPE after a norm. RoPE alone is planned as an elementwise op."""
    per_head = _has_direct_tables(task)
    rows = _rows(1024 if per_head or task.stage == "forward" else 2048, columns)
    if task.stage == "forward":  # few warps, so that a thread's loads of the tables overlap
        return NormConfig(rows, columns, _warps(rows * columns, 16 if per_head else 64, limits))
    warps = _warps(rows * columns, 16, limits)
    at_once, wanted = (16, 3) if per_head else (8, 4) if task.rope and task.rope.dense else (12, 3)
    resident = max(1, at_once // warps)
    return NormConfig(rows, columns, warps, _stages(task, limits, rows * columns, resident, 0, wanted), resident)


def _modulated_config(task: NormTask, limits: Limits, columns: int) -> NormConfig:
    if task.stage == "forward":
        rows = _rows(1024, columns)
        wide = any(task.layouts[name].dtype.itemsize > 2 for name in BROADCAST if name in task.layouts)
        return NormConfig(rows, columns, _warps(rows * columns, 32 if rows == 1 else 16, limits), reload=int(wide))
    rows = _rows(2048, columns)
    resident = 2 if columns <= 4096 else 1
    stages = _stages(task, limits, rows * columns, resident, 0, 4 if columns <= 2048 else 3)
    return NormConfig(rows, columns, _warps(rows * columns, 16, limits), stages, resident)


def _plain_config(task: NormTask, limits: Limits, columns: int) -> NormConfig:
    if task.stage == "forward":
        return NormConfig(*plain_norms.forward_tile(task, columns))
    rows, warps, stages, resident = plain_norms.backward_pipeline(task, columns)
    return NormConfig(rows, columns, warps, _stages(task, limits, rows * columns, resident, 0, stages), resident)


def default_config(task: NormTask, limits: Limits) -> NormConfig:
    """Chooses a configuration. That never depends on the row count, so neither do the bits of a row's result."""
    if limits.intel:
        return _intel_config(task, limits, limits.intel, _per_intel_lane(task, limits.intel))
    if one_warp := _one_warp_config(task):
        return one_warp
    if not task.spec.normalise:
        return _elementwise_config(task, limits, 1024, 8)
    padded = next_power_of_two(task.widest)
    slim = task.real == torch.float32 and limits.kind == "cuda"
    widest = 8192 if slim and task.vector > 1 and (task.stage == "forward" or len(task.summed_grads) <= 3) else 4096
    if task.rope:
        return _rotary_config(task, limits, padded if padded <= widest else 4096)
    if task.steps & {"input_scale", "modulation"} and not task.quantised:
        return _modulated_config(task, limits, padded if padded <= widest else 4096)
    if plain_norms.covers(task, limits):
        return _plain_config(task, limits, padded)
    if task.stage == "forward":
        columns = padded if padded <= (32768 if slim and task.vector > 1 else 8192) else 16384 if slim else 4096
        if task.quantised or task.vector == 1:  # more arithmetic for each byte, so fewer threads to share a reduction
            rows = _rows(2048, columns)
            return NormConfig(
                rows,
                columns,
                _warps(rows * columns, 32 if task.quantised and rows == 1 and not task.spec.center else 64, limits),
            )
        rows = _rows(1024, columns)
        if task.spec.center and columns <= 1024 and slim:  # fewer warps share the sums: 94 us against 135 at width 576
            return NormConfig(rows, columns, 1 if rows == 1 else 2)
        per_thread = 16 if columns <= 8192 or task.bytes_read > 2 or columns < padded else 32
        return NormConfig(rows, columns, max(4, _warps(rows * columns, per_thread, limits)))
    light = len(task.summed_grads) <= 1 and "gate" not in task.layouts
    # In pieces, a LayerNorm that is wider than 8192 takes 1.3 to 1.5 times as long.
    is_bare = task.is_plain_norm and len(task.summed_grads) == 2 and "grad_residual_out" not in task.layouts
    widest = 16384 if (light and task.vector > 1) or (is_bare and task.spec.center) else 8192
    columns = padded if padded <= (widest if slim else 4096) else 4096
    rows, reload = _rows(4096, columns), int(columns > 8192)
    warps = _warps(rows * columns, 32 if slim and columns != 4096 else 16, limits)
    resident = 1 if limits.kind == "cuda" and columns >= padded and task.vector > 1 else 2
    wanted = 4 if columns <= 4096 and "gate" not in task.layouts else 3
    if slim and light and columns == 16384 and task.bytes_read == 4:  # few warps have room for the weight too
        warps, reload, wanted = 8, 0, 3 + (task.width == columns)
    if slim and light and columns == 4096 and task.width * task.dtype.itemsize <= 5120:
        resident, wanted = 2, 3  # one such row leaves too few bytes in flight: 1.06x the floor against 1.17x
    stages = _stages(task, limits, rows * columns, resident, reload, wanted)
    return NormConfig(rows, columns, warps, stages, resident, reload)


def candidates(task: NormTask, limits: Limits) -> list[NormConfig]:
    if core := limits.intel:
        most = _per_intel_lane(task, core)  # a call with few steps may have room for twice that
        shapes = itertools.product((most, max(1, most // 2), most * 2), (2, 4, 8))
        return [_intel_config(task, limits, core, *shape) for shape in shapes]
    found, padded = [default_config(task, limits)], next_power_of_two(task.widest)
    if not task.spec.normalise:
        found += [_elementwise_config(task, limits, *shape) for shape in itertools.product((1024, 2048, 4096), (8, 16))]
        return list(dict.fromkeys(found))
    if task.stage == "forward":
        for tile, per_thread in itertools.product((1024, 2048, 4096), (16, 32, 64)):
            columns = padded if padded <= 32768 else tile * 4
            rows = _rows(tile, columns)
            found.append(NormConfig(rows, columns, _warps(rows * columns, per_thread, limits)))
        return list(dict.fromkeys(found))
    for (tile, resident), per_thread, wanted in itertools.product(
        ((2048, 2), (4096, 1), (2048, 4), (4096, 2)), (16, 32), (3, 4)
    ):
        columns = padded if padded <= 16384 else tile * 2
        rows, reload = _rows(tile, columns), int(columns > 8192)
        stages = _stages(task, limits, rows * columns, resident, reload, wanted)
        found.append(NormConfig(rows, columns, _warps(rows * columns, per_thread, limits), stages, resident, reload))
    return list(dict.fromkeys(found))


def plan(task: NormTask, config: NormConfig, limits: Limits) -> Plan[KernelCall]:
    check_config(config, limits, config.stages, warps=config.warps)
    least = int(task.op not in ("glu", "scaled_add", "qk_norm_rope") or bool(task.summed_grads))
    require(least <= config.resident <= 64, f"resident must be from {least} to 64, got {config.resident}")
    require(config.columns > 1 or not task.rope, "columns must be at least 2, to hold a pair")
    require(
        divide_up(task.rows, config.rows) * task.groups <= _MAX_TILES, f"it takes at most {_MAX_TILES} tiles of rows"
    )
    form = Form(config.rows, config.columns, RELOAD=bool(config.reload))
    if plain_norms.covers(task, limits):
        form = plain_norms.fitted(form, task, config.warps)
    if task.stage == "forward":
        one_turn = _heads_share_angles(task) and not config.reload and _has_same_angles(task, config.rows)
        form = form._replace(SAME_ANGLES=one_turn, WHOLE_MATRICES=_reads_whole_matrices(task, limits))
        return norm_calls.forward(task, form._replace(NATIVE_FP8=limits.native_fp8), config.warps)
    form = form._replace(STAGES=config.stages, DIRECT_TABLES=config.stages > 1 and _has_direct_tables(task))
    return norm_calls.backward(task, form, config.warps, limits.compute_units * config.resident, limits)


PLANNER = Planner(lambda task, limits, settings: default_config(task, limits), candidates, plan)
