"""What a checked call computes, with every default resolved.

Saved graphs hold these fields as keywords of the traced ops. So a field is never renamed, and a new one
has a default that means what its absence did.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch

from .._schema import ops

Rounding = Literal["once", "llama"]
Activation = Literal["silu", "sigmoid"]
GluActivation = Literal["silu", "sigmoid", "gelu", "gelu_tanh"]
HeadNorm = Literal["head", "all_heads"] | None
InPlace = bool | Literal["residual"]
GELUS = {"gelu": "none", "gelu_tanh": "tanh"}  # as `approximate` in F.gelu


class NormSpec(NamedTuple):
    eps: float
    out_dtype: torch.dtype
    center: bool = False  # LayerNorm
    dims: int = 1  # how many trailing dimensions make a row
    group_size: int = 0  # 0: the whole row
    weight_offset: float = 0.0
    sum_dtype: torch.dtype | None = None  # what the sum before the statistics is rounded to
    normalised_dtype: torch.dtype | None = None  # the two roundings of "llama"
    product_dtype: torch.dtype | None = None
    gate_first: bool = False
    silu: bool = False
    gelu: str | None = None  # as `approximate` in F.gelu
    normalise: bool = True  # False: no statistics are taken
    input_factor: float = 1.0  # input_scale, where that is a number
    modulation_offset: float = 1.0
    block_size: int = 0  # 0: one scale for the whole row
    scale_dtype: torch.dtype | None = None  # None: float32
    rotary_dim: int = 0  # 0: no rotation
    interleaved: bool = False

    @property
    def activation(self) -> GluActivation:
        if self.gelu is not None:
            return "gelu_tanh" if self.gelu == "tanh" else "gelu"
        return "silu" if self.silu else "sigmoid"


class GemmSpec(NamedTuple):
    eps: float
    out_dtype: torch.dtype
    norm_first: bool
    weight_offset: float = 0.0
    alpha: float = 1.0
    beta: float = 1.0
    sum_dtype: torch.dtype | None = None  # set where the sum is rounded and kept
    glu: str | None = None
    operand_dtype: torch.dtype | None = None  # what a quantised weight stands for; None: the weight's own dtype

    @property
    def op(self) -> str:
        if not self.norm_first:
            return ops.NORM_LAST
        return ops.NORM_FIRST if self.sum_dtype is None else ops.ADD_NORM_FIRST

    def sum(self) -> NormSpec:
        """The sum before the norm, on its own."""
        return NormSpec(0.0, self.sum_dtype or self.out_dtype, normalise=False)

    def gate(self) -> NormSpec:
        """`glu` on its own."""
        return NormSpec(0.0, self.out_dtype, silu=self.glu == "silu", gelu=GELUS.get(self.glu or ""), normalise=False)

    def norm(self, weight_shape: Sequence[int], out_dtype: torch.dtype) -> NormSpec:
        """The norm on its own. With a weight for each batch, it takes (M, L, N) views, as L groups of N."""
        dims, group_size = (2, weight_shape[1]) if len(weight_shape) == 2 else (1, 0)
        return NormSpec(self.eps, out_dtype, dims=dims, group_size=group_size, weight_offset=self.weight_offset)


def row_split(spec: NormSpec, shape: Sequence[int]) -> tuple[tuple[int, ...], int, int]:
    """The leading dimensions, the groups in a row, and the elements in a group."""
    leading, size = tuple(shape[: len(shape) - spec.dims]), math.prod(shape[len(shape) - spec.dims :])
    return (leading, size // spec.group_size, spec.group_size) if spec.group_size else (leading, 1, size)


def column_shape(spec: NormSpec, shape: Sequence[int]) -> tuple[int, ...]:
    """Of a weight: a row's, but flat where a rotation's norm spans all heads."""
    row = tuple(shape[len(shape) - spec.dims :])
    return (math.prod(row),) if spec.rotary_dim and not spec.group_size else row
