"""Checks a call to a norm, and resolves it to a `NormSpec`."""

import math
from collections.abc import Sequence

import torch

from ..._core.dtypes import QUANTISED_MAX, statistics_dtype
from ..._core.layout import Tensors
from ..._core.spec import NormSpec
from ..._schema.operands import BACKWARD_INPUTS, DESTINATIONS, NORM_INPUTS, Dtype, Extent
from ..._schema.ops import NORM_OPS
from .. import checks
from ..route import Arguments
from .call import NormCall
from .shapes import Backward, Forward, shape_of


class _TooFewDimensions(ValueError, RuntimeError):
    """`F.rms_norm` raises one or the other, depending on torch's version."""


def _row_dims(call: NormCall, shape: Sequence[int]) -> int:
    op, wanted = call.op, call.normalized_shape
    if not NORM_OPS[op].takes_shape:
        if len(shape) == 0:
            raise RuntimeError(f"{op}: input must have at least 1 dimension, got shape []")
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
    size = call.group_size
    if size is None:
        return 0
    if not checks.is_integer(size):
        raise TypeError(f"{call.op}: group_size must be an int, got {type(size).__name__}")
    if size < 1 or math.prod(row) % size:
        raise ValueError(f"{call.op}: group_size must divide the row's {math.prod(row)} elements, got {size}")
    return size if isinstance(size, torch.SymInt) else int(size)


def _check_operands(op: str, spec: NormSpec, tensors: Tensors) -> None:
    """Holds a forward's tensors to the shapes and the dtypes that the table gives them."""
    input = tensors["input"]
    for name, tensor in tensors.items():
        checks.same_device(op, name, tensor, input)
        if name in DESTINATIONS:
            checks.shape(op, name, tensor, input.shape)
            dtype, option = (spec.out_dtype, "out_dtype") if name == "out" else (spec.sum_dtype, "residual_dtype")
            if tensor.dtype != dtype:
                raise RuntimeError(f"{op}: {name} must have dtype {dtype} (see {option}), got {tensor.dtype}")
        elif NORM_INPUTS[name].extent is not Extent.SCALAR:
            checks.shape(op, name, tensor, shape_of(NORM_INPUTS[name].extent, spec, input.shape))
        elif tensor.numel() != 1 or (NORM_INPUTS[name].dtype is Dtype.FLOAT32 and tensor.dtype != torch.float32):
            raise ValueError(
                f"{op}: {name} must be one float32 element, got {tensor.dtype} of shape {list(tensor.shape)}"
            )


def _check_in_place(call: NormCall, spec: NormSpec, tensors: Tensors) -> None:
    """Overlap is checked when the addresses are known."""
    op, residual = call.op, tensors.get("residual")
    if residual is None:
        raise ValueError(f"{op}: inplace={call.inplace!r} needs a residual to overwrite, got None")
    if residual.dtype != spec.sum_dtype:
        raise RuntimeError(f"{op}: in place, residual must have the sum's dtype {spec.sum_dtype}, got {residual.dtype}")
    if call.inplace != "residual" and (dtype := tensors["input"].dtype) != spec.out_dtype:
        raise RuntimeError(f"{op}: in place, input must have the result's dtype {spec.out_dtype}, got {dtype}")


def _check_options(call: NormCall) -> None:
    op = call.op
    checks.backend(op, call.backend)
    checks.choice(op, "rounding", call.rounding, ("once", "llama"))
    checks.choice(op, "activation", call.activation, ("silu", "sigmoid"))
    checks.choice(op, "inplace", call.inplace, (False, True, "residual"))
    checks.float_dtype(op, "residual_dtype", call.residual_dtype)
    if NORM_OPS[op].quantised:
        checks.choice(op, "dtype", call.out_dtype, tuple(QUANTISED_MAX))
    else:
        checks.float_dtype(op, "out_dtype", call.out_dtype)
    if NORM_OPS[op].center and call.eps is None:
        raise TypeError(f"{op}: eps must be a number, got None")


def norm_spec(call: NormCall, arguments: Arguments) -> NormSpec:
    """`arguments` holds NORM_INPUTS, and `out`."""
    op, kind = call.op, NORM_OPS[call.op]
    tensors = checks.tensors(op, arguments, required=("input", "gate") if kind.gated else ("input",))
    input, residual, weight = tensors["input"], tensors.get("residual"), tensors.get("weight")
    dims = _row_dims(call, input.shape)
    _check_options(call)

    sum_dtype = None
    if kind.adds or residual is not None:
        promoted = input.dtype if residual is None else torch.promote_types(input.dtype, residual.dtype)
        sum_dtype = call.residual_dtype or promoted
    source_dtype = sum_dtype or input.dtype
    normalised_dtype = product_dtype = None
    if call.rounding == "llama":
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
        sum_dtype=sum_dtype,
        normalised_dtype=normalised_dtype,
        product_dtype=product_dtype,
        gate_first=bool(call.gate_first),
        silu=kind.gated and call.activation == "silu",
    )
    _check_operands(op, spec, tensors)
    if call.inplace:
        _check_in_place(call, spec, tensors)
    return spec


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
    op, input = "xpunorm's norm", tensors["input"]
    checks.tensors(op, {name: tensor for name, tensor in tensors.items() if name not in DESTINATIONS}, ())
    _check_rows(op, settings.spec, input.shape)
    _check_operands(op, settings.spec, tensors)


def backward(settings: Backward, tensors: Tensors) -> None:
    """What a forward saved can change before the backward: by `tensor.data = ...`, or in a hook."""
    op, (spec, wanted, _) = "xpunorm's backward, whose saved tensors must stay as the forward left them", settings
    checks.tensors(
        op,
        {name: tensors.get(name) for name in BACKWARD_INPUTS},
        [name for name, each in BACKWARD_INPUTS.items() if each.required],
    )
    shape = tensors["grad_out"].shape
    _check_rows(op, spec, shape)
    for name, tensor in tensors.items():
        checks.shape(op, name, tensor, shape_of(BACKWARD_INPUTS[name].extent, spec, shape))
    real = statistics_dtype(
        [spec.sum_dtype, *(dtype for _, dtype in wanted), *(each.dtype for each in tensors.values())]
    )
    if tensors["stats"].dtype != real:
        raise RuntimeError(f"{op}: stats must have dtype {real}, got {tensors['stats'].dtype}")
    if "grad_input" not in dict(wanted) or ("gate" in tensors) != ("grad_gate" in dict(wanted)):
        raise RuntimeError(
            f"{op}: it gives the gradients of the input and of any gate, and {list(dict(wanted))} are wanted"
        )


def trainable(call: NormCall, tensors: Tensors) -> None:
    if NORM_OPS[call.op].quantised:
        raise RuntimeError(f"{call.op} is for inference, and an argument needs a gradient; use torch.no_grad()")
    if call.inplace or "out" in tensors:
        option = "inplace" if call.inplace else "out"
        raise RuntimeError(f"{call.op}: {option} cannot be used where an argument needs a gradient")
