"""Makes the `sycl` backend's calls on CPU tensors execute, in our interpreter, as an Intel GPU's machine code.

The planner, the images, the argument blocks and the geometry are the product's own.
"""

import contextlib
import functools
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch

from xpunorm._backends.sycl.backend import SyclBackend
from xpunorm._backends.sycl.kernel_call import KernelCall
from xpunorm._backends.sycl.limits import Limits
from xpunorm._core.layout import Layouts
from xpunorm._core.problem import Problem
from xpunorm._core.program import Address, Kernel, Launch, Program
from xpunorm._runtime import cache, selection

from . import disassembly, problems
from .gpus import GPUS
from .interpreter.control import Code
from .interpreter.counts import Counts
from .interpreter.errors import Fault
from .interpreter.launch import launch
from .interpreter.memory import Span


def span_of(tensor: torch.Tensor) -> Span:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return Span(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize)


@functools.lru_cache(maxsize=32)
def _code(image: bytes, gpu: str) -> Code:
    return Code(disassembly.of_image(image, gpu))


@dataclass
class Executed:
    """The launches so far. They are counted only while `counts` is a dict, since that takes time."""

    calls: list[KernelCall] = field(default_factory=list)
    counts: dict[str, Counts] | None = None  # by the kernel's name


class _InterpretedBackend(SyclBackend):
    def __init__(self, gpu: str, wanted_image: str | None) -> None:
        super().__init__()
        self._gpu, self._wanted_image, self.executed = gpu, wanted_image, Executed()

    def program(self, problem: Problem) -> Program:
        """Makes the program as if there were no tuning file, or one that leads to the wanted image."""
        settings = problems.settings_by_image(problem, GPUS[self._gpu]) if self._wanted_image else {}
        return self.program_with(problem, settings.get(self._wanted_image or "", {}))

    def unavailable(self, device: torch.device) -> str | None:
        return None if device.type == "cpu" else "the interpreter reads the host's memory"

    def limits(self, device: torch.device) -> Limits:
        return GPUS[self._gpu]

    def compile(self, call: KernelCall, layouts: Layouts, device: torch.device) -> Launch:
        block, arguments = call.block(layouts)
        # The launch is also handed the tensors themselves, so that it can hold each access to their bounds.
        tensors = tuple(value.tensor for value in arguments.values() if isinstance(value, Address))
        kernel = Kernel(str(call), str(call.variant), block, functools.partial(self._execute, call, block))
        return Launch(kernel, call.groups, {"tensors": tensors, **arguments})

    def _execute(self, call: KernelCall, block: str, groups: int, tensors: tuple[torch.Tensor], *values: Any) -> None:  # noqa: ANN401
        code = _code(call.image(), self._gpu)
        if code.kernel.spill_bytes:
            raise Fault(f"{call} spills {code.kernel.spill_bytes} bytes, with {dict(call.variant[1])}")
        if code.kernel.lanes != call.target.sub_group:
            raise Fault(f"{call} was compiled for {code.kernel.lanes} lanes, not {call.target.sub_group}")
        self.executed.calls.append(call)
        counts = None if self.executed.counts is None else self.executed.counts.setdefault(call.kernel.name, Counts())
        spans = [span_of(tensor) for tensor in tensors if tensor.numel()]
        launch(code, [struct.pack(block, *values)], spans, groups, call.group_size, counts=counts)


@contextlib.contextmanager
def executing_as(gpu: str, wanted_image: str | None = None) -> Iterator[Executed]:
    """Puts the interpreter in the place of the CPU device meanwhile. A call that can run `wanted_image` then does."""
    backend = _InterpretedBackend(gpu, wanted_image)
    cache.forget()
    try:
        with (
            mock.patch.dict(selection.BACKENDS, sycl=backend),
            mock.patch.dict(selection.KERNEL_BACKENDS, sycl=backend),
        ):
            yield backend.executed
    finally:
        cache.forget()
