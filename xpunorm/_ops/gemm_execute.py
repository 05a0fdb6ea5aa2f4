"""Runs a checked GEMM op on real tensors: fused, or split into the norm kernel and the vendor's GEMM."""

import math
from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _dispatch
from .._backends import kernel_backend, matrices
from .._backends.base import Tensors, Unsupported
from .._backends.torch.backend import without_autocast
from .._spec import (
    GEMM_INPUTS,
    MAX_WEIGHTS,
    OUTS,
    SLOTS,
    WEIGHTS,
    Described,
    GemmSpec,
    Layout,
    Problem,
    Results,
    statistics_dtype,
)
from .._tuning import table
from . import execute, route

_SLOTS = SLOTS["linear_rms_norm"]
WEIGHT, BIAS, RESIDUAL_OUT, STATS, OUT = map(_SLOTS.index, ("weight0", "bias0", "residual_out", "stats", "out0"))
_KERNEL_BACKENDS = ("sycl", "triton")

_Split = tuple[_dispatch.Prepared, Callable[[Tensors], None]]


def results(stage: str, spec: GemmSpec, given: Mapping[str, Described], keep_sum: bool, keep_stats: bool) -> Results:
    leading = tuple(given["input"].shape[:-1])
    made: Results = {
        out: ((*leading, given[weight].shape[-2]), spec.out_dtype)
        for weight, out in zip(WEIGHTS, OUTS, strict=True)
        if weight in given
    }
    if spec.sum_dtype is not None and keep_sum:
        made["residual_out"] = (made["out0"][0], spec.sum_dtype)
    # With a norm weight for each batch, the backward takes the statistics again in its own order.
    if (
        stage == "linear_rms_norm"
        and keep_stats
        and not ("norm_weight" in given and len(given["norm_weight"].shape) == 2)
    ):
        dtypes = [spec.out_dtype, spec.sum_dtype, *(each.dtype for each in given.values())]
        made["stats"] = ((*leading, 1, 1), statistics_dtype(dtypes))
    return made


def _split_norm_first(problem: Problem, backend: str | None) -> _Split:
    spec, given = problem.spec, problem.given
    signature = (given["input"], None, None, given.get("norm_weight"))
    norm = execute.prepare_forward(
        matrices.norm_spec(spec, None, given["weight0"].dtype), signature, False, False, backend
    )
    present = [index for index in range(MAX_WEIGHTS) if WEIGHTS[index] in given]

    def run(tensors: Tensors) -> None:
        normalised = norm.run([tensors[0], None, None, tensors[1], *[None] * 8])[execute.OUT]
        with torch.no_grad(), without_autocast(problem.device):
            for index in present:
                product = F.linear(normalised, tensors[WEIGHT + index], tensors[BIAS + index])
                tensors[OUT + index] = product.to(spec.out_dtype).detach()

    return norm, run


def flat(tensor: Tensor) -> Tensor:
    """As a matrix. Size.numel would pin a dynamic row count, and -1 is ambiguous with no elements."""
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def scaled_product(input: Tensor, weight: Tensor, bias: Tensor | None, alpha: float) -> Tensor:
    """alpha * input @ weight.mT + bias, with one rounding."""
    if alpha == 1 and weight.ndim == 2:
        return F.linear(input, weight, bias)
    addend, beta = (input.new_zeros(()), 0) if bias is None else (bias.unsqueeze(-2), 1)
    if weight.ndim == 3:
        return torch.baddbmm(addend, input, weight.mT, beta=beta, alpha=alpha)
    return torch.addmm(addend, flat(input), weight.mT, beta=beta, alpha=alpha).view(*input.shape[:-1], weight.shape[0])


