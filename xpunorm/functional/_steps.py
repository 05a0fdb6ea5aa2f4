"""The small ops between a model's layers: the gate, the scaled add, and RoPE with the norm before it."""

import torch
from torch import Tensor

from .._core.spec import GluActivation, HeadNorm, Rounding
from .._ops.norm import entry
from .._ops.norm.validate import NormCall
from ._public import TensorOrNone, public, tensor_or_number


@public
def glu(
    gate: Tensor,
    up: Tensor,
    *,
    activation: GluActivation = "silu",
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
) -> Tensor:
    """`activation(gate) * up`, with "silu", "sigmoid", "gelu" or "gelu_tanh"."""
    call = NormCall("glu", backend=backend, out_dtype=out_dtype, activation=activation)
    return entry.norm(call, {"input": up, "gate": gate})["out"]


@public
def scaled_add(
    input: Tensor,
    residual: Tensor | None,
    input_scale: Tensor | float | None = None,
    *,
    input_bias: Tensor | None = None,
    residual_dtype: torch.dtype | None = None,
    backend: str | None = None,
) -> Tensor:
    """`residual + input_scale * (input + input_bias)`: the sum of `add_rms_norm`, with no norm after it."""
    scale, factor = tensor_or_number(input_scale)
    call = NormCall("scaled_add", backend=backend, residual_dtype=residual_dtype, input_factor=factor)
    terms = {"input": input, "residual": residual, "input_bias": input_bias, "input_scale": scale}
    return entry.norm(call, terms)["out"]


@public
def qk_norm_rope(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor | None,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float | None = None,
    *,
    norm: HeadNorm = "head",
    interleaved: bool = False,
    rotary_dim: int | None = None,
    positions: Tensor | None = None,
    weight_offset: float = 0.0,
    rounding: Rounding = "once",
    out_dtype: torch.dtype | None = None,
    inplace: bool = False,
    backend: str | None = None,
) -> tuple[Tensor, TensorOrNone]:
    """RMSNorm of q and k, which are (..., heads, head_dim), and then RoPE, in one launch. Returns `(q, k)`.

    `norm` is "head", "all_heads", or None for RoPE alone. A pair (a, b) becomes
    (a * cos_a - b * sin_a, b * cos_b + a * sin_b). Pairs are (i, i + rotary_dim / 2), or (2i, 2i + 1) if
    `interleaved`. The tables broadcast against q and k in all but their width, so (tokens, 1, width) is usual;
    with `positions` they are (max_position, width). With `sin=None`, `cos` holds (..., pairs, 2, 2) matrices.
    """
    call = NormCall(
        "qk_norm_rope",
        eps=eps,
        backend=backend,
        weight_offset=weight_offset,
        rounding=rounding,
        out_dtype=out_dtype,
        inplace=inplace,
        head_norm=norm,
        interleaved=interleaved,
        rotary_dim=rotary_dim,
    )
    tables = {"cos": cos, "sin": sin, "positions": positions}
    results = entry.norm(call, {"input": q, "input_k": k, "weight": q_weight, "weight_k": k_weight, **tables})
    return results["out"], results.get("out_k")
