"""The calls of a norm's kernels, once their tile is chosen: their constants, and their other arguments."""

from ..._core.dtypes import QUANTISED_MAX
from ..._core.rows import NormTask
from ..._core.sizes import divide_up
from ..._schema.operands import OF_K, ROTATION, name_on
from .. import grids
from ..grids import Grid, Side, Sum
from ..plan import Plan, next_power_of_two
from .form import Form
from .kernel_call import KernelCall, Limits


def _rows_rotated_alike(task: NormTask) -> int:
    """Returns how many neighbouring rows have the same angles. As a rule, those are the heads of one token."""
    return 1 if any(task.strides[name].inner for name in ROTATION if name in task.strides) else task.inner


def _form(side: Side, grid: Grid, form: Form) -> Form:
    task, spec = side.task, side.task.spec
    form = form._replace(
        WIDTH=task.width,
        GROUPS=task.groups,
        TILES=side.tiles,
        Q_SHARE=grid.sides[0].share,
        K_SHARE=sum(each.share for each in grid.sides[1:]),
        STRIDED=task.strided,
        ALIGN=task.vector,
        REAL=task.real,
        NORMALISE=spec.normalise,
        CENTER=spec.center,
        WEIGHT_OFFSET=spec.weight_offset,
        GATE_FIRST=spec.gate_first,
        ACTIVATION=spec.activation,
        INPUT_FACTOR=spec.input_factor,
        MODULATION_OFFSET=spec.modulation_offset,
        FLAT_INPUT_SCALE="input_scale" in task.flat,
        FLAT_MODULATION_SCALE="modulation_scale" in task.flat,
        FLAT_MODULATION_SHIFT="modulation_shift" in task.flat,
    )
    if rope := task.rope:
        form = form._replace(HEAD_DIM=rope.head_dim, ROTARY_DIM=spec.rotary_dim, HALVES=not spec.interleaved)
        form = form._replace(MATRICES=rope.matrices, PER_PAIR=rope.per_pair, DENSE_TABLES=rope.dense)
        form = form._replace(SAME_ANGLES=form.SAME_ANGLES and _rows_rotated_alike(task) % form.ROWS == 0)
    if task.stage == "backward":
        given = {name: kind for name, kind in grid.summing.items() if name in side.tensors and not form.MEASURE}
        form = form._replace(FROM_OUTPUT=task.spec.from_output, SEGMENTED=grid.walk is not None)
        sums = {name.upper(): kind.name for name, kind in given.items()}
        return form._replace(TILE_SLOTS=next_power_of_two(side.tiles), **sums)  # type: ignore[arg-type]
    size = task.block_size or task.width
    form = form._replace(LIMIT=QUANTISED_MAX.get(spec.out_dtype, 0), POWER_OF_TWO=spec.scale_dtype is not None)
    form = form._replace(BLOCKS=divide_up(task.width, size), BLOCK_SIZE=size, BLOCK_TILE=next_power_of_two(size))
    return form._replace(EPS=spec.eps, SUM=spec.sum_dtype, NORMALISED=spec.normalised_dtype, PRODUCT=spec.product_dtype)


def _values(side: Side, grid: Grid, form: Form) -> dict[str, object]:
    task = side.task
    values: dict[str, object] = {f"{name}_strides": tuple(strides) for name, strides in task.strides.items()}
    values |= {"rows": task.rows, "middle": task.middle, "inner": task.inner if task.strided else 1}
    return values | {"blocks": side.blocks, "F": _form(side, grid, form)}


def _call(task: NormTask, grid: Grid, form: Form, warps: int) -> KernelCall:
    tensors: dict[str, str] = {}
    values: dict[str, object] = {"rows" + OF_K: 0}
    for at, side in enumerate(grid.sides):
        tensors |= {name_on(at, pointer): name for pointer, name in side.tensors.items()}
        values |= {name_on(at, name): value for name, value in _values(side, grid, form).items()}
    if grid.walk:
        values |= grid.walk._asdict() | {"pieces": grid.pieces}
    if task.rope:
        values |= {f"{name}_table": tuple(table) for name, table in task.rope.tables.items()}
        values["max_position"] = task.rope.max_position
    kernel = f"rotary_{task.stage}" if task.rope else task.stage
    return KernelCall(task.stage, kernel, tensors, values, grid.groups, warps)


def forward(task: NormTask, form: Form, warps: int) -> Plan[KernelCall]:
    """Plans a forward from `form`, which has all that the configuration decides."""
    return Plan([_call(task, grids.forward_grid(task, form.ROWS, form.BLOCK), form, warps)])


def _sum_call(total: Sum, limits: Limits) -> KernelCall:
    block = 8 if total.columns <= 1024 else 16 if total.columns <= 4096 else 32
    tile = 512 if limits.intel else 8192 if limits.kind == "cuda" and block > 16 else 4096
    if total.has_few_blocks:
        block, tile = 256, min(tile, 1024)
    if limits.kind == "cpu":
        block, tile = 4096, 8192
    values: dict[str, object] = {"COLUMNS": total.columns, "ROWS": tile // block, "BLOCK": block}
    values |= {"segments": total.segments, "blocks": total.blocks}
    programs = divide_up(total.columns, block) * total.planes
    return KernelCall("sums", "sum_partials", total.tensors, values, programs, warps=8)


def backward(task: NormTask, form: Form, warps: int, resident: int, limits: Limits) -> Plan[KernelCall]:
    launches, sums, scratch = grids.backward_grids(task, form.ROWS, form.BLOCK, resident)
    calls = [
        _call(task, grid, form._replace(MEASURE=measure), warps)
        for grid in launches
        for measure in ((True, False) if "row_sums" in grid.sides[0].tensors else (False,))
    ]
    return Plan([*calls, *(_sum_call(total, limits) for total in sums)], scratch)
