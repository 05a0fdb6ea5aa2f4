"""One launch of one SYCL kernel."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..._build import abi, catalog, paths, specialise
from ..._spec import Layout
from ..base import Unsupported


@dataclass(frozen=True)
class Step:
    kernel: catalog.Kernel
    target: catalog.Target
    constants: dict[str, int]
    fields: dict[str, Any]  # of the argument struct, apart from its pointers
    groups: int
    group_size: int
    resident: int = 0  # work-groups that should fit on an NVIDIA multiprocessor; 0 leaves it open
    access_bytes: int = 0  # what the plan promises of each access to a row
    slots: dict[str, str] | None = field(default=None)  # pointer -> slot, where the names differ

    def __str__(self) -> str:
        return self.kernel.name

    def on(self, slots: dict[str, str]) -> "Step":
        return replace(self, slots=slots)

    def pointer_slots(self) -> list[str | None]:
        names = abi.pointers(self.kernel.args)
        return list(names) if self.slots is None else [self.slots.get(name) for name in names]

    def scalar_bytes(self) -> bytes:
        """The argument struct after its pointers."""
        return bytes(self.kernel.args(**self.fields))[8 * len(abi.pointers(self.kernel.args)) :]

    def image(self) -> bytes:
        """The built image with this step's constants fixed."""
        path = paths.find_built(self.kernel.file(self.target))
        if path is None:
            raise Unsupported(f"{self.kernel.file(self.target)} is not built; run `xpunorm build`")
        if self.target.format == "ptx":
            return specialise.specialise_ptx(path.read_bytes(), self.constants, self.group_size, self.resident)
        return specialise.specialise_spirv(path.read_bytes(), self.constants)

    @property
    def variant(self) -> tuple[Any, ...]:
        """Equal for steps that run the same compiled code."""
        constants = tuple(sorted((name, int(value)) for name, value in self.constants.items() if value))
        bounds = (self.group_size, self.resident) if self.target.format == "ptx" else ()
        return (self.kernel.file(self.target), constants, *bounds)


def type_constants(dtypes: Mapping[str, Layout | torch.dtype | None]) -> dict[str, int]:
    named = {slot: each.dtype if isinstance(each, Layout) else each for slot, each in dtypes.items()}
    return {f"{slot}_type": abi.TYPES.index(str(d).removeprefix("torch.")) for slot, d in named.items() if d}


def real_bits(value: float, real: torch.dtype) -> int:
    if real == torch.float32:
        value = min(max(value, -torch.finfo(real).max), torch.finfo(real).max)
    return int.from_bytes(struct.pack("<d" if real == torch.float64 else "<f", value), "little")
