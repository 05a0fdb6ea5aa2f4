"""A GEMM op as a list of steps, each of which reads and writes tensors by name.

The split route, the formula in torch's ops and the backward all walk this list. A fused kernel does it all at once.
"""

from typing import NamedTuple

import torch

from .._schema.operands import Product, product, products_in
from .dtypes import statistics_dtype
from .results import Given, has_norm_per_batch
from .spec import GemmSpec, NormSpec


class NormStep(NamedTuple):
    """A step that the norm's kernels run: an add, a norm, the two together, or a gate."""

    spec: NormSpec
    names: dict[str, str]  # from the norm's name for a tensor to the GEMM's. Some of those may be absent
    beta: float = 1.0  # multiplies the residual beforehand,
    beta_dtype: torch.dtype = torch.float32  # in this dtype

    @property
    def is_per_batch(self) -> bool:
        """Whether it takes its (L, M, N) tensors as (M, L, N) views, whose rows are L groups with a weight each."""
        return self.spec.dims == 2


class ProductStep(NamedTuple):
    """The products of one input with each weight, times alpha and plus each bias."""

    input: str
    products: list[Product]
    out_dtype: torch.dtype


Step = NormStep | ProductStep


def _before_product(spec: GemmSpec, trainable: bool) -> NormStep:
    names, total = {"input": "input", "residual": "input_residual"}, spec.input_sum_dtype
    if total is not None and not spec.input_norm:
        return NormStep(NormSpec(0.0, total, normalise=False, trainable=trainable), {**names, "out": "input_sum"})
    norm = NormSpec(
        spec.eps,
        spec.operand_dtype,
        weight_offset=spec.weight_offset,
        sum_dtype=total,
        keep_sum=True,
        trainable=trainable,
    )
    results = {"out": "normalised", "residual_out": "input_sum", "stats": "input_stats"}
    return NormStep(norm, {**names, "weight": "input_norm_weight", **results})


def after_product(spec: GemmSpec, given: Given, input: str, trainable: bool) -> NormStep:
    """Returns the step that adds any residual to the tensor named `input`, and then takes any norm."""
    real = statistics_dtype([spec.output_sum_dtype, *[each.dtype for each in given.values()]])
    per_batch = has_norm_per_batch(given)
    norm = NormSpec(
        spec.eps,
        spec.out_dtype,
        dims=2 if per_batch else 1,
        group_size=given["output_norm_weight"].shape[1] if per_batch else 0,
        weight_offset=spec.weight_offset,
        sum_dtype=(spec.output_sum_dtype or real) if spec.output_norm else None,
        normalise=spec.output_norm,
        keep_sum=trainable or spec.output_sum_dtype is not None,
        trainable=trainable or (spec.trainable and not per_batch),
    )
    names = {"input": input, "residual": "output_residual", "weight": "output_norm_weight"}
    return NormStep(norm, {**names, "out": "out0", "residual_out": "output_sum", "stats": "stats"}, spec.beta, real)


def steps_of(spec: GemmSpec, given: Given, trainable: bool = False) -> list[Step]:
    """Lists the steps that are on. With `trainable`, each keeps what a backward of its own would need."""
    steps: list[Step] = []
    input = "input"
    if spec.input_norm or spec.input_sum_dtype is not None:
        steps.append(before := _before_product(spec, trainable))
        input = before.names["out"]
    ends_with_sum = spec.output_norm or "output_residual" in given
    if not spec.glu and not ends_with_sum:
        return [*steps, ProductStep(input, products_in(given), spec.out_dtype)]
    products = [product(index, f"product{index}") for index in range(2 if spec.glu else 1)]
    steps.append(ProductStep(input, products, spec.operand_dtype))
    if spec.glu:
        dtype, out = (spec.operand_dtype, "gated") if ends_with_sum else (spec.out_dtype, "out0")
        gate = NormSpec(0.0, dtype, activation=spec.glu, normalise=False, trainable=trainable)
        steps.append(NormStep(gate, {"input": "product1", "gate": "product0", "out": out}))
    if ends_with_sum:
        steps.append(after_product(spec, given, "gated" if spec.glu else "product0", trainable))
    return steps
