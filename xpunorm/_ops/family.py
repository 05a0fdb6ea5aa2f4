"""An op family: the record from which `dispatch.py` runs an op, and `registry.py` registers it with torch.

There are four: the norms, their backward, the GEMMs, and dequantising a weight.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from .._core.layout import Tensors
from .._core.program import Program
from .._runtime import selection
from .._schema.operands import Table

Arguments = Mapping[str, Tensor | None]  # as a user gave them, so they may turn out to be anything
Request = Any  # a family's call, which holds a user's unchecked options, or else its spec
Detour = Callable[[Request, Arguments], Tensors]


class Kept(NamedTuple):
    """What a forward leaves for its backward. It holds no tensor, so that all calls of one program can share it."""

    saved: dict[str, str]  # for each tensor to save: from its name in the backward to its name in the forward
    outputs: list[str]  # the results whose gradients the backward takes, which are the first few
    # From the saved tensors and the outputs' gradients to the inputs' gradients. Those are named as "grad_input" is.
    gradients: Callable[[Tensors], Arguments]


@dataclass(frozen=True)
class Family:
    name: str  # that of its traced op, under `torch.ops.xpunorm`
    spec_type: type
    operands: Table
    width: Callable[[Tensors], object]  # a size for the cache's key, so that few programs share one
    row_dims: Callable[[Request, Tensors], range]  # the input's dimensions that count rows, given the spec
    check: Callable[[Request, Tensors], None]  # raises unless the tensors fit a spec that was made earlier
    formula: Callable[[Request, Tensors], Tensors]  # computes the spec in torch's own ops
    plan: Callable[[Any, str | None], Program] = lambda problem, backend: selection.program(problem, backend)
    # The rest is for families that users call.
    resolve: Callable[[Request, Arguments], Request] = lambda call, arguments: call  # checks a call; returns its spec
    detour: Callable[[Request, Arguments], Detour | None] = lambda call, arguments: None  # if one program will not do
    backward: Callable[..., Kept] | None = None  # takes the spec, the inputs, the results, the backend and the variant
    variant: Callable[[Request, Tensors], object] = lambda spec, tensors: None  # what else an eager backward depends on
