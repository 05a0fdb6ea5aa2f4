"""List the devices, the versions and each backend's state, with the fix for any that is unavailable."""

import argparse
import importlib.util
import platform
import subprocess
import sys
from collections.abc import Iterator

import torch

from .. import _dispatch, _environment
from .._backends.kernel_backend import KernelBackend
from .._backends.sycl import backend as sycl
from .._backends.sycl import launcher, queues
from .._build import toolchain
from .._tuning import table

_LIST_WITH_DPCTL = """
import dpctl
for device in dpctl.get_devices():
    print(f"  {device.filter_string}: {device.name}, driver {device.driver_version}")
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def _driver(device: torch.device) -> str:
    if device.type == "xpu":
        return f", driver {torch.xpu.get_device_properties(device).driver_version}"
    if device.type == "cuda":
        return f", ROCm {torch.version.hip}" if torch.version.hip else f", CUDA {torch.version.cuda}"
    runtime = sycl.BACKEND.runtimes.get(device)
    return f", OpenCL runtime {runtime.facts['driver']}" if isinstance(runtime, queues.QueueRuntime) else ""


def _device(device: torch.device) -> Iterator[str]:
    available = _dispatch.available_backends(device)
    yield f"{device}: {_environment.device_name(device)}{_driver(device)}"
    for name in _dispatch.BACKENDS:
        backend = _dispatch.get_backend(name)
        state = f"unavailable: {backend.unavailable(device)}" if name not in available else "ready"
        if name == available[0]:
            state += " (the default)"
        if name in available and isinstance(backend, KernelBackend):
            state += f'; "{backend.device_name(device)}" in tuning files'
        yield f"  {name:6}  {state}"


def report() -> Iterator[str]:
    yield f"{platform.platform()}"
    yield ", ".join(f"{name} {version}" for name, version in _environment.versions().items())
    for device in _environment.devices():
        yield from _device(device)
    if not torch.xpu.is_available():
        fix = (
            "install Intel's GPU driver"
            if torch.xpu._is_compiled()
            else "this torch is not an XPU build; see docs/install.md"
        )
        yield f"xpu: torch sees no Intel GPU ({fix})"
    if toolchain.unsupported_host() is None:
        yield f"libsycl: {launcher.loaded_libsycl() or 'not loaded'}"
    if importlib.util.find_spec("dpctl"):
        # In a process of its own, since dpctl may bring another libsycl.
        listed = subprocess.run([sys.executable, "-c", _LIST_WITH_DPCTL], capture_output=True, text=True)
        yield "devices that dpctl sees:"
        yield listed.stdout.rstrip() or f"  none {listed.stderr.strip().splitlines()[-1:] or ''}"
    if named := _dispatch.from_environment():
        yield f"XPUNORM_BACKEND: {named}"
    try:
        path = table.user_path()
        yield f"tuning file: {f'{path}, {len(table.read(path))} entries' if path.exists() else f'none at {path}'}"
    except table.TuningError as error:
        yield f"tuning file: {error}"


def run(options: argparse.Namespace) -> int:
    print("\n".join(report()))
    return 0
