"""Launch policy for NVIDIA GPUs. The thresholds were measured on an H100 or an H200."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from ...._build.catalog import GemmImage
from ...._core.matrices import GemmTask
from ...._core.rows import NormTask
from ...._core.sizes import divide_up
from ...._schema.abi import FEWEST_REREAD, Reread
from ...._schema.formats import NF4
from ...grids import Sum
from ..configs import GemmConfig, NormConfig
from . import nvidia_plain
from .base import FewRows, Policy, with_resident

_REGISTERS = 65536  # of a multiprocessor
_MOST_REGISTERS = 192  # that one work-item should use
_SPARE_REGISTERS = 32  # that a work-item needs beside the arrays that it holds
_MOST_REREADING = 512  # work-items in a backward that reads twice; more would have too few registers each
_WIDE_BYTES = 16384  # a row of this size keeps its work-group long enough for prefetching to pay
_MANY_COLUMNS = 5120  # of partial sums, which fill the GPU with fewer work-items on each
_WANTED_SUB_GROUPS = 32  # on a multiprocessor, for one row times a quantised weight


def _is_norm(task: NormTask) -> bool:
    return not (task.rope or task.elementwise)


def _is_unaligned_backward(task: NormTask) -> bool:
    """Whether it is a plain norm's backward, over rows that must be read an element at a time."""
    is_plain = _is_norm(task) and not task.steps and task.real == torch.float32
    return task.stage == "backward" and task.vector == 1 and is_plain


def _early_tensors(task: NormTask) -> int:
    """Returns how many tensors the backward reads before its reduction, although it needs them only afterwards."""
    return sum(name in task.layouts for name in ("grad_residual_out", "input")) if task.stage == "backward" else 0


def _even_splits(accesses: int, wanted: float) -> int:
    """Returns how many sub-groups should share a row of that many accesses: about `wanted`, with none left idle."""
    even = [splits for splits in range(1, 9) if accesses % splits == 0 and wanted / 2 < splits <= 2 * wanted]
    return min(even, key=lambda splits: abs(math.log(splits / wanted)), default=min(max(1, round(wanted)), 8))


