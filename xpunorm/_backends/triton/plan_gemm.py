"""Plans a fused GEMM for the Triton kernels: a pure function of the task and the device's limits."""

import itertools
from dataclasses import replace

from ..._core.errors import require
from ..._core.matrices import GemmTask
from ..plan import Plan, Planner, next_power_of_two
from . import gemm_calls
from .gemm_calls import GemmConfig
from .kernel_call import INTEL_LANES, IntelCore, KernelCall, Limits, check_config

_SMALLEST_TILE = 16  # what tl.dot needs in each dimension
_SHORT_TILE = 4  # the fewest rows of a tile, where tl.dot pads them itself
_EPILOGUE_BYTES = 8192  # of shared memory, kept free of the stages
_WIDEST_ROW = 1024  # that a program normalises itself, unless a configuration says otherwise


def _can_describe(task: GemmTask, limits: Limits) -> bool:
    fits = limits.descriptors and task.batch == len(task.ns) == 1 and not task.quantised and not task.adds
    return fits and all(
        task.layouts[name].dtype.itemsize == 2 and task.is_aligned(name) and task.k <= task.pitches[name] < 2**31
        for name in ("input", "weight0")
    )


def _shared_bytes(task: GemmTask, config: GemmConfig) -> int:
    """Returns the shared memory that the stages need. Small tiles multiply synchronously, and hold one stage fewer."""
    twice = (
        task.spec.input_norm and (config.prescale or "input_norm_weight" not in task.layouts) and not config.descriptors
    )
    loads = 2 if twice else 1
    if config.rows == 1:
        return 0
    added = task.layouts["input_residual"].dtype.itemsize if "input_residual" in task.layouts else 0
    weights = config.columns * (2 if task.spec.glu else 1)
    per_step = config.rows * (loads * task.layouts["input"].dtype.itemsize + added) + weights * task.format.itemsize
    converted = weights * task.dtype.itemsize * task.quantised
    return (per_step * max(1, config.stages - (config.rows < 64)) + converted) * config.depth


def _can_take_one_row(task: GemmTask) -> bool:
    """Whether the kernel for one row, which uses plain arithmetic and has `rows` 1, can run the task."""
    return not task.spec.output_norm and task.aligned


def _can_hold_one_row(task: GemmTask, core: IntelCore) -> bool:
    """Whether that kernel fits an Intel GPU's registers. The smaller ones cannot hold a quantised weight's inputs."""
    return _can_take_one_row(task) and (core.lane_words >= 128 or not task.quantised)


