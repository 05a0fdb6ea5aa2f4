"""An entry serves the form of call that it was measured on, and `tune --model` tunes the forms that a model has."""

import json

import pytest
import quantised_models
import torch
from test_tuning import GEMM, NORM, fastest, tuned  # noqa: F401

import xpunorm
from xpunorm._backends.sycl import backend as sycl
from xpunorm._backends.tuned import arrange
from xpunorm._bench import timing
from xpunorm._cli.main import main
from xpunorm._runtime import cache, observe
from xpunorm._tables import forms, tuning
from xpunorm._tuner import samples, tuner

X, W = torch.ones(3, 64), torch.ones(64)


def test_an_entry_with_a_form_serves_only_that_form(tuned):  # noqa: F811
    tuned(NORM | {"form": [" Weight "], "config": {"vectors": 8}})
    calls = [{"weight": W}, {}, {"weight": W, "bias": W}, {"weight": W.half()}, {"weight": W, "out_dtype": torch.half}]
    kernels = [xpunorm.explain(xpunorm.rms_norm, X, (64,), **options).kernel for options in calls]
    assert [kernel.endswith("x8") for kernel in kernels] == [True, False, False, False, False]


def test_a_gemms_form_is_its_weights_format(tuned):  # noqa: F811
    tuned(GEMM | {"steps": ["int8"], "form": ["group_size:32"], "fuse": False})
    codes, scale = torch.ones(32, 64, dtype=torch.int8), torch.ones(32, 2)
    weights = [(codes, scale), (codes, scale[:, :1]), (codes, scale, scale)]
    hows = [xpunorm.explain(xpunorm.rms_norm_linear, X, W, xpunorm.QuantizedWeight(*parts)) for parts in weights]
    assert ["vendor" in how.kernel for how in hows] == [True, False, False]


def modulated_backward(*parameters):
    x, scale, shift = (torch.ones(2, rows, 64, requires_grad=True) for rows in (5, 1, 1))
    with observe.recording() as calls:
        xpunorm.layer_norm(x, (64,), *parameters, modulation_scale=scale, modulation_shift=shift).sum().backward()
    return calls[-1]


def test_an_entry_with_no_form_does_not_serve_a_backward_that_sums_more(tuned):  # noqa: F811
    tuned(NORM | {"op": "layer_norm", "stage": "backward", "steps": ["modulation"], "config": {"resident": 3}})
    calls = [modulated_backward(*parameters) for parameters in ((), (W,), (W.clone().requires_grad_(),))]
    served = [sycl.BACKEND.entry(arrange(call.problem), X.device) is not None for call in calls]
    assert served == [True, True, False]


def test_a_norms_form_is_the_same_for_any_rows_and_in_training(sycl_cpu):
    with observe.recording() as calls:
        for x in (X[:1], X, X.clone().requires_grad_(), X.expand(2, 3, 64)):
            xpunorm.rms_norm(x, (64,), W, modulation_scale=x)
    assert {forms.form_of(arrange(call.problem)) for call in calls} == {frozenset({"weight", "modulation_scale"})}


@pytest.mark.parametrize(
    ("word", "message"),
    [("wieght", "the name of an operand"), ("weight:float33", "followed by a dtype"), ("group_size", "by a number")],
)
def test_a_bad_form_is_named(word, message):
    with pytest.raises(ValueError, match=f'entry 1.*"form", item 1 must be .*{message}'):
        tuning.parse(NORM | {"device": "Some GPU", "form": [word], "config": {}}, "entry 1")


def test_a_merge_replaces_only_the_entry_of_the_same_form(tmp_path):
    def entry(lanes, **form):
        return NORM | form | {"device": "Some GPU", "config": {"lanes": lanes}}

    tuning.merge(path := tmp_path / "t.json", [entry(16), entry(32, form=["weight"]), entry(48, form=[])])
    tuning.merge(path, [entry(64, form=["weight"])])
    assert [each.config["lanes"] for each in tuning.read(path)] == [16, 48, 64]


@pytest.fixture
def tune_model(sycl_cpu, fresh_plans, tmp_path, monkeypatch):
    """Tunes a small Qwen3, with one other configuration beside each default. Returns its folder and the entries."""
    monkeypatch.setenv("XPUNORM_TUNING", str(path := tmp_path / "t.json"))
    monkeypatch.setattr(samples, "_LARGE_ELEMENTS", 2**15)

    def two(task, device, own=sycl.BACKEND.candidates):
        return [default := own(task, device)[0], default | {"resident": 3}]

    monkeypatch.setattr(sycl.BACKEND, "candidates", two)

    def run(*flags):
        folder = quantised_models.small(tmp_path / "model", "qwen3", num_hidden_layers=1)
        assert main(["tune", "--model", str(folder), "--device", "cpu", "--tokens", "9", *flags]) == 0
        return folder, json.loads(path.read_text())["entries"]

    return run


def test_each_call_of_a_tuned_model_finds_its_entry(tune_model, monkeypatch, tmp_path):
    fastest(monkeypatch, "resident=3")
    folder, entries = tune_model("--weights", "nf4")
    assert {"qk_norm_rope", "rms_norm", "add_rms_norm_linear", "linear"} <= {each["op"] for each in entries}
    cache.forget()
    model = xpunorm.optimize(quantised_models.loader(folder, "nf4", tmp_path, dtype=torch.bfloat16)())
    model.generate(prompt := torch.arange(3, 12)[None], max_new_tokens=3)
    with observe.recording() as calls:
        model.generate(prompt, max_new_tokens=3)
    assert len(calls) > 10
    assert [call.explanation for call in calls if not sycl.BACKEND.entry(arrange(call.problem), X.device)] == []


def test_a_models_backwards_are_tuned_as_it_makes_them(tune_model, monkeypatch):
    fastest(monkeypatch, "resident=3")
    _, entries = tune_model("--task", "finetune", "--dtype", "float32", "--op", "rms_norm")
    # LoRA trains no norm's weight, which a preset's shapes would.
    assert {(each["stage"], *each["form"]) for each in entries} == {("forward", "weight"), ("backward", "weight")}


def test_a_norms_winner_that_loses_on_many_rows_gets_no_entry(tune_model, monkeypatch):
    def rounds(variants, device):
        elements = next(iter(variants.values()))[0]()["out"].numel()
        is_slow = [False, True] if elements >= samples._LARGE_ELEMENTS else [True, False]
        names = sorted(variants, key=lambda name: name == "winner" or "resident=3" in name)
        return {name: [1.0 + slow] * 7 for name, slow in zip(names, is_slow, strict=True)}

    monkeypatch.setattr(timing, "device_rounds", rounds)
    monkeypatch.setattr(tuner, "_LONG_SECONDS", 1e9)
    assert tune_model("--task", "forward", "--op", "rms_norm")[1] == []
    monkeypatch.setattr(samples, "other_sizes", lambda work: [])
    assert tune_model("--task", "forward", "--op", "rms_norm")[1]
