"""Where sources, built files and downloads live."""

import hashlib
import json
import os
from functools import cache
from pathlib import Path

from .._schema import abi

_HERE = Path(__file__).resolve().parent
PACKAGE = _HERE.parent
IN_PACKAGE = PACKAGE / "_built"
EXECUTOR = "executor.abi3.so"
STAMP = "contents.json"  # in a built folder: for the fingerprint of each build there, a digest of each file


def sources() -> Path:
    """Returns the folder `sycl_src`, which is inside an installed package, or beside it in a checkout."""
    installed = PACKAGE / "_sycl_src"
    return installed if installed.is_dir() else PACKAGE.parent / "sycl_src"


def user_cache() -> Path:
    if chosen := os.environ.get("XPUNORM_CACHE"):
        return Path(chosen).expanduser().resolve()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "xpunorm"


@cache
def fingerprint() -> str:
    """Returns a hash of everything that decides what a build gives."""
    files = [*sorted(sources().rglob("*.?pp")), _HERE / "catalog.py", _HERE / "images.py"]
    return hashlib.sha256(b"".join([abi.header().encode(), *(file.read_bytes() for file in files)])).hexdigest()[:16]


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


def is_built() -> bool:
    """Whether the SYCL kernels are. The executor may be there without them."""
    return any(_digests(folder).keys() - {EXECUTOR} for folder in (IN_PACKAGE, in_user_cache()))


def find_built(name: str) -> Path | None:
    """Returns a built file, unless it is missing, damaged or older than the sources.

    Loading a damaged one can crash.
    """
    for folder in (IN_PACKAGE, in_user_cache()):
        if wanted := _digests(folder).get(name):
            if (path := stored_file(folder, name, wanted)).is_file() and digest(path.read_bytes()) == wanted:
                return path
    return None


def launcher_name(major: int) -> str:
    return f"launcher{major}.so"
