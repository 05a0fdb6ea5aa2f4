"""Loads the native executor, `sycl_src/executor`. Without it, programs run in Python, at more host time."""

import os
import sys
import sysconfig
from functools import cache
from importlib import machinery, util
from types import ModuleType

from .._build import executor, paths, toolchain

VARIABLE = "XPUNORM_EXECUTOR"


@cache
def _loaded() -> ModuleType | str:
    if (chosen := os.environ.get(VARIABLE) or "native") not in ("native", "python"):
        raise ValueError(f"{VARIABLE} must be 'native' or 'python', got {chosen!r}")
    if chosen == "python":
        return f"{VARIABLE} says so"
    if toolchain.unsupported_host():
        return "the native one needs Linux or Windows on x86-64"
    if sys.implementation.name != "cpython" or sysconfig.get_config_var("Py_GIL_DISABLED"):
        return "the native one needs CPython with the GIL"
    if (path := paths.find_built(paths.EXECUTOR)) is None:
        return f"the native one is not built, or is damaged; {toolchain.HOW_TO_BUILD}"
    loader = machinery.ExtensionFileLoader(executor.MODULE, str(path))
    try:
        return util.module_from_spec(machinery.ModuleSpec(executor.MODULE, loader, origin=str(path)))
    except ImportError as error:
        return f"the native one did not load ({error}); {toolchain.HOW_TO_BUILD}"


def extension() -> ModuleType | None:
    return None if isinstance(found := _loaded(), str) else found


def why_not() -> str | None:
    """Returns why the executor is the one in Python, if it is."""
    return found if isinstance(found := _loaded(), str) else None
