"""Reduces a fused GEMM's tensors, of any shape and strides, to what a kernel can address."""

import math
from dataclasses import dataclass

import torch

from .._schema.abi import CHUNK
from .._schema.operands import GEMM_OPERANDS, PRODUCTS, Extent, Product
from . import rows
from .errors import Unsupported
from .gemm_steps import after_product
from .layout import ACCESS_BYTES, Layout, merge_dims
from .problem import Problem
from .sizes import divide_up
from .spec import GemmSpec, is_high_first
from .weights import MAX_SIZE, Format, format_of

_SMALL_WEIGHT = 2**16  # elements that one work-group reads in the time of a second launch


@dataclass(frozen=True)
class GemmTask:
    """A GEMM as the planners see it: `batch` products of an m x k input with weights of `ns` rows each."""

    spec: GemmSpec
    layouts: dict[str, Layout]  # of every tensor that is present, as the kernel sees it
    pitches: dict[str, int]  # elements from one row of a matrix to the next
    batch_steps: dict[str, int]
    batch: int
    m: int
    k: int
    ns: tuple[int, ...]
    format: Format

    @property
    def dtype(self) -> torch.dtype:
        return self.spec.operand_dtype

    @property
    def quantised(self) -> bool:
        return self.format.scale is not None

    @property
    def adds(self) -> bool:
        """Whether it has the add before the product."""
        return self.spec.input_sum_dtype is not None

    @property
    def steps(self) -> frozenset[str]:
        """The steps that call for a launch configuration of their own, as tuning files name them."""
        return frozenset(filter(None, ("glu" if self.spec.glu else "", self.format.kind)))

    def column_blocks(self, outputs: int) -> int:
        """Returns how many blocks of `outputs` columns there are.

        Each weight begins a new one, but a gate's two share.
        """
        return sum(divide_up(n, outputs) for n in self.ns[: 1 if self.spec.glu else None])

    def suits_whole_rows(self, rows: int, compute_units: int) -> bool:
        """Whether work-groups that each take so many rows, and all columns, leave the device little idle time."""
        return 2 * self.batch * divide_up(self.m, rows) >= compute_units or self.k * sum(self.ns) <= _SMALL_WEIGHT

    @property
    def products(self) -> tuple[Product, ...]:
        return PRODUCTS[: len(self.ns)]

    @property
    def biased(self) -> bool:
        return any(each.bias in self.layouts for each in self.products)

    def is_aligned(self, name: str, address_bytes: int = ACCESS_BYTES) -> bool:
        """Whether the tensor starts at such an address, and each of its rows on 16 bytes."""
        layout = self.layouts[name]
        pitch, step = (steps.get(name, 0) * layout.dtype.itemsize for steps in (self.pitches, self.batch_steps))
        return not (layout.address % address_bytes or step % address_bytes or pitch % ACCESS_BYTES)

    @property
    def aligned(self) -> bool:
        """Whether all that the main loop reads can be read 16 bytes at a time, with one scale for those."""
        size = max(CHUNK, self.format.per_access)
        read = ["input", *(each.weight for each in self.products)]
        read += ["input_residual"] if "input_residual" in self.layouts else []
        return not (self.k % size or self.format.group % size) and all(map(self.is_aligned, read))


def _pitch(layout: Layout, batched: bool) -> int | None:
    """Returns the elements from one row to the next. None unless rows are evenly spaced and their elements adjacent."""
    if layout.is_always_dense:
        return layout.shape[-1]
    runs = merge_dims(layout.shape[batched:-1], [layout.strides[batched:-1]])
    if len(runs) > 1 or (layout.strides[-1] != 1 and layout.shape[-1] != 1):
        return None
    return runs[0][1][0] if runs else layout.shape[-1]


def arrange(problem: Problem[GemmSpec]) -> GemmTask:
    """Makes the task. A tensor that a kernel cannot address gets a new, dense layout, which asks for a copy of it."""
    layouts, spec = problem.given | problem.results, problem.spec
    before = spec.input_norm or spec.input_sum_dtype is not None
    after = spec.output_norm or "output_residual" in layouts
    if before != spec.input_norm or after != spec.output_norm or (after and (before or spec.glu)):
        raise Unsupported("its fused GEMMs have at most one norm, before the product or after it, with that norm's add")
    if any(layout.dtype == torch.float64 for layout in layouts.values()):
        raise Unsupported("its fused GEMM takes float16, bfloat16 and float32, got float64")
    batched = len(layouts["weight0"].shape) == 3
    pitches, batch_steps = {}, {}
    for name, layout in problem.given.items():
        if GEMM_OPERANDS[name].extent is Extent.WEIGHT_GROUP:
            continue
        is_matrix = GEMM_OPERANDS[name].extent not in (Extent.COLUMN, Extent.CODE)
        if is_matrix:
            usable = _pitch(layout, batched) is not None
        else:
            usable = layout.is_dense and layout.address % ACCESS_BYTES == 0
        layout = layouts[name] = layout if usable else layout.copied()
        if is_matrix:
            pitches[name] = _pitch(layout, batched) or 0
        has_batches = batched and len(layout.shape) > 1 and layout.shape[0] > 1
        batch_steps[name] = layout.strides[0] if has_batches else 0

    shape = layouts["input"].shape
    m, k = math.prod(shape[batched:-1]), shape[-1]
    ns = tuple(layouts[each.weight].shape[-2] for each in PRODUCTS if each.weight in layouts)
    if any(size > MAX_SIZE for size in (m, k, sum(ns))):
        raise Unsupported(f"its fused GEMM takes sizes of up to {MAX_SIZE}, got {m} x {k} x {sum(ns)}")
    first, *others = (format_of(layouts, PRODUCTS[at], is_high_first(spec, at)) for at in range(len(ns)))
    if any(other != first for other in others):
        raise Unsupported("its fused GEMM takes weights that are quantised alike: in dtypes, parts, groups and order")
    return GemmTask(problem.spec, layouts, pitches, batch_steps, shape[0] if batched else 1, m, k, ns, first)


def sum_buffer(task: GemmTask) -> tuple[str, dict[str, Layout]]:
    """Names the tensor in which a sum wider than a tile waits for its norm, and gives any scratch that this needs."""
    if "output_sum" in task.layouts:
        return "output_sum", {}
    return "total", {"total": task.layouts["out0"]._replace(dtype=torch.float32)}


def second_pass(task: GemmTask) -> tuple[rows.NormTask, dict[str, str]]:
    """Returns the norm that follows such a GEMM, and the GEMM's name for each of that norm's tensors."""
    total, scratch = sum_buffer(task)
    layouts, step = task.layouts | scratch, after_product(task.spec, task.layouts, total, trainable=False)
    names = {own: name for own, name in step.names.items() if name in layouts and not own.startswith("residual")}
    given = {own: layouts[name] for own, name in names.items()}
    if step.is_per_batch:
        given |= {own: given[own].transposed() for own in ("input", "out")}
    return rows.arrange(Problem(step.spec._replace(sum_dtype=None), given, {})), names
