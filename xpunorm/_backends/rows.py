"""Reduces a norm's tensors, of any shape and strides, to what a kernel can address."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .._spec import QUANTISED_MAX, Layout, NormSpec, Problem, row_split, statistics_dtype
from .base import Unsupported

MAX_WIDTH = 2**20
ACCESS_BYTES = 16
_MAX_COLUMNS = 2**30  # of a row with all its groups: columns are 32-bit in the kernels
_MAX_STRIDED_ROWS = 2**31  # a view's row number is split with 32-bit division
_LEADING_DIMS = 3

# The tensors that have the input's shape. A kernel takes strides for all but the gradients it writes.
STRIDED_SLOTS = {
    "forward": ("input", "residual", "gate", "out", "residual_out"),
    "backward": ("grad_out", "grad_residual_out", "source", "gate"),
}
_DENSE_ROW_SLOTS = ("grad_input", "grad_residual", "grad_gate")
PARAMETER_GRADS = ("grad_weight", "grad_bias", "grad_input_bias")


class Strides(NamedTuple):
    outer: int = 0
    middle: int = 0
    inner: int = 0
    group: int = 0


@dataclass(frozen=True)
class NormTask:
    """`rows` rows of `groups` groups of `width` elements. Rows count through (outer, middle, inner)."""

    stage: str
    spec: NormSpec
    from_output: bool
    layouts: dict[str, Layout]  # of every tensor that is present, as the kernel sees it
    strides: dict[str, Strides]
    rows: int
    groups: int
    width: int
    middle: int
    inner: int
    strided: bool
    vector: int  # elements in a 16-byte access to the narrowest tensor; 1 if alignment forbids that

    @property
    def real(self) -> torch.dtype:
        return statistics_dtype([self.spec.sum_dtype, *(layout.dtype for layout in self.layouts.values())])

    @property
    def dtype(self) -> torch.dtype:
        return self.layouts["input" if self.stage == "forward" else "grad_input"].dtype

    @property
    def empty(self) -> bool:
        return self.rows == 0

    @property
    def quantised(self) -> bool:
        return self.spec.out_dtype in QUANTISED_MAX

    @property
    def parameter_grads(self) -> list[str]:
        return [slot for slot in PARAMETER_GRADS if slot in self.layouts]

    @property
    def bytes_read(self) -> int:
        """For each element of a row."""
        inputs = (slot for slot in self.strides if slot not in ("out", "residual_out"))
        return sum(self.layouts[slot].dtype.itemsize for slot in inputs)

    @property
    def op(self) -> str:
        """The public function that this comes from, as tuning files name it."""
        kind = "layer_norm" if self.spec.center else "rms_norm"
        if self.quantised:
            return f"{kind}_quant"
        return f"gated_{kind}" if "gate" in self.layouts else f"add_{kind}" if self.spec.sum_dtype else kind


def merge_dims(sizes: Sequence[int], strides: Iterable[Sequence[int]]) -> list[tuple[int, tuple[int, ...]]]:
    """The fewest (size, stride of each tensor) dimensions that address the same elements in order."""
    merged: list[tuple[int, tuple[int, ...]]] = []
    for size, steps in zip(sizes, zip(*strides, strict=True), strict=True):
        if size == 1:
            continue
        if merged and merged[-1][1] == tuple(step * size for step in steps):
            size *= merged.pop()[0]
        merged.append((size, steps))
    return merged


def is_dense(layout: Layout) -> bool:
    return merge_dims(layout.shape, [layout.strides]) in ([], [(math.prod(layout.shape), (1,))])


def _group_stride(layout: Layout, dims: int, groups: int, width: int) -> int | None:
    """None unless the elements of each group are adjacent."""
    runs = merge_dims(layout.shape[-dims:], [layout.strides[-dims:]])
    if runs in ([], [(groups * width, (1,))]):
        return width if groups > 1 else 0
    return runs[0][1][0] if len(runs) == 2 and runs[1] == (width, (1,)) else None


def _evenly_spaced(layout: Layout, leading: int) -> bool:
    """Judged with dimensions of size 1 kept, so that a view gets the same kernel at any row count."""
    return all(layout.strides[dim - 1] == layout.strides[dim] * layout.shape[dim] for dim in range(1, leading))


def arrange(problem: Problem) -> NormTask:
    """A tensor that a kernel cannot address gets a dense layout, which tells the caller to copy it."""
    spec: NormSpec = problem.spec
    layouts = problem.given | problem.results
    row_slots = [slot for slot in STRIDED_SLOTS[problem.stage] if slot in layouts]
    leading, groups, width = row_split(spec, layouts[row_slots[0]].shape)
    if width > MAX_WIDTH or groups * width > _MAX_COLUMNS:
        raise Unsupported(f"its kernels take rows of up to {MAX_WIDTH} elements, got {groups} x {width}")
    rows = math.prod(leading)

    for slot, layout in problem.given.items():
        if slot in row_slots:
            usable = _group_stride(layout, spec.dims, groups, width) is not None
        else:  # small; copying a misaligned weight keeps the rows on the 16-byte path
            usable = is_dense(layout) and (slot == "scale" or layout.misalignment % ACCESS_BYTES == 0)
        if not usable:
            layouts[slot] = layout.copied()

    def leading_dims() -> list[tuple[int, tuple[int, ...]]]:
        return merge_dims(leading, [layouts[slot].strides[: len(leading)] for slot in row_slots])

    if len(leading_dims()) > (_LEADING_DIMS if rows < _MAX_STRIDED_ROWS else 1):
        layouts |= {slot: layouts[slot].copied() for slot in row_slots if not is_dense(layouts[slot])}
    # A single row gets the stride that several would have, so that Triton compiles nothing new for it.
    dims = leading_dims() or [(1, (groups * width,) * len(row_slots))]
    strided = len(dims) > 1 or not all(_evenly_spaced(layouts[slot], len(leading)) for slot in row_slots)
    dims = [(1, (0,) * len(row_slots))] * (_LEADING_DIMS - len(dims)) + dims
    strides = {
        slot: Strides(*(steps[at] for _, steps in dims), _group_stride(layouts[slot], spec.dims, groups, width) or 0)  # type: ignore[call-arg]
        for at, slot in enumerate(row_slots)
    }

    moved = [layouts[slot] for slot in (*row_slots, *_DENSE_ROW_SLOTS) if slot in layouts]
    vector = ACCESS_BYTES // min(layout.dtype.itemsize for layout in moved)
    steps = [width, *(step for each in strides.values() for step in each)]
    if any(step % vector for step in steps) or any(layout.misalignment % ACCESS_BYTES for layout in moved):
        vector = 1
    return NormTask(
        stage=problem.stage,
        spec=spec,
        from_output=problem.from_output,
        layouts=layouts,
        strides=strides,
        rows=rows,
        groups=groups,
        width=width,
        middle=dims[1][0],
        inner=dims[2][0],
        strided=strided and rows < _MAX_STRIDED_ROWS,
        vector=vector,
    )
