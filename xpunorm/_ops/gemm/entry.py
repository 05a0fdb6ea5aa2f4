"""Takes a public GEMM call down the eager route or the traced one."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import _compat
from ..._backends.torch import formulas
from ..._backends.torch.backend import without_autocast
from ..._core.layout import Tensors
from ..._core.spec import GemmSpec, NormSpec
from ..._runtime import cache, memory, selection, shortcuts
from ..._schema.operands import GEMM_OPERANDS, PRODUCTS
from .. import checks, nested, route, sharding
from . import autograd, dequantise, programs, split, traced, validate
from .call import GemmCall
from .shapes import Gemm


def autocast_dtype(input: Tensor | None) -> torch.dtype | None:
    autocast = _compat.autocast_dtype(input) if isinstance(input, Tensor) else None
    return None if autocast is None else autocast[1]


def require_storage(tensor: Tensor) -> None:
    """For a tensor that goes to one of torch's ops, which would read freed memory."""
    if route.plain(one := {"an operand": tensor}) and route.has_memory(one) and tensor.layout == torch.strided:
        memory.require_storage("an operand", tensor)


def cast(tensor: Tensor | None, dtype: torch.dtype | None) -> Tensor | None:
    """As autocast does for nn.Linear."""
    if dtype is None or not isinstance(tensor, Tensor):
        return tensor
    if not tensor.is_floating_point() or tensor.dtype in (dtype, torch.float64):
        return tensor
    require_storage(tensor)
    return tensor.to(dtype)


def _checked(call: GemmCall, arguments: route.Arguments, autocast: torch.dtype | None) -> Gemm:
    spec = validate.gemm_spec(call, arguments, autocast)
    keep = route.keeps_for_backward(route.needs_grad(route.present(arguments)))
    return Gemm(spec, call.fuse, keep_sum=bool(call.return_residual) or keep, keep_stats=keep)


def run(
    call: GemmCall, launches: list[route.Arguments], autocast: torch.dtype | None, only_fused: bool = False
) -> list[Tensors]:
    """GEMM_RESULTS, from the GEMM_INPUTS of each launch. None starts before all are prepared.

    With `only_fused`, an eager call runs nothing unless all its launches are fused.
    """
    prepared = []
    for arguments in launches:
        tensors = route.plain(arguments)
        if tensors is None:
            return [_traced(call, each, autocast) for each in launches]
        training, backend = route.needs_grad(tensors), selection.requested(call.backend)
        key = programs.key_of((call, autocast, training, backend), tensors)
        if (found := cache.find(key, tensors)) is None:
            if not route.has_memory(tensors):
                return [_traced(call, each, autocast) for each in launches]
            if (with_numbers := checks.with_numbers(call)) is not call:
                return run(with_numbers, launches, autocast, only_fused)
            found = programs.add(key, _checked(call, arguments, autocast), tensors, backend)
        if only_fused and not programs.is_fused(found[0].program):
            return []
        prepared.append((found, tensors, training))
    if _compat.is_any_autocast_enabled():  # a shortcut would not know which, or to what dtype
        shortcuts.forgo()
    return [
        shortcuts.run(autograd.run_eagerly, found, tensors, backend)
        if training
        else shortcuts.run(shortcuts.plainly, found, tensors)
        for found, tensors, training in prepared
    ]


def _traced(call: GemmCall, arguments: route.Arguments, autocast: torch.dtype | None) -> Tensors:
    call = checks.with_numbers(call)
    if nested.is_nested(arguments):
        return nested.run_on_rows(call.op, GEMM_OPERANDS, arguments, 1, lambda dense: run(call, [dense], autocast)[0])
    gemm, tensors = _checked(call, arguments, autocast), route.present(arguments)
    if sharding.is_distributed(tensors):

        def run_here(local: Tensors) -> Tensors:
            return {name: t for name, t in run(call, [local], autocast)[0].items() if name != "stats"}

        return sharding.run_on_own_rows(call.op, GEMM_OPERANDS, tensors, programs.row_dims(tensors), (), run_here)
    if route.needs_torch_ops(call.op, call.backend):
        return _in_torch_ops(call, gemm.spec, tensors)
    return traced.run(gemm, tensors, selection.scoped(call.backend))


def _formula(spec: NormSpec, **tensors: Tensor | None) -> Tensor:
    return formulas.forward(spec, route.present(tensors), with_stats=False)["out"]


def _normalised(spec: GemmSpec, x: Tensor, weight: Tensor | None, dtype: torch.dtype) -> Tensor:
    norm = spec.norm(() if weight is None else weight.shape, dtype)
    if norm.dims == 2:
        return _formula(norm, input=x.transpose(0, 1), weight=weight).transpose(0, 1)
    return _formula(norm, input=x, weight=weight)


def _norm_first_in_torch_ops(spec: GemmSpec, tensors: Tensors) -> Tensors:
    x, dtype = tensors["input"], spec.operand_dtype or tensors["weight0"].dtype
    if spec.sum_dtype is not None:
        x = _formula(spec.sum(), input=x, residual=tensors.get("residual"))
    normalised = _normalised(spec, x, tensors.get("norm_weight"), dtype)
    outs = {
        each.out: F.linear(normalised, dequantise.dense(tensors, each, dtype, "torch"), tensors.get(each.bias))
        for each in PRODUCTS
        if each.weight in tensors
    }
    if spec.glu:
        outs = {"out0": _formula(spec.gate(), input=outs["out1"], gate=outs["out0"])}
    outs = {name: out.to(spec.out_dtype) for name, out in outs.items()}
    return outs if spec.sum_dtype is None else {**outs, "residual_out": x}


def _in_torch_ops(call: GemmCall, spec: GemmSpec, tensors: Tensors) -> Tensors:
    if call.fuse and _compat.is_transformed():
        raise RuntimeError(f"{call.op}: torch.func and forward-mode AD need fuse=None or False, got True")
    with without_autocast(tensors["input"].device):
        if spec.norm_first:
            return _norm_first_in_torch_ops(spec, tensors)
        total = split.scaled_product(tensors, spec.alpha)
        total = (total.add(tensors["residual"], alpha=spec.beta) if "residual" in tensors else total).to(spec.sum_dtype)
        return {"out0": _normalised(spec, total, tensors.get("norm_weight"), spec.out_dtype), "residual_out": total}


def linear_norm(call: GemmCall, arguments: dict[str, Tensor | None]) -> Tensors:
    if dtype := autocast_dtype(arguments["input"]):
        arguments = {**arguments, **{name: cast(arguments[name], dtype) for name in ("input", "weight0", "bias0")}}
    return run(call, [arguments], dtype)[0]
