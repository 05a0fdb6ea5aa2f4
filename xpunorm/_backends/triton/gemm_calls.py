"""The calls of a GEMM's kernels, once their tile is chosen."""

from dataclasses import dataclass

import torch

from ..._core import matrices
from ..._core.dtypes import dtype_name
from ..._core.matrices import GemmTask
from ..._core.sizes import divide_up
from ..._core.weights import Format, WeightTask, group_strides
from ..._schema.operands import MAX_WEIGHTS, PRODUCTS
from ..plan import Plan, next_power_of_two
from . import plan_norm
from .form import Quantisation
from .kernel_call import Descriptor, KernelCall, Limits, TileConfig


@dataclass(frozen=True)
class GemmConfig(TileConfig):
    depth: int
    warps: int
    stages: int
    sweep: int = 0  # linear_rms_norm: 1 has a program take every tile of its rows, so one kernel does it all
    prescale: int = 0  # rms_norm_linear: 1 first makes a copy of the weight times the norm's weight
    descriptors: int = 0  # 1 loads the tiles through tensor descriptors, where the device and the operands allow it


def _quantisation(format: Format, limits: Limits) -> Quantisation:
    if format.scale is None:
        return Quantisation()
    zero = (
        ""
        if format.zero_point is None
        else "float"
        if format.zero_point.is_floating_point
        else dtype_name(format.zero_point)
    )
    kind = "uint8" if format.dtype == torch.int32 else format.kind
    return Quantisation(kind, format.group, zero, limits.kind == "cuda" and limits.native_fp8, format.high_first)


def dequantising(task: WeightTask, limits: Limits) -> Plan[KernelCall]:
    tile = 512 if limits.intel else 4096
    depth = min(max(next_power_of_two(task.k), 2), 512)
    values: dict[str, object] = {"strides": (task.pitch, *group_strides(task.layouts, PRODUCTS[0]))}
    values |= {"n": task.n, "k": task.k, "Q": _quantisation(task.format, limits), "ROWS": tile // depth, "DEPTH": depth}
    programs = divide_up(task.n, tile // depth) * divide_up(task.k, depth)
    return Plan([KernelCall("weights", "dequantise", {name: name for name in task.layouts}, values, programs, 4)])


def _call(
    task: GemmTask, config: GemmConfig, tensors: dict[str, str], values: dict[str, object], across: int, pitch: int
) -> KernelCall:
    """Returns the GEMM's own call. `across` programs share their rows, and `pitch` is that of the first weight."""
    descriptors = {}
    if config.descriptors:
        tensors = tensors | {"input_tiles": "input", "weight_tiles": tensors["weight0"]}
        descriptors = {
            "input_tiles": Descriptor((task.m, task.k), (task.pitches["input"], 1), (config.rows, config.depth)),
            "weight_tiles": Descriptor((task.ns[0], task.k), (pitch, 1), (config.columns, config.depth)),
        }
    values |= {"m": task.m, "k": task.k, "weight_offset": task.spec.weight_offset}
    values["eps"] = task.spec.eps if task.spec.input_norm or task.spec.output_norm else None
    values |= {
        "EVEN": task.k % config.depth == 0,
        "ROWS": config.rows,
        "COLUMNS": config.columns,
        "DEPTH": config.depth,
    }
    module, kernel = ("linear_norm", "linear_rms_norm") if task.spec.output_norm else ("norm_linear", "rms_norm_linear")
    programs = divide_up(task.m, config.rows) * task.batch * across
    return KernelCall(module, kernel, tensors, values, programs, config.warps, config.stages, descriptors)


def _scales_in_bfloat16(task: GemmTask, config: GemmConfig, limits: Limits) -> bool:
    """Whether to multiply the input by the norm's weight in bfloat16, and not in float32.

    That product rounds once too, in a quarter of the instructions, but the interpreter cannot take it.

    The compiler then has each warp scale the rows that it multiplies. In a small tile all warps have
    the same rows, and it took 30 us against 21.
    """
    dtypes = {
        task.dtype,
        *(task.layouts[name].dtype for name in ("input", "input_norm_weight") if name in task.layouts),
    }
    plain = not task.spec.weight_offset and not task.adds
    return dtypes == {torch.bfloat16} and plain and config.rows >= 64 and limits.kind != "cpu"


def norm_linear(task: GemmTask, config: GemmConfig, limits: Limits) -> Plan[KernelCall]:
    tensors, pitches = {name: name for name in task.layouts}, [task.pitches.get(each.weight, 0) for each in PRODUCTS]
    calls, scratch = [], {}
    # The product of the two weights could leave float16's range, and the copy's rows must stay aligned.
    scalable = len(task.ns) == 1 and task.dtype != torch.float16 and not (config.descriptors and task.k % 8)
    if config.prescale and scalable and not task.quantised and "input_norm_weight" in tensors:
        scratch["scaled"] = task.layouts["weight0"].copied()
        sizes: dict[str, object] = {
            "pitch": pitches[0],
            "k": task.k,
            "weight_offset": task.spec.weight_offset,
            "BLOCK": 1024,
        }
        calls.append(KernelCall("norm_linear", "scale_weight", tensors | {"scaled": "scaled"}, sizes, task.ns[0], 4))
        del tensors["input_norm_weight"]
        tensors["weight0"], pitches[0] = "scaled", task.k
    if task.biased:
        tensors["any_bias"] = next(each.bias for each in task.products if each.bias in task.layouts)
    tiles = task.column_blocks(config.columns)
    values: dict[str, object] = {
        f"strides{at}": (pitches[at], *group_strides(task.layouts, each)) for at, each in enumerate(task.products)
    }
    values |= {"pitches": (task.pitches["input"], task.pitches.get("input_residual", 0)), "tiles": tiles}
    values |= {"ns": (*task.ns, 0, 0, 0)[:MAX_WEIGHTS], "Q": _quantisation(task.format, limits), "GLU": task.spec.glu}
    values |= {
        "SUM": task.spec.input_sum_dtype,
        "DTYPE": task.dtype,
        "NARROW": _scales_in_bfloat16(task, config, limits),
    }
    return Plan([*calls, _call(task, config, tensors, values, tiles, pitches[0])], scratch)


def linear_norm(task: GemmTask, config: GemmConfig, limits: Limits) -> Plan[KernelCall]:
    spec, tiles = task.spec, task.column_blocks(config.columns)
    whole = tiles == 1 or config.sweep
    total, scratch = matrices.sum_buffer(task) if tiles > 1 else ("output_sum", {})
    tensors = {name: name for name in task.layouts} | {
        "weight": "weight0",
        "bias": "bias0",
        "total": total,
        "out": "out0",
    }
    later = []
    if not whole:
        tensors = {
            pointer: name for pointer, name in tensors.items() if pointer not in ("out", "stats", "output_norm_weight")
        }
        norm, norm_tensors = matrices.second_pass(task)
        later = [call.on(norm_tensors) for call in plan_norm.PLANNER.plan(norm, limits, {}).calls]
    batched = ("input", "weight0", "output_residual", "bias0", "output_norm_weight")
    values: dict[str, object] = {
        "pitches": tuple(task.pitches.get(name, 0) for name in batched[:3]),
        "batch_steps": tuple(task.batch_steps.get(name, 0) for name in batched),
        "alpha": None if spec.alpha == 1 else spec.alpha,
        "beta": None if spec.beta == 1 else spec.beta,
        "N": task.ns[0],
        "SPAN": config.columns * (tiles if whole else 1),
    }
    return Plan([_call(task, config, tensors, values, 1 if whole else tiles, task.pitches["weight0"]), *later], scratch)
