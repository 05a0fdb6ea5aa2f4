"""Executing our kernels as Intel's machine code: it catches planted faults, and the faults that it found stay fixed."""

import re
from dataclasses import replace

import pytest
import torch

from tools import disassembly, estimates, execute, executing
from xpunorm import testing
from xpunorm._runtime import selection

pytestmark = pytest.mark.usefixtures("sycl_cpu", "intels_compiler")

NORM = testing.Case("rms_norm", (3, 4096), torch.bfloat16, {"weight": None}, grads="none")
GEMM = testing.Case(
    "linear_rms_norm", (40, 96), torch.float16, {"norm_weight": None}, {"fuse": True}, grads="none", outputs=(80,)
)


@pytest.fixture
def plant(monkeypatch):
    """Returns a function that changes the disassembly of every kernel from then on."""
    of_image = disassembly.of_image

    def edit(pattern, replacement, count):
        def edited(image, gpu):
            assembly, made = re.subn(pattern, replacement, (kernel := of_image(image, gpu)).assembly, count=count)
            assert made, "the fault was not planted"
            return replace(kernel, assembly=assembly)

        monkeypatch.setattr(disassembly, "of_image", edited)
        executing._code.cache_clear()

    yield edit
    executing._code.cache_clear()


FAULTS = {
    "a missing barrier": (NORM, r".*(signal barrier|sync\.bar).*", "", 0, "Fault: a barrier is missing"),
    "a barrier that is not signalled": (NORM, r".*signal barrier.*", "", 0, "would hang"),
    "a load past its row": (NORM, r"(send\.ugm \(16.* )0x0( .*load\.ugm)", r"\g<1>0x10000\2", 0, "outside a tensor"),
    "a store before its row": (
        NORM,
        r"(send\.ugm \(16.* )0x0( .*store\.ugm)",
        r"\g<1>0xFFFF0000\2",
        1,
        "outside a tensor",
    ),
    "a place past local memory": (NORM, r"(send\.slm .* )0x0( .*store\.slm)", r"\g<1>0x4000000\2", 1, "outside local"),
    "the wrong function": (NORM, r"math\.rsqt", "math.sqt", 1, "AssertionError: out is off"),
    "an unknown instruction": (NORM, r"math\.rsqt", "math.cos", 1, "Unknown: the instruction math.cos"),
    "an unknown message": (NORM, r"send\.slm", "send.tgm", 1, "Unknown: a message to tgm"),
    "a dpas of the other type": (GEMM, r"(dpas.*):hf( .*):hf", r"\1:bf\2:bf", 1, "AssertionError: out is off"),
    "a dpas that drops its total": (GEMM, r"(dpas\S+ +\S+ +\S+ +)r\d+:f", r"\1null:f", 1, "AssertionError: out is off"),
    "a 2D load that is shifted": (
        GEMM,
        r"0x0( .*load_block2d\.ugm\.d32t)",
        r"0x2000\1",
        1,
        "AssertionError: out is off",
    ),
    "a 2D load on an odd element": (GEMM, r"0x0( .*rd:16; load_block2d)", r"0x1000\1", 1, "2D block breaks a limit"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(plant, fault):
    case, pattern, replacement, count, message = FAULTS[fault]
    assert execute.run(execute.Job("bmg", case)).state == "passed"
    plant(pattern, replacement, count)
    outcome = execute.run(execute.Job("bmg", case))
    assert outcome.state == "FAILED" and message in outcome.detail


def test_a_spill_fails(monkeypatch):
    case = testing.Case("add_layer_norm", (2, 4096), torch.bfloat16, dict.fromkeys(("weight", "bias", "input_bias")))
    heavy = {"vectors": 4, "lanes": 128, "rows": 1, "resident": 1}
    monkeypatch.setattr(
        executing._InterpretedBackend,
        "program",
        lambda self, problem: self.program_with(problem, heavy if problem.stage == "backward" else {}),
    )
    assert re.match(r"Fault: backward_f32_8x4 spills \d+ bytes", execute.run(execute.Job("bmg", case)).detail)


@pytest.mark.parametrize("gpu", ["bmg", "lnl-m"])
def test_the_backward_with_every_operand_does_not_spill(gpu):
    (case,) = (each for each in testing.cases() if each.name.startswith("add_layer_norm-3x70x64-bfloat16"))
    outcome = execute.run(execute.Job(gpu, case))
    assert (outcome.state, outcome.detail) == ("passed", "")


def test_an_estimate_over_its_ceiling_fails():
    row = next(each for each in estimates.ROWS if "16 bits, 1 row" in each.title)
    found = estimates.figures("bmg", row)
    assert estimates.over_ceilings(found) == [] and found.low_load < found.load
    assert "estimate of load" in estimates.over_ceilings(found._replace(load=found.load * 1.1))[0]


def test_the_interpreter_is_no_backend_that_stays():
    with executing.executing_as("bmg"):
        assert selection.BACKENDS["sycl"].limits(torch.device("cpu")).name == "Arc B580"
    assert selection.BACKENDS["sycl"] is selection.SYCL and list(selection.BACKENDS) == ["sycl", "triton", "torch"]
