"""Loads the launcher that matches the process's libsycl."""

import ctypes
import os
import re
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from pathlib import Path

from ... import _compat
from ..._build import launchers, paths, toolchain
from ..._core.errors import Unsupported

_SIGNATURES = {
    "xpunorm_cpu_queue": [POINTER(c_void_p)],
    "xpunorm_describe": [c_void_p, POINTER(c_char_p)],
    "xpunorm_load": [c_void_p, c_char_p, c_size_t, c_char_p, POINTER(c_void_p), POINTER(c_size_t), POINTER(c_size_t)],
    "xpunorm_submit": [c_void_p, c_void_p, c_char_p, c_size_t, c_size_t, c_size_t, c_int],
}
INSTALL_CPU_RUNTIME = "install xpunorm's `cpu` extra (intel-sycl-rt and intel-opencl-rt)"


def loaded_libsycl() -> Path | None:
    """Returns the path of the libsycl that torch, or dpctl, has loaded into this process, if either has."""
    found = re.search(r"/.*/libsycl\.so\.\d+\S*$", Path("/proc/self/maps").read_text(), re.MULTILINE)
    return Path(found[0]) if found else None


def find_libsycl() -> Path:
    # The majors share unversioned symbols, so a second one must never join the process.
    if found := loaded_libsycl():
        return found
    if _compat.is_xpu_build():
        raise Unsupported("this torch is built for XPU, but its libsycl is not loaded")
    if found := launchers.installed_libsycl():
        return found
    raise Unsupported(f"no SYCL runtime was found; {INSTALL_CPU_RUNTIME}")


def cpu_driver(libsycl: Path) -> Path | None:
    """Returns the OpenCL driver of the CPU device, if it is installed beside that libsycl."""
    return driver if (driver := libsycl.parent / "libintelocl.so").exists() else None


def expose_cpu_device(libsycl: Path) -> None:
    """Names the CPU runtime to the OpenCL loader, since that runtime's wheel registers it under a wrong path.

    The loader reads the name only once, when SYCL first lists its devices.
    """
    named = [name for name in os.environ.get("OCL_ICD_FILENAMES", "").split(":") if name]
    if (driver := cpu_driver(libsycl)) and not any(Path(name).name == driver.name for name in named):
        os.environ["OCL_ICD_FILENAMES"] = ":".join([*named, str(driver)])


def expose_cpu_device_before_torch_looks() -> None:
    """An XPU build of torch makes SYCL list its devices as soon as anything asks whether there is a GPU."""
    if _compat.is_xpu_build() and toolchain.unsupported_host() is None and (libsycl := loaded_libsycl()):
        expose_cpu_device(libsycl)


@cache
def library() -> ctypes.CDLL:
    libsycl = find_libsycl()
    major = launchers.major_of(libsycl)
    path = paths.find_built(paths.launcher_name(major))
    if path is None:
        built = [str(each) for each in launchers.OLDEST_RUNTIME if paths.find_built(paths.launcher_name(each))]
        raise Unsupported(
            f"this process has libsycl {major}, and xpunorm has intact launchers for libsycl "
            f"{' and '.join(built) or 'of no version'}; run `xpunorm build`"
        )
    try:
        ctypes.CDLL(str(libsycl))
        loaded = ctypes.CDLL(str(path))
    except OSError as error:
        raise Unsupported(f"the launcher did not load ({error}); run `xpunorm build`") from None
    for name, arguments in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.argtypes, function.restype = arguments, c_char_p
    return loaded
