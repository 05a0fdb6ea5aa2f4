"""Runs SPIR-V images on a `sycl::queue`: torch's on an Intel GPU, our own on the CPU."""

from collections.abc import Callable
from ctypes import byref, c_char_p, c_size_t, c_void_p, cast
from functools import partial
from typing import Literal, NoReturn

import torch

from ... import _compat
from ..._build import catalog
from ..._core.direct import QueueTarget, Target
from ..._core.errors import Unsupported
from . import launcher
from .kernel_call import KernelCall
from .limits import Limits
from .runtime import Loaded, Pack, Runtime, Submit


def _check(message: bytes | None, doing: str) -> None:
    if message is not None:
        raise Unsupported(f"{doing} failed: {message.decode(errors='replace').strip()}")


def _fail(call: KernelCall, message: bytes) -> NoReturn:
    raise RuntimeError(f"xpunorm: launching {call} failed: {message.decode(errors='replace')}")


class QueueRuntime(Runtime):
    """A runtime that launches on a SYCL queue. `current_queue` gives its address, and is asked at every launch."""

    def __init__(self, current_queue: Callable[[], int], kind: Literal["cpu", "intel"], *, wait: bool) -> None:
        super().__init__()
        self._library, self._current_queue, self._wait = launcher.library(), current_queue, wait
        text = c_char_p()
        _check(self._library.xpunorm_describe(current_queue(), byref(text)), "asking for the device's limits")
        self.facts = dict(line.split("=", 1) for line in (text.value or b"").decode().splitlines())
        # Not on a CPU: the runtime's compiler reads freed memory over these images (docs/hardware.md).
        has_engine = kind != "cpu" and self.facts["matrix"] == "1"
        self.limits = Limits(
            name=self.facts["name"].strip(),
            kind=kind,
            compute_units=int(self.facts["compute_units"]),
            max_group=int(self.facts["max_group"]),
            local_memory=int(self.facts["local_memory"]),
            sub_groups=tuple(map(int, self.facts["sub_groups"].split())),
            float64=self.facts["float64"] == "1",
            matrix_types=catalog.MATRIX_TYPES if has_engine else (),
        )
        if self.limits.sub_group not in self.limits.sub_groups:
            raise Unsupported(f"{self.limits.name} has no sub-groups of {self.limits.sub_group}")

    def _load(self, call: KernelCall, queue: int) -> Loaded:
        image, kernel, most, sub_group = call.image(), c_void_p(), c_size_t(), c_size_t()
        results = (byref(kernel), byref(most), byref(sub_group))
        _check(
            self._library.xpunorm_load(queue, image, len(image), call.kernel.entry.encode(), *results),
            f"building {call}",
        )
        if sub_group.value != call.target.sub_group:
            raise Unsupported(f"{call} was built for sub-groups of {sub_group.value}, not {call.target.sub_group}")
        return Loaded(kernel.value or 0, most.value)

    def bind(self, call: KernelCall, pack: Pack) -> Submit:
        current_queue, enqueue = self._current_queue, self._library.xpunorm_submit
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
        enqueue = cast(self._library.xpunorm_submit, c_void_p).value or 0
        on = QueueTarget(enqueue, self._wait, partial(self.kernel, call))
        return Target(on, call.group_size, self._current_queue, partial(_fail, call))


def open_cpu() -> QueueRuntime:
    launcher.expose_cpu_device(libsycl := launcher.find_libsycl())
    queue = c_void_p()
    if launcher.library().xpunorm_cpu_queue(byref(queue)) is not None:
        fix = launcher.INSTALL_CPU_RUNTIME
        if driver := launcher.cpu_driver(libsycl):
            fix = (
                f"its driver is installed, so import xpunorm before torch.xpu is first used, or set "
                f"OCL_ICD_FILENAMES={driver}; and let any ONEAPI_DEVICE_SELECTOR include opencl:cpu"
            )
        raise Unsupported(f"the SYCL runtime sees no CPU device; {fix}")
    address = queue.value or 0
    return QueueRuntime(lambda: address, "cpu", wait=True)


def open_xpu(index: int) -> QueueRuntime:
    """Returns the runtime of one of torch's XPUs. A queue carries its device, so no device guard is needed."""
    if not torch.xpu.is_available() or index >= torch.xpu.device_count():
        raise Unsupported("torch sees no such XPU; install torch's XPU build and Intel's GPU driver")
    torch.xpu.init()
    return QueueRuntime(partial(_compat.raw_stream_getter("xpu"), index), "intel", wait=False)
