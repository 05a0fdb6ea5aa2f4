"""The calls of a GEMM's kernels, once their tile is chosen: their constants, and their other arguments."""

import ctypes
from dataclasses import replace

from ..._build import catalog
from ..._core import matrices
from ..._core.layout import Layouts
from ..._core.matrices import GemmTask
from ..._core.sizes import divide_up
from ..._core.weights import Format, WeightTask, group_strides
from ..._schema.abi import CHUNK, Activation
from ..._schema.operands import GEMM_STEP_OPERANDS, PRODUCTS, Product
from ..plan import Plan, next_power_of_two
from . import plan_norm
from .kernel_call import KernelCall, type_constants
from .limits import Limits

_DEQUANTISING_GROUP = 256
_OF_THE_OUTPUT_NORM = ("output_sum", "output_norm_weight", "stats")


def _product(place: str, layouts: Layouts, names: Product, pitch: int) -> tuple[dict[str, str], dict[str, float]]:
    """Returns the pointers and the numbers of the `ProductArgs` at that place."""
    pointers = {"weight": names.weight, "weight_scale": names.scale, "zero_point": names.zero_point}
    pointers |= {"codebook": names.codebook, "bias": names.bias, "out": names.out}
    numbers = dict(
        zip(("scale_row", "scale_group", "zero_row", "zero_group"), group_strides(layouts, names), strict=True)
    )
    weight = layouts[names.weight]
    numbers |= {"pitch": pitch * weight.dtype.itemsize if names.scale in layouts else pitch, "n": weight.shape[-2]}
    return (
        {f"{place}.{pointer}": name for pointer, name in pointers.items() if name in layouts},
        {f"{place}.{field}": value for field, value in numbers.items()},
    )


def _format_constants(format: Format) -> dict[str, int]:
    types = {"weight": format.dtype, "weight_scale": format.scale, "zero_point": format.zero_point}
    types["codebook"] = format.codebook
    return type_constants(types) | {"group": format.group, "high_first": format.high_first}


def dequantising(task: WeightTask, limits: Limits) -> Plan[KernelCall]:
    tensors, fields = _product("product", task.layouts, PRODUCTS[0], task.pitch)
    group_size = min(_DEQUANTISING_GROUP, limits.max_group)
    constants = _format_constants(task.format) | type_constants({"out": task.layouts["out0"].dtype})
    pieces = task.n * divide_up(task.k, task.format.per_access if task.aligned else CHUNK)
    call = KernelCall(
        catalog.dequantise(task.aligned),
        limits.target,
        constants | {"lanes": group_size},
        fields | {"k": task.k},
        divide_up(pieces, group_size),
        group_size,
        tensors=tensors,
    )
    return Plan([call])


def _scaled(task: GemmTask, limits: Limits) -> tuple[GemmTask, Plan[KernelCall]]:
    """Moves the norm's weight into copies of the GEMM's weights.

    Returns the new task, and the plan that makes those.
    """
    layouts, calls = dict(task.layouts), []
    factor, scratch = layouts.pop("input_norm_weight"), {}
    for names, n in zip(task.products, task.ns, strict=True):
        weight, name = layouts[names.weight], _scaled_name(names)
        scratch[name] = layouts[names.weight] = weight.copied()
        copying = WeightTask({"weight0": weight, "out0": weight}, task.format, n, task.k, task.pitches[names.weight])
        (call,) = dequantising(copying, limits).calls
        constants = call.constants | type_constants({"norm_weight": factor.dtype})
        fields = call.fields | {"weight_offset": _fields(task)["weight_offset"]}
        tensors = {"product.weight": names.weight, "product.out": name, "norm_weight": "input_norm_weight"}
        calls.append(replace(call, constants=constants, fields=fields, tensors=tensors))
    pitches = task.pitches | {names.weight: task.k for names in task.products}
    return replace(task, layouts=layouts, pitches=pitches), Plan(calls, scratch)


