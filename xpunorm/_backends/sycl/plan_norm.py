"""Plans a norm: a pure function from a task and a device's limits to kernels and their geometry."""

import contextlib
import itertools
from dataclasses import asdict, replace

import torch

from ..._build import catalog
from ..._build.catalog import ELEMENTWISE, NORM, ROTARY, STREAMED
from ..._core.errors import BadConfig, require
from ..._core.layout import ACCESS_BYTES
from ..._core.rows import NormTask
from ..._core.sizes import divide_up
from ..._schema.abi import FEWEST_REREAD, MAX_GROUP, MAX_SHARED_GROUP, Reread
from ..plan import Plan, Planner, Settings, is_power_of_two
from . import norm_calls, staging
from .configs import NormConfig
from .kernel_call import KernelCall
from .limits import Limits
from .policy import policy_for

_ELEMENTWISE_GROUP = 256  # the most work-items in a work-group, where no statistics tie a row to one
_TILED_TEAM = 256  # the work-items of a backward whose row takes several tiles
_CACHE_LINE_BYTES = 128
# With `ahead=1`, a work-group prefetches the row that lies this many bytes further on for each compute unit. On an
# H100, half of that gained little, and twice that could lose.
_BYTES_AHEAD = 32768


def _family(task: NormTask) -> str:
    return ROTARY if task.rope else ELEMENTWISE if task.elementwise else NORM


def _elements(task: NormTask, limits: Limits) -> int:
    """Returns how many elements make a vector."""
    per_access = 1 if task.real == torch.float64 else policy_for(limits).access_elements(task)
    return per_access * catalog.accesses(_family(task))


def _built_vectors(task: NormTask, limits: Limits, elements: int) -> tuple[int, ...]:
    """Returns the counts of vectors per work-item that this task can have."""
    kind = (_family(task), task.stage)
    if task.real == torch.float64:
        return (catalog.FLOAT64_VECTORS[kind],)
    built = catalog.vector_counts(*kind, elements, limits.target)
    # The smallest of the unaligned backwards is only for the calls that would spill in the next.
    return built[1:] if (*kind, elements) == (NORM, "backward", 1) and "input_scale" not in task.steps else built


def _holds_blocks(task: NormTask, limits: Limits, elements: int, lanes: int) -> bool:
    """Whether each block that has a scale would lie in one vector of a few lanes of one sub-group."""
    sharing, rest = divmod(task.block_size, elements)
    return not task.block_size or (not rest and is_power_of_two(sharing) and sharing <= min(lanes, limits.sub_group))


def _config(task: NormTask, limits: Limits, vectors: int, lanes: int) -> NormConfig:
    """Completes the configuration that has that many vectors and lanes."""
    policy = policy_for(limits)
    rows = policy.rows_per_group(task, lanes)
    resident = policy.resident(task, vectors * _elements(task, limits), lanes * rows)
    # Keeping a work-group for more rows gains something only where it sums gradients over them.
    stays = task.stage == "backward" and (_family(task) == NORM or bool(task.summed_grads))
    return policy.with_prefetching(task, NormConfig(vectors, lanes, rows, resident if stays else 0), resident)


def _whole_row_configs(task: NormTask, limits: Limits) -> list[NormConfig]:
    """Returns each way to hold a row in one team's registers."""
    policy, elements = policy_for(limits), _elements(task, limits)
    counts = filter(None, _built_vectors(task, limits, elements))
    teams = {vectors: policy.team_for(divide_up(task.widest, elements * vectors)) for vectors in counts}
    return [
        _config(task, limits, vectors, lanes)
        for vectors, lanes in teams.items()
        if lanes <= min(limits.max_group, MAX_GROUP)
        and policy.fits_registers(task, elements, vectors, lanes)
        and _holds_blocks(task, limits, elements, lanes)
    ]


def _rereading_configs(task: NormTask, limits: Limits) -> list[NormConfig]:
    elements = _elements(task, limits)
    return policy_for(limits).rereading_configs(task, elements, _built_vectors(task, limits, elements))


def _elementwise_config(task: NormTask, limits: Limits, vectors: int, most_lanes: int) -> NormConfig:
    """Cuts a row into tiles that leave few lanes idle."""
    count = divide_up(task.width, vectors * _elements(task, limits))
    tiles = divide_up(count, min(most_lanes, limits.max_group))
    return _config(task, limits, vectors, policy_for(limits).team_for(divide_up(count, tiles)))


