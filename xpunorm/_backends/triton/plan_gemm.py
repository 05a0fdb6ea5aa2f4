"""Plans a fused GEMM for the Triton kernels: a pure function of the task and the device's limits."""

from dataclasses import dataclass, replace

import torch

from ..._core import matrices
from ..._core.errors import require
from ..._core.matrices import GemmTask
from ..._core.sizes import divide_up
from ..._schema.operands import MAX_WEIGHTS, PRODUCTS
from ..plan import Plan, Planner, next_power_of_two
from . import plan_norm
from .kernel_call import Descriptor, IntelCore, KernelCall, Limits, TileConfig, check_config

_SMALLEST_TILE = 16  # what tl.dot needs in each dimension
_EPILOGUE_BYTES = 8192  # of shared memory, kept free of the stages
_WIDEST_ROW = 1024  # that a program normalises itself, unless a configuration says otherwise


@dataclass(frozen=True)
class GemmConfig(TileConfig):
    depth: int
    warps: int
    stages: int
    sweep: int = 0  # linear_rms_norm: 1 has a program take every tile of its rows, so one kernel does it all
    prescale: int = 0  # rms_norm_linear: 1 first makes a copy of the weight times the norm's weight
    descriptors: int = 0  # 1 loads the tiles through tensor descriptors, where the device and the operands allow it


def _can_describe(task: GemmTask, limits: Limits) -> bool:
    fits = limits.descriptors and task.batch == len(task.ns) == 1
    return fits and all(
        task.layouts[name].dtype.itemsize == 2 and task.is_aligned(name) and task.k <= task.pitches[name] < 2**31
        for name in ("input", "weight0")
    )


def _shared_bytes(task: GemmTask, config: GemmConfig) -> int:
    """Small tiles do not use the asynchronous matrix instructions, and hold one stage fewer."""
    twice = task.norm_first and (config.prescale or "norm_weight" not in task.layouts) and not config.descriptors
    loads = 2 if twice else 1
    per_step = loads * config.rows * task.layouts["input"].dtype.itemsize + config.columns * task.dtype.itemsize
    return per_step * config.depth * max(1, config.stages - (config.rows < 64))


