"""Reduces a norm's tensors, of any shape and strides, to what a kernel can address."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from .._schema import operands
from .._schema.operands import Extent
from .._schema.ops import NORM_OP_NAMES, STEPS, NormOp
from .dtypes import QUANTISED_MAX, statistics_dtype
from .errors import Unsupported
from .layout import ACCESS_BYTES, Layout, merge_dims
from .problem import Problem
from .rope import RopeTables, tables_of
from .spec import NormSpec, row_split

MAX_WIDTH = 2**20
_MAX_COLUMNS = 2**30  # of a row with all its groups: columns are 32-bit in the kernels
MAX_STRIDED_ROWS = 2**31  # a view's row number is split with 32-bit division
_LEADING_DIMS = 3


class Strides(NamedTuple):
    outer: int = 0
    middle: int = 0
    inner: int = 0
    group: int = 0


@dataclass(frozen=True)
class NormTask:
    """A norm as the planners see it: `rows` rows of `groups` groups of `width` elements.

    The rows count through three leading dimensions, (outer, middle, inner).
    """

    spec: NormSpec
    layouts: dict[str, Layout]  # of every tensor that is present, as the kernel sees it
    shape: tuple[int, ...]  # the input's shape
    strides: dict[str, Strides]
    flat: tuple[str, ...]  # the broadcast operands that have one value for a whole row
    rows: int
    groups: int
    width: int
    middle: int
    inner: int
    strided: bool
    vector: int  # elements in a 16-byte access to the narrowest tensor; 1 if alignment forbids that
    rope: RopeTables | None = None
    k: "NormTask | None" = None  # the second side, with its tensors under the usual names; `layouts` has both's

    @property
    def stage(self) -> str:
        return self.spec.stage

    @property
    def sides(self) -> "list[NormTask]":
        return [self, self.k] if self.k else [self]

    @property
    def widest(self) -> int:
        return max(side.width for side in self.sides)

    @property
    def elementwise(self) -> bool:
        return not (self.spec.normalise or self.rope)

    @property
    def block_size(self) -> int:
        """The elements that share a quantisation scale, or 0 where a whole row has one."""
        return self.spec.block_size if self.spec.block_size < self.width else 0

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
    def is_plain_norm(self) -> bool:
        """Whether it is a norm in float32 over rows that allow 16-byte accesses, with no step beside a residual add."""
        has_more = self.rope or self.steps or self.quantised or self.spec.from_output or "gate" in self.layouts
        return self.spec.normalise and self.vector > 1 and self.real == torch.float32 and not has_more

    @property
    def summed_grads(self) -> list[str]:
        """The gradients that may be summed in registers. Whether they are depends on the row count, so is not asked."""
        names = {name for side in self.sides for name in side.layouts}
        names |= {"grad_modulation_shift"} if "grad_modulation_scale" in names else set()
        return [name for name in operands.SUMMED_GRADIENTS if name in names]

    @property
    def bytes_read(self) -> int:
        """The most bytes that are read for one element of a row, over all the operands."""
        read = (name for name in self.strides if name not in (*operands.DESTINATIONS, *operands.ROTATION))
        return sum(self.layouts[name].dtype.itemsize for name in read)

    @property
    def op(self) -> str:
        """The public function that this comes from, as tuning files name it."""
        gated = "gate" in self.layouts
        adds = not gated if self.elementwise else self.spec.sum_dtype is not None and not self.quantised
        kind = NormOp(self.spec.center, adds, gated, self.quantised, self.elementwise, self.rope is not None)
        return NORM_OP_NAMES[kind]

    @property
    def steps(self) -> frozenset[str]:
        """The steps that call for a launch configuration of their own, as tuning files name them."""
        taken = {
            "input_scale": "input_scale" in self.layouts and not self.elementwise,
            "modulation": "modulation_scale" in self.layouts or "modulation_shift" in self.layouts,
            "blocks": self.block_size > 0,
            "no_norm": self.rope is not None and not self.spec.normalise,
        }
        return frozenset(name for name in STEPS if taken[name])


def terms_name(result: str) -> str:
    """Names a temporary that the kernels may write in a result's place, which is then summed to its shape."""
    return f"{result}_terms"