class Nvidia(Policy):
    most_resident_items = 2048
    cuts_engine_tiles = True
    many_rows_grid = (2, 4)

    def live_words(self, task: NormTask) -> int:
        return super().live_words(task) + (0 if task.rope else _early_tensors(task))

    def fits_registers(self, task: NormTask, elements: int, vectors: int, lanes: int) -> bool:
        if not nvidia_plain.allows(task, vectors):
            return False
        return elements * vectors * self.live_words(task) + _SPARE_REGISTERS <= min(
            _REGISTERS // lanes, _MOST_REGISTERS
        )

    def resident(self, task: NormTask, held: int, group_size: int) -> int:
        registers = held * self.live_words(task) + _SPARE_REGISTERS
        registers += _SPARE_REGISTERS // 2 if _is_unaligned_backward(task) else 0
        items = _REGISTERS // registers
        has_no_spare_registers = task.stage == "backward" and task.spec.center and nvidia_plain.covers(task)
        if has_no_spare_registers:
            items -= items % (4 * self.limits.sub_group)  # each quarter of a multiprocessor holds whole sub-groups
        return max(1, min(items, 1024) // group_size)

    def plain_config(self, task: NormTask, choices: Sequence[NormConfig], usual: NormConfig) -> NormConfig:
        if not nvidia_plain.covers(task):
            return usual
        return (nvidia_plain.forward if task.stage == "forward" else nvidia_plain.backward)(task, choices, usual)

    def wanted_vectors(self, task: NormTask, elements: int, choices: Sequence[NormConfig]) -> int:
        if _is_unaligned_backward(task):
            # Ten, where its smaller team lets more rows be in flight, unless a second sum would make it spill. Just
            # over width 8192 nothing else holds a row, so the planner takes ten whatever this says, and it does spill.
            in_flight = {config.vectors: config.resident * config.rows for config in choices}
            return 10 if in_flight.get(10, 0) > in_flight.get(8, 0) and self.live_words(task) <= 3 else 8
        if task.steps == {"modulation"} and not task.rope:  # the backward then has two teams in a work-group
            return 3 if task.stage == "forward" else min(divide_up(task.width, 128 * elements), 3)
        return super().wanted_vectors(task, elements, choices)

    def is_crowded(self, task: NormTask, lanes: int) -> bool:
        return super().is_crowded(task, lanes) and not _is_unaligned_backward(task)

    def with_prefetching(self, task: NormTask, config: NormConfig, resident: int) -> NormConfig:
        vectors, lanes = config.vectors, config.lanes
        if task.stage == "backward":
            # Where enough is in flight anyway, as with a third tensor or a wide row, prefetching does not pay.
            is_alone = config.resident == 1 and "grad_residual_out" not in task.layouts and task.width <= 8192
            return replace(config, prefetch=int(is_alone or _is_unaligned_backward(task)))
        if task.rope:
            # Reading the tables early takes 1.0 times a copy's time against 1.15. With no norm, a cap on registers
            # makes the compiler issue all the loads first.
            early = task.spec.normalise and vectors > 0 and (vectors > 1 or lanes > self.limits.sub_group)
            return replace(config, resident=0 if task.spec.normalise else resident, prefetch=int(early))
        if task.elementwise:
            return config
        config = replace(config, resident=resident if lanes > 256 else 0)  # a cap pays if it lets a second group in
        is_light = vectors and task.vector > 1 and task.bytes_read == task.dtype.itemsize and not task.steps
        # LayerNorm has two reductions to wait through, so the next row's bytes are fetched meanwhile.
        is_wide = task.width * task.dtype.itemsize >= _WIDE_BYTES // (1 + task.quantised)
        return replace(config, ahead=int(bool(is_light and task.spec.center and is_wide)))

    def reads_early(self, task: NormTask) -> bool:
        return _early_tensors(task) > 0 or "grad_modulation_scale" in task.layouts

    def rereading_configs(self, task: NormTask, elements: int, built: Sequence[int]) -> list[NormConfig]:
        is_plain = _is_norm(task) and not (task.steps or task.spec.from_output or "gate" in task.layouts)
        if task.stage != "backward" or elements == 1 or not is_plain:
            return []
        found, prefetch = [], int(task.width * task.bytes_read <= 4 * _WIDE_BYTES)
        allowed = [vectors for vectors in built if nvidia_plain.allows(task, vectors)]
        for reread, vectors in itertools.product((Reread.source, Reread.both), allowed):
            lanes = self.team_for(divide_up(task.width, elements * vectors))
            words = elements * vectors * (len(task.summed_grads) + (reread is Reread.source)) + _SPARE_REGISTERS
            if vectors >= FEWEST_REREAD and lanes <= _MOST_REREADING and words * lanes <= _REGISTERS:
                found.append(NormConfig(vectors, lanes, rows=1, resident=1, prefetch=prefetch, reread=int(reread)))
        return found

    def forward_variants(self, task: NormTask, elements: int, configs: list[NormConfig]) -> list[NormConfig]:
        found, held = list(configs), [config for config in configs if config.vectors]
        for config in held:
            cap = self.resident(task, config.vectors * elements, config.lanes * config.rows)
            found += [replace(config, resident=0), replace(config, resident=cap)]
            if config.lanes == self.limits.sub_group:
                found += [replace(config, rows=rows, resident=0) for rows in (1, 2)]
        if held and _is_norm(task):  # reading the weight early shortens a call of few rows, and can slow one of many
            found += [replace(held[0], ahead=1 - held[0].ahead), replace(held[0], prefetch=1)]
        return found

    def sum_geometry(self, total: Sum) -> tuple[int, int]:
        columns, slices = super().sum_geometry(total)
        if total.segments is None and total.columns >= _MANY_COLUMNS:
            wider = 64 if total.columns > 8192 else 32
            return wider, columns * slices // wider
        return columns, slices

    def most_fused_rows(self, task: GemmTask, engine_can_run: bool) -> int:
        return 16 if engine_can_run else 4

    def most_plain_rows(self, task: GemmTask) -> int:
        return 1

    def plain_choice(self, task: GemmTask, image: GemmImage) -> FewRows:
        if task.m > 1:
            return FewRows(image, image.columns, splits=4)
        # More columns spread the work on the input over more weights. Fewer spread the work more evenly over the GPU.
        outputs = sum(task.ns)
        if task.format.packed and task.spec.input_norm:
            return FewRows(image, image.columns, splits=4 if outputs <= 4 * image.columns * self.cores else 2)
        is_wide = task.format.kind == NF4 and outputs >= 24 * self.cores
        columns, splits = min(image.columns, 8 if is_wide else 4), 2 if task.quantised else 4
        if task.quantised and not task.spec.input_norm:
            wanted = _WANTED_SUB_GROUPS * self.cores * columns / outputs
            splits = _even_splits(divide_up(task.k, self.limits.sub_group * task.format.per_access), wanted)
        # Without a cap on registers, the assembler puts off reads in order to save some.
        return FewRows(image, columns, splits, resident_sub_groups=0 if task.format.packed else 24)

    def engine_choice(self, task: GemmTask, images: Sequence[GemmImage]) -> FewRows:
        image, outputs = images[0], sum(task.ns)
        if outputs >= 2 * image.columns * self.cores:
            return FewRows(image, image.columns, splits=4, accesses=2, resident_sub_groups=16)
        if task.spec.input_norm or task.spec.output_norm or outputs > image.columns * self.cores:
            return FewRows(image, image.columns, splits=8, accesses=2, resident_sub_groups=16)
        # There are fewer tiles than multiprocessors, so each takes all the sub-groups that one can hold.
        columns = image.columns // 2 if 2 * outputs <= image.columns * self.cores else image.columns
        return FewRows(image, columns, splits=16, accesses=2 * image.columns // columns, resident_sub_groups=16)

    def splits_to_try(self, image: GemmImage) -> tuple[int, ...]:
        return (4, 8) if image.matrix else (1, 2, 4)

    def few_rows_variants(self, configs: list[GemmConfig]) -> list[GemmConfig]:
        return [with_resident(config, count) for config in configs for count in (16, 24)]

    def takes_many_rows(self, task: GemmTask, image: GemmImage, most_sub_groups: int) -> bool:
        return most_sub_groups == image.sub_groups

    def many_rows_config(
        self, task: GemmTask, image: GemmImage, most_sub_groups: int, across: int | None
    ) -> GemmConfig:
        return GemmConfig(1, image.rows, image.columns, across=2, down=4, resident=2)
