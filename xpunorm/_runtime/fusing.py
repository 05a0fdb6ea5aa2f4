"""The one answer to "does this GEMM op run as a fused kernel?", for eager calls and for tracing alike."""

import torch

from .. import _compat
from .._backends.tuned import TunedBackend
from .._core import matrices
from .._core.errors import Unsupported
from .._core.layout import Layout
from .._core.problem import Problem, problem_of
from .._core.program import Program
from .._core.results import in_features
from .._core.spec import GemmSpec
from .._schema.abi import CHUNK
from . import selection

Weights = tuple[tuple[str, tuple[int, ...], torch.dtype], ...]  # the name, the shape and the dtype of each part
FEW_ROWS = 16  # the most for which torchao's tensors are taken apart without `fuse=True`


def _kernel_backend(device: torch.device, name: str | None) -> TunedBackend | None:
    backends = map(selection.KERNEL_BACKENDS.get, (name,) if name else selection.defaults(device))
    return next((each for each in backends if each and each.unavailable(device) is None), None)


def _why_split(problem: Problem[GemmSpec], name: str | None) -> str | None:
    """Says why the problem is not to be fused, or returns None if it is. Nothing is compiled."""
    if any(0 in layout.shape for layout in problem.given.values()):
        return "an operand is empty"
    if problem.spec.fuse is not None:
        return None if problem.spec.fuse else "fuse=False"
    backend = _kernel_backend(problem.device, name)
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


def _problem(spec: GemmSpec, weights: Weights, rows: int, device: torch.device) -> Problem[GemmSpec]:
    given = {name: Layout.dense(shape, stored, device) for name, shape, stored in weights}
    given["input"] = Layout.dense((rows, in_features(given["weight0"])), spec.operand_dtype, device)
    return problem_of(spec, given)


@_compat.constant_while_tracing
def most_rows(
    dtype: torch.dtype,
    input_norm: bool,
    input_sum_dtype: torch.dtype | None,
    glu: str | None,
    weights: Weights,
    device: torch.device,
    backend: str | None,
) -> int:
    """Returns the row count up to which every call with those steps and weights fuses by default.

    It is for a call that is being traced, whose program is made only later.
    """
    spec = GemmSpec(1.0, dtype, dtype, input_sum_dtype=input_sum_dtype, input_norm=input_norm, glu=glu)
    for rows in range(1, FEW_ROWS + 1):
        if _why_split(_problem(spec, weights, rows, device), selection.requested(backend)):
            return rows - 1
    return FEW_ROWS


def obstacle(dtype: torch.dtype, weights: Weights, device: torch.device, backend: str | None) -> str | None:
    """Says why those weights cannot take the decoding kernel, even for one row and where it is known to be faster."""
    if _kernel_backend(device, selection.requested(backend)) is None:
        return f"no backend with kernels of its own runs it on {device.type}"
    try:
        task = matrices.arrange(_problem(GemmSpec(0.0, dtype, dtype), weights, 1, device))
    except Unsupported as refusal:
        return str(refusal)
    size = max(CHUNK, task.format.per_access)
    return None if task.aligned else f"its in_features, or its groups, are no multiple of {size} elements"
