"""The machine-code audit can fail."""

from dataclasses import replace

import pytest
import torch

from tools import isa, ocloc, problems
from tools.gpus import GPUS
from xpunorm import testing
from xpunorm._backends import kernel_backend
from xpunorm._backends.sycl import backend as sycl
from xpunorm._backends.sycl.plan_norm import NormConfig
from xpunorm._build.toolchain import BuildError

BMG = GPUS["bmg"]


@pytest.fixture
def faults(sycl_cpu):
    try:
        ocloc.command()
    except BuildError as reason:
        pytest.skip(str(reason))
    return lambda step: " ".join(isa.faults(step, step.image(), ocloc.compile_image(step.image(), "bmg"), BMG))


def backward_step(config=None, width=4096):
    operands = dict.fromkeys(("weight", "bias", "input_bias", "residual"))
    problem = problems.problems_of([testing.Case("add_layer_norm", (2, width), torch.bfloat16, operands)])[1]
    return sycl.BACKEND.plan(kernel_backend.arrange(problem), BMG, config).steps[0]


def test_a_kernel_that_is_made_to_spill_fails(faults):
    assert faults(backward_step()) == ""
    assert "spills" in faults(backward_step(NormConfig(vectors=4, lanes=128, rows=1, resident=1)))


def test_narrow_accesses_fail_where_the_plan_promises_wide_ones(faults):
    assert "bytes at most" in faults(replace(backward_step(width=4095), access_bytes=16))
