import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from xpunorm import functional, testing
from xpunorm._bench import overheads, plot, workload
from xpunorm._cli import doctor
from xpunorm._cli.main import main
from xpunorm.testing._case import make_tensors

pytestmark = pytest.mark.usefixtures("sycl_cpu")
MODELS = Path(__file__).parent.parent / "benchmarks" / "models"
BENCH = ["bench", "--device", "cpu", "--no-compile", "--shape", "8x64"]


def test_doctor_gives_each_backends_state(capsys):
    assert main(["doctor"]) == 0
    assert "sycl    ready (the default)" in capsys.readouterr().out


def test_check_writes_a_report_that_names_failures(tmp_path, monkeypatch):
    report = tmp_path / "report.md"
    command = ["check", "--device", "cpu", "--backend", "sycl", "--match", "rms_norm-67x33", "--report", str(report)]
    assert main(command) == 0 and "sycl on cpu: 1 passed, 0 failed" in report.read_text()
    right = functional.rms_norm
    monkeypatch.setattr(functional, "rms_norm", lambda **arguments: right(**arguments) * 2)
    assert main(command) == 1 and "FAILED on sycl: `rms_norm-67x33" in report.read_text()


def test_bench_writes_results_that_it_can_show_and_plot(tmp_path, capsys):
    output, picture = tmp_path / "r.json", tmp_path / "p.png"
    assert main([*BENCH, "4x64x32", "--output", str(output)]) == 0
    shown, document = capsys.readouterr().out, json.loads(output.read_text())
    assert document["version"] == 1 and set(document["kernels"][0]["microseconds"]) >= {"floor", "sycl", "torch"}
    assert main(["bench", "--read", str(output), "--plot", str(picture)]) == 0
    assert capsys.readouterr().out == shown and picture.read_bytes().startswith(b"\x89PNG")


def test_a_plot_takes_the_usual_size_at_each_width():
    records = [{"width": w, "bytes": b} for w, b in ((256, 100), (64, 100), (128, 1), (128, 99), (128, 1000))]
    assert plot.one_for_each_width(records) == [records[1], records[3], records[0]]


def test_bench_does_not_time_a_wrong_result_and_keeps_the_other_figures(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(functional, "rms_norm", lambda input, **_: input)
    assert main([*BENCH, "--op", "rms_norm", "layer_norm", "--output", str(tmp_path / "r.json")]) == 1
    assert "sycl is wrong" in capsys.readouterr().err
    records = json.loads((tmp_path / "r.json").read_text())["kernels"]
    assert {(each["op"], "sycl" in each["microseconds"]) for each in records} == {
        ("rms_norm", False),
        ("layer_norm", True),
    }


@pytest.mark.parametrize("failure", [torch.OutOfMemoryError("it does not fit"), AssertionError("it does not fit")])
def test_bench_writes_its_file_though_a_workload_and_a_suite_fail(monkeypatch, capsys, tmp_path, failure):
    def fail(*_):
        raise failure

    make_data = workload.make_data
    monkeypatch.setattr(
        workload, "make_data", lambda work, on: (fail if work.op == "rms_norm" else make_data)(work, on)
    )
    monkeypatch.setitem(overheads.SUITES, "host", fail)
    assert (
        main([*BENCH, "--suite", "host", "--op", "rms_norm", "layer_norm", "--output", str(tmp_path / "r.json")]) == 1
    )
    assert capsys.readouterr().err.count("it does not fit") == 3
    assert [each["op"] for each in json.loads((tmp_path / "r.json").read_text())["kernels"]] == ["layer_norm"] * 2


def test_collect_goes_on_past_a_crash(tmp_path, monkeypatch, capsys):
    (python := tmp_path / "python").write_text('#!/bin/sh\necho "ran $3"\n[ "$3" != check ] || kill -KILL $$\n')
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    assert main(["collect", "--results", str(tmp_path / "my results")]) == 1
    assert "hear of: check\nAttach the files" in capsys.readouterr().out
    written = {path.stem: path.read_text() for path in (tmp_path / "my results").iterdir()}
    assert written == {name: f"ran {name}\n" for name in ("doctor", "check", "bench")}


def test_the_script_for_owners_of_a_card_calls_collect():
    script = Path(__file__).parent.parent / "benchmarks" / "oneapi.sh"
    variables = os.environ | {"PYTHON": "echo", "RESULTS": "my results"}
    said = subprocess.check_output(["bash", script, "--unitrace", "--suite", "all"], env=variables, text=True)
    assert said == "-m xpunorm collect --device=xpu --results=my results --unitrace -- --suite all\n"


def test_the_quick_check_needs_little_memory(tmp_path, monkeypatch):
    sizes = []

    def measure(case, *_):
        tensors = make_tensors(case, torch.device("cpu"), torch.empty).values()
        sizes.append(sum(tensor.untyped_storage().nbytes() for tensor in tensors))

    monkeypatch.setattr(testing, "check", measure)
    for match in ("", "linear", "layout="):  # each picks another eighth
        assert main(["check", "--quick", "--backend", "torch", "--match", match, "--report", str(tmp_path / "r")]) == 0
    assert len(sizes) > 30 and max(sizes) < 2**27


@pytest.mark.parametrize(
    ("version", "verdict"),
    [("1.15.39122", ""), ("1.16.40001+3", ""), ("1.6.34666+3", " (older than any"), ("", " (not a version")],
)
def test_doctor_checks_an_intel_gpus_driver(monkeypatch, version, verdict):
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda device: SimpleNamespace(driver_version=version))
    said = doctor._driver(torch.device("xpu", 0)).removeprefix(f", driver {version}")
    assert said.startswith(verdict) and bool(said) == bool(verdict)


