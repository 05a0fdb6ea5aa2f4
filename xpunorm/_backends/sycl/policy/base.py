"""What the planners ask of a kind of device. Every answer is a pure function of the task and the device's limits.

No answer about a norm may depend on the row count, or the bits of a row's result would.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ...._build.catalog import GemmImage
from ...._core.matrices import GemmTask
from ...._core.rows import NormTask
from ...._core.sizes import divide_up
from ...._schema.abi import MAX_SHARED_GROUP
from ...grids import Sum
from ...plan import next_power_of_two
from ..configs import GemmConfig, NormConfig
from ..limits import Limits

_NARROW_GROUP = 128  # work-items in a work-group that narrow rows share


class FewRows(NamedTuple):
    """A choice for a GEMM of few rows, which the planner then cuts down to the problem's size."""

    image: GemmImage
    columns: int
    splits: int
    accesses: int = 1
    resident_sub_groups: int = 0  # how many should fit on one core; 0 leaves that open


class Policy(ABC):
    streams_forward = False  # whether a forward reads its row twice even where registers could hold it
    most_resident_items: int | None = None  # work-items that one core can hold, where `resident` is enforced
    cuts_engine_tiles = False  # whether a tile on the matrix engine can be smaller than its image's
    many_rows_grid: tuple[int, int] | None = None  # `across` and `down`, if the loop for many rows has fixed ones

    def __init__(self, limits: Limits) -> None:
        self.limits = limits

    @property
    def cores(self) -> int:
        """How many parts the device has that each run whole work-groups. `resident` counts for one of them."""
        return self.limits.compute_units

    # The norms.

    def team_for(self, count: int) -> int:
        """Returns the size of the smallest team that has `count` lanes or more."""
        size = self.limits.sub_group
        return next_power_of_two(count) if count <= size else divide_up(count, size) * size

    def access_elements(self, task: NormTask) -> int:
        """Returns how many elements one memory access moves."""
        return task.vector

    def live_words(self, task: NormTask) -> int:
        """Returns how many registers a work-item needs for each element that it holds."""
        if task.stage == "forward":
            return 1 + (task.bytes_read > task.dtype.itemsize)
        if task.rope:
            return 5 + len(task.summed_grads)  # with the tables and the weight, which are in flight together
        return 2 + len(task.summed_grads) + 2 * (("gate" in task.layouts) + task.spec.from_output)

    @abstractmethod
    def fits_registers(self, task: NormTask, elements: int, vectors: int, lanes: int) -> bool:
        """Whether a team of `lanes` can hold that many vectors, of that many elements, without spilling."""

    def rows_per_group(self, task: NormTask, lanes: int) -> int:
        if task.stage == "forward":
            return 1 if lanes > self.limits.sub_group else min(_NARROW_GROUP, self.limits.max_group) // lanes
        return 1 if task.rope and lanes > 64 else max(1, min(MAX_SHARED_GROUP, self.limits.max_group) // lanes)

    @abstractmethod
    def resident(self, task: NormTask, held: int, group_size: int) -> int:
        """Returns how many work-groups should run at once on one core, if each work-item holds `held` elements."""

    def plain_config(self, task: NormTask, choices: Sequence[NormConfig], usual: NormConfig) -> NormConfig:
        """Returns this device's choice for a plain norm. `usual` is the planner's, which goes by `wanted_vectors`."""
        return usual

    def wanted_vectors(self, task: NormTask, elements: int, choices: Sequence[NormConfig]) -> int:
        """Returns how many vectors a work-item should hold. The planner takes the nearest that suits the row."""
        if task.rope:  # with two vectors, more heads share each read of their token's tables
            return 2 if task.spec.normalise and 64 < task.widest <= 256 else 1
        is_light = task.stage == "backward" or (task.width <= 4096 and not task.spec.center)
        return 2 if elements >= 8 and is_light else 4

    def is_crowded(self, task: NormTask, lanes: int) -> bool:
        """Whether a team of that size is to be avoided, because it leaves too few rows in flight."""
        return lanes > 512

    def with_prefetching(self, task: NormTask, config: NormConfig, resident: int) -> NormConfig:
        """Adds any prefetching, or cap on registers, to a configuration whose geometry is settled."""
        return config

    def reads_early(self, task: NormTask) -> bool:
        """Whether the backward reads, before its reduction, what it needs only afterwards."""
        return False

    def rereading_configs(self, task: NormTask, elements: int, built: Sequence[int]) -> list[NormConfig]:
        """Returns the ways for a backward to fit a wide row by reading it twice, the best first."""
        return []

    def forward_variants(self, task: NormTask, elements: int, configs: list[NormConfig]) -> list[NormConfig]:
        """Returns those configurations of a forward, and any variants of them that the tuner should try."""
        return configs

    def sum_geometry(self, total: Sum) -> tuple[int, int]:
        """Returns the columns of one work-group that adds up partial sums, and its work-items for each column."""
        columns, group_size = (128, 128) if total.has_few_blocks else (16, 512) if total.segments is None else (32, 256)
        return columns, min(self.limits.max_group, group_size) // columns

    # The GEMMs.

    @abstractmethod
    def most_fused_rows(self, task: GemmTask, engine_can_run: bool) -> int:
        """Returns the row count up to which our kernel makes the product, where no table has an entry."""

    @abstractmethod
    def most_plain_rows(self, task: GemmTask) -> int:
        """Returns the row count up to which it does so in plain arithmetic, even where there is a matrix engine."""

    @abstractmethod
    def plain_choice(self, task: GemmTask, image: GemmImage) -> FewRows:
        """Chooses a tile for few rows in plain arithmetic."""

    @abstractmethod
    def engine_choice(self, task: GemmTask, images: Sequence[GemmImage]) -> FewRows:
        """Chooses a tile for few rows on the matrix engine. The narrowest image comes first."""

    @abstractmethod
    def splits_to_try(self, image: GemmImage) -> tuple[int, ...]:
        """Returns the counts of sub-groups along K that the tuner tries."""

    @abstractmethod
    def few_rows_variants(self, configs: list[GemmConfig]) -> list[GemmConfig]:
        """Returns the variants of those configurations that the tuner should try as well."""

    @abstractmethod
    def takes_many_rows(self, task: GemmTask, image: GemmImage, most_sub_groups: int) -> bool:
        """Whether this device's loop for many rows can read those operands."""

    def many_rows_image(self, task: GemmTask, images: Sequence[GemmImage]) -> GemmImage:
        """Chooses a tile for many rows. The narrowest image comes first."""
        return images[0]

    @abstractmethod
    def many_rows_config(
        self, task: GemmTask, image: GemmImage, most_sub_groups: int, across: int | None
    ) -> GemmConfig:
        """Returns a configuration of the loop for many rows. `across` is the tuner's wish, if it has one."""


def smallest_team(choices: Sequence[NormConfig], most_vectors: int) -> NormConfig | None:
    allowed = (config for config in choices if config.vectors <= most_vectors)
    return min(allowed, key=lambda config: (config.lanes, config.vectors), default=None)


def with_resident(config: GemmConfig, sub_groups: int) -> GemmConfig:
    """Caps the registers so that this many sub-groups fit on one core. With 0, returns the configuration as it is."""
    return replace(config, resident=max(1, sub_groups // (config.splits * config.across))) if sub_groups else config
