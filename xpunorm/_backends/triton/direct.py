"""Lets the native executor launch a compiled kernel through NVIDIA's driver. On other GPUs, Triton's launcher must."""

import ctypes
import re
import struct
from collections.abc import Iterator, Sequence
from typing import Any

from ..._core.direct import Direct, Field
from .. import cuda_driver
from . import compat

_CODES = {"i32": "i", "i64": "q", "u32": "I", "u64": "Q", "fp64": "d"}
_SLOT = 8  # bytes of the block for each parameter


def _parameters(kinds: Sequence[Any], values: Sequence[Any]) -> Iterator[tuple[str, object]]:
    """Yields the arguments that are not compiled in, with their codes of `struct`; empty for one that has none."""
    for kind, value in zip(kinds, values, strict=True):
        if isinstance(kind, tuple):
            yield from _parameters(kind, value)
        elif kind == "fp32":
            yield "f", ctypes.c_float(value).value  # which is infinite if it is too large, as in Triton's launcher
        elif kind != "constexpr":
            yield "Q" if kind.startswith("*") else _CODES.get(kind, ""), value


def block_of(kinds: Sequence[Any], ptx: str, arguments: Sequence[object]) -> tuple[Field, ...] | None:
    """Lays out the kernel's arguments, with its pointers to unused scratch. None if the PTX declares any others."""
    head = ptx.partition(".entry")[2].partition(")")[0]
    declared = [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+) ", head)]
    own = list(_parameters(kinds, arguments))
    all_of_them = own + [("Q", 0)] * min(len(declared) - len(own), 2)
    if [struct.calcsize(code) for code, _ in all_of_them] != declared:
        return None
    return tuple(Field(at * _SLOT, code, value) for at, (code, value) in enumerate(all_of_them))


def direct_launch(name: str, compiled: Any, arguments: Sequence[object], index: int) -> Direct | None:  # noqa: ANN401
    if (plain := compat.cuda_launch(compiled)) is None:
        return None
    kinds, ptx, threads, shared_bytes = plain
    if (fields := block_of(kinds, ptx, arguments)) is None:
        return None
    offsets = tuple(field.offset for field in fields)
    target = cuda_driver.of_device(index).target(name, compiled.function, threads, shared_bytes, offsets)
    return Direct(target, len(fields) * _SLOT, fields)
