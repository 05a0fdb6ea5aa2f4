"""The PTX that an H100 would be given, assembled without one."""

import subprocess

import pytest
import torch

from tools import problems
from tools.gpus import H100
from xpunorm import testing
from xpunorm._backends.sycl import backend as sycl
from xpunorm._backends.tuned import arrange
from xpunorm._bench import suites, workload
from xpunorm._build.catalog import KERNELS, PTX
from xpunorm._runtime import observe


def fullest_calls():
    """For each image that the harness's cases reach, the call that turns on the most constants."""
    tasks = map(arrange, problems.problems_of(testing.cases()))
    calls = [call for task in tasks for call in sycl.BACKEND.plan(task, H100).calls]
    return {call.kernel: call for call in sorted(calls, key=lambda call: len(call.variant[1]))}


@pytest.fixture
def assemble(sycl_cpu, tmp_path):
    """Gives what the assembler says of a call's image."""
    if "nvidia" not in pytest.importorskip("triton.backends").backends:
        pytest.skip("this Triton brings no ptxas")
    ptxas = pytest.importorskip("triton.knobs").nvidia.ptxas.path

    def run(call):
        image = tmp_path / call.kernel.file(PTX)
        image.write_bytes(call.image())
        assert f".maxntid {call.group_size}," in image.read_text()
        done = subprocess.run([ptxas, "-v", "-arch=sm_90", image], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stderr

    return run


def test_the_images_assemble_with_their_constants_fixed(assemble):
    calls = fullest_calls()
    assert {kernel.header for kernel in calls} == {kernel.header for kernel in KERNELS if PTX in kernel.targets}
    for kernel, call in calls.items():
        assert kernel.entry in assemble(call)


def test_the_steps_of_real_models_spill_no_registers(assemble):
    for work in (each._replace(rows=8) for each in suites.SUITES["steps"]):
        data = workload.make_data(work, torch.device("cpu"))[0]
        incoming = workload.incoming_gradients(work, data) if work.stage == "backward" else []
        with observe.recording() as recorded:
            workload.timed_part(work, workload.ours(work, backend="torch"), data, incoming)()
        call = sycl.BACKEND.plan(arrange(recorded[-1].problem), H100).calls[0]
        assert ", 0 bytes spill stores" in assemble(call), work


@pytest.mark.parametrize("width", [576, 1152, 5120, 5376, 8192])
def test_a_layer_norm_at_a_models_width_spills_no_registers(assemble, width):
    case = testing.Case("layer_norm", (4, width), torch.bfloat16, dict.fromkeys(("weight", "bias")))
    for problem in problems.problems_of([case]):
        assert ", 0 bytes spill stores" in assemble(sycl.BACKEND.plan(arrange(problem), H100).calls[0])
