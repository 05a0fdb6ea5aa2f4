"""Plans a fused GEMM: a pure function from a task and a device's limits to kernels and geometry."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch

from ..._build import catalog
from ..._build.catalog import ENGINE, GENERAL, MANY, PLAIN, QUANTISED, QUANTISED_ENGINE, GemmImage
from ..._core.dtypes import dtype_name
from ..._core.errors import require
from ..._core.matrices import GemmTask
from ..._core.sizes import divide_up
from ..._schema.abi import CHUNK, ENGINE_DEPTH, LINE_PIECES, SUM_PADDING
from ..plan import Plan, Planner, Settings, is_power_of_two, next_power_of_two
from . import gemm_calls
from .configs import GemmConfig
from .kernel_call import KernelCall
from .limits import Limits
from .policy import FewRows, policy_for
from .policy.base import with_resident

_FRAGMENT_COLUMNS = 16  # that one instruction of a matrix engine makes
_ENGINE_ROWS = 16  # the most that a tile for few rows has
_ENGINE_DEPTH_LANES = 4  # on the matrix engine, this many lanes lie along K
_MOST_RESIDENT_SUB_GROUPS = 64  # on one core


def _images(limits: Limits, loop: str) -> list[GemmImage]:
    return [image for image in catalog.GEMM_IMAGES[limits.target] if image.loop == loop]


def _few_rows_images(task: GemmTask, limits: Limits, matrix: int) -> list[GemmImage]:
    """Returns the images for few rows that suit the task, with the matrix engine or without. The smallest is first."""
    if not task.aligned:
        return _images(limits, GENERAL)
    own = _images(limits, QUANTISED_ENGINE if matrix else QUANTISED) if task.quantised else []
    return own or _images(limits, ENGINE if matrix else PLAIN)


def _most_sub_groups(image: GemmImage, limits: Limits) -> int:
    return max(1, min(image.sub_groups, limits.max_group // limits.sub_group))


def _most_accesses(task: GemmTask, image: GemmImage) -> int:
    return 1 if task.quantised else image.accesses


def engine_can_run(task: GemmTask, limits: Limits) -> bool:
    return dtype_name(task.dtype) in limits.matrix_types and task.aligned


def takes_many_rows(task: GemmTask, limits: Limits) -> bool:
    """Whether the loop for many rows can run the task. Its operands go to the matrix engine as they are stored."""
    image = _images(limits, MANY)[0]
    if not engine_can_run(task, limits) or task.quantised or task.adds or task.layouts["input"].dtype != task.dtype:
        return False
    if "input_norm_weight" in task.layouts and task.dtype == torch.float16:
        return False  # the product of the two weights could leave float16's range
    if task.k % ENGINE_DEPTH or any(n % _FRAGMENT_COLUMNS for n in task.ns) or task.m < image.rows:
        return False
    return policy_for(limits).takes_many_rows(task, image, _most_sub_groups(image, limits))


def fuses_by_rule(task: GemmTask, limits: Limits) -> bool:
    """Whether to fuse where no table has an entry: on few and aligned rows, unless a norm follows the product."""
    most = policy_for(limits).most_fused_rows(task, engine_can_run(task, limits))
    return most > 0 and not task.spec.output_norm and task.m <= most and task.aligned


def _access_depth(task: GemmTask, image: GemmImage, limits: Limits) -> int:
    """Returns how many elements along K one access by a whole sub-group covers."""
    pieces = LINE_PIECES if image.quantised else _ENGINE_DEPTH_LANES if image.matrix else limits.sub_group
    return pieces * (max(CHUNK, task.format.per_access) if task.aligned else CHUNK)


def _few_rows(task: GemmTask, limits: Limits, choice: FewRows) -> GemmConfig:
    """Cuts a choice down to the problem. A norm after the product joins the kernel if a work-group spans its row."""
    image, columns, splits, accesses, resident_sub_groups = choice
    rows = image.rows
    if image.loop == PLAIN or image.quantised or policy_for(limits).cuts_engine_tiles:
        rows = min(rows, next(size for size in (1, 2, 4, 8, _ENGINE_ROWS) if task.m <= size or size == _ENGINE_ROWS))
        rows = max(rows, 8) if image.loop == ENGINE else rows
    most, count = _most_sub_groups(image, limits), divide_up(task.k, _access_depth(task, image, limits))
    spanning = divide_up(task.ns[0], columns)
    spans = task.spec.output_norm and spanning <= most and task.suits_whole_rows(rows, limits.compute_units)
    across = divide_up(rows, catalog.SHARED_ROWS) if image.quantised else spanning if spans else 1
    splits += count % splits > 0 and count % (splits + 1) == 0  # so that none is idle in the loop's last iteration
    splits = max(1, min(splits, count, most // across))
    accesses = min(accesses, _most_accesses(task, image), next_power_of_two(divide_up(count, splits)))
    splits = divide_up(count, accesses * divide_up(count, accesses * splits))  # the fewest for as many iterations
    config = GemmConfig(int(image.matrix), rows, columns, splits, across, accesses=accesses)
    return with_resident(config, resident_sub_groups)


def _plain_image(task: GemmTask, limits: Limits) -> GemmImage:
    images = _few_rows_images(task, limits, matrix=0)
    return images[-1] if len(images) > 1 and task.m > 1 else images[0]


def _many_rows(task: GemmTask, limits: Limits, image: GemmImage, across: int | None = None) -> GemmConfig:
    return policy_for(limits).many_rows_config(task, image, _most_sub_groups(image, limits), across)


def default_config(task: GemmTask, limits: Limits, settings: Settings | None = None) -> GemmConfig:
    """Chooses a configuration. The settings `matrix` and `tile_columns` pick the image, and so the other defaults."""
    policy, settings = policy_for(limits), settings or {}
    matrix = settings["matrix"] if "matrix" in settings else task.m > policy.most_plain_rows(task)
    if not (matrix and engine_can_run(task, limits)):
        return _few_rows(task, limits, policy.plain_choice(task, _plain_image(task, limits)))
    if task.m > _ENGINE_ROWS and takes_many_rows(task, limits):
        images = _images(limits, MANY)
        named = (image for image in images if image.columns == settings.get("tile_columns"))
        return _many_rows(task, limits, next(named, None) or policy.many_rows_image(task, images))
    return _few_rows(task, limits, policy.engine_choice(task, _few_rows_images(task, limits, matrix=1)))


def _few_rows_tiles(task: GemmTask, limits: Limits, image: GemmImage) -> Iterator[GemmConfig]:
    for share, accesses, splits in itertools.product((1, 2, 4), (2, 4), policy_for(limits).splits_to_try(image)):
        columns = image.columns if image.quantised else max(2, image.columns // share)
        config = _few_rows(task, limits, FewRows(image, columns, splits, accesses))
        if next((each for each in _images(limits, image.loop) if _holds(each, config, limits)), None) is image:
            yield config


def candidates(task: GemmTask, limits: Limits) -> list[GemmConfig]:
    """Returns the configurations that the tuner tries."""
    if task.m > _ENGINE_ROWS and takes_many_rows(task, limits):
        shapes = [_many_rows(task, limits, image, across) for image in _images(limits, MANY) for across in (None, 2, 4)]
        return [replace(config, prefetch=ahead) for config in shapes for ahead in range(4)]
    policy, engine = policy_for(limits), engine_can_run(task, limits) and task.m > 1
    images = _few_rows_images(task, limits, matrix=1) if engine else []
    images += [] if engine and task.m > policy.most_plain_rows(task) else [_plain_image(task, limits)]
    found = [config for image in images for config in _few_rows_tiles(task, limits, image)]
    return found + policy.few_rows_variants(found)


def _holds(image: GemmImage, config: GemmConfig, limits: Limits) -> bool:
    """Whether the image can run that configuration's tile."""
    tile = (config.tile_rows, config.tile_columns)
    if image.loop == MANY or (image.loop == ENGINE and not policy_for(limits).cuts_engine_tiles):
        return tile == (image.rows, image.columns)
    least_rows, least_columns = (8, 16) if image.loop == ENGINE else (1, 2)
    return (
        all(map(is_power_of_two, tile))
        and least_rows <= tile[0] <= image.rows
        and least_columns <= tile[1] <= image.columns
    )


