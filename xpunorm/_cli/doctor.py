"""List the devices, the versions and each backend's state, with the fix for any that is unavailable."""

import argparse
import platform
import re
import subprocess
import sys
from collections.abc import Iterator

import torch

from .. import _compat
from .._backends.sycl import libsycl, queues
from .._backends.sycl.launchers import dpctl_library
from .._bench import environment
from .._build import toolchain
from .._integrations.replay import trial
from .._runtime import native, selection
from .._tables import tuning
from .._tables.files import FileError

_LIST_WITH_DPCTL = """
import dpctl
for device in dpctl.get_devices():
    print(f"  {device.filter_string}: {device.name}, driver {device.driver_version}")
"""


# The oldest compute-runtime whose machine code `make execute` has checked, and the last part of its Level Zero version.
_OLDEST_RELEASE, _OLDEST_BUILD = "26.27", 39122


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def _too_old(version: str) -> str:
    """Returns a remark on an Intel driver's version, such as 1.6.33578+15, or "" if it is new enough."""
    build = re.match(r"\d+\.\d+\.(\d{5,})", version)
    if build is None:
        return f" (not a version that xpunorm knows; use compute-runtime {_OLDEST_RELEASE} or later)"
    if int(build[1]) < _OLDEST_BUILD:
        return f" (older than any that was checked: install Intel's compute-runtime {_OLDEST_RELEASE} or later)"
    return ""


def _driver(device: torch.device) -> str:
    if device.type == "xpu":
        version = torch.xpu.get_device_properties(device).driver_version
        return f", driver {version}{_too_old(version)}"
    if device.type == "cuda":
        return f", ROCm {torch.version.hip}" if torch.version.hip else f", CUDA {torch.version.cuda}"
    runtime = selection.SYCL.runtimes.get(device)
    return f", OpenCL runtime {runtime.device.driver}" if isinstance(runtime, queues.QueueRuntime) else ""


def _tuning_file() -> tuple[str, bool]:
    """Returns what to say of the user's tuning file, and whether calls can use it."""
    try:
        count, path = sum(map(len, tuning.users_index().values())), tuning.user_path()
    except FileError as error:
        return str(error), False
    return f"{path}, {count} entries" if path.exists() else f"none at {path}", True


def _trials(device: torch.device, available: list[str]) -> Iterator[str]:
    """Says what `optimize` found in its trial of each backend that it would try, and makes any that is missing."""
    for name in filter(available.__contains__, selection.defaults(device)):
        found = trial.verdict(device, name)
        notes = trial.findings(name, found)
        yield f"  trial of {name}: {'; '.join(notes) or 'its kernels work, and so does replaying them'}"
        if notes and trial.file_of(device, name).exists():
            yield f"    to try again, delete {trial.file_of(device, name)}"
        if not found.kernels:
            break


def _device(device: torch.device, tuning_reads: bool) -> Iterator[str]:
    available = selection.available_backends(device)
    yield f"{device}: {environment.device_name(device)}{_driver(device)}"
    for name, backend in selection.BACKENDS.items():
        if name not in available:
            state = f"unavailable: {backend.unavailable(device)}"
        else:
            state = "ready" if tuning_reads or name == "torch" else "calls fail, because of the tuning file (see below)"
            state += " (the default)" if name == available[0] else ""
            if name in selection.KERNEL_BACKENDS:
                state += f'; "{selection.KERNEL_BACKENDS[name].device_name(device)}" in tuning files'
        yield f"  {name:6}  {state}"
    if device.type != "cpu" and tuning_reads:
        yield from _trials(device, available)


def _sycl_runtime() -> Iterator[str]:
    yield f"libsycl: {(runtime := libsycl.loaded()) or 'not loaded'}"
    for each in selection.SYCL.runtimes.values():
        if isinstance(each, queues.QueueRuntime):
            yield f"launcher: {each.launcher.name}"
            break
    pinned, installed = libsycl.pinned_version(), environment.versions().get("intel-sycl-rt")
    if dpctl_library.path() is None:
        return
    if pinned and installed and installed != pinned:
        fix = dpctl_library.install_command()
        yield f"dpctl: torch needs intel-sycl-rt {pinned}, and this is {installed}; run `{fix}`"
    elif runtime and (reason := dpctl_library.disagreement(runtime)):
        yield f"dpctl: {reason}"
    # In a process of its own, since dpctl may bring another libsycl.
    listed = subprocess.run([sys.executable, "-c", _LIST_WITH_DPCTL], capture_output=True, text=True, errors="replace")
    yield "devices that dpctl sees:"
    yield listed.stdout.rstrip() or f"  none {listed.stderr.strip().splitlines()[-1:] or ''}"


def report() -> Iterator[str]:
    yield f"{platform.platform()}"
    yield ", ".join(f"{name} {version}" for name, version in environment.versions().items())
    tuning_file, tuning_reads = _tuning_file()
    for device in environment.devices():
        yield from _device(device, tuning_reads)
    if not torch.xpu.is_available():
        fix = (
            "install Intel's GPU driver"
            if _compat.is_xpu_build()
            else "this torch is not an XPU build; see docs/install.md"
        )
        yield f"xpu: torch sees no Intel GPU ({fix})"
    yield f"executor: Python, because {why}" if (why := native.why_not()) else "executor: native"
    if toolchain.unsupported_host() is None:
        yield from _sycl_runtime()
    if named := selection.from_environment():
        wrong = "" if named in selection.BACKENDS else " (calls fail: it must be sycl, triton or torch)"
        yield f"XPUNORM_BACKEND: {named}{wrong}"
    yield f"tuning file: {tuning_file}"


def run(options: argparse.Namespace) -> int:
    print("\n".join(report()))
    return 0
