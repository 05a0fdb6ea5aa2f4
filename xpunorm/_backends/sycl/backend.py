"""The `sycl` backend."""

import os
import struct
import threading
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from ..._build import paths, toolchain
from ..._spec import Layout, Problem
from ..base import Run, Tensors, Unsupported
from ..kernel_backend import KernelBackend, Task
from ..plan import Plan
from . import cuda, plan_gemm, plan_norm, queues
from .limits import Limits
from .runtime import GroupTooLarge, Runtime
from .step import Step

_MAX_GROUPS = 2**31 - 1


def _open(device: torch.device) -> Runtime:
    if reason := toolchain.unsupported_host():
        raise Unsupported(reason)
    if paths.find_built(paths.STAMP) is None:
        raise Unsupported("its kernels are not built, or are older than their sources; run `xpunorm build`")
    if device.type == "cpu":
        return queues.open_cpu()
    if device.type == "xpu":
        return queues.open_xpu(device.index or 0)
    if device.type == "cuda":
        return cuda.CudaRuntime(device.index or 0)
    raise Unsupported(f"it runs on xpu, cpu and cuda devices, not {device.type}")


class SyclBackend(KernelBackend[Step]):
    name = "sycl"
    norm_planner, gemm_planner = plan_norm, plan_gemm

    def __init__(self) -> None:
        self.runtimes: dict[torch.device, Runtime | str] = {}  # or why there is none
        self._opening = threading.Lock()
        self._forked = False
        self._retry = threading.local()

    def after_fork(self) -> None:
        """The runtime's worker threads are gone in a child, and a launch would wait for them for ever."""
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
        limits = self.runtime(device).limits
        return replace(limits, max_group=most) if (most := getattr(self._retry, "max_group", 0)) else limits

    def plan(self, task: Task, limits: Limits, config: Any = None) -> Plan[Step]:
        plan = super().plan(task, limits, config)
        if (groups := max(step.groups for step in plan.steps)) > _MAX_GROUPS:
            raise Unsupported(f"a launch has at most {_MAX_GROUPS} work-groups, and this needs {groups}")
        return plan

    def prepare_with(self, problem: Problem, settings: Mapping[str, int]) -> tuple[str, Run]:
        """A kernel's own limit is known only once it is built, so plan again under it if need be."""
        try:
            return super().prepare_with(problem, settings)
        except GroupTooLarge as refusal:
            if refusal.most >= self.limits(problem.device).max_group:
                raise
            self._retry.max_group = refusal.most
        try:
            return self.prepare_with(problem, {})
        finally:
            self._retry.max_group = 0

    def bind(self, step: Step, layouts: Mapping[str, Layout], index: Mapping[str, int], device: torch.device) -> Run:
        submit, slots = self.runtime(device).bind(step), step.pointer_slots()
        # Padding bytes are zero, so an absent operand gets a null pointer.
        pack = struct.Struct("<" + "".join("Q" if slot in layouts else "8x" for slot in slots)).pack
        present = [index[slot] for slot in slots if slot is not None and slot in layouts]
        scalars = step.scalar_bytes()

        def launch(tensors: Tensors) -> None:
            submit(pack(*[tensors[at].data_ptr() for at in present]) + scalars)

        return launch


BACKEND = SyclBackend()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=BACKEND.after_fork)
