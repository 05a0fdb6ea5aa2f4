"""Where sources, built files and downloads live."""

import hashlib
import os
from functools import cache
from pathlib import Path

_HERE = Path(__file__).resolve().parent
PACKAGE = _HERE.parent
IN_PACKAGE = PACKAGE / "_built"
STAMP = "fingerprint"  # the file in a built folder that says what it was built from


def sources() -> Path:
    """`sycl_src`: inside an installed package, or beside it in a checkout."""
    installed = PACKAGE / "_sycl_src"
    return installed if installed.is_dir() else PACKAGE.parent / "sycl_src"


def user_cache() -> Path:
    if chosen := os.environ.get("XPUNORM_CACHE"):
        return Path(chosen).expanduser().resolve()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "xpunorm"


@cache
def fingerprint() -> str:
    """A hash of everything that decides what a build gives."""
    files = [*sorted(sources().rglob("*.?pp")), *(_HERE / f"{n}.py" for n in ("abi", "catalog", "images"))]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


def in_user_cache() -> Path:
    """Where `xpunorm build` writes for an installed package, which may be read-only."""
    return user_cache() / "built" / fingerprint()


def find_built(name: str) -> Path | None:
    """A built file, unless it is missing or older than the sources."""
    for folder in (IN_PACKAGE, in_user_cache()):
        stamp = folder / STAMP
        if (folder / name).exists() and stamp.exists() and stamp.read_text() == fingerprint():
            return folder / name
    return None


def launcher_name(major: int) -> str:
    return f"launcher{major}.so"
