"""Launch policy for Intel GPUs.

None of this has been timed on one. The limits on registers come from the compiler's machine code, which `make isa`
checks for spills. The rest follows from the hardware's description, and from the estimates of `make execute`.
"""

from collections.abc import Sequence
from dataclasses import replace

from ...._build.catalog import GemmImage
from ...._core.layout import ACCESS_BYTES
from ...._core.matrices import GemmTask
from ...._core.rows import NormTask
from ...._core.sizes import divide_up
from ...._schema.abi import ENGINE_DEPTH
from ...grids import Sum
from ...plan import next_power_of_two
from ..configs import GemmConfig, NormConfig
from .base import FewRows, Policy, smallest_team

_ENGINES_PER_CORE = 8  # vector engines, which are what SYCL calls compute units
_THREADS_PER_ENGINE = 8  # each runs one sub-group
# A lane has 128 words of registers. Addresses and the operands in flight take what the row does not.
_ROW_WORDS = {"forward": 32, "backward": 48}
# A backward that sums so many gradients that even one vector would take more words than this gets narrower vectors.
_LONE_VECTOR_WORDS, _NARROW_VECTOR = 56, 4
_SPLITS = 8  # sub-groups along K, for few rows
_PLAIN_ROWS, _ENGINE_ROWS = 4, 16  # the most that one read of the weight serves, without the matrix engine and with it
# For many rows: the usual sub-groups along the columns, the most along the rows, and the most that span a row.
_ACROSS, _MOST_DOWN, _MOST_SPANNING = 4, 8, 16
_MOST_SUM_SLICES = 16
# The 2D block loads are silently wrong unless each row begins at a multiple of this many bytes, and is as long.
_BLOCK_LOAD_BYTES = 64


class Intel(Policy):
    @property
    def cores(self) -> int:
        return max(1, self.limits.compute_units // _ENGINES_PER_CORE)

    def access_elements(self, task: NormTask) -> int:
        if task.rope and "positions" in task.layouts and "grad_out" in task.layouts:  # more would spill on Max
            return min(task.vector, ACCESS_BYTES // task.layouts["grad_out"].dtype.itemsize)
        if task.stage == "backward" and task.vector * self.live_words(task) > _LONE_VECTOR_WORDS:
            return min(task.vector, _NARROW_VECTOR)
        return task.vector

    def live_words(self, task: NormTask) -> int:
        has_more_operands = task.stage == "forward" and ("bias" in task.layouts or task.quantised)
        return 2 if has_more_operands else super().live_words(task)

    def fits_registers(self, task: NormTask, elements: int, vectors: int, lanes: int) -> bool:
        words = elements * vectors * self.live_words(task)
        if elements == 1 and task.stage == "backward":  # each single element has addresses of its own
            words += (2 + 3 * len(task.steps)) * vectors
        return words <= _ROW_WORDS[task.stage] or vectors == 1

    def plain_config(self, task: NormTask, choices: Sequence[NormConfig], usual: NormConfig) -> NormConfig:
        """Takes the smallest team, which keeps the most bytes in flight and has the least to do for a reduction."""
        # An engine runs as many threads whatever registers they use, so only those limit what a work-item should hold.
        return smallest_team(choices, _ROW_WORDS[task.stage] // task.vector) or usual

    def resident(self, task: NormTask, held: int, group_size: int) -> int:
        return max(1, _ENGINES_PER_CORE * _THREADS_PER_ENGINE * self.limits.sub_group // group_size)

    def sum_geometry(self, total: Sum) -> tuple[int, int]:
        if total.has_few_blocks:
            return super().sum_geometry(total)
        # Only as many slices as fill the GPU with threads. With more, most of each one's eight reads are wasted.
        columns, threads = 2 * self.limits.sub_group, self.limits.compute_units * _THREADS_PER_ENGINE
        slices = threads * self.limits.sub_group // max(1, total.columns)
        return columns, min(next_power_of_two(slices + 1) // 2 or 1, _MOST_SUM_SLICES, self.limits.max_group // columns)

    def most_fused_rows(self, task: GemmTask, engine_can_run: bool) -> int:
        return _ENGINE_ROWS if engine_can_run else _PLAIN_ROWS

    def most_plain_rows(self, task: GemmTask) -> int:
        return 1 if task.quantised else _PLAIN_ROWS

    def plain_choice(self, task: GemmTask, image: GemmImage) -> FewRows:
        if image.quantised:  # a work-group has many columns, so there are few of them, and each needs more threads
            return FewRows(image, image.columns, 2 * _SPLITS)
        # A read that holds more elements leaves registers for fewer columns.
        is_wide = image.rows == 1 and task.format.dtype.itemsize == 4
        return FewRows(image, max(2, image.columns // (1 + is_wide)), _SPLITS)

    def engine_choice(self, task: GemmTask, images: Sequence[GemmImage]) -> FewRows:
        return FewRows(images[-1], images[-1].columns, _SPLITS)

    def splits_to_try(self, image: GemmImage) -> tuple[int, ...]:
        return (4, 8, 16) if image.quantised else (4, 8) if image.matrix else (2, 4, 8)

    def few_rows_variants(self, configs: list[GemmConfig]) -> list[GemmConfig]:
        return [replace(config, prefetch=1) for config in configs]

    def takes_many_rows(self, task: GemmTask, image: GemmImage, most_sub_groups: int) -> bool:
        # A pitch below the width, as an expanded tensor has, is no valid surface for a block load.
        pitches = {name: task.pitches[name] for name in ("input", *(each.weight for each in task.products))}
        return all(
            task.is_aligned(name, _BLOCK_LOAD_BYTES) and task.k <= pitch < 2**23 and not pitch % ENGINE_DEPTH
            for name, pitch in pitches.items()
        )

    def many_rows_image(self, task: GemmTask, images: Sequence[GemmImage]) -> GemmImage:
        # The wide tile reads a sixth less for each product. Its work-groups are large, so it needs a large problem.
        narrow, wide = images[0], images[-1]
        fills_wide = not _spans_row(task, narrow, narrow.sub_groups) and _pads_little(task, _ACROSS * wide.columns)
        return wide if fills_wide and task.m >= _MOST_DOWN * wide.rows else narrow

    def many_rows_config(
        self, task: GemmTask, image: GemmImage, most_sub_groups: int, across: int | None
    ) -> GemmConfig:
        spanning = divide_up(max(task.ns), image.columns)
        if across is None and _spans_row(task, image, most_sub_groups):
            across = spanning
        # Each work-group reads its input once more to measure it, so with a norm first a wider one does better.
        is_large = most_sub_groups >= _ACROSS * _MOST_DOWN
        doubles = is_large and task.spec.input_norm and _pads_little(task, 2 * _ACROSS * image.columns)
        across = across or min(spanning, most_sub_groups, 2 * _ACROSS if doubles else _ACROSS)
        down = max(1, min(most_sub_groups // across, _MOST_DOWN))
        return GemmConfig(1, image.rows, image.columns, across=across, down=down, prefetch=3)


def _spans_row(task: GemmTask, image: GemmImage, most_sub_groups: int) -> bool:
    """Whether one work-group is to make whole rows, so that a norm after the product joins the kernel."""
    return task.spec.output_norm and max(task.ns) <= image.columns * min(most_sub_groups, _MOST_SPANNING)


def _pads_little(task: GemmTask, columns: int) -> bool:
    """Whether blocks of that many columns compute at most a sixteenth more than is wanted."""
    return 16 * columns * task.column_blocks(columns // (2 if task.spec.glu else 1)) <= 17 * sum(task.ns)
