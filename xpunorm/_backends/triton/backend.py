"""The `triton` backend."""

import os
from collections.abc import Mapping
from typing import Any

import torch

from ..._spec import Layout
from ..base import Run, Unsupported
from ..kernel_backend import KernelBackend, Task
from ..plan import Plan
from ..rows import NormTask
from . import plan_gemm, plan_norm
from .step import Limits, Step


def _open(device: torch.device) -> Limits:
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if device.type not in ("cpu", "cuda", "xpu"):
        raise Unsupported(f"it runs on xpu, cuda and cpu devices, not {device.type}")
    if interpreted != (device.type == "cpu"):
        raise Unsupported("TRITON_INTERPRET=1 runs it on the CPU, and only there; set or unset that before starting")
    try:
        from . import launch
    except ImportError as error:
        raise Unsupported(f"Triton did not import ({error}); torch's GPU builds install the right one") from None
    try:
        return launch.device_limits(device)
    except Exception as error:
        raise Unsupported(f"Triton cannot use this device: {error}") from None


def _planner(task: Task) -> Any:
    return plan_norm if isinstance(task, NormTask) else plan_gemm


def make_plan(task: Task, config: Any, limits: Limits) -> Plan[Step]:
    """The plan for any device, present or not."""
    if isinstance(task, NormTask) and task.real == torch.float64 and not limits.float64:
        raise Unsupported(f"{limits.name} has no float64; use float32, bfloat16 or float16")
    return _planner(task).plan(task, config or _planner(task).default_config(task, limits), limits)


class TritonBackend(KernelBackend[Step]):
    name = "triton"

    def __init__(self) -> None:
        self._devices: dict[torch.device, Limits | str] = {}  # or why there are none

    def unavailable(self, device: torch.device) -> str | None:
        if device not in self._devices:
            try:
                self._devices[device] = _open(device)
            except Unsupported as refusal:
                self._devices[device] = str(refusal)
        return found if isinstance(found := self._devices[device], str) else None

    def _limits(self, device: torch.device) -> Limits:
        self.unavailable(device)
        if isinstance(found := self._devices[device], str):
            raise Unsupported(found)
        return found

    def device_name(self, device: torch.device) -> str:
        return self._limits(device).name

    def default_config(self, task: Task, device: torch.device) -> Any:
        return _planner(task).default_config(task, self._limits(device))

    def candidates(self, task: Task, device: torch.device) -> list[Any]:
        return list(_planner(task).candidates(task, self._limits(device)))

    def plan(self, task: Task, config: Any, device: torch.device) -> Plan[Step]:
        return make_plan(task, config, self._limits(device))

    def bind(self, step: Step, layouts: Mapping[str, Layout], index: Mapping[str, int], device: torch.device) -> Run:
        from . import launch

        return launch.bind(step, layouts, index, device)


BACKEND = TritonBackend()
