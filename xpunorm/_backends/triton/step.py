"""What the Triton planners take and give. Nothing here imports Triton."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..plan import is_power_of_two, require

MAX_TILE = 2**17  # elements; beyond it a compile takes minutes and the result spills


@dataclass(frozen=True)
class Limits:
    name: str
    kind: str  # "cuda", "hip", "xpu" or "cpu"
    compute_units: int
    max_warps: int
    shared_memory: int
    float64: bool = True
    native_fp8: bool = False
    descriptors: bool = False  # whether tiles may be loaded through tensor descriptors

    @property
    def pipelined_bytes(self) -> int:
        """How much shared memory a program may fill with loads that run ahead."""
        return self.shared_memory * 7 // 8


class Descriptor(NamedTuple):
    """A tensor descriptor's arguments, after the tensor."""

    shape: list[int]
    strides: list[int]
    block_shape: list[int]


@dataclass(frozen=True)
class Step:
    module: str
    kernel: str
    slots: dict[str, str]  # pointer parameter -> slot; any other pointer is None
    values: dict[str, Any]  # the parameters after the pointers
    programs: int
    warps: int
    stages: int = 1
    descriptors: dict[str, Descriptor] = field(default_factory=dict)  # the parameters of `slots` that take one

    def __str__(self) -> str:
        tile = "x".join(str(self.values[name]) for name in ("ROWS", "BLOCK", "COLUMNS", "DEPTH") if name in self.values)
        name = self.kernel if self.kernel == "sum_partials" else f"{self.kernel}_{tile}"
        return f"{name}_descriptors" if self.descriptors else name

    def on(self, slots: dict[str, str]) -> "Step":
        return replace(self, slots=slots)


def check_config(config: Any, limits: Limits, powers_of_two: tuple[str, ...]) -> None:
    for name in (*powers_of_two, "warps"):
        value = getattr(config, name)
        require(value > 0 and is_power_of_two(value), f"{name} must be a power of two, got {value}")
    require(config.warps <= limits.max_warps, f"warps must be at most {limits.max_warps}, got {config.warps}")
    require(1 <= config.stages <= 16, f"stages must be from 1 to 16, got {config.stages}")
    tile = config.rows * config.columns
    require(tile <= MAX_TILE, f"rows * columns must be at most {MAX_TILE}, got {tile}")
