"""`xpunorm bench --model`."""

import itertools
import json
import os

import pytest
import quantised_models
import torch
import whole_models
from compiled import fresh_dynamo  # noqa: F401

from xpunorm._bench import hub, model_tasks, models, workers
from xpunorm._cli.main import main
from xpunorm._runtime import observe


def folder_of(tmp_path, name, encoding="utf-8"):
    if name in whole_models.DIFFUSERS:
        kind, config, _ = whole_models.DIFFUSERS[name]
        config, place = config | {"_class_name": kind}, tmp_path / name / "transformer"  # as in a pipeline
    else:
        config, place = whole_models.TRANSFORMERS[name] | {"model_type": name, "num_hidden_layers": 1}, tmp_path / name
    place.mkdir(parents=True)
    (place / "config.json").write_text(json.dumps(config), encoding=encoding)
    return str(tmp_path / name)


@pytest.fixture
def in_this_process(monkeypatch):
    """A process for each side takes a quarter of a minute to start."""
    monkeypatch.setattr(workers, "measure_apart", workers.measure_all)
    monkeypatch.setattr(models, "_empty_caches", lambda: None)
    monkeypatch.setenv("XPUNORM_BACKEND", "")
    monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def test_it_times_each_side_of_a_language_model(sycl_cpu, in_this_process, tmp_path, capsys):
    output = tmp_path / "results.json"
    options = ["--random-weights", "--tokens", "9", "--dtype", "float32", "--no-compile", "--device", "cpu"]
    options += ["--task", "decode", "train"]
    assert main(["bench", "--model", folder_of(tmp_path, "qwen3", "utf-8-sig"), *options, "--output", str(output)]) == 0
    rows = {each["name"]: each["values"] for each in json.loads(output.read_text())["overheads"]}
    for task in ("decode", "train"):
        times, shares, differences = (
            rows[f"qwen3 {task} float32: {name}"]
            for name in (
                "called from Python",
                "outside matrix products and attention",
                "difference from stock's output",
            )
        )
        assert list(times) == ["stock", "patch on sycl", "xpunorm on sycl"] and min(times.values()) > 0
        assert 0 < shares["stock"] < 100 and 0 < differences["xpunorm on sycl"] < 1e-3
    assert "first call" in capsys.readouterr().out and main(["bench", "--read", str(output)]) == 0


@pytest.mark.parametrize(
    ("task", "weights", "figure"),
    [(None, "nf4", "a token"), (None, "int4", "a token"), (None, "int8", "a token"), ("finetune", "nf4", "a step")],
)
def test_it_times_transformers_own_loops(sycl_cpu, in_this_process, tmp_path, task, weights, figure):
    folder, output = quantised_models.small(tmp_path / "model", num_hidden_layers=1), tmp_path / "results.json"
    options = ["--weights", weights, "--tokens", "9", "--dtype", "float32", "--device", "cpu", "--output", str(output)]
    with observe.recording() as calls:
        assert main(["bench", "--model", str(folder), *options, *(["--task", task] if task else [])]) == 0
    rows = {each["name"]: each["values"] for each in json.loads(output.read_text())["overheads"]}
    label = f"model {task or 'generate'} float32 {weights}"
    assert list(times := rows[f"{label}: {figure}"]) == ["stock", "optimize on sycl"] and min(times.values()) > 0
    assert rows[f"{label}: difference from stock's output"]["optimize on sycl"] < 2
    assert any("scale0" in call.tensors for call in calls)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--weights nf4", "--weights needs a --model, or a --shape of a GEMM"),
        ("--shape 8x64 --weights nf4", "--weights needs"),
        ("--model m --glu", "--glu needs a --shape"),
        ("--model m --op rms_norm", "--op needs a --shape or a --suite"),
        ("--model m --task decode --tokens 9", "--tokens needs a --model, and a --task other than decode"),
        ("--suite rms --dtype float16", "--dtype needs"),
        ("--task train", "--task needs a --model"),
        ("--read results.json --model m", "--model does not go with --read"),
    ],
)
def test_a_flag_that_does_not_apply_is_refused(capsys, flags, message):
    assert main(["bench", *flags.split()]) == 1 and message in capsys.readouterr().err


@pytest.mark.parametrize(("weights", "compiled"), [("", True), ("int8", True), ("nf4", False)])
def test_transformers_compile_is_a_side_only_where_transformers_compiles(tmp_path, weights, compiled):
    run = model_tasks.Run(hub.find(str(folder_of(tmp_path, "llama"))), "generate", "bfloat16", weights, True, None)
    sides = models.sides(run, torch.device("cuda"), ["sycl"], with_inductor=True)
    assert (models.Side("transformers' compile") in sides) == compiled


def test_a_failure_with_no_message_is_still_reported(monkeypatch):
    def fail(name, subfolder):
        raise OSError

    monkeypatch.setattr(hub, "_config_file", fail)
    with pytest.raises(ValueError, match="neither a folder"):
        hub.find("model")


def test_one_slow_step_does_not_set_a_cpus_time_in_matrix_products(in_this_process, tmp_path, monkeypatch):
    profiles = itertools.chain([(0.0, 900.0)], itertools.repeat((0.0, 0.25)))
    monkeypatch.setattr(models, "_profiled", lambda step, device: next(profiles))
    job = models.Job(
        folder_of(tmp_path, "bert"), "forward", "float32", models.Side("stock"), torch.device("cpu"), True, 9
    )
    assert models.measure(job).floor == 0.25


@pytest.mark.parametrize("name", ["flux", "sd3", "wan", "qwen_image", "ltx", "dinov2", "bert", "t5"])
def test_it_makes_inputs_that_the_model_takes(tmp_path, name):
    source = hub.find(folder_of(tmp_path, name))
    assert model_tasks.tasks_of(source, None) == ["forward"]
    model = hub.load(source, torch.bfloat16, torch.device("cpu"), random_weights=True)
    for task in ("forward", "train"):
        assert model_tasks.step_of(model, source, task, 16).run().isfinite().all()


@pytest.mark.parametrize("name", ["llama", "wan"])
def test_it_loads_saved_weights(tmp_path, name):
    model, _ = whole_models.build(name)
    model.save_pretrained(tmp_path)
    loaded = hub.load(hub.find(str(tmp_path)), torch.float32, torch.device("cpu"), random_weights=False)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("{", "config.json is not valid JSON"),
        ("[]", 'neither a "model_type" nor'),
        ('{"_class_name": "AutoencoderKL"}', "bench can make inputs for Flux"),
        ('{"model_type": "llama", "architectures": ["pipeline"]}', "has no model called pipeline"),
    ],
)
def test_a_config_that_it_cannot_use_gets_a_message(sycl_cpu, in_this_process, tmp_path, capsys, config, message):
    (tmp_path / "config.json").write_text(config)
    assert main(["bench", "--model", str(tmp_path), "--random-weights"]) == 1 and message in capsys.readouterr().err


def test_each_side_has_a_process_of_its_own():
    measured = dict(workers.measure_apart(str, eval, ["__import__('os').getpid()"], 1))
    assert os.getpid() not in measured.values() and len(measured) == 1
