"""Reduces a norm's tensors, of any shape and strides, to what a kernel can address."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .._schema import operands
from .._schema.operands import Extent
from .._schema.ops import NORM_OP_NAMES, NormOp
from .dtypes import QUANTISED_MAX, statistics_dtype
from .errors import Unsupported
from .layout import ACCESS_BYTES, Layout, Layouts, merge_dims
from .problem import NormProblem
from .spec import NormSpec, row_split

MAX_WIDTH = 2**20
_MAX_COLUMNS = 2**30  # of a row with all its groups: columns are 32-bit in the kernels
_MAX_STRIDED_ROWS = 2**31  # a view's row number is split with 32-bit division
_LEADING_DIMS = 3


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
    def quantised(self) -> bool:
        return self.spec.out_dtype in QUANTISED_MAX

    @property
    def parameter_grads(self) -> list[str]:
        return [name for name in operands.PARAMETER_GRADIENTS if name in self.layouts]

    @property
    def bytes_read(self) -> int:
        """For each element of a row."""
        return sum(self.layouts[name].dtype.itemsize for name in self.strides if name not in operands.DESTINATIONS)

    @property
    def op(self) -> str:
        """The public function that this comes from, as tuning files name it."""
        adds = self.spec.sum_dtype is not None and not self.quantised
        return NORM_OP_NAMES[NormOp(self.spec.center, adds, "gate" in self.layouts, self.quantised)]


def _group_stride(layout: Layout, dims: int, groups: int, width: int) -> int | None:
    """None unless the elements of each group are adjacent."""
    runs = merge_dims(layout.shape[-dims:], [layout.strides[-dims:]])
    if runs in ([], [(groups * width, (1,))]):
        return width if groups > 1 else 0
    return runs[0][1][0] if len(runs) == 2 and runs[1] == (width, (1,)) else None


def _evenly_spaced(layout: Layout, leading: int) -> bool:
    """Judged with dimensions of size 1 kept, so that a view gets the same kernel at any row count."""
    return all(layout.strides[dim - 1] == layout.strides[dim] * layout.shape[dim] for dim in range(1, leading))


def _leading_dims(layouts: list[Layout], leading: tuple[int, ...], pitch: int) -> list[tuple[int, tuple[int, ...]]]:
    """As `merge_dims`. `pitch` is the elements in a row."""
    dense = [(math.prod(leading), (pitch,) * len(layouts))]
    if all(layout.is_always_dense for layout in layouts):
        return dense
    # A single row gets the stride that several would have, so that Triton compiles nothing new for it.
    return merge_dims(leading, [layout.strides[: len(leading)] for layout in layouts]) or dense


def _vector(moved: Layouts, steps: list[int]) -> int:
    vector = ACCESS_BYTES // min(layout.dtype.itemsize for layout in moved.values())
    unaligned = any(step % vector for step in steps) or any(layout.address % ACCESS_BYTES for layout in moved.values())
    return 1 if unaligned else vector


def arrange(problem: NormProblem) -> NormTask:
    """A tensor that a kernel cannot address gets a new, dense layout, which tells the caller to copy it."""
    spec, table = problem.spec, operands.STAGES[problem.stage]
    layouts = problem.given | problem.results
    strided_names = [name for name in operands.STRIDED[problem.stage] if name in layouts]
    leading, groups, width = row_split(spec, layouts[strided_names[0]].shape)
    if width > MAX_WIDTH or groups * width > _MAX_COLUMNS:
        raise Unsupported(f"its kernels take rows of up to {MAX_WIDTH} elements, got {groups} x {width}")
    rows = math.prod(leading)

    for name, layout in problem.given.items():
        if table[name].extent is Extent.ELEMENT:
            usable = _group_stride(layout, spec.dims, groups, width) is not None
        else:  # small; copying a misaligned weight keeps the rows on the 16-byte path
            usable = layout.is_dense and (table[name].extent is Extent.SCALAR or layout.address % ACCESS_BYTES == 0)
        if not usable:
            layouts[name] = layout.copied()

    def leading_dims() -> list[tuple[int, tuple[int, ...]]]:
        return _leading_dims([layouts[name] for name in strided_names], leading, groups * width)

    if len(dims := leading_dims()) > _LEADING_DIMS or (len(dims) > 1 and rows >= _MAX_STRIDED_ROWS):
        layouts |= {name: layouts[name].copied() for name in strided_names if not layouts[name].is_dense}
        dims = leading_dims()
    strided = len(dims) > 1 or not all(_evenly_spaced(layouts[name], len(leading)) for name in strided_names)
    padding: list[tuple[int, tuple[int, ...]]] = [(1, (0,) * len(strided_names))] * (_LEADING_DIMS - len(dims))
    (_, outer_steps), (middle, middle_steps), (inner, inner_steps) = padding + dims
    strides = {
        name: Strides(
            outer_steps[at],
            middle_steps[at],
            inner_steps[at],
            _group_stride(layouts[name], spec.dims, groups, width) or 0,
        )
        for at, name in enumerate(strided_names)
    }
    moved = {name: layout for name, layout in layouts.items() if table[name].extent is Extent.ELEMENT}
    return NormTask(
        stage=problem.stage,
        spec=spec,
        from_output=problem.from_output,
        layouts=layouts,
        strides=strides,
        rows=rows,
        groups=groups,
        width=width,
        middle=middle,
        inner=inner,
        strided=strided and rows < _MAX_STRIDED_ROWS,
        vector=_vector(moved, [width, *(step for each in strides.values() for step in each)]),
    )
