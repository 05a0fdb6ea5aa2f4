"""What the host and the SYCL kernels agree on: argument structs, element types, limits and constants.

`header()` renders all of it as C++, with a `static_assert` on every size and offset.
"""

from collections.abc import Iterable, Iterator
from ctypes import Array, Structure, c_float, c_int32, c_int64, c_uint32, c_uint64, c_void_p, sizeof
from enum import IntEnum
from typing import NamedTuple

from . import formats, operands

# A kernel learns an operand's type from a constant. "absent" also says that a step is skipped.
TYPES = ("absent", *formats.FLOATS, *formats.QUANTISED_MAX, formats.POWER_OF_TWO, *formats.INDICES, formats.PACKED)

MAX_GROUP = 1024  # work-items in a work-group
MAX_SHARED_GROUP = 256  # work-items in a work-group of the backward that holds several teams
FEWEST_REREAD = 4  # vectors in a backward that can read its row twice; smaller images leave that code out
MOST_STAGED = 5  # vectors in a backward whose next row can wait in local memory, on NVIDIA
MAX_STAGED_BYTES = 47 * 1024  # of that memory; a kernel can declare 48 KiB, and the reductions need some
CHUNK = 8  # elements along K that a lane of a GEMM reads at once
ENGINE_DEPTH = 32  # elements along K in one iteration of the loop on the matrix engine
LINE_PIECES = 4  # reads of 16 bytes that a lane makes of each weight row, in one iteration of Intel's quantised loop
SUM_PADDING = 4  # floats after each row of a GEMM's sums in local memory, so that rows start in different banks
_LIMITS = {"kMaxGroup": MAX_GROUP, "kMaxSharedGroup": MAX_SHARED_GROUP, "kChunk": CHUNK, "kEngineDepth": ENGINE_DEPTH}
_LIMITS |= {"kMostStaged": MOST_STAGED, "kMaxStagedBytes": MAX_STAGED_BYTES}
_LIMITS |= {"kSumPadding": SUM_PADDING, "kMaxWeights": operands.MAX_WEIGHTS, "kCodebookSize": formats.CODEBOOK_SIZE}
_LIMITS |= {"kLinePieces": LINE_PIECES}


class Phase(IntEnum):
    """A backward whose row is wider than one tile takes two launches, with `row_sums` between them."""

    whole = 0
    measure = 1
    apply = 2


class Reread(IntEnum):
    """What a backward reads again after its reduction, where the registers cannot hold it until then."""

    nothing = 0
    source = 1
    both = 2  # the source and grad_out


class Activation(IntEnum):
    sigmoid = 0
    silu = 1
    gelu = 2
    gelu_tanh = 3


class Summing(IntEnum):
    """How the backward gives a gradient that may be summed. _core/walks.py says what a segment is."""

    none = 0  # each element has its own
    along_row = 1  # it stores a sum for each tile of each row
    all_rows = 2  # each work-group stores its sums in `partials`
    segment = 3  # each work-group stores its sums in `segment_partials`
    whole_segment = 4  # a segment has one work-group, whose sums are the gradient


_ENUMS = (Phase, Reread, Activation, Summing)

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

# Row s of segment g is row  s / run * segments * run + (g / after * run + s % run) * after + g % after.
# `pieces` work-groups share a segment.
Walk = _struct("Walk", (c_uint32, ["segments", "steps", "run", "after", "pieces", "unused"]))


def _pointers(stage: str) -> tuple[type, Iterable[str]]:
    return c_void_p, [name for name in operands.sides(operands.STAGES[stage])[0] if name not in operands.ROTATION]


# These hold the bits of a float, or of a double in a float64 kernel.
NUMBERS = ("weight_offset", "input_factor", "modulation_offset")

ForwardArgs = _struct(
    "ForwardArgs",
    _pointers("forward"),
    _strides("forward"),
    (Space, ["space"]),
    (c_uint64, ["eps", *NUMBERS]),
    (c_int32, ["tiles", "block_size"]),
)

BackwardArgs = _struct(
    "BackwardArgs",
    _pointers("backward"),
    (c_void_p, ["row_sums", "partials", "segment_partials"]),
    _strides("backward"),
    (Space, ["space"]),
    (Walk, ["walk"]),
    (c_uint64, NUMBERS),
    (c_int32, ["tiles", "blocks"]),
)

# In elements. Pair j's first value lies at `start + j * step`, and its second `apart` from that.
# A position moves on by `pitch`.
Table = _struct("Table", (c_int64, ["start", "step", "apart", "pitch"]))

