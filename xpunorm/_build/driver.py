"""The whole build."""

import tempfile
from pathlib import Path

from . import executor, images, launchers, toolchain
from .publish import publish


def build(out: Path, *, fetch_compiler: bool) -> bool:
    """Fills `out` with the images, the launchers and the executor. Says what cannot be built, and whether any was."""
    if reason := toolchain.unsupported_host():
        print(f"Not building the SYCL kernels: {reason}. The triton and torch backends need no build.")
        return False
    prefix = toolchain.find_or_fetch() if fetch_compiler else toolchain.find()
    with tempfile.TemporaryDirectory() as name:
        staged = Path(name)
        if prefix is None:
            print("Not building the SYCL kernels: no DPC++ was found. `xpunorm build` fetches it and builds them.")
        else:
            images.build(prefix, staged)
            launchers.build(staged)
        has_executor = executor.build(staged)
        publish(staged, out)
    return has_executor or prefix is not None
