"""What a user would wait for, on the driver that `make driver` starts: compiling, and the host's part of a launch."""

import argparse
import json
import statistics
import time
from pathlib import Path

import torch

import xpunorm
from xpunorm import testing
from xpunorm._backends.sycl import backend
from xpunorm._backends.sycl.kernel_call import KernelCall
from xpunorm._backends.sycl.limits import Limits
from xpunorm._backends.tuned import arrange
from xpunorm._bench import timing
from xpunorm._core.errors import Unsupported

from . import absent_gpu, problems


def first_calls(limits: Limits) -> list[list[KernelCall]]:
    """Returns the kernels of each distinct forward or backward of the harness's cases."""
    found = {}
    for problem in problems.problems_of(absent_gpu.cases()):
        try:
            calls = backend.BACKEND.plan(arrange(problem), limits).calls
        except Unsupported:
            continue
        found[tuple(call.variant for call in calls)] = calls
    return list(found.values())


def compile_seconds(share: int, shares: int) -> dict[str, float]:
    """Returns how long the driver takes to compile each kernel in this process's share of them."""
    with absent_gpu.serving_cpu_tensors() as runtime:
        kernels = {str(call.variant): call for calls in first_calls(runtime.limits) for call in calls}
        seconds = {}
        for variant, call in list(kernels.items())[share::shares]:
            began = time.perf_counter()
            runtime.kernel(call, absent_gpu.queue())
            seconds[variant] = time.perf_counter() - began
    return seconds


def median_and_worst(seconds: dict[str, float], limits: Limits) -> tuple[float, float]:
    """Returns the median and the worst time of a first call, if each had to compile all its kernels."""
    totals = [sum(seconds[str(call.variant)] for call in calls) for calls in first_calls(limits)]
    return statistics.median(totals), max(totals)


def host_microseconds() -> dict[str, float]:
    x, weight = torch.ones(1, 4096, dtype=torch.bfloat16), torch.ones(4096, dtype=torch.bfloat16)
    with absent_gpu.serving_cpu_tensors() as runtime:
        (problem,) = problems.problems_of(
            [testing.Case("rms_norm", (1, 4096), x.dtype, {"weight": None}, grads="none")]
        )
        (call,) = backend.BACKEND.plan(arrange(problem), runtime.limits).calls
        block = bytes(call.kernel.args())
        submit = runtime.bind(call, lambda: block)
        calls = {"submission": lambda: submit(1), "call": lambda: xpunorm.rms_norm(x, (4096,), weight, backend="sycl")}
        return timing.host_microseconds(calls, absent_gpu.CPU, calls=50)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--share", type=int, nargs=2, help="compile this one of so many shares; default: time launches")
    options = parser.parse_args()
    options.output.write_text(json.dumps(compile_seconds(*options.share) if options.share else host_microseconds()))


if __name__ == "__main__":
    main()
