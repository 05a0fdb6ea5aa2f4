"""Starts Intel's GPU driver with no card. It reports a GPU's limits, compiles and takes submissions, and runs none."""

import contextlib
import ctypes
import os
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from unittest import mock

import torch

from xpunorm import testing
from xpunorm._backends.sycl import backend, libsycl
from xpunorm._backends.sycl import launchers as sycl_launchers
from xpunorm._backends.sycl.queues import QueueRuntime
from xpunorm._build import launchers
from xpunorm._build.toolchain import run
from xpunorm._runtime import cache as programs

from . import debian
from .gpus import GPUS, TOPOLOGIES
from .outcomes import ROOT, Command

_SOURCES = ROOT / "tests" / "driver"
_DRIVER = "libze_intel_gpu.so.1"
_NULL_RECEIVER = "5"  # takes commands, and neither runs nor stores them. Receivers 2 and 4 would open a socket.
CASE_STRIDE = "ABSENT_GPU_CASE_STRIDE"
CPU = torch.device("cpu")


def command(python: Path) -> Command:
    """Returns the command that runs that Python on the driver's C library."""
    return (*debian.loader(python.parent.parent / "lib"), python)


def prepare(folder: Path) -> None:
    """Fills it with what `variables` names."""
    # Level Zero's headers and loader, without the C library's that lie beside them.
    (folder / "include").mkdir()
    (folder / "include" / "level_zero").symlink_to(debian.root() / "include" / "level_zero")
    (folder / "libze_loader.so").symlink_to(debian.libraries() / "libze_loader.so")
    linked = ("-Wl,--no-as-needed", debian.libraries() / _DRIVER)
    source, out = _SOURCES / "all_resident.cpp", folder / "driver.so"
    run("g++", "-std=c++17", "-shared", "-fPIC", f"-I{folder / 'include'}", source, *linked, "-o", out)


def variables(gpu: str, adapter: int, folder: Path) -> dict[str, str]:
    """Returns the environment of a process that sees that GPU. The driver keeps what it compiles in `folder`."""
    (compiled := folder / gpu).mkdir(exist_ok=True)
    return {
        "ZE_ENABLE_ALT_DRIVERS": str(folder / "driver.so" if adapter == 2 else debian.libraries() / _DRIVER),
        "ZE_ENABLE_LOADER_DRIVER_DDI_PATH": str(int(adapter != 2)),  # that path would go round our one function
        "ONEAPI_DEVICE_SELECTOR": "level_zero:gpu",
        "SYCL_UR_USE_LEVEL_ZERO_V2": str(adapter - 1),
        # After 1000 launches the first adapter would ask which have finished. None has, which the log calls an error.
        "UR_L0_IMMEDIATE_COMMANDLISTS_EVENT_CLEANUP_THRESHOLD": "-1",
        "NEO_CACHE_PERSISTENT": "1",
        "NEO_CACHE_DIR": str(compiled),
        "NEOReadDebugKeys": "1",
        "SetCommandStreamReceiver": _NULL_RECEIVER,
        "UseAubStream": "0",
        "UseExternalAllocatorForSshAndDsh": "0",
        "ProductFamilyOverride": gpu,
        "HardwareInfoOverride": "x".join(map(str, TOPOLOGIES[gpu])),
        **dict.fromkeys(("ZE_PATH", "LIBRARY_PATH"), str(folder)),  # Triton-XPU builds its launcher against these
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "TRITON_INTERPRET": "0",
    }


def cases() -> tuple[testing.Case, ...]:
    """Returns those of the harness's cases that the checks launch."""
    return testing.cases()[:: int(os.environ.get(CASE_STRIDE, 1))]


def name() -> str:
    """Returns the name of the GPU that this process was started with. Raises if a queue could be on a real one."""
    if os.environ.get("SetCommandStreamReceiver") != _NULL_RECEIVER:
        raise RuntimeError("this runs only under `make driver`")
    return os.environ["ProductFamilyOverride"]


@cache
def _helper() -> ctypes.CDLL:
    name()
    sycl_launchers.chosen()
    helper = ctypes.CDLL(str(launchers.compiled(_SOURCES / "gpu_queue.cpp", launchers.major_of(libsycl.find()), "g++")))
    helper.gpu_queue.restype = helper.device_memory.restype = ctypes.c_void_p
    return helper


@cache
def queue() -> int:
    return _helper().gpu_queue()


def device_memory(size: int) -> int:
    return _helper().device_memory(ctypes.c_void_p(queue()), ctypes.c_size_t(size))


@contextlib.contextmanager
def serving_cpu_tensors(current_queue: Callable[[], int] = queue) -> Iterator[QueueRuntime]:
    """Sends the `sycl` backend's calls on CPU tensors to the driver, as on an XPU. Results stay unwritten."""
    runtime = QueueRuntime(current_queue, "intel", wait=False, has_engine=bool(GPUS[name()].matrix_types))
    programs.forget()
    with mock.patch.dict(backend.BACKEND.runtimes, {CPU: runtime}):
        yield runtime
    programs.forget()
