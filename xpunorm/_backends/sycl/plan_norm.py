"""Plans a norm: a pure function from a task and a device's limits to kernels and their geometry."""

import itertools
from dataclasses import dataclass, replace

import torch

from ..._build import catalog
from ..._build.catalog import ELEMENTWISE, NORM, ROTARY, STREAMED
from ..._core.errors import require
from ..._core.layout import ACCESS_BYTES
from ..._core.rows import NormTask
from ..._core.sizes import divide_up
from ..._schema.abi import MAX_GROUP, MAX_SHARED_GROUP, Reread
from ..plan import Config, Plan, Planner, is_power_of_two, next_power_of_two
from . import norm_calls
from .kernel_call import KernelCall
from .limits import Limits

_NARROW_GROUP = 128  # work-items in a group that narrow rows share
_ELEMENTWISE_GROUP = 256  # at most, where no statistics tie a row to one work-group
_INTEL_THREADS_PER_ENGINE = 8
_NVIDIA_REGISTERS = 65536
_NVIDIA_SPARE_REGISTERS = 32  # per work-item, beside the arrays that the backward holds
_FEWEST_REREAD = 4  # vectors; smaller images leave that code out
_MOST_REREADING = 512  # work-items; more have too few registers each
_WIDE_BYTES = 16384  # of a row
_BYTES_AHEAD = 32768  # for each compute unit. On an H100, half of that gains little, and twice that can lose


@dataclass(frozen=True)
class NormConfig(Config):
    vectors: int  # accesses per work-item; 0 streams the row (forward only)
    lanes: int  # work-items per row
    rows: int  # rows per work-group
    resident: int = 0  # work-groups per compute unit (per 8 vector engines on Intel GPUs); 0 sets no number
    prefetch: int = 0  # rows ahead in the backward; in the forward, 1 reads the weight or RoPE's tables early
    ahead: int = 0  # forward: 1 has each work-group fetch a later one's row into the cache
    reread: int = 0  # backward: a `Reread`, which saves registers


def _family(task: NormTask) -> str:
    return ROTARY if task.rotation else ELEMENTWISE if task.elementwise else NORM


