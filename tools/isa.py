"""Compiles the SPIR-V images for Intel GPUs, and audits the machine code of what the planner picks."""

import argparse
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from tqdm import tqdm

from xpunorm._backends.sycl import backend
from xpunorm._backends.sycl.kernel_call import KernelCall
from xpunorm._backends.sycl.limits import Limits
from xpunorm._backends.tuned import arrange
from xpunorm._bench.results import markdown
from xpunorm._build import catalog, spirv
from xpunorm._core.errors import Unsupported
from xpunorm._schema.abi import Phase
from xpunorm._schema.operands import SUMMED_GRADIENTS
from xpunorm._schema.ops import LINEAR, LINEAR_NORM, NORM_LINEAR

from . import ocloc, problems
from .gpus import GPUS, images_for

# Variants of an image that agree on these hold the same arrays in registers.
_STRUCTURE = ("center", "gate_first", "from_output", "phase", "input_norm", "output_norm", "gate_type", "residual_type")
# With one of these steps, the planner's choice of image follows the accumulators, and only these still matter.
_STEPS = ("input_scale_type", "modulation_scale_type", "modulation_shift_type", "cos_type", "block_lanes", "in_blocks")
_STEP_STRUCTURE = ("phase", "dense_tables", "block_lanes", "in_blocks")
_ACCUMULATORS = [f"{name}_type" for name in SUMMED_GRADIENTS]
_SIZES = ("exact", "full", "head_dim", "rotary_dim", "group", "splits", "across", "down")
_GEMM_STRUCTURE = ("weight_type", "input_norm", "output_norm", "gated")
_MANY_REGISTERS = 256
_PER_DPAS = 6  # the most instructions, in the K loop for many rows


def planned_calls(limits: Limits) -> Iterator[KernelCall]:
    for problem in problems.all_problems():
        try:
            yield from backend.BACKEND.plan(arrange(problem), limits).calls
        except Unsupported:
            continue


def _heaviest(calls: list[KernelCall], one_of_each: bool) -> list[KernelCall]:
    """Returns the variant with the most options on: for each structure, or with `one_of_each` for each image."""

    def structure(call: KernelCall) -> tuple[object, ...]:
        if one_of_each:
            return (call.kernel.name,)
        if "weight_type" in call.constants:
            return (call.kernel.name, *(call.constants.get(name) for name in _GEMM_STRUCTURE))
        if any(call.constants.get(name) for name in _STEPS):
            return (call.kernel.name, *(bool(call.constants.get(name)) for name in _STEP_STRUCTURE))
        accumulators = sum(bool(call.constants.get(name)) for name in _ACCUMULATORS)
        return (call.kernel.name, accumulators, *(bool(call.constants.get(name)) for name in _STRUCTURE))

    def weight(call: KernelCall) -> int:
        return sum(
            value if name.endswith("_type") else 3 * bool(value)
            for name, value in call.constants.items()
            if name not in _SIZES
        )

    return list({structure(call): call for call in sorted(calls, key=weight)}.values())


def _unpicked(calls: list[KernelCall], limits: Limits) -> Iterator[KernelCall]:
    """Yields the images that only a tuning file can ask for, each with the constants of a sibling."""
    for kernel in images_for(limits):
        if all(call.kernel != kernel for call in calls):
            yield replace(next(call for call in calls if call.kernel.args == kernel.args), kernel=kernel)


def _has_block_loop(call: KernelCall) -> bool:
    """Whether the call's main loop should use 2D block loads. Arc A has none."""
    return call.kernel.header == "gemm/many_rows.hpp" and call.target is catalog.SPIRV16