def _fitted(task: GemmTask, limits: Limits, config: GemmConfig) -> GemmConfig:
    """Cut down to the problem, and to the device's shared memory."""
    config = replace(
        config,
        columns=min(config.columns, max(_SMALLEST_TILE, next_power_of_two(max(task.ns)))),
        depth=min(config.depth, max(_SMALLEST_TILE, next_power_of_two(task.k))),
        stages=config.stages if limits.kind == "cuda" else min(config.stages, 2),
        descriptors=int(config.descriptors and _can_describe(task, limits)),
    )
    while _shared_bytes(task, config) > limits.shared_memory - _EPILOGUE_BYTES:
        if config.stages <= 2 and config.depth > _SMALLEST_TILE:
            config = replace(config, depth=config.depth // 2)
        elif config.stages > 1:
            config = replace(config, stages=config.stages - 1)
        else:
            break
    return config


_Tiles = tuple[tuple[int, int, int, int], ...]  # (rows, columns, depth, warps)


def _intel_tiles(task: GemmTask, core: IntelCore) -> list[GemmConfig]:
    """The first is the default, which tools/triton_audit.py holds to no spills."""
    few: _Tiles
    many: _Tiles
    last = not task.norm_first  # a norm after the product needs registers beside the accumulators
    if core.multiplies and task.dtype.itemsize == 2:
        few = ((16, 64, 32, 8) if last else (16, 64, 64, 8), (16, 128, 64, 8), (16, 64, 128, 16))
        many = ((64 if last else 128, 128, 32, 32), (64, 128, 32, 16), (128, 128, 32, 32))
    elif core.lane_words >= 128:
        few, many = ((16, 32, 16, 16), (16, 64, 16, 16)), ((64, 64, 16, 32), (32, 64, 16, 32))
    else:
        few = many = ((16, 32, 16 if last else 32, 32), (16, 32, 16, 16), (32, 32, 16, 32))
    return [GemmConfig(*tile, stages=1) for tile in (few if task.m <= 16 else many)]


def _preferred(task: GemmTask, limits: Limits) -> GemmConfig:
    sweep = int(not task.norm_first and task.ns[0] <= _WIDEST_ROW)
    if limits.intel:
        return replace(_intel_tiles(task, limits.intel)[0], sweep=sweep)
    if task.dtype.itemsize == 4:  # without the matrix engine, large tiles only spill
        return GemmConfig(16 if task.m <= 16 else 64, 64, 32, 4, 3, sweep)
    if task.m <= 16:
        columns = 128 if sweep else 64 if sum(task.ns) >= 32 * limits.compute_units else 32
        stages = 3 if sum(task.ns) > 128 * limits.compute_units else 4
        return GemmConfig(16, columns, 128 if sweep else 256, 4, stages, sweep)
    if task.norm_first and task.m > 64:
        if _can_describe(task, limits):  # two fit on a multiprocessor, and one multiplies while the other squares
            return GemmConfig(64, 256, 64, 4, 3, descriptors=1)
        return GemmConfig(128, 256 if limits.kind == "cuda" else 128, 64, 8, 3)
    rows = 64 if sweep or task.m <= 64 else 128
    return GemmConfig(rows, 128, 64, rows // 16, 4, sweep, descriptors=int(task.m > 64))


def default_config(task: GemmTask, limits: Limits) -> GemmConfig:
    return _fitted(task, limits, _preferred(task, limits))


# (rows, columns, depth, warps, stages)
_FOR_DECODING = (
    (16, 16, 256, 4, 5), (16, 32, 256, 4, 3), (16, 32, 256, 4, 4), (16, 32, 256, 4, 6), (16, 32, 512, 4, 4),
    (16, 64, 128, 4, 6), (16, 64, 256, 4, 3), (16, 64, 256, 4, 4), (16, 64, 256, 4, 5), (16, 64, 256, 8, 4),
    (16, 64, 512, 4, 3), (16, 128, 128, 8, 4),
)  # fmt: skip
_FOR_MANY_ROWS = (
    (64, 64, 64, 4, 4), (64, 128, 64, 4, 3), (64, 128, 64, 4, 4), (64, 128, 64, 8, 3), (64, 256, 64, 4, 3),
    (128, 64, 64, 4, 3), (128, 128, 32, 4, 5), (128, 128, 64, 4, 3), (128, 128, 64, 8, 3), (128, 256, 64, 8, 3),
    (128, 256, 64, 8, 4), (256, 128, 64, 8, 4),
)  # fmt: skip
_FOR_WHOLE_ROWS = (
    (64, 512, 32, 8, 4), (64, 512, 32, 8, 5), (64, 512, 64, 8, 3), (64, 128, 128, 4, 2), (64, 128, 32, 4, 6),
    (32, 128, 64, 4, 4),
)  # fmt: skip


def candidates(task: GemmTask, limits: Limits) -> list[GemmConfig]:
    found = [GemmConfig(*tile) for tile in (_FOR_DECODING if task.m <= 32 else _FOR_MANY_ROWS)]
    if limits.intel:
        found = _intel_tiles(task, limits.intel)
    if task.m > 32 and task.norm_first:
        found += [replace(config, prescale=1) for config in found]
    elif task.m > 32:
        found += [replace(config, sweep=1) for config in found if config.columns < task.ns[0] <= 2 * _WIDEST_ROW]
    if not task.norm_first and task.ns[0] <= 512 and not limits.intel:
        found += [GemmConfig(*tile) for tile in _FOR_WHOLE_ROWS]
    # Making descriptors costs host time, which the tuner does not see and which decides decoding.
    found = [replace(config, descriptors=int(task.m > 32)) for config in found]
    return list(dict.fromkeys(_fitted(task, limits, config) for config in (_preferred(task, limits), *found)))


def _gemm_call(
    task: GemmTask,
    config: GemmConfig,
    tensors: dict[str, str],
    values: dict[str, object],
    programs: int,
    weight_pitch: int,
) -> KernelCall:
    descriptors = {}
    if config.descriptors:
        tensors = tensors | {"input_tiles": "input", "weight_tiles": tensors["weight0"]}
        descriptors = {
            "input_tiles": Descriptor((task.m, task.k), (task.pitches["input"], 1), (config.rows, config.depth)),
            "weight_tiles": Descriptor((task.ns[0], task.k), (weight_pitch, 1), (config.columns, config.depth)),
        }
    return KernelCall("gemm", task.spec.op, tensors, values, programs, config.warps, config.stages, descriptors)


def _scales_in_bfloat16(task: GemmTask, config: GemmConfig, limits: Limits) -> bool:
    """That product rounds once too, in a quarter of the instructions; the interpreter cannot take it.

    The compiler then has each warp scale the rows that it multiplies. In a small tile all warps have
    the same rows, and it took 30 us against 21.
    """
    dtypes = {layout.dtype for name, layout in task.layouts.items() if name in ("input", "norm_weight", "weight0")}
    return dtypes == {torch.bfloat16} and not task.spec.weight_offset and config.rows >= 64 and limits.kind != "cpu"


def _plan_norm_first(
    task: GemmTask, config: GemmConfig, limits: Limits, values: dict[str, object], programs: int
) -> Plan[KernelCall]:
    tensors, pitches = {name: name for name in task.layouts}, [task.pitches.get(each.weight, 0) for each in PRODUCTS]
    calls, scratch = [], {}
    # The product of the two weights could leave float16's range, and the copy's rows must stay aligned.
    scalable = len(task.ns) == 1 and task.dtype != torch.float16 and not (config.descriptors and task.k % 8)
    if config.prescale and scalable and "norm_weight" in tensors:
        scratch["scaled"] = task.layouts["weight0"].copied()
        sizes: dict[str, object] = {
            "pitch": pitches[0],
            "k": task.k,
            "weight_offset": task.spec.weight_offset,
            "BLOCK": 1024,
        }
        calls.append(KernelCall("gemm", "scale_weight", tensors | {"scaled": "scaled"}, sizes, task.ns[0], 4))
        del tensors["norm_weight"]
        tensors["weight0"], pitches[0] = "scaled", task.k
    values |= {"input_pitch": task.pitches["input"], "pitches": tuple(pitches), "ns": (*task.ns, 0, 0, 0)[:MAX_WEIGHTS]}
    values |= {"BIASED": task.biased, "NARROW": _scales_in_bfloat16(task, config, limits)}
    return Plan([*calls, _gemm_call(task, config, tensors, values, programs, pitches[0])], scratch)


def plan(task: GemmTask, config: GemmConfig, limits: Limits) -> Plan[KernelCall]:
    check_config(config, limits, config.stages, depth=config.depth, warps=config.warps)
    smallest = min(config.rows, config.columns, config.depth)
    require(smallest >= _SMALLEST_TILE, f"rows, columns and depth must be at least {_SMALLEST_TILE}, got {smallest}")
    if not _can_describe(task, limits):  # an entry does not know this call's alignment
        config = replace(config, descriptors=0)
    needed = _shared_bytes(task, config)
    require(
        needed <= limits.shared_memory,
        f"its stages need {needed} bytes of shared memory, and there are {limits.shared_memory}",
    )
    spec, row_tiles = task.spec, divide_up(task.m, config.rows) * task.batch
    tiles = sum(divide_up(n, config.columns) for n in task.ns)
    values: dict[str, object] = {"m": task.m, "k": task.k, "eps": spec.eps, "weight_offset": spec.weight_offset}
    values |= {
        "EVEN": task.k % config.depth == 0,
        "ROWS": config.rows,
        "COLUMNS": config.columns,
        "DEPTH": config.depth,
    }
    tensors = {name: name for name in task.layouts}
    if task.norm_first:
        return _plan_norm_first(task, config, limits, values | {"tiles": tiles}, row_tiles * tiles)

    whole = tiles == 1 or config.sweep
    total, scratch = matrices.sum_buffer(task) if tiles > 1 else ("residual_out", {})
    tensors |= {"weight": "weight0", "bias": "bias0", "total": total, "out": "out0"}
    later = []
    if not whole:
        tensors = {pointer: name for pointer, name in tensors.items() if pointer not in ("out", "stats", "norm_weight")}
        norm, norm_tensors = matrices.second_pass(task)
        later = [call.on(norm_tensors) for call in plan_norm.PLANNER.plan(norm, limits, {}).calls]
    values |= {"pitches": tuple(task.pitches.get(name, 0) for name in ("input", "weight0", "residual"))}
    values |= {
        "batch_steps": tuple(
            task.batch_steps.get(name, 0) for name in ("input", "weight0", "residual", "bias0", "norm_weight")
        )
    }
    values |= {
        "alpha": None if spec.alpha == 1 else spec.alpha,
        "beta": None if spec.beta == 1 else spec.beta,
        "N": task.ns[0],
        "SPAN": config.columns * (tiles if whole else 1),
    }
    call = _gemm_call(task, config, tensors, values, row_tiles * (1 if whole else tiles), task.pitches["weight0"])
    return Plan([call, *later], scratch)


PLANNER = Planner(default_config, candidates, plan)
