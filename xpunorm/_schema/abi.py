"""What the host and the SYCL kernels agree on: argument structs, element types, limits and constants.

`header()` renders all of it as C++, with a `static_assert` on every size and offset.
"""

from collections.abc import Iterable, Iterator
from ctypes import Structure, c_float, c_int32, c_int64, c_uint32, c_uint64, c_void_p, sizeof
from enum import IntEnum
from typing import NamedTuple

from . import formats, operands

# A kernel learns an operand's type from a constant. "absent" also says that a step is skipped.
TYPES = ("absent", *formats.FLOATS, *formats.QUANTISED_MAX)

MAX_GROUP = 1024  # work-items in a work-group
MAX_SHARED_GROUP = 256  # the same, in a work-group of the backward that holds several teams
CHUNK = 8  # elements along K that a lane of a GEMM reads at once
ENGINE_DEPTH = 16  # K of a matrix engine's tile, and a multiple of its N
_LIMITS = {"kMaxGroup": MAX_GROUP, "kMaxSharedGroup": MAX_SHARED_GROUP, "kChunk": CHUNK, "kEngineDepth": ENGINE_DEPTH}


class Phase(IntEnum):
    """A backward whose row is wider than one tile takes two launches, with `row_sums` between them."""

    whole = 0
    measure = 1
    apply = 2


# The name in C++, and the code in Python's `struct`.
_SCALARS: dict[type, tuple[str, str]] = {
    c_void_p: ("void*", "Q"),
    c_int32: ("int32_t", "i"),
    c_uint32: ("uint32_t", "I"),
    c_int64: ("int64_t", "q"),
    c_uint64: ("uint64_t", "Q"),
    c_float: ("float", "f"),
}


def _struct(name: str, *groups: tuple[type, Iterable[str]]) -> type[Structure]:
    return type(name, (Structure,), {"_fields_": [(field, kind) for kind, fields in groups for field in fields]})


def _strides(stage: str) -> tuple[type, Iterable[str]]:
    return Strides, [f"{name}_strides" for name in operands.STRIDED[stage]]


# In elements. Row r of a tensor is index (outer, middle, inner) of its leading dimensions.
Strides = _struct("Strides", (c_int64, ["outer", "middle", "inner", "group"]))

# `rows` rows of `groups` groups of `width` elements; `middle` and `inner` are sizes.
Space = _struct("Space", (c_int64, ["rows"]), (c_int32, ["width", "groups"]), (c_uint32, ["middle", "inner"]))

# `eps` and `weight_offset` hold the bits of a float, or of a double in a float64 kernel.
ForwardArgs = _struct(
    "ForwardArgs",
    (c_void_p, operands.STAGES["forward"]),
    _strides("forward"),
    (Space, ["space"]),
    (c_uint64, ["eps", "weight_offset"]),
)

BackwardArgs = _struct(
    "BackwardArgs",
    (c_void_p, [name for name in operands.STAGES["backward"] if name not in operands.PARAMETER_GRADIENTS]),
    (c_void_p, ["row_sums", "partials"]),
    _strides("backward"),
    (Space, ["space"]),
    (c_uint64, ["weight_offset"]),
    (c_int32, ["tiles", "blocks"]),
)

SumArgs = _struct("SumArgs", (c_void_p, ["partials", *operands.PARAMETER_GRADIENTS]), (c_int32, ["blocks", "columns"]))

GemmArgs = _struct(
    "GemmArgs",
    (c_void_p, operands.GEMM_OPERANDS),
    (c_int64, ["input_pitch", "residual_pitch", *(f"pitch{index}" for index in range(operands.MAX_WEIGHTS))]),
    (c_int64, ["input_batch", "weight_batch", "residual_batch", "norm_weight_batch", "bias_batch"]),
    (c_int32, ["m", "k", *(f"n{index}" for index in range(operands.MAX_WEIGHTS)), "tiles"]),
    (c_float, ["eps", "weight_offset", "alpha", "beta"]),
)

