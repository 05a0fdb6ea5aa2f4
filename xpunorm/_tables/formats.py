"""What a tuning file, a file of candidates and a results file hold. The manual describes each.

Importing pydantic takes longer than planning a call, so this is imported only once a user's file is read.
"""

from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Annotated, TypeVar, get_type_hints

import torch
from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError, with_config
from typing_extensions import NotRequired, TypedDict

from .._schema.formats import FLOATS
from .._schema.operands import STAGES
from .._schema.ops import GEMM_OPS, GEMM_STEPS, NORM_OPS, STEPS
from .files import VERSION, FileError, as_json, read_json
from .forms import WORDS

_SHOWN = 80  # how many characters of a wrong value a message shows
_Format = TypeVar("_Format")

_closed = with_config(ConfigDict(strict=True, extra="forbid"))
_open = with_config(ConfigDict(strict=True, extra="allow"))


def _one_of(words: Collection[str]) -> AfterValidator:
    def check(text: str) -> str:
        if (word := text.strip().lower()) not in words:
            raise ValueError(f"one of {', '.join(words)}")
        return word

    return AfterValidator(check)


def _word_of_form(text: str) -> str:
    name, colon, value = (part.strip() for part in text.lower().partition(":"))
    if name not in WORDS:
        raise ValueError('the name of an operand or of an option, such as "weight" or "zero_point"')
    if name == "group_size" and not value.isdecimal():
        raise ValueError('followed by a number, as in "group_size:128"')
    if name != "group_size" and colon and not isinstance(getattr(torch, value, None), torch.dtype):
        raise ValueError('followed by a dtype or by nothing, as in "weight:float32"')
    return name + colon + value


def _readable_version(version: int) -> int:
    if version > VERSION:
        raise ValueError(f"{VERSION} (a later one needs a later xpunorm)")
    return version


def _ascending(rows: list[int]) -> list[int]:
    if len(rows) != 2 or rows[0] > rows[1]:
        raise ValueError("[least, most]")
    return rows


def _with_floor(times: dict[str, float]) -> dict[str, float]:
    if "floor" not in times:
        raise ValueError('an object that has a time for "floor"')
    return times


_whole = BeforeValidator(lambda value: int(value) if isinstance(value, float) and value.is_integer() else value)
_Whole = Annotated[int, Field(ge=0, lt=2**63), _whole]
_Count = Annotated[int, Field(ge=1, lt=2**63), _whole]
_Version = Annotated[_Count, AfterValidator(_readable_version)]
_Time = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_Backend = Annotated[str, _one_of(("sycl", "triton"))]
_Op = Annotated[str, _one_of((*NORM_OPS, *GEMM_OPS))]
_Step = Annotated[str, _one_of(STEPS)]
_Stage = Annotated[str, _one_of(STAGES)]
_Dtype = Annotated[str, _one_of(FLOATS)]


@_open
class TuningFile(TypedDict):
    version: _Version
    entries: list[object]


@_open
class Entry(TypedDict):
    """The part of an entry that tells which kind it is."""

    op: _Op


class _Common(TypedDict):
    device: Annotated[str, AfterValidator(str.strip)]
    backend: _Backend
    op: _Op
    dtype: _Dtype
    form: NotRequired[list[Annotated[str, AfterValidator(_word_of_form)]]]
    note: NotRequired[object]


@_closed
class NormEntry(_Common):
    stage: _Stage
    width: _Count
    steps: NotRequired[list[_Step]]
    config: dict[str, _Whole]


@_closed
class GemmEntry(_Common):
    in_features: _Count
    out_features: _Count
    rows: Annotated[list[_Count], AfterValidator(_ascending)]
    steps: NotRequired[list[Annotated[str, _one_of(GEMM_STEPS)]]]
    fuse: bool
    config: NotRequired[dict[str, _Whole] | None]


@_open
class CandidatesFile(TypedDict):
    version: _Version
    candidates: list[object]


@_closed
class Candidate(TypedDict):
    backend: _Backend
    op: _Op
    stage: NotRequired[_Stage]
    config: dict[str, _Whole]
    note: NotRequired[object]


@_open
class KernelResult(TypedDict):
    op: _Op
    stage: _Stage
    dtype: _Dtype
    rows: _Count
    width: _Count
    out_features: _Whole
    heads: _Whole
    form: NotRequired[str]
    bytes: _Count
    microseconds: Annotated[dict[str, _Time], AfterValidator(_with_floor)]
    left_out: NotRequired[dict[str, str]]


@_open
class OverheadResult(TypedDict):
    name: str
    unit: str
    values: dict[str, float]


@_open
class ResultsFile(TypedDict):
    version: _Version
    date: NotRequired[str]
    device: str
    commit: NotRequired[str | None]
    versions: dict[str, str]
    kernels: list[KernelResult]
    overheads: list[OverheadResult]


@cache
def _adapter(kind: type[_Format]) -> TypeAdapter[_Format]:
    return TypeAdapter(kind)


def checked(kind: type[_Format], raw: object, origin: str) -> _Format:
    """Returns `raw` in its clean form, or raises FileError. `origin` names it in the message."""
    try:
        return _adapter(kind).validate_python(raw)  # type: ignore[arg-type]
    except ValidationError as errors:
        # A misspelt field is also a missing one, and the spelling says more.
        error = min(errors.errors(), key=lambda each: each["type"] != "extra_forbidden")
    place = ", ".join(f"item {part + 1}" if isinstance(part, int) else as_json(part) for part in error["loc"])
    if error["type"] == "extra_forbidden":
        fault = f"is not one of its fields, which are {', '.join(get_type_hints(kind))}"
    elif error["type"] == "missing":
        fault = "is missing"
    else:
        needed = error["msg"].removeprefix("Value error, ").removeprefix("Input should be ")
        fault = f"must be {needed.replace('a valid dictionary', 'an object')}, got {as_json(error['input'])[:_SHOWN]}"
    raise FileError(f"{origin}: {place} {fault}" if place else f"{origin} {fault}")


def read(kind: type[_Format], path: Path) -> _Format:
    return checked(kind, read_json(path), str(path))
