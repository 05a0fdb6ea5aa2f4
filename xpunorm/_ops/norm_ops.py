"""The private ops that every traced norm comes down to."""

from typing import Any

from torch import Tensor

from .. import _dispatch
from .._spec import GRAD_INPUTS, GRAD_OUTPUTS, NORM_INPUTS, NORM_OUTPUTS, GradSpec, NormSpec
from . import execute, registry, route

_SPEC = registry.spec_schema(NormSpec)
_INPUTS = registry.tensor_schema(NORM_INPUTS, required=["input"])


def split_forward(args: tuple[Any, ...]) -> tuple[list[Any], NormSpec, bool, bool, str | None]:
    *fields, keep_sum, keep_stats, backend = args[len(NORM_INPUTS) :]
    return list(args[: len(NORM_INPUTS)]), NormSpec(*fields), keep_sum, keep_stats, backend


def _norm(*args: Any) -> tuple[Tensor, ...]:
    inputs, spec, keep_sum, keep_stats, backend = split_forward(args)
    signature = route.signature([*inputs, None, None])
    prepared = execute.prepare_forward(spec, signature, keep_sum, keep_stats, _dispatch.requested(backend))
    tensors = prepared.run(inputs + [None] * len(NORM_OUTPUTS))
    return registry.with_placeholders(args[0], tensors[execute.OUT : execute.AMAX + 1])


def _norm_fake(*args: Any) -> tuple[Tensor, ...]:
    inputs, spec, keep_sum, keep_stats, _ = split_forward(args)
    results = execute.forward_results(spec, route.by_slot(NORM_INPUTS, inputs), keep_sum, keep_stats)
    return registry.fake_results(args[0], NORM_OUTPUTS, results)


norm = registry.define(
    "_norm",
    f"({_INPUTS}, {_SPEC}, bool keep_sum, bool keep_stats, str? backend) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _norm,
    _norm_fake,
)


def _norm_into(*args: Any) -> None:
    tensors = [*args[: execute.STATS], None, None, None]
    *fields, backend = args[execute.STATS :]
    signature = route.signature(tensors[: execute.STATS])
    prepared = execute.prepare_forward(NormSpec(*fields), signature, False, False, _dispatch.requested(backend))
    execute.run_into(prepared, tensors)


norm_into = registry.define(
    "_norm_into",
    f"({_INPUTS}, Tensor(a!) out, Tensor(b!)? residual_out, {_SPEC}, str? backend) -> ()",
    _norm_into,
    lambda *args: None,
)


def _split_backward(args: tuple[Any, ...]) -> tuple[list[Any], NormSpec, GradSpec, str | None]:
    *fields, backend = args[len(GRAD_INPUTS) :]
    count = len(NormSpec._fields)
    return list(args[: len(GRAD_INPUTS)]), NormSpec(*fields[:count]), GradSpec(*fields[count:]), backend


def _norm_backward(*args: Any) -> tuple[Tensor, ...]:
    inputs, spec, grads, backend = _split_backward(args)
    # Not the ambient backend: the forward's was resolved when the forward ran.
    results = execute.backward(spec, grads, inputs, route.signature(inputs), backend or _dispatch.from_environment())
    return registry.with_placeholders(args[0], results)


def _norm_backward_fake(*args: Any) -> tuple[Tensor, ...]:
    inputs, spec, grads, _ = _split_backward(args)
    results = execute.backward_results(spec, grads, route.by_slot(GRAD_INPUTS, inputs))
    return registry.fake_results(args[0], GRAD_OUTPUTS, results)


norm_backward = registry.define(
    "_norm_backward",
    f"({registry.tensor_schema(GRAD_INPUTS, required=['grad_out', 'source', 'stats'])}, {_SPEC},"
    f" {registry.spec_schema(GradSpec)}, str? backend) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _norm_backward,
    _norm_backward_fake,
)
