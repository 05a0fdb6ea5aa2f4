"""The whole build."""

import tempfile
from collections.abc import Collection
from pathlib import Path

from . import executor, images, launchers, toolchain
from .catalog import TARGETS, Target
from .publish import publish


def build(
    out: Path,
    *,
    fetch_compiler: bool,
    targets: Collection[Target] = TARGETS,
    host: toolchain.HostCompiler | None = None,
) -> bool:
    """Fills `out` with the images for those targets, the launchers and the executor.

    Says what cannot be built, and returns whether anything was. With no targets, it needs no DPC++.
    """
    if reason := toolchain.cannot_build():
        print(f"Not building the SYCL kernels: {reason}. The triton and torch backends need no build.")
        return False
    host, has_kernels = host or toolchain.this_machines_compiler(), True
    with tempfile.TemporaryDirectory() as name:
        staged = Path(name)
        if targets and (prefix := toolchain.find_or_fetch() if fetch_compiler else toolchain.find()):
            images.build(prefix, staged, targets)
        elif targets:
            print("Not building the SYCL kernels: no DPC++ was found. `xpunorm build` fetches it and builds them.")
            has_kernels = False
        if has_kernels and not host.for_windows:  # where dpctl's library is the launcher
            launchers.build(staged, host)
        has_executor = executor.build(staged, host)
        publish(staged, out)
    return has_executor or has_kernels
