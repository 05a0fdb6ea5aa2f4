"""The calls of a norm's kernels, once their geometry is chosen: their constants, and the numbers of their structs."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from ..._build import catalog
from ..._core.layout import Layouts
from ..._core.rows import NormTask
from ..._core.sizes import divide_up
from ..._schema import abi
from ..._schema.abi import Activation, Phase
from ..._schema.operands import BROADCAST, ROTATION, SUMMED_GRADIENTS, gradient_name
from .. import grids
from ..grids import Grid, Side, Sum
from ..plan import Plan
from .kernel_call import KernelCall, real_bits, type_constants
from .limits import Limits
from .policy import policy_for


def _within(prefix: str, numbers: Mapping[str, float]) -> dict[str, float]:
    return {f"{prefix}.{name}": number for name, number in numbers.items()}


def _types(tensors: Mapping[str, str], layouts: Layouts) -> dict[str, int]:
    return type_constants({pointer: layouts[name].dtype for pointer, name in tensors.items()})


def _constants(task: NormTask, grid: Grid, tile: int, layouts: Layouts) -> dict[str, int]:
    spec = task.spec
    constants = _types(grid.sides[0].tensors, layouts) | {f"flat_{name}": 1 for name in task.flat}
    constants |= {f"summing_{name}": grid.summing.get(gradient_name(name), 0) for name in BROADCAST}
    constants |= {
        "center": spec.center,
        "offset": spec.weight_offset != 0,
        "gate_first": spec.gate_first,
        "activation": Activation[spec.activation],
        "input_factor": spec.input_factor != 1,
        "from_output": task.spec.from_output,
        "strided": task.strided,
        "grouped": any(side.groups > 1 for side in task.sides),
        "segmented": grid.walk is not None,
    }
    if rope := task.rope:
        constants |= {"head_dim": rope.head_dim, "rotary_dim": spec.rotary_dim, "interleaved": spec.interleaved}
        constants |= {"matrices": rope.matrices, "per_pair": rope.per_pair, "dense_tables": rope.dense}
        constants |= {"no_norm": not spec.normalise, "with_k": task.k is not None, "whole_matrices": rope.whole}
    return constants


def _strides(task: NormTask, of_rotation: bool) -> dict[str, float]:
    fields: dict[str, float] = {}
    for name, strides in task.strides.items():
        fields |= _within(f"{name}_strides", strides._asdict()) if (name in ROTATION) == of_rotation else {}
    return fields


def _fields(side: Side, grid: Grid) -> dict[str, float]:
    task, spec = side.task, side.task.spec
    space = {"rows": task.rows, "width": task.width, "groups": task.groups}
    space |= {"middle": task.middle, "inner": task.inner} if task.strided else {}
    fields = _strides(task, of_rotation=False) | _within("space", space)
    used = {"input_factor": spec.input_factor != 1, "modulation_offset": "modulation_scale" in task.layouts}
    fields |= {name: real_bits(getattr(spec, name), task.real) for name in abi.NUMBERS if used.get(name, True)}
    if task.stage == "forward":
        fields |= {"eps": real_bits(spec.eps, task.real), "block_size": task.block_size}
        return fields | ({"tiles": side.tiles} if task.elementwise else {})
    fields |= {"tiles": side.tiles, "blocks": side.blocks}
    return fields | (_within("walk", grid.walk._asdict() | {"pieces": grid.pieces}) if grid.walk else {})


def _call(task: NormTask, template: KernelCall, grid: Grid, constants: dict[str, int]) -> KernelCall:
    call = replace(template, constants=template.constants | constants, groups=grid.groups)
    if task.rope is None:
        return replace(call, fields=_fields(grid.sides[0], grid), tensors=grid.sides[0].tensors)
    tables: dict[str, float] = {"max_position": task.rope.max_position}
    for name, table in task.rope.tables.items():
        tables |= _within(f"{name}_table", table._asdict())
    fields: dict[str, float] = {}
    tensors = {}
    for own, side in zip("qk", grid.sides, strict=False):
        fields |= _within(own, _fields(side, grid)) | {f"{own}_share": side.share}
        fields |= _within(f"{own}_rotation", tables | _strides(side.task, of_rotation=True))
        for pointer, name in side.tensors.items():
            tensors[f"{own}_rotation.{pointer}" if pointer in ROTATION else f"{own}.{pointer}"] = name
    return replace(call, fields=fields, tensors=tensors)


def forward(task: NormTask, template: KernelCall, tile: int) -> Plan[KernelCall]:
    """Completes `template`, which has the kernel and all that its configuration decides."""
    spec, grid = task.spec, grids.forward_grid(task, template.constants["slots"], tile)
    roundings = {"source": spec.sum_dtype, "normalised": spec.normalised_dtype, "product": spec.product_dtype}
    constants = _constants(task, grid, tile, task.layouts) | type_constants(roundings)
    return Plan([_call(task, template, grid, constants)])


def _sum_call(task: NormTask, total: Sum, layouts: Layouts, limits: Limits) -> KernelCall:
    lanes, slices = policy_for(limits).sum_geometry(total)
    return KernelCall(
        catalog.sum_partials(task.real == torch.float64),
        limits.target,
        {"lanes": lanes, "slots": slices, "segmented": total.segments is not None} | _types(total.tensors, layouts),
        {"segments": total.segments or 0, "blocks": total.blocks, "columns": total.columns},
        groups=divide_up(total.columns, lanes) * total.planes,
        group_size=lanes * slices,
        tensors=total.tensors,
    )


def backward(task: NormTask, template: KernelCall, tile: int, resident: int, limits: Limits) -> Plan[KernelCall]:
    launches, sums, scratch = grids.backward_grids(task, template.constants["slots"], tile, resident)
    layouts, calls = task.layouts | scratch, []
    no_sums = {f"{name}_type": 0 for name in SUMMED_GRADIENTS}  # the first of two launches gives no gradients
    for grid in launches:
        constants = _constants(task, grid, tile, layouts)
        twice = "row_sums" in grid.sides[0].tensors
        phases: list[dict[str, int]] = [{"phase": Phase.measure, **no_sums}, {"phase": Phase.apply}] if twice else [{}]
        calls += [_call(task, template, grid, constants | phase) for phase in phases]
    return Plan([*calls, *(_sum_call(task, total, layouts, limits) for total in sums)], scratch)