def _group_stride(layout: Layout, dims: int, groups: int, width: int) -> int | None:
    """Returns the elements from one group to the next. None unless the elements of each group are adjacent."""
    runs = merge_dims(layout.shape[-dims:], [layout.strides[-dims:]])
    if runs in ([], [(groups * width, (1,))]):
        return width if groups > 1 else 0
    return runs[0][1][0] if len(runs) == 2 and runs[1] == (width, (1,)) else None


def _evenly_spaced(layout: Layout, leading: int) -> bool:
    """Whether the rows lie one stride apart. Dimensions of size 1 count, so that the row count changes no kernel."""
    return all(layout.strides[dim - 1] == layout.strides[dim] * layout.shape[dim] for dim in range(1, leading))


def _leading_dims(layouts: list[Layout], leading: tuple[int, ...], pitch: int) -> list[tuple[int, tuple[int, ...]]]:
    """Merges the leading dimensions, as `merge_dims` does. `pitch` is the number of elements in a row."""
    dense = [(math.prod(leading), (pitch,) * len(layouts))]
    if all(layout.is_always_dense for layout in layouts):
        return dense
    # A single row gets the stride that several would have, so that Triton compiles nothing new for it.
    return merge_dims(leading, [layout.strides[: len(leading)] for layout in layouts]) or dense


