"""The `sycl` backend."""

import os
import struct
import threading
from dataclasses import replace

import torch

from ..._build import paths, toolchain
from ..._core.direct import Direct, Field
from ..._core.errors import BadConfig, OverKernelLimit, Unsupported
from ..._core.layout import Layouts
from ..._core.matrices import GemmTask
from ..._core.problem import Problem
from ..._core.program import Kernel, Launch, Program
from ..._schema import abi
from ..kernel_backend import KernelBackend
from ..plan import Plan, Settings
from ..tuned import Task
from . import cuda, gemm_calls, libsycl, plan_gemm, plan_norm, queues
from .kernel_call import KernelCall
from .limits import Limits
from .runtime import Runtime

_MAX_GROUPS = 2**31 - 1


def _open(device: torch.device) -> Runtime:
    if reason := toolchain.unsupported_host():
        raise Unsupported(reason)
    if not paths.is_built():
        raise Unsupported(f"its kernels are not built, or are older than their sources; {toolchain.HOW_TO_BUILD}")
    if device.type == "cpu":
        return queues.open_cpu()
    if device.type == "xpu":
        return queues.open_xpu(device.index or 0)
    if device.type == "cuda":
        return cuda.CudaRuntime(device.index or 0)
    raise Unsupported(f"it runs on xpu, cpu and cuda devices, not {device.type}")


class SyclBackend(KernelBackend[Limits, KernelCall]):
    name = "sycl"
    norm_planner, gemm_planner = plan_norm.PLANNER, plan_gemm.PLANNER
    plan_dequantising = staticmethod(gemm_calls.dequantising)

    def __init__(self) -> None:
        self.runtimes: dict[torch.device, Runtime | str] = {}  # a string says why a device has none
        self._opening = threading.Lock()
        self._forked = False

    def after_fork(self) -> None:
        """Turns the backend off in a child, which has lost the runtime's threads, and would wait for them for ever."""
        self._forked = (
            self._forked or self._opening.locked() or any(isinstance(r, Runtime) for r in self.runtimes.values())
        )
        self._opening = threading.Lock()

    def runtime(self, device: torch.device) -> Runtime:
        if self._forked:
            raise Unsupported("this process was forked from one that had used it; start processes with 'spawn'")
        with self._opening:
            if device not in self.runtimes:
                try:
                    self.runtimes[device] = _open(device)
                except Unsupported as refusal:
                    self.runtimes[device] = str(refusal)
        if isinstance(found := self.runtimes[device], str):
            raise Unsupported(found)
        return found

    def unavailable(self, device: torch.device) -> str | None:
        try:
            self.runtime(device)
        except Unsupported as refusal:
            return str(refusal)
        return None

    def limits(self, device: torch.device) -> Limits:
        return self.runtime(device).limits

    def fuses_by_rule(self, task: GemmTask, device: torch.device) -> bool:
        return plan_gemm.fuses_by_rule(task, self.limits(device))

    def plan(self, task: Task, limits: Limits, settings: Settings | None = None) -> Plan[KernelCall]:
        plan = super().plan(task, limits, settings)
        for call in plan.calls:
            if call.groups > _MAX_GROUPS:
                raise Unsupported(f"a launch has at most {_MAX_GROUPS} work-groups, and this needs {call.groups}")
        return plan

    def program_within(self, limits: Limits, problem: Problem, settings: Settings) -> Program:
        """Makes the program. A kernel's own limit is known only once it is built, so this may plan again under it."""
        try:
            return super().program_within(limits, problem, settings)
        except OverKernelLimit as refusal:
            if refusal.most >= limits.max_group:
                raise
            try:
                return self.program_within(replace(limits, max_group=refusal.most), problem, settings)
            except BadConfig:  # the settings themselves ask for the larger group
                raise refusal from None

    def compile(self, call: KernelCall, layouts: Layouts, device: torch.device) -> Launch:
        block, arguments = call.block(layouts)
        runtime = self.runtime(device)
        kernel = Kernel(str(call), str(call.variant), block, runtime.bind(call, struct.Struct(block).pack))
        given = [each for each in abi.fields(call.kernel.args) if each.name in arguments]
        fields = tuple(Field(offset, code, arguments[name]) for name, offset, code, _ in given)
        return Launch(kernel, call.groups, arguments, Direct(runtime.target(call), struct.calcsize(block), fields))


BACKEND = SyclBackend()
libsycl.expose_cpu_device_before_torch_looks()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=BACKEND.after_fork)
