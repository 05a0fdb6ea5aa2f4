"""Where sources, built files and downloads live."""

import hashlib
import json
import os
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import platformdirs

from .._schema import abi

_HERE = Path(__file__).resolve().parent
PACKAGE = _HERE.parent
IN_PACKAGE = PACKAGE / "_built"
STAMP = "contents.json"  # in a built folder: for the fingerprint of each build there, a digest of each file


def executor_name(for_windows: bool) -> str:
    return "executor.pyd" if for_windows else "executor.abi3.so"


EXECUTOR = executor_name(sys.platform == "win32")


def sources() -> Path:
    """Returns the folder `sycl_src`, which is inside an installed package, or beside it in a checkout."""
    installed = PACKAGE / "_sycl_src"
    return installed if installed.is_dir() else PACKAGE.parent / "sycl_src"


def user_cache() -> Path:
    if chosen := os.environ.get("XPUNORM_CACHE"):
        return Path(chosen).expanduser().resolve()
    return platformdirs.user_cache_path("xpunorm", appauthor=False)


@cache
def fingerprint() -> str:
    """Returns a hash of everything that decides what a build gives. A checkout's line endings do not."""
    files = [*sorted(sources().rglob("*.?pp")), _HERE / "catalog.py", _HERE / "images.py"]
    return digest("".join([abi.header(), *(file.read_text("utf-8") for file in files)]).encode())[:16]


def in_user_cache() -> Path:
    """Returns where `xpunorm build` writes for an installed package, which may be read-only."""
    return user_cache() / "built" / fingerprint()


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def stored_file(folder: Path, name: str, digest: str) -> Path:
    """Returns where a built folder keeps the file that has this name and this digest."""
    return folder / f"{digest[:12]}.{name}"


def read_stamp(folder: Path) -> dict[str, dict[str, str]]:
    """Returns the folder's builds, the oldest first. A folder with no stamp, or with a damaged one, has none."""
    try:
        return {key: dict(files) for key, files in json.loads((folder / STAMP).read_bytes()).items()}
    except (OSError, ValueError, AttributeError, TypeError):
        return {}


def _digests(folder: Path) -> dict[str, str]:
    """Returns each built file's digest, or nothing unless the folder holds a build of these sources."""
    return read_stamp(folder).get(fingerprint(), {})


def _intact(folder: Path, name: str) -> Path | None:
    if (wanted := _digests(folder).get(name)) and (path := stored_file(folder, name, wanted)).is_file():
        return path if digest(path.read_bytes()) == wanted else None
    return None


def has_built(folder: Path, names: Iterable[str]) -> bool:
    """Whether the folder's build of these sources has all those files, intact."""
    return all(_intact(folder, name) for name in names)


def is_built() -> bool:
    """Whether any SYCL kernels are. The executor may be there without them."""
    return any(name.endswith((".spv", ".ptx")) for folder in (IN_PACKAGE, in_user_cache()) for name in _digests(folder))


def find_built(name: str) -> Path | None:
    """Returns a built file, unless it is missing, damaged or older than the sources.

    Loading a damaged one can crash. What `xpunorm build` made on this machine wins over what a wheel brought.
    """
    return _intact(in_user_cache(), name) or _intact(IN_PACKAGE, name)


def launcher_name(major: int) -> str:
    return f"launcher{major}.so"
