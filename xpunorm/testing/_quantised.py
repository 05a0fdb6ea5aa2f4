"""The harness's quantised weights: their parts, and their formula."""

from typing import NamedTuple

import torch
from torch import Tensor

_LARGEST = {torch.int8: 127, torch.uint8: 7, torch.float8_e4m3fn: 448}


class Quantisation(NamedTuple):
    data: torch.dtype
    group: int = 0  # 0: a whole row
    scale: torch.dtype = torch.float32
    zero_point: torch.dtype | None = None
    transposed: bool = False  # the scale and the zero point, as torchao keeps those of 4-bit weights


def quantised_parts(weight: Tensor, how: Quantisation, generator: torch.Generator) -> dict[str, Tensor]:
    """Makes a weight's parts. They differ from group to group, so that a kernel which mixes those up fails."""
    groups = weight.double().unflatten(1, (-1, how.group or weight.shape[1]))
    spread = 1 + torch.rand(groups.shape[:2], generator=generator)
    scale = (groups.abs().amax(-1) * spread / _LARGEST[how.data]).clamp(min=2**-14).to(how.scale)
    packed, parts = how.data == torch.uint8, {"scale": scale}
    zero = torch.full(scale.shape, 8.0 * packed)
    if how.zero_point is not None:
        zero = parts["zero_point"] = (
            zero + 4 * torch.rand(scale.shape, generator=generator) - 2 * how.zero_point.is_signed
        ).to(how.zero_point)
    codes = (groups / scale.double().unsqueeze(-1) + zero.double().unsqueeze(-1)).flatten(1)
    if packed:
        codes = codes.round().clamp(0, 15)
        return parts | {"weight": (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8)}
    codes = codes.round() if how.data == torch.int8 else codes
    return parts | {"weight": codes.clamp(-_LARGEST[how.data], _LARGEST[how.data]).to(how.data)}


def weight_of(data: Tensor, scale: Tensor, zero_point: Tensor | None, packed: bool) -> Tensor:
    """Returns the weight that those parts stand for, in float64. It is on the CPU, since Arc A has no float64."""
    codes = data.cpu().double()
    if packed:
        codes = torch.stack([codes % 16, codes // 16], -1).flatten(1)
    size = codes.shape[1] // scale.shape[1]
    zero = 8 * packed if zero_point is None else zero_point.cpu().double().repeat_interleave(size, 1)
    return (codes - zero) * scale.cpu().double().repeat_interleave(size, 1)
