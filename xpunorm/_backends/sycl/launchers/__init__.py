"""Picks the launcher: our own where it loads, and else the one on dpctl's C library."""

import os
import sys
from functools import cache

from ...._core.errors import Unsupported
from .. import libsycl
from .base import Launcher
from .dpctl import DpctlLauncher
from .own import OwnLauncher

VARIABLE = "XPUNORM_LAUNCHER"
_KINDS = {"own": OwnLauncher, "dpctl": DpctlLauncher}


@cache
def chosen() -> Launcher:
    """Raises Unsupported, with the fix for each launcher, if none loads."""
    named = os.environ.get(VARIABLE)
    if named and named not in _KINDS:
        raise ValueError(f"{VARIABLE} must be 'own' or 'dpctl', got {named!r}")
    runtime, refusals = libsycl.find(), []
    for name in [named] if named else ["dpctl"] if sys.platform == "win32" else _KINDS:
        try:
            return _KINDS[name](runtime)
        except Unsupported as refusal:
            refusals.append(str(refusal))
    raise Unsupported(". Or use dpctl's launcher: ".join(refusals))
