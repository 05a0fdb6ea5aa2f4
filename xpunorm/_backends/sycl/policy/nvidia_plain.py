"""Teams for the norms that most models call, on NVIDIA. Each was nearly the best at its width on an H200."""

from collections.abc import Sequence
from dataclasses import replace

from ...._build.catalog import PTX
from ...._core.rows import NormTask
from ...._core.sizes import divide_up
from ...._schema.abi import MAX_SHARED_GROUP
from .. import staging
from ..configs import NormConfig
from .base import smallest_team

_MOST_VECTORS = 5  # of 8 elements. Five fit such widths as 576, 1152 and 2560, which fewer would pad
# A backward wants about 40 KiB in flight on each multiprocessor. With 24 it takes 1.3 times the floor, and not 1.15.
_WANTED_BYTES, _FEWEST_BYTES = 40960, 32768
_STAGING_ITEMS = {2: 640, 3: 512, 5: 256}  # for each count of vectors: the work-items that the registers allow


def covers(task: NormTask) -> bool:
    """Whether it is a plain norm of 16-bit rows, as wide as a model's."""
    return task.is_plain_norm and task.dtype.itemsize == 2 and task.width <= 8192


def allows(task: NormTask, vectors: int) -> bool:
    """Whether a default may have that many vectors. Five have been timed only in the norms that this file covers."""
    return vectors != _MOST_VECTORS or covers(task)


def _span(task: NormTask, config: NormConfig) -> int:
    return config.vectors * config.lanes * task.vector


def forward(task: NormTask, choices: Sequence[NormConfig], usual: NormConfig) -> NormConfig:
    """One vector takes up to 1.15 times a copy's time, and 1.4 with LayerNorm's two reductions. So these have more."""
    if task.bytes_read > task.dtype.itemsize:  # two inputs keep enough bytes in flight in any team
        return usual
    if not task.spec.center:
        most = _MOST_VECTORS if 512 < task.width <= 640 else 3 if task.width <= 6144 else 4
        return smallest_team(choices, most) or usual
    heavy = [each for each in choices if 3 <= each.vectors <= _MOST_VECTORS]
    if task.width < 256 or not heavy:
        return smallest_team(choices, 4) or usual
    config = min(heavy, key=lambda each: (_span(task, each), each.lanes))
    if config.lanes <= PTX.sub_group:  # in a work-group of several, each keeps its registers until the last has ended
        return replace(config, rows=PTX.sub_group // config.lanes)
    return replace(config, ahead=int(config.lanes > 64))  # the next row is fetched during the two reductions


def _bytes_in_flight(task: NormTask, config: NormConfig) -> int:
    return config.resident * config.rows * task.width * task.bytes_read


def _staged(task: NormTask, vectors: int) -> NormConfig:
    """Returns as many staging teams as the registers allow, in as few work-groups as hold them."""
    lanes = divide_up(task.width, vectors * task.vector * PTX.sub_group) * PTX.sub_group
    teams = _STAGING_ITEMS[vectors] // lanes
    most_rows = 1 if vectors == 3 else MAX_SHARED_GROUP // lanes  # three vectors leave no register for a team's row
    rows = max((count for count in range(1, most_rows + 1) if teams % count == 0), default=1)
    return NormConfig(vectors, lanes, rows, teams // rows, ahead=1)


def _best_staged(task: NormTask) -> NormConfig:
    """Returns the first that has enough in flight, or else the nearest to that, of those that leave few lanes idle."""
    found = [_staged(task, vectors) for vectors in _STAGING_ITEMS]
    tight = [each for each in found if each.resident and task.width >= 0.85 * _span(task, each)]
    return max(tight, key=lambda each: min(_bytes_in_flight(task, each), _FEWEST_BYTES), default=found[0])


def backward(task: NormTask, choices: Sequence[NormConfig], usual: NormConfig) -> NormConfig:
    config, has_two_inputs = usual, task.bytes_read == 2 * task.dtype.itemsize
    if task.width <= 768:  # one sub-group needs no barrier: 1.09 times the floor at width 768, against 1.24
        config = smallest_team(choices, 3) or usual
    elif usual.resident == 1 and not has_two_inputs:  # two work-groups take turns to wait
        config = next((each for each in choices if each.vectors == 3 and each.resident > 1), usual)
    is_ragged = config.vectors == 2 and _span(task, config) > task.width  # the assembler then puts off the last loads
    is_starved = config.resident == 1 or _bytes_in_flight(task, config) <= _WANTED_BYTES
    if not (is_ragged or is_starved):
        return replace(config, prefetch=0)
    can_stage = task.width > 768 and has_two_inputs and len(task.summed_grads) <= 2
    if can_stage and staging.fits(task, staged := _best_staged(task), PTX):
        return staged
    return replace(config, prefetch=1)
