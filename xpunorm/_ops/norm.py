"""Takes a public norm call down the eager route or the traced one."""

from collections.abc import Sequence
from typing import Any

import torch

from .. import _dispatch, _validate
from .._backends.torch import formulas
from .._backends.torch.backend import without_autocast
from .._spec import NORM_OUTPUTS, QUANTISED_MAX, NormCall, NormSpec
from . import autograd, execute, norm_ops, route, sharding
from .execute import OUT


def _destinations(call: NormCall, arguments: Sequence[Any]) -> tuple[Any, Any]:
    """What `out` and `residual_out` overwrite, if anything."""
    if not call.inplace:
        return arguments[OUT], None
    return arguments[OUT] if call.inplace == "residual" else arguments[0], arguments[1]


def _check_trainable(call: NormCall, spec: NormSpec, out: Any) -> None:
    if spec.out_dtype in QUANTISED_MAX:
        raise RuntimeError(f"{call.name} is for inference, and an argument needs a gradient; use torch.no_grad()")
    if call.inplace or out is not None:
        option = "inplace" if call.inplace else "out"
        raise RuntimeError(f"{call.name}: {option} cannot be used where an argument needs a gradient")


@_dispatch.cached
def _prepare(
    call: NormCall, signature: route.Signature, training: bool, backend: str | None
) -> tuple[_dispatch.Prepared, NormSpec]:
    spec = _validate.norm_spec(call, route.layouts(signature))
    if training:
        _check_trainable(call, spec, signature[OUT])
    slots = (*signature[:OUT], *_destinations(call, signature))
    return execute.prepare_forward(spec, slots, bool(call.return_residual) or training, training, backend), spec


def norm(call: NormCall, arguments: tuple[Any, ...]) -> Sequence[Any]:
    """NORM_OUTPUTS, from NORM_INPUTS and `out`. Those that the call does not have mean nothing."""
    signature = route.plain_signature(arguments)
    if signature is None:
        return _traced(call, arguments)
    training = route.needs_grad(arguments)
    backend = _dispatch.requested(None) if call.backend is None else call.backend
    try:
        prepared, spec = _prepare(call, signature, training, backend)
    except TypeError:
        _checked(call, arguments)  # names the argument, if one could not be hashed
        raise
    if training:
        from_output = call.memory_efficient and autograd.can_rebuild_from_output(spec, arguments)
        return autograd.apply_eager((prepared, spec, backend, from_output), *arguments[:6])
    if call.inplace or arguments[OUT] is not None:
        return execute.run_into(prepared, [*arguments[:OUT], *_destinations(call, arguments), None, None, None])[OUT:]
    return prepared.run([*arguments, None, None, None, None])[OUT:]


def _checked(call: NormCall, arguments: tuple[Any, ...]) -> NormSpec:
    if call.backend is not None:
        _dispatch.check_name(call.backend, f"{call.name}: backend")
    return _validate.norm_spec(call, arguments)


def _traced(call: NormCall, arguments: tuple[Any, ...]) -> Sequence[Any]:
    spec, backend, inputs = _checked(call, arguments), _dispatch.scoped(call.backend), arguments[:OUT]
    if training := route.needs_grad(arguments):
        _check_trainable(call, spec, arguments[OUT])
    if sharding.is_distributed(arguments):
        return sharding.norm(norm, call, spec, arguments)
    out, residual_out = _destinations(call, arguments)
    if route.is_transformed():
        return _transformed(call, spec, inputs, out, residual_out)
    if out is None and residual_out is None:
        return norm_ops.norm(*inputs, *spec, bool(call.return_residual) or training, training, backend)
    if out is None:
        out = inputs[0].new_empty(inputs[0].shape, dtype=spec.out_dtype)
    if residual_out is None and spec.sum_dtype is not None and call.return_residual:
        residual_out = inputs[0].new_empty(inputs[0].shape, dtype=spec.sum_dtype)
    norm_ops.norm_into(*inputs, out, residual_out, *spec, backend)
    return out, residual_out


def require_torch_backend(name: str, backend: str | None) -> None:
    if (named := _dispatch.requested(backend)) not in (None, "torch"):
        raise RuntimeError(f"{name}: torch.func and forward-mode AD need the torch backend, got {named!r}")


def _transformed(
    call: NormCall, spec: NormSpec, inputs: Sequence[Any], *destinations: torch.Tensor | None
) -> list[Any]:
    require_torch_backend(call.name, call.backend)
    with without_autocast(inputs[0].device):
        values = formulas.forward(spec, *inputs, with_stats=False)
    results = [values.get(slot) for slot in NORM_OUTPUTS]
    for at, destination in enumerate(destinations):
        if destination is not None:
            results[at] = destination.copy_(values[NORM_OUTPUTS[at]])
    return results
