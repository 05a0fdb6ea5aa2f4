"""The PTX that an H100 would be given, assembled without one."""

import subprocess

import pytest

from tools import problems
from tools.gpus import H100
from xpunorm import testing
from xpunorm._backends.sycl import backend as sycl
from xpunorm._backends.tuned import arrange
from xpunorm._build.catalog import KERNELS, PTX


def fullest_calls():
    """For each image that the harness's cases reach, the call that turns on the most constants."""
    tasks = map(arrange, problems.problems_of(testing.cases()))
    calls = [call for task in tasks for call in sycl.BACKEND.plan(task, H100).calls]
    return {call.kernel: call for call in sorted(calls, key=lambda call: len(call.variant[1]))}


def test_the_images_assemble_with_their_constants_fixed(sycl_cpu, tmp_path):
    if "nvidia" not in pytest.importorskip("triton.backends").backends:
        pytest.skip("this Triton brings no ptxas")
    ptxas = pytest.importorskip("triton.knobs").nvidia.ptxas.path
    calls = fullest_calls()
    assert {kernel.header for kernel in calls} == {kernel.header for kernel in KERNELS if PTX in kernel.targets}
    for kernel, call in calls.items():
        image = tmp_path / kernel.file(PTX)
        image.write_bytes(call.image())
        assert f".maxntid {call.group_size}," in image.read_text()
        done = subprocess.run([ptxas, "-arch=sm_90", image], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
