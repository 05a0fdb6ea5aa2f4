"""Intel's GPU compiler and driver, from Debian's packages. They are unpacked in the user's cache, not installed."""

import shutil
import tempfile
from functools import cache
from pathlib import Path

from filelock import FileLock

from xpunorm._build import paths
from xpunorm._build.toolchain import BuildError, run

_SUITE = "forky"  # Debian 12's compiler aborts on what DPC++ 2025 writes
_PACKAGES = ("intel-ocloc", "libigc2", "libigdfcl2", "libze-intel-gpu1", "libze1", "libze-dev")
_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
_APT_STATE = {
    "Etc::SourceList": "sources.list",
    "Etc::SourceParts": "none",
    "State::Lists": "lists",
    "State::Status": "status",
    "Cache": "cache",
}


def _fetch(root: Path) -> None:
    """Downloads and unpacks the packages. The apt state is private and empty, so that the C library comes too."""
    targets = ("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)")
    listed = run(*targets) if shutil.which("apt-get") else ""
    mirror = next((uri for uri in listed.split() if uri.rstrip("/").endswith("/debian")), None)
    if mirror is None or not _KEYRING.exists():
        raise BuildError("Intel's GPU compiler and driver can be fetched only on Debian")
    print(f"Fetching Intel's GPU compiler and driver from Debian's {_SUITE} suite into {root} (85 MB)", flush=True)
    with tempfile.TemporaryDirectory() as name:
        state = Path(name)
        for folder in ("lists/partial", "cache/archives/partial"):
            (state / folder).mkdir(parents=True)
        (state / "status").touch()
        (state / "sources.list").write_text(f"deb [signed-by={_KEYRING}] {mirror} {_SUITE} main\n")
        apt = ["apt-get", *(f"-oDir::{key}={state / value}" for key, value in _APT_STATE.items())]
        run(*apt, "update")
        run(*apt, "install", "--yes", "--download-only", "--no-install-recommends", *_PACKAGES)
        for package in state.glob("cache/archives/*.deb"):
            run("dpkg", "-x", package, root)


@cache
def root() -> Path:
    """Returns the unpacked `/usr`, after fetching it if need be."""
    folder = paths.user_cache() / f"intel-gpu-{_SUITE}"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "complete").exists():
            _fetch(folder)
            (folder / "complete").touch()
    return folder / "usr"


def libraries() -> Path:
    return root() / "lib" / "x86_64-linux-gnu"


def loader(*more_libraries: Path) -> tuple[str, ...]:
    """Returns the words that go before a program, so that it runs on the packages' own C library."""
    search = ":".join(map(str, (libraries(), *more_libraries)))
    return str(libraries() / "ld-linux-x86-64.so.2"), "--library-path", search
