"""The family that makes a dense copy of a quantised weight, for the vendor's GEMM."""

import torch
from torch import Tensor

from ..._backends.torch import weights
from ..._core.layout import Tensors
from ..._core.problem import Problem
from ..._core.program import Program
from ..._core.spec import DequantiseSpec, GemmSpec, is_high_first
from ..._runtime import selection
from ..._schema.operands import GEMM_OPERANDS, Product, product
from .. import dispatch, registry
from ..family import Family
from . import validate


def parts_of(names: Product) -> dict[str, str]:
    """Maps this family's name for each part of a weight to the GEMM's name for that part of this weight."""
    return {
        "weight0": names.weight,
        "scale0": names.scale,
        "zero_point0": names.zero_point,
        "codebook0": names.codebook,
    }


def spec_of(gemm: GemmSpec, index: int) -> DequantiseSpec:
    """Returns the spec that dequantises the GEMM's weight at that place."""
    return DequantiseSpec(gemm.operand_dtype, is_high_first(gemm, index))


def dense(gemm: GemmSpec, tensors: Tensors, index: int, backend: str | None) -> Tensor:
    """Returns the GEMM's weight at that place, in the dtype that is multiplied. A plain one comes back as it is."""
    names = product(index)
    if names.scale not in tensors:
        return tensors[names.weight]
    parts = {own: tensors[name] for own, name in parts_of(names).items() if name in tensors}
    return dispatch.run(DEQUANTISE, spec_of(gemm, index), parts, backend)["out0"]


def _plan(problem: Problem, backend: str | None) -> Program:
    """Leaves an empty weight and float64 to torch's ops, since no kernel takes those."""
    layouts = (problem.given | problem.results).values()
    in_torch = any(0 in layout.shape or layout.dtype == torch.float64 for layout in layouts)
    return selection.program(problem, "torch" if in_torch else backend)


DEQUANTISE = Family(
    name="traced_dequantise",
    spec_type=DequantiseSpec,
    operands=GEMM_OPERANDS,
    width=lambda tensors: tensors["weight0"].shape,
    row_dims=lambda spec, tensors: range(0),
    check=validate.quantised_weight,
    formula=weights.dequantise,
    plan=_plan,
)
registry.register(DEQUANTISE)
