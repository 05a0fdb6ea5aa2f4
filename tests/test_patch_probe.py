"""What `patch` recognises, and what it leaves alone."""

import copy

import pytest
import torch

import xpunorm
from xpunorm._runtime import observe


def rms(x, eps=1e-6):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


class SomeNorm(torch.nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.gamma, self.formula, self.tiny, self.groups = torch.nn.Parameter(torch.randn(32)), formula, 3e-4, 4

    def forward(self, x):
        return self.formula(self, x)


KNOWN = {
    "plain": lambda m, x: rms(x, m.tiny) * m.gamma,
    "offset": lambda m, x: rms(x) * (1 + m.gamma),
    "grouped": lambda m, x: rms(x.unflatten(-1, (m.groups, -1))).flatten(-2) * m.gamma,
    "centred": lambda m, x: rms(x - x.mean(-1, keepdim=True), m.tiny) * m.gamma,
}
UNKNOWN = {
    "eps outside the root": lambda m, x: x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-6) * m.gamma,
    "unbiased variance": lambda m, x: (
        (x - x.mean(-1, keepdim=True)) * (x.var(-1, keepdim=True) + m.tiny).rsqrt() * m.gamma
    ),
    "clamped": lambda m, x: rms(x.clamp(-100, 100)) * m.gamma,
    "clamped to float16's range": lambda m, x: rms(x.clamp(-65504, 65504)) * m.gamma,
    "clamped past any probe": lambda m, x: rms(x.clamp(-1e30, 1e30)) * m.gamma,
    "without NaN": lambda m, x: rms(x.nan_to_num()) * m.gamma,
    "a branch on values": lambda m, x: (x if x.isnan().any() else rms(x)) * m.gamma,
    "a branch on the row count": lambda m, x: (x if x.shape[0] * x.size(-2) > 100 else rms(x)) * m.gamma,
    "a branch on a high rank": lambda m, x: (x if x.ndim == 5 else rms(x)) * m.gamma,
    "another small eps": lambda m, x: rms(x, 0.9e-12) * m.gamma,
    "in place": lambda m, x: rms(x.mul_(-1)) * -m.gamma,
    "detached": lambda m, x: x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6).detach() * m.gamma,
    "dropout": lambda m, x: torch.nn.functional.dropout(rms(x) * m.gamma, 0.5, m.training),
    "a pair": lambda m, x: (rms(x) * m.gamma, x),
    "raises": lambda m, x: x.nonsense,
}


@pytest.mark.parametrize("name", KNOWN)
def test_a_formula_is_found_whatever_the_names(name):
    stock, x = SomeNorm(KNOWN[name]), torch.randn(5, 32) / 50
    patched = copy.deepcopy(stock)
    assert xpunorm.patch(patched).replaced == [""]
    patched.tiny = stock.tiny = 1e-2
    with observe.recording() as calls:
        torch.testing.assert_close(patched(x), stock(x))
    assert len(calls) == 1


@pytest.mark.parametrize("name", UNKNOWN)
def test_anything_else_is_left_alone_with_a_reason(name):
    model = torch.nn.Sequential(SomeNorm(KNOWN["plain"]), SomeNorm(UNKNOWN[name])).eval()
    state = torch.get_rng_state()
    report = xpunorm.patch(model)
    assert report.replaced == ["0"] and list(report.skipped) == ["1"] and type(model[1]) is SomeNorm
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("special", [lambda x: x.clamp(-100, 100), lambda x: x + 1], ids=["unlisted", "listed"])
def test_a_branch_for_one_dtype_runs_as_it_did(special):
    stock = SomeNorm(lambda m, x: rms((special(x) if x.dtype == torch.float16 else x).float()) * m.gamma)
    patched = copy.deepcopy(stock)
    assert xpunorm.patch(patched).replaced == [""]
    x = torch.randn(5, 32) * torch.tensor([[1], [1], [1], [1000], [1000]])
    with observe.recording() as calls:
        torch.testing.assert_close((patched(x), patched(x.half())), (stock(x), stock(x.half())))
    assert len(calls) == 1


def test_torchs_own_norms():
    layers = [
        torch.nn.LayerNorm((4, 8)),
        torch.nn.RMSNorm(8),
        torch.nn.LayerNorm(8, elementwise_affine=False),
        torch.nn.RMSNorm(8, 0.5),
    ]
    model, x = (
        torch.nn.Sequential(*layers, torch.nn.GroupNorm(2, 4), torch.nn.BatchNorm1d(4), torch.nn.PReLU(4)),
        torch.randn(3, 4, 8),
    )
    wanted, report = model(x), xpunorm.patch(model)
    assert report.replaced == ["0", "1", "2", "3"] and list(report.skipped) == ["4", "5"]
    torch.testing.assert_close(model(x), wanted)
    with pytest.raises(RuntimeError):
        model[2](torch.ones(3, 9))


class Layer(torch.nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.first, self.second, self.factor = torch.nn.RMSNorm(8), torch.nn.RMSNorm(8), factor
        self.mix, self.mlp = torch.nn.GRU(8, 8), torch.nn.Linear(8, 8)

    def forward(self, x, **options):
        x = x + self.mix(self.first(x), **options)[0] * self.factor
        return x + self.mlp(self.second(x))


def test_each_layer_is_checked_against_its_own_forward():
    model, x = torch.nn.Sequential(Layer(1.0), Layer(0.5)), torch.randn(3, 8)
    wanted = model(x)
    assert xpunorm.patch(model).fused == ["0.second"]
    torch.testing.assert_close(model(x), wanted)


class Clamping(Layer):
    def forward(self, x, **options):
        x = x + self.mix(self.first(x), **options)[0]
        return self.factor(x + self.mlp(self.second(x)))


@pytest.mark.parametrize(
    "last_step", [lambda x: x.clamp(-65504, 65504), lambda x: x.clamp(-1, 1) if x.dtype == torch.float16 else x]
)
def test_a_layer_that_may_clamp_is_not_fused(last_step):
    assert xpunorm.patch(Clamping(lambda x: x)).fused == ["second"] and xpunorm.patch(Clamping(last_step)).fused == []
