"""The one backward of every norm, on every backend and both routes. It is a family of its own, with a traced op."""

from functools import partial

import torch
from torch import Tensor

from ... import _compat
from ..._backends.torch import formulas
from ..._core.layout import Tensors
from ..._core.spec import NormSpec, row_split
from ..._runtime import memory
from ..._schema.operands import (
    NORM_INPUTS,
    STAGES,
    SUM_TERMS,
    UP_TO_THE_BIAS,
    Gradient,
    Saved,
    gradient_name,
    joined,
    name_on,
    sides,
)
from .. import dispatch, registry, route
from ..family import Family, Kept
from . import validate

# Dividing by the weight magnifies the output's rounding, its subnormals most of all.
_SMALLEST_SAFE_WEIGHT = 2.0**-10
_LARGEST_BIAS_RATIO = 4


def _can_rebuild_from_output(spec: NormSpec, tensors: Tensors) -> bool:
    """Whether the normalised value can be worked out from the output. This waits for the device."""
    input, weight, bias = tensors["input"], tensors.get("weight"), tensors.get("bias")
    if tensors.keys() - UP_TO_THE_BIAS or input.numel() == 0:
        return False
    if weight is None and bias is None:
        return True
    if getattr(getattr(torch, input.device.type, None), "is_current_stream_capturing", bool)():
        return False
    scale = 1.0 if weight is None else (weight.detach().float() + spec.weight_offset).abs()
    shift = 0.0 if bias is None else bias.detach().float().abs()
    # No normalised value exceeds sqrt(width), so below the limit the output cannot have overflowed.
    peak = scale * row_split(spec, input.shape)[2] ** 0.5 + shift
    limit = min(torch.finfo(dtype).max for dtype in (spec.out_dtype, spec.product_dtype, torch.float32) if dtype)
    safe = (scale >= _SMALLEST_SAFE_WEIGHT) & (scale * _LARGEST_BIAS_RATIO >= shift) & (peak < limit)
    return bool(torch.as_tensor(safe).all())


def variant(spec: NormSpec, tensors: Tensors) -> tuple[bool, bool]:
    """Says whether the backward will work from the output, and whether a shift is broadcast at this row count."""
    from_output = spec.memory_efficient and _can_rebuild_from_output(spec, tensors)
    return from_output, "modulation_shift" in tensors and tensors["modulation_shift"].shape != tensors["input"].shape


def _is_scaled(spec: NormSpec, tensors: Tensors) -> bool:
    return spec.input_factor != 1 or "input_scale" in tensors


def _is_written(spec: NormSpec, name: str, tensors: Tensors) -> bool:
    """Whether the kernel writes this operand's gradient. It does not if that equals the input's or the result's."""
    kind, tensor, input = NORM_INPUTS[name].gradient, tensors[name], tensors["input"]
    if kind not in (Gradient.ON_DEMAND, Gradient.AS_INPUT) or not tensor.requires_grad:
        return kind is Gradient.ALWAYS
    if kind is Gradient.AS_INPUT:
        return spec.normalise and (tensor.dtype != input.dtype or _is_scaled(spec, tensors))
    return name != "modulation_shift" or tensor.shape != input.shape


def keep(spec: NormSpec, tensors: Tensors, results: Tensors, backend: str | None, variant: tuple[bool] | None) -> Kept:
    """Decides what to save. That never depends on the backend, since a checkpoint may recompute it on another."""
    from_output = variant is not None and variant[0]
    wanted = {gradient_name(name): each.dtype for name, each in tensors.items() if _is_written(spec, name, tensors)}
    trains_tables = any(tensors[name].requires_grad for name in ("cos", "sin") if name in tensors)
    is_saved = {
        Saved.ALWAYS: True,
        Saved.WITH_OUTPUT: from_output or "gate" in tensors or "grad_modulation_scale" in wanted,
        Saved.WITH_SCALE: "grad_input_scale" in wanted,
        Saved.FOR_SHAPE: "grad_modulation_shift" in wanted,
    }
    saved = {}
    if spec.normalise or "gate" in tensors or trains_tables:
        saved["source"] = "out" if from_output else "input" if spec.sum_dtype is None else "residual_out"
        saved |= {"source_k": "input_k"} if "input_k" in tensors else {}
    saved |= {name: name for name in tensors if is_saved.get(NORM_INPUTS[name].saved)}
    saved |= {name: name for name in results if name.startswith("stats")}
    # From the output, rstd cannot be taken again, so a double backward needs the statistics to be an output too.
    outputs = [name for name in results if from_output or not name.startswith("stats")]
    spec = spec.backward(wanted)._replace(from_output=from_output)
    return Kept(saved, outputs, partial(_gradients, spec, backend, trains_tables))


