"""RoPE in differentiable torch ops."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.layout import Tensors
from ..._core.spec import NormSpec


class _Matrices(NamedTuple):
    """The 2 x 2 matrix of each pair (a, b). `ab` is what the result's a takes of the input's b."""

    aa: Tensor
    ab: Tensor
    ba: Tensor
    bb: Tensor


def _members(spec: NormSpec, x: Tensor) -> tuple[Tensor, Tensor]:
    size = spec.rotary_dim
    return (x[..., 0:size:2], x[..., 1:size:2]) if spec.interleaved else (x[..., : size // 2], x[..., size // 2 : size])


def _paired(spec: NormSpec, a: Tensor, b: Tensor) -> Tensor:
    """Undoes `_members`."""
    return torch.stack([a, b], -1).flatten(-2) if spec.interleaved else torch.cat([a, b], -1)


def _known(table: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the table's row for each token, and whether it has one, shaped to select among the rows taken."""
    known = (positions >= 0) & (positions < table.shape[0])
    return torch.where(known, positions, 0), known[(..., *[None] * (table.ndim - 1))]


def _per_token(table: Tensor, positions: Tensor | None, real: torch.dtype) -> Tensor:
    if positions is None:
        return table.to(real)
    rows, known = _known(table, positions)
    taken = table[rows] if table.shape[0] else table.new_zeros(*rows.shape, *table.shape[1:])
    return torch.where(known, taken.to(real), torch.nan).unsqueeze(rows.ndim)


def _matrices(spec: NormSpec, tensors: Tensors, real: torch.dtype) -> _Matrices:
    cos = _per_token(tensors["cos"], tensors.get("positions"), real)
    if "sin" not in tensors:
        return _Matrices(cos[..., 0, 0], cos[..., 0, 1], cos[..., 1, 0], cos[..., 1, 1])
    sin = _per_token(tensors["sin"], tensors.get("positions"), real)
    if cos.shape[-1] != spec.rotary_dim:
        return _Matrices(cos, -sin, sin, cos)
    (cos_a, cos_b), (sin_a, sin_b) = _members(spec, cos), _members(spec, sin)
    return _Matrices(cos_a, -sin_a, sin_b, cos_b)


def rotate(spec: NormSpec, x: Tensor, tensors: Tensors, *, transposed: bool = False) -> Tensor:
    """Rotates x by the tables. With `transposed`, this is the backward."""
    (a, b), (aa, ab, ba, bb) = _members(spec, x), _matrices(spec, tensors, x.dtype)
    if transposed:
        ab, ba = ba, ab
    return torch.cat([_paired(spec, a * aa + b * ab, b * bb + a * ba), x[..., spec.rotary_dim :]], -1)


def table_gradients(spec: NormSpec, x: Tensor, grad_out: Tensor, tensors: Tensors) -> Tensors:
    """Returns the gradient of each table, by that table's name. `x` is what was rotated."""
    (a, b), (grad_a, grad_b) = _members(spec, x), _members(spec, grad_out)
    aa, ab, ba, bb = grad_a * a, grad_a * b, grad_b * a, grad_b * b
    if "sin" not in tensors:
        terms = {"cos": torch.stack([aa, ab, ba, bb], -1).unflatten(-1, (2, 2))}
    elif tensors["cos"].shape[-1] != spec.rotary_dim:
        terms = {"cos": aa + bb, "sin": ba - ab}
    else:
        terms = {"cos": _paired(spec, aa, bb), "sin": _paired(spec, -ab, ba)}

    def summed(each: Tensor, table: Tensor) -> Tensor:
        if (positions := tensors.get("positions")) is None:
            return each.sum_to_size(table.shape)
        rows, known = _known(table, positions)
        total, per_token = each.new_zeros(table.shape), torch.where(known, each.sum(rows.ndim), 0)
        return total.index_add(0, rows.flatten(), per_token.reshape(-1, *table.shape[1:])) if len(table) else total

    return {name: summed(each, tensors[name]) for name, each in terms.items()}
