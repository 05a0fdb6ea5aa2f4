"""The versions and the device that a report or a results file records."""

import platform
import re
import subprocess
from importlib import metadata
from pathlib import Path

import torch

from .._build import paths
from .._version import __version__

_PACKAGES = (
    "triton", "triton-xpu", "pytorch-triton-xpu", "pytorch-triton-rocm", "triton-rocm", "intel-sycl-rt",
    "intel-opencl-rt", "dpctl", "transformers", "diffusers", "liger-kernel", "intel-extension-for-pytorch",
    "vllm-xpu-kernels", "comfy-kitchen",
)  # fmt: skip


def versions() -> dict[str, str]:
    found = {"xpunorm": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    for package in _PACKAGES:
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return found


def commit() -> str | None:
    """Returns the checkout's commit, with "-dirty" if it has changes, or None outside a checkout."""
    if not (paths.PACKAGE.parent / ".git").exists():
        return None
    try:
        command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
        return subprocess.check_output(command, cwd=paths.PACKAGE.parent, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def devices() -> list[torch.device]:
    """Returns the GPUs, and then the CPU."""
    gpus = [
        torch.device(kind, index) for kind in ("xpu", "cuda") for index in range(getattr(torch, kind).device_count())
    ]
    return [*gpus, torch.device("cpu")]


def device_name(device: torch.device) -> str:
    if device.type != "cpu":
        return str(getattr(torch, device.type).get_device_name(device))
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text("utf-8")) if info.exists() else None
    return f"{model[1] if model else platform.processor() or platform.machine()}, {torch.get_num_threads()} threads"
