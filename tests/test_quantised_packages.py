"""Models that bitsandbytes or compressed-tensors quantised, under `optimize`."""

import copy
import pickle

import pytest
import quantised_models as Q
import torch
from compiled import error, fresh_dynamo  # noqa: F401

import xpunorm
from xpunorm._integrations.quantised import layers
from xpunorm._runtime import observe

transformers = pytest.importorskip("transformers")
LINEARS = 14  # that are quantised, in the small model
IDS = torch.randint(3, 64, (2, 9), generator=torch.Generator().manual_seed(1))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return Q.small(tmp_path_factory.mktemp("source"))


@pytest.fixture
def load(source, format, tmp_path):
    loader = Q.loader(source, format, tmp_path / "quantised")
    return lambda: Q.without_repacking(loader())


def logits(model, ids=IDS):
    with torch.no_grad():
        return model(ids.to(model.device)).logits


def quantised_weights_read(calls):
    return [call.tensors[f"weight{at}"] for call in calls for at in range(4) if f"scale{at}" in call.tensors]


@pytest.mark.parametrize("format", Q.FORMATS)
def test_one_token_reads_every_linears_codes_where_they_lie(sycl_cpu, load):
    stock, model = load(), xpunorm.optimize(load(), backend="sycl")
    with observe.recording() as calls:
        got = logits(model, IDS[:1, :1])
    read = quantised_weights_read(call for call in calls if call.program.fused)
    assert len(read) == LINEARS and {each.data_ptr() for each in read} <= {p.data_ptr() for p in model.parameters()}
    assert error(got, logits(stock, IDS[:1, :1])) < 1e-5 and error(logits(model), logits(stock)) < 1e-5


@pytest.mark.parametrize("format", ["nf4, twice", "w4, asymmetric", "fp8, one scale"])
def test_it_compiles_whole_and_fuses_with_its_norms(sycl_cpu, load):
    stock, model = load(), xpunorm.optimize(load())
    with torch.no_grad():
        fast = torch.compile(model, backend="xpunorm", fullgraph=True)
        got, report = fast(IDS[:1, :1]).logits, xpunorm.fusions(fast, IDS[:1, :1])
    assert not report.linears and report.fused["linear"] == 4
    assert report.fused["add_rms_norm_linear"] + report.fused["rms_norm_linear"] >= 4
    assert error(got, logits(stock, IDS[:1, :1])) < 1e-5


@pytest.mark.parametrize("format", ["nf4", "fp4, twice", "w4", "w8"])
def test_an_adapter_gets_the_stock_models_gradients(sycl_cpu, load):
    peft = pytest.importorskip("peft")

    def gradients(model):
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
        model(input_ids=IDS, labels=IDS).loss.backward()
        return torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad])

    with observe.recording() as calls:
        got = gradients(xpunorm.optimize(load()))
    logits(stock := load())  # PEFT takes compressed-tensors' own layers only once they are decompressed
    assert len(quantised_weights_read(calls)) > LINEARS and error(got, gradients(stock)) < 1e-4


@pytest.mark.parametrize("format", ["nf4, twice"])
def test_scales_stay_packed_while_the_model_trains(load):
    model = xpunorm.optimize(load())
    layer, x = model.model.layers[0].mlp.up_proj, torch.randn(1, 128)
    wanted = layer(x)
    for mode in (True, False):
        model.train(mode)
        assert torch.equal(layer(x), wanted) and (layer._xpunorm._scale is None) == mode


@pytest.mark.parametrize("format", ["nf4, twice", "w4, asymmetric"])
def test_saving_gives_the_checkpoint_that_it_would_have(load, tmp_path):
    load().save_pretrained(tmp_path / "stock")
    logits(model := xpunorm.optimize(load()))
    model.save_pretrained(tmp_path / "ours")
    for name in ("model.safetensors", "config.json"):
        assert (tmp_path / "ours" / name).read_bytes() == (tmp_path / "stock" / name).read_bytes()


