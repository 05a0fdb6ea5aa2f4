"""The `triton` backend."""

import os

import torch

from ..._core.errors import Unsupported
from ..._core.layout import Layouts
from ..._core.matrices import GemmTask
from ..._core.program import Launch
from ..kernel_backend import KernelBackend
from . import gemm_calls, plan_gemm, plan_norm
from .kernel_call import KernelCall, Limits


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


class TritonBackend(KernelBackend[Limits, KernelCall]):
    name = "triton"
    norm_planner, gemm_planner = plan_norm.PLANNER, plan_gemm.PLANNER
    plan_dequantising = staticmethod(gemm_calls.dequantising)

    def __init__(self) -> None:
        self._devices: dict[torch.device, Limits | str] = {}  # a string says why a device has none

    def unavailable(self, device: torch.device) -> str | None:
        if device not in self._devices:
            try:
                self._devices[device] = _open(device)
            except Unsupported as refusal:
                self._devices[device] = str(refusal)
        return found if isinstance(found := self._devices[device], str) else None

    def limits(self, device: torch.device) -> Limits:
        self.unavailable(device)
        if isinstance(found := self._devices[device], str):
            raise Unsupported(found)
        return found

    def fuses_by_rule(self, task: GemmTask, device: torch.device) -> bool:
        return plan_gemm.fuses_by_rule(task, self.limits(device))

    def compile(self, call: KernelCall, layouts: Layouts, device: torch.device) -> Launch:
        from . import launch  # which imports Triton

        return launch.interpreted(call, layouts) if device.type == "cpu" else launch.compiled(call, layouts, device)


BACKEND = TritonBackend()
