"""Reduces a fused GEMM's tensors, of any shape and strides, to what a kernel can address."""

import math
from dataclasses import dataclass

import torch

from .._spec import WEIGHTS, GemmSpec, Layout, NormSpec, Problem
from . import rows
from .base import Unsupported

_MAX_SIZE = 2**30  # M, K and N are 32-bit in the kernels; offsets are 64-bit


@dataclass(frozen=True)
class GemmTask:
    """`batch` products of an m x k input with weights of `ns` rows each."""

    stage: str
    spec: GemmSpec
    layouts: dict[str, Layout]  # of every tensor that is present, as the kernel sees it
    pitches: dict[str, int]  # elements from one row of a matrix to the next
    batch_steps: dict[str, int]
    batch: int
    m: int
    k: int
    ns: tuple[int, ...]
    empty = False  # with no elements there is nothing to fuse, and the ops split

    @property
    def dtype(self) -> torch.dtype:
        return self.layouts["weight0"].dtype

    @property
    def norm_first(self) -> bool:
        return self.stage == "rms_norm_linear"

    def is_aligned(self, slot: str, address_bytes: int = rows.ACCESS_BYTES) -> bool:
        """Whether the tensor starts at such an address, and each of its rows on 16 bytes."""
        layout = self.layouts[slot]
        pitch, step = (steps.get(slot, 0) * layout.dtype.itemsize for steps in (self.pitches, self.batch_steps))
        return not (layout.misalignment % address_bytes or step % address_bytes or pitch % rows.ACCESS_BYTES)


def _pitch(layout: Layout, batched: bool) -> int | None:
    """None unless the rows are evenly spaced and their elements adjacent."""
    runs = rows.merge_dims(layout.shape[batched:-1], [layout.strides[batched:-1]])
    if len(runs) > 1 or (layout.strides[-1] != 1 and layout.shape[-1] != 1):
        return None
    return runs[0][1][0] if runs else layout.shape[-1]


def arrange(problem: Problem) -> GemmTask:
    """A tensor that a kernel cannot address gets a dense layout, which tells the caller to copy it."""
    layouts = problem.given | problem.results
    if any(layout.dtype == torch.float64 for layout in layouts.values()):
        raise Unsupported("its fused GEMM takes float16, bfloat16 and float32, got float64")
    batched = len(layouts["weight0"].shape) == 3
    pitches, batch_steps = {}, {}
    for slot, layout in problem.given.items():
        is_matrix = slot in ("input", "residual", *WEIGHTS)
        if is_matrix:
            usable = _pitch(layout, batched) is not None
        else:
            usable = rows.is_dense(layout) and layout.misalignment % rows.ACCESS_BYTES == 0
        layout = layouts[slot] = layout if usable else layout.copied()
        if is_matrix:
            pitches[slot] = _pitch(layout, batched) or 0
        has_batches = batched and len(layout.shape) > 1 and layout.shape[0] > 1
        batch_steps[slot] = layout.strides[0] if has_batches else 0

    shape = layouts["input"].shape
    m, k = math.prod(shape[batched:-1]), shape[-1]
    ns = tuple(layouts[slot].shape[-2] for slot in WEIGHTS if slot in layouts)
    if max(m, k, sum(ns)) > _MAX_SIZE:
        raise Unsupported(f"its fused GEMM takes sizes of up to {_MAX_SIZE}, got {m} x {k} x {sum(ns)}")
    return GemmTask(problem.stage, problem.spec, layouts, pitches, batch_steps, shape[0] if batched else 1, m, k, ns)


def norm_spec(spec: GemmSpec, norm_weight: Layout | torch.Tensor | None, out_dtype: torch.dtype) -> NormSpec:
    """The norm on its own. With a weight for each batch, it takes (M, L, N) views, as L groups of N."""
    if norm_weight is not None and len(norm_weight.shape) == 2:
        return NormSpec(False, 2, norm_weight.shape[1], spec.eps, spec.weight_offset, out_dtype)
    return NormSpec(False, 1, 0, spec.eps, spec.weight_offset, out_dtype)


def as_norm_sees(layout: Layout, spec: NormSpec) -> Layout:
    if spec.dims == 1:
        return layout
    shape, strides = ((sizes[1], sizes[0], sizes[2]) for sizes in (layout.shape, layout.strides))
    return layout._replace(shape=shape, strides=strides)


def sum_buffer(task: GemmTask) -> tuple[str, dict[str, Layout]]:
    """For a row wider than a tile: the slot in which the sum waits for the norm, and any scratch."""
    if "residual_out" in task.layouts:
        return "residual_out", {}
    return "sum", {"sum": task.layouts["out0"]._replace(dtype=torch.float32)}


def second_pass(task: GemmTask) -> tuple[rows.NormTask, dict[str, str]]:
    """The norm that follows such a GEMM, and the GEMM's slot for each of the norm's."""
    slot, scratch = sum_buffer(task)
    layouts = task.layouts | scratch
    spec = norm_spec(task.spec, layouts.get("norm_weight"), task.spec.out_dtype)
    slots = {"input": slot, "weight": "norm_weight", "out": "out0", "stats": "stats"}
    slots = {own: theirs for own, theirs in slots.items() if theirs in layouts}
    given = {own: layouts[theirs] for own, theirs in slots.items()}
    given |= {own: as_norm_sees(given[own], spec) for own in ("input", "out")}
    return rows.arrange(Problem("forward", spec, given["input"].device, given, {})), slots
