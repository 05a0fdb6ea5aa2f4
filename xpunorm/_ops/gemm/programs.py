"""Finds or makes the program of a checked GEMM op: fused, or split."""

from dataclasses import replace
from typing import Any

import torch

from ... import _compat
from ..._core import matrices
from ..._core.errors import Unsupported
from ..._core.layout import Layout, Tensors
from ..._core.problem import GemmProblem, to_allocate
from ..._core.program import Program
from ..._core.spec import GemmSpec
from ..._core.trace import Trace
from ..._core.weights import in_features
from ..._runtime import cache, selection
from ..._schema.operands import GEMM_INPUTS
from . import shapes, split, validate
from .shapes import Gemm

FEW_ROWS = 16  # the most for which torchao's tensors may be taken apart unasked


def _fusing_pays(problem: GemmProblem, name: str | None) -> bool:
    """As a tuning table says, or else the backend's rule."""
    for candidate in (name,) if name else selection.defaults(problem.device):
        backend = selection.KERNEL_BACKENDS.get(candidate)
        if backend is not None and backend.unavailable(problem.device) is None:
            entry = backend.entry(task := matrices.arrange(problem), problem.device)
            return backend.fuses_by_rule(task, problem.device) if entry is None else bool(entry.fuse)
    return False


@_compat.constant_while_tracing
def most_fused_rows(
    fields: tuple[Any, ...],
    weights: tuple[tuple[str, tuple[int, ...], torch.dtype], ...],
    device: torch.device,
    backend: str | None,
) -> int:
    """Up to how many rows every call fuses by default, for a traced call, whose program is made only later.

    `fields` are those of its `GemmSpec`. `weights` has the name, the shape and the dtype of each part of the weights.
    """
    spec = GemmSpec(*fields)
    given = {name: Layout.dense(shape, dtype, device) for name, shape, dtype in weights}
    width = in_features(given["weight0"].dtype, given["weight0"].shape[-1])
    for rows in range(1, FEW_ROWS + 1):
        given["input"] = Layout.dense((rows, width), spec.operand_dtype or spec.out_dtype, device)
        problem = GemmProblem(given, to_allocate(given, shapes.results(Gemm(spec), given)), spec)
        try:
            if not _fusing_pays(problem, selection.requested(backend)):
                return rows - 1
        except Unsupported:
            return 0
    return FEW_ROWS


def _program(problem: GemmProblem, fuse: bool | None, backend: str | None) -> Program:
    why = "split, as fuse=False" if fuse is not None else "split, as no tuning entry or rule says that fusing is faster"
    if any(0 in layout.shape for layout in problem.given.values()):
        why = "split, as an operand is empty"
    elif fuse:
        return selection.program(problem, backend, only=selection.KERNEL_BACKENDS)
    elif fuse is None:
        try:
            if _fusing_pays(problem, backend):
                return selection.program(problem, backend, only=selection.KERNEL_BACKENDS)
        except Unsupported as refusal:
            why = f"split, as {refusal}"
    made = split.program(problem, backend)
    return replace(made, explanation=made.explanation._replace(reason=f"{made.explanation.reason}; {why}"))


def is_fused(program: Program) -> bool:
    return not program.explanation.kernel.endswith(split.VENDORS)


def row_dims(tensors: Tensors) -> range:
    """The input's dimensions that count rows. A batch goes with its own weight, so it is not among them."""
    return range(tensors["weight0"].ndim - 2, tensors["input"].ndim - 1)


def key_of(settings: tuple[object, ...], tensors: Tensors) -> cache.Key:
    """A model has several weights for one width of input, so the first weight's shape stands for the width."""
    try:
        return *settings, tensors["weight0"].shape, *tensors
    except (LookupError, RuntimeError):  # missing or nested, which validation reports
        return None


def add(key: cache.Key, gemm: Gemm, tensors: Tensors, backend: str | None) -> cache.Found:
    def plan(trace: Trace) -> Program:
        given = trace.layouts(GEMM_INPUTS, row_dims(tensors))
        return _program(
            GemmProblem(given, to_allocate(given, shapes.results(gemm, given)), gemm.spec), gemm.fuse, backend
        )

    return cache.add(key, tensors, plan)


def run(gemm: Gemm, tensors: Tensors, backend: str | None) -> Tensors:
    key = key_of((gemm, backend), tensors)
    if (found := cache.find(key, tensors)) is None:
        validate.traced(gemm.spec, tensors)
        found = add(key, gemm, tensors, backend)
    return found[0].run(tensors, found[1])
