"""The whole build."""

from pathlib import Path

from . import executor, images, launchers, paths, toolchain


def build(out: Path, *, fetch_compiler: bool) -> bool:
    """Fills `out` with the images, the launchers and the executor. Says what cannot be built, and whether any was."""
    if reason := toolchain.unsupported_host():
        print(f"Not building the SYCL kernels: {reason}. The triton and torch backends need no build.")
        return False
    prefix = toolchain.find_or_fetch() if fetch_compiler else toolchain.find()
    out.mkdir(parents=True, exist_ok=True)
    (out / paths.STAMP).unlink(missing_ok=True)
    if prefix is None:
        print("Not building the SYCL kernels: no DPC++ was found. `xpunorm build` fetches it and builds them.")
    else:
        images.build(prefix, out)
        launchers.build(out)
    has_executor = executor.build(out)
    paths.stamp(out)
    return has_executor or prefix is not None
