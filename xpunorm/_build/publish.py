"""Puts a finished build in the place of the last one, while other processes may be loading from it.

A file's name holds its digest, so no file ever changes, and the one step that switches builds is replacing the stamp.
"""

import json
import os
from pathlib import Path

from . import paths


def _write(path: Path, content: bytes) -> None:
    """Writes the file, unless it already holds that. It appears whole or not at all."""
    if not path.is_file() or path.read_bytes() != content:
        (partial := path.with_name(f".{os.getpid()}.{path.name}")).write_bytes(content)
        partial.replace(path)


def publish(staged: Path, folder: Path) -> None:
    """Makes the files in `staged` the build that `folder` holds. If it holds them already, nothing is written."""
    folder.mkdir(parents=True, exist_ok=True)
    digests = {}
    for file in sorted(staged.iterdir()):
        digests[file.name] = paths.digest(content := file.read_bytes())
        _write(paths.stored_file(folder, file.name, digests[file.name]), content)
    earlier = paths.read_stamp(folder)
    if earlier.get(paths.fingerprint()) == digests:
        return
    # The build before this one stays, for a process that began with the sources that it was made from.
    others = [(fingerprint, files) for fingerprint, files in earlier.items() if fingerprint != paths.fingerprint()]
    stamp = dict([*others[-1:], (paths.fingerprint(), digests)])
    _write(folder / paths.STAMP, json.dumps(stamp, indent=0).encode())
    # So do the files that this one replaces, which a process may have looked up a moment ago.
    builds = (*stamp.values(), earlier.get(paths.fingerprint(), {}))
    kept = {paths.stored_file(folder, name, digest) for files in builds for name, digest in files.items()}
    for file in set(folder.glob("[!.]*")) - kept - {folder / paths.STAMP}:
        file.unlink(missing_ok=True)
