"""The private op that every traced GEMM call comes down to."""

from typing import Any

import torch
from torch import Tensor

from .. import _dispatch
from .._spec import GEMM_INPUTS, GEMM_OUTPUTS, GemmSpec
from . import gemm_autograd, gemm_execute, registry, route


def _split(args: tuple[Any, ...]) -> tuple[list[Any], str, GemmSpec, bool, bool, bool | None, str | None]:
    stage, *fields, keep_sum, keep_stats, fuse, backend = args[len(GEMM_INPUTS) :]
    return list(args[: len(GEMM_INPUTS)]), stage, GemmSpec(*fields), keep_sum, keep_stats, fuse, backend


def _gemm(*args: Any) -> tuple[Tensor, ...]:
    inputs, stage, spec, keep_sum, keep_stats, fuse, backend = _split(args)
    signature = route.signature(inputs)
    prepared = gemm_execute.prepare(stage, spec, signature, keep_sum, keep_stats, fuse, _dispatch.requested(backend))
    tensors = prepared.run(inputs + [None] * len(GEMM_OUTPUTS))
    return registry.with_placeholders(args[0], tensors[len(GEMM_INPUTS) :][: len(GEMM_OUTPUTS)])


def _gemm_fake(*args: Any) -> tuple[Tensor, ...]:
    inputs, stage, spec, keep_sum, keep_stats, _, _ = _split(args)
    results = gemm_execute.results(stage, spec, route.by_slot(GEMM_INPUTS, inputs), keep_sum, keep_stats)
    return registry.fake_results(args[0], GEMM_OUTPUTS, results)


gemm = registry.define(
    "_gemm",
    f"({registry.tensor_schema(GEMM_INPUTS, required=['input', 'weight0'])}, str stage,"
    f" {registry.spec_schema(GemmSpec)},"
    f" bool keep_sum, bool keep_stats, bool? fuse, str? backend) -> ({', '.join(['Tensor'] * len(GEMM_OUTPUTS))})",
    _gemm,
    _gemm_fake,
)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    tensors, stage, spec, _, keep_stats, _, backend = _split(inputs)
    ctx.kept_stats = keep_stats or stage == "rms_norm_linear"
    ctx.mark_non_differentiable(output[1])
    gemm_autograd.save(ctx, stage, spec, _dispatch.scoped(backend), [*tensors, *output])


def _backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
    registry.require_statistics(ctx)
    return registry.for_each_argument(ctx, gemm_autograd.gradients(ctx, grads[0], list(grads[2:])))


torch.library.register_autograd("xpunorm::_gemm", _backward, setup_context=_setup_context, lib=registry.LIBRARY)
