"""Plans a fused GEMM: a pure function from a task and a device's limits to kernels and geometry."""

import itertools
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

import torch

from ..._build import catalog
from ..._build.catalog import ENGINE, GENERAL, MANY, PLAIN, GemmImage
from ..._core.dtypes import dtype_name
from ..._core.errors import require
from ..._core.matrices import GemmTask
from ..._core.sizes import divide_up
from ..._schema.abi import CHUNK, ENGINE_DEPTH, SUM_PADDING
from ..plan import Config, Plan, Planner, Settings, is_power_of_two, next_power_of_two
from . import gemm_calls
from .kernel_call import KernelCall
from .limits import Limits

# Intel's 2D block loads are silently wrong unless each row begins at a multiple of this, and is as long.
_BLOCK_LOAD_BYTES = 64
_FRAGMENT_COLUMNS = 16
_PLAIN_ROWS, _ENGINE_ROWS = 4, 16  # the most that a tile for few rows has
_ENGINE_DEPTH_LANES = 4
_NVIDIA_SUB_GROUPS = 64  # that a multiprocessor holds
_RELEASED_TILE = {"rows", "columns", "depth"}  # settings that named a kernel of release 6525e32


@dataclass(frozen=True)
class GemmConfig(Config):
    matrix: int  # 1 uses the matrix engine, where the operands allow it
    tile_rows: int  # of a sub-group
    tile_columns: int
    splits: int = 1  # sub-groups along K
    across: int = 1  # along the columns
    down: int = 0  # along the rows; from 1 on, the loop is that for many rows
    accesses: int = 1  # few rows: to each of its weight's rows, that a lane has in flight
    prefetch: int = 0  # steps ahead
    resident: int = 0  # NVIDIA: caps the registers, so that this many work-groups fit on a multiprocessor


def _images(limits: Limits, loop: str) -> list[GemmImage]:
    return [image for image in catalog.GEMM_IMAGES[limits.target] if image.loop == loop]