@pytest.mark.parametrize("format", ["nf4, twice", "w4, asymmetric"])
def test_copies_follow_their_own_weights_and_unoptimize_hands_the_layers_back(load):
    wanted, model = logits(load()), xpunorm.optimize(load())
    copied = copy.deepcopy(model)
    layer, x = model.model.layers[0].mlp.up_proj, torch.randn(1, 128)
    assert torch.equal(pickle.loads(pickle.dumps(layer))(x), layer(x))
    xpunorm.unoptimize(model)
    with observe.recording() as calls:
        assert torch.equal(logits(model), wanted) and not calls
        assert error(logits(copied), wanted) < 1e-5 and len(quantised_weights_read(calls)) == LINEARS


@pytest.mark.parametrize("format", ["w4, asymmetric", "fp8, one scale"])
def test_new_scales_and_zero_points_are_noticed(load):
    changed, model = load(), xpunorm.optimize(load())
    before = logits(model)
    for name, parameter in changed.named_parameters():
        if name.endswith(("weight_scale", "weight_zero_point")):
            parameter.data = parameter.flip(0) if parameter.numel() > 1 else parameter * 2
    model.load_state_dict(changed.state_dict())
    assert error(logits(model), wanted := logits(changed)) < 1e-5 < error(before, wanted)


_ACTIVATIONS = {"input_activations": {"num_bits": 8, "strategy": "token", "dynamic": True}}
_W4, _W8 = ({"weights": Q.COMPRESSED_TENSORS[name]} for name in ("w4", "w8"))


@pytest.mark.parametrize(
    ("schemes", "count", "reason"),
    [
        ([_W8 | _ACTIVATIONS], LINEARS, "its activations are quantised too"),
        ([{"weights": _W4["weights"] | {"num_bits": 2}}], LINEARS, "no kernel for 2 bits"),
        (
            [_W4 | {"targets": ["re:.*attn.*proj"]}, _W8 | _ACTIVATIONS | {"targets": ["re:.*mlp.*proj"]}],
            6,
            "its activations are quantised too",
        ),
    ],
    ids=["activations", "2 bits", "some layers"],
)
def test_what_we_cannot_take_runs_as_it_did_and_the_report_says_why(sycl_cpu, source, tmp_path, schemes, count, reason):
    load = transformers.AutoModelForCausalLM.from_pretrained
    Q.compressed(load(source), tmp_path, *schemes)
    model = xpunorm.optimize(load(tmp_path))
    reasons = layers.refusals(model)
    assert len(reasons) == count and all(reason in each for each in reasons.values())
    assert error(logits(model), logits(load(tmp_path))) < 1e-3  # a last bit can move a quantised activation


@pytest.mark.parametrize("format", ["w4"])
def test_reordered_groups_are_left_to_the_package(load):
    def reordered():
        model = load()
        layer = model.model.layers[0].mlp.up_proj
        layer.weight_g_idx = torch.nn.Parameter(torch.arange(128, dtype=torch.int32) % 2, requires_grad=False)
        return model

    model = xpunorm.optimize(reordered())
    assert error(logits(model), logits(reordered())) < 1e-5
    assert layers.refusals(model) == {"model.layers.0.mlp.up_proj": "its groups are reordered"}


@pytest.mark.parametrize("format", ["nf4", "w4"])
def test_a_model_that_has_already_run_stays_right(source, format, tmp_path):
    """Either package may by then have put its weights into another form."""
    model = Q.loader(source, format, tmp_path, dtype=torch.bfloat16)()
    wanted = logits(model)
    assert error(logits(xpunorm.optimize(model)), wanted) < 3e-2


@pytest.mark.parametrize("format", ["nf4"])
def test_the_report_of_a_model_that_is_not_optimised_says_so(load):
    reasons = xpunorm.fusions(load(), IDS).linears
    assert len(reasons) == LINEARS and all("until xpunorm.optimize" in each for each in reasons.values())


def test_neither_package_is_imported(python):
    code = """
        import sys, torch, xpunorm
        model = xpunorm.optimize(torch.nn.Sequential(torch.nn.RMSNorm(8), torch.nn.Linear(8, 8)))
        xpunorm.fusions(model, torch.ones(1, 8))
        print([name for name in ("bitsandbytes", "compressed_tensors") if name in sys.modules])
    """
    assert python(code) == "[]"