def _image_of(task: GemmTask, config: GemmConfig, limits: Limits) -> GemmImage:
    """Returns the smallest image that can run the configuration. Raises BadConfig if none can."""
    require(config.matrix in (0, 1), f"matrix must be 0 or 1, got {config.matrix}")
    require(bool(config.matrix) or not config.down, "down must be 0 without the matrix engine")
    images = _images(limits, MANY) if config.down else _few_rows_images(task, limits, config.matrix)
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
    if config.down and (grid := policy_for(limits).many_rows_grid):
        needed = f"on this GPU, the loop for many rows has across {grid[0]} and down {grid[1]}"
        require((config.across, config.down) == grid, needed)
    require(config.prefetch <= 8, f"prefetch must be at most 8, got {config.prefetch}")
    return image


def _wide_loads(task: GemmTask, config: GemmConfig, limits: Limits) -> int:
    """Returns how many reads of 16 bytes one lane makes in one iteration of the K loop."""
    other_lanes = limits.sub_group // _ENGINE_DEPTH_LANES if config.matrix else 1
    chunks = max(1, task.format.per_access // CHUNK) * (2 if "input_residual" in task.layouts else 1)
    return (config.tile_columns + config.tile_rows * chunks) // other_lanes


def _few_rows_local_bytes(image: GemmImage, config: GemmConfig) -> int:
    """Returns the local memory that the configuration uses: a float for each row of each sub-group, and the sums."""
    sums = config.splits * config.tile_rows * (config.across * config.tile_columns + SUM_PADDING)
    return 4 * (image.sub_groups * image.rows + sums)


def plan(task: GemmTask, config: GemmConfig, limits: Limits) -> Plan[KernelCall]:
    # An entry does not know this call's alignment.
    if (config.matrix and not (takes_many_rows if config.down else engine_can_run)(task, limits)) or not task.aligned:
        config = default_config(task, limits)
    if not config.down and (image := _few_rows_images(task, limits, config.matrix)[0]).quantised:
        # Its lanes have a column each, and its rows decide how many sub-groups share them, whatever an entry says.
        config = replace(config, tile_columns=image.columns, across=divide_up(config.tile_rows, catalog.SHARED_ROWS))
    image = _image_of(task, config, limits)
    shape = {"rows": config.tile_rows, "columns": config.tile_columns, "down": max(config.down, 1)}
    shape |= {name: getattr(config, name) for name in ("across", "splits", "accesses", "prefetch")}
    iteration = _access_depth(task, image, limits) * config.splits * config.accesses
    exact = bool(config.down) or task.k % iteration == 0
    sub_groups = config.splits * config.across * shape["down"]
    template = KernelCall(
        catalog.gemm(image, dtype_name(task.dtype), limits.target),
        limits.target,
        shape | {"exact": exact},
        {},
        groups=0,
        group_size=sub_groups * limits.sub_group,
        resident=min(config.resident, _MOST_RESIDENT_SUB_GROUPS // sub_groups),
        local_bytes=0 if config.down or image.quantised else _few_rows_local_bytes(image, config),
        wide_loads=_wide_loads(task, config, limits) if image.loop in (PLAIN, ENGINE) else 0,
    )
    return gemm_calls.gemm(task, template, image.loop == MANY, limits)


PLANNER = Planner(default_config, candidates, plan)