def _elements(task: NormTask, limits: Limits) -> int:
    """Per vector. The CPU's compiler makes vectors across work-items, and only of scalar accesses."""
    per_access = 1 if task.real == torch.float64 or limits.kind == "cpu" else task.vector
    if limits.kind == "intel" and task.rotation and "positions" in task.layouts and "grad_out" in task.layouts:
        per_access = min(per_access, ACCESS_BYTES // task.layouts["grad_out"].dtype.itemsize)  # or Max would spill
    return per_access * catalog.accesses(_family(task))


def _built_vectors(task: NormTask, limits: Limits, elements: int) -> tuple[int, ...]:
    kind = (_family(task), task.stage)
    if task.real == torch.float64:
        return (catalog.FLOAT64_VECTORS[kind],)
    more = catalog.PTX_VECTORS.get((*kind, elements), ()) if limits.kind == "nvidia" else ()
    built = catalog.VECTORS[kind][elements] + more
    # The smallest of the unaligned backwards is for the calls that would spill in the next.
    return built[1:] if (*kind, elements) == (NORM, "backward", 1) and "input_scale" not in task.steps else built


def _read_early(task: NormTask, limits: Limits) -> int:
    """How many tensors the backward reads before its reduction, that it needs only later."""
    names = ("grad_residual_out", "input")
    return sum(name in task.layouts for name in names) if limits.kind == "nvidia" and task.stage == "backward" else 0


def _live_words(task: NormTask, limits: Limits) -> int:
    """Registers that each element takes in a work-item."""
    if task.rotation and task.stage == "backward":
        return 5 + len(task.summed_grads)  # with the tables and the weight, which are in flight together
    if task.stage == "forward":
        more_operands = limits.kind == "intel" and ("bias" in task.layouts or task.quantised)
        return 1 + (task.bytes_read > task.dtype.itemsize or more_operands)
    return 2 + len(task.summed_grads) + _read_early(task, limits) + 2 * (("gate" in task.layouts) + task.from_output)


def _is_ragged_backward(task: NormTask, limits: Limits) -> bool:
    """Of a plain norm on an NVIDIA GPU, over rows that it must read an element at a time."""
    is_plain = _family(task) == NORM and not task.steps and task.real == torch.float32
    return limits.kind == "nvidia" and task.stage == "backward" and task.vector == 1 and is_plain


def _holds_blocks(task: NormTask, limits: Limits, elements: int, lanes: int) -> bool:
    """Whether each block that has a scale would lie in one vector of a few lanes of one sub-group."""
    sharing, rest = divmod(task.block_size, elements)
    return not task.block_size or (not rest and is_power_of_two(sharing) and sharing <= min(lanes, limits.sub_group))


def _fits_registers(task: NormTask, limits: Limits, elements: int, vectors: int, lanes: int) -> bool:
    words = elements * vectors * _live_words(task, limits)
    if limits.kind == "intel":
        # Of 128 words a lane, addresses and operands in flight take the rest. `make isa` checks this.
        words += (2 + 3 * len(task.steps)) * vectors if elements == 1 and task.stage == "backward" else 0
        return words <= (32 if task.stage == "forward" else 48) or vectors == 1
    if limits.kind == "nvidia":
        return words + _NVIDIA_SPARE_REGISTERS <= min(_NVIDIA_REGISTERS // lanes, 192)
    return True


def _lanes_for(count: int, limits: Limits) -> int:
    """The smallest team with `count` lanes or more."""
    return (
        next_power_of_two(count) if count <= limits.sub_group else divide_up(count, limits.sub_group) * limits.sub_group
    )


def _rows_for(task: NormTask, lanes: int, limits: Limits) -> int:
    if limits.kind == "cpu":  # several rows in a group hide that neighbouring lanes are adjacent: 34 ms against 5
        return max(1, limits.sub_group // lanes)
    if task.stage == "forward":
        return 1 if lanes > limits.sub_group else min(_NARROW_GROUP, limits.max_group) // lanes
    return 1 if task.rotation and lanes > 64 else max(1, min(MAX_SHARED_GROUP, limits.max_group) // lanes)


def _resident(task: NormTask, limits: Limits, held: int, group: int) -> int:
    if limits.kind == "nvidia":
        registers = held * _live_words(task, limits) + _NVIDIA_SPARE_REGISTERS
        registers += _NVIDIA_SPARE_REGISTERS // 2 if _is_ragged_backward(task, limits) else 0
        return max(1, min(_NVIDIA_REGISTERS // (registers * group), 1024 // group))
    return 2 if limits.kind == "cpu" else max(1, 8 * _INTEL_THREADS_PER_ENGINE * limits.sub_group // group)


def _config(task: NormTask, limits: Limits, vectors: int, lanes: int) -> NormConfig:
    rows = _rows_for(task, lanes, limits)
    resident = _resident(task, limits, vectors * _elements(task, limits), lanes * rows)
    on_nvidia = limits.kind == "nvidia"
    if task.rotation and task.stage == "forward" and on_nvidia:
        # Early tables take 1.0x the floor against 1.15x. With no norm, a cap makes the compiler issue all loads first.
        early = task.spec.normalise and vectors > 0 and (vectors > 1 or lanes > limits.sub_group)
        return NormConfig(vectors, lanes, rows, 0 if task.spec.normalise else resident, int(early))
    if _family(task) != NORM and not task.summed_grads:  # nothing is gained by keeping a work-group for more rows
        return NormConfig(vectors, lanes, rows)
    if task.stage == "forward":  # a cap on registers pays only where it lets a second large group in
        config = NormConfig(vectors, lanes, rows, resident if on_nvidia and lanes > 256 else 0)
        if not on_nvidia or not vectors or task.vector == 1 or task.bytes_read > task.dtype.itemsize or task.steps:
            return config
        if task.spec.center:  # which has two reductions to wait through, and a third if it is quantised
            return replace(config, ahead=int(task.width * task.dtype.itemsize >= _WIDE_BYTES // (1 + task.quantised)))
        return replace(config, prefetch=int(vectors <= 2 and lanes >= 256 and not task.quantised))  # for few rows
    # With several groups in flight, a third tensor or a wide row, prefetching cost more than it hid on an H100.
    lone = limits.kind == "nvidia" and resident == 1 and "grad_residual_out" not in task.layouts and task.width <= 8192
    return NormConfig(vectors, lanes, rows, resident, int(lone or _is_ragged_backward(task, limits)))


def _whole_row_configs(task: NormTask, limits: Limits) -> list[NormConfig]:
    """Each way to hold a row in one team's registers."""
    elements = _elements(task, limits)
    pairs = [
        (v, _lanes_for(divide_up(task.widest, elements * v), limits))
        for v in _built_vectors(task, limits, elements)
        if v
    ]
    most = min(limits.max_group, MAX_GROUP)
    return [
        _config(task, limits, vectors, lanes)
        for vectors, lanes in pairs
        if lanes <= most
        and _fits_registers(task, limits, elements, vectors, lanes)
        and _holds_blocks(task, limits, elements, lanes)
    ]


def _rereading_configs(task: NormTask, limits: Limits) -> list[NormConfig]:
    """For a backward that one work-group can take only if it holds less of the row. The best comes first."""
    elements, plain = _elements(task, limits), not (task.steps or task.from_output or "gate" in task.layouts)
    if limits.kind != "nvidia" or _family(task) != NORM or task.stage != "backward" or elements == 1 or not plain:
        return []
    found = []
    for reread, vectors in itertools.product((Reread.source, Reread.both), _built_vectors(task, limits, elements)):
        lanes = _lanes_for(divide_up(task.width, elements * vectors), limits)
        words = elements * vectors * (len(task.summed_grads) + (reread is Reread.source)) + _NVIDIA_SPARE_REGISTERS
        if vectors >= _FEWEST_REREAD and lanes <= _MOST_REREADING and words * lanes <= _NVIDIA_REGISTERS:
            is_light = task.width * task.bytes_read <= 4 * _WIDE_BYTES
            found.append(NormConfig(vectors, lanes, 1, 1, int(is_light), reread=int(reread)))
    return found


def _elementwise_config(task: NormTask, limits: Limits, vectors: int, most_lanes: int) -> NormConfig:
    """Cuts a row into tiles that leave few lanes idle."""
    count = divide_up(task.width, vectors * _elements(task, limits))
    tiles = divide_up(count, min(most_lanes, limits.max_group))
    return _config(task, limits, vectors, _lanes_for(divide_up(count, tiles), limits))


def _ragged_vectors(task: NormTask, limits: Limits, whole: list[NormConfig]) -> int:
    """Ten where its smaller team lets more rows be in flight, unless a second sum would make it spill.

    Just over width 8192 nothing else holds a row, so ten is taken whatever this says, and does spill.
    """
    in_flight = {config.vectors: config.resident * config.rows for config in whole}
    return 10 if in_flight.get(10, 0) > in_flight.get(8, 0) and _live_words(task, limits) <= 3 else 8


def default_config(task: NormTask, limits: Limits) -> NormConfig:
    """Never depends on the row count, so neither do the bits of a row's result."""
    elements, forward = _elements(task, limits), task.stage == "forward"
    if task.elementwise:
        return _elementwise_config(task, limits, _built_vectors(task, limits, elements)[0], _ELEMENTWISE_GROUP)
    if limits.kind == "cpu" and forward:
        return _config(task, limits, STREAMED, limits.sub_group)
    if whole := _whole_row_configs(task, limits):
        wanted = 2 if elements >= 8 and (not forward or (task.width <= 4096 and not task.spec.center)) else 4
        if _is_ragged_backward(task, limits):
            wanted = _ragged_vectors(task, limits, whole)
        elif task.rotation:  # with two vectors, more heads share each read of their token's tables
            wanted = 2 if task.spec.normalise and 64 < task.widest <= 256 else 1
        elif task.steps == {"modulation"} and limits.kind == "nvidia":
            wanted = 3 if forward else min(divide_up(task.width, 128 * elements), 3)  # two teams to a work-group

        def cost(config: NormConfig) -> tuple[bool, bool, bool, int]:
            idle = config.vectors * config.lanes * elements > 1.15 * task.widest
            partial_lines = config.lanes * ACCESS_BYTES < 128 and config.vectors > 1 and not task.rotation
            crowded = config.lanes > 512 and not _is_ragged_backward(task, limits)
            return partial_lines, idle, crowded, abs(config.vectors - wanted)

        return min(whole, key=cost)
    if forward:
        return _config(
            task,
            limits,
            STREAMED,
            min(_lanes_for(divide_up(task.widest, elements), limits), limits.max_group, MAX_GROUP),
        )
    if rereading := _rereading_configs(task, limits):
        return rereading[0]
    lanes = min(256, limits.max_group)
    built = _built_vectors(task, limits, elements)
    fitting = [v for v in built if v * elements <= 16 and _fits_registers(task, limits, elements, v, lanes)]
    return _config(task, limits, max(fitting, default=built[0]), lanes)


def candidates(task: NormTask, limits: Limits) -> list[NormConfig]:
    found = [default_config(task, limits), *_whole_row_configs(task, limits), *_rereading_configs(task, limits)]
    if task.elementwise:
        shapes = itertools.product(_built_vectors(task, limits, _elements(task, limits)), (128, 256, 512))
        return [_elementwise_config(task, limits, *shape) for shape in shapes]
    if task.stage == "forward":
        held = [config for config in found if config.vectors and limits.kind == "nvidia"]
        for config in held:
            cap = _resident(task, limits, config.vectors * _elements(task, limits), config.lanes * config.rows)
            found += [replace(config, resident=0), replace(config, resident=cap)]
            if config.lanes == limits.sub_group:
                found += [replace(config, rows=rows, resident=0) for rows in (1, 2)]
        found += [replace(config, prefetch=1) for config in found if task.rotation and config.vectors]
        found += [replace(config, ahead=1 - config.ahead) for config in held[:1] if _family(task) == NORM]
        return list(dict.fromkeys(found))
    varied = [
        replace(c, resident=max(1, c.resident + more), prefetch=prefetch)
        for c, more, prefetch in itertools.product(found, (0, -1, -2, 1) if task.steps else (0, -1, -2), (0, 1))
    ]
    return list(dict.fromkeys(found + varied))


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
    require(
        config.resident * group <= 2048 or limits.kind != "nvidia",
        f"resident * lanes * rows must be at most 2048, got {config.resident * group}",
    )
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
    """How many of each lane's vectors lie inside the row, even in its last tile."""
    step = config.lanes * elements
    return ((width - 1) % (config.vectors * step) + 1) // step if config.vectors and width else 0


def plan(task: NormTask, config: NormConfig, limits: Limits) -> Plan[KernelCall]:
    elements = _elements(task, limits)
    _check(task, config, limits, elements)
    units = max(1, limits.compute_units // 8) if limits.kind == "intel" else limits.compute_units
    forward, early_scale = task.stage == "forward", limits.kind == "nvidia" and "grad_modulation_scale" in task.layouts
    reads_early = _read_early(task, limits) > 0 or early_scale
    tile = config.vectors * config.lanes * elements
    # An entry that is older than this setting gets the default's, whatever its own tile.
    can_reread = not forward and config.vectors >= _FEWEST_REREAD and elements > 1 and tile >= task.width
    reread = config.reread if can_reread else 0
    template = KernelCall(
        catalog.norm(_family(task), task.stage, task.real == torch.float64, elements, config.vectors),
        limits.target,
        {
            "native_fp8": task.quantised and limits.native_fp8,
            "early": config.prefetch > 0 if forward else not reread and reads_early,
            "lanes": config.lanes,
            "slots": config.rows,
            "prefetch": config.ahead * _rows_ahead(task, limits) if forward else config.prefetch,
            "reread": reread,
            "full": min(_full_vectors(side.width, config, elements) for side in task.sides),
            "block_lanes": task.block_size // elements if config.vectors else 0,
            "in_blocks": task.block_size > 0 and not config.vectors,
        },
        {},
        groups=0,
        group_size=config.lanes * config.rows,
        resident=config.resident,
        access_bytes=ACCESS_BYTES if elements > catalog.accesses(_family(task)) else 0,
    )
    if forward:
        return norm_calls.forward(task, template, tile)
    return norm_calls.backward(task, template, tile, units * config.resident, limits)


PLANNER = Planner(default_config, candidates, plan)
