"""Checks a call of a norm and resolves it to a `NormSpec`, or checks tensors against a spec that was made earlier."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.dtypes import QUANTISED_MAX, statistics_dtype
from ..._core.layout import Tensors
from ..._core.results import shape_of
from ..._core.spec import InPlace, NormSpec
from ..._schema.operands import BROADCAST, DESTINATIONS, ROTATION, STAGES, Extent, gradient_name, name_on, sides
from ..._schema.ops import GLU_ACTIVATIONS, LABELS, NORM_OPS
from .. import checks, route
from ..family import Arguments
from . import validate_rope


class NormCall(NamedTuple):
    """The arguments of a public norm function that are not tensors, as given and unchecked."""

    op: str
    eps: float | None = None
    backend: str | None = None
    normalized_shape: Sequence[int] = ()  # unused where the op takes the last dimension
    weight_offset: float = 0.0
    rounding: str = "once"
    group_size: int | None = None
    out_dtype: torch.dtype | None = None
    memory_efficient: bool = False
    modulation_offset: float = 1.0
    residual_dtype: torch.dtype | None = None
    return_residual: bool = True
    inplace: InPlace = False
    gate_first: bool = False
    activation: str = "sigmoid"
    input_factor: object = None  # input_scale, unless that is a tensor
    block_size: int | None = None
    scale_dtype: torch.dtype = torch.float32
    head_norm: str | None = "head"  # the `norm` of `qk_norm_rope`
    interleaved: bool = False
    rotary_dim: int | None = None


class _TooFewDimensions(ValueError, RuntimeError):
    """An error of both the types that `F.rms_norm` raises for this, depending on torch's version."""


def _label(op: str, name: str, side: int = 0) -> str:
    """Returns what the user calls an operand."""
    return LABELS.get(op, {}).get(name_on(side, name), name)


def sizes(call: NormCall) -> None:
    """Refuses a size that is no integer. This runs before the cache is asked, which would take 8.0 for 8."""
    shape = call.normalized_shape
    for size in (*shape, call.group_size, call.block_size, call.rotary_dim) if isinstance(shape, tuple) else (0.0,):
        if size is not None and type(size) is not int:
            break
    else:
        return
    call = checks.with_numbers(call)
    if not isinstance(shape, tuple) or not all(checks.is_integer(n) or n is True for n in call.normalized_shape):
        raise TypeError(f"{call.op}: normalized_shape must be a sequence of ints, got {shape!r}")
    for name in ("group_size", "block_size", "rotary_dim"):
        if (size := getattr(call, name)) is not None and not checks.is_integer(size):
            raise TypeError(f"{call.op}: {name} must be an int, got {type(size).__name__}")


def _check_options(call: NormCall, tensors: Tensors) -> None:
    op, kind = call.op, NORM_OPS[call.op]
    checks.backend_for_call(op, call.backend)
    checks.choice(op, "rounding", call.rounding, ("once", "llama"))
    checks.choice(op, "activation", call.activation, GLU_ACTIVATIONS if op == "glu" else GLU_ACTIVATIONS[:2])
    checks.choice(op, "inplace", call.inplace, (False, True) if kind.rotary else (False, True, "residual"))
    checks.choice(op, "norm", call.head_norm, ("head", "all_heads", None))
    checks.choice(op, "scale_dtype", call.scale_dtype, (torch.float32, torch.float8_e8m0fnu))
    checks.float_dtype(op, "residual_dtype", call.residual_dtype)
    if kind.quantised:
        checks.choice(op, "dtype", call.out_dtype, tuple(QUANTISED_MAX))
    else:
        checks.float_dtype(op, "out_dtype", call.out_dtype)
    if kind.center and call.eps is None:
        raise TypeError(f"{op}: eps must be a number, got None")
    if call.block_size is not None and call.block_size < 1:
        raise ValueError(f"{op}: block_size must be positive, got {call.block_size}")
    if "scale" in tensors and (call.block_size is not None or call.scale_dtype != torch.float32):
        option = "scale_dtype" if call.block_size is None else "block_size"
        raise ValueError(f"{op}: scale must be None with {option}, which is for scales that the op finds itself")
    if call.inplace and "residual" not in tensors and not kind.rotary:
        raise ValueError(f"{op}: inplace={call.inplace!r} needs a residual to overwrite, got None")


