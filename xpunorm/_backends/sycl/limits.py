"""What the planner knows of a device."""

from dataclasses import dataclass
from typing import Literal

from ..._build import catalog
from ..plan import DeviceLimits


@dataclass(frozen=True)
class Limits(DeviceLimits):
    kind: Literal["cpu", "intel", "nvidia"]
    compute_units: int  # cores, vector engines or multiprocessors
    max_group: int
    local_memory: int
    sub_groups: tuple[int, ...]
    matrix_types: tuple[str, ...]  # what the matrix engine multiplies

    @property
    def target(self) -> catalog.Target:
        """The format and the sub-group size of the images that this device runs.

        GPUs that offer sub-groups of 8 have 32-byte registers. There, 8 lanes get the 128 words each that 16 lanes get
        on later GPUs, and the matrix engine needs that size too.
        """
        if self.kind == "nvidia":
            return catalog.PTX
        return catalog.SPIRV8 if self.kind == "intel" and 8 in self.sub_groups else catalog.SPIRV16

    @property
    def sub_group(self) -> int:
        return self.target.sub_group
