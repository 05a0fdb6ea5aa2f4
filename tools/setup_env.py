"""Makes `.venv`, with the torch that suits this machine's GPU. Needs only the standard library."""

import hashlib
import platform
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PYTHON = ROOT / ".venv" / "bin" / "python"
TORCH = "torch==2.13.0"
TRITON = "triton==3.7.1"  # for the interpreter, where torch has brought none
SYCL_RUNTIME = "2025.3.3"
_INTEL_VENDOR = "0x8086"


def _torch_index() -> list[str]:
    """PyPI's torch is the CUDA build; the others are on PyTorch's own index."""
    vendors = [path.read_text().strip() for path in Path("/sys/class/drm").glob("renderD*/device/vendor")]
    if shutil.which("nvidia-smi"):
        return []
    flavour = "rocm7.2" if Path("/dev/kfd").exists() else "xpu" if _INTEL_VENDOR in vendors else None
    return ["--index-url", f"https://download.pytorch.org/whl/{flavour}"] if flavour else []


def _ask(expression: str) -> str:
    """The value of an expression in the environment; empty if it raises."""
    code = f"import importlib.metadata, importlib.util; print({expression} or '')"
    return subprocess.run([PYTHON, "-c", code], capture_output=True, text=True).stdout.strip()


def _install(*arguments: str) -> None:
    print("pip install", *arguments, flush=True)
    subprocess.run([PYTHON, "-m", "pip", "install", "--quiet", *arguments], cwd=ROOT, check=True)


def main() -> None:
    stamp = ROOT / ".venv" / "complete"
    recipe = hashlib.sha256(
        f"{ROOT}{(ROOT / 'pyproject.toml').read_text()}{Path(__file__).read_text()}".encode()
    ).hexdigest()
    if stamp.exists() and stamp.read_text() == recipe:
        return
    if not PYTHON.exists():
        venv.create(ROOT / ".venv", with_pip=True, symlinks=True)
    if not _ask("importlib.util.find_spec('torch')"):
        _install(TORCH, *_torch_index())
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