def _split_norm_last(problem: Problem, backend: str | None) -> _Split:
    spec, given, made = problem.spec, problem.given, problem.results
    real = statistics_dtype([spec.sum_dtype, *(layout.dtype for layout in given.values())])
    norm_spec = matrices.norm_spec(spec, given.get("norm_weight"), spec.out_dtype)
    norm_spec = norm_spec._replace(sum_dtype=spec.sum_dtype if "residual_out" in made else real)
    residual = given.get("residual")
    scaled = residual is not None and spec.beta != 1
    if scaled:
        residual = made["out0"]._replace(dtype=real)

    def seen(layout: Layout | None) -> Layout | None:
        return layout and matrices.as_norm_sees(layout, norm_spec)

    def view(tensor: Tensor | None) -> Tensor | None:
        return tensor if tensor is None or norm_spec.dims == 1 else tensor.transpose(0, 1)

    product = made["out0"]._replace(dtype=given["weight0"].dtype)
    signature = (seen(product), seen(residual), None, given.get("norm_weight"), None, None, None)
    signature += (seen(made["out0"]), seen(made.get("residual_out")))  # type: ignore[assignment]
    norm = execute.prepare_forward(norm_spec, signature, False, "stats" in made, backend)

    def run(tensors: Tensors) -> None:
        input, norm_weight, residual = tensors[:WEIGHT]
        with torch.no_grad(), without_autocast(problem.device):
            product = scaled_product(input, tensors[WEIGHT], tensors[BIAS], spec.alpha).contiguous()
            if scaled:
                residual = (residual.to(real) * spec.beta).contiguous()
            for at in (OUT, RESIDUAL_OUT):
                if layout := made.get(_SLOTS[at]):
                    tensors[at] = kernel_backend.allocate(layout.shape, dtype=layout.dtype, device=layout.device)
            slots = [view(product), view(residual), None, norm_weight, None, None, None]
            slots += [view(tensors[OUT]), view(tensors[RESIDUAL_OUT]), None, None, None]
            tensors[STATS] = norm.run(slots)[execute.STATS]

    return norm, run


def _table_says_fuse(problem: Problem, name: str | None) -> bool:
    for candidate in (name,) if name else _dispatch.defaults(problem.device):
        backend = _dispatch.get_backend(candidate) if candidate in _KERNEL_BACKENDS else None
        if isinstance(backend, kernel_backend.KernelBackend) and backend.unavailable(problem.device) is None:
            entry = table.lookup(kernel_backend.tuning_key(backend, matrices.arrange(problem), problem.device))
            return entry is not None and bool(entry.fuse)
    return False


def problem_of(stage: str, spec: GemmSpec, signature: route.Signature, keep_sum: bool, keep_stats: bool) -> Problem:
    given = route.by_slot(GEMM_INPUTS, route.layouts(signature))
    return Problem.of(stage, spec, given, results(stage, spec, given, keep_sum, keep_stats))


@_dispatch.cached
def prepare(
    stage: str,
    spec: GemmSpec,
    signature: route.Signature,
    keep_sum: bool,
    keep_stats: bool,
    fuse: bool | None,
    backend: str | None,
) -> _dispatch.Prepared:
    problem = problem_of(stage, spec, signature, keep_sum, keep_stats)
    why = "split, as fuse=False" if fuse is not None else "split, as no tuning entry says that fusing is faster"
    if any(0 in layout.shape for layout in problem.given.values()):
        why = "split, as an operand is empty"
    elif fuse:
        return _dispatch.prepare(problem, backend, only=_KERNEL_BACKENDS)
    elif fuse is None:
        try:
            if _table_says_fuse(problem, backend):
                return _dispatch.prepare(problem, backend, only=_KERNEL_BACKENDS)
        except Unsupported as refusal:
            why = f"split, as {refusal}"
    norm, run = (_split_norm_first if stage == "rms_norm_linear" else _split_norm_last)(problem, backend)
    name, kernel, reason = norm.explanation
    return _dispatch.Prepared(
        problem, _dispatch.Explanation(name, f"{kernel} + the vendor's GEMM", f"{reason}; {why}"), run
    )
