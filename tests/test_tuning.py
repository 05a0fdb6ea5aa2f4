"""Tuning files, and `xpunorm tune`."""

import itertools
import json
import math
import multiprocessing
import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import xpunorm
from tools import problems
from tools.gpus import GPUS, H100
from xpunorm import testing
from xpunorm._backends.sycl import backend as sycl
from xpunorm._backends.sycl import plan_gemm
from xpunorm._backends.sycl.policy.base import Policy
from xpunorm._backends.sycl.policy.cpu import Cpu
from xpunorm._backends.tuned import arrange
from xpunorm._bench import timing
from xpunorm._bench.workload import Workload
from xpunorm._cli.main import main
from xpunorm._core.errors import OverKernelLimit, Unsupported
from xpunorm._runtime import selection
from xpunorm._tables import files, tuning
from xpunorm._tuner import tuner

SAMPLE = Path(__file__).parent / "data" / "tuning_v1.json"
NORM = {"backend": "sycl", "op": "rms_norm", "stage": "forward", "dtype": "float32", "width": 64}
GEMM = {
    "backend": "sycl",
    "op": "rms_norm_linear",
    "dtype": "float32",
    "in_features": 64,
    "out_features": 32,
    "rows": [1, 4],
}


@pytest.fixture
def tuned(sycl_cpu, fresh_plans, tmp_path, monkeypatch):
    def write(*entries):
        device = selection.BACKENDS["sycl"].device_name(torch.device("cpu"))
        (tmp_path / "t.json").write_text(
            json.dumps({"version": 1, "entries": [{"device": device} | each for each in entries]})
        )
        monkeypatch.setenv("XPUNORM_TUNING", str(tmp_path / "t.json"))

    return write


def norm_kernel(rows):
    return xpunorm.explain(xpunorm.rms_norm, torch.ones(rows, 64), (64,)).kernel


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_version_1_reads_whole_however_an_editor_saved_it(tmp_path, encoding, newline):
    (tmp_path / "t.json").write_text(SAMPLE.read_text("utf-8"), encoding, newline=newline)
    norm, gemm = tuning.read(tmp_path / "t.json")
    assert norm.key == ("Some GPU", "sycl", "rms_norm", "backward", "bfloat16", 4096, 0, 0, frozenset())
    assert norm.config == {"vectors": 4, "lanes": 128, "rows": 2, "resident": 1, "prefetch": 1}
    assert (gemm.key[-4:-1], gemm.most_rows, gemm.fuse, gemm.config["depth"]) == ((4096, 6144, 9), 16, True, 256)


def test_an_entry_sets_a_norms_kernel_for_every_row_count(tuned):
    tuned(NORM | {"config": {"vectors": 8}})
    assert {norm_kernel(rows) for rows in (1, 1000)} == {"forward_f32_1x8"}


@pytest.mark.parametrize(("steps", "expected"), [({}, ["1x8", "1xn"]), ({"steps": ["Modulation"]}, ["1xn", "1x8"])])
def test_an_entry_applies_only_to_calls_with_its_steps(tuned, steps, expected):
    tuned(NORM | steps | {"config": {"vectors": 8}})
    x = torch.ones(3, 64)
    kernels = [xpunorm.explain(xpunorm.rms_norm, x, (64,), modulation_scale=scale).kernel for scale in (None, x)]
    assert kernels == [f"forward_f32_{each}" for each in expected]


def test_fuse_none_follows_the_table(tuned):
    tuned(GEMM | {"fuse": True}, GEMM | {"rows": [4, 4], "fuse": False})
    kernels = [
        xpunorm.explain(xpunorm.rms_norm_linear, torch.ones(rows, 64), None, torch.ones(32, 64)).kernel
        for rows in (1, 3, 4, 5)
    ]
    assert [kernel.startswith("gemm") for kernel in kernels] == [True, True, False, False]


def gemm_kernels(rows):
    """Of a plain call, a gated one and a quantised one, all of GEMM's shape."""
    x, weight = torch.ones(rows, 64), torch.ones(32, 64)
    calls = (weight, None), (weight.chunk(2), "silu"), (xpunorm.QuantizedWeight(weight.char(), weight[:, :1]), None)
    return [xpunorm.explain(xpunorm.rms_norm_linear, x, None, each, glu=glu).kernel for each, glu in calls]