def _scaled_name(names: Product) -> str:
    return f"scaled_{names.weight}"


def _fields(task: GemmTask) -> dict[str, float]:
    fields: dict[str, float] = {"m": task.m, "k": task.k}
    # Through c_float, which makes infinity of a number that is too large for it.
    fields |= {
        name: ctypes.c_float(getattr(task.spec, name)).value for name in ("eps", "weight_offset", "alpha", "beta")
    }
    fields |= {f"{name}_pitch": task.pitches.get(name, 0) for name in ("input", "input_residual", "output_residual")}
    fields |= {
        f"{name}_batch": task.batch_steps.get(name, 0) for name in ("input", "output_residual", "output_norm_weight")
    }
    return fields | {"weight_batch": task.batch_steps["weight0"], "bias_batch": task.batch_steps.get("bias0", 0)}


def _epilogue(task: GemmTask, outputs: int, items: int, rows: int, limits: Limits) -> dict[str, int]:
    """Returns the epilogue's constants. A block with a work-item for each result is fastest without vectors."""
    aligned = "output_residual" not in task.layouts or task.is_aligned("output_residual")
    vectors = aligned and not any(size % CHUNK for size in (outputs, *task.ns)) and rows * outputs > items
    lanes = next_power_of_two(outputs // (CHUNK if vectors else 1) + 1) // 2
    return {"vectors": vectors, "lanes": min(lanes, limits.sub_group)}


def gemm(task: GemmTask, template: KernelCall, many_rows: bool, limits: Limits) -> Plan[KernelCall]:
    """Completes `template`, which has all that the configuration decides, and adds any launches before and after it."""
    first = Plan[KernelCall]([])
    if many_rows and "input_norm_weight" in task.layouts:
        task, first = _scaled(task, limits)
    shape, glu = template.constants, task.spec.glu
    rows, outputs = shape["rows"] * shape["down"], shape["columns"] * shape["across"] // (2 if glu else 1)
    blocks = task.column_blocks(outputs)
    spans_row = blocks == 1  # if not, a norm after the product is a launch of its own
    tensors, fields = (
        {name: name for name in GEMM_STEP_OPERANDS if name in task.layouts},
        _fields(task) | {"tiles": blocks},
    )
    for at, names in enumerate(task.products):
        pointers, numbers = _product(f"products[{at}]", task.layouts, names, task.pitches[names.weight])
        pointers |= {f"products[{at}].weight": _scaled_name(names)} if first.calls else {}
        tensors, fields = tensors | pointers, fields | numbers
    scratch = first.scratch
    later = []
    if task.spec.output_norm and not spans_row:
        tensors = {pointer: name for pointer, name in tensors.items() if name not in _OF_THE_OUTPUT_NORM}
        tensors["products[0].out"], scratch = matrices.sum_buffer(task)
        norm, norm_tensors = matrices.second_pass(task)
        later = [call.on(norm_tensors) for call in plan_norm.PLANNER.plan(norm, limits, {}).calls]

    layouts = task.layouts | scratch
    types = {name: layouts[name].dtype for name in GEMM_STEP_OPERANDS if name in tensors}
    types |= {"out": layouts[tensors["products[0].out"]].dtype} | ({"bias": task.dtype} if task.biased else {})
    constants = shape | type_constants(types) | _format_constants(task.format)
    constants |= {"input_norm": task.spec.input_norm, "output_norm": task.spec.output_norm and spans_row}
    constants |= {"offset": task.spec.weight_offset != 0}
    constants |= {"gated": bool(glu), "activation": Activation[glu or "sigmoid"], "weights": len(task.ns)}
    constants |= {"batched": task.batch > 1} | _epilogue(task, outputs, template.group_size, rows, limits)
    groups = blocks * divide_up(task.m, rows) * task.batch
    call = replace(template, constants=constants, fields=fields, groups=groups, tensors=tensors)
    return Plan([*first.calls, call, *later], scratch)
