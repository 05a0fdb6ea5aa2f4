"""Compiles the Triton kernels for a GPU that is not here, with the configurations that they would get there.

For an Intel GPU this needs `triton-xpu` on the path, and goes on through `ocloc`.
"""

import argparse
import multiprocessing
import re
from functools import cache
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from xpunorm import testing
from xpunorm._backends.triton import backend, compat, direct, launch
from xpunorm._backends.triton.kernel_call import KernelCall, Limits, intel_limits
from xpunorm._backends.tuned import arrange
from xpunorm._build import spirv
from xpunorm._core.errors import Unsupported
from xpunorm._core.layout import Layouts
from xpunorm._core.matrices import GemmTask
from xpunorm._schema.operands import BROADCAST

from . import ocloc, problems
from .gpus import GPUS, TOPOLOGIES

_KB = 1024
_OTHER_GPUS = {
    "gfx942": (GPUTarget("hip", "gfx942", 64), Limits("Instinct MI300X", "hip", 304, 16, 64 * _KB)),
    "gfx1100": (GPUTarget("hip", "gfx1100", 32), Limits("Radeon RX 7900 XTX", "hip", 48, 32, 64 * _KB)),
    "sm_90": (
        GPUTarget("cuda", 90, 32),
        Limits(
            "H100",
            "cuda",
            132,
            32,
            227 * _KB,
            native_fp8=True,
            descriptors=True,
            short_tiles=compat.pads_rows(),
        ),
    ),
}
_WAYS = (
    "CENTER", "LIMIT", "MEASURE", "FROM_OUTPUT", "NARROW", "NORMALISE", "HALVES", "DENSE_TABLES", "WHOLE_MATRICES",
    "GLU",
)  # fmt: skip
_GEMMS = ("rms_norm_linear", "linear_rms_norm")
Variant = tuple[KernelCall, Layouts]


class _AbsentDevice:
    """A stand-in for Triton's driver, with all that Triton asks of one in order to compile."""

    def __init__(self, target: GPUTarget) -> None:
        self._target = target

    def get_current_target(self) -> GPUTarget:
        return self._target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0


def intel_properties(gpu: str) -> dict[str, object]:
    """Returns that GPU's properties, as `torch.xpu.get_device_capability` would give them."""
    profile, (slices, cores, _) = GPUS[gpu], TOPOLOGIES[gpu]
    xmx = bool(profile.matrix_types)
    return {
        "name": profile.name,
        "architecture": 0,
        "gpu_eu_count": profile.compute_units,
        "gpu_subslice_count": slices * cores,
        "max_work_group_size": profile.max_group,
        "max_num_sub_groups": profile.max_group // min(profile.sub_groups),
        "sub_group_sizes": list(profile.sub_groups),
        "has_fp64": profile.float64,
        "has_subgroup_matrix_multiply_accumulate": xmx,
        "has_subgroup_2d_block_io": xmx and 8 not in profile.sub_groups,
        "has_bfloat16_conversions": True,
    }


def limits_of(gpu: str) -> Limits:
    if gpu in _OTHER_GPUS:
        return _OTHER_GPUS[gpu][1]
    return intel_limits(argparse.Namespace(**intel_properties(gpu)), GPUS[gpu].local_memory)


@cache
def pretend(gpu: str) -> None:
    """Makes this process's Triton compile for that GPU from now on."""
    if gpu in GPUS:
        names = triton.backends.backends["intel"].compiler.__init__.__globals__
        # Triton-XPU would build a helper against the SYCL runtime, only to learn this name.
        parser = type("Parser", (), {"parse_device_arch": staticmethod(lambda _: gpu.partition("-")[0])})
        names["compile_module_from_src"] = lambda *_: parser
        # Version 3.3 compiles with fast math. Those of torch 2.8 and later do not.
        names["intel"].set_fast_math = lambda *_: None
    target = GPUTarget("xpu", intel_properties(gpu), 32) if gpu in GPUS else _OTHER_GPUS[gpu][0]
    triton.runtime.driver.set_active(_AbsentDevice(target))


def _structure(call: KernelCall, with_tiles: bool) -> tuple[object, ...]:
    """Calls that agree on this take the same way through their kernel."""
    values = call.flat_values
    sizes = {name: value for name, value in values.items() if isinstance(value, int)}
    wide = sizes.get("WIDTH", sizes.get("N", 0)) > sizes.get("BLOCK", sizes.get("COLUMNS", 0))
    options = (bool(values.get(name)) for name in _WAYS)
    steps = (
        values.get("BLOCKS", 1) != 1,
        "gelu" in str(values.get("ACTIVATION")),
        bool({*BROADCAST} & {*call.tensors}),
        getattr(call.values.get("Q"), "KIND", ""),
    )
    tile = (sizes.get("ROWS") == 1, sizes.get("ALIGN") == 1, call.warps) if with_tiles else ()
    rows = sizes.get("ROWS") if with_tiles and call.kernel in _GEMMS else None
    return (
        call.kernel,
        values.get("REAL"),
        wide,
        "gate" in call.tensors,
        bool(call.descriptors),
        *options,
        *steps,
        *tile,
        rows,
    )


