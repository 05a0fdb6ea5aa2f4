"""Compiles a planned call, and launches it. This is where Triton is first imported."""

import importlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton.language as tl

from ... import _compat
from ..._core.dtypes import dtype_name
from ..._core.errors import Unsupported
from ..._core.layout import ACCESS_BYTES, Layout, Layouts
from ..._core.program import Address, CurrentStream, Kernel, Launch, Ref
from ..._core.sizes import Size, concrete, replace_all
from . import compat
from .direct import direct_launch
from .form import Form, Quantisation
from .kernel_call import INTEL_LANES, Descriptor, KernelCall, Limits, intel_limits
from .kernels.steps import INTERPRETED

_JitFunction = Any  # Triton has no annotations that can be checked


class _Pointer:
    """A stand-in for a tensor, with all that Triton asks in order to compile. Any 8-bit dtype goes in as bytes."""

    def __init__(self, layout: Layout, unaligned: bool) -> None:
        self.dtype = torch.uint8 if layout.dtype.itemsize == 1 else layout.dtype
        self._address = ACCESS_BYTES // 2 if unaligned or layout.address % ACCESS_BYTES else 0

    def data_ptr(self) -> int:
        return self._address

    def ptr_range(self) -> int:
        return 2**62  # so that ROCm does not assume 32-bit offsets


class _Described(NamedTuple):
    """A tensor descriptor, which is made anew for each launch."""

    tensor: object
    descriptor: Descriptor

    def made(self) -> object:
        return compat.descriptor_type()(self.tensor, *map(list, self.descriptor))