def faults(call: KernelCall, image: bytes, code: ocloc.MachineCode, limits: Limits) -> list[str]:
    module = spirv.Module(image)
    if code.error:
        return [f"does not compile: {code.error}"]
    # The backward's measuring launch stores two sums for each row, and no row.
    narrowest = (
        code.load_bytes if call.constants.get("phase") == Phase.measure else min(code.load_bytes, code.store_bytes)
    )
    checks = {
        f"runs at SIMD {code.simd}, not {call.target.sub_group}": code.simd != call.target.sub_group,
        f"spills {code.spill_bytes} bytes": code.spill_bytes > 0,
        f"needs {code.local_bytes} bytes of local memory": code.local_bytes > limits.local_memory,
        f"loads {code.load_bytes} and stores {code.store_bytes} bytes at most": narrowest < call.access_bytes,
        "has no dpas": call.kernel.on_the_engine and not code.dpas,
        f"has only {code.wide_loads} loads of 16 bytes": code.wide_loads < call.wide_loads,
        f"has {code.registers} registers": call.kernel.on_the_engine and code.registers < _MANY_REGISTERS,
        "holds a double": module.holds_double and "f64" not in call.kernel.name,
        f"imports {module.imports}": bool(module.imports),
    }
    if _has_block_loop(call):
        loop = ocloc.Loop(*code.loop)
        checks |= {
            "has no block load in its K loop": not loop.block_loads,
            "uses local memory in its K loop": loop.local_accesses > 0,
            "waits on a barrier in its K loop": loop.barriers > 0,
            f"has {loop.instructions} instructions for {loop.dpas} dpas": loop.instructions > _PER_DPAS * loop.dpas,
        }
    return [fault for fault, found in checks.items() if found]


def audit(gpu: str, everything: bool, quick: bool = False) -> tuple[list[object], list[str]]:
    """Returns the GPU's row of the summary, and what is wrong."""
    limits = GPUS[gpu]
    calls = list({call.variant: call for call in planned_calls(limits)}.values())
    picked = calls if everything else _heaviest(calls, quick)
    chosen = [*picked, *_unpicked(calls, limits)]
    images = [call.image() for call in chosen]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        codes = list(
            tqdm(pool.map(lambda image: ocloc.compile_image(image, gpu), images), gpu, len(images), disable=None)
        )

    wrong, by_kernel = [], dict[str, list[ocloc.MachineCode]]()
    for at, (call, image, code) in enumerate(zip(chosen, images, codes, strict=True)):
        if at < len(picked):
            by_kernel.setdefault(call.kernel.name, []).append(code)
        if at < len(picked) or code.error:
            wrong += [
                f"{gpu}: {call} {fault}, with {dict(call.variant[1])}" for fault in faults(call, image, code, limits)
            ]

    def extremes(group: list[ocloc.MachineCode]) -> list[int]:
        return [
            max(getattr(code, name) for code in group) for name in ("simd", "registers", "spill_bytes", "local_bytes")
        ]

    header = ["SIMD", "registers", "spilled bytes", "local bytes"]
    rows = [
        [
            name,
            len(group),
            *extremes(group),
            min(c.load_bytes for c in group),
            min(c.store_bytes for c in group),
            min(c.dpas for c in group),
        ]
        for name, group in sorted(by_kernel.items())
    ]
    table = markdown(["kernel", "variants", *header, "load bytes", "store bytes", "dpas"], rows)
    print(f"\n{gpu} ({limits.name})\n{table}")
    for call, code in zip(picked, codes, strict=False):
        if _has_block_loop(call) and (loop := ocloc.Loop(*code.loop)).dpas:
            op = (
                NORM_LINEAR
                if call.constants["input_norm"]
                else LINEAR_NORM
                if call.constants["output_norm"]
                else LINEAR
            )
            print(f"K loop of {call}, in {op}: {loop.instructions / loop.dpas:.1f} instructions for each dpas; {loop}")
    with_dpas = sum(group[0].dpas > 0 for group in by_kernel.values())
    return [gpu, len({call.kernel for call in chosen}), len(picked), *extremes(codes[: len(picked)]), with_dpas], wrong


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", nargs="+", choices=GPUS, default=list(GPUS))
    parser.add_argument("--every-variant", action="store_true", help="not only the heaviest of each kind; slow")
    parser.add_argument("--quick", action="store_true", help="only the heaviest variant of each image")
    options = parser.parse_args()
    print(f"ocloc {ocloc.version()}")
    rows, faults_by_gpu = zip(*(audit(gpu, options.every_variant, options.quick) for gpu in options.gpu), strict=True)
    header = ["GPU", "images", "variants", "SIMD", "registers", "spilled bytes", "most local bytes", "images with dpas"]
    wrong = [fault for found in faults_by_gpu for fault in found]
    print("", markdown(header, rows), "", *wrong, f"{len(wrong)} faults", sep="\n")
    return int(bool(wrong))


if __name__ == "__main__":
    raise SystemExit(main())
