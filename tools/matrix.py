"""Runs the checks that each need an environment of their own, and sets those up in the user's cache."""

import argparse
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from collections.abc import Callable
from functools import partial
from pathlib import Path

from xpunorm._build import paths
from xpunorm._build.toolchain import run

ROOT = Path(__file__).resolve().parent.parent
# intel-sycl-rt, and the dpctl that goes with it. These are the runtimes of torch 2.8, 2.9, 2.10 and 2.13.
RUNTIMES = {"2025.1.1": None, "2025.2.1": None, "2025.3.3": "0.21.1", "2026.0.0": "0.22.1"}
_RUNTIME_TESTS = (
    "tests/test_harness.py",
    "tests/test_values.py",
    "tests/test_sycl_runtime.py",
    "tests/test_sycl_graph.py",
)


def _environment(name: str, *requirements: str, on_top: bool = True) -> Path:
    """Its Python. `on_top` puts it in front of this one, so that torch is not installed again."""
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


def _passes(python: Path | str, *arguments: str, **variables: str) -> bool:
    return subprocess.run([python, "-m", *arguments], cwd=ROOT, env=os.environ | variables).returncode == 0


def _runtime_python(version: str) -> Path:
    dpctl = [f"dpctl=={RUNTIMES[version]}"] if RUNTIMES[version] else []
    return _environment(f"sycl-{version}", f"intel-sycl-rt=={version}", f"intel-opencl-rt=={version}", *dpctl)


def _runtime(version: str) -> bool:
    tests = ("pytest", "-q", *_RUNTIME_TESTS, "-k", "not triton and not torch-", f"--require-sycl={version}")
    return _passes(_runtime_python(version), *tests)


def _dpctl() -> bool:
    versions = [version for version, dpctl in RUNTIMES.items() if dpctl]
    return all(
        _passes(_runtime_python(v), "pytest", "-q", "tests/matrix/check_dpctl.py", f"--require-sycl={v}")
        for v in versions
    )


def _ipex() -> bool:
    packages = (
        "torch==2.8.0",
        "intel-extension-for-pytorch==2.8.0",
        "intel-sycl-rt==2025.1.1",
        "intel-opencl-rt==2025.1.1",
    )
    python = _environment("ipex", *packages, "pytest", "tqdm", on_top=False)
    # The oldest torch that is supported, so the tests of how the ops fit into torch run here too.
    tests = (
        "tests/matrix/check_ipex.py",
        "tests/test_ipex.py",
        "tests/test_torch_integration.py",
        "tests/test_errors.py",
    )
    return _passes(python, "pytest", "-q", *tests, "-k", "not triton", "--require-sycl=2025.1.1")


def _amx() -> bool:
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/keep_reallocated.so"
        run("g++", "-O2", "-shared", "-fPIC", ROOT / "tests/matrix/keep_reallocated.cpp", "-o", library)
        preload = f"{library} {os.environ.get('LD_PRELOAD', '')}"
        tests = ("pytest", "-q", "-rs", "-n", "auto", "tests/matrix/check_amx.py", "--require-sycl=any")
        return _passes(sys.executable, *tests, LD_PRELOAD=preload, CL_CONFIG_CPU_TARGET_ARCH="sapphirerapids")


def _triton(gpus: tuple[str, ...], requirement: str) -> bool:
    python = _environment(requirement.replace("==", "-"), requirement)
    return all([_passes(python, "tools.triton_audit", gpu, TRITON_INTERPRET="0") for gpu in gpus])  # noqa: C419


CHECKS: dict[str, Callable[[], bool]] = {
    **{f"sycl-{version}": partial(_runtime, version) for version in RUNTIMES},
    "intel-plans": partial(
        _passes, sys.executable, "pytest", "-q", "-n", "auto", "tests/test_intel_plans.py", "--every-plan"
    ),
    "amx": _amx,
    "dpctl": _dpctl,
    "ipex": _ipex,
    "triton-xpu": partial(_triton, ("bmg", "dg2-g10"), "triton-xpu==3.3.0b1"),
    "rocm": partial(_triton, ("gfx942", "gfx1100"), "triton==3.7.1"),
    # Those of torch 2.8 and 2.14.
    **{f"cuda-triton-{version}": partial(_triton, ("sm_90",), f"triton=={version}") for version in ("3.4.0", "3.8.0")},
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=list(CHECKS))
    outcomes = []
    for name in parser.parse_args().only:
        print(f"\n== {name}", flush=True)
        began = time.monotonic()
        outcomes.append((name, CHECKS[name](), time.monotonic() - began))
    print(
        "",
        *(f"{name:18} {'passed' if passed else 'FAILED'} in {seconds:.0f} s" for name, passed, seconds in outcomes),
        sep="\n",
    )
    return int(not all(passed for _, passed, _ in outcomes))


if __name__ == "__main__":
    sys.exit(main())
