"""The harness's quantised weights: their parts, and their formula."""

from typing import NamedTuple

import torch
from torch import Tensor

_LARGEST = {torch.int8: 127, torch.int32: 127, torch.uint8: 7, torch.float8_e4m3fn: 448}
_DEFAULT_ZERO = {torch.uint8: 8, torch.int32: 128}
_CODEBOOK_SCALE = 2.0**20  # beyond float16, so that a kernel which rounds a wider codebook to that fails


class Quantisation(NamedTuple):
    data: torch.dtype
    group: int = 0  # 0: a whole row
    scale: torch.dtype = torch.float32
    zero_point: torch.dtype | None = None
    transposed: bool = False  # the scale and the zero point, as torchao keeps those of 4-bit weights
    codebook: torch.dtype | None = None
    high_first: bool = False

    @property
    def words(self) -> list[object]:
        """What a case's name says of it."""
        return [*self[:5], *(["codebook", self.codebook] if self.codebook else []), *["high_first"] * self.high_first]


def _stored(codes: Tensor, how: Quantisation) -> Tensor:
    if how.data == torch.uint8:
        codes = codes.round().clamp(0, 15)
        low, high = (codes[:, at ^ how.high_first :: 2] for at in (0, 1))
        return (low + 16 * high).to(torch.uint8)
    if how.data == torch.int32:
        return codes.round().clamp(0, 255).to(torch.uint8).view(torch.int32)
    codes = codes.round() if how.data == torch.int8 else codes
    return codes.clamp(-_LARGEST[how.data], _LARGEST[how.data]).to(how.data)


def quantised_parts(weight: Tensor, how: Quantisation, generator: torch.Generator) -> dict[str, Tensor]:
    """Makes a weight's parts. They differ from group to group, so that a kernel which mixes those up fails."""
    groups = weight.double().unflatten(1, (-1, how.group or weight.shape[1]))
    spread = 1 + torch.rand(groups.shape[:2], generator=generator)
    scale = (groups.abs().amax(-1) * spread / _LARGEST[how.data]).clamp(min=2**-14).to(how.scale)
    parts, zero = {"scale": scale}, torch.full(scale.shape, float(_DEFAULT_ZERO.get(how.data, 0)))
    if how.zero_point is not None:
        zero = parts["zero_point"] = (
            zero + 4 * torch.rand(scale.shape, generator=generator) - 2 * how.zero_point.is_signed
        ).to(how.zero_point)
    codes = (groups / scale.double().unsqueeze(-1) + zero.double().unsqueeze(-1)).flatten(1)
    if how.codebook is not None:  # each weight has its own, in no order
        factor = 1 if torch.float16 in (how.codebook, how.scale) else _CODEBOOK_SCALE
        order, values = (
            torch.randperm(16, generator=generator),
            torch.arange(-8.5, 7) + torch.rand(16, generator=generator),
        )
        parts = {"scale": scale / factor, "codebook": (values * factor)[order.argsort()].to(how.codebook)}
        codes = order[codes.round().clamp(0, 15).long()].double()
    return parts | {"weight": _stored(codes, how)}


def weight_of(
    how: Quantisation, data: Tensor, scale: Tensor, zero_point: Tensor | None, codebook: Tensor | None
) -> Tensor:
    """Returns the weight that those parts stand for, in float64. It is on the CPU, since Arc A has no float64."""
    codes = data.cpu().double()
    if how.data == torch.uint8:
        codes = torch.stack([codes // 16, codes % 16] if how.high_first else [codes % 16, codes // 16], -1).flatten(1)
    if how.data == torch.int32:
        codes = torch.stack([codes // 256**at % 256 for at in range(4)], -1).flatten(1)
    size = codes.shape[1] // scale.shape[1]
    if codebook is not None:
        values = codebook.cpu().double()[codes.long()]
    elif zero_point is not None:
        values = codes - zero_point.cpu().double().repeat_interleave(size, 1)
    else:
        values = codes - _DEFAULT_ZERO.get(how.data, 0)
    return values * scale.cpu().double().repeat_interleave(size, 1)
