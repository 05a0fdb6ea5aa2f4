"""Compiles a step and launches it. This is where Triton is first imported."""

import importlib
from collections.abc import Callable, Mapping
from functools import partial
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
        return Limits("Triton interpreter", "cpu", 2, 32, 2**17, descriptors=True)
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
    arch = target.arch if target.backend == "cuda" else 0
    sizes = (properties.multi_processor_count, 1024 // target.warp_size, shared)
    # Later GPUs have descriptors too, but some of their drivers encode those of small strided tensors wrongly.
    return Limits(properties.name, target.backend, *sizes, native_fp8=arch >= 90, descriptors=arch == 90)


def _arguments(step: Step, layouts: Mapping[str, Layout]) -> tuple[Any, list[str | None], list[Any]]:
    """The kernel, the slot of each pointer, and the values that follow the pointers."""
    kernel = getattr(importlib.import_module(f".kernels.{step.module}", __package__), step.kernel)
    slots = [step.slots.get(name) for name in kernel.arg_names if name not in step.values]
    values = [step.values[name] for name in kernel.arg_names[len(slots) :]]
    values = [getattr(tl, str(v).removeprefix("torch.")) if isinstance(v, torch.dtype) else v for v in values]
    return kernel, [slot if slot in layouts else None for slot in slots], values


def _describers(step: Step, kernel: Any) -> dict[int, Callable[[Any], Any]]:
    """For each parameter that is a tensor descriptor, by position: what makes one of a tensor."""
    if not step.descriptors:
        return {}
    from triton.tools.tensor_descriptor import TensorDescriptor  # which Triton-XPU 3.3 lacks

    return {
        kernel.arg_names.index(name): partial(TensorDescriptor, **d._asdict()) for name, d in step.descriptors.items()
    }


def _described(pointers: list[Any], describers: dict[int, Callable[[Any], Any]]) -> list[Any]:
    return [describers[place](each) if place in describers else each for place, each in enumerate(pointers)]


def compile_step(step: Step, layouts: Mapping[str, Layout]) -> Any:
    """For the target of Triton's active driver."""
    kernel, slots, values = _arguments(step, layouts)
    # Slices of odd-width rows start anywhere. All must get one kernel, or their sums differ in order.
    unaligned = step.values.get("ALIGN") == 1
    pointers = _described([slot and _Pointer(layouts[slot], unaligned) for slot in slots], _describers(step, kernel))
    # Left to itself, the compiler fuses a square into the first addition between threads. Their copies of the
    # sum then differ in the last bit, and race where they are written to one address. Kernels call `fma` instead.
    options = {"num_warps": step.warps, "num_stages": step.stages, "enable_fp_fusion": False}
    return kernel.warmup(*pointers, *values, grid=(1,), **options)


def bind(step: Step, layouts: Mapping[str, Layout], index: Mapping[str, int], device: torch.device) -> Run:
    kernel, slots, values = _arguments(step, layouts)
    positions = [None if slot is None else index[slot] for slot in slots]
    describers = _describers(step, kernel)

    def interpret(tensors: Tensors) -> None:
        import numpy  # which the interpreter computes with, and nothing else needs

        pointers = [None if at is None else tensors[at].detach() for at in positions]
        pointers = [t.view(torch.uint8) if t is not None and t.itemsize == 1 else t for t in pointers]
        with numpy.errstate(all="ignore"):
            kernel[(step.programs,)](*_described(pointers, describers), *values)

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
    present = [
        (first + place, at, describers.get(place, torch.Tensor.data_ptr))
        for place, at in enumerate(positions)
        if at is not None
    ]

    def launch(tensors: Tensors) -> None:
        filled = arguments.copy()
        for place, at, convert in present:
            filled[place] = convert(tensors[at])
        if (alone or current_device() == number) and not describers:
            run(programs, 1, 1, raw_stream(number), *filled)
        else:
            with module.device(number):
                if describers:  # encoding one needs a context, which a new thread gets from any call of the runtime
                    module.is_current_stream_capturing()
                run(programs, 1, 1, raw_stream(number), *filled)

    return launch
