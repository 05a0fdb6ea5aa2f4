"""Every kind of problem that reaches a planner, found by calling the harness's cases with no backend."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from unittest import mock

import torch

from xpunorm import functional, testing
from xpunorm._backends.plan import Settings
from xpunorm._backends.sycl.backend import BACKEND as SYCL
from xpunorm._backends.sycl.limits import Limits
from xpunorm._backends.tuned import Task, arrange
from xpunorm._core.errors import BadConfig, Unsupported
from xpunorm._core.matrices import GemmTask
from xpunorm._core.problem import Problem
from xpunorm._core.program import Action, Allocate, Explanation, Fill, Program, Ref
from xpunorm._core.rows import NormTask
from xpunorm._core.sizes import concrete
from xpunorm._runtime import cache as programs
from xpunorm._runtime import selection
from xpunorm.testing._case import Case, arguments, make_tensors
from xpunorm.testing._check import name_results

# Between them, these make a planner pick every vector count and every team size that it has.
WIDTHS = (35, 64, 192, 384, 1024, 1035, 3072, 4096, 8192, 16384, 40000)
_HEADS = (12, 40, 300)
_LIGHT_OPERANDS = {"input", "source", "stats", "cos", "sin", "out", "grad_out", "grad_input", "row_scale", "amax"}


def call(case: Case, backend: str, device: torch.device) -> None:
    """Runs the case's forward and backward, with no check of their results."""
    results = getattr(functional, case.op)(**arguments(case, make_tensors(case, device, torch.empty)), backend=backend)
    if case.differentiable:
        results = list(name_results(case, results).values())
        torch.autograd.backward(results, [torch.ones_like(each) for each in results])


def problems_of(cases: Iterable[Case]) -> list[Problem]:
    found: list[Problem] = []

    def note(problem: Problem, *_: object, **__: object) -> Program:
        found.append(concrete(problem))
        actions: list[Action] = []
        for name, layout in problem.results.items():
            actions += [Allocate(Ref(name), layout), Fill(Ref(name), 0)]
        return Program(problem, Explanation("none", "none", "none"), tuple(actions))

    with mock.patch.object(selection, "program", note):
        for case in cases:
            programs.forget()  # these programs have no guards, and would serve the next case too
            if 0 not in case.shape and case.layout != "far":
                call(case, "torch", torch.device("cpu"))
    programs.forget()
    return found


def at_every_width(case: Case) -> Iterator[Case]:
    """Yields the case, and then the same call on a few rows of each of `WIDTHS`."""
    yield case
    if case.kind.rotary:  # a head keeps its size, and a row grows only where it spans them all
        for heads in _HEADS if case.options.get("norm") == "all_heads" and not case.k_heads else ():
            yield replace(case, shape=(*case.shape[:-2], heads, case.shape[-1]))
    elif not case.outputs and case.dims == 1 and case.shape[-1]:
        groups = 2 if "group_size" in case.options else 1
        for width in WIDTHS:
            options = case.options | {"group_size": width} if groups > 1 else case.options
            yield replace(case, shape=(*(min(size, 2) for size in case.shape[:-1]), groups * width), options=options)


def _settings_to_try(task: Task, limits: Limits) -> Iterator[Settings]:
    """Yields the default, then the tuner's candidates, and then what only a hand-written tuning entry asks for."""
    yield {}
    if isinstance(task, GemmTask):
        yield from SYCL.gemm_planner.candidates(task, limits)
    elif isinstance(task, NormTask):
        yield from SYCL.norm_planner.candidates(task, limits)
        is_light = task.layouts.keys() <= _LIGHT_OPERANDS  # with more, most of these would spill
        yield from ({"vectors": vectors} for vectors in range(5) if is_light)


def settings_by_image(problem: Problem, limits: Limits) -> dict[str, Settings]:
    """Returns each image that some settings make this problem launch, with the first settings that do."""
    found: dict[str, Settings] = {}
    with contextlib.suppress(Unsupported):
        for settings in _settings_to_try(task := arrange(problem), limits):
            with contextlib.suppress(BadConfig):
                found = {call.kernel.name: settings for call in SYCL.plan(task, limits, settings).calls} | found
    return found


@cache
def all_problems() -> list[Problem]:
    return problems_of(each for case in testing.cases() for each in at_every_width(case))
