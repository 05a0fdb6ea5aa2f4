"""A patched module is still the module that it was."""

import copy
import pickle
import types

import pytest
import torch
import torch.nn.functional as F
from release_models import Model
from tiny_models import build, config, tokens, transformers

import xpunorm
from xpunorm._runtime import observe


def pair(stock, **options):
    xpunorm.patch(patched := copy.deepcopy(stock), **options)
    return stock, patched


def launches(function):
    with observe.recording() as calls:
        function()
    return len(calls)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("how", ["patch", "xpunorm.nn"])
def test_a_transformer_encoder_with_a_padding_mask_and_a_hook(backend, device, how):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    stock = torch.nn.TransformerEncoder(layer, 2).to(device).eval()
    ours = copy.deepcopy(stock)
    if how == "patch":
        xpunorm.patch(ours, backend=backend)
    for each in ours.layers if how == "xpunorm.nn" else ():
        each.norm1 = xpunorm.nn.LayerNorm(16, device=device, backend=backend)
    x, mask = (
        torch.randn(2, 5, 16, device=device),
        torch.arange(5, device=device) >= torch.tensor([[5], [3]], device=device),
    )
    for model in (stock, ours):
        model.layers[0].register_forward_hook(lambda *_: None)
    with torch.no_grad():
        torch.testing.assert_close(ours(x, src_key_padding_mask=mask), stock(x, src_key_padding_mask=mask))
        torch.testing.assert_close(ours(x), stock(x))


def add_bias(norm):
    norm.bias = torch.nn.Parameter(torch.linspace(-1, 1, 8))