def _gradients(spec: NormSpec, backend: str | None, trains_tables: bool, tensors: Tensors) -> Tensors:
    if (grad_stats := tensors.pop("grad_stats", None)) is not None and "grad_out" not in tensors:
        tensors = {"grad_out": torch.zeros_like(tensors["source"])} | tensors
    if spec.rotary_dim:
        return _through_rope(spec, backend, trains_tables, tensors)
    if "grad_out" not in tensors or "source" not in tensors:
        return _through_sum_alone(spec, backend, tensors)
    results = run(spec, tensors, backend, grad_stats)
    return {"grad_residual": results["grad_input"], "grad_modulation_shift": tensors["grad_out"]} | results


def _through_sum_alone(spec: NormSpec, backend: str | None, tensors: Tensors) -> Tensors:
    """Returns the gradients where there is no norm, or its result was unused. Autograd casts each as it needs."""
    grad, wanted = tensors["grad_out" if "grad_out" in tensors else "grad_residual_out"], spec.wanted_dtypes()
    results = {"grad_input": grad, "grad_residual": grad}
    if _is_scaled(spec, tensors) or (not spec.normalise and "grad_input_bias" in wanted):
        own = {
            name: wanted[name] for name in map(gradient_name, SUM_TERMS) if name in wanted and name != "grad_residual"
        }
        adding = NormSpec(0.0, grad.dtype, normalise=False, input_factor=spec.input_factor).backward(own)
        terms = {name: tensors[name] for name in SUM_TERMS if name in tensors}
        return results | run(adding, {"grad_out": grad} | terms, backend)
    if "grad_input_bias" in wanted:
        results["grad_input_bias"] = grad.to(tensors["stats"].dtype).sum_to_size(grad.shape[-1:])
    return results


def _through_rope(spec: NormSpec, backend: str | None, trains_tables: bool, tensors: Tensors) -> Tensors:
    """Returns the gradients for q and for k, or for the one whose result was used."""
    wanted = sides(spec.wanted_dtypes())
    unused = [at for at in range(len(wanted)) if name_on(at, "grad_out") not in tensors]
    for at in unused:
        spec, tensors = spec.backward(wanted[1 - at]), sides(tensors)[1 - at]
    results = run(spec, tensors, backend)
    results = joined([{}, results]) if unused == [0] else results
    if trains_tables:
        # Under a dispatch mode, torch cannot add a number to one of its zero tensors.
        real = {name: each.clone() if _compat.is_zero_tensor(each) else each for name, each in tensors.items()}
        results |= formulas.table_gradients(spec, real)
    return results


def _formula(spec: NormSpec, tensors: Tensors, grad_stats: Tensor | None = None) -> Tensors:
    validate.backward(spec, tensors)
    if route.plain(tensors) is not None and route.has_memory(tensors):
        memory.make_readable(tensors)
    values = formulas.backward(spec, tensors, differentiable=True, grad_stats=grad_stats)
    return {name: values[name].to(dtype) for name, dtype in spec.wanted_dtypes().items()}


def run(spec: NormSpec, tensors: Tensors, backend: str | None, grad_stats: Tensor | None = None) -> Tensors:
    """Returns the wanted gradients, from BACKWARD_INPUTS. For a double backward, they come from torch's own ops."""
    if torch.is_grad_enabled() or grad_stats is not None:
        return _formula(spec, tensors, grad_stats)
    return dispatch.run(NORM_BACKWARD, spec, tensors, backend)


NORM_BACKWARD = Family(
    name="traced_norm_backward",
    spec_type=NormSpec,
    operands=STAGES["backward"],
    width=lambda tensors: tensors["grad_out"].shape[-1],
    row_dims=lambda spec, tensors: range(tensors["grad_out"].ndim - spec.dims),
    check=validate.backward,
    formula=_formula,
)
registry.register(NORM_BACKWARD)
