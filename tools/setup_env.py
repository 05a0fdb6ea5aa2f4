"""Makes `.venv`, with the torch that suits this machine's GPU. Needs only the standard library."""

import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PYTHON = ROOT / ".venv" / "bin" / "python"
_CHOICE = ROOT / ".venv" / "torch-build"
TORCH = "torch==2.13.0"
TRITON = "triton==3.7.1"  # for the interpreter, where torch has brought none
SYCL_RUNTIME = "2025.3.3"
# PyPI's torch is the CUDA build, which also serves a machine with no GPU. The others are on PyTorch's own index.
INDEXES = {"xpu": "xpu", "cuda": None, "rocm": "rocm7.2", "cpu": "cpu"}
_INTEL = 0x8086
# The high byte of the PCI ids that torch's XPU build runs on: Max, Arc A, Lunar Lake, Meteor Lake and Arrow Lake,
# Panther Lake, Arc B, and their successors. Iris Xe and UHD graphics are not among them.
_XPU_FAMILIES = {0x0B, 0x4F, 0x56, 0x64, 0x7D, 0xB0, 0xFD, 0xE2, 0x67, 0xD7}
_DRM, _ROCM_DEVICE = Path("/sys/class/drm"), Path("/dev/kfd")
_ASK_WINDOWS = ("powershell.exe", "-NoProfile", "-Command", "(Get-CimInstance Win32_VideoController).PNPDeviceID")


def _gpus() -> list[tuple[int, int]]:
    """Returns the PCI vendor and device of each GPU. WSL2 shows Linux none, so there Windows is asked."""
    vendors = _DRM.glob("renderD*/device/vendor")
    ids = [(vendor.read_text(), vendor.with_name("device").read_text()) for vendor in vendors]
    if shutil.which(_ASK_WINDOWS[0]):
        listed = subprocess.run(_ASK_WINDOWS, capture_output=True, text=True, errors="replace").stdout
        ids += re.findall(r"VEN_([0-9A-F]{4})&DEV_([0-9A-F]{4})", listed)
    return [(int(vendor, 16), int(device, 16)) for vendor, device in ids]


def choose_torch() -> tuple[str, str]:
    """Returns which build of torch to install, and why."""
    if named := os.environ.get("XPUNORM_TORCH", "").strip().lower():
        if named not in INDEXES:
            sys.exit(f"XPUNORM_TORCH must be one of {', '.join(INDEXES)}, got {named!r}")
        return named, "XPUNORM_TORCH says so"
    intel_families = {device >> 8 for vendor, device in _gpus() if vendor == _INTEL}
    if intel_families & _XPU_FAMILIES:
        return "xpu", "there is an Intel GPU"
    if shutil.which("nvidia-smi"):
        return "cuda", "there is an NVIDIA GPU"
    if _ROCM_DEVICE.exists():
        return "rocm", "there is an AMD GPU"
    return ("xpu", "the only GPU is Intel's") if intel_families else ("cuda", "no GPU was found, and PyPI has that")


def _ask(expression: str) -> str:
    """Returns the value of an expression in the environment; empty if it raises."""
    code = f"import importlib.metadata, importlib.util; print({expression} or '')"
    return subprocess.run([PYTHON, "-c", code], capture_output=True, text=True).stdout.strip()


def _install(*arguments: str) -> None:
    print("pip install", *arguments, flush=True)
    subprocess.run([PYTHON, "-m", "pip", "install", "--quiet", *arguments], cwd=ROOT, check=True)


def _install_torch() -> None:
    build, reason = choose_torch()
    print(f"Choosing torch's {build} build: {reason}. XPUNORM_TORCH={'|'.join(INDEXES)} overrides that.", flush=True)
    _install(TORCH, *(("--index-url", f"https://download.pytorch.org/whl/{INDEXES[build]}") if INDEXES[build] else ()))
    _CHOICE.write_text(build)


def main() -> None:
    if os.environ.get("XPUNORM_TORCH") and _CHOICE.exists() and _CHOICE.read_text() != choose_torch()[0]:
        sys.exit(f".venv was made with torch's {_CHOICE.read_text()} build; remove .venv to change that")
    stamp = ROOT / ".venv" / "complete"
    recipe = hashlib.sha256(
        f"{ROOT}{(ROOT / 'pyproject.toml').read_text()}{Path(__file__).read_text()}".encode()
    ).hexdigest()
    if stamp.exists() and stamp.read_text() == recipe:
        return
    if not PYTHON.exists():
        venv.create(ROOT / ".venv", with_pip=True, symlinks=True)
    if not _ask("importlib.util.find_spec('torch')"):
        _install_torch()
    extra = []
    if sys.platform == "linux" and not _ask("importlib.util.find_spec('triton')"):
        extra.append(TRITON)
    if sys.platform == "linux" and platform.machine() == "x86_64":
        # torch's XPU build pins the SYCL runtime, and the CPU device must be of the same version.
        version = _ask("importlib.metadata.version('intel-sycl-rt')") or SYCL_RUNTIME
        extra += [f"intel-sycl-rt=={version}", f"intel-opencl-rt=={version}"]
    _install("--editable", ".[dev,hf,bench]", *extra)
    stamp.write_text(recipe)


if __name__ == "__main__":
    main()
