"""Finds DPC++, or fetches it into the user's cache."""

import asyncio
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from . import paths

DPCPP_VERSION = "2025.3.2"
LICENCE = "Intel End User License Agreement for Developer Tools"


class BuildError(RuntimeError):
    pass


def unsupported_host() -> str | None:
    if sys.platform == "linux" and platform.machine() == "x86_64":
        return None
    return f"the sycl backend needs Linux on x86-64, and this is {platform.system()} on {platform.machine()}"


def run(*command: str | Path, cwd: Path | None = None) -> str:
    """Runs a tool and returns all that it printed."""
    words = [str(word) for word in command]
    try:
        done = subprocess.run(words, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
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
    try:
        import rattler
    except ImportError as error:
        raise BuildError("no icpx is on PATH; to have DPC++ fetched, run `pip install py-rattler`") from error
    prefix = _cached_prefix()
    print(f"Fetching oneAPI DPC++ {DPCPP_VERSION} from conda-forge into {prefix}")
    print(f"  size: 0.7 GB to download, 3.4 GB installed\n  licence: {LICENCE}", flush=True)

    async def fetch() -> None:
        specs = [f"dpcpp_linux-64=={DPCPP_VERSION}"]
        records = await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(records, prefix, show_progress=sys.stderr.isatty())

    asyncio.run(fetch())
    (prefix / "complete").touch()
    return prefix
