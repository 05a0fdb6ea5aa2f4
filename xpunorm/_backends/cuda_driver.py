"""NVIDIA's driver API, on one device. Both kernel backends launch through it."""

import contextlib
import ctypes
import sys
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_uint, c_void_p
from functools import cache, partial
from typing import NoReturn

from .. import _compat
from .._core.direct import CudaTarget, Target
from .._core.errors import Unsupported

_FOR_A_LAUNCH = ("cuLaunchKernel", "cuCtxGetCurrent", "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2")


class CudaDriver:
    def __init__(self, index: int) -> None:
        self.library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        self.library.cuLaunchKernel.argtypes = [c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p]
        self.stream = partial(_compat.raw_stream_getter("cuda"), index)
        device, self.context = c_int(), c_void_p()
        self.call("cuDeviceGet", byref(device), index)
        self.call("cuDevicePrimaryCtxRetain", byref(self.context), device)

    def _error(self, status: int) -> str:
        text = c_char_p()
        self.library.cuGetErrorString(status, byref(text))
        return (text.value or b"unknown error").decode()

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self.library, name)(*arguments):
            raise Unsupported(f"{name} failed: {self._error(status)}")

    def version(self) -> str:
        self.call("cuDriverGetVersion", byref(number := c_int()))
        return str(number.value)

    def fail(self, kernel: str, status: int) -> NoReturn:
        raise RuntimeError(f"xpunorm: launching {kernel} failed: {self._error(status)}")

    @contextlib.contextmanager
    def own_context(self) -> Iterator[None]:
        self.call("cuCtxPushCurrent_v2", self.context)
        try:
            yield
        finally:
            self.call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def target(self, name: str, function: int, threads: int, shared_bytes: int, parameters: tuple[int, ...]) -> Target:
        launch, get, push, pop = (ctypes.cast(self.library[each], c_void_p).value or 0 for each in _FOR_A_LAUNCH)
        on = CudaTarget(launch, get, push, pop, self.context.value or 0, function, shared_bytes, parameters)
        return Target(on, threads, self.stream, partial(self.fail, name))


of_device = cache(CudaDriver)
