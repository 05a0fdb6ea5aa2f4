"""A launcher on dpctl's C library. It needs no compiler, so it serves on Windows, and where our own cannot load.

That library catches SYCL's exceptions, and returns only null.
"""

import ctypes
import sys
import threading
from ctypes import byref, c_int, c_size_t, c_uint32, c_void_p
from pathlib import Path

from ...._core.direct import DpctlSubmit
from ...._core.errors import Unsupported
from .. import libsycl
from . import dpctl_library
from .base import Device, Launcher, LoadedKernel, address_of

# The values of dpctl's enums.
_OPENCL_CPUS, _LEVEL_ZERO, _IN_ORDER, _FLOAT64, _RAW_ARGUMENT = 1 << 18 | 1 << 2, 1 << 17, 1 << 1, 6, 13
_REFUSED = "dpctl refused it; set DPCTL_VERBOSITY=error to see why"
# dpctl cannot give a kernel's handle in Level Zero, so that comes from libsycl's own `sycl::kernel::getNative`.
_GET_NATIVE = "?getNative@kernel@_V1@sycl@@AEBA_KXZ" if sys.platform == "win32" else "_ZNK4sycl3_V16kernel9getNativeEv"
_LEVEL_ZERO_LOADER = "ze_loader.dll" if sys.platform == "win32" else "libze_loader.so.1"
_HOST_DEVICE_AND_SHARED = 7


class DpctlLauncher(Launcher):
    """The few objects that it asks dpctl for, other than at a launch, are small and are never deleted."""

    name = "dpctl's C library"

    def __init__(self, runtime: Path) -> None:
        self._runtime, self._c = runtime, dpctl_library.load(runtime)
        self._kernels: dict[bytes, list[tuple[int, int, LoadedKernel]]] = {}  # each with its context and device
        self._lock = threading.Lock()
        self.submit = self._submit

    def _text(self, address: int | None) -> str:
        text = ctypes.string_at(address).decode(errors="replace") if address else ""
        self._c.DPCTLCString_Delete(address)
        return text.strip()

    def cpu_queue(self) -> int | None:
        c, devices = self._c, self._c.DPCTLDeviceMgr_GetDevices(_OPENCL_CPUS)
        for device in (c.DPCTLDeviceVector_GetAt(devices, at) for at in range(c.DPCTLDeviceVector_Size(devices))):
            # Another runtime, such as PoCL, may also offer the CPU, and rejects the images.
            if "Intel" in self._text(c.DPCTLPlatform_GetVendor(c.DPCTLDevice_GetPlatform(device))):
                return c.DPCTLQueue_CreateForDevice(device, None, _IN_ORDER)
        return None

    def describe(self, queue: int) -> Device:
        c, device = self._c, self._c.DPCTLQueue_GetDevice(queue)
        sizes = c.DPCTLDevice_GetSubGroupSizes(device, byref(count := c_size_t()))
        sub_groups = tuple(sizes[: count.value])
        c.DPCTLSize_t_Array_Delete(sizes)
        return Device(
            name=self._text(c.DPCTLDevice_GetName(device)),
            platform=self._text(c.DPCTLPlatform_GetName(c.DPCTLDevice_GetPlatform(device))),
            driver=self._text(c.DPCTLDevice_GetDriverVersion(device)),
            compute_units=c.DPCTLDevice_GetMaxComputeUnits(device),
            max_group=c.DPCTLDevice_GetMaxWorkGroupSize(device),
            local_memory=c.DPCTLDevice_GetLocalMemSize(device),
            sub_groups=sub_groups,
            float64=c.DPCTLDevice_HasAspect(device, _FLOAT64),
            has_matrix_engine=None,
        )

    def _allow_indirect_access(self, kernel: int) -> None:
        """Our pointers lie inside a struct, where Level Zero looks for memory to make resident only if told to."""
        try:
            get_native = libsycl.load(self._runtime)[_GET_NATIVE]
            allow = ctypes.CDLL(_LEVEL_ZERO_LOADER).zeKernelSetIndirectAccess  # it is loaded, since it made the kernel
        except (AttributeError, OSError) as error:
            raise Unsupported(f"indirect access cannot be turned on: {error}") from None
        get_native.restype = c_void_p
        if not (handle := get_native(c_void_p(kernel))) or allow(c_void_p(handle), c_uint32(_HOST_DEVICE_AND_SHARED)):
            raise Unsupported("Level Zero refused indirect access")

    def _build(self, queue: int, context: int, device: int, image: bytes, entry: str) -> LoadedKernel:
        c = self._c
        bundle = c.DPCTLKernelBundle_CreateFromSpirv(context, device, image, len(image), b"", 0, None)
        if not bundle or not (kernel := c.DPCTLKernelBundle_GetKernel(bundle, entry.encode())):
            raise Unsupported(_REFUSED)
        if c.DPCTLQueue_GetBackend(queue) == _LEVEL_ZERO:
            self._allow_indirect_access(kernel)
        # dpctl asks about the context's first device, and gives 0 if that cannot answer.
        most = c.DPCTLKernel_GetWorkGroupSize(kernel) or c.DPCTLDevice_GetMaxWorkGroupSize(device)
        return LoadedKernel(kernel, most, c.DPCTLKernel_GetCompileSubGroupSize(kernel) or None)

    def load(self, queue: int, image: bytes, entry: str) -> LoadedKernel:
        context, device = self._c.DPCTLQueue_GetContext(queue), self._c.DPCTLQueue_GetDevice(queue)
        with self._lock:
            for its_context, its_device, kernel in self._kernels.get(image, ()):
                if self._c.DPCTLContext_AreEq(context, its_context) and self._c.DPCTLDevice_AreEq(device, its_device):
                    return kernel
            kernel = self._build(queue, context, device, image, entry)
            self._kernels.setdefault(image, []).append((context, device, kernel))
            return kernel

    def _submit(
        self, queue: int, kernel: int, block: bytes, size: int, groups: int, items: int, wait: bool
    ) -> bytes | None:
        """`DpctlSubmit` in sycl_src/executor/launch.hpp does the same in C++."""
        c = self._c
        argument = c_void_p(c.DPCTLRawKernelArg_Create(block, size))
        ranges = byref(c_size_t(groups * items)), byref(c_size_t(items))
        event = c.DPCTLQueue_SubmitNDRange(
            kernel, queue, byref(argument), byref(c_int(_RAW_ARGUMENT)), 1, *ranges, 1, None, 0
        )
        c.DPCTLRawKernelArg_Delete(argument)
        if not event:
            return _REFUSED.encode()
        if wait:
            c.DPCTLEvent_WaitAndThrow(event)
        c.DPCTLEvent_Delete(event)
        return None

    def native_submit(self) -> DpctlSubmit:
        names = (
            "RawKernelArg_Create",
            "RawKernelArg_Delete",
            "Queue_SubmitNDRange",
            "Event_WaitAndThrow",
            "Event_Delete",
        )
        create, delete, submit, wait, release = (address_of(getattr(self._c, f"DPCTL{name}")) for name in names)
        return DpctlSubmit(create, delete, submit, wait, release, _RAW_ARGUMENT, _REFUSED.encode())