# A table's `group` stride leads from one head to the next.
RotationArgs = _struct(
    "RotationArgs",
    (c_void_p, operands.ROTATION),
    (Strides, [f"{name}_strides" for name in operands.ROTATION]),
    (Table, ["cos_table", "sin_table"]),
    (c_int64, ["max_position"]),
)


def _sides(name: str, args: type[Structure]) -> type[Structure]:
    """Returns the struct for q and k together. Work-groups take turns: `q_share` go to q, then `k_share` to k."""
    rotations = (RotationArgs, ["q_rotation", "k_rotation"])
    return _struct(name, (args, ["q", "k"]), rotations, (c_uint32, ["q_share", "k_share"]))


ForwardSides, BackwardSides = _sides("ForwardSides", ForwardArgs), _sides("BackwardSides", BackwardArgs)

# `partials` is (gradient, segment, block, column).
SumArgs = _struct(
    "SumArgs", (c_void_p, ["partials", *operands.SUMMED_GRADIENTS]), (c_int32, ["segments", "blocks", "columns"])
)

# One weight of a GEMM, and what goes with it.
# The strides are in elements, but a quantised weight's pitch is in bytes.
ProductArgs = _struct(
    "ProductArgs",
    (c_void_p, ["weight", "weight_scale", "zero_point", "codebook", "bias", "out"]),
    (c_int64, ["pitch", "scale_row", "scale_group", "zero_row", "zero_group"]),
    (c_int32, ["n", "unused"]),
)

GemmArgs = _struct(
    "GemmArgs",
    (c_void_p, operands.GEMM_STEP_OPERANDS),
    (ProductArgs * operands.MAX_WEIGHTS, ["products"]),
    (c_int64, ["input_pitch", "input_residual_pitch", "output_residual_pitch"]),
    (c_int64, ["input_batch", "weight_batch", "output_residual_batch", "output_norm_weight_batch", "bias_batch"]),
    (c_int32, ["m", "k", "tiles"]),
    (c_float, ["eps", "weight_offset", "alpha", "beta"]),
)

DequantiseArgs = _struct(
    "DequantiseArgs",
    (ProductArgs, ["product"]),
    (c_void_p, ["norm_weight"]),
    (c_int32, ["k"]),
    (c_float, ["weight_offset"]),
)

_PICKED = (Strides, Space, Walk, Table, ForwardArgs, BackwardArgs, RotationArgs, ProductArgs)
STRUCTS = (*_PICKED, ForwardSides, BackwardSides, SumArgs, GemmArgs, DequantiseArgs)


class Field(NamedTuple):
    name: str  # such as "space.rows" or "products[0].n", inside a nested struct
    offset: int
    code: str  # as Python's `struct` has it
    is_pointer: bool


def _members(struct: type[Structure]) -> list[tuple[str, type]]:
    return [(member[0], member[1]) for member in struct._fields_]


def _parts(array: type) -> tuple[type[Structure], int]:
    """Returns an array type's element type and length."""
    return vars(array)["_type_"], vars(array)["_length_"]


def fields(struct: type[Structure], prefix: str = "", start: int = 0) -> Iterator[Field]:
    """Yields every pointer and number in the struct, in order."""
    for name, kind in _members(struct):
        offset = start + getattr(struct, name).offset
        if issubclass(kind, Array):
            element, length = _parts(kind)
            for at in range(length):
                yield from fields(element, f"{prefix}{name}[{at}].", offset + at * sizeof(element))
        elif issubclass(kind, Structure):
            yield from fields(kind, f"{prefix}{name}.", offset)
        else:
            yield Field(prefix + name, offset, _SCALARS[kind][1], kind is c_void_p)


def pointers(struct: type[Structure]) -> tuple[str, ...]:
    """Returns the names of the struct's pointers, and of its nested structs', as `fields` gives them."""
    return tuple(field.name for field in fields(struct) if field.is_pointer)


