"""Plans a fused GEMM: a pure function from a task and a device's limits to kernels and geometry."""

from dataclasses import dataclass
from typing import Any

from ..._build import abi, catalog
from ..._build.catalog import GemmShape
from ..._spec import BIASES, WEIGHTS, Layout
from .. import matrices
from ..base import Unsupported
from ..matrices import GemmTask
from ..plan import Plan, divide_up, require
from . import plan_norm
from .limits import Limits
from .step import Step, type_constants

_CHUNK = 8  # kChunk in operands.hpp
_ENGINE_DEPTH = 16  # kK in matrix_tile.hpp, and a multiple of every kN
_BLOCK_LOAD_BYTES = 64  # Intel's 2D block loads are silently wrong from any other address
_DECODING_ROWS = 16


@dataclass(frozen=True)
class GemmConfig:
    matrix: int  # 1 uses the matrix engine, where the operands allow it
    rows: int  # with `columns` and `depth`, one of the built tiles
    columns: int
    depth: int
    prefetch: int  # stages ahead
    resident: int = 0  # NVIDIA: caps the registers, so that this many work-groups fit on a multiprocessor


def _element(task: GemmTask) -> str:
    return str(task.dtype).removeprefix("torch.")


def engine_can_run(task: GemmTask, limits: Limits) -> bool:
    if _element(task) not in limits.matrix_types or any(size % _ENGINE_DEPTH for size in (task.k, *task.ns)):
        return False
    # A pitch below the width, as an expanded weight has, is no valid surface for a block load.
    return all(
        task.is_aligned(w, _BLOCK_LOAD_BYTES) and task.k <= task.pitches[w] < 2**23 for w in WEIGHTS[: len(task.ns)]
    )


def _shapes(limits: Limits) -> list[GemmShape]:
    return [
        shape
        for shape in catalog.GEMM_SHAPES[limits.target]
        if shape.across * shape.splits * limits.sub_group <= limits.max_group
        and shape.local_bytes(limits.target) <= limits.local_memory
    ]


def _usable_shapes(task: GemmTask, limits: Limits) -> list[GemmShape]:
    shapes = [shape for shape in _shapes(limits) if not shape.matrix or engine_can_run(task, limits)]
    if not shapes:
        raise Unsupported(f"no GEMM kernel fits in work-groups of {limits.max_group}")
    return shapes


def default_config(task: GemmTask, limits: Limits) -> GemmConfig:
    def cost(shape: GemmShape) -> tuple[Any, ...]:
        if not task.norm_first and shape.columns >= task.ns[0] and shape.rows > 1:
            return (0, not shape.matrix, shape.columns)  # one kernel does it all
        if task.m == 1 and shape.rows == 1:
            return (1, shape.columns)
        for_decoding = shape.splits > 1 or shape.depth_lanes > 1
        return (2, not shape.matrix, for_decoding != (task.m <= _DECODING_ROWS), -shape.rows, shape.columns)

    shape = min(_usable_shapes(task, limits), key=cost)
    return GemmConfig(
        int(shape.matrix), shape.rows, shape.columns, shape.depth, int(limits.kind == "intel" and shape.rows > 1)
    )


def candidates(task: GemmTask, limits: Limits) -> list[GemmConfig]:
    shapes = _usable_shapes(task, limits)
    if any(shape.matrix for shape in shapes):
        shapes = [shape for shape in shapes if shape.matrix or shape.rows == 1]
    few = task.m <= _DECODING_ROWS
    shapes = [s for s in shapes if (s.rows > 1 or task.m == 1) and (few or s.splits == 1)]
    return [
        GemmConfig(int(s.matrix), s.rows, s.columns, s.depth, ahead, resident)
        for s in shapes
        for ahead in (0, 1)
        for resident in {0, 24 // (s.across * s.splits) if few and s.matrix and limits.kind == "nvidia" else 0}
    ]


def _shape_of(task: GemmTask, config: GemmConfig, limits: Limits) -> GemmShape:
    built = {(int(shape.matrix), shape.rows, shape.columns, shape.depth): shape for shape in _shapes(limits)}
    chosen = (config.matrix, config.rows, config.columns, config.depth)
    require(chosen in built, f"(matrix, rows, columns, depth) must be one of {list(built)}, got {chosen}")
    require(config.prefetch <= 8, f"prefetch must be at most 8, got {config.prefetch}")
    require(config.resident <= 8, f"resident must be at most 8, got {config.resident}")
    if config.matrix and not engine_can_run(task, limits):  # an entry does not know this call's alignment
        return _shape_of(task, default_config(task, limits), limits)
    return built[chosen]


def plan(task: GemmTask, config: GemmConfig, limits: Limits) -> Plan[Step]:
    shape, spec = _shape_of(task, config, limits), task.spec
    tiles = sum(divide_up(n, shape.columns) for n in task.ns)
    norm_last = not task.norm_first and tiles == 1
    slots = {name: name for name in abi.pointers(abi.GemmArgs) if name in task.layouts}
    scratch: dict[str, Layout] = {}
    later = []
    if not task.norm_first and not norm_last:
        slots = {name: name for name in slots if name not in ("residual_out", "stats", "norm_weight")}
        slots["out0"], scratch = matrices.sum_buffer(task)
        norm, norm_slots = matrices.second_pass(task)
        later = [
            step.on(norm_slots) for step in plan_norm.plan(norm, plan_norm.default_config(norm, limits), limits).steps
        ]

    layouts = task.layouts | scratch
    types = {name: layouts[slot].dtype for name, slot in slots.items()}
    if any(slot in layouts for slot in BIASES):  # the kernel reads every bias as bias0's type
        types["bias0"] = task.dtype
    aligned = task.k % _CHUNK == 0 and all(task.is_aligned(slot) for slot in ("input", *WEIGHTS[: len(task.ns)]))
    options = {"norm_first": task.norm_first, "norm_last": norm_last, "aligned": aligned, "prefetch": config.prefetch}
    fields: dict[str, Any] = {"m": task.m, "k": task.k, "tiles": tiles}
    fields |= {name: getattr(spec, name) for name in ("eps", "weight_offset", "alpha", "beta")}
    fields |= {f"{slot}_pitch": task.pitches.get(slot, 0) for slot in ("input", "residual")}
    fields |= {
        f"{slot.rstrip('0')}_batch": task.batch_steps.get(slot, 0)
        for slot in ("input", "residual", "norm_weight", "weight0", "bias0")
    }
    for index, n in enumerate(task.ns):
        fields |= {f"n{index}": n, f"pitch{index}": task.pitches[WEIGHTS[index]]}
    group_size = shape.across * shape.splits * limits.sub_group
    step = Step(
        catalog.gemm(shape, _element(task), limits.target),
        limits.target,
        type_constants(types) | options,
        fields,
        groups=tiles * divide_up(task.m, shape.rows) * task.batch,
        group_size=group_size,
        resident=config.resident,
        slots=slots,
    )
    return Plan([step, *later], scratch)