def _reads_partial_lines(task: NormTask, config: NormConfig) -> bool:
    return config.lanes * ACCESS_BYTES < _CACHE_LINE_BYTES and config.vectors > 1 and not task.rope


def default_config(task: NormTask, limits: Limits) -> NormConfig:
    """Chooses a configuration. That never depends on the row count, so neither do the bits of a row's result."""
    policy, elements, forward = policy_for(limits), _elements(task, limits), task.stage == "forward"
    built = _built_vectors(task, limits, elements)
    if task.elementwise:
        return _elementwise_config(task, limits, built[0], _ELEMENTWISE_GROUP)
    if forward and policy.streams_forward:
        return _config(task, limits, STREAMED, limits.sub_group)
    if whole := _whole_row_configs(task, limits):
        wanted = policy.wanted_vectors(task, elements, whole)

        def cost(config: NormConfig) -> tuple[bool, bool, bool, int]:
            leaves_lanes_idle = config.vectors * config.lanes * elements > 1.15 * task.widest
            is_crowded = policy.is_crowded(task, config.lanes)
            return _reads_partial_lines(task, config), leaves_lanes_idle, is_crowded, abs(config.vectors - wanted)

        usual, in_whole_lines = min(whole, key=cost), [each for each in whole if not _reads_partial_lines(task, each)]
        return policy.plain_config(task, in_whole_lines, usual) if task.is_plain_norm else usual
    if forward:
        lanes = min(policy.team_for(divide_up(task.widest, elements)), limits.max_group, MAX_GROUP)
        return _config(task, limits, STREAMED, lanes)
    if rereading := _rereading_configs(task, limits):
        return rereading[0]
    lanes = min(_TILED_TEAM, limits.max_group)
    fitting = [v for v in built if v * elements <= 16 and policy.fits_registers(task, elements, v, lanes)]
    return _config(task, limits, max(fitting, default=built[0]), lanes)


def candidates(task: NormTask, limits: Limits) -> list[NormConfig]:
    """Returns the configurations that the tuner tries."""
    elements = _elements(task, limits)
    if task.elementwise:
        shapes = itertools.product(_built_vectors(task, limits, elements), (128, 256, 512))
        return [_elementwise_config(task, limits, *shape) for shape in shapes]
    found = [default_config(task, limits), *_whole_row_configs(task, limits), *_rereading_configs(task, limits)]
    if task.stage == "forward":
        found = policy_for(limits).forward_variants(task, elements, found)
        return found + [replace(config, prefetch=1) for config in found if task.rope and config.vectors]
    changes = itertools.product(found, (0, -1, -2, 1) if task.steps else (0, -1, -2), (0, 1))
    found += [replace(c, resident=max(1, c.resident + more), prefetch=ahead) for c, more, ahead in changes]
    return found + [replace(c, ahead=1) for c in found if not c.prefetch and staging.fits(task, c, limits.target)]


def _check(task: NormTask, config: NormConfig, limits: Limits, elements: int) -> None:
    built, group, sub_group = _built_vectors(task, limits, elements), config.lanes * config.rows, limits.sub_group
    most = min(limits.max_group, MAX_GROUP)
    require(config.vectors in built, f"vectors must be one of {built}, got {config.vectors}")
    require(
        config.lanes > 0 and config.rows > 0, f"lanes and rows must be positive, got {config.lanes} and {config.rows}"
    )
    require(
        config.lanes % sub_group == 0 or (config.lanes < sub_group and is_power_of_two(config.lanes)),
        f"lanes must be a multiple of {sub_group} or a smaller power of two, got {config.lanes}",
    )
    require(
        group % sub_group == 0 and group <= most,
        f"lanes * rows must be a multiple of {sub_group} up to {most}, got {group}",
    )
    if most_items := policy_for(limits).most_resident_items:
        items = config.resident * group
        require(items <= most_items, f"resident * lanes * rows must be at most {most_items}, got {items}")
    require(config.prefetch <= 8, f"prefetch must be at most 8, got {config.prefetch}")
    require(config.ahead <= 4, f"ahead must be at most 4, got {config.ahead}")
    require(config.reread <= Reread.both, f"reread must be at most {Reread.both:d}, got {config.reread}")
    if task.stage == "forward":
        covered = config.vectors * config.lanes * elements
        require(
            not config.vectors or covered >= task.widest or task.elementwise,
            f"vectors * lanes covers {covered} of {task.widest} elements",
        )
        require(
            not config.vectors or _holds_blocks(task, limits, elements, config.lanes),
            f"blocks of {task.block_size} do not lie in {config.lanes} lanes; vectors must be 0",
        )
        require(config.rows == 1 or config.lanes <= sub_group, f"rows must be 1 with more than {sub_group} lanes")
    else:
        require(
            config.rows == 1 or group <= MAX_SHARED_GROUP,
            f"with several rows, lanes * rows must be at most {MAX_SHARED_GROUP}",
        )
        least = int(_family(task) == NORM or bool(task.summed_grads))
        require(least <= config.resident <= 64, f"resident must be from {least} to 64, got {config.resident}")


