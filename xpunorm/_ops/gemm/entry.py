"""Takes a public GEMM call down the eager route or the traced one."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import _compat
from ..._backends.torch import formulas
from ..._backends.torch.backend import without_autocast
from ..._core.layout import Tensors
from ..._core.spec import GemmSpec
from ..._runtime import cache, memory, selection
from ..._schema.operands import GEMM_OPERANDS, MAX_WEIGHTS, PRODUCTS, Product, product
from .. import checks, nested, route, sharding
from . import autograd, programs, split, traced, validate
from .call import GemmCall
from .shapes import Gemm


def _autocast_dtype(input: Tensor | None) -> torch.dtype | None:
    autocast = _compat.autocast_dtype(input) if isinstance(input, Tensor) else None
    return None if autocast is None else autocast[1]


def _cast(tensor: Tensor | None, dtype: torch.dtype | None) -> Tensor | None:
    """As autocast does for nn.Linear."""
    if dtype is None or not isinstance(tensor, Tensor):
        return tensor
    if not tensor.is_floating_point() or tensor.dtype in (dtype, torch.float64):
        return tensor
    if route.plain(one := {"an operand": tensor}) and route.has_memory(one) and tensor.layout == torch.strided:
        memory.require_storage("an operand", tensor)
    return tensor.to(dtype)


def _checked(call: GemmCall, arguments: route.Arguments, autocast: bool) -> Gemm:
    spec = validate.gemm_spec(call, arguments, autocast)
    keep = route.keeps_for_backward(route.needs_grad(route.present(arguments)))
    return Gemm(spec, call.fuse, keep_sum=bool(call.return_residual) or keep, keep_stats=keep)


def _run(call: GemmCall, launches: list[route.Arguments], autocast: bool) -> list[Tensors]:
    """GEMM_RESULTS, from the GEMM_INPUTS of each launch. None starts before all are prepared."""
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
                return _run(with_numbers, launches, autocast)
            found = programs.add(key, _checked(call, arguments, autocast), tensors, backend)
        prepared.append((found, tensors, training))
    return [
        autograd.run_eagerly(found, tensors, backend) if training else found[0].run(tensors, found[1])
        for found, tensors, training in prepared
    ]


def _traced(call: GemmCall, arguments: route.Arguments, autocast: bool) -> Tensors:
    call = checks.with_numbers(call)
    if nested.is_nested(arguments):
        return nested.run_on_rows(call.op, GEMM_OPERANDS, arguments, 1, lambda dense: _run(call, [dense], autocast)[0])
    gemm, tensors = _checked(call, arguments, autocast), route.present(arguments)
    if sharding.is_distributed(tensors):

        def run(local: Tensors) -> Tensors:
            return {name: t for name, t in _run(call, [local], autocast)[0].items() if name != "stats"}

        return sharding.run_on_own_rows(call.op, GEMM_OPERANDS, tensors, programs.row_dims(tensors), (), run)
    if route.needs_torch_ops(call.op, call.backend):
        return _in_torch_ops(call, gemm.spec, tensors)
    return traced.run(gemm, tensors, selection.scoped(call.backend))


def _in_torch_ops(call: GemmCall, spec: GemmSpec, tensors: Tensors) -> Tensors:
    if call.fuse and _compat.is_transformed():
        raise RuntimeError(f"{call.op}: torch.func and forward-mode AD need fuse=None or False, got True")
    norm_weight = tensors.get("norm_weight")

    def norm(x: Tensor, dtype: torch.dtype) -> Tensor:
        norm_spec = spec.norm(() if norm_weight is None else norm_weight.shape, dtype)
        x = x.transpose(0, 1) if norm_spec.dims == 2 else x
        y = formulas.forward(norm_spec, route.present({"input": x, "weight": norm_weight}), with_stats=False)["out"]
        return y.transpose(0, 1) if norm_spec.dims == 2 else y

    with without_autocast(tensors["input"].device):
        if spec.norm_first:
            normalised, present = (
                norm(tensors["input"], tensors["weight0"].dtype),
                [each for each in PRODUCTS if each.weight in tensors],
            )
            return {
                out: F.linear(normalised, tensors[weight], tensors.get(bias)).to(spec.out_dtype)
                for weight, bias, out in present
            }
        total = split.scaled_product(tensors, spec.alpha)
        total = (total.add(tensors["residual"], alpha=spec.beta) if "residual" in tensors else total).to(spec.sum_dtype)
        return {"out0": norm(total, spec.out_dtype), "residual_out": total}


def norm_linear(
    call: GemmCall,
    input: Tensor,
    norm_weight: Tensor | None,
    weights: Sequence[Tensor],
    biases: Tensor | Sequence[Tensor | None] | None,
) -> list[Tensor]:
    if len(weights) == 0:
        raise ValueError(f"{call.op}: weight must hold at least one tensor, got an empty sequence")
    if biases is None:
        biases = [None] * len(weights)
    if not isinstance(biases, (list, tuple)):
        raise TypeError(f"{call.op}: bias must be a sequence, as weight is, got {type(biases).__name__}")
    if len(biases) != len(weights):
        raise ValueError(f"{call.op}: bias must have {len(weights)} entries, as weight has, got {len(biases)}")
    dtype = _autocast_dtype(input)
    pairs: list[tuple[Tensor | None, Tensor | None]] = list(zip(weights, biases))  # noqa: B905
    if dtype is not None:
        pairs = [(_cast(weight, dtype), _cast(bias, dtype)) for weight, bias in pairs]

    def arguments(names: Sequence[Product], first: int) -> route.Arguments:
        made = {"input": input, "norm_weight": norm_weight}
        for each, (weight, bias) in zip(names, pairs[first:]):  # noqa: B905
            made[each.weight], made[each.bias] = weight, bias
        return made

    # As a whole, so that an error gives a weight's place among all.
    if len(pairs) > MAX_WEIGHTS and not nested.is_nested({"input": input}):
        validate.gemm_spec(
            checks.with_numbers(call), arguments([product(index) for index in range(len(pairs))], 0), dtype is not None
        )
    launches = [arguments(PRODUCTS, first) for first in range(0, len(pairs), MAX_WEIGHTS)]
    return [out for results in _run(call, launches, dtype is not None) for out in results.values()]


def linear_norm(call: GemmCall, arguments: dict[str, Tensor | None]) -> Tensors:
    if dtype := _autocast_dtype(arguments["input"]):
        arguments = {**arguments, **{name: _cast(arguments[name], dtype) for name in ("input", "weight0", "bias0")}}
    return _run(call, [arguments], dtype is not None)[0]
