"""The scripts behind `make setup`, `make matrix`, `make driver` and `make sanitize`."""

import re
import sys
from dataclasses import replace

import pytest
import torch

from tools import debian, driver, outcomes, problems, sanitize, setup_env
from xpunorm import testing
from xpunorm._build.toolchain import BuildError

ARC_B580, METEOR_LAKE, UHD_770, RADEON, GEFORCE = "8086:E20B", "8086:7D55", "8086:A780", "1002:164E", "10DE:2684"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def program(name, output=""):
        (tmp_path / name).write_text(f"#!/bin/sh\nprintf '%s' '{output}'\n")
        (tmp_path / name).chmod(0o755)

    def make(gpus, wsl):
        ids = [gpu.split(":") for gpu in gpus]
        if wsl:
            program("powershell.exe", "".join(f"PCI\\VEN_{vendor}&DEV_{device}&SUBSYS_0\r\n" for vendor, device in ids))
        for index, (vendor, device) in enumerate([] if wsl else ids):
            (folder := tmp_path / f"renderD{128 + index}" / "device").mkdir(parents=True)
            (folder / "vendor").write_text(f"0x{vendor.lower()}\n")
            (folder / "device").write_text(f"0x{device.lower()}\n")
        if RADEON in gpus and not wsl:
            (tmp_path / "kfd").touch()
        if GEFORCE in gpus:
            program("nvidia-smi")

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("XPUNORM_TORCH", raising=False)
    monkeypatch.setattr(setup_env, "_DRM", tmp_path)
    monkeypatch.setattr(setup_env, "_ROCM_DEVICE", tmp_path / "kfd")
    monkeypatch.setattr(setup_env, "_CHOICE", tmp_path / "choice")
    return make


@pytest.mark.parametrize(
    ("gpus", "wsl", "build"),
    [
        ([RADEON, ARC_B580], False, "xpu"),
        ([RADEON, ARC_B580], True, "xpu"),
        ([METEOR_LAKE, GEFORCE], False, "xpu"),
        ([UHD_770, GEFORCE], False, "cuda"),
        ([UHD_770, GEFORCE], True, "cuda"),
        ([UHD_770, RADEON], False, "rocm"),
        ([], False, "cuda"),
    ],
)
def test_setup_prefers_an_intel_gpu_that_torch_runs_on(machine, gpus, wsl, build):
    machine(gpus, wsl)
    assert setup_env.choose_torch()[0] == build


def test_setup_prints_its_choice_and_takes_the_users(machine, monkeypatch, capsys):
    machine([ARC_B580], wsl=False)
    installed = []
    monkeypatch.setattr(setup_env, "_install", lambda *arguments: installed.extend(arguments))
    monkeypatch.setenv("XPUNORM_TORCH", "CPU")
    setup_env._install_torch()
    assert installed[-1].endswith("/cpu") and "Choosing torch's cpu build: XPUNORM_TORCH" in capsys.readouterr().out
    for value, message in (("xpu", "made with torch's cpu build; remove .venv"), ("arc", "must be one of xpu, cuda")):
        monkeypatch.setenv("XPUNORM_TORCH", value)
        with pytest.raises(SystemExit, match=message):
            setup_env.main()


@pytest.mark.parametrize(
    ("bodies", "outcome"),
    [
        (["pass", "skip('no AMX')", "skip('no AMX')"], ("skipped", "1 of 3 tests ran; no AMX")),
        (["pass", "pass", "skip('no graphs')"], ("passed", "2 of 3 tests ran; no graphs")),
        (["1 / 0", "skip('no AMX')", "skip('no AMX')"], ("FAILED", "status 1")),
    ],
)
def test_a_check_whose_tests_did_not_run_is_skipped_with_the_reason(tmp_path, capsys, bodies, outcome):
    tests = "".join(f"def test_{index}(): {body}\n" for index, body in enumerate(bodies))
    (tmp_path / "test_it.py").write_text(f"from pytest import skip\n{tests}")
    check = {"amx": lambda: outcomes.of_tests([sys.executable], str(tmp_path), PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")}
    assert outcomes.run_all(check) == [outcome]
    last = capsys.readouterr().out.splitlines()[-1]
    assert last.startswith(f"amx  {outcome[0]} in") and last.endswith(outcome[1])


@pytest.mark.parametrize(("arguments", "status"), [([], 0), (["--require"], 1)])
def test_the_driver_check_is_skipped_where_there_is_no_driver(monkeypatch, capsys, arguments, status):
    def refuse():
        raise BuildError("this is not Debian")

    monkeypatch.setattr(debian, "root", refuse)
    monkeypatch.setattr(driver, "unsupported_host", lambda: None)
    monkeypatch.setattr(sys, "argv", ["driver", *arguments])
    assert driver.main() == status and capsys.readouterr().out == "driver skipped: this is not Debian\n"


def test_the_sanitizer_keeps_every_product_away_from_cublas():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for case in testing.cases():
            if case.outputs and case.layout != "far":
                problems.call(replace(case, options=case.options | {"fuse": False}), "torch", torch.device("cpu"))
    products = {event.name for event in profile.events() if re.fullmatch(r"aten::\w*(mm|mv|dot)_?", event.name)}
    assert products == {f"aten::{name}" for name in sanitize.PRODUCTS}
