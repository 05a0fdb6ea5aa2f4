"""Compiles the native executor. It needs only g++ and Python's headers, and serves every backend."""

import hashlib
import shutil
import sysconfig
import tempfile
from pathlib import Path

from . import paths
from .toolchain import HostCompiler, run

MODULE = "xpunorm_executor"
_FLAGS = ("-std=c++17", "-O2", "-Wall", "-shared", "-fPIC", "-fvisibility=hidden", "-s")


def build(out: Path, host: HostCompiler) -> bool:
    """Says why, and returns False, where a tool is missing."""
    compiler, headers = host.command, host.python_headers
    if not shutil.which(compiler) or not (headers / "Python.h").exists() or sysconfig.get_config_var("Py_GIL_DISABLED"):
        print(f"Not building the native executor: it needs {compiler}, and the headers of a Python with the GIL.")
        return False
    sources = sorted((paths.sources() / "executor").iterdir())
    digest = hashlib.sha256(b"".join([str((_FLAGS, host)).encode(), *map(Path.read_bytes, sources)])).hexdigest()[:16]
    cached = paths.user_cache() / "executors" / f"{digest}.so"
    if not cached.exists():
        cached.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cached.parent) as work:
            source, made = paths.sources() / "executor" / "executor.cpp", Path(work) / "out.so"
            run(compiler, *_FLAGS, f"-I{paths.sources()}", f"-I{headers}", source, *host.linked, "-o", made)
            made.replace(cached)
    shutil.copy(cached, out / paths.executor_name(host.for_windows))
    print("native executor", flush=True)
    return True
