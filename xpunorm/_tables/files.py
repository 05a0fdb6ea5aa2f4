"""Reads and writes the JSON files that users keep."""

import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

VERSION = 1  # the format version of tuning, candidates and results files
MAX_BYTES = 16 * 2**20
MAX_DEPTH = 32


class FileError(ValueError):
    """A user's file cannot be used. The message names the file, and the place in it."""


def _is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        containers = (
            each.values() if isinstance(each, dict) else each for each in level if isinstance(each, (dict, list))
        )
        level = [item for items in containers for item in items]
    return any(isinstance(each, (dict, list)) for each in level)


def read_json(path: Path) -> object:
    too_deep = FileError(f"{path} nests lists and objects more than {MAX_DEPTH} deep, which is the limit")
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from None
    if len(raw) > MAX_BYTES:
        raise FileError(f"{path} is larger than {MAX_BYTES // 2**20} MiB, which is the limit")
    try:
        document = json.loads(raw)  # from bytes, json takes a BOM and UTF-16 too
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise FileError(f"{path} is not valid JSON: {error}") from None
    if _is_too_deep(document):
        raise too_deep
    return document


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def write_json(path: Path, document: Mapping[str, object]) -> None:
    """Writes a file atomically, with each item of a list on a line of its own, to suit editors and diffs."""

    def render(value: object) -> str:
        if isinstance(value, list) and value:
            return "[\n" + ",\n".join(f"    {as_json(item)}" for item in value) + "\n  ]"
        return as_json(value)

    text = "{\n" + ",\n".join(f"  {as_json(name)}: {render(value)}" for name, value in document.items()) + "\n}\n"
    path = path.resolve()  # through a link, not over it
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        # Half of a surrogate pair has no UTF-8, and its escape is JSON's too.
        with temporary.open("w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
