"""Checks a call to a norm, and resolves it to a `NormSpec`."""

import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from ..._core.dtypes import QUANTISED_MAX, statistics_dtype
from ..._core.layout import Tensors
from ..._core.spec import GELUS, NormSpec
from ..._schema.operands import (
    BACKWARD_INPUTS,
    BROADCAST,
    DESTINATIONS,
    NORM_INPUTS,
    ROTATION,
    Dtype,
    Extent,
    Operand,
    gradient_name,
    name_on,
    sides,
)
from ..._schema.ops import GLU_ACTIVATIONS, LABELS, NORM_OPS
from .. import checks
from ..route import Arguments, present
from . import validate_rotation
from .call import NormCall
from .shapes import Backward, Forward, shape_of


class _TooFewDimensions(ValueError, RuntimeError):
    """`F.rms_norm` raises one or the other, depending on torch's version."""


def _label(op: str, name: str) -> str:
    return LABELS.get(op, {}).get(name, name)


def _row_dims(call: NormCall, shape: Sequence[int]) -> int:
    op, wanted = call.op, call.normalized_shape
    if not NORM_OPS[op].takes_shape:
        if len(shape) == 0:
            raise RuntimeError(f"{op}: {_label(op, 'input')} must have at least 1 dimension, got shape []")
        return 1
    if not isinstance(wanted, tuple) or not all(checks.is_integer(size) or size is True for size in wanted):
        raise TypeError(f"{op}: normalized_shape must be a sequence of ints, got {wanted!r}")
    if len(wanted) == 0:
        raise RuntimeError(f"{op}: normalized_shape must have at least 1 dimension, got []")
    if tuple(shape[-len(wanted) :]) != tuple(wanted):
        error = _TooFewDimensions if not NORM_OPS[op].center and len(wanted) > len(shape) else RuntimeError
        raise error(f"{op}: input's shape must end in normalized_shape {list(wanted)}, got {list(shape)}")
    return len(wanted)


def _group_size(call: NormCall, row: Sequence[int]) -> int:
    if call.group_size is None:
        return 0
    size = checks.count(call.op, "group_size", call.group_size)
    if size < 1 or math.prod(row) % size:
        raise ValueError(f"{call.op}: group_size must divide the row's {math.prod(row)} elements, got {size}")
    return size


def _block_size(call: NormCall, tensors: Tensors) -> int:
    op = call.op
    checks.choice(op, "scale_dtype", call.scale_dtype, (torch.float32, torch.float8_e8m0fnu))
    if "scale" in tensors and (call.block_size is not None or call.scale_dtype != torch.float32):
        option = "scale_dtype" if call.block_size is None else "block_size"
        raise ValueError(f"{op}: scale must be None with {option}, which is for scales that the op finds itself")
    if call.block_size is None:
        return 0
    if (size := checks.count(op, "block_size", call.block_size)) < 1:
        raise ValueError(f"{op}: block_size must be positive, got {size}")
    return size


def _check_shape(op: str, label: str, operand: Operand, tensor: Tensor, spec: NormSpec, shape: Sequence[int]) -> None:
    if operand.extent is Extent.BROADCAST:
        checks.broadcasts(op, label, tensor.shape, shape, "the input's shape")
    elif operand.name not in ROTATION:
        checks.shape(op, label, tensor, shape_of(operand.extent, spec, shape))


def _check_operands(op: str, spec: NormSpec, tensors: Tensors, side: int = 0) -> None:
    """Holds one side of a forward's tensors to the shapes and the dtypes that the table gives them."""
    input = tensors["input"]
    for name, tensor in tensors.items():
        label = _label(op, name_on(side, name))
        checks.same_device(op, label, tensor, input)
        if name in DESTINATIONS:
            checks.shape(op, label, tensor, input.shape)
            dtype, option = (spec.out_dtype, "out_dtype") if name == "out" else (spec.sum_dtype, "residual_dtype")
            if tensor.dtype != dtype:
                raise RuntimeError(f"{op}: {label} must have dtype {dtype} (see {option}), got {tensor.dtype}")
        elif NORM_INPUTS[name].extent is not Extent.SCALAR:
            _check_shape(op, label, NORM_INPUTS[name], tensor, spec, input.shape)
        elif tensor.numel() != 1 or (NORM_INPUTS[name].dtype is Dtype.FLOAT32 and tensor.dtype != torch.float32):
            raise ValueError(
                f"{op}: {name} must be one float32 element, got {tensor.dtype} of shape {list(tensor.shape)}"
            )
    if spec.rotary_dim:
        validate_rotation.tables(op, spec.rotary_dim, tensors, _label(op, name_on(side, "input")), input.shape)