@pytest.mark.parametrize(
    ("name", "shown"), [("h200", "rms_norm forward"), ("h200-image", "GPU time"), ("cpu", "first call")]
)
def test_stored_results_still_open(capsys, name, shown):
    assert main(["bench", "--read", str(Path(__file__).parent.parent / "benchmarks" / "results" / f"{name}.json")]) == 0
    assert shown in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tune"], "say what to tune"),
        (["bench", "--device", "cuda:99"], "--device must be"),
        ([*BENCH, "--output", "."], "can be written"),
        ([*BENCH, "--op", "linear_rms_norm"], "no --op takes"),
        ([*BENCH, "--random-weights"], "needs a --model"),
        (["tune", "--shape", "8x64", "--task", "train"], "--task needs a --model"),
        (["bench", "--model", str(Path(__file__).parent)], "neither a folder with a config.json"),
        (["bench", "--model", str(MODELS / "flux"), "--task", "decode"], "needs a decoder-only language model"),
    ],
)
def test_bad_arguments_get_a_message(capsys, arguments, message):
    assert main(arguments) == 1 and message in capsys.readouterr().err


def test_the_demo_runs_without_transformers(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert main(["demo", "--device", "cpu"]) == 0
    printed = capsys.readouterr().out
    assert "built-in block" in printed and "as fast" in printed
    assert "2 calls of forward_f32_1xn + the vendor's GEMM on the sycl backend" in printed


def stored_results(tmp_path, change):
    document = json.loads((Path(__file__).parent / "data" / "6525e32" / "results.json").read_text())
    change(document)
    (tmp_path / "r.json").write_text(json.dumps(document))
    return ["bench", "--read", str(tmp_path / "r.json"), "--plot", str(tmp_path / "p.png")]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda document: document.pop("device"), '"device" is missing'),
        (lambda document: document["kernels"][1].pop("width"), '"kernels", item 2, "width" is missing'),
        (lambda document: document["kernels"][0]["microseconds"].pop("floor"), 'has a time for "floor"'),
        (
            lambda document: document["kernels"][0]["microseconds"].update(sycl=None),
            '"sycl" must be a valid number, got null',
        ),
        (lambda document: document["kernels"][0]["microseconds"].update(sycl=0), "must be greater than 0"),
        (lambda document: document.update(overheads=[7]), '"overheads", item 1 must be an object'),
        (lambda document: document.update(version=2), "needs a later xpunorm"),
    ],
)
def test_a_broken_results_file_gets_a_message(tmp_path, capsys, change, message):
    assert main(stored_results(tmp_path, change)) == 1 and message in capsys.readouterr().err


def test_results_with_odd_names_or_no_peer_are_shown_as_text(tmp_path, capsys):
    def change(document):
        document["device"], document["versions"] = "node_$1_$2", {}
        document["kernels"][0]["microseconds"].pop("torch")
        document["kernels"][1]["microseconds"].pop("sycl")
        document["overheads"][0]["name"] = "a|b\n\x1b[2J"

    assert main(stored_results(tmp_path, change)) == 0 and (tmp_path / "p.png").exists()
    shown = capsys.readouterr().out
    assert "node_$1_$2" in shown and r"| a\|b\n\x1b[2J " in shown and "The floor is the time that a plain copy" in shown
