"""A call to a norm, as the user made it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..._core.spec import InPlace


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
    residual_dtype: torch.dtype | None = None
    return_residual: bool = True
    inplace: InPlace = False
    gate_first: bool = False
    activation: str = "silu"
