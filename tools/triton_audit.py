"""Compiles every Triton kernel for a GPU that is not here, with the configuration it would get there.

For an Intel GPU this needs `triton-xpu` on the path, and goes on through `ocloc`.
"""

import argparse
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from xpunorm import testing
from xpunorm._backends.triton import backend, launch
from xpunorm._backends.triton.kernel_call import KernelCall, Limits
from xpunorm._backends.tuned import arrange
from xpunorm._core.errors import Unsupported
from xpunorm._core.layout import Layout

from . import ocloc, problems
from .gpus import GPUS

_KB = 1024
_OTHER_GPUS = {
    "gfx942": (GPUTarget("hip", "gfx942", 64), Limits("Instinct MI300X", "hip", 304, 16, 64 * _KB)),
    "gfx1100": (GPUTarget("hip", "gfx1100", 32), Limits("Radeon RX 7900 XTX", "hip", 48, 32, 64 * _KB)),
    "sm_90": (GPUTarget("cuda", 90, 32), Limits("H100", "cuda", 132, 32, 227 * _KB, native_fp8=True, descriptors=True)),
}


class _AbsentDevice:
    """All that Triton asks of its driver in order to compile."""

    def __init__(self, target: GPUTarget) -> None:
        self._target = target

    def get_current_target(self) -> GPUTarget:
        return self._target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0


def _intel(gpu: str) -> tuple[GPUTarget, Limits]:
    profile = GPUS[gpu]
    # Triton-XPU would build a helper against the SYCL runtime, only to learn this name.
    parser = type("Parser", (), {"parse_device_arch": staticmethod(lambda _: gpu.partition("-")[0])})
    triton.backends.backends["intel"].compiler.__init__.__globals__["compile_module_from_src"] = lambda *_: parser
    xmx = bool(profile.matrix_types)
    properties = {
        "name": profile.name,
        "architecture": 0,
        "max_work_group_size": profile.max_group,
        "max_num_sub_groups": 64,
        "sub_group_sizes": list(profile.sub_groups),
        "has_fp64": profile.float64,
        "has_subgroup_matrix_multiply_accumulate": xmx,
        "has_subgroup_2d_block_io": xmx and 8 not in profile.sub_groups,
        "has_bfloat16_conversions": True,
    }
    return GPUTarget("xpu", properties, 32), Limits(
        profile.name, "xpu", profile.compute_units // 8, 32, profile.local_memory, float64=profile.float64
    )


def _variants(limits: Limits) -> list[tuple[KernelCall, dict[str, Layout]]]:
    """One of each kernel, dtype and way through it, from the harness's cases."""
    found = {}
    for problem in problems.problems_of(testing.cases()):
        try:
            task = arrange(problem)
            plan = backend.BACKEND.plan(task, limits)
        except Unsupported:
            continue
        for call in plan.calls:
            values = call.values
            sizes = {name: value for name, value in values.items() if isinstance(value, int)}
            wide = sizes.get("WIDTH", sizes.get("N", 0)) > sizes.get("BLOCK", sizes.get("COLUMNS", 0))
            options = (values.get(name) for name in ("CENTER", "LIMIT", "MEASURE", "FROM_OUTPUT", "NARROW"))
            dtype = task.dtype if call.module == "gemm" else values.get("REAL")
            key = (call.kernel, dtype, wide, "gate" in call.tensors, bool(call.descriptors), *options)
            found[key] = (call, task.layouts | plan.scratch)
    return list(found.values())


def _fault(compiled: Any, gpu: str, limits: Limits) -> str | None:  # noqa: ANN401
    if compiled.metadata.shared > limits.shared_memory:
        return f"needs {compiled.metadata.shared} bytes of shared memory"
    if gpu in _OTHER_GPUS:
        return None if compiled.asm["hsaco" if limits.kind == "hip" else "cubin"] else "has no machine code"
    return ocloc.compile_image(compiled.asm["spv"], gpu).error or None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gpu", choices=[*GPUS, *_OTHER_GPUS])
    gpu = parser.parse_args().gpu
    target, limits = _OTHER_GPUS.get(gpu) or _intel(gpu)
    triton.runtime.driver.set_active(_AbsentDevice(target))
    variants, failed = _variants(limits), 0
    for call, layouts in variants:
        try:
            fault = _fault(launch.compile_call(call, layouts), gpu, limits)
        except Exception as error:
            while error.__cause__ is not None:
                error = error.__cause__  # type: ignore[assignment]
            fault = f"does not compile: {str(error)[-400:]}"
        if fault:
            failed += 1
            print(f"{gpu}: {call} {fault}", flush=True)
    kernels = ", ".join(sorted({call.kernel for call, _ in variants}))
    print(f"Triton {triton.__version__} for {gpu}: {len(variants) - failed} of {len(variants)} compiled ({kernels})")
    return int(failed > 0)


if __name__ == "__main__":
    raise SystemExit(main())
