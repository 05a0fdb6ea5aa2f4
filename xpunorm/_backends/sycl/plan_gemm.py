"""Plans a fused GEMM: a pure function from a task and a device's limits to kernels and geometry."""

import ctypes
from dataclasses import dataclass

from ..._build import catalog
from ..._build.catalog import GemmShape
from ..._core import matrices
from ..._core.dtypes import dtype_name
from ..._core.errors import Unsupported, require
from ..._core.layout import Layout
from ..._core.matrices import GemmTask
from ..._core.sizes import divide_up
from ..._schema.abi import CHUNK, ENGINE_DEPTH
from ..plan import Config, Plan, Planner
from . import plan_norm
from .kernel_call import KernelCall, type_constants
from .limits import Limits

# Intel's 2D block loads are silently wrong unless the address is a multiple of this, and a row is as long.
_BLOCK_LOAD_BYTES = 64
_DECODING_ROWS = 16


@dataclass(frozen=True)
class GemmConfig(Config):
    matrix: int  # 1 uses the matrix engine, where the operands allow it
    rows: int  # with `columns` and `depth`, one of the built tiles
    columns: int
    depth: int
    prefetch: int  # stages ahead
    resident: int = 0  # NVIDIA: caps the registers, so that this many work-groups fit on a multiprocessor


def engine_can_run(task: GemmTask, limits: Limits) -> bool:
    if dtype_name(task.dtype) not in limits.matrix_types or any(size % ENGINE_DEPTH for size in (task.k, *task.ns)):
        return False
    if limits.kind == "intel" and task.k * task.dtype.itemsize < _BLOCK_LOAD_BYTES:
        return False
    # A pitch below the width, as an expanded weight has, is no valid surface for a block load.
    weights = [each.weight for each in task.products]
    return all(task.is_aligned(name, _BLOCK_LOAD_BYTES) and task.k <= task.pitches[name] < 2**23 for name in weights)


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
    def cost(shape: GemmShape) -> tuple[int, ...]:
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


def _fields(task: GemmTask, tiles: int) -> dict[str, float]:
    fields: dict[str, float] = {"m": task.m, "k": task.k, "tiles": tiles}
    # Through c_float, which makes infinity of a number that is too large for it.
    fields |= {
        name: ctypes.c_float(getattr(task.spec, name)).value for name in ("eps", "weight_offset", "alpha", "beta")
    }
    fields |= {f"{name}_pitch": task.pitches.get(name, 0) for name in ("input", "residual")}
    fields |= {f"{name}_batch": task.batch_steps.get(name, 0) for name in ("input", "residual", "norm_weight")}
    fields |= {"weight_batch": task.batch_steps["weight0"], "bias_batch": task.batch_steps.get("bias0", 0)}
    for index, (n, product) in enumerate(zip(task.ns, task.products, strict=True)):
        fields |= {f"n{index}": n, f"pitch{index}": task.pitches[product.weight]}
    return fields


def plan(task: GemmTask, config: GemmConfig, limits: Limits) -> Plan[KernelCall]:
    shape = _shape_of(task, config, limits)
    tiles = sum(divide_up(n, shape.columns) for n in task.ns)
    norm_last = not task.norm_first and tiles == 1
    tensors = {name: name for name in task.layouts}
    scratch: dict[str, Layout] = {}
    later = []
    if not task.norm_first and not norm_last:
        tensors = {name: name for name in tensors if name not in ("residual_out", "stats", "norm_weight")}
        tensors["out0"], scratch = matrices.sum_buffer(task)
        norm, norm_tensors = matrices.second_pass(task)
        later = [call.on(norm_tensors) for call in plan_norm.PLANNER.plan(norm, limits, {}).calls]

    layouts = task.layouts | scratch
    types = {pointer: layouts[name].dtype for pointer, name in tensors.items()}
    if task.biased:  # the kernel reads every bias as bias0's type
        types["bias0"] = task.dtype
    aligned = task.k % CHUNK == 0 and all(map(task.is_aligned, ("input", *(each.weight for each in task.products))))
    options = {"norm_first": task.norm_first, "norm_last": norm_last, "aligned": aligned, "prefetch": config.prefetch}
    call = KernelCall(
        catalog.gemm(shape, dtype_name(task.dtype), limits.target),
        limits.target,
        type_constants(types) | options,
        _fields(task, tiles),
        groups=tiles * divide_up(task.m, shape.rows) * task.batch,
        group_size=shape.across * shape.splits * limits.sub_group,
        resident=config.resident,
        tensors=tensors,
    )
    return Plan([call, *later], scratch)


PLANNER = Planner(default_config, candidates, plan)