STRUCTS = (Strides, Space, ForwardArgs, BackwardArgs, SumArgs, GemmArgs)


class Field(NamedTuple):
    name: str  # such as "space.rows", inside a nested struct
    offset: int
    code: str  # as Python's `struct` has it


def _members(struct: type[Structure]) -> list[tuple[str, type]]:
    return [(member[0], member[1]) for member in struct._fields_]


def fields(struct: type[Structure], prefix: str = "", start: int = 0) -> Iterator[Field]:
    """Every pointer and number in the struct, in order."""
    for name, kind in _members(struct):
        offset = start + getattr(struct, name).offset
        if issubclass(kind, Structure):
            yield from fields(kind, f"{prefix}{name}.", offset)
        else:
            yield Field(prefix + name, offset, _SCALARS[kind][1])


def pointers(struct: type[Structure]) -> tuple[str, ...]:
    return tuple(name for name, kind in _members(struct) if kind is c_void_p)


# Constants are fixed when an image is loaded (see specialise.py), so that the driver's compiler
# removes the steps a call does not use. Each is 0 unless the plan sets it.
OPTIONS = (
    "center",  # LayerNorm: subtract the mean
    "offset",  # weight_offset is not zero
    "native_fp8",  # PTX: the GPU converts to float8 itself
    "early",  # backward: read grad_residual_out before the reduction, at a cost in registers
    "gate_first",  # the gate multiplies the input, not the result
    "silu",  # the activation is silu, not sigmoid
    "from_output",  # backward: `source` is the forward's output
    "strided",  # rows do not follow each other at one stride
    "grouped",  # a row holds more than one group
    "exact",  # the lanes cover the width exactly, so nothing is masked
    "lanes",  # work-items that share a row
    "slots",  # rows that share a work-group
    "phase",  # backward: see `Phase`
    "prefetch",  # how many steps ahead to prefetch
    "norm_first",  # GEMM: the norm comes before the product
    "norm_last",  # GEMM: the norm comes after the product
    "aligned",  # GEMM: operand rows can be read 16 bytes at a time
)
# Beside each pointer's type: what "llama" rounds the normalised value and its product to.
TYPED = ("normalised", "product", *dict.fromkeys(name for s in STRUCTS for name in pointers(s)))
CONSTANTS = (*OPTIONS, *(f"{name}_type" for name in TYPED))


def header() -> str:
    lines = [
        "// Generated from xpunorm/_schema/abi.py.",
        "#pragma once",
        "#include <cstddef>",
        "#include <cstdint>",
        '#include "common/target.hpp"',
        "namespace xpunorm {",
        f"enum class Type : int {{ {', '.join(TYPES)} }};",
        f"enum class Phase : int {{ {', '.join(f'{phase.name} = {phase.value}' for phase in Phase)} }};",
        *(f"inline constexpr int {name} = {value};" for name, value in _LIMITS.items()),
        *(f"inline constexpr float kLargest_{name} = {value}f;" for name, value in formats.QUANTISED_MAX.items()),
    ]
    for struct in STRUCTS:
        name = struct.__name__
        members = [
            (field, _SCALARS[kind][0] if kind in _SCALARS else kind.__name__) for field, kind in _members(struct)
        ]
        lines.append(f"struct {name} {{ {' '.join(f'{kind} {field};' for field, kind in members)} }};")
        lines.append(f"static_assert(sizeof({name}) == {sizeof(struct)});")
        lines += [f"static_assert(offsetof({name}, {f}) == {getattr(struct, f).offset});" for f, _ in members]
    for name in OPTIONS:
        value = f"constant<{CONSTANTS.index(name)}>()"
        lines.append(f"namespace option {{ XPUNORM_INLINE int {name}() {{ return {value}; }} }}")
    for name in TYPED:
        value = f"Type(constant<{CONSTANTS.index(name + '_type')}>())"
        lines.append(f"namespace type {{ XPUNORM_INLINE Type {name}() {{ return {value}; }} }}")
    return "\n".join([*lines, "}", ""])
