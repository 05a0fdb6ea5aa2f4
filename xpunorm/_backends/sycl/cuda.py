"""Runs PTX images on torch's current CUDA stream, through the driver API."""

from ctypes import byref, c_char_p, c_uint, c_void_p

import torch

from ..._build import catalog
from ..._core.direct import Target
from ..._core.errors import Unsupported
from ..._schema.abi import MAX_GROUP
from .. import cuda_driver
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
        self._driver = cuda_driver.of_device(index)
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

    def _load(self, call: KernelCall, queue: int) -> Loaded:
        module, function = c_void_p(), c_void_p()
        with self._driver.own_context():
            self._driver.call("cuModuleLoadData", byref(module), call.image())
            self._driver.call("cuModuleGetFunction", byref(function), module, call.kernel.entry.encode())
        return Loaded(function.value or 0, MAX_GROUP)

    def target(self, call: KernelCall) -> Target:
        return self._driver.target(str(call), self.kernel(call), call.group_size, 0, (0,))

    def bind(self, call: KernelCall, pack: Pack) -> Submit:
        kernel, geometry = c_void_p(self.kernel(call)), tuple(map(c_uint, (1, 1, call.group_size, 1, 1, 0)))
        driver, alone = self._driver, torch.cuda.device_count() == 1
        launch, stream = driver.library.cuLaunchKernel, driver.stream

        def is_current() -> bool:
            driver.library.cuCtxGetCurrent(byref(current := c_void_p()))
            return current.value == driver.context.value

        def submit(groups: int, *values: float) -> None:
            parameters = _Parameters(pack(*values))
            # With one device, only a thread that has not touched CUDA has no context, and its launch just fails.
            if (alone or is_current()) and not launch(kernel, groups, *geometry, stream(), parameters, None):
                return
            with driver.own_context():
                if status := launch(kernel, groups, *geometry, stream(), parameters, None):
                    driver.fail(str(call), status)

        return submit