def _row(call: NormCall, shape: Sequence[int]) -> tuple[int, int]:
    """Returns how many dimensions make a row, and the size of its groups, or 0 if it has none."""
    op, row = call.op, tuple(call.normalized_shape if NORM_OPS[call.op].takes_shape else shape[-1:])
    if len(row) == 0:
        name = "normalized_shape" if NORM_OPS[op].takes_shape else _label(op, "input")
        raise RuntimeError(f"{op}: {name} must have at least 1 dimension, got []")
    if tuple(shape[-len(row) :]) != row:
        error = _TooFewDimensions if not NORM_OPS[op].center and len(row) > len(shape) else RuntimeError
        raise error(f"{op}: input's shape must end in normalized_shape {list(row)}, got {list(shape)}")
    if call.group_size is not None and (call.group_size < 1 or math.prod(row) % call.group_size):
        raise ValueError(f"{op}: group_size must divide the row's {math.prod(row)} elements, got {call.group_size}")
    return len(row), checks.as_size(call.group_size or 0)


def _side_spec(call: NormCall, tensors: Tensors, side: int, trainable: bool) -> NormSpec:
    op, kind = call.op, NORM_OPS[call.op]
    input, weight = tensors["input"], tensors.get("weight")
    dims, group_size = _row(call, input.shape)
    rotary_dim = 0
    if kind.rotary:
        dims, group_size, rotary_dim = validate_rope.geometry(op, call.head_norm, call.rotary_dim, tensors, side)
    other = tensors.get("gate" if kind.elementwise and kind.gated else "residual")
    source_dtype = call.residual_dtype or torch.promote_types(input.dtype, (input if other is None else other).dtype)
    normalise = not kind.elementwise and call.head_norm is not None
    normalised_dtype = product_dtype = None
    if call.rounding == "llama" and normalise:
        narrower = call.out_dtype is not None and call.out_dtype.itemsize < source_dtype.itemsize
        normalised_dtype = call.out_dtype if narrower and call.out_dtype is not None else source_dtype
        product_dtype = torch.promote_types(normalised_dtype, normalised_dtype if weight is None else weight.dtype)
    spec = NormSpec(
        eps=checks.eps(op, call.eps, source_dtype),
        out_dtype=call.out_dtype or product_dtype or source_dtype,
        center=kind.center,
        dims=dims,
        group_size=group_size,
        weight_offset=checks.number(op, "weight_offset", call.weight_offset),
        sum_dtype=source_dtype if normalise and (kind.adds or other is not None) else None,
        normalised_dtype=normalised_dtype,
        product_dtype=product_dtype,
        gate_first=bool(call.gate_first),
        activation=call.activation,
        normalise=normalise,
        input_factor=1.0 if call.input_factor is None else checks.number(op, "input_scale", call.input_factor),
        modulation_offset=checks.number(op, "modulation_offset", call.modulation_offset),
        block_size=checks.as_size(call.block_size or 0),
        scale_dtype=None if call.scale_dtype == torch.float32 else call.scale_dtype,
        rotary_dim=rotary_dim,
        interleaved=bool(call.interleaved),
        keep_sum=bool(call.return_residual) or trainable,
        trainable=trainable,
        memory_efficient=bool(call.memory_efficient),
    )
    _check_operands(op, spec, tensors, side)
    return spec


def resolve(call: NormCall, arguments: Arguments) -> NormSpec:
    """Checks the call, and returns its spec. Where there are q and k, both are checked, and the spec is q's."""
    op, kind, tensors = call.op, NORM_OPS[call.op], route.present(arguments)
    required = ["input", *(["gate"] if kind.gated else ["cos"] if kind.rotary else [])]
    checks.tensors(op, arguments, required, LABELS.get(op, {}))
    _check_options(call, tensors)
    if kind.rotary:
        validate_rope.heads(op, tensors, "input")
    has_backward = not (kind.quantised or call.inplace or "out" in tensors)
    trainable = has_backward and route.keeps_for_backward(tensors)
    specs = [_side_spec(call, own, side, trainable) for side, own in enumerate(sides(tensors))]
    if not has_backward and route.needs_grad(tensors):
        if kind.quantised:
            raise RuntimeError(f"{op} is for inference, and an argument needs a gradient; use torch.no_grad()")
        option = "inplace" if call.inplace else "out"
        raise RuntimeError(f"{op}: {option} cannot be used where an argument needs a gradient")
    return specs[0]


