"""Both sides of every width at which a planner changes its mind. The widths are found, not listed."""

import itertools
from dataclasses import replace

import pytest
import torch

from tools import problems
from xpunorm import testing
from xpunorm._backends.tuned import arrange
from xpunorm._runtime import selection

WIDEST = 2**16 + 8


def case_of(width):
    return testing.Case("rms_norm", (3, width), torch.bfloat16, {"weight": None})


def thresholds(backend, device, stage, vector):
    task = arrange(problems.problems_of([case_of(8)])[stage])

    def choice(width):
        sized = replace(task, width=width, vector=vector)
        calls = backend.plan(sized, backend.limits(device)).calls
        rows = calls[0].constants["slots"] if backend.name == "sycl" else calls[0].flat_values["ROWS"]
        # A SYCL kernel's choice among vector counts swings back and forth, so each is taken once.
        return str(calls[0]), len(calls), rows > 1

    widths = (
        range(8, WIDEST, 8)
        if vector > 1
        else [width for width in range(3, WIDEST, 2) if width < 300 or width % 16 in (1, 15)]
    )
    choices = {width: choice(width) for width in widths}
    changes = {
        choices[above]: (below, above)
        for below, above in reversed(list(itertools.pairwise(widths)))
        if choices[below] != choices[above]
    }
    return sorted({width for pair in changes.values() for width in pair})


@pytest.mark.parametrize("vector", [8, 1])
def test_both_sides_of_every_threshold(kernels, device, vector):
    backend, place = selection.BACKENDS[kernels], selection.indexed(device)
    widths = sorted({width for stage in (0, 1) for width in thresholds(backend, place, stage, vector)})
    assert widths
    for width in widths:
        testing.check(case_of(width), kernels, device)
