"""comfy-kitchen's public functions, served by us and by its own backends, at the shapes of Flux."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .._integrations import kitchen
from .._runtime import selection
from . import hub, timing, workload

if TYPE_CHECKING:
    from .._tables.formats import OverheadResult

_BATCH, _TOKENS, _HEADS, _HEAD_DIM = 2, 4608, 24, 128
_ALLOWED = 4 * torch.finfo(torch.bfloat16).eps


def _calls(device: torch.device) -> dict[str, tuple[Tensor, ...]]:
    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    width = _HEADS * _HEAD_DIM
    x, residual = normal(2, _BATCH, _TOKENS, width)
    scale, shift = normal(_BATCH, 1, 2 * width).chunk(2, -1)
    q, k, _ = normal(_BATCH, _TOKENS, 3, _HEADS, _HEAD_DIM).permute(2, 0, 3, 1, 4)  # as ComfyUI cuts them from a QKV
    angles = normal(1, 1, _TOKENS, _HEAD_DIM // 2).float()
    table = torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], -1).unflatten(-1, (2, 2))
    weights = 1 + normal(2, _HEAD_DIM) / 4
    return {
        **dict.fromkeys(("adaln", "rms_adaln"), (x, scale, shift)),
        "rms_gated_residual": (x, normal(width), residual, scale),
        **dict.fromkeys(("apply_rope", "apply_rope_split_half"), (q, k, table)),
        "apply_rope1": (q, table),
        "apply_rope_": (q.clone(), k.clone(), table),  # its own backends take the slices for overlapping ones
        **dict.fromkeys(("rms_rope", "rms_rope_split_half"), (q, k, table, *weights)),
        "rms_rope1": (q, table, weights[0]),
        "rms_rope_": (q.clone(), k.clone(), table, *weights),
    }


def _as_tuple(result: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)


def suite(device: torch.device, backends: tuple[str, ...]) -> Iterator[OverheadResult]:
    package = hub.package("comfy_kitchen")
    kitchen.register()

    def served(
        function: Callable[..., Tensor], arguments: tuple[Tensor, ...], by: str, ours: str | None
    ) -> tuple[Tensor, ...]:
        with package.use_backend(by), selection.scope(ours):
            return _as_tuple(function(*arguments))

    for name, arguments in _calls(device).items():
        sides: dict[str, tuple[str, str | None]] = {backend: (kitchen.NAME, backend) for backend in backends}
        states = package.list_backends()
        for theirs in ("triton", "eager") if device.type != "cpu" else ("eager",):
            sides |= {f"its {theirs}": (theirs, None)} if name in states[theirs]["capabilities"] else {}
        variants = {side: partial(served, getattr(package, name), arguments, *how) for side, how in sides.items()}
        with torch.no_grad(), timing.side_stream(device):
            for side, call in variants.items():
                wanted = served(getattr(package, name.removesuffix("_")), arguments, "eager", None)
                if not (error := workload.relative_error(call(), wanted)) <= _ALLOWED:
                    raise RuntimeError(f"{side} is wrong on {name}: its relative error is {error:.2g}")
            rounds = timing.device_rounds({side: [call] for side, call in variants.items()}, device)
        yield {"name": f"comfy-kitchen's {name}", "unit": "us", "values": timing.medians(rounds)}
