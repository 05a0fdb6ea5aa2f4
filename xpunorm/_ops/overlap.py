"""Refuses a destination whose memory overlaps itself or another argument."""

from functools import lru_cache

import torch
from torch import Tensor

from .._core.layout import Tensors
from .._schema.operands import DESTINATIONS, NORM_RESULTS
from .._schema.ops import ROTARY_LABELS

_Dims = tuple[tuple[int, int], ...]
_MOST_CHOICES = 16


def _dims(tensor: Tensor) -> _Dims:
    """Returns each dimension as (stride in bytes, size), the largest stride first, and last an element's own bytes."""
    steps = [(step * tensor.itemsize, size) for step, size in zip(tensor.stride(), tensor.shape, strict=True)]
    return *sorted((dim for dim in steps if dim[1] > 1), reverse=True), (1, tensor.itemsize)


def _extent(dims: _Dims) -> int:
    return 1 + sum(step * (size - 1) for step, size in dims)


def _has_distinct_elements(dims: _Dims) -> bool:
    return all(step >= _extent(dims[at + 1 :]) for at, (step, _) in enumerate(dims))


def _reachable(distance: int, steps: list[tuple[int, int, int]]) -> bool:
    """Whether some count of each (stride, fewest, most) adds up to `distance`. Past many choices it says yes."""
    if not steps:
        return distance == 0
    (step, fewest, most), rest = steps[0], steps[1:]
    low, high = (sum(each[0] * each[end] for each in rest) for end in (1, 2))
    counts = range(max(fewest, -((high - distance) // step)), min(most, (distance - low) // step) + 1)
    return len(counts) > _MOST_CHOICES or any(_reachable(distance - count * step, rest) for count in counts)


@lru_cache(256)
def _overlap(a: _Dims, b: _Dims, distance: int) -> bool:
    """Whether two tensors share a byte. It is exact for slices of one buffer, and otherwise may err towards yes."""
    counts = {step: [0, 0] for step, _ in (*a, *b) if step}
    for dims, end, sign in ((a, 1, 1), (b, 0, -1)):
        for step, size in dims:
            if step:
                counts[step][end] += sign * (size - 1)
    return _reachable(distance, [(step, *counts[step]) for step in sorted(counts, reverse=True)])  # type: ignore[misc]


def _label(name: str, tensors: Tensors) -> str:
    """Returns what the user calls that tensor."""
    replaced = NORM_RESULTS[name].may_replace[0] if name in DESTINATIONS else name
    name = replaced if name != "out" or tensors["out"] is tensors["input"] else name
    return ROTARY_LABELS.get(name, name) if "cos" in tensors else name


def checked_destinations(tensors: Tensors) -> Tensors:
    """Returns the tensors that are to be written to, once it has seen that they can be."""
    written = {name: tensors[name] for name in DESTINATIONS if name in tensors}
    if not torch.is_inference_mode_enabled() and any(tensor.is_inference() for tensor in written.values()):
        raise RuntimeError("a tensor made in inference_mode can be written to only in inference_mode")
    # No tensor reaches further than its storage is long, which rules out nearly every pair.
    spans = [(name, tensor, tensor.data_ptr(), tensor.untyped_storage().nbytes()) for name, tensor in tensors.items()]
    for destination, target, start, reach in spans:
        if destination not in written or target.numel() == 0:
            continue
        if not target.is_contiguous() and not _has_distinct_elements(_dims(target)):
            raise RuntimeError(
                f"{_label(destination, tensors)} is written to, so its elements must not overlap; "
                f"got shape {list(target.shape)} with strides {list(target.stride())}"
            )
        for other, tensor, address, other_reach in spans:
            if not -other_reach < (distance := address - start) < reach or other == destination:
                continue
            if other in NORM_RESULTS[destination].may_replace and (
                tensor is target or (distance, _dims(tensor), tensor.stride()) == (0, _dims(target), target.stride())
            ):
                continue
            if tensor.numel() and _overlap(_dims(target), _dims(tensor), distance):
                label, other = _label(destination, tensors), _label(other, tensors)
                raise RuntimeError(f"{label} is written to, so it must not overlap {other}; they share memory")
    return written