class _Side:
    """One side's layouts. One that a kernel cannot address is replaced by a dense one, which asks for a copy."""

    def __init__(self, problem: Problem[NormSpec], layouts: dict[str, Layout]) -> None:
        self.problem, self.layouts, self.table = problem, layouts, operands.STAGES[problem.stage]
        self.names = [name for name in (*operands.STRIDED[problem.stage], *operands.ROTATION) if name in layouts]
        spec = problem.spec
        self.shape = layouts[self.names[0]].shape
        self.leading, self.groups, self.width = row_split(spec, self.shape)
        if (self.width > MAX_WIDTH and spec.normalise) or self.groups * self.width > _MAX_COLUMNS:
            most = MAX_WIDTH if spec.normalise else _MAX_COLUMNS
            raise Unsupported(f"its kernels take rows of up to {most} elements, got {self.groups} x {self.width}")

    def _is(self, name: str, *extents: Extent) -> bool:
        return self.table[name].extent in extents

    def _own_dims(self, name: str) -> range:
        ranks = {each: len(layout.shape) for each, layout in self.layouts.items()}
        return operands.leading_dims(self.table[name], ranks, len(self.shape))

    def spread(self, name: str) -> Layout:
        """Returns an operand's layout with the input's shape, and a stride of 0 wherever it is broadcast."""
        layout = self.layouts[name]
        if self._is(name, Extent.ELEMENT):
            return layout
        own = zip(self._own_dims(name), layout.shape, layout.strides, strict=False)
        steps = {dim: step for dim, size, step in own if size != 1}
        return layout._replace(shape=self.shape, strides=tuple(steps.get(dim, 0) for dim in range(len(self.shape))))

    def is_flat(self, name: str) -> bool:
        return self._is(name, Extent.BROADCAST) and not any(self.spread(name).strides[len(self.leading) :])

    def group_stride(self, name: str) -> int | None:
        if self._is(name, Extent.TABLE, Extent.TOKEN):
            return self.spread(name).strides[-2] if self.problem.spec.dims == 2 else 0
        dims = self.problem.spec.dims
        return 0 if self.is_flat(name) else _group_stride(self.spread(name), dims, self.groups, self.width)

    def _dense(self, name: str, *shape: int) -> None:
        self.layouts[name] = Layout.dense(shape, self.layouts[name].dtype, self.layouts[name].device)

    def copy_broken_rows(self) -> None:
        for name, layout in self.layouts.items():
            if name in self.names and self.group_stride(name) is None:
                self._dense(name, *layout.shape[: -self.problem.spec.dims], *self.shape[len(self.leading) :])
            # These are small; copying a misaligned weight keeps the rows on the 16-byte path.
            elif self._is(name, Extent.COLUMN, Extent.GROUP, Extent.SCALAR) and not (
                layout.is_dense and (self._is(name, Extent.SCALAR) or layout.address % ACCESS_BYTES == 0)
            ):
                self._dense(name, *layout.shape)

    def copy_views(self) -> None:
        for name in self.names:
            if not self.layouts[name].is_dense:
                self._dense(name, *self.layouts[name].shape)

    def expand(self) -> None:
        """Asks for expanded copies, as the last resort for operands that broadcast along every other dimension."""
        for name in self.names:
            dims, shape = self._own_dims(name), self.layouts[name].shape
            if self._is(name, Extent.BROADCAST):
                self._dense(name, *self.shape)
            elif self._is(name, Extent.TABLE) and dims:
                self._dense(name, *self.shape[:-2], *shape[len(dims) - 1 :])

    def leading_dims(self) -> list[tuple[int, tuple[int, ...]]]:
        return _leading_dims([self.spread(name) for name in self.names], self.leading, self.groups * self.width)

    def fits(self) -> bool:
        count = len(self.leading_dims())
        return count == 1 or (count <= _LEADING_DIMS and math.prod(self.leading) < MAX_STRIDED_ROWS)

    def _vector(self, strides: dict[str, Strides]) -> int:
        spec, rows = self.problem.spec, [name for name in self.layouts if self._is(name, Extent.ELEMENT)]
        vector = ACCESS_BYTES // min(self.layouts[name].dtype.itemsize for name in rows)
        moved = [*rows, *(name for name in self.names if self._is(name, Extent.BROADCAST) and not self.is_flat(name))]
        steps = [self.width, *(step for name in moved for step in strides.get(name, ()))]
        steps += [spec.rotary_dim // 2, self.shape[-1] // 2] if spec.rotary_dim else []
        steps += [spec.block_size] if spec.block_size < self.width else []
        misaligned = any(step % vector for step in steps) or any(
            self.layouts[name].address % ACCESS_BYTES for name in moved
        )
        return 1 if misaligned else vector

    def task(self) -> NormTask:
        dims, rows = self.leading_dims(), math.prod(self.leading)
        strided = len(dims) > 1 or not all(_evenly_spaced(self.spread(name), len(self.leading)) for name in self.names)
        padding: list[tuple[int, tuple[int, ...]]] = [(1, (0,) * len(self.names))] * (_LEADING_DIMS - len(dims))
        (_, outer_steps), (middle, middle_steps), (inner, inner_steps) = padding + dims
        strides = {
            name: Strides(outer_steps[at], middle_steps[at], inner_steps[at], self.group_stride(name) or 0)
            for at, name in enumerate(self.names)
        }
        if "cos" in strides:
            strides.setdefault("sin", strides["cos"])
        return NormTask(
            spec=self.problem.spec,
            layouts=self.layouts,
            shape=self.shape,
            strides=strides,
            flat=tuple(name for name in self.names if self.is_flat(name)),
            rows=rows,
            groups=self.groups,
            width=self.width,
            middle=middle,
            inner=inner,
            strided=strided and rows < MAX_STRIDED_ROWS,
            vector=self._vector(strides),
        )


def arrange(problem: Problem[NormSpec]) -> NormTask:
    """Makes the task. A tensor that a kernel cannot address gets a new, dense layout, which asks for a copy of it."""
    sides = [_Side(problem, layouts) for layouts in operands.sides(problem.given | problem.results)]
    for remedy in (_Side.copy_broken_rows, _Side.copy_views, _Side.expand):
        for side in sides:
            remedy(side)
        if all(side.fits() for side in sides):
            break
    else:
        raise Unsupported(f"its kernels rotate at most {MAX_STRIDED_ROWS} heads in one call")
    tasks = [side.task() for side in sides]
    if not problem.spec.rotary_dim:
        return tasks[0]
    # One launch has one vector size, and one way to find a row.
    vector, strided = min(task.vector for task in tasks), any(task.strided for task in tasks)
    rope = tables_of(problem.spec, tasks[0].layouts, tasks[0].shape[-1], vector)
    q, *k = (replace(task, vector=vector, strided=strided, rope=rope) for task in tasks)
    return replace(q, layouts=operands.joined([task.layouts for task in tasks]), k=k[0] if k else None)