def _check_in_place(call: NormCall, spec: NormSpec, tensors: Tensors, side: int) -> None:
    """Overlap is checked when the addresses are known."""
    op, residual = call.op, tensors.get("residual")
    if residual is None and call.rotation is None:
        raise ValueError(f"{op}: inplace={call.inplace!r} needs a residual to overwrite, got None")
    if residual is not None and residual.dtype != spec.sum_dtype:
        raise RuntimeError(f"{op}: in place, residual must have the sum's dtype {spec.sum_dtype}, got {residual.dtype}")
    if call.inplace != "residual" and (dtype := tensors["input"].dtype) != spec.out_dtype:
        label = _label(op, name_on(side, "input"))
        raise RuntimeError(f"{op}: in place, {label} must have the result's dtype {spec.out_dtype}, got {dtype}")


def _check_options(call: NormCall) -> None:
    op = call.op
    checks.backend(op, call.backend)
    checks.choice(op, "rounding", call.rounding, ("once", "llama"))
    checks.choice(op, "activation", call.activation, GLU_ACTIVATIONS if op == "glu" else GLU_ACTIVATIONS[:2])
    checks.choice(op, "inplace", call.inplace, (False, True) if call.rotation else (False, True, "residual"))
    checks.float_dtype(op, "residual_dtype", call.residual_dtype)
    if NORM_OPS[op].quantised:
        checks.choice(op, "dtype", call.out_dtype, tuple(QUANTISED_MAX))
    else:
        checks.float_dtype(op, "out_dtype", call.out_dtype)
    if NORM_OPS[op].center and call.eps is None:
        raise TypeError(f"{op}: eps must be a number, got None")


def _side_spec(call: NormCall, tensors: Tensors, side: int) -> NormSpec:
    op, kind = call.op, NORM_OPS[call.op]
    input, weight = tensors["input"], tensors.get("weight")
    dims = _row_dims(call, input.shape)
    _check_options(call)

    other = tensors.get("gate" if kind.elementwise and kind.gated else "residual")
    source_dtype = call.residual_dtype or (
        input.dtype if other is None else torch.promote_types(input.dtype, other.dtype)
    )
    normalise = not kind.elementwise and (call.rotation is None or call.rotation.norm is not None)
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
        group_size=_group_size(call, input.shape[input.ndim - dims :]),
        weight_offset=checks.number(op, "weight_offset", call.weight_offset),
        sum_dtype=source_dtype if normalise and (kind.adds or other is not None) else None,
        normalised_dtype=normalised_dtype,
        product_dtype=product_dtype,
        gate_first=bool(call.gate_first),
        silu=kind.gated and call.activation == "silu",
        gelu=GELUS.get(call.activation),
        normalise=normalise,
        input_factor=1.0 if call.input_factor is None else checks.number(op, "input_scale", call.input_factor),
        modulation_offset=checks.number(op, "modulation_offset", call.modulation_offset),
        block_size=_block_size(call, tensors),
        scale_dtype=None if call.scale_dtype == torch.float32 else call.scale_dtype,
    )
    if call.rotation is not None:
        spec = validate_rotation.resolve(op, call.rotation, spec, tensors, side)
    _check_operands(op, spec, tensors, side)
    if call.inplace:
        _check_in_place(call, spec, tensors, side)
    return spec


def norm_spec(call: NormCall, arguments: Arguments) -> NormSpec:
    """`arguments` holds NORM_INPUTS, and `out`. With two sides, both are checked, and the spec is q's."""
    op, kind = call.op, NORM_OPS[call.op]
    required = [_label(op, "input"), *(["gate"] if kind.gated else ["cos"] if kind.rotary else [])]
    checks.tensors(op, {_label(op, name): value for name, value in arguments.items()}, required)
    tensors = present(arguments)
    if kind.rotary:
        validate_rotation.heads(op, tensors, "input")
    return [_side_spec(call, own, side) for side, own in enumerate(sides(tensors))][0]  # noqa: RUF015


