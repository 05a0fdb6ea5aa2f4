"""The family that makes a dense copy of a quantised weight, for the vendor's GEMM."""

import torch
from torch import Tensor

from ..._backends.torch import weights
from ..._core.layout import Tensors
from ..._core.problem import Problem
from ..._core.program import Program
from ..._core.spec import DequantiseSpec
from ..._runtime import selection
from ..._schema.operands import GEMM_OPERANDS, Product
from .. import dispatch, registry
from ..family import Family
from . import validate


def parts_of(names: Product) -> dict[str, str]:
    """Maps this family's name for each part of a weight to the GEMM's name for that part of this weight."""
    return {"weight0": names.weight, "scale0": names.scale, "zero_point0": names.zero_point}


def dense(tensors: Tensors, names: Product, dtype: torch.dtype, backend: str | None) -> Tensor:
    """Returns one of a GEMM's weights in that dtype. One that is not quantised comes back as it is."""
    if names.scale not in tensors:
        return tensors[names.weight]
    parts = {own: tensors[name] for own, name in parts_of(names).items() if name in tensors}
    return dispatch.run(DEQUANTISE, DequantiseSpec(dtype), parts, backend)["out0"]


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
