"""Compiles a step and launches it. This is where Triton is first imported."""

import importlib
from collections.abc import Mapping
from typing import Any

import torch
import triton
import triton.language as tl

from ..._spec import QUANTISED_MAX, Layout
from ..base import Run, Tensors, Unsupported
from .step import Limits, Step


class _Pointer:
    """All that Triton asks of a tensor in order to compile. Quantised data goes in as bytes."""

    def __init__(self, layout: Layout, unaligned: bool) -> None:
        self.dtype = torch.uint8 if layout.dtype in QUANTISED_MAX else layout.dtype
        self._misalignment = 8 if unaligned else layout.misalignment

    def data_ptr(self) -> int:
        return self._misalignment

    def ptr_range(self) -> int:
        return 2**62  # so that ROCm does not assume 32-bit offsets


def device_limits(device: torch.device) -> Limits:
    if device.type == "cpu":
        return Limits("Triton interpreter", "cpu", 2, 32, 2**17)
    module = getattr(torch, device.type)
    properties = module.get_device_properties(device)
    with module.device(device):
        target = triton.runtime.driver.active.get_current_target()
        shared = triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]
    if target.backend != ("hip" if torch.version.hip else device.type):
        raise Unsupported(f"the installed Triton compiles for {target.backend}")
    if device.type == "xpu":
        warps = min(32, properties.max_work_group_size // 32)
        return Limits(properties.name, "xpu", properties.gpu_subslice_count, warps, shared, properties.has_fp64)
    fp8 = target.backend == "cuda" and target.arch >= 90
    return Limits(
        properties.name, target.backend, properties.multi_processor_count, 1024 // target.warp_size, shared, True, fp8
    )


def _arguments(step: Step, layouts: Mapping[str, Layout]) -> tuple[Any, list[str | None], list[Any]]:
    """The kernel, the slot of each pointer, and the values that follow the pointers."""
    kernel = getattr(importlib.import_module(f".kernels.{step.module}", __package__), step.kernel)
    slots = [step.slots.get(name) for name in kernel.arg_names if name not in step.values]
    values = [step.values[name] for name in kernel.arg_names[len(slots) :]]
    values = [getattr(tl, str(v).removeprefix("torch.")) if isinstance(v, torch.dtype) else v for v in values]
    return kernel, [slot if slot in layouts else None for slot in slots], values


def compile_step(step: Step, layouts: Mapping[str, Layout]) -> Any:
    """For the target of Triton's active driver."""
    kernel, slots, values = _arguments(step, layouts)
    # Slices of odd-width rows start anywhere. All must get one kernel, or their sums differ in order.
    unaligned = step.values.get("ALIGN") == 1
    pointers = [slot and _Pointer(layouts[slot], unaligned) for slot in slots]
    return kernel.warmup(*pointers, *values, grid=(1,), num_warps=step.warps, num_stages=step.stages)


def bind(step: Step, layouts: Mapping[str, Layout], index: Mapping[str, int], device: torch.device) -> Run:
    kernel, slots, values = _arguments(step, layouts)
    positions = [None if slot is None else index[slot] for slot in slots]

    def interpret(tensors: Tensors) -> None:
        import numpy  # which the interpreter computes with, and nothing else needs

        pointers = [None if at is None else tensors[at].detach() for at in positions]
        with numpy.errstate(all="ignore"):
            kernel[(step.programs,)](
                *[t.view(torch.uint8) if t is not None and t.itemsize == 1 else t for t in pointers], *values
            )

    if device.type == "cpu":
        return interpret

    module, number = getattr(torch, device.type), device.index
    try:
        with module.device(device):
            # Triton's own dispatch costs more than a launch, and the layouts have settled all it would ask.
            compiled = compile_step(step, layouts)
            run = compiled.run  # which loads it
    except Exception as error:
        raise Unsupported(f"building {step} failed: {type(error).__name__}: {error}") from error
    raw_stream = getattr(torch._C, f"_{device.type}_getCurrentRawStream")
    current_device = getattr(torch._C, f"_{device.type}_getDevice")
    alone = module.device_count() == 1

    # As Inductor calls it: the grid, the stream, the kernel, then no launch metadata and no hooks.
    programs, arguments = (
        step.programs,
        [compiled.function, compiled.packed_metadata, None, None, None, *positions, *values],
    )
    first = len(arguments) - len(values) - len(positions)
    present = [(first + place, at) for place, at in enumerate(positions) if at is not None]

    def launch(tensors: Tensors) -> None:
        filled = arguments.copy()
        for place, at in present:
            filled[place] = tensors[at].data_ptr()
        if alone or current_device() == number:
            run(programs, 1, 1, raw_stream(number), *filled)
        else:
            with module.device(number):
                run(programs, 1, 1, raw_stream(number), *filled)

    return launch
