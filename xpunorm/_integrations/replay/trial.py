"""Finds out, in another process, what works on a GPU: our kernels, and replaying them. The answer is kept on disk.

Trying in this process would be harmful. torch marks its random generator and its allocator before it asks the driver to
record, so after a refusal, as from Arc A's driver, every `torch.randn` raises. A driver may also crash, or hang.
"""

import contextlib
import functools
import json
import subprocess
import sys
import warnings
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch

from ..._backends import cuda_driver
from ..._build import paths
from ..._runtime import cache, selection
from ..._tables.files import FileError, read_json, write_json
from ..._version import __version__
from . import graphs

_SECONDS = 300  # enough to import torch from a slow disk, and to compile; a driver that hangs counts as one that fails
_CHILD = "import sys; sys.path[:] = sys.argv[4:]; from {} import trial_decoder; trial_decoder.main(*sys.argv[1:4])"
_NOT_THE_GPUS_FAULT = ("OutOfMemoryError", FileError.__name__)  # the latter is that of a broken tuning file
STARTED, KERNELS_WORK, REPLAY_WORKS = "xpunorm: started", "xpunorm: the kernels work", "xpunorm: replay works"
folder: Path | None = None  # where the answers are kept, if not in the user's cache


class Verdict(NamedTuple):
    kernels: str | None = None  # why the backend's kernels are not to be used
    replay: str | None = None  # why they are not to be replayed
    attention: str | None = None  # why a captured graph must use torch's plain attention, and not its fast kernels


class _Inconclusive(Exception):
    """The trial could not be made, which says nothing of the GPU."""


def _driver(device: torch.device) -> str:
    if device.type == "xpu":
        return str(torch.xpu.get_device_properties(device).driver_version)
    return torch.version.hip or cuda_driver.of_device(device.index).version()


def file_of(device: torch.device, backend: str) -> Path:
    """Returns the file for the answer. Its name stands for all that the answer depends on."""
    facts = [__version__, paths.fingerprint(), torch.__version__, backend, device.type]
    facts += [getattr(torch, device.type).get_device_name(device), _driver(device)]
    facts += [each.version for name in ("triton", "triton-xpu") for each in metadata.distributions(name=name)]
    return (folder or paths.user_cache() / "trials") / f"{paths.digest(json.dumps(facts).encode())[:16]}.json"


def _in_a_child(device: torch.device, backend: str, attention: str) -> Verdict:
    if getattr(sys, "frozen", False):
        raise _Inconclusive("a frozen program has no Python to start")
    command = [sys.executable, "-c", _CHILD.format(__package__), str(device), backend, attention, *map(str, sys.path)]
    try:
        done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=_SECONDS)
        printed, errors = done.stdout, done.stderr.decode(errors="replace").strip().splitlines()
        crashed = f"it crashed with status {done.returncode}"
        why = next((line for line in reversed(errors) if "Error: " in line), crashed)
    except subprocess.TimeoutExpired as error:
        printed, why = error.stdout or b"", f"it did not end in {_SECONDS} seconds"
    except OSError as error:
        raise _Inconclusive(str(error)) from None
    if REPLAY_WORKS.encode() in printed:
        return Verdict()
    if STARTED.encode() not in printed or any(each in why for each in _NOT_THE_GPUS_FAULT):
        raise _Inconclusive(why)
    return Verdict(replay=why) if KERNELS_WORK.encode() in printed else Verdict(kernels=why, replay=why)


def _tried(device: torch.device, backend: str) -> Verdict:
    found = _in_a_child(device, backend, "fast")
    if found.replay and not found.kernels and not graphs.why_none(device):
        return found if _in_a_child(device, backend, "plain").replay else Verdict(attention=found.replay)
    return found


@functools.cache
def verdict(device: torch.device, backend: str) -> Verdict:
    """Returns what works on that GPU with that backend. The first time on a machine, this takes some seconds."""
    if reason := selection.BACKENDS[backend].unavailable(device):
        return Verdict(replay=reason)
    path = file_of(device, backend)
    with contextlib.suppress(FileError):
        if isinstance(stored := read_json(path), dict) and stored.keys() == set(Verdict._fields):
            return Verdict(**stored)
    try:
        found = _tried(device, backend)
    except _Inconclusive as reason:
        return Verdict(replay=f"the trial could not be made ({reason})")
    with contextlib.suppress(OSError):  # then the next process tries again
        write_json(path, found._asdict())
    return found


def findings(backend: str, found: Verdict) -> list[str]:
    """Returns a sentence for each thing that is not used."""
    if found.kernels:
        return [f"the {backend} backend is not used by default, since it failed a trial: {found.kernels}"]
    if found.replay:
        return [f"decoding is not replayed as a graph: {found.replay}"]
    return [f"replayed graphs use torch's plain attention: {found.attention}"] if found.attention else []


@functools.cache
def of_backend_in_use(device: torch.device, backend: str | None) -> Verdict:
    """Returns the verdict of the named backend, or of the first default that works. Warns once of what is not used."""
    if device.type not in ("cuda", "xpu"):
        return Verdict(replay=graphs.why_none(device))
    notes = []
    usable = (name for name in selection.defaults(device) if not selection.BACKENDS[name].unavailable(device))
    for name in [backend] if backend else usable:
        notes += findings(name, found := verdict(device, name))
        if not found.kernels or name == "torch":
            break
        selection.distrusted.add((device, name))
        cache.forget()
    if notes:
        warnings.warn(f"xpunorm on {device}: {'; '.join(notes)}. `xpunorm doctor` has more.", stacklevel=2)
    return found


def why_no_replay(device: torch.device, backend: str | None) -> str | None:
    return of_backend_in_use(device, backend).replay


def why_no_capture(device: torch.device) -> str | None:
    """Says why not even torch's own ops can be captured on that GPU. This never warns."""
    return graphs.why_none(device) or verdict(device, "torch").replay


def needs_plain_attention(device: torch.device, backend: str | None) -> bool:
    return of_backend_in_use(device, backend).attention is not None
