"""The backward of the GEMM ops, which walks their steps in reverse: the vendor's GEMMs, and the norm's backward."""

from functools import partial

import torch
from torch import Tensor

from ... import _compat
from ..._backends.torch import formulas
from ..._backends.torch.backend import without_autocast
from ..._core.gemm_steps import NormStep, ProductStep, Step, steps_of
from ..._core.layout import Tensors
from ..._core.spec import GemmSpec
from ..._runtime import memory
from ..._schema.operands import GEMM_OPERANDS, Saved, gradient_name, products_in
from .. import dispatch, route
from ..family import Kept
from ..norm import backward as norm_backward
from ..norm.entry import NORM
from .dequantise import dense
from .split import flat, turned


def _scaled(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else tensor * factor


def _plus_product(total: Tensor, grad: Tensor, weight: Tensor) -> Tensor:
    """Returns `total + grad @ weight`, in place where it can be, since `torch.addmm` first copies the total."""
    is_own = route.plain({"total": total}) and not _compat.is_zero_tensor(total) and total.dtype == grad.dtype
    return total.addmm_(grad, weight) if is_own and not torch.is_grad_enabled() else torch.addmm(total, grad, weight)


class _Backward:
    """The backward of one GEMM op. Its methods read and add to `values`: the saved tensors, and the gradients."""

    def __init__(self, spec: GemmSpec, tensors: Tensors, saved: Tensors, backend: str | None) -> None:
        self.spec, self.steps, self.backend = spec, steps_of(spec, tensors), backend
        self.saved_kinds = {name: (tensor.dtype, tensor.device) for name, tensor in saved.items()}
        self.wanted = {name: tensor.dtype for name, tensor in tensors.items() if tensor.requires_grad}
        self.wanted["product0"] = spec.operand_dtype  # which only a step after the product names
        self.has_bias_per_batch = "bias0" in tensors and tensors["bias0"].ndim == 2

    def _source(self, step: NormStep, values: Tensors) -> Tensors:
        """Returns what the step normalised, as the norm's `input`, and any weight."""
        source = values[step.names["input" if step.spec.sum_dtype is None else "residual_out"]]
        return turned(step, route.present({"input": source, "weight": values.get(step.names["weight"])}))

    def run_again(self, step: Step, values: Tensors) -> None:
        """Makes a norm's output and statistics again, unless the forward kept those statistics."""
        if isinstance(step, NormStep) and step.spec.normalise and step.names["stats"] not in values:
            spec, given = step.spec._replace(sum_dtype=None, trainable=True), self._source(step, values)
            if torch.is_grad_enabled() or _compat.is_transformed():
                NORM.check(spec, given)
                results = formulas.forward(spec, given, with_stats=True)
            else:
                results = dispatch.run(NORM, spec, given, self.backend)
            values.update({step.names[own]: result for own, result in results.items()})

    def through_norm(self, step: NormStep, values: Tensors) -> None:
        names = step.names
        values.pop(names["out"] if step.spec.normalise else "", None)  # any that was made again, to free its memory
        incoming = {
            gradient_name(own): values.get(gradient_name(names.get(own, ""))) for own in ("out", "residual_out")
        }
        if not (grads := route.present(incoming)):
            return
        results = {"grad_input": next(iter(grads.values()))}  # where there is only a sum, or only that was used
        if step.spec.normalise and "grad_out" in grads:
            given = self._source(step, values)
            given = turned(step, grads) | {"source": given.pop("input"), **given, "stats": values[names["stats"]]}
            if names["input"] == "product0" and not step.is_per_batch and not self.has_bias_per_batch:
                names = names | {"input_bias": "bias0"}  # the kernel sums that gradient on its way
            wanted = {gradient_name(own): self.wanted[name] for own, name in names.items() if name in self.wanted}
            wanted.setdefault("grad_input", wanted.get("grad_residual", given["source"].dtype))
            if wanted.get("grad_residual") == wanted["grad_input"]:
                del wanted["grad_residual"]
            results = turned(step, norm_backward.run(step.spec.backward(wanted), given, self.backend))
        if names["residual"] in self.wanted:
            results["grad_residual"] = _scaled(results.get("grad_residual", results["grad_input"]), step.beta)
        values.update({gradient_name(names[own.removeprefix("grad_")]): grad for own, grad in results.items()})

    def through_products(self, step: ProductStep, values: Tensors) -> None:
        spec, dtype, total = self.spec, self.spec.operand_dtype, None
        as_matrix = flat if values["weight0"].ndim == 2 else lambda batch: batch
        for index, each in enumerate(step.products):
            if gradient_name(each.out) not in values:
                continue
            incoming = values[gradient_name(each.out)]
            grad = as_matrix(incoming).to(dtype)
            if each.weight in self.wanted:
                values[gradient_name(each.weight)] = _scaled(
                    grad.mT @ as_matrix(values[step.input]).to(dtype), spec.alpha
                )
            if each.bias in self.wanted and gradient_name(each.bias) not in values:
                values[gradient_name(each.bias)] = grad.sum(1 if self.has_bias_per_batch else [*range(grad.ndim - 1)])
            if self.wanted.keys() & {"input", "input_residual", "input_norm_weight"}:
                weight = dense(spec, values, index, self.backend)
                if total is not None and spec.input_sum_dtype == torch.float32 != dtype:  # as precise as that sum
                    total = total.float() + grad @ weight
                else:
                    total = grad @ weight if total is None else _plus_product(total, grad, weight)
                del weight
        if total is not None:
            name, total = (
                gradient_name(step.input),
                _scaled(total, spec.alpha).view(*incoming.shape[:-1], total.shape[-1]),
            )
            values[name] = values[name] + total if name in values else total


def _gradients(backward: _Backward, values: Tensors) -> Tensors:
    # The vendor's GEMMs read these too, and trust their memory as a kernel does.
    for name, (dtype, device) in backward.saved_kinds.items():
        if (saved := values[name]).dtype != dtype or saved.device != device:
            op = f"the backward of {backward.spec.op}, whose saved tensors must stay as the forward left them"
            got = f"{saved.dtype} on {saved.device}"
            raise RuntimeError(f"{op}: {name} must have dtype {dtype} on device {device}, got {got}")
    if route.plain(values) is not None and route.has_memory(values):
        memory.make_readable(values)
    with without_autocast(values["weight0"].device):
        for step in backward.steps:
            backward.run_again(step, values)
        for step in reversed(backward.steps):
            if isinstance(step, NormStep):
                backward.through_norm(step, values)
            else:
                backward.through_products(step, values)
    return values


def keep(spec: GemmSpec, tensors: Tensors, results: Tensors, backend: str | None, variant: None) -> Kept:
    """Decides what to save.

    The input of the products is saved only for a weight's gradient. If a norm made it, the backward makes it again.
    """
    saved = {name: t for name, t in (tensors | results).items() if GEMM_OPERANDS[name].saved is Saved.ALWAYS}
    trains_a_weight = any(tensors[each.weight].requires_grad for each in products_in(tensors))
    if "input_sum" in saved or not (spec.input_norm or trains_a_weight):
        del saved["input"]
    outputs = [name for name in results if name != "stats"]
    return Kept({name: name for name in saved}, outputs, partial(_gradients, _Backward(spec, tensors, saved, backend)))