def device_limits(device: torch.device) -> Limits:
    if device.type == "cpu":
        return Limits("Triton interpreter", "cpu", 2, 32, 2**17, descriptors=True)
    module = getattr(torch, device.type)
    properties = module.get_device_properties(device)
    with module.device(device):
        target, shared = compat.target_and_shared_memory(device.index)
    if target.backend != ("hip" if torch.version.hip else device.type):
        raise Unsupported(f"the installed Triton compiles for {target.backend}")
    if device.type == "xpu":
        return intel_limits(properties, shared)
    arch = target.arch if target.backend == "cuda" else 0
    sizes = (properties.multi_processor_count, 1024 // target.warp_size, shared)
    # Later GPUs have descriptors too, but some of their drivers encode those of small strided tensors wrongly.
    abilities = {
        "native_fp8": arch >= 90,
        "descriptors": arch == 90,
        "short_tiles": arch > 0 and compat.pads_rows(),
    }
    return Limits(properties.name, target.backend, *sizes, **abilities)  # type: ignore[arg-type]


def _function(call: KernelCall) -> _JitFunction:
    return getattr(importlib.import_module(f".kernels.{call.module}", __package__), call.kernel)


def _for_triton(value: object) -> object:
    if isinstance(value, (Form, Quantisation)) and INTERPRETED:  # which would make tensors of a tuple's numbers
        return SimpleNamespace(**{name: _for_triton(each) for name, each in value._asdict().items()})
    if isinstance(value, (Form, Quantisation)):
        return type(value)(*(tl.constexpr(_for_triton(each)) for each in value))
    return getattr(tl, dtype_name(value)) if isinstance(value, torch.dtype) else value


def _arguments(call: KernelCall, layouts: Layouts, pointer: Callable[[str], object]) -> dict[str, object]:
    """Returns an argument for each of the kernel's parameters. `pointer` stands in for a tensor with no descriptor."""

    def argument(parameter: str) -> object:
        if parameter in call.values:
            return _for_triton(call.values[parameter])
        name = call.tensors.get(parameter, "")
        if parameter in call.descriptors:
            return _Described(Ref(name), call.descriptors[parameter])
        return pointer(name) if name in layouts else None

    return {parameter: argument(parameter) for parameter in _function(call).arg_names}


def launch_arguments(call: KernelCall, layouts: Layouts) -> dict[str, object]:
    return _arguments(call, layouts, lambda name: Address(Ref(name)))


def _with_descriptors(arguments: tuple[object, ...]) -> list[object]:
    return [each.made() if type(each) is _Described else each for each in arguments]


def _as_triton_sees(number: int, specialised: bool, in_tuple: bool) -> int:
    """Returns an int for which Triton compiles what it would for this one. Asking adds the guards that keep that so.

    Triton makes a constant of a 1, and version 3.6 loses its value if it is in a tuple that goes into another.
    """
    wide = 2**32 if number >= 2**31 else 0
    if not specialised:
        return wide + 3
    return 1 if not in_tuple and number == 1 else wide + (3 if number % 16 else 16)


def compile_call(call: KernelCall, layouts: Layouts) -> Any:  # noqa: ANN401
    """Compiles the call's kernel for the target of Triton's active driver."""
    function = _function(call)
    specialised = compat.specialised_parameters(function)
    # Slices of odd-width rows start anywhere. All must get one kernel, or their sums differ in order.
    unaligned = call.flat_values.get("ALIGN") == 1

    def stand_in(parameter: str, value: object) -> object:
        if isinstance(value, _Described):
            return _Described(_Pointer(layouts[call.tensors[parameter]], False), concrete(value.descriptor)).made()
        seen = partial(_as_triton_sees, specialised=parameter in specialised, in_tuple=isinstance(value, tuple))
        return replace_all(value, (Size, int) if type(value) is tuple else (Size,), seen)

    arguments = _arguments(call, layouts, lambda name: _Pointer(layouts[name], unaligned))
    # Without fusion, the bits depend less on Triton's version. Triton-XPU up to 3.6 fuses anyway, which is safe.
    options = {"num_warps": call.warps, "num_stages": call.stages, "enable_fp_fusion": False}
    if lanes_option := compat.lanes_option():
        options[lanes_option] = INTEL_LANES
    return function.warmup(*[stand_in(*each) for each in arguments.items()], grid=(1,), **options)


def _launch(call: KernelCall, arguments: dict[str, object], function: Callable[..., None]) -> Launch:
    return Launch(
        Kernel(str(call), f"{call.warps} warps, {call.stages} stages", "", function), call.programs, arguments
    )


def interpreted(call: KernelCall, layouts: Layouts) -> Launch:
    import numpy  # which the interpreter computes with, and nothing else needs

    function = _function(call)

    def plain(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().view(torch.uint8) if tensor.itemsize == 1 else tensor.detach()

    def launch(programs: int, *arguments: object) -> None:
        with numpy.errstate(all="ignore"):
            function[(programs,)](*_with_descriptors(replace_all(arguments, torch.Tensor, plain)))

    return _launch(call, _arguments(call, layouts, Ref), launch)


def compiled(call: KernelCall, layouts: Layouts, device: torch.device) -> Launch:
    """Returns a launch that skips Triton's own dispatch, which is slow, and asks only what the guards have settled."""
    module, number = getattr(torch, device.type), device.index
    try:
        with module.device(device):
            run, head = compat.launcher(kernel := compile_call(call, layouts))
    except Exception as error:
        raise Unsupported(f"building {call} failed: {type(error).__name__}: {error}") from error
    current_device = _compat.device_index_getter(device.type)

    def on_own_device(*arguments: object) -> None:
        if current_device() == number:
            return run(*arguments)
        with module.device(number):
            return run(*arguments)

    def with_descriptors(*arguments: object) -> None:
        described = _with_descriptors(arguments)
        with module.device(number):
            # Encoding a descriptor needs a context, which a new thread gets from any call of the runtime.
            module.is_current_stream_capturing()
            run(*described)

    launch = with_descriptors if call.descriptors else run if module.device_count() == 1 else on_own_device
    grid = {"grid_y": 1, "grid_z": 1, "stream": CurrentStream()}
    arguments = launch_arguments(call, layouts)
    direct = None if call.descriptors else direct_launch(str(call), kernel, list(arguments.values()), number)
    return replace(_launch(call, {**grid, **head, **arguments}, launch), direct=direct)
