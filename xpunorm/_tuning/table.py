"""Reads, looks up and writes tuning files. docs/tuning.md describes the format."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .._files import write_json

VERSION = 1
NORM_OPS = (
    "rms_norm",
    "layer_norm",
    "add_rms_norm",
    "add_layer_norm",
    "gated_rms_norm",
    "rms_norm_quant",
    "layer_norm_quant",
)
GEMM_OPS = ("rms_norm_linear", "linear_rms_norm")
DTYPES = ("float16", "bfloat16", "float32", "float64")
_SHIPPED = Path(__file__).parent / "tables"
_NORM_FIELDS = ("device", "backend", "op", "stage", "dtype", "width", "config", "note")
_GEMM_FIELDS = ("device", "backend", "op", "dtype", "in_features", "out_features", "rows", "fuse", "config", "note")


class TuningError(ValueError):
    pass


class Key(NamedTuple):
    device: str
    backend: str
    op: str
    stage: str
    dtype: str
    width: int  # in_features, for a GEMM
    out_features: int = 0
    rows: int = 0  # in an entry's key, the least


@dataclass(frozen=True)
class Entry:
    key: Key
    most_rows: int
    config: dict[str, int] | None
    fuse: bool | None
    origin: str  # names the entry in messages
    shipped: bool


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def user_path() -> Path:
    if named := os.environ.get("XPUNORM_TUNING"):
        return Path(named).expanduser()
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "xpunorm" / "tuning.json"


def _is_count(value: Any, least: int = 1) -> bool:
    return type(value) is int and value >= least


def is_config(value: Any) -> bool:
    return isinstance(value, dict) and all(_is_count(setting, 0) for setting in value.values())


def field(raw: dict[str, Any], origin: str, name: str, test: Any, needs: str = "") -> Any:
    """`test` is a function, or the allowed values."""
    value = raw.get(name)
    if not (test(value) if callable(test) else value in test):
        got = json.dumps(value) if name in raw else "nothing"
        raise TuningError(f'{origin}: "{name}" must be {needs or "one of " + ", ".join(test)}, got {got}')
    return value


def check_fields(raw: Any, origin: str, known: tuple[str, ...]) -> None:
    if not isinstance(raw, dict):
        raise TuningError(f"{origin} must be an object, got {json.dumps(raw)}")
    if unknown := [name for name in raw if name not in known]:
        raise TuningError(f'{origin}: "{unknown[0]}" is not one of its fields, which are {", ".join(known)}')


def _parse(raw: Any, origin: str, shipped: bool = False) -> Entry:
    check_fields(raw, origin, tuple(dict.fromkeys(_NORM_FIELDS + _GEMM_FIELDS)))
    op = field(raw, origin, "op", NORM_OPS + GEMM_OPS)
    origin = f"{origin} ({op})"
    check_fields(raw, origin, _GEMM_FIELDS if op in GEMM_OPS else _NORM_FIELDS)
    device = field(raw, origin, "device", lambda name: isinstance(name, str), "a name that `xpunorm doctor` prints")
    backend, dtype = field(raw, origin, "backend", ("sycl", "triton")), field(raw, origin, "dtype", DTYPES)
    config = field(
        raw, origin, "config", lambda c: is_config(c) or (c is None and op in GEMM_OPS), "an object of whole numbers"
    )

    def size(name: str) -> int:
        return int(field(raw, origin, name, _is_count, "a positive whole number"))

    if op in NORM_OPS:
        stage = field(raw, origin, "stage", ("forward", "backward"))
        return Entry(Key(device, backend, op, stage, dtype, size("width")), 0, config, None, origin, shipped)

    def is_range(rows: Any) -> bool:
        return isinstance(rows, list) and len(rows) == 2 and _is_count(rows[0]) and _is_count(rows[1], rows[0])

    least, most = field(raw, origin, "rows", is_range, "[least, most]")
    fuse = field(raw, origin, "fuse", lambda value: isinstance(value, bool), "true or false")
    key = Key(device, backend, op, "forward", dtype, size("in_features"), size("out_features"), least)
    return Entry(key, most, config, fuse, origin, shipped)


def read_document(path: Path, items: str) -> dict[str, Any]:
    """A versioned JSON object that has a list named `items`."""
    try:
        document = json.loads(path.read_bytes())  # from bytes, json takes a BOM and UTF-16 too
    except OSError as error:
        raise TuningError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise TuningError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise TuningError(f'{path} must hold an object with "version" and "{items}"')
    field(
        document,
        str(path),
        "version",
        lambda v: _is_count(v) and v <= VERSION,
        f"{VERSION} (a later one needs a later xpunorm)",
    )
    field(document, str(path), items, lambda value: isinstance(value, list), "a list")
    return document


def _entries(document: dict[str, Any], path: Path) -> list[Entry]:
    shipped = path.parent == _SHIPPED
    return [_parse(raw, f"{path}, entry {at}", shipped) for at, raw in enumerate(document["entries"], 1)]


def read(path: Path) -> list[Entry]:
    return _entries(read_document(path, "entries"), path)


@lru_cache(32)
def _indexed(path: Path, _changed: tuple[int, int]) -> dict[tuple[Any, ...], list[Entry]]:
    index: dict[tuple[Any, ...], list[Entry]] = {}
    for entry in read(path):
        index.setdefault(entry.key[:-1], []).append(entry)
    return index


@lru_cache(1)
def _shipped() -> list[dict[tuple[Any, ...], list[Entry]]]:
    return [_indexed(path, (0, 0)) for path in sorted(_SHIPPED.glob("*.json"))]


def _users() -> list[dict[tuple[Any, ...], list[Entry]]]:
    path = user_path()
    try:
        status = path.stat()
    except OSError as error:
        if os.environ.get("XPUNORM_TUNING"):
            raise TuningError(f"XPUNORM_TUNING names {path}, which cannot be read: {error.strerror}") from None
        return []
    return [_indexed(path, (status.st_mtime_ns, status.st_size))]


def lookup(key: Key) -> Entry | None:
    """The user's file wins over the shipped tables, and a later entry over an earlier one."""
    for index in _users() + _shipped():
        for entry in reversed(index.get(key[:-1], [])):
            if entry.key.rows <= key.rows <= entry.most_rows:
                return entry
    return None


def merge(path: Path, new: Iterable[dict[str, Any]]) -> None:
    """Adds entries to a file. All that it holds stays, apart from entries for the same problems."""
    document: dict[str, Any] = read_document(path, "entries") if path.exists() else {"version": VERSION, "entries": []}
    new = list(new)
    replaced = {(entry.key, entry.most_rows) for entry in (_parse(raw, "a new entry") for raw in new)}
    old = zip(document["entries"], _entries(document, path), strict=True)
    kept = [raw for raw, entry in old if (entry.key, entry.most_rows) not in replaced]
    write_json(path, document | {"entries": kept + new})
