"""Installs the wheel, or this repository by its git URL, in a new environment, and runs it from elsewhere."""

import argparse
import os
import subprocess
import tempfile
import venv
from importlib import metadata
from pathlib import Path

from . import wheels

ROOT = Path(__file__).resolve().parent.parent
_LARGEST_WHEEL = 20e6
_COMPILE = "import torch; torch.compile(torch.nn.LayerNorm(8), backend='xpunorm')(torch.ones(8))"  # by its entry point


def _run(*command: str | Path, cwd: str) -> str:
    print("$", *command, flush=True)
    variables = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "OCL_ICD_FILENAMES")}
    printed = subprocess.run(command, cwd=cwd, env=variables, stdout=subprocess.PIPE, text=True, check=True).stdout
    print(printed, end="", flush=True)
    return printed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--git", action="store_true", help="install the last commit, not the wheel in dist/")
    from_git = parser.parse_args().git
    if from_git:
        source = ROOT.as_uri().replace("file://", "git+file://localhost")  # an older pip insists on a host
    else:
        wheel = wheels.newest(wheels.LINUX)
        print(f"{wheel.name}: {wheel.stat().st_size / 1e6:.1f} MB")
        if wheel.stat().st_size > _LARGEST_WHEEL:
            return 1
        source = wheel.as_uri()
    # The versions that are installed here, so that nothing large is downloaded a second time.
    pinned = [
        f"{name}=={metadata.version(name).partition('+')[0]}" for name in ("torch", "intel-sycl-rt", "intel-opencl-rt")
    ]
    extras = "cpu,hf" if from_git else "cpu"  # without transformers, the demo has a model of its own, which is quicker
    with tempfile.TemporaryDirectory() as folder:
        venv.create(Path(folder) / "env", with_pip=True, symlinks=True)
        programs = Path(folder) / "env" / "bin"
        _run(
            programs / "pip", "install", "--quiet", "--no-compile", f"xpunorm[{extras}] @ {source}", *pinned, cwd=folder
        )
        if from_git:
            _run(programs / "xpunorm", "build", cwd=folder)
        _run(programs / "python", "-c", _COMPILE, cwd=folder)
        shown = _run(programs / "xpunorm", "demo", "--device", "cpu", cwd=folder)
        _run(programs / "xpunorm", "check", "--quick", "--device", "cpu", "--backend", "sycl", cwd=folder)
    return int("on the sycl backend" not in shown)


if __name__ == "__main__":
    raise SystemExit(main())
