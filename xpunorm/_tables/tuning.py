"""Reads, looks up and writes tuning files. docs/tuning.md describes the format."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

import platformdirs

from .._schema.ops import GEMM_OPS
from . import forms
from .files import VERSION, FileError, read_json, write_json

if TYPE_CHECKING:
    from .formats import GemmEntry, NormEntry

_SHIPPED = Path(__file__).parent / "shipped"


class Key(NamedTuple):
    device: str
    backend: str
    op: str
    stage: str
    dtype: str
    width: int  # in_features, for a GEMM
    out_features: int = 0
    rows: int = 0  # in an entry's key, the fewest rows that it covers
    steps: frozenset[str] = frozenset()

    def without_rows(self) -> "Key":
        return self._replace(device=self.device.casefold(), rows=0)


@dataclass(frozen=True)
class Entry:
    key: Key
    form: forms.Form | None  # None if it names none
    most_rows: int
    config: dict[str, int] | None
    fuse: bool | None
    origin: str  # names the entry in messages
    shipped: bool = False

    @property
    def settings(self) -> dict[str, int]:
        """The entry's `config`, in the terms of this release."""
        return current(self.key.backend, self.key.op, self.config or {})

    def serves(self, rows: int, form: forms.Form) -> bool:
        """Whether it is for a call that has its key, and that row count and form."""
        has_form = forms.is_usual(self.key.op, self.key.steps, form) if self.form is None else self.form == form
        return has_form and self.key.rows <= rows <= self.most_rows


# Each takes a backend, an op and settings that an earlier release may have written. `_released.py` supplies them.
MIGRATIONS: list[Callable[[str, str, dict[str, int]], dict[str, int]]] = []


def current(backend: str, op: str, settings: dict[str, int]) -> dict[str, int]:
    """Returns settings from a user's file in the terms of this release."""
    for migrate in MIGRATIONS:
        settings = migrate(backend, op, settings)
    return settings


_Index = dict[Key, list[Entry]]


def user_path() -> Path:
    if named := os.environ.get("XPUNORM_TUNING"):
        return Path(named).expanduser()
    usual = platformdirs.user_config_path("xpunorm", appauthor=False) / "tuning.json"
    # Releases before 0.2.0 used Linux's place on every system.
    earlier = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "xpunorm" / "tuning.json"
    return earlier if not os.path.exists(usual) and os.path.exists(earlier) else usual


def _entry(clean: "NormEntry | GemmEntry", origin: str, shipped: bool = False) -> Entry:
    common = (clean["device"], clean["backend"], clean["op"])
    form = frozenset(clean["form"]) if "form" in clean else None
    if clean["op"] not in GEMM_OPS:
        norm = cast("NormEntry", clean)
        key = Key(*common, norm["stage"], norm["dtype"], norm["width"], steps=frozenset(norm.get("steps", ())))
        return Entry(key, form, 0, norm["config"], None, origin, shipped)
    gemm = cast("GemmEntry", clean)
    least, most = gemm["rows"]
    sizes = (gemm["in_features"], gemm["out_features"], least)
    key = Key(*common, "forward", gemm["dtype"], *sizes, frozenset(gemm.get("steps", ())))
    return Entry(key, form, most, gemm.get("config"), gemm["fuse"], origin, shipped)


def parse(raw: object, origin: str) -> Entry:
    from . import formats

    op = formats.checked(formats.Entry, raw, origin)["op"]
    origin = f"{origin} ({op})"
    if op in GEMM_OPS:
        return _entry(formats.checked(formats.GemmEntry, raw, origin), origin)
    return _entry(formats.checked(formats.NormEntry, raw, origin), origin)


def _parse_all(entries: Iterable[object], path: Path) -> list[Entry]:
    return [parse(raw, f"{path}, entry {at}") for at, raw in enumerate(entries, 1)]


def read(path: Path) -> list[Entry]:
    from . import formats

    return _parse_all(formats.read(formats.TuningFile, path)["entries"], path)


def shipped_entries() -> list[Entry]:
    """Reads the shipped tables unchecked, which saves a first call time.

    A test checks them as it would a user's file.
    """
    tables = {path: cast("dict[str, list[NormEntry | GemmEntry]]", read_json(path)) for path in _SHIPPED.glob("*.json")}
    return [
        _entry(clean, f"the shipped table {path.name}, entry {at}", shipped=True)
        for path in sorted(tables)
        for at, clean in enumerate(tables[path]["entries"], 1)
    ]


def _indexed(entries: Iterable[Entry]) -> _Index:
    index: _Index = {}
    for entry in entries:
        index.setdefault(entry.key.without_rows(), []).append(entry)
    return index


@lru_cache(1)
def _shipped_index() -> _Index:
    return _indexed(shipped_entries())


@lru_cache(32)
def _file_index(path: Path, _changed: tuple[int, int]) -> _Index:
    return _indexed(read(path))


def users_index(path: Path | None = None) -> _Index:
    """Returns the entries of that file, or of the one in use. Only the file in the usual place may be missing."""
    chosen = path or user_path()
    try:
        status = chosen.stat()
    except OSError as error:
        if path is None and os.environ.get("XPUNORM_TUNING"):
            raise FileError(
                f"XPUNORM_TUNING names {chosen}, which cannot be read: {error.strerror}. `xpunorm tune` creates it"
            ) from None
        return {}
    return _file_index(chosen, (status.st_mtime_ns, status.st_size))


def lookup(key: Key, form: forms.Form, path: Path | None = None) -> Entry | None:
    """Finds the entry for a call.

    The user's file wins over the shipped tables, and a later entry over an earlier one.
    """
    for index in (users_index(path), _shipped_index()):
        for entry in reversed(index.get(key.without_rows(), [])):
            if entry.serves(key.rows, form):
                return entry
    return None


def merge(path: Path, new: Sequence[object]) -> None:
    """Adds entries to a file, or makes it. All that it holds stays, apart from entries for the same problems."""
    from filelock import FileLock

    from . import formats

    def problem(entry: Entry) -> tuple[object, ...]:
        return entry.key.without_rows(), entry.form, entry.key.rows, entry.most_rows

    replaced = {problem(parse(raw, "a new entry")) for raw in new}
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_name(f".{target.name}.lock")):
        document = (
            formats.read(formats.TuningFile, path) if path.exists() else formats.TuningFile(version=VERSION, entries=[])
        )
        old = zip(document["entries"], _parse_all(document["entries"], path), strict=True)
        write_json(
            path, {**document, "entries": [*(raw for raw, entry in old if problem(entry) not in replaced), *new]}
        )