def _check_destination(op: str, spec: NormSpec, name: str, tensors: Tensors, side: int) -> None:
    """Checks its dtype. Overlap is checked in each call, once the addresses are known."""
    is_out, tensor = name == "out", tensors[name]
    dtype, what, operand = (spec.out_dtype, "result", "input") if is_out else (spec.sum_dtype, "sum", "residual")
    if tensor.dtype != dtype and tensor is tensors.get(operand):
        label = _label(op, operand, side)
        raise RuntimeError(f"{op}: in place, {label} must have the {what}'s dtype {dtype}, got {tensor.dtype}")
    if tensor.dtype != dtype:
        raise RuntimeError(f"{op}: {name} must have dtype {dtype} (see out_dtype), got {tensor.dtype}")


def _check_operands(op: str, spec: NormSpec, tensors: Tensors, side: int) -> None:
    """Holds one side's tensors to the shapes that the table of operands gives them."""
    # Not `spec.stage`: torch 2.8's Dynamo cannot read a named tuple's property.
    lead, stage = ("grad_out", "backward") if spec.wanted else ("input", "forward")
    shape, table = tensors[lead].shape, STAGES[stage]
    row = math.prod(shape[-spec.dims :])
    if not 0 < spec.dims <= len(shape) or spec.group_size < 0 or row % (spec.group_size or 1):
        raise RuntimeError(f"{op}: {list(shape)} has no rows of {spec.dims} dimensions in groups of {spec.group_size}")
    for name, tensor in tensors.items():
        label, extent = _label(op, name, side), table[name].extent
        if extent is Extent.BROADCAST:
            checks.broadcasts(op, label, tensor.shape, shape, "the input's shape")
        elif extent is Extent.SCALAR:
            _check_scalar(op, name, tensor)
        elif name not in ROTATION:
            checks.shape(op, label, tensor, shape_of(extent, spec, shape))
        if name in DESTINATIONS:
            _check_destination(op, spec, name, tensors, side)
    if spec.rotary_dim:
        validate_rope.tables(op, spec.rotary_dim, tensors, _label(op, lead, side), shape)


def _check_scalar(op: str, name: str, tensor: Tensor) -> None:
    if tensor.numel() != 1 or tensor.dtype != torch.float32:
        raise ValueError(f"{op}: {name} must be one float32 element, got {tensor.dtype} of shape {list(tensor.shape)}")


def forward(spec: NormSpec, tensors: Tensors, op: str = "xpunorm's norm", required: Sequence[str] = ("input",)) -> None:
    """Checks tensors against a spec that a trace, or a GEMM's forward, made from other tensors."""
    checks.tensors(op, tensors, required)
    modulated = "modulation_scale" in tensors or "modulation_shift" in tensors
    if bool(spec.rotary_dim) != ("cos" in tensors) or (modulated and ("gate" in tensors or not spec.normalise)):
        raise RuntimeError(f"{op}: no function takes {list(tensors)} with {spec}")  # nor do the kernels
    if spec.rotary_dim:
        validate_rope.heads(op, tensors, required[0])
    for side, own in enumerate(sides(tensors)):
        _check_operands(op, spec, own, side)
    if validate_rope.sides_differ(tensors):
        raise RuntimeError(f"{op}: q's tensors and k's must be alike in dtype and rank")


def backward(spec: NormSpec, tensors: Tensors) -> None:
    """Checks what a forward saved, which can change before the backward: by `tensor.data = ...`, or in a hook."""
    op, wanted = "xpunorm's backward, whose saved tensors must stay as the forward left them", spec.wanted_dtypes()
    required = ["grad_out", *[name for name in BROADCAST if gradient_name(name) in wanted]]
    required += ["source", "stats"] if spec.normalise else ["source"] if "gate" in tensors else []
    required += ["input"] if "grad_input_scale" in wanted else []
    forward(spec, tensors, op, required)
    real = statistics_dtype([spec.sum_dtype, *wanted.values(), *[each.dtype for each in tensors.values()]])
    if spec.normalise and tensors["stats"].dtype != real:
        raise RuntimeError(f"{op}: stats must have dtype {real}, got {tensors['stats'].dtype}")
    has_both_sides = ("grad_out_k" in tensors) == ("grad_input_k" in wanted)
    if "grad_input" not in wanted or not has_both_sides or ("gate" in tensors) != ("grad_gate" in wanted):
        raise RuntimeError(f"{op}: it gives the gradients of each input and of any gate, and {list(wanted)} are wanted")
