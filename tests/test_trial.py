"""The trial that a GPU gets in another process. The CPU stands in for one, and faults are planted in the child."""

import pytest
import torch

import xpunorm
from xpunorm._cli import doctor
from xpunorm._integrations.replay import graphs, trial
from xpunorm._runtime import selection

CPU, GPU = torch.device("cpu"), torch.device("xpu", 0)
PLANTED = """
import os, sys, types, torch
from xpunorm import functional
from xpunorm._integrations.replay import graphs
from xpunorm._runtime import selection
open({log!r}, "a").write(" ".join(sys.argv[2:4]) + ",")
graphs.why_none = lambda device: None
graphs.Pool.of = lambda device: types.SimpleNamespace(capture=lambda function: capture(function))
capture = lambda function: function
def refuse(function):
    raise RuntimeError("this adapter cannot record")
{fault}
"""
WRONG_KERNELS = """
real = functional.rms_norm
functional.rms_norm = lambda *arguments: real(*arguments) * (2 if selection.requested(None) == "sycl" else 1)
"""


@pytest.fixture
def plant(monkeypatch, tmp_path, fresh_plans):
    """Gives the child graphs, and a fault. Returns the file in which each child notes its backend and attention."""
    in_a_child, child = trial._in_a_child, trial._CHILD
    monkeypatch.setattr(trial, "folder", tmp_path)
    monkeypatch.setattr(trial, "_driver", lambda device: "1.0")
    monkeypatch.setattr(trial, "_in_a_child", lambda device, *rest: in_a_child(CPU, *rest))
    monkeypatch.setattr(torch.xpu, "get_device_name", lambda device: "Arc")
    monkeypatch.setattr(graphs, "why_none", lambda device: None)
    monkeypatch.setattr(selection, "distrusted", set())

    def planted(fault):
        code = PLANTED.format(log=str(log := tmp_path / "log"), fault=fault)
        monkeypatch.setattr(trial, "_CHILD", child.replace("from {}", f"exec({code!r}); from {{}}", 1))
        return log

    yield planted
    trial.verdict.cache_clear(), trial.of_backend_in_use.cache_clear()


def test_the_answer_is_kept_until_the_driver_changes_or_its_file_is_damaged(plant, monkeypatch):
    log = plant("")

    def children_so_far():
        trial.verdict.cache_clear()
        assert trial.verdict(GPU, "torch") == trial.Verdict()
        return log.read_text().count(",")

    assert [children_so_far(), children_so_far()] == [1, 1]
    trial.file_of(GPU, "torch").write_text("[")
    assert children_so_far() == 2
    monkeypatch.setattr(trial, "_driver", lambda device: "1.1")
    assert children_so_far() == 3


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [
        ("capture = refuse", trial.Verdict(replay="RuntimeError: this adapter cannot record")),
        ("capture = lambda function: os._exit(139)", trial.Verdict(replay="it crashed with status 139")),
        ("capture = lambda function: lambda: None", trial.Verdict(replay="RuntimeError: a replay gave a wrong result")),
        (
            "capture = refuse if 'fast' in sys.argv else capture",
            trial.Verdict(attention="RuntimeError: this adapter cannot record"),
        ),
    ],
    ids=["refused", "crash", "wrong", "attention"],
)
def test_a_replay_that_fails_is_not_used(plant, fault, verdict):
    plant(fault)
    with pytest.warns(UserWarning, match=verdict.replay or "plain attention") as warned:
        assert [trial.of_backend_in_use(GPU, "torch") for _ in range(2)] == [verdict] * 2
    assert len(warned) == 1


def test_a_trial_that_could_not_be_made_is_not_kept(plant):
    plant("raise torch.OutOfMemoryError('the model has it all')")
    assert "could not be made" in trial.verdict(GPU, "torch").replay and not trial.file_of(GPU, "torch").exists()


def test_kernels_that_are_wrong_are_no_longer_the_default_and_doctor_shows_it(sycl_cpu, plant, monkeypatch):
    log = plant(WRONG_KERNELS)
    for name, backend in selection.KERNEL_BACKENDS.items():
        monkeypatch.setattr(backend, "unavailable", lambda device, name=name: None if name == "sycl" else "absent")
    shown = "\n".join(doctor._trials(GPU, ["sycl", "torch"]))
    assert "our kernels gave a wrong result" in shown and str(trial.file_of(GPU, "sycl")) in shown
    with pytest.warns(UserWarning, match="the sycl backend is not used by default") as warned:
        assert trial.of_backend_in_use(GPU, None) == trial.Verdict()
    assert len(warned) == 1 and "sycl" not in selection.defaults(GPU) and log.read_text() == "sycl fast,torch fast,"


def test_a_real_gpu_passes(kernels, device, tmp_path, monkeypatch):
    if device == "cpu":
        pytest.skip("needs a GPU")
    monkeypatch.setattr(trial, "folder", tmp_path)
    x = torch.randn(2, 64, device=device)
    assert trial.verdict.__wrapped__(x.device, kernels) == trial.Verdict() and trial.file_of(x.device, kernels).exists()
    torch.testing.assert_close(xpunorm.rms_norm(x, (64,), backend=kernels), torch.nn.functional.rms_norm(x, (64,)))
