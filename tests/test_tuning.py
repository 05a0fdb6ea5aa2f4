"""Tuning files, and `xpunorm tune`."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import xpunorm
from xpunorm._cli.main import main
from xpunorm._core.errors import Unsupported
from xpunorm._runtime import selection
from xpunorm._tables import tuning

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
    assert norm.key == ("Some GPU", "sycl", "rms_norm", "backward", "bfloat16", 4096, 0, 0)
    assert norm.config == {"vectors": 4, "lanes": 128, "rows": 2, "resident": 1, "prefetch": 1}
    assert (gemm.key[-3:], gemm.most_rows, gemm.fuse, gemm.config["depth"]) == ((4096, 6144, 9), 16, True, 256)


def test_an_entry_sets_a_norms_kernel_for_every_row_count(tuned):
    tuned(NORM | {"config": {"vectors": 8}})
    assert {norm_kernel(rows) for rows in (1, 1000)} == {"forward_f32_1x8"}


def test_fuse_none_follows_the_table(tuned):
    tuned(GEMM | {"fuse": True}, GEMM | {"rows": [4, 4], "fuse": False})
    kernels = [
        xpunorm.explain(xpunorm.rms_norm_linear, torch.ones(rows, 64), None, torch.ones(32, 64)).kernel
        for rows in (1, 3, 4, 5)
    ]
    assert [kernel.startswith("gemm") for kernel in kernels] == [True, True, False, False]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rows": [1, 16]}, '"rows" is not one of its fields'),
        ({"op": "rmsnorm"}, '"op" must be one of'),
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
    monkeypatch.setattr(tuning, "lookup", lambda key: replace(lookup(key), shipped=True))
    assert norm_kernel(1) == "forward_f32_1xn"


def test_a_named_file_that_is_missing_is_an_error(tuned, monkeypatch):
    monkeypatch.setenv("XPUNORM_TUNING", "no-such-file.json")
    with pytest.raises(ValueError, match="XPUNORM_TUNING names no-such-file"):
        norm_kernel(1)


def test_the_shipped_tables_read():
    tables = list(tuning._SHIPPED.glob("*.json"))
    checked = [(each.key, each.config, each.fuse) for path in sorted(tables) for each in tuning.read(path)]
    assert checked and checked == [(each.key, each.config, each.fuse) for each in tuning.shipped_entries()]


def test_tune_keeps_what_is_there_and_tries_the_users_candidates(sycl_cpu, fresh_plans, tmp_path, capsys, monkeypatch):
    (path := tmp_path / "t.json").write_bytes(SAMPLE.read_bytes())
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
    assert entries[:2] == json.loads(SAMPLE.read_bytes())["entries"] and len(entries) == 5
    monkeypatch.setenv("XPUNORM_TUNING", str(path))
    x, weight = torch.ones(3, 64, dtype=torch.bfloat16), torch.ones(32, 64, dtype=torch.bfloat16)
    assert xpunorm.explain(xpunorm.rms_norm_linear, x, None, weight).kernel.startswith("gemm") == entries[-1]["fuse"]
