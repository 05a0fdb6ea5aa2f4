"""The machine-code audit can fail."""

from dataclasses import replace

import pytest
import torch

from tools import isa, ocloc, problems
from tools.gpus import GPUS
from xpunorm import testing
from xpunorm._backends.sycl import backend as sycl
from xpunorm._backends.tuned import arrange

BMG = GPUS["bmg"]


@pytest.fixture
def faults(sycl_cpu, intels_compiler):
    return lambda call: " ".join(isa.faults(call, call.image(), ocloc.compile_image(call.image(), "bmg"), BMG))


def backward_call(config=None, width=4096):
    operands = dict.fromkeys(("weight", "bias", "input_bias", "residual"))
    problem = problems.problems_of([testing.Case("add_layer_norm", (2, width), torch.bfloat16, operands)])[1]
    return sycl.BACKEND.plan(arrange(problem), BMG, config).calls[0]


def test_a_kernel_that_is_made_to_spill_fails(faults):
    assert faults(backward_call()) == ""
    assert "spills" in faults(backward_call({"vectors": 4, "lanes": 128, "rows": 1, "resident": 1}))


def test_narrow_accesses_fail_where_the_plan_promises_wide_ones(faults):
    assert "bytes at most" in faults(replace(backward_call(width=4095), access_bytes=16))
