"""What reached Intel's driver, from the Level Zero loader's log of each call."""

import ctypes
import re
from ctypes import byref, c_int, c_uint32, c_void_p
from functools import cache
from typing import NamedTuple

_CALL = re.compile(r"\] (SUCCESS|ERROR) \((\w+)\) in (\w+)\((.*)")
# There is no card to manage, and no memory on one. The runtime goes on without either.
_NEED_A_CARD = ("zesInit", "zeContextMakeMemoryResident")
EVERY_KIND_OF_MEMORY = 7  # host, device and shared


class Launched(NamedTuple):
    entry: str
    groups: int
    group_size: int


@cache
def _loader():
    return ctypes.CDLL("libze_loader.so.1")


def _argument_bytes(kernel):
    """Up to the end of the struct's last member, as the driver's compiler saw it."""
    count, driver, function, size = c_uint32(1), c_void_p(), c_void_p(), c_uint32()
    assert not _loader().zeDriverGet(byref(count), byref(driver))
    assert not _loader().zeDriverGetExtensionFunctionAddress(driver, b"zexKernelGetArgumentSize", byref(function))
    assert not ctypes.CFUNCTYPE(c_int, c_void_p, c_uint32, c_void_p)(function.value)(kernel, 0, byref(size))
    return size.value


class CallLog:
    kernels = {}  # noqa: RUF012 (for each handle, what calls have said of it; a kernel outlives a test)

    def __init__(self, capfd):
        self._capfd = capfd

    def launches(self, one_struct=True):
        """Those since the last time. Fails on an error, and on a launch that would go wrong on a card.

        `one_struct`: the kernels are our SYCL ones, whose pointers are all inside their one argument.
        """
        launched, faults = self.read(one_struct)
        assert not faults, "; ".join(faults)
        return launched

    def read(self, one_struct=False):
        launched, faults = [], []
        for status, result, function, text in _CALL.findall("".join(self._capfd.readouterr())):
            values = dict(re.findall(r'(\w+)="?(\w+)', text))
            if status == "ERROR":
                faults += [] if function in _NEED_A_CARD else [f"{function} gave {result}"]
            elif function == "zeKernelCreate":
                self.kernels[values["phKernel"]] = values
            elif "hKernel" in values:
                kernel = self.kernels[values["hKernel"]]
                kernel.update(values)
                if function == "zeKernelSetIndirectAccess":
                    kernel["indirect"] = [*kernel.get("indirect", ()), int(values["flags"])]
                if function.startswith("zeCommandListAppendLaunchKernel"):
                    faults += _faults(kernel) if one_struct else []
                    launched.append(
                        Launched(kernel["pKernelName"], int(kernel["groupCountX"]), int(kernel["groupSizeX"]))
                    )
        return launched, faults


def _faults(kernel):
    # The driver itself takes an argument that is too long, or that ends inside the last member. From SYCL 2026,
    # the second adapter gives it no size at all.
    needed = _argument_bytes(int(kernel["hKernel"], 16))
    if "argSize" in kernel and int(kernel["argSize"]) != needed + -needed % 8:
        yield f"{kernel['pKernelName']} takes an argument of {needed} bytes, and got {kernel['argSize']}"
    if EVERY_KIND_OF_MEMORY not in kernel.get("indirect", ()):
        yield f"{kernel['pKernelName']} has no indirect access, so the memory that it points to need not be resident"
