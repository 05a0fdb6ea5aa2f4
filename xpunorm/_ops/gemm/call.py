"""A call to a GEMM op, as the user made it."""

from typing import NamedTuple

import torch


class GemmCall(NamedTuple):
    """The arguments of a public GEMM function that are not tensors, as given and unchecked."""

    op: str
    eps: float | None
    weight_offset: float
    out_dtype: torch.dtype | None
    fuse: bool | None
    backend: str | None
    alpha: float = 1.0
    beta: float = 1.0
    residual_dtype: torch.dtype | None = None
    return_residual: bool = False
    glu: str | None = None
