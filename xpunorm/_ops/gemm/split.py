"""The programs of a GEMM op that is not fused: our norm's kernel beside the vendor's GEMM."""

import math
from collections.abc import Iterable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._backends.torch.backend import without_autocast
from ..._core.dtypes import statistics_dtype
from ..._core.layout import Tensors
from ..._core.problem import GemmProblem
from ..._core.program import Action, Allocate, Compute, Program, Ref, refs, renamed
from ..._core.spec import GemmSpec
from ..._schema.operands import PRODUCTS
from ..norm.programs import forward_program
from ..norm.shapes import Forward


def flat(tensor: Tensor) -> Tensor:
    """As a matrix. Size.numel would pin a dynamic row count, and -1 is ambiguous with no elements."""
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def scaled_product(tensors: Tensors, alpha: float) -> Tensor:
    """alpha * input @ weight.mT + bias, with one rounding."""
    input, weight, bias = tensors["input"], tensors["weight0"], tensors.get("bias0")
    if alpha == 1 and weight.ndim == 2:
        return F.linear(input, weight, bias)
    addend, beta = (input.new_zeros(()), 0) if bias is None else (bias.unsqueeze(-2), 1)
    if weight.ndim == 3:
        return torch.baddbmm(addend, input, weight.mT, beta=beta, alpha=alpha)
    return torch.addmm(addend, flat(input), weight.mT, beta=beta, alpha=alpha).view(*input.shape[:-1], weight.shape[0])


def _products(tensors: Tensors, out_dtype: torch.dtype) -> Tensors:
    normalised, outs = tensors["normalised"], {}
    with torch.no_grad(), without_autocast(normalised.device):
        for weight, bias, out in PRODUCTS:
            if weight in tensors:
                product = F.linear(normalised, tensors[weight], tensors.get(bias))
                outs[out] = product.detach() if product.dtype is out_dtype else product.to(out_dtype)
    return outs


def _terms(tensors: Tensors, spec: GemmSpec, real: torch.dtype) -> Tensors:
    """The product, and the residual times beta where that is not the residual itself."""
    with torch.no_grad(), without_autocast(tensors["input"].device):
        terms = {"product": scaled_product(tensors, spec.alpha).contiguous()}
        if "residual" in tensors and spec.beta != 1:
            terms["scaled_residual"] = (tensors["residual"].to(real) * spec.beta).contiguous()
    return terms


def _transposed(tensors: Tensors) -> Tensors:
    return {name: tensor.transpose(0, 1) for name, tensor in tensors.items()}


def _program(problem: GemmProblem, norm: Program, actions: Iterable[Action]) -> Program:
    explanation = norm.explanation._replace(kernel=f"{norm.explanation.kernel} + the vendor's GEMM")
    return replace(norm, problem=problem, explanation=explanation, actions=tuple(actions))


def _norm_first(problem: GemmProblem, backend: str | None) -> Program:
    spec, given = problem.spec, problem.given
    names = {"input": "input", "weight": "norm_weight", "out": "normalised"}
    norm_given = {own: given[name] for own, name in names.items() if name in given}
    norm = forward_program(Forward(spec.norm((), given["weight0"].dtype)), norm_given, backend)
    operands = refs("normalised", *(name for name in given if name not in names.values()))
    products = Compute(_products, (spec.out_dtype,), operands, refs(*problem.results))
    return _program(problem, norm, (*renamed(norm.actions, names), products))


def _norm_last(problem: GemmProblem, backend: str | None) -> Program:
    spec, given, made = problem.spec, problem.given, problem.results
    real = statistics_dtype([spec.sum_dtype, *(layout.dtype for layout in given.values())])
    terms = {"product": made["out0"]._replace(dtype=given["weight0"].dtype)}
    if "residual" in given and spec.beta != 1:
        terms["scaled_residual"] = made["out0"]._replace(dtype=real)
    actions: list[Action] = [Compute(_terms, (spec, real), refs(*given), refs(*terms))]
    actions += [Allocate(Ref(name), layout) for name, layout in made.items() if name != "stats"]

    layouts, residual = given | terms | made, "scaled_residual" if "scaled_residual" in terms else "residual"
    rows = {"input": "product", "residual": residual, "out": "out0", "residual_out": "residual_out"}
    rows = {own: name for own, name in rows.items() if name in layouts}
    norm_given = {own: layouts[name] for own, name in rows.items()}
    norm_spec = spec.norm(given["norm_weight"].shape if "norm_weight" in given else (), spec.out_dtype)
    if norm_spec.dims == 2:
        views = {own: f"{name}_view" for own, name in rows.items()}
        actions.append(Compute(_transposed, (), renamed(refs(*rows), rows), renamed(refs(*rows), views)))
        rows, norm_given = views, {own: layout.transposed() for own, layout in norm_given.items()}
    if "norm_weight" in given:
        norm_given["weight"] = given["norm_weight"]
    norm_spec = norm_spec._replace(sum_dtype=spec.sum_dtype if "residual_out" in made else real)
    norm = forward_program(Forward(norm_spec, keep_stats="stats" in made), norm_given, backend)
    return _program(problem, norm, (*actions, *renamed(norm.actions, rows | {"weight": "norm_weight"})))


def program(problem: GemmProblem, backend: str | None) -> Program:
    return (_norm_first if problem.spec.norm_first else _norm_last)(problem, backend)
