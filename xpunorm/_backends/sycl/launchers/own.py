"""Our own launcher, `sycl_src/launcher`, which is built on Linux for each major version of libsycl."""

import ctypes
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

from ...._build import launchers, paths
from ...._core.direct import OwnSubmit
from ...._core.errors import Unsupported
from .. import libsycl
from .base import Device, Launcher, LoadedKernel, address_of

_SIGNATURES = {
    "xpunorm_cpu_queue": [POINTER(c_void_p)],
    "xpunorm_describe": [c_void_p, POINTER(c_char_p)],
    "xpunorm_load": [c_void_p, c_char_p, c_size_t, c_char_p, POINTER(c_void_p), POINTER(c_size_t), POINTER(c_size_t)],
    "xpunorm_submit": [c_void_p, c_void_p, c_char_p, c_size_t, c_size_t, c_size_t, c_int],
}


def _check(message: bytes | None) -> None:
    if message is not None:
        raise Unsupported(message.decode(errors="replace").strip())


def _library(runtime: Path) -> ctypes.CDLL:
    major = launchers.major_of(runtime)
    path = paths.find_built(paths.launcher_name(major))
    if path is None:
        built = [str(each) for each in launchers.OLDEST_RUNTIME if paths.find_built(paths.launcher_name(each))]
        raise Unsupported(
            f"this process has libsycl {major}, and xpunorm has intact launchers for libsycl "
            f"{' and '.join(built) or 'of no version'}; run `xpunorm build`"
        )
    try:
        libsycl.load(runtime)
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise Unsupported(f"the launcher did not load ({error}); run `xpunorm build`") from None


class OwnLauncher(Launcher):
    name = "xpunorm's own"

    def __init__(self, runtime: Path) -> None:
        self._library = _library(runtime)
        for name, arguments in _SIGNATURES.items():
            function = getattr(self._library, name)
            function.argtypes, function.restype = arguments, c_char_p
        self.submit = self._library.xpunorm_submit

    def cpu_queue(self) -> int | None:
        return None if self._library.xpunorm_cpu_queue(byref(queue := c_void_p())) else queue.value

    def describe(self, queue: int) -> Device:
        _check(self._library.xpunorm_describe(queue, byref(text := c_char_p())))
        facts = dict(line.split("=", 1) for line in (text.value or b"").decode().splitlines())
        return Device(
            name=facts["name"].strip(),
            platform=facts["platform"],
            driver=facts["driver"],
            compute_units=int(facts["compute_units"]),
            max_group=int(facts["max_group"]),
            local_memory=int(facts["local_memory"]),
            sub_groups=tuple(map(int, facts["sub_groups"].split())),
            float64=facts["float64"] == "1",
            has_matrix_engine=facts["matrix"] == "1",
        )

    def load(self, queue: int, image: bytes, entry: str) -> LoadedKernel:
        kernel, most, sub_group = c_void_p(), c_size_t(), c_size_t()
        _check(
            self._library.xpunorm_load(queue, image, len(image), entry.encode(), *map(byref, (kernel, most, sub_group)))
        )
        return LoadedKernel(kernel.value or 0, most.value, sub_group.value)

    def native_submit(self) -> OwnSubmit:
        return OwnSubmit(address_of(self.submit))
