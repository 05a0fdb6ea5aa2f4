"""Takes a public GEMM call down the eager route or the traced one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _dispatch, _validate_gemm
from .._backends import matrices
from .._backends.torch import formulas
from .._backends.torch.backend import without_autocast
from .._spec import MAX_WEIGHTS, GemmCall, GemmSpec
from . import gemm_autograd, gemm_execute, gemm_ops, route, sharding
from .norm import require_torch_backend


def _autocast_dtype(input: Any) -> torch.dtype | None:
    kind = input.device.type if isinstance(input, Tensor) else "meta"
    enabled = kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if enabled else None


def _cast(tensor: Any, dtype: torch.dtype | None) -> Any:
    """As autocast does for nn.Linear."""
    eligible = isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(dtype) if dtype is not None and eligible else tensor


def _in_launches(arguments: Sequence[Any]) -> list[tuple[Any, ...]]:
    """GEMM_INPUTS for each run of up to MAX_WEIGHTS weights."""
    count = (len(arguments) - 3) // 2
    padding = [None] * MAX_WEIGHTS
    weights, biases = [*arguments[3 : 3 + count], *padding], [*arguments[3 + count :], *padding]
    return [
        (*arguments[:3], *weights[at : at + MAX_WEIGHTS], *biases[at : at + MAX_WEIGHTS])
        for at in range(0, count, MAX_WEIGHTS)
    ]


@_dispatch.cached
def _prepare(
    call: GemmCall, signature: route.Signature, autocast: bool, training: bool, backend: str | None
) -> tuple[list[_dispatch.Prepared], GemmSpec]:
    spec = _validate_gemm.gemm_spec(call, route.layouts(signature), autocast)
    options = (bool(call.return_residual) or training, training, call.fuse, backend)
    return [gemm_execute.prepare(call.name, spec, each, *options) for each in _in_launches(signature)], spec


def _checked(call: GemmCall, arguments: tuple[Any, ...], autocast: bool) -> GemmSpec:
    if call.backend is not None:
        _dispatch.check_name(call.backend, f"{call.name}: backend")
    return _validate_gemm.gemm_spec(call, arguments, autocast)


def _run(call: GemmCall, arguments: tuple[Any, ...], autocast: bool) -> tuple[list[Any], Any]:
    """The outputs, and residual_out."""
    signature = route.plain_signature(arguments)
    count = (len(arguments) - 3) // 2
    if signature is None:
        spec, backend = _checked(call, arguments, autocast), _dispatch.scoped(call.backend)
        if sharding.is_distributed(arguments):
            return sharding.gemm(lambda local: _run(call, local, autocast), call, arguments)
        if route.is_transformed():
            return _transformed(call, spec, arguments)
        training = route.needs_grad(arguments)
        options = (bool(call.return_residual) or training, training, call.fuse, backend)
        results = [gemm_ops.gemm(*inputs, call.name, *spec, *options) for inputs in _in_launches(arguments)]
    else:
        training, backend = route.needs_grad(arguments), _dispatch.requested(call.backend)
        try:
            launches, spec = _prepare(call, signature, autocast, training, backend)
        except TypeError:
            _checked(call, arguments, autocast)  # names the argument, if one could not be hashed
            raise
        results = [
            gemm_autograd.EagerGemm.apply((prepared, call.name, spec, backend), *inputs)
            if training
            else prepared.run([*inputs, None, None, None, None, None, None])[gemm_execute.RESIDUAL_OUT :]
            for prepared, inputs in zip(launches, _in_launches(arguments), strict=True)
        ]
    return [out for each in results for out in each[2 : 2 + MAX_WEIGHTS]][:count], results[0][0]


def _transformed(call: GemmCall, spec: GemmSpec, arguments: tuple[Any, ...]) -> tuple[list[Any], Any]:
    require_torch_backend(call.name, call.backend)
    if call.fuse:
        raise RuntimeError(f"{call.name}: torch.func and forward-mode AD need fuse=None or False, got True")
    input, norm_weight, residual, *rest = arguments
    pairs = list(zip(rest[: len(rest) // 2], rest[len(rest) // 2 :], strict=True))

    def norm(x: Tensor, dtype: torch.dtype) -> Tensor:
        norm_spec = matrices.norm_spec(spec, norm_weight, dtype)
        x = x.transpose(0, 1) if norm_spec.dims == 2 else x
        y = formulas.forward(norm_spec, x, None, None, norm_weight, None, None, None, with_stats=False)["out"]
        return y.transpose(0, 1) if norm_spec.dims == 2 else y

    with without_autocast(input.device):
        if call.name == "rms_norm_linear":
            normalised = norm(input, pairs[0][0].dtype)
            return [torch.nn.functional.linear(normalised, *pair).to(spec.out_dtype) for pair in pairs], None
        total = gemm_execute.scaled_product(input, *pairs[0], spec.alpha)
        total = (total if residual is None else total.add(residual, alpha=spec.beta)).to(spec.sum_dtype)
        return [norm(total, spec.out_dtype)], total


def norm_linear(call: GemmCall, input: Any, norm_weight: Any, weights: Sequence[Any], biases: Any) -> list[Any]:
    if len(weights) == 0:
        raise ValueError(f"{call.name}: weight must hold at least one tensor, got an empty sequence")
    if biases is None:
        biases = [None] * len(weights)
    if not isinstance(biases, (list, tuple)):
        raise TypeError(f"{call.name}: bias must be a sequence, as weight is, got {type(biases).__name__}")
    if len(biases) != len(weights):
        raise ValueError(f"{call.name}: bias must have {len(weights)} entries, as weight has, got {len(biases)}")
    dtype = _autocast_dtype(input)
    operands = [_cast(tensor, dtype) for tensor in (*weights, *biases)] if dtype else (*weights, *biases)
    return _run(call, (input, norm_weight, None, *operands), dtype is not None)[0]


def linear_norm(call: GemmCall, input: Any, norm_weight: Any, residual: Any, weight: Any, bias: Any) -> tuple[Any, Any]:
    if dtype := _autocast_dtype(input):
        input, weight, bias = _cast(input, dtype), _cast(weight, dtype), _cast(bias, dtype)
    outs, residual_out = _run(call, (input, norm_weight, residual, weight, bias), dtype is not None)
    return outs[0], residual_out
