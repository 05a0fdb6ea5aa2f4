"""A patched module follows what its forward reads from outside it: it is watched, or the module is left alone."""

import copy
import textwrap

import pytest
import torch
from compiled import fresh_dynamo  # noqa: F401
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads

import xpunorm
from xpunorm._runtime import observe

SOURCE = """
    import os, types, torch

    GAIN, TABLE, TENSOR, SETTINGS = 1.0, {"gain": 1.0}, torch.ones(()), types.SimpleNamespace(gain=1.0)

    def helper():
        return GAIN

    def closure(gain):
        def change():
            nonlocal gain
            gain = 3.0
        return lambda: gain, change

    enclosed, change_enclosed = closure(1.0)

    class Base(torch.nn.Module):
        gain = 1.0

        def factor(self):
            return GAIN

        @classmethod
        def own_gain(cls):
            return cls.gain

        @property
        def global_gain(self):
            return GAIN

    class SomeNorm(Base):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.randn(8))

        def forward(self, x):
            return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * FACTOR

    class Layer(Base):
        def __init__(self):
            super().__init__()
            self.first, self.second = torch.nn.RMSNorm(8), torch.nn.RMSNorm(8)
            self.mix, self.mlp = torch.nn.GRU(8, 8), torch.nn.Linear(8, 8)

        def forward(self, x, **options):
            x = x + self.mix(self.first(x), **options)[0] * GAIN
            return x + self.mlp(self.second(x))
"""
# How the forward reads its gain, how that is then changed, and whether the module is patched.
READS = {
    "a global": ("GAIN", "GAIN = 3.0", True),
    "a helper's global": ("helper()", "GAIN = 3.0", True),
    "the helper itself": ("helper()", "helper = lambda: 3.0", True),
    "a global's attribute": ("SETTINGS.gain", "SETTINGS.gain = 3.0", True),
    "a closure's variable": ("enclosed()", "change_enclosed()", True),
    "a class's attribute": ("self.gain", "Base.gain = 3.0", True),
    "through the class's name": ("Base.gain", "Base.gain = 3.0", True),
    "through type()": ("type(self).gain", "SomeNorm.gain = 3.0", True),
    "through __class__": ("self.__class__.gain", "Base.gain = 3.0", True),
    "one that the class lacks": ("getattr(type(self), 'extra', 1.0)", "Base.extra = 3.0", True),
    "through super()": ("super().factor()", "GAIN = 3.0", True),
    "a class method": ("self.own_gain()", "Base.gain = 3.0", False),
    "a property": ("self.global_gain", "GAIN = 3.0", True),
    "a dict": ("TABLE['gain']", "TABLE['gain'] = 3.0", True),
    "a tensor": ("TENSOR", "TENSOR += 2", False),
    "globals()": ("globals()['GAIN']", "GAIN = 3.0", False),
    "the environment": ("float(os.getenv('SOME_GAIN', 1))", "setenv('SOME_GAIN', '3')", False),
}


def defined(factor, **names):
    exec(
        textwrap.dedent(SOURCE).replace("FACTOR", f"(self.weight * {factor})"), names := {"__name__": "model", **names}
    )
    return names


@pytest.mark.parametrize("name", READS)
def test_a_change_outside_the_module_counts(name, monkeypatch):
    factor, change, is_patched = READS[name]
    names, x = defined(factor, setenv=monkeypatch.setenv), torch.randn(3, 8)
    stock = names["SomeNorm"]()
    report = xpunorm.patch(patched := copy.deepcopy(stock))
    with observe.recording() as calls:
        torch.testing.assert_close(patched(x), before := stock(x))
    exec(change, names)
    torch.testing.assert_close((patched(x), stock(x)), (3 * before, 3 * before))
    assert (len(calls), bool(report.skipped)) == (is_patched, not is_patched)


@pytest.mark.parametrize("name", ["a global", "a closure's variable", "through type()", "a dict"])
def test_it_counts_in_a_compiled_model_too(name):
    if name == "through type()" and torch.__version__ < "2.13":
        pytest.skip("Dynamo misses this change in the stock module too")
    factor, change, _ = READS[name]
    names, x = defined(factor), torch.randn(3, 8)
    xpunorm.patch(patched := names["SomeNorm"]())
    fast = torch.compile(patched, backend="eager", fullgraph=True)
    with observe.recording() as calls:
        before = fast(x)
    exec(change, names)
    torch.testing.assert_close(fast(x), 3 * before)
    assert len(calls) == (name != "a dict")


def test_a_fused_layer_follows_its_globals():
    names, x = defined("1"), torch.randn(3, 8)
    patched = copy.deepcopy(stock := names["Layer"]())
    assert xpunorm.patch(patched).fused == ["second"]
    names["GAIN"] = 3.0
    torch.testing.assert_close(patched(x), stock(x))


def per_sample_gradients(norm, *inputs):
    torch.manual_seed(0)
    for parameter in norm.parameters():
        torch.nn.init.normal_(parameter)
    call_for_per_sample_grads(norm, batch_size=4)(*inputs).sin().sum().backward()
    return [parameter.grad_sample for parameter in norm.parameters()]


class Modulated(torch.nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm = norm

    def forward(self, x, residual, scale):
        if isinstance(self.norm, xpunorm.nn.LayerNorm):
            return sum(self.norm(x, residual, modulation_scale=scale, input_scale=0.5))
        return self.norm(total := residual + 0.5 * x) * (1 + scale) + total


@pytest.mark.parametrize("shape", [(8,), (3, 8)])
def test_per_sample_gradients(shape):
    x, patched = torch.randn(4, 3, 8), torch.nn.LayerNorm(shape)
    assert xpunorm.patch(patched).replaced == [""]
    for norm in (patched, xpunorm.nn.LayerNorm(shape)):
        torch.testing.assert_close(per_sample_gradients(norm, x), per_sample_gradients(torch.nn.LayerNorm(shape), x))


def test_per_sample_gradients_with_a_residual_and_modulation():
    inputs = torch.randn(3, 4, 3, 8)
    ours, stock = (
        per_sample_gradients(Modulated(kind(8)), *inputs) for kind in (xpunorm.nn.LayerNorm, torch.nn.LayerNorm)
    )
    torch.testing.assert_close(ours, stock)
    with pytest.raises(NotImplementedError, match="per-sample gradients only for a LayerNorm"):
        per_sample_gradients(xpunorm.nn.RMSNorm(8), inputs[0])
