"""Finds and loads libsycl, the SYCL runtime.

Its major versions share unversioned symbols, so a second one must never join the process.
"""

import ctypes
import os
import re
import sys
from functools import cache
from importlib import metadata
from pathlib import Path

from ... import _compat
from ..._build import launchers, toolchain
from ..._core.errors import Unsupported

INSTALL_CPU_RUNTIME = "install xpunorm's `cpu` extra (intel-sycl-rt and intel-opencl-rt)"
_CPU_DRIVER = "intelocl64.dll" if sys.platform == "win32" else "libintelocl.so"
_LONGEST_PATH = 2**15  # on Windows
_MAJORS = range(7, 32)  # Windows finds a loaded library only by its name, which has the major version in it


def loaded() -> Path | None:
    """Returns the path of the libsycl that torch, or dpctl, has loaded into this process, if either has."""
    if sys.platform == "win32":
        kernel32, path = ctypes.WinDLL("kernel32"), ctypes.create_unicode_buffer(_LONGEST_PATH)
        kernel32.GetModuleHandleW.restype = ctypes.c_void_p
        handle = next(filter(None, (kernel32.GetModuleHandleW(f"sycl{major}.dll") for major in _MAJORS)), None)
        return (
            Path(path.value)
            if handle and kernel32.GetModuleFileNameW(ctypes.c_void_p(handle), path, len(path))
            else None
        )
    found = re.search(rb"/.*/libsycl\.so\.\d+\S*$", Path("/proc/self/maps").read_bytes(), re.MULTILINE)
    return Path(os.fsdecode(found[0])) if found else None


def find() -> Path:
    """Returns the one libsycl that this process may use."""
    if found := loaded():
        return found
    if _compat.is_xpu_build():
        raise Unsupported("this torch is built for XPU, but its libsycl is not loaded")
    if found := launchers.installed_libsycl():
        return found
    raise Unsupported(f"no SYCL runtime was found; {INSTALL_CPU_RUNTIME}")


@cache
def load(path: Path) -> ctypes.CDLL:
    """Loads it, or finds it loaded. A launcher that is loaded afterwards binds to it."""
    if sys.platform == "win32":
        # A launcher finds Intel's other libraries by the first, and the runtime finds its adapters' by the second.
        os.add_dll_directory(str(path.parent))
        os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", ""), str(path.parent)])
    return ctypes.CDLL(str(path))


def pinned_version() -> str | None:
    """Returns the version of the `intel-sycl-rt` package that torch requires. Only its XPU builds require one."""
    pins = (re.match(r"intel[-_]sycl[-_]rt\s*\(?==\s*([\w.]+)", each) for each in metadata.requires("torch") or ())
    return next((pin[1] for pin in pins if pin), None)


def cpu_driver(libsycl: Path) -> Path | None:
    """Returns the OpenCL driver of the CPU device, if it is installed beside that libsycl."""
    folder = libsycl.parent
    if sys.platform == "win32" and not str(folder).isascii():  # the driver cannot start from such a path
        short = ctypes.create_unicode_buffer(_LONGEST_PATH)
        folder = (
            Path(short.value) if ctypes.WinDLL("kernel32").GetShortPathNameW(str(folder), short, len(short)) else folder
        )
    return driver if (driver := folder / _CPU_DRIVER).exists() else None


def expose_cpu_device(libsycl: Path) -> None:
    """Names the CPU runtime to the OpenCL loader, since that runtime's wheel does not register it properly.

    The loader reads the name only once, when SYCL first lists its devices.
    """
    named = [name for name in os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep) if name]
    if (driver := cpu_driver(libsycl)) and not any(Path(name).name == driver.name for name in named):
        os.environ["OCL_ICD_FILENAMES"] = os.pathsep.join([*named, str(driver)])


def expose_cpu_device_before_torch_looks() -> None:
    """An XPU build of torch makes SYCL list its devices as soon as anything asks whether there is a GPU."""
    if _compat.is_xpu_build() and toolchain.unsupported_host() is None and (libsycl := loaded()):
        expose_cpu_device(libsycl)


def why_no_cpu_device(libsycl: Path) -> str:
    """Returns what to do about a runtime that lists no CPU device."""
    if (driver := cpu_driver(libsycl)) is None:
        return INSTALL_CPU_RUNTIME
    elevated = "; do not run as an administrator, for whom OpenCL ignores that" if sys.platform == "win32" else ""
    return (
        f"its driver is installed, so import xpunorm before torch.xpu is first used, or set OCL_ICD_FILENAMES={driver}"
        f"{elevated}; and let any ONEAPI_DEVICE_SELECTOR include opencl:cpu"
    )
