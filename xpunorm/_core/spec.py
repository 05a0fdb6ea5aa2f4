"""Specs: what a checked call computes, with every default resolved.

Saved graphs hold these fields as the keywords of the traced ops. So a new field needs a default that means what its
absence did, and renaming one needs a new overload of the op, with a translation in `_released.py`.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch

from .._schema import ops
from .dtypes import BY_NAME, dtype_name

Rounding = Literal["once", "llama"]
Activation = Literal["silu", "sigmoid"]
GluActivation = Literal["silu", "sigmoid", "gelu", "gelu_tanh"]
HeadNorm = Literal["head", "all_heads"] | None
InPlace = bool | Literal["residual"]
GELUS = {"gelu": "none", "gelu_tanh": "tanh"}  # the `approximate` argument of F.gelu for each


class NormSpec(NamedTuple):
    """The forward of any op but a GEMM, or its backward if `wanted` names some gradients."""

    eps: float
    out_dtype: torch.dtype
    center: bool = False  # True for LayerNorm, which subtracts the mean
    dims: int = 1  # how many trailing dimensions make a row
    group_size: int = 0  # 0 takes the statistics over the whole row
    weight_offset: float = 0.0
    sum_dtype: torch.dtype | None = None  # what the residual sum is rounded to; None if there is no sum
    normalised_dtype: torch.dtype | None = None  # rounding="llama" rounds the normalised value to this,
    product_dtype: torch.dtype | None = None  # and its product with the weight to this
    gate_first: bool = False
    activation: str = "sigmoid"  # applied to the gate, if there is one
    normalise: bool = True  # False takes no statistics, as in `glu`, `scaled_add` and RoPE alone
    input_factor: float = 1.0  # input_scale, where that is a number
    modulation_offset: float = 1.0
    block_size: int = 0  # 0 gives a quantised row one scale
    scale_dtype: torch.dtype | None = None  # None means float32
    rotary_dim: int = 0  # 0 means no RoPE
    interleaved: bool = False
    keep_sum: bool = False  # whether the residual sum is a result
    trainable: bool = False  # whether the statistics are a result, which the backward needs
    memory_efficient: bool = False
    wanted: str = ""  # the gradients to give, such as "grad_input:bfloat16 grad_weight:float32"
    from_output: bool = False  # whether the backward's `source` is the forward's output

    @property
    def op(self) -> str:
        """The name that error messages begin with."""
        return "xpunorm's norm"

    @property
    def stage(self) -> str:
        return "backward" if self.wanted else "forward"

    def wanted_dtypes(self) -> dict[str, torch.dtype]:
        return {name: BY_NAME[dtype] for name, dtype in (each.split(":") for each in self.wanted.split())}

    def backward(self, wanted: dict[str, torch.dtype]) -> "NormSpec":
        """Returns the spec of the backward that gives those gradients, in those dtypes."""
        return self._replace(wanted=" ".join(f"{name}:{dtype_name(dtype)}" for name, dtype in wanted.items()))


class GemmSpec(NamedTuple):
    """A matrix product and the steps around it, in their order. With all of them off, it is a plain linear.

    A bias and the residual after the product are on when their tensors are given.
    """

    eps: float
    out_dtype: torch.dtype
    operand_dtype: torch.dtype  # the dtype that is multiplied, which a quantised weight stands for
    weight_offset: float = 0.0
    input_sum_dtype: torch.dtype | None = None  # turns on the add before the product, whose sum is rounded to this
    input_norm: bool = False
    alpha: float = 1.0  # multiplies the product
    glu: str | None = None  # the gate's activation
    beta: float = 1.0  # multiplies the residual after the product
    output_sum_dtype: torch.dtype | None = None  # makes the sum before the output's norm a result, rounded to this
    output_norm: bool = False
    trainable: bool = False  # whether the results hold all that the backward needs
    fuse: bool | None = None
    high_first: int = 0  # bit i is set if weight i has the first of each byte's two values in the high half

    @property
    def op(self) -> str:
        """The public function that has these steps, which is also its name in tuning files."""
        if self.input_norm:
            return ops.NORM_LINEAR if self.input_sum_dtype is None else ops.ADD_NORM_LINEAR
        return ops.LINEAR_NORM if self.output_norm else ops.LINEAR

    @property
    def stage(self) -> str:
        return self.op


class DequantiseSpec(NamedTuple):
    """The making of a dense copy of one quantised weight."""

    out_dtype: torch.dtype
    high_first: bool = False

    @property
    def op(self) -> str:
        return "dequantise"

    @property
    def stage(self) -> str:
        return self.op


Spec = NormSpec | GemmSpec | DequantiseSpec


def is_high_first(spec: GemmSpec | DequantiseSpec, index: int) -> bool:
    """Whether the weight at that place has the first of each byte's two values in the high half."""
    return bool(spec.high_first >> index & 1)


def row_split(spec: NormSpec, shape: Sequence[int]) -> tuple[tuple[int, ...], int, int]:
    """Splits an input's shape into its leading dimensions, the groups in a row, and the elements in a group."""
    leading, size = tuple(shape[: len(shape) - spec.dims]), math.prod(shape[len(shape) - spec.dims :])
    return (leading, size // spec.group_size, spec.group_size) if spec.group_size else (leading, 1, size)


def column_shape(spec: NormSpec, shape: Sequence[int]) -> tuple[int, ...]:
    """Returns the shape of the weight for an input. That is a row's, flattened if RoPE's norm spans all heads."""
    row = tuple(shape[len(shape) - spec.dims :])
    return (math.prod(row),) if spec.rotary_dim and not spec.group_size else row
