"""What `fusions` and torch's profiler say of a call."""

import pytest
import torch
import torch.nn.functional as F
from compiled import compiled, fresh_dynamo  # noqa: F401

import xpunorm


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.RMSNorm(16)

    def forward(self, x):
        x = self.norm(x).sin()
        return x if x.sum() > 0 else -x


def test_a_graph_break_is_named_also_when_its_code_was_traced_before():
    model, x = torch.nn.Sequential(Layer(), Layer()), torch.randn(2, 16)
    compiled(model)(x)
    for _ in range(2):
        report = xpunorm.fusions(model, x)
        place = f"test_report.py:{Layer.forward.__code__.co_firstlineno + 2}"
        assert report.fused == {"rms_norm": 2} and "graph break" in report.breaks[place] and place in str(report)


def test_the_recompile_limit_holds_and_what_runs_past_it_is_named():
    class Scaled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = torch.nn.RMSNorm(16)

        def forward(self, x, name):
            return self.norm(x) * len(name)

    model, x = Scaled(), torch.randn(2, 16)
    for at in range(torch._dynamo.config.recompile_limit):
        report = xpunorm.fusions(model, x, "x" * at)
        assert report.fused == {"rms_norm": 1} and not report.breaks
    report = xpunorm.fusions(model, x, "one too many")
    assert not report.fused and any("recompile limit" in why for why in report.breaks.values())
    assert [place.split()[0] for place in report.skipped] == ["norm"]


def test_a_linear_that_quantises_its_input_is_not_counted_as_fused():
    quantization = pytest.importorskip("torchao.quantization")
    model = torch.nn.Sequential(torch.nn.RMSNorm(64), torch.nn.Linear(64, 32))
    quantization.quantize_(model, quantization.Int8DynamicActivationInt8WeightConfig(version=2))
    with torch.no_grad():
        report = xpunorm.fusions(model, torch.randn(1, 64))
    assert report.fused == {"rms_norm": 1} and ["not weight-only" in why for why in report.linears.values()] == [True]


def test_an_optimised_model_is_reported_as_it_runs():
    model = xpunorm.optimize(torch.nn.Sequential(Layer(), torch.nn.BatchNorm1d(16)))
    report = xpunorm.fusions(model, torch.randn(2, 16))
    assert report.fused == {"rms_norm": 1} and not report.breaks and report.replay
    assert [(place.split()[0], why) for place, why in report.skipped.items()] == [("1", "it has submodules or buffers")]


def test_on_a_cpu_reduce_overhead_runs_the_graph_as_it_is_with_no_warning(recwarn):
    fast, x = compiled(lambda x: F.rms_norm(x, (16,)), mode="reduce-overhead"), torch.randn(2, 16)
    torch.testing.assert_close(fast(x), F.rms_norm(x, (16,)))
    assert xpunorm.fusions(fast, x).replay == "this torch has no graphs on cpu"
    assert not any("xpunorm" in str(each.message) for each in recwarn)


def test_our_calls_have_names_in_the_profiler(backend, device):
    x = torch.randn(2, 16, device=device)
    fast = compiled(lambda x: F.layer_norm(x, (16,)))
    with xpunorm.use_backend(backend):
        fast(x), xpunorm.rms_norm(x, (16,))  # so that the profiled calls take their shortcuts
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            fast(x), xpunorm.rms_norm(x, (16,))
    names = [each.name for each in profile.events() if each.name.startswith("xpunorm::")]
    assert names == ["xpunorm::layer_norm", "xpunorm::rms_norm"]
