"""What the Triton planners take and give. Nothing here imports Triton."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

from ..._core.errors import require
from ..plan import Config, DeviceLimits, is_power_of_two
from .form import Form

MAX_TILE = 2**17  # elements; beyond it a compile takes minutes and the result spills


# On an Intel GPU a warp is one hardware thread, whose registers its lanes share. Triton's default of 32 lanes
# would leave each too few.
INTEL_LANES = 16
_INTEL_THREADS_PER_ENGINE = 8


class IntelCore(NamedTuple):
    threads: int  # warps that it holds at once
    lane_words: int  # 32-bit registers of each lane
    multiplies: bool  # whether Triton can use its matrix engine


@dataclass(frozen=True)
class Limits(DeviceLimits):
    kind: str  # "cuda", "hip", "xpu" or "cpu"
    compute_units: int
    max_warps: int
    shared_memory: int
    descriptors: bool = False  # whether tiles may be loaded through tensor descriptors
    intel: IntelCore | None = None
    short_tiles: bool = False  # whether a product may have fewer than 16 rows

    @property
    def pipelined_bytes(self) -> int:
        """How much shared memory a program may fill with loads that run ahead."""
        return self.shared_memory * 7 // 8


class IntelProperties(Protocol):
    """The fields that we read from the result of `torch.xpu.get_device_properties`."""

    name: str
    gpu_eu_count: int
    gpu_subslice_count: int
    max_work_group_size: int
    sub_group_sizes: list[int]
    has_fp64: bool
    has_subgroup_matrix_multiply_accumulate: bool


def intel_limits(device: IntelProperties, shared_memory: int) -> Limits:
    """Returns an Intel GPU's limits.

    One with sub-groups of 8 has half the registers, and Triton leaves its XMX idle.
    """
    older, cores = 8 in device.sub_group_sizes, device.gpu_subslice_count
    threads = device.gpu_eu_count // cores * _INTEL_THREADS_PER_ENGINE
    core = IntelCore(threads, 64 if older else 128, device.has_subgroup_matrix_multiply_accumulate and not older)
    # Triton doubles the registers of a kernel that spills, and a group then holds no more warps than this.
    warps = min(32, device.max_work_group_size // 32)
    return Limits(device.name, "xpu", cores, warps, shared_memory, intel=core, float64=device.has_fp64)


class Descriptor(NamedTuple):
    """A tensor descriptor's arguments, after the tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block_shape: tuple[int, ...]


@dataclass(frozen=True)
class KernelCall:
    """One planned launch of one Triton kernel."""

    module: str
    kernel: str
    tensors: dict[str, str]  # for each pointer parameter; any other pointer is None
    values: dict[str, object]  # the parameters that are not pointers
    programs: int
    warps: int
    stages: int = 1
    descriptors: dict[str, Descriptor] = field(default_factory=dict)  # the parameters of `tensors` that take one

    @property
    def flat_values(self) -> dict[str, object]:
        """The call's values, with the fields of a norm's `Form` among them."""
        form = self.values.get("F")
        return self.values | (form._asdict() if isinstance(form, Form) else {})

    def __str__(self) -> str:
        values = self.flat_values
        tile = "x".join(str(values[name]) for name in ("ROWS", "BLOCK", "COLUMNS", "DEPTH") if name in values)
        kernel = "linear" if values.get("eps", 0) is None else self.kernel
        name = kernel if kernel == "sum_partials" else f"{kernel}_{tile}"
        return f"{name}_descriptors" if self.descriptors else name

    def on(self, tensors: dict[str, str]) -> "KernelCall":
        return replace(self, tensors=tensors)


@dataclass(frozen=True)
class TileConfig(Config):
    """The settings that the norms and the GEMMs share."""

    rows: int  # how many rows a program takes at once
    columns: int  # likewise; a wider row is taken in pieces


def check_config(config: TileConfig, limits: Limits, stages: int, **powers_of_two: int) -> None:
    """Raises BadConfig unless the tile can be compiled. `powers_of_two` are more settings that must be such."""
    for name, value in {"rows": config.rows, "columns": config.columns, **powers_of_two}.items():
        require(value > 0 and is_power_of_two(value), f"{name} must be a power of two, got {value}")
    warps, tile = powers_of_two["warps"], config.rows * config.columns
    require(warps <= limits.max_warps, f"warps must be at most {limits.max_warps}, got {warps}")
    require(1 <= stages <= 16, f"stages must be from 1 to 16, got {stages}")
    require(tile <= MAX_TILE, f"rows * columns must be at most {MAX_TILE}, got {tile}")
