"""The matrix products, and the norms that are fused with them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _compat
from .._core.spec import GluActivation
from .._ops.gemm.entry import linear_norm, linears
from .._ops.gemm.validate import GemmCall
from .._ops.gemm.weights import Weight
from ._public import OneOrSeveral, public


def _autocast(input: object) -> torch.dtype | None:
    """Returns what autocast casts to on the input's device, or None if it is off."""
    autocast = _compat.autocast_dtype(input) if isinstance(input, Tensor) else None
    return None if autocast is None else autocast[1]


@public
def linear(
    input: Tensor,
    weight: Weight | Sequence[Weight],
    bias: Tensor | Sequence[Tensor | None] | None = None,
    *,
    glu: GluActivation | None = None,
    out_dtype: torch.dtype | None = None,
    fuse: bool | None = None,
    backend: str | None = None,
) -> OneOrSeveral:
    """`F.linear(input, weight, bias)`: `rms_norm_linear` with its norm off, for the same weights and options."""
    call = GemmCall("linear", 0.0, 0.0, out_dtype, fuse, backend, _autocast(input), glu=glu)
    return linears(call, {"input": input}, weight, bias)[0]


@public
def rms_norm_linear(
    input: Tensor,
    norm_weight: Tensor | None,
    weight: Weight | Sequence[Weight],
    bias: Tensor | Sequence[Tensor | None] | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
    fuse: bool | None = None,
    backend: str | None = None,
    glu: GluActivation | None = None,
) -> OneOrSeveral:
    """`F.linear(rms_norm(input, norm_weight), weight, bias)`. A sequence of weights gives a tuple.

    With an activation as `glu`, and the weights (gate, up), the result is `activation(first) * second`. A weight may
    be a `QuantizedWeight`, or one of torchao's tensors. `fuse=True` runs one fused kernel or raises, `False` runs the
    norm kernel and the vendor's GEMM, and `None` fuses few rows on a GPU, or does as a tuning table says.
    """
    call = GemmCall(
        "rms_norm_linear",
        eps=eps,
        weight_offset=weight_offset,
        out_dtype=out_dtype,
        fuse=fuse,
        backend=backend,
        autocast=_autocast(input),
        glu=glu,
    )
    return linears(call, {"input": input, "input_norm_weight": norm_weight}, weight, bias)[0]


@public
def add_rms_norm_linear(
    input: Tensor,
    residual: Tensor | None,
    norm_weight: Tensor | None,
    weight: Weight | Sequence[Weight],
    bias: Tensor | Sequence[Tensor | None] | None = None,
    eps: float | None = None,
    *,
    glu: GluActivation | None = None,
    residual_dtype: torch.dtype | None = None,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
    fuse: bool | None = None,
    backend: str | None = None,
) -> tuple[OneOrSeveral, Tensor]:
    """`sum = input + residual`, rounded as in `add_rms_norm`. Returns `(rms_norm_linear(sum, ...), sum)`."""
    call = GemmCall(
        "add_rms_norm_linear",
        eps=eps,
        weight_offset=weight_offset,
        out_dtype=out_dtype,
        fuse=fuse,
        backend=backend,
        autocast=_autocast(input),
        residual_dtype=residual_dtype,
        glu=glu,
    )
    shared = {"input": input, "input_norm_weight": norm_weight, "input_residual": residual}
    return linears(call, shared, weight, bias)  # type: ignore[return-value]


@public
def linear_rms_norm(
    input: Tensor,
    weight: Tensor,
    norm_weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float | None = None,
    *,
    residual: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    return_residual: bool = False,
    residual_dtype: torch.dtype | None = None,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
    fuse: bool | None = None,
    backend: str | None = None,
) -> OneOrSeveral:
    """`rms_norm(alpha * input @ weight.mT + bias + beta * residual, norm_weight)`.

    With `return_residual` the sum is rounded to `residual_dtype` before the statistics, and the result
    is `(out, residual_out)`. A weight of shape (L, out, in) takes an input of shape (L, M, in). `fuse`
    is as in `rms_norm_linear`.
    """
    call = GemmCall(
        "linear_rms_norm",
        eps=eps,
        weight_offset=weight_offset,
        out_dtype=out_dtype,
        fuse=fuse,
        backend=backend,
        autocast=_autocast(input),
        alpha=alpha,
        beta=beta,
        residual_dtype=residual_dtype,
        return_residual=return_residual,
    )
    after_product = {"output_residual": residual, "output_norm_weight": norm_weight}
    results = linear_norm(call, {"input": input, "weight0": weight, "bias0": bias, **after_product})
    return (results["out0"], results["output_sum"]) if return_residual else results["out0"]
