"""The whole build."""

from pathlib import Path

from . import images, launchers, paths, toolchain


def build(out: Path, *, fetch_compiler: bool) -> bool:
    """Fills `out` with images and launchers. Says why, and returns False, where that cannot be done."""
    if reason := toolchain.unsupported_host():
        print(f"Not building the SYCL kernels: {reason}. The triton and torch backends need no build.")
        return False
    prefix = toolchain.find_or_fetch() if fetch_compiler else toolchain.find()
    if prefix is None:
        print("Not building the SYCL kernels: no DPC++ was found. `xpunorm build` fetches it and builds them.")
        return False
    out.mkdir(parents=True, exist_ok=True)
    (out / paths.STAMP).unlink(missing_ok=True)
    images.build(prefix, out)
    launchers.build(out)
    paths.stamp(out)
    return True