def _most_sub_groups(image: GemmImage, limits: Limits) -> int:
    return max(1, min(image.sub_groups, limits.max_group // limits.sub_group))


def _most_accesses(task: GemmTask, image: GemmImage) -> int:
    return 1 if task.quantised else image.accesses


def engine_can_run(task: GemmTask, limits: Limits) -> bool:
    return dtype_name(task.dtype) in limits.matrix_types and task.aligned


def takes_many_rows(task: GemmTask, limits: Limits) -> bool:
    """Whether that loop can. Its operands go to the engine as they are stored."""
    (image,) = _images(limits, MANY)
    if not engine_can_run(task, limits) or task.quantised or task.adds or task.layouts["input"].dtype != task.dtype:
        return False
    if task.norm_first and "norm_weight" in task.layouts and task.dtype == torch.float16:
        return False  # the product of the two weights could leave its range
    if task.k % ENGINE_DEPTH or any(n % _FRAGMENT_COLUMNS for n in task.ns) or task.m < image.rows:
        return False
    if limits.kind == "nvidia":
        return _most_sub_groups(image, limits) == image.sub_groups
    # A pitch below the width, as an expanded tensor has, is no valid surface for a block load.
    pitches = {name: task.pitches[name] for name in ("input", *(each.weight for each in task.products))}
    return all(
        task.is_aligned(name, _BLOCK_LOAD_BYTES) and task.k <= pitch < 2**23 and not pitch % ENGINE_DEPTH
        for name, pitch in pitches.items()
    )


def fuses_by_rule(task: GemmTask, limits: Limits) -> bool:
    """Few rows after a norm, on a GPU. Nothing has been timed on Intel's, so their matrix engine waits for tuning."""
    most = _ENGINE_ROWS if limits.kind == "nvidia" and engine_can_run(task, limits) else _PLAIN_ROWS
    return limits.kind != "cpu" and task.norm_first and task.m <= most and task.aligned


def _step(task: GemmTask, matrix: int, limits: Limits) -> int:
    """The elements along K that one access of a sub-group covers."""
    lanes = _ENGINE_DEPTH_LANES if matrix else limits.sub_group
    return lanes * (max(CHUNK, task.format.per_access) if task.aligned else CHUNK)


def _few_rows(task: GemmTask, limits: Limits, image: GemmImage, columns: int, accesses: int, splits: int) -> GemmConfig:
    """Cut down to the problem. A norm after the product joins the kernel where one work-group can span its row."""
    rows = image.rows
    if image.loop == PLAIN or limits.kind == "nvidia":
        rows = min(rows, next(size for size in (1, 2, 4, 8, _ENGINE_ROWS) if task.m <= size or size == _ENGINE_ROWS))
        rows = max(rows, 8) if image.matrix else rows
    most, steps = _most_sub_groups(image, limits), divide_up(task.k, _step(task, image.matrix, limits))
    spanning = divide_up(task.ns[0], columns)
    spans = not task.norm_first and spanning <= most and task.suits_whole_rows(rows, limits.compute_units)
    across = spanning if spans else 1
    splits += steps % splits > 0 and steps % (splits + 1) == 0  # so that none is idle in the last step
    splits = max(1, min(splits, steps, most // across))
    accesses = min(accesses, _most_accesses(task, image), next_power_of_two(divide_up(steps, splits)))
    splits = divide_up(steps, accesses * divide_up(steps, accesses * splits))  # the fewest that need no more steps
    return GemmConfig(int(image.matrix), rows, columns, splits, across, accesses=accesses)


def _plain_image(task: GemmTask, limits: Limits) -> GemmImage:
    return _images(limits, PLAIN)[task.m > 1] if task.aligned else _images(limits, GENERAL)[0]


def _plain_config(task: GemmTask, limits: Limits) -> GemmConfig:
    image = _plain_image(task, limits)
    if limits.kind == "cpu":
        return _few_rows(task, limits, image, image.columns, 1, 2)
    if limits.kind == "intel":  # where a wider piece leaves registers for fewer columns
        wide = task.format.packed or (image.rows == 1 and (task.quantised or task.format.dtype.itemsize == 4))
        return _few_rows(task, limits, image, max(2, image.columns // (1 + wide)), 1, 8)
    # The more columns, the less of the work on the input falls to each weight; the fewer, the more evenly it spreads.
    if task.format.packed or task.m > 1:
        return _few_rows(task, limits, image, image.columns, 1, 2 if task.m == 1 else 4)
    return _with_resident(_few_rows(task, limits, image, min(image.columns, 4), 1, 2 if task.quantised else 4), 24)


def _with_resident(config: GemmConfig, sub_groups: int) -> GemmConfig:
    """With the registers of so many on a multiprocessor. Left to itself, the assembler puts off reads to save some."""
    return replace(config, resident=max(1, sub_groups // (config.splits * config.across)))


def _engine_config(task: GemmTask, limits: Limits) -> GemmConfig:
    narrow, *_ = images = _images(limits, ENGINE)
    if limits.kind != "nvidia":  # where unpacking leaves registers for fewer columns
        image = narrow if task.quantised else images[-1]
        return _few_rows(task, limits, image, image.columns, 1, 8)
    splits = 4 if sum(task.ns) >= 2 * narrow.columns * limits.compute_units else 8
    return _with_resident(_few_rows(task, limits, narrow, narrow.columns, 2, splits), 16)


def _many_config(task: GemmTask, limits: Limits, across: int | None = None) -> GemmConfig:
    (image,) = _images(limits, MANY)
    if limits.kind == "nvidia":
        return GemmConfig(1, image.rows, image.columns, across=2, down=4, resident=2)
    most, spanning = _most_sub_groups(image, limits), divide_up(max(task.ns), image.columns)
    across = across or (spanning if not task.norm_first and spanning <= most else min(spanning, most, 4))
    return GemmConfig(1, image.rows, image.columns, across=across, down=max(1, min(most // across, 8)), prefetch=3)


def _default(task: GemmTask, limits: Limits, matrix: bool) -> GemmConfig:
    if not (matrix and engine_can_run(task, limits)):
        return _plain_config(task, limits)
    return (_many_config if task.m > _ENGINE_ROWS and takes_many_rows(task, limits) else _engine_config)(task, limits)


def default_config(task: GemmTask, limits: Limits) -> GemmConfig:
    return _default(task, limits, task.m > (1 if limits.kind == "nvidia" else _PLAIN_ROWS))


def migrated(task: GemmTask, limits: Limits, settings: Settings) -> Settings:
    """Of settings for a tile that is gone, only the choice of the engine stands. That choice sets the defaults."""
    if _RELEASED_TILE & settings.keys():
        settings = {name: value for name, value in settings.items() if name == "matrix"}
    if "matrix" not in settings:
        return settings
    return {**asdict(_default(task, limits, bool(settings["matrix"]))), **settings}


def _few_rows_tiles(task: GemmTask, limits: Limits, image: GemmImage) -> Iterator[GemmConfig]:
    for share, accesses, splits in itertools.product(
        (1, 2, 4), (2, 4), (4, 8) if image.matrix else (1, 2, 4) if limits.kind == "nvidia" else (2, 4, 8)
    ):
        config = _few_rows(task, limits, image, image.columns // share, accesses, splits)
        if next((each for each in _images(limits, image.loop) if _holds(each, config, limits)), None) is image:
            yield config


def candidates(task: GemmTask, limits: Limits) -> list[GemmConfig]:
    on_nvidia = limits.kind == "nvidia"
    if task.m > _ENGINE_ROWS and takes_many_rows(task, limits):
        shapes = [_many_config(task, limits, across) for across in (None, 2, 4)]
        return [replace(config, prefetch=ahead) for config in shapes for ahead in range(4)]
    engine = engine_can_run(task, limits) and task.m > 1
    images = _images(limits, ENGINE) if engine else []
    images += [] if engine and (on_nvidia or task.m > _PLAIN_ROWS) else [_plain_image(task, limits)]
    found = [config for image in images for config in _few_rows_tiles(task, limits, image)]
    if on_nvidia:
        return [*found, *(_with_resident(config, count) for config in found for count in (16, 24))]
    return found if limits.kind == "cpu" else [*found, *(replace(config, prefetch=1) for config in found)]


def _holds(image: GemmImage, config: GemmConfig, limits: Limits) -> bool:
    tile = (config.tile_rows, config.tile_columns)
    if image.loop == MANY or (image.matrix and limits.kind != "nvidia"):
        return tile == (image.rows, image.columns)
    least_rows, least_columns = (8, 16) if image.matrix else (1, 2)
    return (
        all(map(is_power_of_two, tile))
        and least_rows <= tile[0] <= image.rows
        and least_columns <= tile[1] <= image.columns
    )


def _image_of(task: GemmTask, config: GemmConfig, limits: Limits) -> GemmImage:
    require(config.matrix in (0, 1), f"matrix must be 0 or 1, got {config.matrix}")
    require(bool(config.matrix) or not config.down, "down must be 0 without the matrix engine")
    images = _images(limits, MANY if config.down else ENGINE if config.matrix else PLAIN if task.aligned else GENERAL)
    fitting = [image for image in images if _holds(image, config, limits)]
    require(
        bool(fitting),
        f"tile_rows x tile_columns must fit one of {', '.join(f'{each.rows}x{each.columns}' for each in images)}, "
        f"got {config.tile_rows}x{config.tile_columns}",
    )
    image, sub_groups = fitting[0], config.splits * config.across * max(config.down, 1)
    most = _most_sub_groups(image, limits)
    require(0 < sub_groups <= most, f"splits * across * down must be from 1 to {most}, got {sub_groups}")
    most = _most_accesses(task, image)
    require(0 < config.accesses <= most, f"accesses must be from 1 to {most}, got {config.accesses}")
    require(config.splits == 1 or not config.down, "splits must be 1 in the loop for many rows")
    fixed = not config.down or limits.kind != "nvidia" or (config.across, config.down) == (2, 4)
    require(fixed, "on an NVIDIA GPU, the loop for many rows has across 2 and down 4")
    require(config.prefetch <= 8, f"prefetch must be at most 8, got {config.prefetch}")
    return image


def _wide_loads(task: GemmTask, config: GemmConfig, limits: Limits) -> int:
    """Of a lane in a step."""
    other_lanes = limits.sub_group // _ENGINE_DEPTH_LANES if config.matrix else 1
    chunks = max(1, task.format.per_access // CHUNK) * (2 if task.adds and "residual" in task.layouts else 1)
    return (config.tile_columns + config.tile_rows * chunks) // other_lanes


def plan(task: GemmTask, config: GemmConfig, limits: Limits) -> Plan[KernelCall]:
    # An entry does not know this call's alignment.
    if (config.matrix and not (takes_many_rows if config.down else engine_can_run)(task, limits)) or not task.aligned:
        config = default_config(task, limits)
    image = _image_of(task, config, limits)
    shape = {"rows": config.tile_rows, "columns": config.tile_columns, "down": max(config.down, 1)}
    shape |= {name: getattr(config, name) for name in ("across", "splits", "accesses", "prefetch")}
    exact = bool(config.down) or task.k % (_step(task, config.matrix, limits) * config.splits * config.accesses) == 0
    sub_groups = config.splits * config.across * shape["down"]
    template = KernelCall(
        catalog.gemm(image, dtype_name(task.dtype), limits.target),
        limits.target,
        shape | {"exact": exact},
        {},
        groups=0,
        group_size=sub_groups * limits.sub_group,
        resident=min(config.resident, _NVIDIA_SUB_GROUPS // sub_groups),
        local_bytes=0
        if config.down
        else 4
        * (
            image.sub_groups * image.rows
            + config.splits * config.tile_rows * (config.across * config.tile_columns + SUM_PADDING)
        ),
        wide_loads=_wide_loads(task, config, limits) if image.loop in (PLAIN, ENGINE) else 0,
    )
    return gemm_calls.gemm(task, template, image.loop == MANY, limits)


PLANNER = Planner(default_config, candidates, plan)
