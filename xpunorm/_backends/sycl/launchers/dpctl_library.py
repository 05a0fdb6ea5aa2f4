"""Loads dpctl's C library, after making sure that it will bind to this process's libsycl and bring no other.

The Python package is never imported. Only the library inside it is used.
"""

import ctypes
import importlib.util
import re
import sys
from ctypes import POINTER, c_bool, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from importlib import metadata
from pathlib import Path

from ...._build import launchers
from ...._core.errors import Unsupported
from .. import libsycl

_FILE = "DPCTLSyclInterface.dll" if sys.platform == "win32" else "libDPCTLSyclInterface.so"
_OLDEST_RUNTIME = "2025.2"  # dpctl 0.20, the first that can pass a struct, needs its symbols
_Ref = c_void_p  # any of dpctl's references, each of which is the address of a SYCL object
# For each function, without its "DPCTL": the result, and then the parameters.
_SIGNATURES = {
    "CString_Delete": (None, c_void_p),
    "Size_t_Array_Delete": (None, c_void_p),
    "DeviceMgr_GetDevices": (_Ref, c_int),
    "DeviceVector_Size": (c_size_t, _Ref),
    "DeviceVector_GetAt": (_Ref, _Ref, c_size_t),
    "Device_AreEq": (c_bool, _Ref, _Ref),
    "Device_GetName": (c_void_p, _Ref),
    "Device_GetDriverVersion": (c_void_p, _Ref),
    "Device_GetPlatform": (_Ref, _Ref),
    "Device_GetMaxComputeUnits": (c_uint32, _Ref),
    "Device_GetMaxWorkGroupSize": (c_size_t, _Ref),
    "Device_GetLocalMemSize": (c_uint64, _Ref),
    "Device_GetSubGroupSizes": (POINTER(c_size_t), _Ref, POINTER(c_size_t)),
    "Device_HasAspect": (c_bool, _Ref, c_int),
    "Platform_GetName": (c_void_p, _Ref),
    "Platform_GetVendor": (c_void_p, _Ref),
    "Context_AreEq": (c_bool, _Ref, _Ref),
    "Queue_CreateForDevice": (_Ref, _Ref, c_void_p, c_int),
    "Queue_GetBackend": (c_int, _Ref),
    "Queue_GetContext": (_Ref, _Ref),
    "Queue_GetDevice": (_Ref, _Ref),
    "Queue_SubmitNDRange": (_Ref, _Ref, _Ref, *[c_void_p] * 2, c_size_t, *[c_void_p] * 2, c_size_t, c_void_p, c_size_t),
    # Releases after 0.22 have the last two, for specialisation constants. The earlier ones ignore them.
    "KernelBundle_CreateFromSpirv": (_Ref, _Ref, _Ref, c_char_p, c_size_t, c_char_p, c_size_t, c_void_p),
    "KernelBundle_GetKernel": (_Ref, _Ref, c_char_p),
    "Kernel_GetWorkGroupSize": (c_size_t, _Ref),
    "Kernel_GetCompileSubGroupSize": (c_uint32, _Ref),
    "RawKernelArg_Create": (_Ref, c_char_p, c_size_t),
    "RawKernelArg_Delete": (None, _Ref),
    "Event_WaitAndThrow": (None, _Ref),
    "Event_Delete": (None, _Ref),
}


def path() -> Path | None:
    """Returns the library, if dpctl is installed."""
    spec = importlib.util.find_spec("dpctl")
    return Path(spec.origin).with_name(_FILE) if spec and spec.origin else None


def _wanted_runtime() -> str | None:
    """Returns the version of `intel-sycl-rt` that torch pins, or else the one that is installed."""
    installed = next(iter(metadata.distributions(name="intel-sycl-rt")), None)
    return libsycl.pinned_version() or (installed.version if installed else None)


def install_command() -> str:
    """Returns the command that installs the dpctl which suits this SYCL runtime, and keeps or restores that runtime."""
    return "pip install --upgrade dpctl" + (f" intel-sycl-rt=={version}" if (version := _wanted_runtime()) else "")


def disagreement(runtime: Path) -> str | None:
    """Returns why the installed dpctl cannot be loaded beside that libsycl, with the fix, or None if it can."""
    if (version := _wanted_runtime()) and version < _OLDEST_RUNTIME:
        return f"no dpctl works with SYCL {version}; install torch 2.9 or later, which brings {_OLDEST_RUNTIME}"
    if (library := path()) is None or not library.is_file():
        return f"dpctl is not installed; run `{install_command()}`"
    content, major = library.read_bytes(), launchers.major_of(runtime)
    needed = re.search(rb"(?:libsycl\.so\.|\0sycl)(\d+)(?:\.dll)?\0", content)
    if needed is None or int(needed[1]) != major:
        other = int(needed[1]) if needed else "of another name"
        return f"this dpctl needs libsycl {other}, and this process has libsycl {major}; run `{install_command()}`"
    if b"DPCTLRawKernelArg_Create" not in content:
        return f"this dpctl is older than 0.20; run `{install_command()}`"
    return None


def load(runtime: Path) -> ctypes.CDLL:
    if reason := disagreement(runtime):
        raise Unsupported(reason)
    try:
        libsycl.load(runtime)
        library = ctypes.CDLL(str(path()))
    except OSError as error:
        raise Unsupported(f"dpctl's library did not load ({error}); run `{install_command()}`") from None
    for name, (result, *parameters) in _SIGNATURES.items():
        function = getattr(library, f"DPCTL{name}")
        function.restype, function.argtypes = result, parameters
    return library
