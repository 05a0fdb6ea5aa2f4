"""What the two kernel backends share: arrange the tensors, plan, compile, and list the actions."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, Generic

import torch

from .._core.errors import NoFloat64
from .._core.layout import Layouts, Tensors
from .._core.matrices import GemmTask
from .._core.problem import Problem
from .._core.program import Action, Allocate, Compute, Copy, Explanation, Fill, Launch, Program, Ref, renamed
from .._core.rows import NormTask, terms_name
from .._core.weights import WeightTask
from .._schema.operands import DESTINATIONS
from .plan import Call, Limits, Plan, Planner, Settings
from .tuned import Task, TunedBackend, arrange


class KernelBackend(TunedBackend, Generic[Limits, Call]):
    norm_planner: Planner[NormTask, Limits, Call]
    gemm_planner: Planner[GemmTask, Limits, Call]

    @staticmethod
    @abstractmethod
    def plan_dequantising(task: WeightTask, limits: Limits) -> Plan[Call]:
        """Plans the dequantising of one weight, which has no settings."""

    @abstractmethod
    def limits(self, device: torch.device) -> Limits:
        """Returns what the planners know of the device."""

    @abstractmethod
    def compile(self, call: Call, layouts: Layouts, device: torch.device) -> Launch:
        """Raises Unsupported if the kernel does not build."""

    def device_name(self, device: torch.device) -> str:
        return self.limits(device).name

    def has_float64(self, device: torch.device) -> bool:
        return self.limits(device).float64

    def _planner(self, task: NormTask | GemmTask) -> Planner[Any, Limits, Call]:
        return self.gemm_planner if isinstance(task, GemmTask) else self.norm_planner

    def candidates(self, task: NormTask | GemmTask, device: torch.device) -> list[dict[str, int]]:
        return self._planner(task).candidates(task, self.limits(device))

    def completed(self, task: NormTask | GemmTask, device: torch.device, settings: Settings) -> dict[str, int]:
        return self._planner(task).completed(task, self.limits(device), settings)

    def plan(self, task: Task, limits: Limits, settings: Settings | None = None) -> Plan[Call]:
        """Plans a task for any device, present or not."""
        if isinstance(task, WeightTask):
            return self.plan_dequantising(task, limits)
        if isinstance(task, NormTask) and task.real == torch.float64 and not limits.float64:
            raise NoFloat64(f"{limits.name} has no float64; use float32, bfloat16 or float16")
        return self._planner(task).plan(task, limits, settings or {})

    def program_with(self, problem: Problem, settings: Settings) -> Program:
        return self.program_within(self.limits(problem.device), problem, settings)

    def program_within(self, limits: Limits, problem: Problem, settings: Settings) -> Program:
        task = arrange(problem)
        if isinstance(task, NormTask) and task.width * task.groups == 0:
            return Program(problem, Explanation(self.name, "none", ""), tuple(_with_no_elements(problem)))
        plan = self.plan(task, limits, settings)
        # Compiled even for no rows, so that the choice of backend never depends on the row count.
        launches = [self.compile(call, task.layouts | plan.scratch, problem.device) for call in plan.calls]
        empty = isinstance(task, NormTask) and task.rows == 0
        actions = _with_no_elements(problem) if empty else _actions(problem, task.layouts, plan.scratch, launches)
        kernels = " + ".join(launch.kernel.name for launch in launches)
        return Program(problem, Explanation(self.name, kernels, ""), tuple(actions), fused=isinstance(task, GemmTask))


def _with_no_elements(problem: Problem) -> Iterator[Action]:
    """Yields the actions for an empty input, whose summed gradients and amax are zero, and whose scales are one."""
    for name, layout in problem.results.items():
        yield Allocate(Ref(name), layout)
        yield Fill(Ref(name), 1 if name == "row_scale" else 0)


def _actions(problem: Problem, seen: Layouts, scratch: Layouts, launches: list[Launch]) -> Iterator[Action]:
    """Yields a program's actions. `seen` has the layouts that were planned for; a tensor with a new one is copied."""
    copies = {name: f"{name}_copy" for name, layout in problem.given.items() if seen[name] is not layout}
    fresh = {**{copy: seen[name] for name, copy in copies.items()}, **problem.results, **scratch}
    yield from (Allocate(Ref(name), layout) for name, layout in fresh.items())
    yield from (Copy(Ref(copy), Ref(name)) for name, copy in copies.items() if name not in DESTINATIONS)
    if "amax" in problem.results:
        yield Fill(Ref("amax"), 0)
    yield from (renamed(launch, copies) for launch in launches)
    yield from (Copy(Ref(name), Ref(copy)) for name, copy in copies.items() if name in DESTINATIONS)
    for name in problem.results:
        if terms_name(name) in scratch:
            yield Compute(_sum_terms, (), {"terms": Ref(terms_name(name)), "total": Ref(name)}, {})


def _sum_terms(tensors: Tensors) -> Tensors:
    tensors["total"].copy_(tensors["terms"].sum_to_size(tensors["total"].shape))
    return {}