# Constants are fixed when an image is loaded (see specialise.py), so that the driver's compiler
# removes the steps a call does not use. Each is 0 unless the plan sets it.
OPTIONS = (
    "center",  # LayerNorm: subtract the mean
    "offset",  # weight_offset is not zero
    "native_fp8",  # PTX: the GPU converts to float8 itself
    "early",  # read what comes after the reduction before it, at a cost in registers
    "gate_first",  # the gate multiplies the input, not the result
    "activation",  # see `Activation`
    "input_factor",  # the input is scaled by a number
    *(f"flat_{name}" for name in operands.BROADCAST),  # it has one value for the whole row
    *(f"summing_{name}" for name in operands.BROADCAST),  # backward: see `Summing`
    "segmented",  # backward: the rows are taken in the order of `walk`
    "block_lanes",  # a held row is quantised in blocks, each in this many lanes
    "in_blocks",  # a streamed row is quantised in blocks of `block_size`
    "head_dim",
    "rotary_dim",
    "interleaved",
    "matrices",  # the tables are one, of matrices, so the first sine has its sign already
    "whole_matrices",  # each of those can be read with one access
    "per_pair",  # the tables have one value for both members of a pair
    "dense_tables",  # they can be read a vector at a time
    "no_norm",  # the rotation has no norm before it
    "with_k",  # the launch has two sides
    "from_output",  # backward: `source` is the forward's output
    "strided",  # rows do not follow each other at one stride
    "grouped",  # a row holds more than one group
    "full",  # this many of each lane's first vectors lie inside the row
    "reread",  # backward: see `Reread`
    "staged",  # backward, PTX: the next row is copied to local memory meanwhile; see norm/next_row.hpp
    "lanes",  # work-items that share a row
    "slots",  # rows that share a work-group
    "phase",  # backward: see `Phase`
    "prefetch",  # how many rows, or iterations of the K loop, ahead to prefetch
    "input_norm",  # GEMM: there is a norm before the product
    "output_norm",  # GEMM: there is a norm after the product, in this kernel
    "gated",  # GEMM: the result is activation(first product) * second product
    "batched",  # GEMM: each batch has a weight of its own
    "weights",  # GEMM: how many weights there are
    "group",  # GEMM: elements of a quantised weight that share a scale; 0 for a whole row
    "high_first",  # GEMM: the first of a byte's two values is in its high half
    *("rows", "columns", "across", "down", "splits"),  # GEMM: see gemm/block.hpp
    "exact",  # GEMM: the loop covers K exactly, so nothing is masked
    "accesses",  # GEMM: how many reads of each of its weight rows a lane has in flight
    "vectors",  # GEMM: the epilogue can take a chunk at a time
)
# Beside each pointer's type: what "llama" rounds the normalised value and its product to.
TYPED = ("normalised", "product", *dict.fromkeys(name for s in STRUCTS for name in pointers(s) if "." not in name))
CONSTANTS = (*OPTIONS, *(f"{name}_type" for name in TYPED))


def _declaration(name: str, kind: type) -> str:
    if issubclass(kind, Array):
        element, length = _parts(kind)
        return _declaration(f"{name}[{length}]", element)
    return f"{_SCALARS[kind][0] if kind in _SCALARS else kind.__name__} {name};"


def header() -> str:
    lines = [
        "// Generated from xpunorm/_schema/abi.py.",
        "#pragma once",
        "#include <cstddef>",
        "#include <cstdint>",
        '#include "common/target.hpp"',
        "namespace xpunorm {",
        "template <class T> XPUNORM_INLINE T pick(bool second, T a, T b) { return second ? b : a; }",
        f"enum class Type : int {{ {', '.join(TYPES)} }};",
        *(f"enum class {kind.__name__} : int {{ {', '.join(kind.__members__)} }};" for kind in _ENUMS),
        *(f"inline constexpr int {name} = {value};" for name, value in _LIMITS.items()),
        *(f"inline constexpr float kLargest_{name} = {value}f;" for name, value in formats.QUANTISED_MAX.items()),
    ]
    for struct in STRUCTS:
        name = struct.__name__
        members = _members(struct)
        lines.append(f"struct {name} {{ {' '.join(_declaration(*member) for member in members)} }};")
        lines.append(f"static_assert(sizeof({name}) == {sizeof(struct)});")
        lines += [f"static_assert(offsetof({name}, {f}) == {getattr(struct, f).offset});" for f, _ in members]
        if struct in _PICKED:  # field by field, since a choice between two addresses would put both in memory
            chosen = ", ".join(f"pick(second, a.{field}, b.{field})" for field, _ in members)
            parameters = f"bool second, const {name}& a, const {name}& b"
            lines.append(f"XPUNORM_INLINE {name} pick({parameters}) {{ return {{{chosen}}}; }}")
    for name in OPTIONS:
        value = f"constant<{CONSTANTS.index(name)}>()"
        lines.append(f"namespace option {{ XPUNORM_INLINE int {name}() {{ return {value}; }} }}")
    for name in TYPED:
        value = f"Type(constant<{CONSTANTS.index(name + '_type')}>())"
        lines.append(f"namespace type {{ XPUNORM_INLINE Type {name}() {{ return {value}; }} }}")
    return "\n".join([*lines, "}", ""])
