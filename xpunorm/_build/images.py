"""Compiles `sycl_src` to one SPIR-V or PTX image per kernel and target."""

import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .._schema import abi
from . import paths, spirv
from .catalog import KERNELS, PTX, Kernel, Target
from .toolchain import BuildError, run

# DPC++ defaults to fast math, flushed denormals and 32-bit ids; each would break the contract.
_FLAGS = (
    "-fsycl -fsycl-device-only -std=c++20 -O3 -fno-fast-math -no-ftz -ffp-contract=on -fno-math-errno"
    " -fno-sycl-id-queries-fit-in-int -fno-sycl-instrument-device-code -Wall -Wno-pass-failed"
).split()
_PTX_FLAGS = (
    "-fsycl-targets=nvptx64-nvidia-cuda -Xsycl-target-backend --cuda-gpu-arch=sm_80 -nocudalib"
    " -Xclang -target-feature -Xclang +ptx80 -Xclang -mlink-builtin-bitcode -Xclang"
).split()
_PTX_BUILTINS = "lib/clc/remangled-l64-signed_char.libspirv-nvptx64-nvidia-cuda.bc"
# Only what the kernels need, so that older drivers accept the images.
_SPIRV_EXTENSIONS = (
    "-spirv-ext=-all,+SPV_KHR_no_integer_wrap_decoration,+SPV_INTEL_subgroups,+SPV_INTEL_joint_matrix"
    ",+SPV_KHR_cooperative_matrix,+SPV_INTEL_2d_block_io,+SPV_INTEL_subgroup_matrix_multiply_accumulate"
    ",+SPV_INTEL_bfloat16_conversion"
)
# An Intel GPU gives a thread twice the registers if an engine holds half the threads. This is what SYCL's grf_size
# property becomes, but DPC++ drops that property from a kernel that is a free function.
_MANY_REGISTERS = "num-thread-per-eu 4"


def _unit(kernels: list[Kernel]) -> str:
    """Returns one C++ source for all these kernels, since the SYCL headers take longer to compile than they do."""
    lines = [f'#include "{kernels[0].header}"']
    lines += [f"XPUNORM_KERNEL({kernel.name}, {kernel.args.__name__}, {kernel.function})" for kernel in kernels]
    return "\n".join([*lines, ""])


def _tidy_ptx(text: str) -> str:
    # DPC++ adds a copy of each kernel for launches with a global offset, which the driver would compile too.
    text = re.sub(r"^\.weak \.entry \w+_with_offset\(.*?^}$", "", text, flags=re.MULTILINE | re.DOTALL)
    text = re.sub(r"\s*(//.*)?\n\s*", "\n", text)  # comments and indents, which are a tenth of the packed size
    return text.replace(".weak .entry", ".visible .entry")


def check(image: bytes, kernel: Kernel, target: Target) -> None:
    """Refuses an image that would load on one device and misbehave on another."""
    if target.format == "ptx":
        imports = re.findall(r"\.extern \.func.*?(\w+)\s*\(\s*$", image.decode(), re.MULTILINE)
        holds_double = b".f64" in image
        if b"__local_depot" in image:
            raise BuildError(f"{kernel.file(target)} keeps an array or its arguments on the stack, which is slow")
    else:
        module = spirv.Module(image)
        imports, holds_double = module.imports, module.holds_double
        if module.sub_group_size != target.sub_group:
            raise BuildError(f"{kernel.file(target)} asks for sub-group size {module.sub_group_size}")
        if module.rounds_through_float16:
            raise BuildError(f"{kernel.file(target)} converts to float16 and back, which most Intel drivers undo")
    if imports:
        raise BuildError(f"{kernel.file(target)} imports {imports}, and no device library is linked")
    if holds_double and "f64" not in kernel.name:
        raise BuildError(f"{kernel.file(target)} holds a double, which Arc A-series GPUs cannot compile")


