"""Runs PTX images on torch's current CUDA stream, through the driver API."""

import contextlib
import ctypes
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_uint, c_void_p

import torch

from ... import _compat
from ..._build import catalog
from ..._core.errors import Unsupported
from ..._schema.abi import MAX_GROUP
from .kernel_call import KernelCall
from .limits import Limits
from .runtime import Loaded, Pack, Runtime, Submit

_STATIC_SHARED_MEMORY = 48 * 1024
_Parameters = c_char_p * 1


class CudaRuntime(Runtime):
    def __init__(self, index: int) -> None:
        super().__init__()
        if torch.version.hip:
            raise Unsupported("there are no SYCL images for AMD GPUs")
        if not torch.cuda.is_available() or index >= torch.cuda.device_count():
            raise Unsupported("torch sees no such CUDA device")
        properties = torch.cuda.get_device_properties(index)
        if properties.major < 8:
            raise Unsupported(f"its PTX needs compute capability 8.0, got {properties.major}.{properties.minor}")
        self._index, self._driver = index, ctypes.CDLL("libcuda.so.1")
        self._driver.cuLaunchKernel.argtypes = [c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p]
        device, self._context = c_int(), c_void_p()
        self._call("cuDeviceGet", byref(device), index)
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), device)
        self.limits = Limits(
            name=properties.name,
            kind="nvidia",
            compute_units=properties.multi_processor_count,
            max_group=MAX_GROUP,
            local_memory=_STATIC_SHARED_MEMORY,
            sub_groups=(32,),
            matrix_types=catalog.MATRIX_TYPES,
            native_fp8=(properties.major, properties.minor) >= (8, 9),
        )

    def _error(self, status: int) -> str:
        text = c_char_p()
        self._driver.cuGetErrorString(status, byref(text))
        return (text.value or b"unknown error").decode()

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._driver, name)(*arguments):
            raise Unsupported(f"{name} failed: {self._error(status)}")

    @contextlib.contextmanager
    def _own_context(self) -> Iterator[None]:
        self._call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def _load(self, call: KernelCall, queue: int) -> Loaded:
        module, function = c_void_p(), c_void_p()
        with self._own_context():
            self._call("cuModuleLoadData", byref(module), call.image())
            self._call("cuModuleGetFunction", byref(function), module, call.kernel.entry.encode())
        return Loaded(function.value or 0, MAX_GROUP)

    def bind(self, call: KernelCall, pack: Pack) -> Submit:
        kernel, geometry = c_void_p(self.kernel(call)), tuple(map(c_uint, (1, 1, call.group_size, 1, 1, 0)))
        launch, get_context = self._driver.cuLaunchKernel, self._driver.cuCtxGetCurrent
        raw_stream, index, context = _compat.raw_stream_getter("cuda"), self._index, self._context.value

        alone = torch.cuda.device_count() == 1

        def is_current() -> bool:
            get_context(byref(current := c_void_p()))
            return current.value == context

        def submit(groups: int, *values: float) -> None:
            parameters = _Parameters(pack(*values))
            # With one device, only a thread that has not touched CUDA has no context, and its launch just fails.
            if (alone or is_current()) and not launch(kernel, groups, *geometry, raw_stream(index), parameters, None):
                return
            with self._own_context():
                if status := launch(kernel, groups, *geometry, raw_stream(index), parameters, None):
                    raise RuntimeError(f"xpunorm: launching {call} failed: {self._error(status)}")

        return submit
