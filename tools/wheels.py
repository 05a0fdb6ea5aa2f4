"""Builds a release's wheels for Linux and for Windows, and its sdist, into `dist/`. All are made on one Linux machine.

The compilers for the host code come from conda-forge, so nothing depends on how new this machine's system is.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from xpunorm._build import driver, paths
from xpunorm._build.toolchain import BuildError, HostCompiler, from_conda_forge, this_machines_compiler

from .outcomes import ROOT

DIST = ROOT / "dist"
LINUX, WINDOWS = "manylinux_2_28_x86_64", "win_amd64"
WINDOWS_PYTHON = "3.12"


def windows_python() -> Path:
    """Returns the folder of a Python for Windows, which brings the C and C++ runtimes with it."""
    specs = (f"python={WINDOWS_PYTHON}", "ucrt", "vc14_runtime")
    return from_conda_forge(paths.user_cache() / f"windows-python-{WINDOWS_PYTHON}", *specs, subdir="win-64")


def _for_linux() -> HostCompiler:
    """RHEL 8's compiler and C library, which are as old as any that torch runs on."""
    prefix = from_conda_forge(paths.user_cache() / "gcc-8-glibc-2.28", "gxx_impl_linux-64=8.5", "sysroot_linux-64=2.28")
    return this_machines_compiler()._replace(command=str(prefix / "bin" / "x86_64-conda-linux-gnu-g++"))


def for_windows() -> HostCompiler:
    """MinGW. The executor speaks only C to Python and to dpctl, so it can carry a C++ runtime of its own."""
    prefix, python = from_conda_forge(paths.user_cache() / "mingw-14", "gxx_impl_win-64=14"), windows_python()
    linked = ("-static", str(python / "python3.dll"))
    return HostCompiler(str(prefix / "bin" / "x86_64-w64-mingw32-g++"), python / "include", linked, for_windows=True)


def newest(platform: str) -> Path:
    """Returns the wheel for that platform that was built last."""
    if not (wheels := list(DIST.glob(f"*-{platform}.whl"))):
        raise BuildError(f"{DIST} has no wheel for {platform}; run `make wheel`")
    return max(wheels, key=lambda path: path.stat().st_mtime)


def _audit(folder: Path) -> None:
    """Fails if the Linux wheel needs more of a system than its tag promises. torch brings libsycl."""
    options = ("--plat", LINUX, "--only-plat", "--exclude", "libsycl.so.*", "--wheel-dir", folder)
    variables = os.environ | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
    subprocess.run([sys.executable, "-m", "auditwheel", "repair", *options, newest(LINUX)], env=variables, check=True)


def main() -> None:
    compilers = {LINUX: _for_linux, WINDOWS: for_windows}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--platform", nargs="+", choices=compilers, default=list(compilers))
    with tempfile.TemporaryDirectory() as name:
        for platform in (platforms := parser.parse_args().platform):
            driver.build(built := Path(name) / platform, fetch_compiler=True, host=compilers[platform]())
            variables = os.environ | {"XPUNORM_PREBUILT": str(built)}
            # This makes the sdist, and then the wheel from that, which shows that the sdist is whole.
            subprocess.run(
                [sys.executable, "-m", "build", "--quiet", "--outdir", DIST, ROOT], env=variables, check=True
            )
        if LINUX in platforms:
            _audit(Path(name) / "audited")


if __name__ == "__main__":
    main()