@pytest.mark.parametrize(("steps", "fused"), [({}, 0), ({"steps": ["glu"]}, 1), ({"steps": ["int8"]}, 2)])
def test_a_gemms_entry_applies_only_to_calls_with_its_steps(tuned, monkeypatch, steps, fused):
    monkeypatch.setattr(plan_gemm, "fuses_by_rule", lambda *_: False)
    tuned(GEMM | steps | {"fuse": True})
    assert [kernel.startswith("gemm") for kernel in gemm_kernels(2)] == [at == fused for at in range(3)]


@pytest.mark.parametrize(
    "config",
    [
        {"matrix": 0, "rows": 8, "columns": 256, "depth": 64, "prefetch": 0, "resident": 0},
        {"matrix": 1, "rows": 64, "columns": 128, "depth": 64, "prefetch": 8, "resident": 8},
        {"prefetch": 8, "resident": 8},
    ],
)
def test_an_entry_for_a_released_tile_still_fuses(tuned, config):
    tuned(GEMM | {"fuse": True, "config": config})
    x, weight = torch.randn(3, 64), torch.randn(32, 64)
    how = xpunorm.explain(xpunorm.rms_norm_linear, x, None, weight)
    assert how.kernel.startswith("gemm") and "passed over" not in how.reason
    torch.testing.assert_close(*(xpunorm.rms_norm_linear(x, None, weight, fuse=fuse) for fuse in (None, False)))


@pytest.mark.parametrize(
    ("limits", "most"), [(GPUS["bmg"], 16), (GPUS["mtl-h"], 4), (H100, 16)], ids=["bmg", "mtl", "h100"]
)
def test_with_no_entry_a_gpu_fuses_few_rows(limits, most):
    for rows in (1, most, most + 1):
        case = testing.Case(
            "rms_norm_linear", (rows, 64), torch.bfloat16, {}, {"fuse": True}, grads="none", outputs=(32,)
        )
        task = arrange(problems.problems_of([case])[0])
        assert plan_gemm.fuses_by_rule(task, limits) == (rows <= most)
        assert rows > most or plan_gemm.default_config(task, limits).matrix == (rows > 4)