def _one_row(task: GemmTask, columns: int, warps: int, lanes: int = 32) -> GemmConfig:
    """Returns a configuration in which each thread reads 16 bytes of each column. `columns` counts both gate and up."""
    return GemmConfig(1, columns // (2 if task.spec.glu else 1), warps * lanes * task.format.per_access, warps, 1)


def fuses_by_rule(task: GemmTask, limits: Limits) -> bool:
    """Whether to fuse where no table has an entry: on few rows, on a GPU, unless a norm follows the product.

    Nothing has been timed on Intel's, so their matrix engine waits for tuning.
    """
    if limits.kind == "cpu" or not _can_take_one_row(task):
        return False
    if limits.intel:
        return task.m == 1 and _can_hold_one_row(task, limits.intel)
    return task.m <= (16 if limits.kind == "cuda" and task.dtype.itemsize == 2 else 4)


def _fitted(task: GemmTask, limits: Limits, config: GemmConfig) -> GemmConfig:
    """Cuts a configuration down to the problem, and to the device's shared memory."""
    config = replace(
        config,
        columns=min(config.columns, max(_SMALLEST_TILE, next_power_of_two(max(task.ns)))),
        depth=min(config.depth, max(_SMALLEST_TILE, task.format.per_access, next_power_of_two(task.k))),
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
    """Returns the tiles for an Intel GPU. The first is the default, which tools/triton_audit.py holds to no spills."""
    few: _Tiles
    many: _Tiles
    last = task.spec.output_norm  # a norm after the product needs registers beside the accumulators
    if core.multiplies and task.dtype.itemsize == 2:
        few = ((16, 64, 32, 8) if last else (16, 64, 64, 8), (16, 128, 64, 8), (16, 64, 128, 16))
        many = ((64 if last else 128, 128, 32, 32), (64, 128, 32, 16), (128, 128, 32, 32))
    elif core.lane_words >= 128:
        few, many = ((16, 32, 16, 16), (16, 64, 16, 16)), ((64, 64, 16, 32), (32, 64, 16, 32))
    else:
        few = many = ((16, 32, 16 if last else 32, 32), (16, 32, 16, 16), (32, 32, 16, 32))
    # A second product, converting the weight, or choosing among several weights takes registers.
    if task.steps or task.adds or (len(task.ns) > 3 and not task.spec.input_norm):
        depth = 32 if core.multiplies and task.dtype.itemsize == 2 else 16
        few = many = ((16, 32, depth, 16) if core.lane_words >= 128 else (16, 16, 16, 16), *few[:1])
    found = [GemmConfig(*tile, stages=1) for tile in (few if task.m <= 16 else many)]
    if task.m > 1 or not _can_hold_one_row(task, core):
        return found
    one = _one_row(task, 2 if task.format.packed else 4, 4, INTEL_LANES)
    return [one if core.lane_words >= 128 else replace(one, warps=16), *found]


def _preferred(task: GemmTask, limits: Limits) -> GemmConfig:
    sweep = int(task.spec.output_norm and task.ns[0] <= _WIDEST_ROW)
    if limits.intel:
        return replace(_intel_tiles(task, limits.intel)[0], sweep=sweep)
    if task.m == 1 and _can_take_one_row(task):
        few = sum(task.ns) < 64 * limits.compute_units
        if task.spec.input_norm:  # more columns spread the work on the input over more weights
            return _one_row(task, 8, 1 + few if task.quantised else 4)
        config = _one_row(task, 4, 1 if not few else 4 if task.quantised and not task.format.packed else 2)
        return replace(config, depth=2 * config.depth) if few and not task.quantised else config
    if task.dtype.itemsize == 4:  # without the matrix engine, large tiles only spill
        return GemmConfig(16 if task.m <= 16 else 64, 64, 32, 4, 3, sweep)
    if task.m <= _SHORT_TILE and task.spec.glu and limits.short_tiles and not task.quantised:
        return GemmConfig(_SHORT_TILE, 16, 128, 2, 3)  # the input's stages are smaller, so more programs fit
    if task.m <= 16:
        columns = 128 if sweep else 64 if sum(task.ns) >= 32 * limits.compute_units else 32
        is_narrow = not (task.spec.input_norm or task.spec.output_norm) and sum(task.ns) <= 16 * limits.compute_units
        columns //= 2 if is_narrow and not task.spec.glu else 1  # so that each multiprocessor has a tile
        stages = 3 if task.spec.glu or sum(task.ns) > 128 * limits.compute_units else 4
        columns //= 2 if task.spec.glu else 1
        return GemmConfig(16, columns, 128 if sweep else 256, 4, stages, sweep)
    if task.steps or task.adds:
        return GemmConfig(64, 64 if task.spec.glu else 128, 64, 4, 3)
    if task.spec.input_norm and task.m > 64:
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
    elif task.m == 1 and _can_take_one_row(task):
        shapes = itertools.product((4, 8, 16) if task.quantised else (2, 4, 8), (1, 2) if task.quantised else (1, 2, 4))
        found = [*(_one_row(task, *shape) for shape in shapes), *([] if task.quantised else found)]
    if task.m > 32 and task.spec.input_norm:
        found += [replace(config, prescale=1) for config in found]
    elif task.m > 32 and task.spec.output_norm:
        found += [replace(config, sweep=1) for config in found if config.columns < task.ns[0] <= 2 * _WIDEST_ROW]
    if task.spec.output_norm and task.ns[0] <= 512 and not limits.intel:
        found += [GemmConfig(*tile) for tile in _FOR_WHOLE_ROWS]
    # Making descriptors costs host time, which the tuner does not see and which decides decoding.
    found = [replace(config, descriptors=int(task.m > 32)) for config in found]
    return list(dict.fromkeys(_fitted(task, limits, config) for config in (_preferred(task, limits), *found)))


def plan(task: GemmTask, config: GemmConfig, limits: Limits) -> Plan[KernelCall]:
    check_config(config, limits, config.stages, depth=config.depth, warps=config.warps)
    is_one_row = config.rows == 1 and not task.spec.output_norm
    if is_one_row and not task.aligned:  # an entry does not know this call's alignment
        config = default_config(task, limits)
    elif is_one_row:
        least = task.format.per_access
        require(config.depth >= least, f"depth must be at least {least}, got {config.depth}")
    else:
        is_short = config.rows >= _SHORT_TILE and not task.spec.output_norm and limits.short_tiles
        smallest = min(_SMALLEST_TILE if is_short else config.rows, config.columns, config.depth)
        require(
            smallest >= _SMALLEST_TILE, f"rows, columns and depth must be at least {_SMALLEST_TILE}, got {smallest}"
        )
    if not _can_describe(task, limits):
        config = replace(config, descriptors=0)
    needed = _shared_bytes(task, config)
    require(
        needed <= limits.shared_memory,
        f"its stages need {needed} bytes of shared memory, and there are {limits.shared_memory}",
    )
    return (gemm_calls.linear_norm if task.spec.output_norm else gemm_calls.norm_linear)(task, config, limits)


PLANNER = Planner(lambda task, limits, settings: default_config(task, limits), candidates, plan)