def _check_rows(op: str, spec: NormSpec, shape: Sequence[int]) -> None:
    if (
        not 0 < spec.dims <= len(shape)
        or spec.group_size < 0
        or math.prod(shape[-spec.dims :]) % (spec.group_size or 1)
    ):
        raise RuntimeError(
            f"{op}: shape {list(shape)} has no rows of {spec.dims} dimensions in groups of {spec.group_size}"
        )


def forward(settings: Forward, tensors: Tensors) -> None:
    """For a call whose spec was made earlier, by a trace or by a GEMM's forward, from other tensors."""
    op = "xpunorm's norm"
    checks.tensors(op, {name: tensor for name, tensor in tensors.items() if name not in DESTINATIONS}, ())
    _check_steps(op, settings.spec, tensors, "input")
    for side, own in enumerate(sides(tensors)):
        _check_rows(op, settings.spec, own["input"].shape)
        _check_operands(op, settings.spec, own, side)


def _check_steps(op: str, spec: NormSpec, tensors: Tensors, lead: str) -> None:
    """No function makes these combinations, and the kernels do not have them."""
    modulated = "modulation_scale" in tensors or "modulation_shift" in tensors
    if bool(spec.rotary_dim) != ("cos" in tensors) or (modulated and ("gate" in tensors or not spec.normalise)):
        raise RuntimeError(f"{op}: no function takes {list(tensors)} with {spec}")
    if spec.rotary_dim:
        validate_rotation.heads(op, tensors, lead)
    if validate_rotation.sides_differ(tensors):
        raise RuntimeError(f"{op}: q's tensors and k's must be alike in dtype and rank")


def _needed(spec: NormSpec, wanted: Collection[str], tensors: Tensors) -> list[str]:
    """By one side of a backward."""
    needed = ["grad_out", *[name for name in BROADCAST if gradient_name(name) in wanted]]
    needed += ["source", "stats"] if spec.normalise else ["source"] if "gate" in tensors else []
    return needed + (["input"] if "grad_input_scale" in wanted else [])


def backward(settings: Backward, tensors: Tensors) -> None:
    """What a forward saved can change before the backward: by `tensor.data = ...`, or in a hook."""
    op, spec = "xpunorm's backward, whose saved tensors must stay as the forward left them", settings.spec
    each_side, each_wanted = sides(tensors), sides(dict(settings.wanted))
    checks.tensors(op, tensors, ())
    for side, own in enumerate(each_side):
        wanted = each_wanted[side] if len(each_wanted) == len(each_side) else {}
        needed = _needed(spec, wanted, own)
        checks.tensors(op, {name: own.get(name) for name in needed}, needed)
        shape = own["grad_out"].shape
        _check_rows(op, spec, shape)
        for name, tensor in own.items():
            _check_shape(op, name, BACKWARD_INPUTS[name], tensor, spec, shape)
        if spec.rotary_dim and "cos" in own:
            validate_rotation.tables(op, spec.rotary_dim, own, "grad_out", shape)
        real = statistics_dtype([spec.sum_dtype, *wanted.values(), *[each.dtype for each in own.values()]])
        if spec.normalise and own["stats"].dtype != real:
            raise RuntimeError(f"{op}: stats must have dtype {real}, got {own['stats'].dtype}")
        if "grad_input" not in wanted or ("gate" in own) != ("grad_gate" in wanted):
            raise RuntimeError(
                f"{op}: it gives the gradients of the input and of any gate, and {list(wanted)} are wanted"
            )
    _check_steps(op, spec, tensors, "grad_out")


def trainable(call: NormCall, tensors: Tensors) -> None:
    if NORM_OPS[call.op].quantised:
        raise RuntimeError(f"{call.op} is for inference, and an argument needs a gradient; use torch.no_grad()")
    if call.inplace or "out" in tensors:
        option = "inplace" if call.inplace else "out"
        raise RuntimeError(f"{call.op}: {option} cannot be used where an argument needs a gradient")
