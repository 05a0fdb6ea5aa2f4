"""Runs the checks that each need an environment of their own."""

import argparse
import os
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

from xpunorm._build.toolchain import run, unsupported_host

from . import outcomes
from .environments import RUNTIMES, TRITON_XPU, python_with, runtime_python, triton_python
from .gpus import GPUS
from .outcomes import ROOT, Check, Outcome, of_module, of_tests

_RUNTIME_TESTS = (
    "tests/test_harness.py",
    "tests/test_values.py",
    "tests/test_sycl_runtime.py",
    "tests/test_sycl_graph.py",
)
_EXECUTOR_TESTS = ("tests/test_executor.py", "tests/test_programs.py")


def _runtime(version: str) -> Outcome:
    chosen = ("-k", "not triton and not torch-", "--every-size", f"--require-sycl={version}")
    return of_tests([runtime_python(version)], *_RUNTIME_TESTS, *chosen)


def _intel_plans() -> Outcome:
    return of_tests([sys.executable], "-n", "auto", "tests/test_intel_plans.py", "--every-plan")


def _dpctl() -> Outcome:
    """Each launcher on dpctl's own queues, and then the runtime's tests through the launcher on dpctl's library."""
    own_queues, through_dpctl = (
        ("tests/matrix/check_dpctl.py",),
        (*_RUNTIME_TESTS[2:], *_EXECUTOR_TESTS, "-k", "not triton"),
    )
    return outcomes.worst(
        of_tests([runtime_python(version)], *tests, f"--require-sycl={version}", XPUNORM_LAUNCHER=launcher)
        for version in filter(RUNTIMES.get, RUNTIMES)
        for launcher, tests in (("own", own_queues), ("dpctl", own_queues + through_dpctl))
    )


def _ipex() -> Outcome:
    packages = (
        "torch==2.8.0",
        "intel-extension-for-pytorch==2.8.0",
        "intel-sycl-rt==2025.1.1",
        "intel-opencl-rt==2025.1.1",
    )
    python = python_with(
        "ipex", *packages, "hypothesis", "platformdirs", "pydantic", "pytest", "tqdm", "transformers", on_top=False
    )
    # The oldest torch that is supported, so the tests of how the ops fit into torch run here too.
    tests = (
        "tests/matrix/check_ipex.py",
        "tests/test_ipex.py",
        "tests/test_torch_integration.py",
        "tests/test_errors.py",
        "tests/test_odd_memory.py",
        "tests/test_graph_rules.py",
        "tests/test_graph_copies.py",
        "tests/test_optimize_generation.py",
        "tests/test_replay.py",
        *_EXECUTOR_TESTS,
        "tests/test_patch_models.py::test_a_patched_model_compiles_with_no_graph_break",
    )
    return of_tests([python], *tests, "-k", "not triton", "--require-sycl=2025.1.1")


@cache
def _newest_python() -> Path:
    """Returns a Python with xpunorm's entry points and with vLLM, which brings the newest supported torch."""
    packages = ("vllm==0.33.0", "torch==2.14.0", "comfy-kitchen==0.2.44", "hypothesis", "pytest")
    runtime = ("intel-sycl-rt==2026.1.0", "intel-opencl-rt==2026.1.0")
    return python_with("newest", *packages, *runtime, "--editable", str(ROOT), on_top=False)


def _with_the_newest(*tests: str, **environment: str) -> Outcome:
    return of_tests([_newest_python()], *tests, "-k", "not triton", "--require-sycl=2026.1.0", **environment)


def _amx() -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/keep_reallocated.so"
        run("g++", "-O2", "-shared", "-fPIC", ROOT / "tests/matrix/keep_reallocated.cpp", "-o", library)
        preload = f"{library} {os.environ.get('LD_PRELOAD', '')}"
        tests = ("-n", "auto", "tests/matrix/check_amx.py", "--require-sycl=any")
        return of_tests([sys.executable], *tests, LD_PRELOAD=preload, CL_CONFIG_CPU_TARGET_ARCH="sapphirerapids")


def _nvidia_tiles() -> Outcome:
    return of_tests([sys.executable], "-n", "auto", "tests/matrix/check_nvidia_tiles.py", "--require-sycl=any")


def _triton(gpus: tuple[str, ...], requirement: str) -> Outcome:
    python = triton_python(requirement)
    return outcomes.worst(of_module([python], "tools.triton_audit", gpu, TRITON_INTERPRET="0") for gpu in gpus)


def _where_sycl_runs(check: Check) -> Check:
    return lambda: Outcome("skipped", reason) if (reason := unsupported_host()) else check()


_OF_INTELS_STACK: dict[str, Check] = {
    **{f"sycl-{version}": partial(_runtime, version) for version in RUNTIMES},
    "intel-plans": _intel_plans,
    "amx": _amx,
    "nvidia-tiles": _nvidia_tiles,
    "dpctl": _dpctl,
    "ipex": _ipex,
    "torch-2.14": partial(_with_the_newest, *_EXECUTOR_TESTS, "tests/test_odd_memory.py", "tests/test_graph_copies.py"),
    "vllm": partial(_with_the_newest, "tests/matrix/check_vllm.py", VLLM_TARGET_DEVICE="cpu"),
    "comfy": partial(_with_the_newest, "tests/matrix/check_comfy.py"),
    "triton-xpu": partial(_triton, tuple(GPUS), TRITON_XPU),
}
CHECKS: dict[str, Check] = {
    **{name: _where_sycl_runs(check) for name, check in _OF_INTELS_STACK.items()},
    "rocm": partial(_triton, ("gfx942", "gfx1100"), "triton==3.7.1"),
    # Those of torch 2.8, 2.11 and 2.14.
    **{f"cuda-triton-{each}": partial(_triton, ("sm_90",), f"triton=={each}") for each in ("3.4.0", "3.6.0", "3.8.0")},
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=list(CHECKS))
    found = outcomes.run_all({name: CHECKS[name] for name in parser.parse_args().only})
    return int(outcomes.worst(found).state == "FAILED")


if __name__ == "__main__":
    sys.exit(main())
