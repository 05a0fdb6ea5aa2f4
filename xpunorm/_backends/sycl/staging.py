"""When a backward's next row can wait in local memory, and how much of that it takes. See norm/next_row.hpp."""

import torch

from ..._build.catalog import PTX, Target
from ..._core.layout import ACCESS_BYTES
from ..._core.rows import NormTask
from ..._schema.abi import MAX_SHARED_GROUP, MAX_STAGED_BYTES, MOST_STAGED
from .configs import NormConfig

_ROWS = ("source", "grad_out")
_ELEMENTS = 8  # in a vector
_SUMS_BYTES = MAX_SHARED_GROUP * _ELEMENTS * 4  # through which the teams of a work-group add up their sums


def _has_the_code(task: NormTask, config: NormConfig, target: Target) -> bool:
    is_norm = task.stage == "backward" and not (task.rope or task.elementwise) and task.real == torch.float32
    return is_norm and target == PTX and task.vector == _ELEMENTS and config.vectors <= MOST_STAGED


def _staged_bytes(config: NormConfig) -> int:
    items = config.lanes * config.rows
    statistics = items // min(config.lanes, PTX.sub_group)  # one copy for each team in each sub-group
    return ACCESS_BYTES * (len(_ROWS) * config.vectors * items + statistics)


def fits(task: NormTask, config: NormConfig, target: Target) -> bool:
    """Whether the row can be staged. It takes three lanes to copy LayerNorm's statistics."""
    return (
        _has_the_code(task, config, target)
        and all(task.layouts[name].dtype.itemsize == 2 for name in (*_ROWS, "weight") if name in task.layouts)
        and config.lanes >= 3
        and _staged_bytes(config) <= MAX_STAGED_BYTES
    )


def local_bytes(task: NormTask, config: NormConfig, target: Target, staged: bool) -> int:
    """Returns how much of its largest array in local memory the kernel uses, or 0 if that has a fixed size."""
    return max(_SUMS_BYTES, _staged_bytes(config) * staged) if _has_the_code(task, config, target) else 0
