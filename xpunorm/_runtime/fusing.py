"""The one answer to "does this GEMM op run as a fused kernel?", for eager calls and for tracing alike."""

import torch

from .. import _compat
from .._core import matrices
from .._core.errors import Unsupported
from .._core.layout import Layout
from .._core.problem import Problem, problem_of
from .._core.program import Program
from .._core.results import in_features
from .._core.spec import GemmSpec
from . import selection

FEW_ROWS = 16  # the most for which torchao's tensors are taken apart without `fuse=True`


def _why_split(problem: Problem[GemmSpec], name: str | None) -> str | None:
    """Says why the problem is not to be fused, or returns None if it is. Nothing is compiled."""
    if any(0 in layout.shape for layout in problem.given.values()):
        return "an operand is empty"
    if problem.spec.fuse is not None:
        return None if problem.spec.fuse else "fuse=False"
    backends = map(selection.KERNEL_BACKENDS.get, (name,) if name else selection.defaults(problem.device))
    backend = next((each for each in backends if each and each.unavailable(problem.device) is None), None)
    try:
        pays = backend is not None and backend.fuses(matrices.arrange(problem), problem.device)
    except Unsupported as refusal:
        return str(refusal)
    return None if pays else "no tuning entry or rule says that fusing is faster"


def fused_program(problem: Problem[GemmSpec], backend: str | None) -> Program | str:
    """Returns the fused program, or the reason why the problem is to be split. `fuse=True` raises instead."""
    try:
        return _why_split(problem, backend) or selection.program(problem, backend, only=selection.KERNEL_BACKENDS)
    except Unsupported as refusal:
        if problem.spec.fuse:
            raise
        return str(refusal)


@_compat.constant_while_tracing
def most_rows(
    dtype: torch.dtype,
    input_sum_dtype: torch.dtype | None,
    glu: str | None,
    weights: tuple[tuple[str, tuple[int, ...], torch.dtype], ...],
    device: torch.device,
    backend: str | None,
) -> int:
    """Returns the row count up to which every norm before those weights fuses by default.

    It is for a call that is being traced, whose program is made only later. `weights` has the name, the shape and the
    dtype of each part of the weights.
    """
    spec = GemmSpec(1.0, dtype, dtype, input_sum_dtype=input_sum_dtype, input_norm=True, glu=glu)
    given = {name: Layout.dense(shape, stored, device) for name, shape, stored in weights}
    for rows in range(1, FEW_ROWS + 1):
        given["input"] = Layout.dense((rows, in_features(given["weight0"])), dtype, device)
        if _why_split(problem_of(spec, given), selection.requested(backend)):
            return rows - 1
    return FEW_ROWS
