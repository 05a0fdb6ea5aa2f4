"""One planned launch of one SYCL kernel."""

import ctypes
import struct
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from ..._build import catalog, paths, specialise, toolchain
from ..._core.dtypes import dtype_name
from ..._core.errors import Unsupported
from ..._core.layout import Layouts
from ..._core.program import Address, Ref
from ..._schema import abi

# The image's file, its constants that are not zero, and for PTX the bounds on its work-groups.
Variant = tuple[str, tuple[tuple[str, int], ...], tuple[int, ...]]


@dataclass(frozen=True)
class KernelCall:
    kernel: catalog.Kernel
    target: catalog.Target
    constants: dict[str, int]
    fields: dict[str, float]  # the numbers of the argument struct, named as in `abi.fields`
    groups: int
    group_size: int
    resident: int = 0  # work-groups that should fit on an NVIDIA multiprocessor; 0 leaves it open
    access_bytes: int = 0  # what the plan promises of each access to a row
    tensors: dict[str, str] | None = None  # for each pointer; None: the tensor of the pointer's own name
    local_bytes: int = 0  # NVIDIA: what it uses of its local memory, as its constants decide; 0 for all
    wide_loads: int = 0  # a GEMM of few rows: the reads of 16 bytes, of weights and input, that the plan promises

    def __str__(self) -> str:
        return self.kernel.name

    def on(self, tensors: dict[str, str]) -> "KernelCall":
        return replace(self, tensors=tensors)

    def block(self, layouts: Layouts) -> tuple[str, dict[str, object]]:
        """Returns the argument struct, as a format of `struct` and the values for it. The rest is zero."""
        tensors = {name: name for name in layouts} if self.tensors is None else self.tensors
        values: dict[str, object] = {name: value for name, value in self.fields.items() if not _is_zero(value)}
        values |= {name: Address(Ref(tensors[name])) for name in abi.pointers(self.kernel.args) if name in tensors}
        layout, end, arguments = "<", 0, {}
        for name, offset, code, _ in abi.fields(self.kernel.args):
            if name in values:
                layout += f"{offset - end}x{code}" if offset > end else code
                end, arguments[name] = offset + struct.calcsize(code), values.pop(name)
        if values:
            raise KeyError(f"{self.kernel.args.__name__} has no field named {list(values)}")
        return f"{layout}{ctypes.sizeof(self.kernel.args) - end}x", arguments

    def image(self) -> bytes:
        """Returns the built image with this call's constants fixed."""
        path = paths.find_built(self.kernel.file(self.target))
        if path is None:
            raise Unsupported(f"{self.kernel.file(self.target)} is missing or damaged; {toolchain.HOW_TO_BUILD}")
        if self.target.format == "ptx":
            return specialise.specialise_ptx(
                path.read_bytes(), self.constants, self.group_size, self.resident, self.local_bytes
            )
        return specialise.specialise_spirv(path.read_bytes(), self.constants)

    @property
    def variant(self) -> Variant:
        """A key that is equal for calls that run the same compiled code."""
        constants = tuple(sorted((name, int(value)) for name, value in self.constants.items() if value))
        bounds = (self.group_size, self.resident) if self.target.format == "ptx" else ()
        return self.kernel.file(self.target), constants, bounds


def _is_zero(value: float) -> bool:
    """Whether the value is zero in every call that the program serves."""
    return type(value) is int and value == 0


def type_constants(dtypes: Mapping[str, torch.dtype | None]) -> dict[str, int]:
    return {f"{name}_type": abi.TYPES.index(dtype_name(dtype)) for name, dtype in dtypes.items() if dtype}


def real_bits(value: float, real: torch.dtype) -> int:
    """Returns a number's bits in that dtype. One that is too large for float32 becomes infinite, as in torch."""
    return int.from_bytes(bytes((ctypes.c_double if real == torch.float64 else ctypes.c_float)(value)), "little")
