"""Refuses a destination whose memory overlaps itself or another argument."""

from torch import Tensor

from ..._core.layout import Tensors
from ..._schema.operands import DESTINATIONS, NORM_RESULTS


def _dims(tensor: Tensor) -> list[tuple[int, int]]:
    """(stride in bytes, size), the largest stride first, with the bytes of one element last."""
    steps = [(step * tensor.itemsize, size) for step, size in zip(tensor.stride(), tensor.shape, strict=True)]
    return [*sorted((dim for dim in steps if dim[1] > 1), reverse=True), (1, tensor.itemsize)]


def _extent(dims: list[tuple[int, int]]) -> int:
    return 1 + sum(step * (size - 1) for step, size in dims)


def _is_nested(dims: list[tuple[int, int]]) -> bool:
    return all(step >= _extent(dims[at + 1 :]) for at, (step, _) in enumerate(dims))


def _reachable(distance: int, dims: list[tuple[int, int]]) -> bool:
    """Whether two bytes of one nested layout lie `distance` apart."""
    if not dims:
        return distance == 0
    (step, size), rest = dims[0], dims[1:]
    counts = (distance // step, distance // step + 1)
    return any(abs(count) < size and _reachable(distance - count * step, rest) for count in counts)


def _overlap(a: Tensor, b: Tensor, distance: int) -> bool:
    """Exact for equal layouts, such as two halves of a fused buffer; otherwise it errs towards yes."""
    dims_a, dims_b = _dims(a), _dims(b)
    if distance >= _extent(dims_a) or -distance >= _extent(dims_b):
        return False
    return dims_a != dims_b or _reachable(distance, dims_a)


def _label(destination: str, tensors: Tensors) -> str:
    return "residual" if destination == "residual_out" else "input" if tensors["out"] is tensors["input"] else "out"


def check_destinations(tensors: Tensors) -> None:
    # No tensor reaches further than its storage is long, which rules out nearly every pair.
    spans = [(name, tensor, tensor.data_ptr(), tensor.untyped_storage().nbytes()) for name, tensor in tensors.items()]
    for destination, target, start, reach in spans:
        if destination not in DESTINATIONS or target.numel() == 0:
            continue
        if not target.is_contiguous() and not _is_nested(_dims(target)):
            raise RuntimeError(
                f"{_label(destination, tensors)} is written to, so its elements must not overlap; "
                f"got shape {list(target.shape)} with strides {list(target.stride())}"
            )
        for other, tensor, address, other_reach in spans:
            if not -other_reach < (distance := address - start) < reach or other == destination:
                continue
            if other in NORM_RESULTS[destination].may_replace and (
                tensor is target
                or (distance, tensor.stride(), tensor.itemsize) == (0, target.stride(), target.itemsize)
            ):
                continue
            if _overlap(target, tensor, distance):
                label = _label(destination, tensors)
                raise RuntimeError(f"{label} is written to, so it must not overlap {other}; they share memory")
