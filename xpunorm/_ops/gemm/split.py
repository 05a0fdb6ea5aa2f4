"""The programs of a GEMM op that is not fused: our norm's kernel beside the vendor's GEMM."""

import math
from collections.abc import Iterable, Iterator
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
from ..._schema.operands import PRODUCTS, Product
from ..norm.programs import forward_program
from ..norm.shapes import Forward
from . import dequantise

VENDORS = " + the vendor's GEMM"  # ends the name of such a program's kernels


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


def _product(tensors: Tensors, dtype: torch.dtype) -> Tensors:
    with torch.no_grad(), without_autocast(tensors["input"].device):
        product = F.linear(tensors["input"], tensors["weight"], tensors.get("bias"))
        return {"out": product.detach() if product.dtype is dtype else product.to(dtype)}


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
    explanation = norm.explanation._replace(kernel=norm.explanation.kernel + VENDORS)
    return replace(norm, problem=problem, explanation=explanation, actions=tuple(actions))


def _linear(
    problem: GemmProblem, names: Product, out: str, dtypes: tuple[torch.dtype, torch.dtype], backend: str | None
) -> Iterator[Action]:
    """`dtypes` are those of the operands and of the result. Each dense weight takes the place of the last."""
    operands = {"input": Ref("normalised"), "weight": Ref(names.weight)}
    operands |= {"bias": Ref(names.bias)} if names.bias in problem.given else {}
    if names.scale in problem.given:
        parts = {own: name for own, name in dequantise.as_first(names).items() if name in problem.given}
        program = dequantise.program({own: problem.given[name] for own, name in parts.items()}, dtypes[0], backend)
        yield from renamed(program.actions, parts | {"out0": "dense_weight"})
        operands["weight"] = Ref("dense_weight")
    yield Compute(_product, dtypes[1:], operands, {"out": Ref(out)})


def _norm_first(problem: GemmProblem, backend: str | None) -> Program:
    spec, given = problem.spec, problem.given
    dtype = spec.operand_dtype or given["weight0"].dtype
    names = {"input": "input", "residual": "residual", "weight": "norm_weight", "out": "normalised"}
    norm_given = {own: given[name] for own, name in names.items() if name in given}
    norm_spec = spec.norm((), dtype)._replace(sum_dtype=spec.sum_dtype)
    norm = forward_program(Forward(norm_spec, keep_sum=True), norm_given, backend)
    actions = list(renamed(norm.actions, names))
    if not spec.glu:
        for each in PRODUCTS:
            actions += (
                _linear(problem, each, each.out, (dtype, spec.out_dtype), backend) if each.weight in given else ()
            )
        return _program(problem, norm, actions)
    for each, name in zip(PRODUCTS, ("gate", "up"), strict=False):
        actions += _linear(problem, each, name, (dtype, dtype), backend)
    both = dict.fromkeys(("input", "gate"), problem.results["out0"]._replace(dtype=dtype))
    gate = forward_program(Forward(spec.gate()), both, backend)
    return _program(problem, norm, (*actions, *renamed(gate.actions, {"input": "up", "out": "out0"})))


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
