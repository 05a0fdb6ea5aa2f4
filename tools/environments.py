"""Python environments in the user's cache, for the checks that need other packages than `.venv` has."""

import sysconfig
import venv
from pathlib import Path

from xpunorm._build import paths
from xpunorm._build.toolchain import run

# intel-sycl-rt, and the dpctl that goes with it. These are the runtimes of torch 2.8, 2.9, 2.10, 2.13 and 2.14.
RUNTIMES = {
    "2025.1.1": None,
    "2025.2.1": "0.20.2",
    "2025.3.3": "0.21.1",
    "2026.0.0": "0.22.1",
    "2026.1.0": "0.22.1",
}
TRITON_XPU = "triton-xpu==3.3.0b1"  # the later ones are not on PyPI


def python_with(name: str, *requirements: str, on_top: bool = True) -> Path:
    """Returns a Python that has those packages. With `on_top` it sees ours too, so torch is not installed again."""
    prefix = paths.user_cache() / "matrix" / name
    python, stamp = prefix / "bin" / "python", prefix / "complete"
    site = Path(sysconfig.get_path("purelib", vars={"base": str(prefix)}))
    if not stamp.exists() or stamp.read_text() != str(requirements):
        print(f"Installing {' '.join(requirements)} into {prefix}", flush=True)
        venv.create(prefix, with_pip=True, symlinks=True)
        (site / "underneath.pth").unlink(missing_ok=True)
        run(python, "-m", "pip", "install", *requirements)
        stamp.write_text(str(requirements))
    if on_top:
        (site / "underneath.pth").write_text(sysconfig.get_path("purelib"))
    return python


def runtime_python(version: str) -> Path:
    """Returns a Python that has that SYCL runtime and its CPU device."""
    dpctl = [f"dpctl=={RUNTIMES[version]}"] if RUNTIMES[version] else []
    return python_with(f"sycl-{version}", f"intel-sycl-rt=={version}", f"intel-opencl-rt=={version}", *dpctl)


def triton_python(requirement: str) -> Path:
    return python_with(requirement.replace("==", "-"), requirement)
