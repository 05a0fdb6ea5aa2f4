"""What the two kernel backends share: arrange, configure, plan, bind, and the run that results."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from typing import Any, Generic

import torch

from .._spec import SLOTS, Layout, Problem
from .._tuning import table
from . import matrices, rows
from .base import Backend, Run, Tensors, Unsupported
from .matrices import GemmTask
from .plan import BadConfig, Plan, Step
from .rows import NormTask

Task = NormTask | GemmTask
_WRITTEN_IN_PLACE = ("out", "residual_out")
_empty, _empty_like = torch.empty, torch.empty_like

# Every result and temporary comes from here. The harness swaps it for one that adds canaries.
allocate: Callable[..., torch.Tensor] = _empty


def arrange(problem: Problem) -> Task:
    return rows.arrange(problem) if problem.stage in rows.STRIDED_SLOTS else matrices.arrange(problem)


def tuning_key(backend: "KernelBackend[Any]", task: Task, device: torch.device) -> table.Key:
    """A standalone norm's key has no row count, so no table can make its bits depend on one."""
    common = (backend.device_name(device), backend.name)
    dtype = table.dtype_name(task.dtype)
    if isinstance(task, NormTask):
        return table.Key(*common, task.op, task.stage, dtype, task.width)
    return table.Key(*common, task.stage, "forward", dtype, task.k, sum(task.ns), task.m * task.batch)


class KernelBackend(Backend, Generic[Step]):
    # Modules with `default_config`, `candidates` and `plan`, each a pure function of a task and limits.
    norm_planner: Any
    gemm_planner: Any

    @abstractmethod
    def limits(self, device: torch.device) -> Any:
        """What the planners know of the device."""

    @abstractmethod
    def bind(self, step: Step, layouts: Mapping[str, Layout], index: Mapping[str, int], device: torch.device) -> Run:
        """Compiles the step. The function returned launches it on the tensors at `index`."""

    def _planner(self, task: Task) -> Any:
        return self.norm_planner if isinstance(task, NormTask) else self.gemm_planner

    def device_name(self, device: torch.device) -> str:
        """As tuning files spell it."""
        return str(self.limits(device).name)

    def default_config(self, task: Task, device: torch.device) -> Any:
        """A frozen dataclass of ints."""
        return self._planner(task).default_config(task, self.limits(device))

    def candidates(self, task: Task, device: torch.device) -> list[Any]:
        """Configurations for the tuner to try."""
        return list(self._planner(task).candidates(task, self.limits(device)))

    def plan(self, task: Task, limits: Any, config: Any = None) -> Plan[Step]:
        """For any device, present or not. Raises BadConfig if `config` is impossible."""
        if isinstance(task, NormTask) and task.real == torch.float64 and not limits.float64:
            raise Unsupported(f"{limits.name} has no float64; use float32, bfloat16 or float16")
        planner = self._planner(task)
        plan: Plan[Step] = planner.plan(task, config or planner.default_config(task, limits), limits)
        return plan

    def prepare(self, problem: Problem) -> tuple[str, Run]:
        task = arrange(problem)
        # Only the 16-byte kernels are tuned; an entry does not describe the general ones.
        tuned = isinstance(task, GemmTask) or task.vector > 1
        entry = table.lookup(tuning_key(self, task, problem.device)) if tuned else None
        if entry is None or entry.config is None:
            return self.prepare_with(problem, {})
        try:
            return self.prepare_with(problem, entry.config)
        except (BadConfig, Unsupported) as error:
            default = self.prepare_with(problem, {})  # if this fails too, the entry is not to blame
            # A shipped entry was measured on one variant of the op, and may not suit this one.
            if entry.shipped:
                return default
            raise table.TuningError(f"{entry.origin}: {error}") from None

    def prepare_with(self, problem: Problem, settings: Mapping[str, int]) -> tuple[str, Run]:
        """`settings` replace fields of the default configuration."""
        task, device = arrange(problem), problem.device
        if isinstance(task, NormTask) and task.width * task.groups == 0:
            return "none", _run_nothing(problem)
        config = self.default_config(task, device)
        known = [field.name for field in fields(config)]
        if unknown := [name for name in settings if name not in known]:
            raise BadConfig(f"config has no setting {unknown[0]!r}; the settings here are {', '.join(known)}")
        plan = self.plan(task, self.limits(device), replace(config, **settings))
        index = {slot: at for at, slot in enumerate((*SLOTS[problem.stage], *plan.scratch))}
        launches = [self.bind(step, task.layouts | plan.scratch, index, device) for step in plan.steps]
        name = " + ".join(map(str, plan.steps))
        # Planned and compiled all the same, so that the choice of backend never depends on the rows.
        if task.empty:
            return name, _run_nothing(problem)
        return name, _runner(problem, task, plan.scratch, index, launches)


def _run_nothing(problem: Problem) -> Run:
    """With no elements, parameter gradients and amax are zero, and scales are one."""
    slots = SLOTS[problem.stage]

    def run(tensors: Tensors) -> None:
        for slot, layout in problem.results.items():
            fill = 1 if slot == "row_scale" else 0
            tensors[slots.index(slot)] = torch.full(layout.shape, fill, dtype=layout.dtype, device=layout.device)

    return run


def _runner(
    problem: Problem, task: Task, scratch: dict[str, Layout], index: dict[str, int], launches: list[Run]
) -> Run:
    device = problem.device
    # empty_like takes half the time of empty, so a result is modelled on a given tensor where it can be.
    models = {task.layouts[slot][:3]: index[slot] for slot in reversed(problem.given)}
    fresh = [
        (index[slot], models.get(layout[:3]), layout.shape, layout.dtype)
        for slot, layout in (problem.results | scratch).items()
    ]
    padding = [None] * len(scratch)
    amax = index["amax"] if "amax" in problem.results else None

    def run(tensors: Tensors) -> None:
        tensors += padding
        for at, model, shape, dtype in fresh:
            if model is not None and allocate is _empty:
                tensors[at] = _empty_like(tensors[model])
            else:
                tensors[at] = allocate(shape, dtype=dtype, device=device)
        if amax is not None:
            tensors[amax].zero_()
        for launch in launches:
            launch(tensors)

    copied = [slot for slot, layout in problem.given.items() if task.layouts[slot] != layout]

    def run_on_copies(tensors: Tensors) -> None:
        originals = {slot: tensors[index[slot]] for slot in copied}
        for slot, tensor in originals.items():
            tensors[index[slot]] = allocate(tensor.shape, dtype=tensor.dtype, device=device)
            if slot not in _WRITTEN_IN_PLACE:
                tensors[index[slot]].copy_(tensor.detach())
        run(tensors)
        for slot, tensor in originals.items():
            if slot in _WRITTEN_IN_PLACE:
                tensor.copy_(tensors[index[slot]])
            tensors[index[slot]] = tensor

    return run_on_copies if copied else run
