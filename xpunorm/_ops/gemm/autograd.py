"""The backward of the GEMM ops: the vendor's GEMMs around the norm's backward kernel."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, cast

import torch
from torch import Tensor

from ... import _compat
from ..._backends.torch import formulas
from ..._backends.torch.backend import without_autocast
from ..._core.layout import Tensors
from ..._core.spec import GemmSpec, NormSpec
from ..._runtime import cache, memory, selection
from ..._schema.operands import GEMM_OPERANDS, PRODUCTS, Saved
from .. import registry, route
from ..norm import autograd as norm_autograd
from ..norm import programs as norm_programs
from ..norm import traced as norm_traced
from ..norm import validate as norm_validate
from ..norm.shapes import Backward, Forward
from . import dequantise, shapes, traced
from .split import flat


class _Kept(NamedTuple):
    """What a forward leaves for its backward, beside the saved tensors."""

    spec: GemmSpec
    backend: str | None
    saved: dict[str, torch.dtype]  # the names of those tensors, and the dtypes that they had
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]  # stats, which is the last, need not have been returned
    wanted: dict[str, torch.dtype]  # of the inputs that need a gradient
    batched_bias: bool


class _Context(registry.Context, Protocol):
    kept: _Kept


def _save(ctx: _Context, spec: GemmSpec, backend: str | None, tensors: Tensors, results: Tensors) -> None:
    """The normalised input of `rms_norm_linear` is not kept; the backward makes it again."""
    saved = {name: t for name, t in (tensors | results).items() if GEMM_OPERANDS[name].saved is Saved.ALWAYS}
    if spec.norm_first and "residual_out" in saved:
        del saved["input"]
    ctx.save_for_backward(*saved.values())
    ctx.set_materialize_grads(False)
    wanted = {name: tensor.dtype for name, tensor in tensors.items() if tensor.requires_grad}
    batched_bias = "bias0" in tensors and tensors["bias0"].ndim == 2
    ctx.kept = _Kept(
        spec,
        backend,
        {name: tensor.dtype for name, tensor in saved.items()},
        tuple(tensors),
        tuple(results),
        wanted,
        batched_bias,
    )


def _normalise(spec: NormSpec, input: Tensor, weight: Tensor | None, backend: str | None) -> Tensors:
    """The output and the statistics, by whichever route fits."""
    tensors = route.present({"input": input, "weight": weight})
    if torch.is_grad_enabled() or _compat.is_transformed():
        norm_validate.forward(Forward(spec), tensors)
        return formulas.forward(spec, tensors, with_stats=True)
    run = norm_traced.norm if route.plain(tensors) is None or input.is_meta else norm_programs.run_forward
    return run(Forward(spec, keep_stats=True), tensors, backend)


def _norm_backward(
    kept: _Kept, spec: NormSpec, wanted: dict[str, torch.dtype | None], given: route.Arguments
) -> Tensors:
    backward = Backward(spec, tuple((name, dtype) for name, dtype in wanted.items() if dtype is not None))
    return norm_autograd.run_backward(backward, route.present(given), kept.backend)


def _with_product(total: Tensor, grad: Tensor, weight: Tensor) -> Tensor:
    """In place where it can be, since `torch.addmm` first copies the total."""
    is_own = route.plain({"total": total}) and not _compat.is_zero_tensor(total) and total.dtype == grad.dtype
    return total.addmm_(grad, weight) if is_own and not torch.is_grad_enabled() else torch.addmm(total, grad, weight)


def _norm_first(kept: _Kept, saved: Tensors, grads: Tensors) -> route.Arguments:
    source, norm_weight, wanted = saved.get("residual_out", saved.get("input")), saved.get("norm_weight"), kept.wanted
    assert source is not None
    dtype = kept.spec.operand_dtype or saved["weight0"].dtype
    spec = kept.spec.norm((), dtype)
    results: Tensors = {}
    total, again = None, _normalise(spec, source, norm_weight, kept.backend)
    for each in PRODUCTS:
        if each.out not in grads:
            continue
        grad = flat(grads[each.out]).to(dtype)
        if each.weight in wanted:
            results[each.weight] = grad.mT @ flat(again["out"])
        if each.bias in wanted:
            results[each.bias] = grad.sum(0)
        if wanted.keys() & {"input", "residual", "norm_weight"}:
            weight = dequantise.dense(saved, each, dtype, kept.backend)
            if total is not None and kept.spec.sum_dtype == torch.float32 != dtype:  # as precise as the sum
                total = total.float() + grad @ weight
            else:
                total = grad @ weight if total is None else _with_product(total, grad, weight)
            del weight
    del again["out"]
    if total is None:
        return {**results, **{name: grads.get("residual_out") for name in ("input", "residual") if name in wanted}}
    given = {"grad_out": total.view(source.shape), "grad_residual_out": grads.get("residual_out"), "source": source}
    own = wanted.get("input", wanted.get("residual", source.dtype))
    dtypes = {
        "grad_input": own,
        "grad_residual": None if wanted.get("residual") == own else wanted.get("residual"),
        "grad_weight": wanted.get("norm_weight"),
    }
    given |= {"weight": norm_weight, "stats": again["stats"]}
    norm = _norm_backward(kept, spec._replace(sum_dtype=kept.spec.sum_dtype), dtypes, given)
    sums = {"input": norm["grad_input"], "residual": norm.get("grad_residual", norm["grad_input"])}
    return {**results, **sums, "norm_weight": norm.get("grad_weight")}


def _scaled(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else tensor * factor


def _norm_last(kept: _Kept, saved: Tensors, grads: Tensors) -> route.Arguments:
    input, weight, total, norm_weight = (
        saved["input"],
        saved["weight0"],
        saved["residual_out"],
        saved.get("norm_weight"),
    )
    spec, wanted = kept.spec.norm(() if norm_weight is None else norm_weight.shape, kept.spec.out_dtype), kept.wanted
    per_batch = spec.dims == 2

    def view(tensor: Tensor) -> Tensor:
        return tensor.transpose(0, 1) if per_batch else tensor

    stats = _normalise(spec, view(total), norm_weight, kept.backend)["stats"] if per_batch else saved["stats"]
    dtypes = {
        "grad_input": weight.dtype,
        "grad_residual": None if wanted.get("residual") == weight.dtype else wanted.get("residual"),
        "grad_weight": wanted.get("norm_weight"),
        "grad_input_bias": None if kept.batched_bias or per_batch else wanted.get("bias0"),
    }
    given = {
        "grad_out": view(grads["out0"] if "out0" in grads else torch.zeros_like(total)),
        "grad_residual_out": view(grads["residual_out"]) if "residual_out" in grads else None,
        "source": view(total),
        "weight": norm_weight,
        "stats": stats,
    }
    norm = _norm_backward(kept, spec._replace(sum_dtype=total.dtype), dtypes, given)
    grad, results = (
        view(norm["grad_input"]),
        {"norm_weight": norm.get("grad_weight"), "bias0": norm.get("grad_input_bias")},
    )
    if "input" in wanted:
        results["input"] = _scaled(grad @ weight, kept.spec.alpha)
    if "residual" in wanted:
        results["residual"] = _scaled(view(norm["grad_residual"]) if "grad_residual" in norm else grad, kept.spec.beta)
    if "weight0" in wanted:
        results["weight0"] = _scaled(
            grad.mT @ input if weight.ndim == 3 else flat(grad).mT @ flat(input), kept.spec.alpha
        )
    if "bias0" in wanted and results["bias0"] is None:
        results["bias0"] = grad.sum(1 if kept.batched_bias else (0, 1))
    return results


def _check_unchanged(kept: _Kept, saved: Tensors, grads: Tensors) -> None:
    """The vendor's GEMMs read these too, and trust their memory as a kernel does."""
    op = f"the backward of {kept.spec.op}, whose saved tensors must stay as the forward left them"
    for name, dtype in kept.saved.items():
        if saved[name].dtype != dtype:
            raise RuntimeError(f"{op}: {name} must have dtype {dtype}, got {saved[name].dtype}")
    for tensors in (saved, grads):
        if route.plain(tensors) is not None and route.has_memory(tensors):
            memory.make_readable(tensors)


