"""Runs the XPU path on Intel's GPU driver, with no GPU. That shows no result and no speed of a kernel."""

import argparse
import itertools
import json
import os
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from xpunorm._bench.results import markdown
from xpunorm._build.toolchain import BuildError, unsupported_host

from . import absent_gpu, debian, driver_times, outcomes
from .environments import RUNTIMES, TRITON_XPU, runtime_python, triton_python
from .gpus import GPUS
from .outcomes import Check, Outcome

# The Level Zero adapters of each runtime. The second is the default from Arc B on, since 2025.3.
_ADAPTERS = {version: (1,) if version < "2025.3" else (1, 2) for version in RUNTIMES}
_LAUNCHERS = ("own", "dpctl")
_VALIDATED_AND_LOGGED = {
    "ZE_ENABLE_VALIDATION_LAYER": "1",
    "ZE_ENABLE_PARAMETER_VALIDATION": "1",
    "ZEL_ENABLE_LOADER_LOGGING": "1",
    "ZEL_LOADER_LOGGING_LEVEL": "trace",
    "ZEL_LOADER_LOGGING_ENABLE_SUCCESS_PRINT": "1",
    "ZEL_LOADER_LOG_CONSOLE": "1",
}


def _usable(launchers: Sequence[str], version: str) -> list[str]:
    return [each for each in launchers if each == "own" or RUNTIMES[version]]


class Checks:
    """The checks on the driver. They share one folder, so that each GPU's kernels are compiled only once."""

    def __init__(self, folder: Path, versions: list[str]) -> None:
        self._folder, self._versions = folder, versions
        self.compile_rows: list[list[object]] = []
        self.host_rows: list[list[object]] = []

    def _measured(self, gpu: str, version: str, adapter: int, *arguments: str, **more: str) -> dict[str, float]:
        python = absent_gpu.command(runtime_python(version))
        variables = absent_gpu.variables(gpu, adapter, self._folder) | more
        with tempfile.NamedTemporaryFile(dir=self._folder) as output:
            outcome = outcomes.of_module(python, "tools.driver_times", output.name, *arguments, **variables)
            if outcome.state != "passed":
                raise ChildProcessError(outcome.detail)
            return json.load(output)

    def _compile(self, gpu: str, shares: int) -> dict[str, float]:
        def share(index: int) -> dict[str, float]:
            return self._measured(gpu, self._versions[-1], 1, "--share", str(index), str(shares))

        with ThreadPoolExecutor(shares) as pool:
            return {variant: time for times in pool.map(share, range(shares)) for variant, time in times.items()}

    def _times(self, gpu: str) -> Outcome:
        newest = self._versions[-1]
        runtime_python(newest)  # once, before the threads ask for it
        try:
            cold, cached = self._compile(gpu, min(os.cpu_count() or 1, 8)), self._compile(gpu, 1)
            host = {
                (adapter, launcher): [
                    self._measured(gpu, newest, adapter, XPUNORM_LAUNCHER=launcher, XPUNORM_EXECUTOR=executor)
                    for executor in ("native", "python")
                ]
                for adapter in _ADAPTERS[newest]
                for launcher in _usable(_LAUNCHERS, newest)
            }
        except ChildProcessError as failure:
            return Outcome("FAILED", str(failure))
        seconds = [time for each in (cold, cached) for time in driver_times.median_and_worst(each, GPUS[gpu])]
        self.compile_rows.append([gpu, len(cold), *(f"{time:.3f}" for time in seconds)])
        self.host_rows += [
            [gpu, *way, native["submission"], native["call"], python["call"]] for way, (native, python) in host.items()
        ]
        return Outcome("passed", f"{len(cold)} kernels compiled")

    def _tests(self, gpu: str, python: Path, adapter: int, *files: str, **more: str) -> Outcome:
        variables = absent_gpu.variables(gpu, adapter, self._folder) | _VALIDATED_AND_LOGGED | more
        tests = [f"tests/driver/{file}" for file in files]
        return outcomes.of_tests(absent_gpu.command(python), *tests, "--show-capture=no", **variables)

    def _launcher(self, gpu: str, version: str, adapter: int, launcher: str) -> Outcome:
        files = ["check_launcher.py", *(["check_dpctl_queues.py"] if RUNTIMES[version] else [])]
        return self._tests(gpu, runtime_python(version), adapter, *files, XPUNORM_LAUNCHER=launcher)

    def of(self, gpu: str, launchers: list[str], with_triton: bool) -> dict[str, Check]:
        checks: dict[str, Check] = {f"{gpu}, compiling": partial(self._times, gpu)}
        for version in self._versions:
            for adapter, launcher in itertools.product(_ADAPTERS[version], _usable(launchers, version)):
                title = f"{gpu}, SYCL {version}, adapter {adapter}, {launcher} launcher"
                checks[title] = partial(self._launcher, gpu, version, adapter, launcher)
        if with_triton:
            checks[f"{gpu}, Triton-XPU"] = lambda: self._tests(gpu, triton_python(TRITON_XPU), 1, "check_triton_xpu.py")
        return checks


def _why_not() -> str | None:
    if reason := unsupported_host():
        return reason
    try:
        debian.root()
    except BuildError as error:
        return str(error)
    return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", nargs="+", choices=GPUS, default=list(GPUS))
    parser.add_argument("--runtime", nargs="+", choices=RUNTIMES, default=list(RUNTIMES), help="of intel-sycl-rt")
    parser.add_argument("--launcher", nargs="+", choices=_LAUNCHERS, default=list(_LAUNCHERS))
    parser.add_argument("--no-triton", action="store_true", help="leave out Triton-XPU's launcher")
    parser.add_argument("--require", action="store_true", help="fail if a check is skipped")
    parser.add_argument("--quick", action="store_true", help="launch every fifth of the harness's cases")
    options = parser.parse_args()
    os.environ[absent_gpu.CASE_STRIDE] = "5" if options.quick else "1"
    if reason := _why_not():
        print(f"driver skipped: {reason}")
        return int(options.require)
    with tempfile.TemporaryDirectory() as name:
        absent_gpu.prepare(Path(name))
        checks = Checks(Path(name), sorted(options.runtime))
        found = outcomes.run_all(
            {
                title: check
                for gpu in options.gpu
                for title, check in checks.of(gpu, options.launcher, not options.no_triton).items()
            }
        )
    print("\nSeconds that a first call compiles for")
    print(markdown(["GPU", "kernels", "median", "worst", "median, cached", "worst, cached"], checks.compile_rows))
    print(f"\nMicroseconds of host time for rms_norm at 1 x 4096, under SYCL {max(options.runtime)}")
    print(
        markdown(
            ["GPU", "adapter", "launcher", "submission", "call, native executor", "call, Python executor"],
            checks.host_rows,
        )
    )
    return int(outcomes.worst(found).state in (("FAILED", "skipped") if options.require else ("FAILED",)))


if __name__ == "__main__":
    sys.exit(main())
