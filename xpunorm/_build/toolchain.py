"""Finds DPC++, or fetches it into the user's cache."""

import asyncio
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Literal, NamedTuple

from . import paths

DPCPP_VERSION = "2025.3.2"
LICENCE = "Intel End User License Agreement for Developer Tools"
HOW_TO_BUILD = (
    "install a release's wheel, which holds all that is built" if sys.platform == "win32" else "run `xpunorm build`"
)


class BuildError(RuntimeError):
    pass


class HostCompiler(NamedTuple):
    """A C++ compiler for the launchers and the native executor, and the system that they are for."""

    command: str
    python_headers: Path
    linked: tuple[str, ...] = ()  # more arguments, for after the source
    for_windows: bool = False


def this_machines_compiler() -> HostCompiler:
    return HostCompiler(os.environ.get("CXX", "g++"), Path(sysconfig.get_path("include")))


def unsupported_host() -> str | None:
    """Returns why neither the SYCL kernels nor the native executor can run on this kind of machine."""
    if sys.platform in ("linux", "win32") and platform.machine() in ("x86_64", "AMD64"):
        return None
    return f"the sycl backend needs Linux or Windows on x86-64, and this is {platform.system()} on {platform.machine()}"


def cannot_build() -> str | None:
    """Returns why they cannot be built here. The wheel for Windows is built on Linux."""
    return unsupported_host() or (f"on Windows, {HOW_TO_BUILD}" if sys.platform == "win32" else None)


def run(*command: str | Path, cwd: Path | None = None) -> str:
    """Runs a tool and returns all that it printed."""
    words = [str(word) for word in command]
    try:
        done = subprocess.run(
            words, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        )
    except OSError as error:
        raise BuildError(f"cannot run {words[0]}: {error}") from error
    if done.returncode:
        raise BuildError(f"{' '.join(words)}\nfailed with status {done.returncode}:\n{done.stdout}")
    return done.stdout


def _cached_prefix() -> Path:
    return paths.user_cache() / f"dpcpp-{DPCPP_VERSION}"


def find() -> Path | None:
    """Returns the prefix of an installed DPC++, else of the one fetched earlier."""
    if icpx := shutil.which("icpx"):
        return Path(icpx).resolve().parent.parent
    return _cached_prefix() if (_cached_prefix() / "complete").exists() else None


def find_or_fetch() -> Path:
    if prefix := find():
        return prefix
    print(f"Fetching oneAPI DPC++ {DPCPP_VERSION} from conda-forge into {_cached_prefix()}")
    print(f"  size: 0.7 GB to download, 3.4 GB installed\n  licence: {LICENCE}", flush=True)
    return from_conda_forge(_cached_prefix(), f"dpcpp_linux-64=={DPCPP_VERSION}")


def from_conda_forge(prefix: Path, *specs: str, subdir: Literal["linux-64", "win-64"] = "linux-64") -> Path:
    """Installs those packages into `prefix`, unless that has been done, and returns it."""
    if (prefix / "complete").exists():
        return prefix
    try:
        import rattler
    except ImportError as error:
        raise BuildError(f"to have {specs[0]} fetched, run `pip install py-rattler`") from error

    async def fetch() -> None:
        host = rattler.VirtualPackage.detect() if subdir == "linux-64" else []
        records = await rattler.solve(["conda-forge"], specs, platforms=[subdir, "noarch"], virtual_packages=host)
        await rattler.install(records, prefix, platform=rattler.Platform(subdir), show_progress=sys.stderr.isatty())

    asyncio.run(fetch())
    (prefix / "complete").touch()
    return prefix
