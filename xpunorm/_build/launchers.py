"""Compiles the launcher, once for each major version of libsycl."""

import hashlib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from importlib import metadata
from pathlib import Path

from . import paths
from .toolchain import LICENCE, HostCompiler, run

# libsycl major -> its oldest runtime that torch uses. What is built on that runs on the later ones.
OLDEST_RUNTIME = {8: "2025.1.1", 9: "2026.0.0"}


def installed_libsycl() -> Path | None:
    """Returns the libsycl of this environment's `intel-sycl-rt` package."""
    try:
        files = metadata.files("intel-sycl-rt") or []
    except metadata.PackageNotFoundError:
        return None
    found = (Path(str(file.locate())) for file in files if re.fullmatch(r"libsycl\.so\.\d+|sycl\d+\.dll", file.name))
    return next((Path(os.path.normpath(path)) for path in found), None)


def major_of(libsycl: Path) -> int:
    """Returns 9 for libsycl.so.9.0.0, and for Windows' sycl9.dll."""
    return int(re.findall(r"\d+", libsycl.name)[0])


def _fetch_runtime(version: str) -> Path:
    prefix = paths.user_cache() / f"sycl-rt-{version}"
    if not (prefix / "complete").exists():
        print(f"Fetching the SYCL {version} headers and library from PyPI (about 60 MB; {LICENCE})", flush=True)
        with tempfile.TemporaryDirectory() as work:
            run(sys.executable, "-m", "pip", "download", "--no-deps", "--dest", work, f"intel-sycl-rt=={version}")
            shutil.unpack_archive(next(Path(work).glob("*.whl")), work, "zip")
            shutil.copytree(next(Path(work).glob("*.data")) / "data", prefix, dirs_exist_ok=True)
        (prefix / "complete").touch()
    return prefix


def _prefixes() -> dict[int, Callable[[], Path]]:
    """Returns the known majors, and this environment's if it is another."""
    installed = {major_of(libsycl): lambda: libsycl.parent.parent} if (libsycl := installed_libsycl()) else {}
    return installed | {major: partial(_fetch_runtime, version) for major, version in OLDEST_RUNTIME.items()}


def compiled(source: Path, major: int, compiler: str) -> Path:
    """Compiles host code to a shared library for that major of libsycl. It is kept in the user's cache."""
    prefix = _prefixes()[major]()
    # No run path: it must bind to the libsycl that is already in the process.
    flags = ["-std=c++17", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-s", "-w"]
    flags += ["-DSYCL_DISABLE_FSYCL_SYCLHPP_WARNING", f"-I{prefix}/include", f"-I{prefix}/include/sycl"]
    library = prefix / "lib" / f"libsycl.so.{major}"
    digest = hashlib.sha256(source.read_bytes() + str((flags, compiler)).encode()).hexdigest()[:16]
    cached = paths.user_cache() / "launchers" / f"{digest}.so"
    if not cached.exists():
        cached.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cached.parent) as work:
            run(compiler, *flags, source, library, "-ldl", "-o", Path(work) / "out")
            (Path(work) / "out").replace(cached)
    return cached


def build(out: Path, host: HostCompiler) -> None:
    for major in sorted(_prefixes()):
        library = compiled(paths.sources() / "launcher" / "launcher.cpp", major, host.command)
        shutil.copy(library, out / paths.launcher_name(major))
        print(f"launcher for libsycl {major}", flush=True)
