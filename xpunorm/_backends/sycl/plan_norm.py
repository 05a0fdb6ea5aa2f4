"""Plans a norm: a pure function from a task and a device's limits to kernels and their geometry."""

import itertools
from dataclasses import dataclass, replace

import torch

from ..._build import catalog
from ..._build.catalog import STREAMED
from ..._core.errors import require
from ..._core.layout import ACCESS_BYTES
from ..._core.rows import NormTask
from ..._core.sizes import divide_up
from ..._schema.abi import MAX_GROUP, MAX_SHARED_GROUP, Phase
from ..plan import Config, Plan, Planner, backward_blocks, backward_scratch, is_power_of_two, next_power_of_two
from .kernel_call import KernelCall, real_bits, type_constants
from .limits import Limits

_NARROW_GROUP = 128  # work-items in a group that narrow rows share
_SUM_COLUMNS = 16  # in a work-group of sum_partials: 64 bytes of each row
_INTEL_THREADS_PER_ENGINE = 8
_NVIDIA_REGISTERS = 65536
_NVIDIA_SPARE_REGISTERS = 32  # per work-item, beside the arrays that the backward holds


@dataclass(frozen=True)
class NormConfig(Config):
    vectors: int  # accesses per work-item; 0 streams the row (forward only)
    lanes: int  # work-items per row
    rows: int  # rows per work-group
    resident: int = 0  # work-groups per compute unit (per 8 vector engines on Intel GPUs)
    prefetch: int = 0  # rows ahead; backward


def _elements(task: NormTask, limits: Limits) -> int:
    """Per access. The CPU's compiler makes vectors across work-items, and only of scalar accesses."""
    return 1 if task.real == torch.float64 or limits.kind == "cpu" else task.vector


def _built_vectors(task: NormTask, limits: Limits, elements: int) -> tuple[int, ...]:
    if task.real == torch.float64:
        return (STREAMED if task.stage == "forward" else catalog.FLOAT64_BACKWARD_VECTORS,)
    more = catalog.PTX_VECTORS.get((task.stage, elements), ()) if limits.kind == "nvidia" else ()
    return (catalog.FORWARD_VECTORS if task.stage == "forward" else catalog.BACKWARD_VECTORS)[elements] + more


def _live_words(task: NormTask, limits: Limits) -> int:
    """Registers that each element takes in a work-item."""
    if task.stage == "forward":
        more_operands = limits.kind == "intel" and ("bias" in task.layouts or task.quantised)
        return 1 + (task.bytes_read > task.dtype.itemsize or more_operands)
    early = limits.kind == "nvidia" and "grad_residual_out" in task.layouts
    return 2 + len(task.parameter_grads) + early + 2 * (("gate" in task.layouts) + task.from_output)


