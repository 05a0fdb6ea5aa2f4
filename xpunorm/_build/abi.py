"""What the host and the SYCL kernels agree on: argument structs, element types and constants.

This file is the one source of truth. `header()` renders it as C++, with a `static_assert` on every
size and offset, and the planner fills the same ctypes structs.
"""

from ctypes import Structure, c_float, c_int32, c_int64, c_uint32, c_uint64, c_void_p, sizeof
from typing import Any

# A kernel learns an operand's type from a constant. "absent" also says that a step is skipped.
TYPES = ("absent", "float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2", "int8")


def _struct(name: str, pointers: str = "", **groups: tuple[Any, str]) -> type[Structure]:
    """A struct with its pointers first, so that a launch rewrites only its leading bytes."""
    fields = [(field, c_void_p) for field in pointers.split()]
    fields += [(field, kind) for kind, names in groups.values() for field in names.split()]
    return type(name, (Structure,), {"_fields_": fields})


def _strides(operands: str) -> tuple[Any, str]:
    return Strides, " ".join(f"{operand}_strides" for operand in operands.split())


# In elements. Row r of a tensor is index (outer, middle, inner) of its leading dimensions.
Strides = _struct("Strides", steps=(c_int64, "outer middle inner group"))

# `rows` rows of `groups` groups of `width` elements; `middle` and `inner` are sizes.
Space = _struct("Space", long=(c_int64, "rows"), short=(c_int32, "width groups"), sizes=(c_uint32, "middle inner"))

# `eps` and `weight_offset` hold the bits of a float, or of a double in a float64 kernel.
ForwardArgs = _struct(
    "ForwardArgs",
    "input residual gate weight bias input_bias scale out residual_out stats row_scale amax",
    strides=_strides("input residual gate out residual_out"),
    space=(Space, "space"),
    reals=(c_uint64, "eps weight_offset"),
)

BackwardArgs = _struct(
    "BackwardArgs",
    "grad_out grad_residual_out source gate weight bias stats grad_input grad_residual grad_gate row_sums partials",
    strides=_strides("grad_out grad_residual_out source gate"),
    space=(Space, "space"),
    reals=(c_uint64, "weight_offset"),
    geometry=(c_int32, "tiles blocks"),
)

SumArgs = _struct("SumArgs", "partials grad_weight grad_bias grad_input_bias", sizes=(c_int32, "blocks columns"))

GemmArgs = _struct(
    "GemmArgs",
    "input norm_weight residual residual_out stats"
    " weight0 weight1 weight2 weight3 bias0 bias1 bias2 bias3 out0 out1 out2 out3",
    pitches=(c_int64, "input_pitch residual_pitch pitch0 pitch1 pitch2 pitch3"),
    batch_steps=(c_int64, "input_batch weight_batch residual_batch norm_weight_batch bias_batch"),
    sizes=(c_int32, "m k n0 n1 n2 n3 tiles"),
    reals=(c_float, "eps weight_offset alpha beta"),
)

STRUCTS = (Strides, Space, ForwardArgs, BackwardArgs, SumArgs, GemmArgs)


def pointers(struct: type[Structure]) -> tuple[str, ...]:
    return tuple(field[0] for field in struct._fields_ if field[1] is c_void_p)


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

_C_NAMES = {
    c_void_p: "void*",
    c_int32: "int32_t",
    c_uint32: "uint32_t",
    c_int64: "int64_t",
    c_uint64: "uint64_t",
    c_float: "float",
}


def header() -> str:
    lines = [
        "// Generated from xpunorm/_build/abi.py.",
        "#pragma once",
        "#include <cstddef>",
        "#include <cstdint>",
        '#include "common/target.hpp"',
        "namespace xpunorm {",
        f"enum class Type : int {{ {', '.join(TYPES)} }};",
    ]
    for struct in STRUCTS:
        name = struct.__name__
        fields = [(field[0], _C_NAMES.get(field[1], field[1].__name__)) for field in struct._fields_]
        lines.append(f"struct {name} {{ {' '.join(f'{kind} {field};' for field, kind in fields)} }};")
        lines.append(f"static_assert(sizeof({name}) == {sizeof(struct)});")
        lines += [f"static_assert(offsetof({name}, {f}) == {getattr(struct, f).offset});" for f, _ in fields]
    for name in OPTIONS:
        value = f"constant<{CONSTANTS.index(name)}>()"
        lines.append(f"namespace option {{ XPUNORM_INLINE int {name}() {{ return {value}; }} }}")
    for name in TYPED:
        value = f"Type(constant<{CONSTANTS.index(name + '_type')}>())"
        lines.append(f"namespace type {{ XPUNORM_INLINE Type {name}() {{ return {value}; }} }}")
    return "\n".join([*lines, "}", ""])