def _rows_ahead(task: NormTask, limits: Limits) -> int:
    return max(1, limits.compute_units * _BYTES_AHEAD // (task.width * task.dtype.itemsize))


def _full_vectors(width: int, config: NormConfig, elements: int) -> int:
    """Returns how many of each lane's vectors lie inside the row, even in its last tile."""
    step = config.lanes * elements
    return ((width - 1) % (config.vectors * step) + 1) // step if config.vectors and width else 0


def _access_bytes(task: NormTask, elements: int) -> int:
    """Returns how many bytes the widest access to a row should move, or 0 if rows are read an element at a time."""
    widest = max(layout.dtype.itemsize for name, layout in task.layouts.items() if name in task.strides)
    return min(ACCESS_BYTES, elements * widest) if elements > 1 else 0


def plan(task: NormTask, config: NormConfig, limits: Limits) -> Plan[KernelCall]:
    elements = _elements(task, limits)
    _check(task, config, limits, elements)
    policy, forward = policy_for(limits), task.stage == "forward"
    tile = config.vectors * config.lanes * elements
    # An entry that does not set `reread` gets the default's, which its own tile may not allow.
    can_reread = not forward and config.vectors >= FEWEST_REREAD and elements > 1 and tile >= task.width
    reread = config.reread if can_reread else 0
    staged = config.ahead > 0 and not reread and staging.fits(task, config, limits.target)
    template = KernelCall(
        catalog.norm(_family(task), task.stage, task.real == torch.float64, elements, config.vectors),
        limits.target,
        {
            "native_fp8": task.quantised and limits.native_fp8,
            "early": config.prefetch > 0 if forward else not reread and policy.reads_early(task),
            "lanes": config.lanes,
            "slots": config.rows,
            "prefetch": config.ahead * _rows_ahead(task, limits) if forward else config.prefetch,
            "reread": reread,
            "staged": staged,
            "full": min(_full_vectors(side.width, config, elements) for side in task.sides),
            "block_lanes": task.block_size // elements if config.vectors else 0,
            "in_blocks": task.block_size > 0 and not config.vectors,
        },
        {},
        groups=0,
        group_size=config.lanes * config.rows,
        resident=config.resident,
        access_bytes=_access_bytes(task, elements // catalog.accesses(_family(task))),
        local_bytes=staging.local_bytes(task, config, limits.target, staged),
    )
    if forward:
        return norm_calls.forward(task, template, tile)
    return norm_calls.backward(task, template, tile, policy.cores * config.resident, limits)


def _defaults_for(task: NormTask, limits: Limits, settings: Settings) -> NormConfig:
    """Returns the configuration that gives an entry the settings it leaves out: the default, if they suit each other.

    An entry that sets only `vectors`, say, needs the `lanes` that then hold the row, whatever the default has.
    """
    default = default_config(task, limits)
    if settings and settings.keys() < asdict(default).keys() and not task.elementwise:
        for config in (default, *_whole_row_configs(task, limits)):
            with contextlib.suppress(BadConfig):
                _check(task, replace(config, **settings), limits, _elements(task, limits))
                return config
    return default


PLANNER = Planner(_defaults_for, candidates, plan)
