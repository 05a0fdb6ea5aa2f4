"""What the trial's process runs: a small decoder layer on our kernels, plainly and replayed, beside torch's ops."""

import contextlib
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ... import functional
from ..._runtime import selection
from . import graphs, trial

_WIDTH, _HEADS, _CACHED, _GROUP, _STEPS = 512, 4, 256, 64, 3
_BATCH = 8  # rows, which take the matrix engine
_TOLERANCE = 0.05  # of a row's norm. Rounding to bfloat16 gives a fifth of that


class _Layer:
    def __init__(self, device: torch.device) -> None:
        def random(*shape: int) -> Tensor:
            return torch.randn(shape, device=device, dtype=torch.bfloat16)

        def quantised() -> functional.QuantizedWeight:
            codes = torch.randint(256, (_WIDTH, _WIDTH // 2), device=device, dtype=torch.uint8)
            scale = random(_WIDTH, _WIDTH // _GROUP).float() / _WIDTH**0.5
            return functional.QuantizedWeight(codes, scale, None, torch.linspace(-1, 1, 16, device=device), True)

        self.input, self.residual, self.norm = random(_BATCH, _WIDTH), random(1, _WIDTH), random(_WIDTH)
        self.dense, self.gated = list(random(4, _WIDTH, _WIDTH) / _WIDTH**0.5), (quantised(), quantised())
        self.keys, self.values = random(2, 1, _HEADS, _CACHED, _WIDTH // _HEADS)
        self.cos, self.sin = random(2, 1, _WIDTH // _HEADS)
        self.position = torch.zeros(1, dtype=torch.long, device=device)

    def advance(self) -> None:
        self.input.normal_()
        self.position += 1

    def step(self) -> Tensor:
        qkv, total = functional.add_rms_norm_linear(self.input[:1], self.residual, self.norm, self.dense[:3])
        q, k, v = (each.unflatten(1, (_HEADS, -1)) for each in qkv)
        q, k = functional.qk_norm_rope(q, k, self.cos, self.sin)
        self.keys.index_copy_(2, self.position, k.unsqueeze(2))
        self.values.index_copy_(2, self.position, v.unsqueeze(2))
        mask = (torch.arange(_CACHED, device=q.device) <= self.position).view(1, 1, 1, -1)
        attended = F.scaled_dot_product_attention(q.unsqueeze(2), self.keys, self.values, mask).flatten(1)
        total = F.linear(attended, self.dense[3]) + total
        inner = [functional.rms_norm_linear(each, None, self.gated, glu="silu") for each in (total, self.input)]
        outs = (*inner, functional.linear(self.input, self.dense[3]))
        return functional.rms_norm(torch.cat(outs), (_WIDTH,), self.norm)


def _check(layer: _Layer, step: Callable[[], Tensor], what: str) -> None:
    for _ in range(_STEPS):
        layer.advance()
        got = step().float()
        with selection.scope("torch"):
            wanted = layer.step().float()
        if not ((got - wanted).norm(dim=1) <= _TOLERANCE * wanted.norm(dim=1)).all():
            raise RuntimeError(f"{what} gave a wrong result")


def _replaying(layer: _Layer) -> Callable[[], Tensor]:
    out = layer.step()
    launch = graphs.Pool.of(out.device).capture(lambda: out.copy_(layer.step()))
    assert launch is not None

    def replay() -> Tensor:
        launch()
        return out

    return replay


@torch.no_grad()
def main(device_name: str, backend: str, attention: str) -> None:
    """Prints each stage that it has passed, so that a crash is put down to the next one."""
    device = torch.device(device_name)
    torch.manual_seed(0)
    layer = _Layer(device)
    print(trial.STARTED, flush=True)
    with selection.scope(backend):
        _check(layer, layer.step, "our kernels")
        print(trial.KERNELS_WORK, flush=True)
        if reason := graphs.why_none(device):
            raise RuntimeError(reason)
        with sdpa_kernel(SDPBackend.MATH) if attention == "plain" else contextlib.nullcontext():
            _check(layer, _replaying(layer), "a replay")
    print(trial.REPLAY_WORKS, flush=True)