def _weight(variant: Variant) -> tuple[int, int]:
    """Returns a rank for a call: of two with one structure, the higher needs more registers."""
    call, layouts = variant
    tensors = sum(layouts[name].dtype.itemsize + 4 for name in call.tensors.values() if name in layouts)
    return tensors, sum(bool(value) for value in call.flat_values.values())


def variants(gpu: str, everything: bool = False) -> list[Variant]:
    """Returns the heaviest call of each structure. Where spills are looked for, each shape of tile is a structure."""
    limits, intel = limits_of(gpu), gpu in GPUS
    found = []
    for problem in problems.all_problems() if intel else problems.problems_of(testing.cases()):
        try:
            task = arrange(problem)
            plan = backend.BACKEND.plan(task, limits)
        except Unsupported:
            continue
        for call in plan.calls:
            dtype = task.dtype if isinstance(task, GemmTask) and call.kernel in _GEMMS else None
            structure = (dtype, str(call.values) if everything else None, *_structure(call, intel))
            found.append((structure, (call, task.layouts | plan.scratch)))
    return list(dict(sorted(found, key=lambda each: _weight(each[1]))).values())


def fusable_sums(llvm: str) -> list[str]:
    """Products that a thread both hands to another and adds to. Fused into that sum, the threads' copies differ."""
    origins = {name: name for name in re.findall(r"(%[\w.]+) = fmul", llvm)}
    for name, source in re.findall(r"(%[\w.]+) = (?:bitcast|extractelement) [^%\n]*(%[\w.]+)", llvm):
        if source in origins:
            origins[name] = origins[source]

    def used_by(instruction: str) -> set[str]:
        lines = re.findall(rf"= (?:{instruction}).*", llvm)
        return {origins[name] for line in lines for name in re.findall(r"%[\w.]+", line) if name in origins}

    return sorted(used_by("fadd") & used_by(r".*call.*@\S*(?:shfl|[sS]huffle|permlane|dpp|bpermute|swizzle)"))


def _faults(compiled: Any, variant: Variant, gpu: str) -> list[str]:  # noqa: ANN401
    (call, layouts), shared = variant, compiled.metadata.shared
    checks = {
        f"needs {shared} bytes of shared memory": shared > limits_of(gpu).shared_memory,
        "sums a bare product between threads": bool(fusable_sums(compiled.asm["llir"])),
    }
    if core := limits_of(gpu).intel:
        code = ocloc.compile_image(compiled.asm["spv"], gpu)
        checks[f"does not compile: {code.error}"] = bool(code.error)
        checks[f"spills {code.spill_bytes} bytes"] = code.spill_bytes > 0
        operands = call.values.get("DTYPE", layouts["input"].dtype) if call.kernel in _GEMMS else None
        multiplies = operands in (torch.float16, torch.bfloat16) and call.values["ROWS"] != 1
        checks["has no dpas"] = multiplies and core.multiplies and not code.dpas
        # That kernel rounds only what it multiplies, and without the engine the product is then just more exact.
        if call.kernel != "rms_norm_linear":
            checks["converts to float16 and back"] = spirv.Module(compiled.asm["spv"]).rounds_through_float16
    else:
        checks["has no machine code"] = not compiled.asm["hsaco" if limits_of(gpu).kind == "hip" else "cubin"]
    if limits_of(gpu).kind == "cuda" and not call.descriptors:
        plain, arguments = compat.cuda_launch(compiled), list(launch.launch_arguments(call, layouts).values())
        checks["has no native launch"] = plain is None or direct.block_of(*plain[:2], arguments) is None
    return [fault for fault, found in checks.items() if found]


def audit(job: tuple[str, Variant]) -> str:
    """Returns what is wrong, if anything."""
    gpu, (call, layouts) = job
    pretend(gpu)
    try:
        faults = _faults(launch.compile_call(call, layouts), (call, layouts), gpu)
    except Exception as error:
        while error.__cause__ is not None:
            error = error.__cause__  # type: ignore[assignment]
        faults = [f"does not compile: {str(error)[-400:]}"]
    tensors = ", ".join(f"{name}: {layouts[name].dtype}" for name in call.tensors.values() if name in layouts)
    return f"{gpu}: {call} with {call.warps} warps {', '.join(faults)} ({tensors})" if faults else ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gpu", choices=[*GPUS, *_OTHER_GPUS])
    parser.add_argument("--every-variant", action="store_true", help="not only the heaviest of each kind; slow")
    options = parser.parse_args()
    chosen, failed = variants(options.gpu, options.every_variant), 0
    with multiprocessing.get_context("spawn").Pool() as pool:
        for fault in filter(None, pool.imap(audit, [(options.gpu, variant) for variant in chosen])):
            failed += 1
            print(fault, flush=True)
    kernels = ", ".join(sorted({call.kernel for call, _ in chosen}))
    print(f"Triton {triton.__version__} for {options.gpu}: {len(chosen) - failed} of {len(chosen)} passed ({kernels})")
    return int(failed > 0)


if __name__ == "__main__":
    raise SystemExit(main())
