"""RoPE for the reference: each element takes its own cosine, and its partner times its own sine."""

import torch
from torch import Tensor

from ._case import Case


def rotate(case: Case, x: Tensor, cos: Tensor, sin: Tensor | None = None) -> Tensor:
    size = case.options.get("rotary_dim", x.shape[-1])
    at = torch.arange(size, device=x.device)
    pair, member = (at // 2, at % 2) if case.options.get("interleaved") else (at % (size // 2), at // (size // 2))
    partner = at + (1 - 2 * member) * (1 if case.options.get("interleaved") else size // 2)
    if sin is None:
        own, other = cos[..., pair, member, member], cos[..., pair, member, 1 - member]
    else:
        place = at if case.tables == "elements" else pair
        own, other = cos[..., place], sin[..., place] * (2 * member - 1)
    return torch.cat([x[..., :size] * own + x[..., partner] * other, x[..., size:]], -1)