def compile_kernels(prefix: Path, kernels: list[Kernel], target: Target, out: Path, sources: Path) -> None:
    """Compiles kernels that share a header."""
    tools = prefix / "bin" / "compiler"
    flags = [*_FLAGS, f"-DXPUNORM_SUB_GROUP={target.sub_group}", "-I.", f"-I{sources}"]
    if target.format == "ptx":
        flags += [*_PTX_FLAGS, str(prefix / _PTX_BUILTINS)]
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        (work / "abi.hpp").write_text(abi.header(), "utf-8")
        (work / "unit.cpp").write_text(_unit(kernels), "utf-8")
        run(prefix / "bin" / "icpx", *flags, "unit.cpp", "-o", "unit.bc", cwd=work)
        split = ("-split=kernel", "-emit-only-kernels-as-entry-points", "-symbols", "-O2")
        run(tools / "sycl-post-link", *split, "-o", "unit.table", "unit.bc", cwd=work)
        modules = {symbols.read_text("utf-8").strip(): symbols.with_suffix(".bc") for symbols in work.glob("*.sym")}
        for kernel in kernels:
            image = work / kernel.file(target)
            if target.format == "ptx":
                run(tools / "llc", "-O3", "-mcpu=sm_80", "-mattr=+ptx80", modules[kernel.entry], "-o", image)
                image.write_text(_tidy_ptx(image.read_text("utf-8")), "utf-8")
            else:
                run(
                    tools / "llvm-spirv",
                    "-spirv-max-version=1.3",
                    _SPIRV_EXTENSIONS,
                    modules[kernel.entry],
                    "-o",
                    image,
                )
                if kernel.on_the_engine:
                    image.write_bytes(spirv.Module(image.read_bytes()).annotated(kernel.entry, _MANY_REGISTERS))
            check(image.read_bytes(), kernel, target)
            shutil.copyfile(image, out / image.name)


def _cache_folder(prefix: Path, kernels: list[Kernel], target: Target) -> Path:
    """Returns a folder that is named after all the unit's sources, so that a change rebuilds only what it touches."""
    folders = ("common", Path(kernels[0].header).parent)
    files = [Path(__file__), *(f for folder in folders for f in sorted((paths.sources() / folder).glob("*.hpp")))]
    recipe = f"{prefix}{target}{abi.header()}{_unit(kernels)}".encode() + b"".join(f.read_bytes() for f in files)
    return paths.user_cache() / "images" / hashlib.sha256(recipe).hexdigest()[:16]


def build(prefix: Path, out: Path, targets: Collection[Target]) -> None:
    if PTX in targets and not all((prefix / needed).exists() for needed in (_PTX_BUILTINS, "bin/compiler/llc")):
        print(f"The DPC++ in {prefix} cannot make PTX, so the sycl backend will not run on NVIDIA GPUs.")
        targets = set(targets) - {PTX}
    units: dict[tuple[str, Target], list[Kernel]] = {}
    for kernel in KERNELS:
        for target in kernel.targets:
            if target in targets:
                units.setdefault((kernel.header, target), []).append(kernel)

    def build_unit(unit: tuple[str, Target]) -> str:
        kernels, target = units[unit], unit[1]
        folder = _cache_folder(prefix, kernels, target)
        cached = (folder / "complete").exists()
        if not cached:
            folder.mkdir(parents=True, exist_ok=True)
            compile_kernels(prefix, kernels, target, folder, paths.sources())
            (folder / "complete").touch()
        for kernel in kernels:
            shutil.copyfile(folder / kernel.file(target), out / kernel.file(target))
        return f"{unit[0]} for {target.name}: {len(kernels)} images{', up to date' if cached else ''}"

    slowest_first = sorted(units, key=lambda unit: (unit[1].format != "ptx", -len(units[unit])))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for done, line in enumerate(pool.map(build_unit, slowest_first), 1):
            print(f"[{done}/{len(units)}] {line}", flush=True)
