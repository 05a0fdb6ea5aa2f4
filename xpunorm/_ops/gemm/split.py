"""A GEMM op that is not fused: its steps one after another, as a program or on tensors.

Our kernels run the adds, the norms and the gate, and the vendor's GEMM makes the products.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._backends.torch.backend import without_autocast
from ..._core.gemm_steps import NormStep, ProductStep, steps_of
from ..._core.layout import Layout, Tensors
from ..._core.problem import Problem, problem_of
from ..._core.program import Action, Allocate, Compute, Explanation, Program, Ref, renamed
from ..._core.results import result_names
from ..._core.spec import GemmSpec, NormSpec, Spec
from ..._schema.operands import STAGES
from .. import route
from ..family import Family
from ..norm.entry import NORM
from .dequantise import DEQUANTISE, dense, parts_of, spec_of

_WITH_ROWS = [name for table in STAGES.values() for name, each in table.items() if each.has_rows and name != "stats"]


def flat(tensor: Tensor) -> Tensor:
    """Reshapes it to a matrix. Size.numel would pin a dynamic row count, and -1 is ambiguous with no elements."""
    return tensor if tensor.ndim == 2 else tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def turned(step: NormStep, tensors: Tensors) -> Tensors:
    """Transposes the rows of a norm's tensors, from the GEMM's order to the step's or back, where those differ."""
    if not step.is_per_batch:
        return tensors
    return {name: t.transpose(0, 1) if name in _WITH_ROWS else t for name, t in tensors.items()}


def _product(input: Tensor, weight: Tensor, bias: Tensor | None, alpha: float) -> Tensor:
    """Returns `alpha * input @ weight.mT + bias`, rounded once."""
    if alpha == 1 and weight.ndim == 2:
        return F.linear(input, weight, bias)
    addend, beta = (input.new_zeros(()), 0) if bias is None else (bias.unsqueeze(-2), 1)
    if weight.ndim == 3:
        return torch.baddbmm(addend, input, weight.mT, beta=beta, alpha=alpha)
    return torch.addmm(addend, flat(input), weight.mT, beta=beta, alpha=alpha).view(*input.shape[:-1], weight.shape[0])


def run_steps(spec: GemmSpec, tensors: Tensors, norm: Callable[..., Tensors], backend: str | None = None) -> Tensors:
    """Runs the steps on tensors, where autograd sees each. `norm` runs a `NormSpec`."""
    values = dict(tensors)
    for step in steps_of(spec, tensors, trainable=route.keeps_for_backward(tensors)):
        if isinstance(step, ProductStep):
            for index, each in enumerate(step.products):
                input, weight = values[step.input].to(spec.operand_dtype), dense(spec, values, index, backend)
                values[each.out] = _product(input, weight, values.get(each.bias), spec.alpha).to(step.out_dtype)
            continue
        given = {own: values[name] for own, name in step.names.items() if name in values}
        if "residual" in given and step.beta != 1:
            given["residual"] = given["residual"].to(step.beta_dtype) * step.beta
        values.update({step.names[own]: t for own, t in turned(step, norm(step.spec, turned(step, given))).items()})
    return {name: values[name] for name in result_names(spec, tensors) if name in values}


def _linear(tensors: Tensors, alpha: float, dtype: torch.dtype) -> Tensors:
    input, weight = tensors["input"], tensors["weight"]
    with torch.no_grad(), without_autocast(input.device):
        out = _product(
            input if input.dtype is weight.dtype else input.to(weight.dtype), weight, tensors.get("bias"), alpha
        )
        return {"out": (out.detach() if out.dtype is dtype else out.to(dtype)).contiguous()}


def _scaled(tensors: Tensors, factor: float, dtype: torch.dtype) -> Tensors:
    return {"out": (tensors["input"].detach().to(dtype) * factor).contiguous()}


def _transposed(tensors: Tensors) -> Tensors:
    return {"out": tensors["input"].transpose(0, 1)}


def program(problem: Problem[GemmSpec], backend: str | None) -> Program:
    """Joins the programs of the steps into one."""
    spec, layouts, actions = problem.spec, dict(problem.given), list[Action]()
    explanations, dequantising = list[Explanation](), list[Explanation]()

    def add_program(family: Family, own_spec: Spec, names: dict[str, str]) -> Explanation:
        given = {own: layouts[name] for own, name in names.items() if name in layouts}
        made = family.plan(problem_of(own_spec, given), backend)
        layouts.update({names[own]: layout for own, layout in made.problem.results.items()})
        actions.extend(renamed(made.actions, names))
        return made.explanation

    def add_compute(function: Callable[..., Tensors], *settings: object, out: str, layout: Layout, **names: str) -> str:
        operands = {own: Ref(name) for own, name in names.items() if name in layouts}
        actions.append(Compute(function, settings, operands, {"out": Ref(out)}))
        layouts[out] = layout
        return out

    def add_norm(norm: NormSpec, names: dict[str, str], step: NormStep) -> None:
        if step.beta != 1 and (name := names["residual"]) in layouts:
            scaled = layouts[name].copied()._replace(dtype=step.beta_dtype)
            names["residual"] = add_compute(_scaled, step.beta, scaled.dtype, out="scaled", layout=scaled, input=name)
        for own, name in names.items() if step.is_per_batch else ():
            if name in problem.results:  # allocated here, so that the norm can write through a view of it
                actions.append(Allocate(Ref(name), layouts.setdefault(name, problem.results[name])))
            if name in layouts and own in _WITH_ROWS:
                names[own] = add_compute(_transposed, out=f"{name}_view", layout=layouts[name].transposed(), input=name)
        explanations.append(add_program(NORM, norm, names))

    for step in steps_of(spec, problem.given):
        if isinstance(step, NormStep):
            add_norm(step.spec, dict(step.names), step)
            continue
        for index, each in enumerate(step.products):
            weight, shape = each.weight, (*layouts["input"].shape[:-1], layouts[each.weight].shape[-2])
            if each.scale in layouts:  # each dense weight takes the place of the last, so only one is alive
                layouts.pop(weight := "dense_weight", None)
                dequantising.append(add_program(DEQUANTISE, spec_of(spec, index), parts_of(each) | {"out0": weight}))
            out, names = Layout.dense(shape, step.out_dtype, problem.device), {"weight": weight, "bias": each.bias}
            add_compute(_linear, spec.alpha, out.dtype, out=each.out, layout=out, input=step.input, **names)
    name, kernel, reason = [*explanations, *dequantising, ("torch", "", "it needs no kernel of ours")][0]
    kernels = " + ".join(filter(None, (kernel, "the vendor's GEMM")))
    return Program(problem, Explanation(name, kernels, reason), tuple(actions))
