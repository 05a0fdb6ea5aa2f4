"""Runs SPIR-V images on a `sycl::queue`: torch's on an Intel GPU, our own on the CPU."""

from collections.abc import Callable
from functools import partial
from typing import Literal, NoReturn

import torch

from ... import _compat
from ..._build import catalog
from ..._core.direct import QueueTarget, Target
from ..._core.errors import Unsupported
from . import launchers, libsycl
from .kernel_call import KernelCall
from .limits import Limits
from .runtime import Loaded, Pack, Runtime, Submit


def _fail(call: KernelCall, message: bytes) -> NoReturn:
    raise RuntimeError(f"xpunorm: launching {call} failed: {message.decode(errors='replace')}")


class QueueRuntime(Runtime):
    """A runtime that launches on a SYCL queue. `current_queue` gives its address, and is asked at every launch."""

    def __init__(
        self, current_queue: Callable[[], int], kind: Literal["cpu", "intel"], *, wait: bool, has_engine: bool = False
    ) -> None:
        """`has_engine` says whether the GPU has a matrix engine, for a launcher that cannot ask."""
        super().__init__()
        self.launcher, self._current_queue, self._wait = launchers.chosen(), current_queue, wait
        self.device = device = self.launcher.describe(current_queue())
        has_engine = has_engine if device.has_matrix_engine is None else device.has_matrix_engine
        self.limits = Limits(
            name=device.name,
            kind=kind,
            compute_units=device.compute_units,
            max_group=device.max_group,
            local_memory=device.local_memory,
            sub_groups=device.sub_groups,
            float64=device.float64,
            # Not on a CPU: the runtime's compiler reads freed memory over these images (docs/hardware.md).
            matrix_types=catalog.MATRIX_TYPES if has_engine and kind != "cpu" else (),
        )
        if self.limits.sub_group not in self.limits.sub_groups:
            raise Unsupported(f"{self.limits.name} has no sub-groups of {self.limits.sub_group}")

    def _load(self, call: KernelCall, queue: int) -> Loaded:
        image = call.image()
        try:
            kernel = self.launcher.load(queue, image, call.kernel.entry)
        except Unsupported as refusal:
            raise Unsupported(f"building {call} failed: {refusal}") from None
        if kernel.sub_group not in (None, call.target.sub_group):
            raise Unsupported(f"{call} was built for sub-groups of {kernel.sub_group}, not {call.target.sub_group}")
        return Loaded(kernel.address, kernel.max_group)

    def bind(self, call: KernelCall, pack: Pack) -> Submit:
        current_queue, enqueue = self._current_queue, self.launcher.submit
        group_size, wait = call.group_size, self._wait
        kernels: dict[int, int] = {}

        # A kernel belongs to a context, and an external stream may bring its own. The launcher builds
        # once for each context, however many queues ask.
        def kernel_for(queue: int) -> int:
            kernels[queue] = self.kernel(call, queue)
            return kernels[queue]

        def submit(groups: int, *values: float) -> None:
            queue, args = current_queue(), pack(*values)
            kernel = kernels.get(queue) or kernel_for(queue)
            if message := enqueue(queue, kernel, args, len(args), groups, group_size, wait):
                _fail(call, message)

        kernel_for(current_queue())
        return submit

    def target(self, call: KernelCall) -> Target:
        on = QueueTarget(self.launcher.native_submit(), self._wait, partial(self.kernel, call))
        return Target(on, call.group_size, self._current_queue, partial(_fail, call))


def open_cpu() -> QueueRuntime:
    libsycl.expose_cpu_device(runtime := libsycl.find())
    if (queue := launchers.chosen().cpu_queue()) is None:
        raise Unsupported(f"the SYCL runtime sees no CPU device; {libsycl.why_no_cpu_device(runtime)}")
    return QueueRuntime(lambda: queue, "cpu", wait=True)


def open_xpu(index: int) -> QueueRuntime:
    """Returns the runtime of one of torch's XPUs. A queue carries its device, so no device guard is needed."""
    if not torch.xpu.is_available() or index >= torch.xpu.device_count():
        raise Unsupported("torch sees no such XPU; install torch's XPU build and Intel's GPU driver")
    torch.xpu.init()
    has_engine = torch.xpu.get_device_properties(index).has_subgroup_matrix_multiply_accumulate
    return QueueRuntime(partial(_compat.raw_stream_getter("xpu"), index), "intel", wait=False, has_engine=has_engine)
