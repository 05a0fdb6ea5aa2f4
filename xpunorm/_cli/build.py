"""Build the SYCL kernels for this machine's devices, their launchers and the native executor. It may fetch DPC++."""

import argparse
from pathlib import Path

import torch

from .._build import catalog, driver, paths
from .._build.catalog import PTX, SPIRV8, SPIRV16, TARGETS, Target


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--all", action="store_true", help="build for every kind of device, which takes longer")


def _targets_here() -> set[Target]:
    """Returns the kinds of image that this machine's devices run."""
    targets = {SPIRV16}  # for the CPU, and for most Intel GPUs
    if any(8 in torch.xpu.get_device_properties(at).sub_group_sizes for at in range(torch.xpu.device_count())):
        targets.add(SPIRV8)
    return targets | ({PTX} if torch.cuda.is_available() and not torch.version.hip else set())


def _targets_in(folder: Path) -> set[Target]:
    def files(target: Target) -> list[str]:
        return [kernel.file(target) for kernel in catalog.KERNELS if target in kernel.targets]

    return {target for target in TARGETS if paths.has_built(folder, files(target))}


def run(options: argparse.Namespace) -> int:
    in_checkout = paths.sources().parent != paths.PACKAGE
    out = paths.IN_PACKAGE if in_checkout else paths.in_user_cache()
    # What was built for other devices stays, and what a wheel brought is not built again.
    targets = (set(TARGETS) if options.all else _targets_here()) | _targets_in(out)
    targets -= set() if in_checkout else _targets_in(paths.IN_PACKAGE)
    if driver.build(out, fetch_compiler=True, targets=targets):
        print(f"Built into {out}")
    return 0