def test_tune_covers_gates_and_quantised_weights_and_overrides_the_rule(sycl_cpu, fresh_plans, tmp_path, monkeypatch):
    monkeypatch.setenv("XPUNORM_TUNING", str(path := tmp_path / "t.json"))
    monkeypatch.setattr(plan_gemm, "fuses_by_rule", lambda *_: True)
    monkeypatch.setattr(sycl.BACKEND, "candidates", lambda *given, own=sycl.BACKEND.candidates: own(*given)[:1])
    fastest(monkeypatch, "split")
    shape = ["--op", "add_rms_norm_linear", "--shape", "2x128x32", "--glu", "--weights", "plain", "int4"]
    assert main(["tune", "--device", "cpu", *shape]) == 0
    assert [(sorted(each.key.steps), each.fuse) for each in tuning.read(path)] == [
        (["glu"], False),
        (["glu", "int4"], False),
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rows": [1, 16]}, '"rows" is not one of its fields'),
        ({"op": "rmsnorm"}, '"op" must be one of'),
        ({"steps": ["rope"]}, '"steps".* must be one of'),
        ({"width": "64"}, '"width" must be a valid integer, got "64"'),
        ({"config": {"lanes": "__import__('os')"}}, '"config", "lanes" must be a valid integer'),
        ({"config": {"warps": 4}}, "no setting 'warps'"),
        ({"config": {"lanes": 24}}, "lanes must be a multiple of 16"),
        ({"config": {"lanes": 0}}, "must be positive"),
        ({"config": {"vectors": 5}}, "vectors must be one of"),
        ({"config": {"vectors": 8, "lanes": 4, "rows": 4}}, "covers 32 of 64"),
    ],
)
def test_a_bad_entry_is_named(tuned, change, message):
    tuned(GEMM | {"fuse": True}, NORM | {"config": {}} | change)
    with pytest.raises(ValueError, match=rf"t\.json, entry 2.*{message}"):
        norm_kernel(1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"version": 1,\n"entries": [,]}', "not valid JSON.*line 2"),
        ('{"version": 2, "entries": []}', "a later xpunorm"),
        ("[]", "must be an object"),
    ],
)
def test_a_broken_file_is_reported_and_never_overwritten(tmp_path, text, message):
    (path := tmp_path / "t.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        tuning.merge(path, [])
    assert path.read_text() == text


def test_an_entry_that_does_not_build_is_named_or_if_shipped_passed_over(tuned, monkeypatch):
    backend = selection.BACKENDS["sycl"]
    compile = backend.compile

    def picky(call, *rest):
        if str(call) == "forward_f32_1x8":
            raise Unsupported("out of shared memory")
        return compile(call, *rest)

    monkeypatch.setattr(backend, "compile", picky)
    tuned(NORM | {"config": {"vectors": 8}})
    with pytest.raises(ValueError, match=r"entry 1.*out of shared memory"):
        norm_kernel(1)
    lookup = tuning.lookup
    monkeypatch.setattr(tuning, "lookup", lambda *given: replace(lookup(*given), shipped=True))
    assert norm_kernel(1) == "forward_f32_1xn"


def test_a_named_file_that_is_missing_is_an_error(tuned, monkeypatch):
    monkeypatch.setenv("XPUNORM_TUNING", "no-such-file.json")
    with pytest.raises(ValueError, match="XPUNORM_TUNING names no-such-file"):
        norm_kernel(1)


def test_the_shipped_tables_read():
    tables = list(tuning._SHIPPED.glob("*.json"))
    checked = [(each.key, each.config, each.fuse) for path in sorted(tables) for each in tuning.read(path)]
    assert checked and checked == [(each.key, each.config, each.fuse) for each in tuning.shipped_entries()]


@pytest.mark.parametrize("name", ["sycl", "triton"])
def test_no_shipped_entry_adds_a_pass_over_the_rows(name):
    """An entry outlives the kernels that it was measured on, and would hide a later one that holds a wider row."""
    backend = selection.BACKENDS[name]
    limits = H100 if name == "sycl" else pytest.importorskip("tools.triton_audit").limits_of("sm_90")
    entries = [each for each in tuning.shipped_entries() if (each.key.backend, each.key.stage) == (name, "backward")]
    assert entries
    slower = []
    for entry in (each for each in entries if not each.key.steps):
        key = entry.key
        operands = dict.fromkeys(["weight"] + ["bias"] * ("layer" in key.op) + ["residual"] * ("add" in key.op))
        operands |= {"gate": None} if "gated" in key.op else {}
        case = testing.Case(key.op, (2, key.width), getattr(torch, key.dtype), operands)
        task = arrange(problems.problems_of([case])[-1])
        if len(backend.plan(task, limits, entry.config).calls) > len(backend.plan(task, limits).calls):
            slower.append(entry.key)
    assert not slower


def fastest(monkeypatch, *words):
    """Every variant still runs, and those whose names hold one of these words are given the best time."""
    measure = timing.device_rounds
    monkeypatch.setattr(tuner, "_LONG_SECONDS", math.inf)
    monkeypatch.setattr(
        timing,
        "device_rounds",
        lambda *given: {name: [1.0 if set(words) & set(name.split()) else 2.0] * 7 for name in measure(*given)},
    )


def test_tune_takes_no_noise_for_a_gain(sycl_cpu, fresh_plans, tmp_path, monkeypatch):
    jitter = random.Random(0)
    monkeypatch.setattr(
        timing,
        "device_rounds",
        lambda variants, _: {name: [jitter.gauss(10, 0.3) for _ in range(7)] for name in variants},
    )
    command = ["tune", "--device", "cpu", "--shape", "8x64", "3x64x32", "--op", "rms_norm", "rms_norm_linear"]
    for _ in range(10):
        assert main([*command, "--output", str(tmp_path / "t.json")]) == 0
    assert not tuning.read(tmp_path / "t.json")


@pytest.mark.parametrize("seconds", [1e-5, 1.0])
def test_tune_gives_rounds_to_few_configurations_of_a_long_call(sycl_cpu, fresh_plans, tmp_path, monkeypatch, seconds):
    calls, in_rounds = itertools.count(), []

    def rounds(variants, _):
        in_rounds.append(list(variants))
        return {name: [2.0 - at / 100] * 7 for at, name in enumerate(variants)}

    monkeypatch.setattr(timing, "timed", lambda *_: (None, seconds * (2 - next(calls) / 1000)))  # the last is fastest
    monkeypatch.setattr(timing, "device_rounds", rounds)
    work = Workload("rms_norm", "backward", "bfloat16", 8, 64)
    tuning.merge(path := tmp_path / "t.json", [])
    job = tuner.Job(work, torch.device("cpu"), "sycl", (), path)
    every, outcome = list(tuner._contest(job).settings), tuner.tune(job)
    assert len(every) > 4 and sorted(outcome.times) == sorted(every) and next(iter(outcome.times)) == every[0]
    assert in_rounds[0] == (every if seconds < 1 else [every[0], *every[-3:]])
    assert tuner._name(outcome.config) == every[-1]


def test_tune_keeps_what_is_there_and_tries_the_users_candidates(sycl_cpu, fresh_plans, tmp_path, capsys, monkeypatch):
    (path := tmp_path / "t.json").write_bytes(SAMPLE.read_bytes())
    fastest(monkeypatch, "lanes=32", "tile_columns=2")
    candidates = tmp_path / "c.json"
    command = [
        "tune",
        "--device",
        "cpu",
        "--shape",
        "8x64",
        "3x64x32",
        "--op",
        "rms_norm",
        "rms_norm_linear",
        "--verbose",
    ]
    command += ["--output", str(path), "--candidates", str(candidates)]
    for lanes, status in ((32, 0), (32, 0), (33, 1)):
        candidates.write_text(
            json.dumps(
                {"version": 1, "candidates": [{"backend": "sycl", "op": "rms_norm", "config": {"lanes": lanes}}]}
            )
        )
        assert main(command) == status
    printed, entries = capsys.readouterr(), json.loads(path.read_text())["entries"]
    assert "lanes=32" in printed.out and "candidate 1" in printed.err
    assert entries[:2] == json.loads(SAMPLE.read_bytes())["entries"] and '"für später"' in path.read_text("utf-8")
    assert [entry["op"] for entry in entries[2:]] == ["rms_norm", "rms_norm_linear"] and entries[2]["config"][
        "lanes"
    ] == 32
    monkeypatch.setenv("XPUNORM_TUNING", str(path))
    x, weight = torch.ones(3, 64, dtype=torch.bfloat16), torch.ones(32, 64, dtype=torch.bfloat16)
    assert xpunorm.explain(xpunorm.rms_norm_linear, x, None, weight).kernel.startswith("gemm")


TUNE = ["tune", "--device", "cpu", "--op", "rms_norm", "rms_norm_linear", "--shape", "64x576", "2x64x32"]


def test_tune_creates_the_file_that_the_variable_names(sycl_cpu, fresh_plans, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XPUNORM_TUNING", str(path := tmp_path / "new" / "t.json"))
    assert main(["doctor"]) == 0
    shown = capsys.readouterr().out
    assert "sycl    calls fail" in shown and "`xpunorm tune` creates it" in shown
    assert main([*TUNE, "--device", "cuda:99"]) == 1 and not path.parent.exists()
    assert main(TUNE) == 0 and main(["doctor"]) == 0
    assert "sycl    ready" in capsys.readouterr().out and norm_kernel(1) and path.exists()


def test_tune_writes_only_entries_that_change_something(sycl_cpu, fresh_plans, tmp_path, monkeypatch, capsys):
    def entries(*winners):
        with monkeypatch.context() as patch:
            fastest(patch, *winners)
            assert main([*TUNE, "--output", str(tmp_path / "t.json")]) == 0
        return [(entry.key.stage, entry.fuse) for entry in tuning.read(tmp_path / "t.json")]

    assert entries("split") == [] and "Wrote 0 entries" in capsys.readouterr().out
    assert entries("tile_columns=2") == [("forward", True)]
    assert entries("split") == [("forward", False)]  # the default, which now undoes an entry


def merge_some(path, first):
    for width in range(first, first + 25):
        tuning.merge(path, [NORM | {"device": "Some GPU", "width": width, "config": {}}])


def test_two_processes_that_merge_into_one_file_lose_nothing(tmp_path):
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.starmap(merge_some, [(tmp_path / "t.json", 1), (tmp_path / "t.json", 26)], chunksize=1)
    assert sorted(entry.key.width for entry in tuning.read(tmp_path / "t.json")) == list(range(1, 51))


@pytest.mark.parametrize("note", ["für später", "\ud800", {"by": ["日本"]}], ids=ascii)
def test_a_merge_keeps_a_note_as_it_was(tmp_path, note):
    entry = NORM | {"device": "Some GPU", "config": {}, "note": note, "stage": "FORWARD"}
    (path := tmp_path / "t.json").write_text(json.dumps({"version": 1, "owner": note, "entries": [entry]}))
    merge_some(path, 1)
    document = json.loads(path.read_bytes())
    assert (document["entries"][0], document["owner"]) == (entry, note)
    assert note == "\ud800" or "\\u" not in path.read_text("utf-8")


def test_an_entry_does_not_break_a_call_with_other_dtypes(tuned):
    tuned(NORM | {"width": 1024, "config": {"vectors": 8, "lanes": 128}})
    x = torch.randn(3, 1024)
    assert xpunorm.explain(xpunorm.rms_norm, x, (1024,)).kernel == "forward_f32_1x8"
    assert (
        "entry 1 (rms_norm) is passed over"
        in xpunorm.explain(xpunorm.rms_norm, x, (1024,), out_dtype=torch.float64).reason
    )
    torch.testing.assert_close(
        xpunorm.rms_norm(x, (1024,), out_dtype=torch.float64).float(), torch.rms_norm(x, (1024,))
    )


@pytest.mark.parametrize(("lanes", "kernel"), [(None, "forward_f32_1x8"), (128, "forward_f32_1xn")])
def test_settings_outlive_a_kernels_own_limit_or_are_passed_over_aloud(tuned, monkeypatch, recwarn, lanes, kernel):
    runtime = selection.SYCL.runtime(torch.device("cpu"))
    bind = runtime.bind

    def limited(call, pack):
        if call.group_size > 64:
            raise OverKernelLimit("it allows work-groups of 64", 64)
        return bind(call, pack)

    # As on a GPU, where the default puts narrow rows together in a group of 128.
    monkeypatch.setattr(Cpu, "rows_per_group", Policy.rows_per_group)
    monkeypatch.setattr(runtime, "bind", limited)
    tuned(NORM | {"config": {"vectors": 8} | ({"lanes": lanes, "rows": 1} if lanes else {})})
    assert norm_kernel(1) == kernel
    assert any("passing over" in str(each.message) for each in recwarn) == bool(lanes)


@pytest.mark.parametrize(
    "change",
    [
        {"stage": "BACKWARD"},
        {"stage": " backward "},
        {"op": "RMS_Norm", "dtype": "BFloat16\t", "backend": "SYCL", "device": " Some GPU "},
        {"width": 4096.0},
        {"config": {"vectors": 4.0, "lanes": 128, "rows": 2, "resident": 1, "prefetch": 1}},
    ],
    ids=str,
)
def test_an_entry_reads_as_its_clean_form_does(tmp_path, change):
    document = json.loads(SAMPLE.read_bytes()) | {"version": 1.0}
    document["entries"][0] |= change
    (tmp_path / "t.json").write_text(json.dumps(document))
    got, clean = (tuning.read(path)[0] for path in (tmp_path / "t.json", SAMPLE))
    assert repr((got.key, got.config)) == repr((clean.key, clean.config))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (lambda: "[" * 100000, "more than 32 deep"),
        (lambda: '{"version": 1, "entries": [], "note": ' + "[" * 32 + "]" * 32 + "}", "more than 32 deep"),
        (lambda: '{"version": 1, "entries": []}' + " " * files.MAX_BYTES, "larger than 16 MiB"),
    ],
)
def test_a_file_past_the_limits_is_refused(tmp_path, capsys, text, message):
    (path := tmp_path / "t.json").write_text(text())
    with pytest.raises(ValueError, match=message):
        tuning.read(path)
    assert main(["bench", "--read", str(path)]) == 1 and message in capsys.readouterr().err


def test_a_tuning_file_is_still_read_where_a_release_put_it(tmp_path, monkeypatch):
    """On Windows and macOS, the system's own place is another than Linux's."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "linux"))
    monkeypatch.setattr(tuning.platformdirs, "user_config_path", lambda name, appauthor: tmp_path / "own" / name)
    places = [tmp_path / folder / "xpunorm" / "tuning.json" for folder in ("linux", "own")]
    assert tuning.user_path() == places[1]
    for place in places:
        tuning.merge(place, [])
        assert tuning.user_path() == place