CHANGES = {
    "a bias is added": add_bias,
    "a bias is put in the dict": lambda norm: norm._parameters.update(bias=torch.linspace(-1, 1, 8)),
    "the weight is removed": lambda norm: setattr(norm, "weight", None),
    "the shape grows": lambda norm: (setattr(norm, "normalized_shape", (3, 8)), setattr(norm, "weight", None)),
    "eps becomes a tensor": lambda norm: setattr(norm, "eps", torch.tensor(0.5)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_patch_counts(backend, device, change):
    models, x = (
        pair(torch.nn.LayerNorm(8, bias=False, device=device), backend=backend),
        torch.randn(3, 8, device=device),
    )
    assert launches(lambda: models[1](x)) == 1
    for model in models:
        with torch.device(device):
            CHANGES[change](model)
    torch.testing.assert_close(models[1](x), models[0](x))


class Configured(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.config = torch.nn.Parameter(torch.randn(8)), types.SimpleNamespace(gain=1.0, unused=1)
        self.after = torch.positive

    def _norm(self, x):
        return F.rms_norm(x, (8,), eps=1e-6)

    def forward(self, x):
        return self.after(self._norm(x) * self.weight * self.config.gain * getattr(self, "extra", 1))


@pytest.mark.parametrize(
    "change",
    [
        lambda norm, _: setattr(norm.config, "gain", 3.0),
        lambda norm, _: setattr(norm, "after", torch.sin),
        lambda norm, _: setattr(norm, "extra", 2),
        lambda norm, _: setattr(norm, "_norm", torch.cos),
        lambda _, monkeypatch: monkeypatch.setattr(Configured, "_norm", lambda self, x: x),
        lambda _, monkeypatch: monkeypatch.setattr(Configured, "forward", lambda self, x: -x),
    ],
    ids=["config", "function", "new attribute", "own method", "class's method", "class's forward"],
)
def test_whatever_the_forward_reads_is_watched(change, monkeypatch):
    models, x = pair(Configured()), torch.randn(3, 8)
    models[1].config.unused, models[1].note = 2, "not read"
    assert launches(lambda: models[1](x)) == 1
    for model in models:
        change(model, monkeypatch)
    torch.testing.assert_close(models[1](x), models[0](x))


def test_granites_residual_multiplier(backend, device):
    sizes = config("llama").to_dict()
    sizes = {name: sizes[name] for name in ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads")}
    granite = transformers.AutoConfig.for_model("granite", **sizes, num_hidden_layers=1, num_key_value_heads=1)
    stock = transformers.AutoModelForCausalLM.from_config(granite).to(device).eval()
    patched = copy.deepcopy(stock)
    assert len(xpunorm.patch(patched, backend=backend).fused) == 1
    for model in (stock, patched):
        model.model.layers[0].residual_multiplier = 0.22
    torch.testing.assert_close(patched(tokens(device)).logits, stock(tokens(device)).logits)


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.gamma = (
            torch.nn.RMSNorm(8),
            torch.nn.RMSNorm(8),
            torch.nn.Parameter(torch.ones(8)),
        )
        self.mix, self.mlp = torch.nn.GRU(8, 8), torch.nn.Linear(8, 8)

    def forward(self, x, **options):
        x = x + self.mix(self.first(x), **options)[0] * self.gamma
        return x + self.mlp(self.second(x))


def test_a_layer_with_a_scale_that_starts_at_one_is_not_fused():
    assert xpunorm.patch(Scaled()).fused == []


class Dropping(Scaled):
    def __init__(self):
        super().__init__()
        del self.gamma

    def forward(self, x, **options):
        options.pop("legacy", None)
        x = x + self.mix(self.first(x), **options)[0]
        return x + self.mlp(self.second(x))


def test_a_keyword_that_a_layer_does_not_pass_on():
    stock, x = Dropping(), torch.randn(3, 8)
    patched = copy.deepcopy(stock)
    assert xpunorm.patch(patched).fused == ["second"]
    torch.testing.assert_close(patched(x, legacy=1), stock(x, legacy=1))


VIEWS = {
    "heads": lambda x: x.transpose(1, 2),
    "reversed": lambda x: x.permute(2, 1, 0, 3),
    "sliced heads": lambda x: x[:, :, :2].transpose(1, 2),
    "sliced": lambda x: x[:, 1:],
    "expanded": lambda x: x[:1].expand(2, -1, -1, -1).transpose(1, 2),
    "channels first": lambda x: x.transpose(2, 3).contiguous().transpose(2, 3),
}


@pytest.mark.parametrize("kind", ["llama", "gemma2", "torch.nn.LayerNorm", "torch.nn.RMSNorm"])
def test_a_patched_norm_lays_its_result_out_as_it_did(backend, device, kind):
    stock = getattr(torch.nn, kind[9:])(32) if kind.startswith("torch") else build(kind).model.norm
    stock, patched = pair(stock.to(device), backend=backend)
    q = torch.randn(2, 5, 3, 32, device=device)
    for name, view in VIEWS.items():
        got, wanted = patched(view(q)), stock(view(q))
        assert got.stride() == wanted.stride(), name
        torch.testing.assert_close(got, wanted)
    if not kind.startswith("torch"):
        assert launches(lambda: patched(q.transpose(1, 2)).transpose(1, 2).view(2, 5, 96)) == 1


def test_a_transposed_result_that_was_made_with_gradients_off_can_be_written_to():
    _, patched = pair(build("llama").model.norm)
    with torch.no_grad():
        out = patched(torch.randn(2, 5, 32).transpose(0, 1))
    out += (adapter := torch.zeros((), requires_grad=True))
    assert torch.autograd.grad(out.sum(), adapter)[0] == out.numel()


def test_a_model_with_transposed_heads_compiles_with_dynamic_shapes():
    torch.compiler.reset()
    stock, patched = pair(build("gemma2").model.norm)
    compiled = torch.compile(patched, fullgraph=True, dynamic=True, backend="aot_eager")
    q = torch.randn(2, 5, 3, 32).transpose(1, 2)
    assert launches(lambda: torch.testing.assert_close(compiled(q), stock(q), check_stride=True)) == 1


def test_a_patched_norm_takes_a_jagged_tensor(kernels, device):
    stock, patched = pair(torch.nn.RMSNorm(8, device=device), backend=kernels)
    x = torch.nested.nested_tensor_from_jagged(torch.randn(7, 8, device=device), torch.tensor([0, 2, 7], device=device))
    torch.testing.assert_close(patched(x).values(), stock(x).values())


def test_the_class_of_a_patched_module_makes_working_modules():
    _, patched = pair(Model())
    x = torch.randn(3, 16)
    fresh = type(patched.layer.second)(16)
    torch.testing.assert_close(pickle.loads(pickle.dumps(fresh))(x), F.layer_norm(x, (16,)))
    assert type(patched.layer)()(x[:, :8]).shape == (3, 8)
    xpunorm.unpatch(fresh)
    assert type(fresh) is torch.nn.LayerNorm


@pytest.mark.filterwarnings("ignore")
def test_static_quantisation():
    quantization = pytest.importorskip("torch.ao.quantization")

    def quantised(norm):
        torch.manual_seed(0)
        model = torch.nn.Sequential(quantization.QuantStub(), torch.nn.Linear(8, 8), norm, quantization.DeQuantStub())
        model.qconfig = quantization.default_qconfig
        with xpunorm.use_backend("torch"):  # which gives torch's own bits, and so the same scales
            (model := quantization.prepare(model.eval()))(x)
        return quantization.convert(model)(x)

    x, (stock, patched) = torch.randn(20, 8), pair(torch.nn.LayerNorm(8))
    assert torch.equal(quantised(patched), quantised(stock)) and torch.equal(
        quantised(xpunorm.nn.LayerNorm(8)), quantised(stock)
    )
    with pytest.raises(RuntimeError, match="no weight_offset"):
        quantised(xpunorm.nn.LayerNorm(8, weight_offset=1.0))


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx(through_onnx, dynamo):
    stock, x = Model().eval(), torch.randn(3, 8)
    stock.layer.first = torch.nn.LayerNorm(8)  # the older exporter does not know torch's RMSNorm
    torch.testing.assert_close(through_onnx(pair(stock, backend="torch")[1], x, dynamo), stock(x), rtol=1e-4, atol=1e-4)


def test_symbolic_trace():
    (stock, patched), x = pair(Model()), torch.randn(3, 8)
    assert torch.fx.symbolic_trace(patched).code == torch.fx.symbolic_trace(stock).code
    torch.testing.assert_close(torch.fx.symbolic_trace(patched)(x), stock(x))
    assert torch.fx.symbolic_trace(patched.gated).code == torch.fx.symbolic_trace(stock.gated).code


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", ["script", "trace"])
def test_torchscript(how):
    norms = torch.nn.LayerNorm(32), torch.nn.RMSNorm(32), build("llama").model.norm
    (stock, patched), x = pair(torch.nn.Sequential(*norms)), torch.randn(3, 32)
    module = torch.jit.script(patched) if how == "script" else torch.jit.trace(patched, x)
    assert "xpunorm::" not in str(module.inlined_graph)
    assert launches(lambda: torch.testing.assert_close(module(x), stock(x))) == 0 and launches(lambda: patched(x)) == 3


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_patched_model_loads_without_xpunorm(python, tmp_path, strict):
    (stock, patched), x = pair(Model(), backend="torch"), torch.randn(3, 8)
    torch.export.save(torch.export.export(patched, (x,), strict=strict), tmp_path / "model.pt2")
    torch.save((x, stock(x)), tmp_path / "data.pt")
    code = f"""
        import sys, torch
        sys.modules["xpunorm"] = None
        x, wanted = torch.load({str(tmp_path / "data.pt")!r})
        print(torch.equal(torch.export.load({str(tmp_path / "model.pt2")!r}).module()(x), wanted))
    """
    assert python(code) == "True"


def test_a_report_prints_as_a_summary():
    norms = [kind(8) for kind in (torch.nn.LayerNorm, torch.nn.BatchNorm1d) for _ in range(100)]
    report = xpunorm.patch(torch.nn.Sequential(*norms))
    assert (
        str(report)
        == repr(report)
        == (
            "PatchReport: 100 replaced, 0 of them fused with a residual add, 100 skipped\n"
            "  '100' and 99 more: it has submodules or buffers"
        )
    )


class AdaptiveNorm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = torch.nn.Linear(8, 8), torch.nn.LayerNorm(8)


def test_a_report_quotes_no_error_of_the_probe_and_lists_no_container():
    report = xpunorm.patch(torch.nn.Sequential(torch.nn.GroupNorm(2, 8), AdaptiveNorm()))
    assert report.replaced == ["1.norm"]
    assert report.skipped == {"0": "its forward does not take a batch of rows, as a norm over the last dimensions does"}