def _gradients(ctx: _Context, grad_outputs: Sequence[Tensor | None]) -> list[Tensor | None]:
    """For each input, from those of the outputs."""
    kept = ctx.kept
    saved = dict(zip(kept.saved, ctx.saved_tensors, strict=True))
    grads = route.present(dict(zip(kept.outputs, grad_outputs, strict=False)))
    _check_unchanged(kept, saved, grads)
    with without_autocast(saved["weight0"].device):
        results = (_norm_first if kept.spec.norm_first else _norm_last)(kept, saved, grads) if grads else {}
    return [results.get(name) for name in kept.inputs]


class EagerGemm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, plan: tuple[cache.Found, Tensors, str | None], *_: Tensor) -> tuple[Tensor, ...]:
        (prepared, sizes), tensors, backend = plan
        results = prepared.run(tensors, sizes)
        _save(ctx, cast(GemmSpec, prepared.program.problem.spec), backend, tensors, results)
        results.pop("stats", None)
        return tuple(results.values())

    @staticmethod
    def backward(ctx: _Context, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *_gradients(ctx, grads)


_apply = _compat.bare_apply(EagerGemm)  # the eager route has ruled out torch.func


def run_eagerly(found: cache.Found, tensors: Tensors, backend: str | None) -> Tensors:
    """A forward whose results have gradients."""
    outputs = _apply((found, tensors, backend), *tensors.values())
    return dict(zip(found[0].program.problem.results, outputs, strict=False))


def _setup_context(
    ctx: _Context,
    inputs: tuple[list[Tensor], str],
    keyword_only_inputs: dict[str, registry.Keyword],
    output: list[Tensor],
) -> None:
    options, tensors = dict(keyword_only_inputs), registry.named(*inputs)
    backend = selection.scoped(options.pop("backend"))
    gemm = traced.gemm_of(**options)
    results = dict(zip(shapes.result_names(gemm, tensors), output, strict=True))
    if "stats" in results:
        ctx.mark_non_differentiable(results["stats"])
    ctx.trainable = not gemm.spec.glu if gemm.spec.norm_first else gemm.keep_stats
    _save(ctx, gemm.spec, backend, tensors, results)


def _traced_backward(ctx: _Context, grads: list[Tensor | None]) -> tuple[list[Tensor | None], None]:
    registry.require_trainable(ctx)
    return _gradients(ctx, grads), None


torch.library.register_autograd(
    "xpunorm::traced_gemm", _traced_backward, setup_context=_setup_context, lib=registry.LIBRARY
)