def _fits_registers(task: NormTask, limits: Limits, elements: int, vectors: int, lanes: int) -> bool:
    words = elements * vectors * _live_words(task, limits)
    if limits.kind == "intel":
        # Of 128 words a lane, addresses and operands in flight take the rest. `make isa` checks this.
        words += 2 * vectors if elements == 1 and task.stage == "backward" else 0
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
    return max(1, min(MAX_SHARED_GROUP, limits.max_group) // lanes)


def _resident(task: NormTask, limits: Limits, held: int, group: int) -> int:
    if limits.kind == "nvidia":
        registers = held * _live_words(task, limits) + _NVIDIA_SPARE_REGISTERS
        return max(1, min(_NVIDIA_REGISTERS // (registers * group), 1024 // group))
    return 2 if limits.kind == "cpu" else max(1, 8 * _INTEL_THREADS_PER_ENGINE * limits.sub_group // group)


def _config(task: NormTask, limits: Limits, vectors: int, lanes: int) -> NormConfig:
    rows = _rows_for(task, lanes, limits)
    resident = _resident(task, limits, vectors * _elements(task, limits), lanes * rows)
    if task.stage == "forward":  # a cap on registers pays only where it lets a second large group in
        return NormConfig(vectors, lanes, rows, resident if limits.kind == "nvidia" and lanes > 256 else 0)
    # With several groups in flight, a third tensor or a wide row, prefetching cost more than it hid on an H100.
    lone = limits.kind == "nvidia" and resident == 1 and "grad_residual_out" not in task.layouts and task.width <= 8192
    return NormConfig(vectors, lanes, rows, resident, int(lone))


def _whole_row_configs(task: NormTask, limits: Limits) -> list[NormConfig]:
    """Each way to hold a row in one team's registers."""
    elements = _elements(task, limits)
    pairs = [
        (v, _lanes_for(divide_up(task.width, elements * v), limits))
        for v in _built_vectors(task, limits, elements)
        if v
    ]
    most = min(limits.max_group, MAX_GROUP)
    return [
        _config(task, limits, vectors, lanes)
        for vectors, lanes in pairs
        if lanes <= most and _fits_registers(task, limits, elements, vectors, lanes)
    ]


def default_config(task: NormTask, limits: Limits) -> NormConfig:
    """Never depends on the row count, so neither do the bits of a row's result."""
    elements, forward = _elements(task, limits), task.stage == "forward"
    if limits.kind == "cpu" and forward:
        return _config(task, limits, STREAMED, limits.sub_group)
    if whole := _whole_row_configs(task, limits):
        wanted = 2 if elements >= 8 and (not forward or (task.width <= 4096 and not task.spec.center)) else 4

        def cost(config: NormConfig) -> tuple[bool, bool, bool, int]:
            idle = config.vectors * config.lanes * elements > 1.15 * task.width
            partial_lines = config.lanes * ACCESS_BYTES < 128 and config.vectors > 1
            return partial_lines, idle, config.lanes > 512, abs(config.vectors - wanted)

        return min(whole, key=cost)
    if forward:
        return _config(
            task,
            limits,
            STREAMED,
            min(_lanes_for(divide_up(task.width, elements), limits), limits.max_group, MAX_GROUP),
        )
    lanes = min(256, limits.max_group)
    built = _built_vectors(task, limits, elements)
    fitting = [v for v in built if v * elements <= 16 and _fits_registers(task, limits, elements, v, lanes)]
    return _config(task, limits, max(fitting, default=built[0]), lanes)


def candidates(task: NormTask, limits: Limits) -> list[NormConfig]:
    found = [default_config(task, limits), *_whole_row_configs(task, limits)]
    if task.stage == "forward":
        held = [config for config in found if config.vectors and limits.kind == "nvidia"]
        for config in held:
            cap = _resident(task, limits, config.vectors * _elements(task, limits), config.lanes * config.rows)
            found += [replace(config, resident=0), replace(config, resident=cap)]
            if config.lanes == limits.sub_group:
                found += [replace(config, rows=rows, resident=0) for rows in (1, 2)]
        return list(dict.fromkeys(found))
    varied = [
        NormConfig(c.vectors, c.lanes, c.rows, max(1, c.resident + more), prefetch)
        for c, more, prefetch in itertools.product(found, (0, -1, -2), (0, 1))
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
    if task.stage == "forward":
        covered = config.vectors * config.lanes * elements
        require(
            not config.vectors or covered >= task.width, f"vectors * lanes covers {covered} of {task.width} elements"
        )
        require(config.rows == 1 or config.lanes <= sub_group, f"rows must be 1 with more than {sub_group} lanes")
    else:
        require(
            config.rows == 1 or group <= MAX_SHARED_GROUP,
            f"with several rows, lanes * rows must be at most {MAX_SHARED_GROUP}",
        )
        require(0 < config.resident <= 64, f"resident must be from 1 to 64, got {config.resident}")


def _sum_call(task: NormTask, limits: Limits, blocks: int) -> KernelCall:
    columns, wanted = task.groups * task.width, task.parameter_grads
    slices = 1 if limits.kind == "cpu" else min(limits.max_group, 512) // _SUM_COLUMNS
    return KernelCall(
        catalog.sum_partials(task.real == torch.float64),
        limits.target,
        {"lanes": _SUM_COLUMNS, "slots": slices} | type_constants({name: task.layouts[name].dtype for name in wanted}),
        {"blocks": blocks, "columns": columns},
        groups=divide_up(columns, _SUM_COLUMNS) * len(wanted),
        group_size=_SUM_COLUMNS * slices,
    )


def plan(task: NormTask, config: NormConfig, limits: Limits) -> Plan[KernelCall]:
    spec, elements = task.spec, _elements(task, limits)
    _check(task, config, limits, elements)
    tile = config.vectors * config.lanes * elements
    constants = type_constants({name: layout.dtype for name, layout in task.layouts.items()})
    constants |= {
        "center": spec.center,
        "offset": spec.weight_offset != 0,
        "native_fp8": task.quantised and limits.native_fp8,
        "early": limits.kind == "nvidia" and "grad_residual_out" in task.layouts,
        "gate_first": spec.gate_first,
        "silu": spec.silu,
        "from_output": task.from_output,
        "strided": task.strided,
        "grouped": task.groups > 1,
        "exact": tile > 0 and task.width % tile == 0,
        "lanes": config.lanes,
        "slots": config.rows,
        "prefetch": config.prefetch,
    }
    fields: dict[str, float] = {
        f"{name}_strides.{dim}": step
        for name, strides in task.strides.items()
        for dim, step in strides._asdict().items()
    }
    space = {"rows": task.rows, "width": task.width, "groups": task.groups}
    space |= {"middle": task.middle, "inner": task.inner} if task.strided else {}
    fields |= {f"space.{name}": size for name, size in space.items()}
    fields["weight_offset"] = real_bits(spec.weight_offset, task.real)
    kernel = catalog.norm(task.stage, task.real == torch.float64, elements, config.vectors)

    def call(more_constants: dict[str, int], more_fields: dict[str, float], groups: int) -> KernelCall:
        return KernelCall(
            kernel,
            limits.target,
            constants | more_constants,
            fields | more_fields,
            groups=groups,
            group_size=config.lanes * config.rows,
            resident=config.resident,
            access_bytes=ACCESS_BYTES if elements > 1 else 0,
        )

    if task.stage == "forward":
        roundings = {"source": spec.sum_dtype, "normalised": spec.normalised_dtype, "product": spec.product_dtype}
        groups = divide_up(task.rows, config.rows) * task.groups
        return Plan([call(type_constants(roundings), {"eps": real_bits(spec.eps, task.real)}, groups)])

    tiles = divide_up(task.width, tile)
    units = max(1, limits.compute_units // 8) if limits.kind == "intel" else limits.compute_units
    blocks = backward_blocks(task, config.rows, tiles, units * config.resident)
    no_sums = {f"{name}_type": 0 for name in task.parameter_grads}  # measuring sums no parameter gradient
    phases: list[dict[str, int]] = [{"phase": Phase.measure, **no_sums}, {"phase": Phase.apply}] if tiles > 1 else [{}]
    calls = [call(phase, {"tiles": tiles, "blocks": blocks}, blocks * tiles * task.groups) for phase in phases]
    if task.parameter_grads:
        calls.append(_sum_call(task, limits, blocks))
    return Plan(calls, backward_scratch(task, blocks, tiles))


PLANNER = Planner(default_config, candidates, plan)
