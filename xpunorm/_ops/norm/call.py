"""A call to a norm, as the user made it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..._core.spec import InPlace


class Rotation(NamedTuple):
    """Those of `qk_norm_rope` alone."""

    norm: str | None
    interleaved: bool
    rotary_dim: int | None
    rotary_dim_type: type  # 8.0 equals 8, but is not taken for it, whatever the cache holds


class NormCall(NamedTuple):
    """The arguments of a public norm function that are not tensors, as given and unchecked."""

    op: str
    eps: float | None
    weight_offset: float
    backend: str | None
    normalized_shape: Sequence[int] = ()  # unused where the op takes the last dimension
    rounding: str = "once"
    group_size: int | None = None
    out_dtype: torch.dtype | None = None
    memory_efficient: bool = False
    modulation_offset: float = 1.0
    residual_dtype: torch.dtype | None = None
    return_residual: bool = True
    inplace: InPlace = False
    gate_first: bool = False
    activation: str = "silu"
    input_factor: object = None  # input_scale, unless that is a tensor
    block_size: int | None = None
    scale_dtype: torch.dtype = torch.float32
    rotation: Rotation | None = None
