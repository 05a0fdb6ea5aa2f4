"""A backend whose launch settings come from the tuning tables."""

import warnings
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from .._core import matrices, rows, weights
from .._core.dtypes import BY_NAME, dtype_name, statistics_dtype
from .._core.errors import BadConfig, OverKernelLimit, Unsupported
from .._core.layout import Layout
from .._core.matrices import GemmTask
from .._core.problem import Problem, problem_of
from .._core.program import Program
from .._core.results import shape_of
from .._core.rows import NormTask
from .._core.spec import DequantiseSpec, GemmSpec, NormSpec
from .._core.weights import WeightTask
from .._schema.formats import CODEBOOK_SIZE, NF4, PACKED, QUANTISED_WEIGHTS
from .._schema.operands import PRODUCTS, Extent
from .._schema.ops import ADD_NORM_LINEAR, GEMM_OPS, LINEAR, LINEAR_NORM, NORM_OPS
from .._tables import forms, tuning
from .._tables.files import FileError
from .base import Backend
from .plan import Settings

Task = NormTask | GemmTask | WeightTask


_ARRANGERS: dict[type, Callable[[Any], Task]] = {
    NormSpec: rows.arrange,
    GemmSpec: matrices.arrange,
    DequantiseSpec: weights.arrange,
}


def arrange(problem: Problem) -> Task:
    """Reduces a problem to the task that the planners take."""
    return _ARRANGERS[type(problem.spec)](problem)


def _plainest_gemm(key: tuning.Key, dense: Callable[..., Layout]) -> Problem:
    dtype, norm_is_last, gated = BY_NAME[key.dtype], key.op == LINEAR_NORM, "glu" in key.steps
    stored = next((name for kind, name in QUANTISED_WEIGHTS.items() if kind in key.steps), None)
    n, norm_is_first = max(1, key.out_features // (1 + gated)), key.op not in (LINEAR, LINEAR_NORM)
    given = {"input": dense(key.rows, key.width)}
    given |= {"input_norm_weight": dense(key.width)} if norm_is_first else {}
    given |= {"output_norm_weight": dense(n)} if norm_is_last else {}
    for names in PRODUCTS[: 1 + gated]:
        given[names.weight] = dense(n, key.width // (1 + (stored == PACKED)), dtype=getattr(torch, stored or key.dtype))
        given |= {names.scale: dense(n, 1)} if stored else {}
        given |= {names.codebook: dense(CODEBOOK_SIZE)} if NF4 in key.steps else {}
    spec = GemmSpec(1.0, dtype, dtype, input_norm=norm_is_first, output_norm=norm_is_last)
    spec = spec._replace(glu="silu" if gated else None, input_sum_dtype=dtype if key.op == ADD_NORM_LINEAR else None)
    return problem_of(spec, given)


def _plainest(key: tuning.Key, device: torch.device) -> Problem:
    """Returns the simplest problem that an entry with this key covers: dense tensors, and no optional operand."""
    dtype, count = BY_NAME[key.dtype], max(key.rows, 1)

    def dense(*shape: int, dtype: torch.dtype = dtype) -> Layout:
        return Layout.dense(shape, dtype, device)

    if key.op in GEMM_OPS:
        return _plainest_gemm(key, dense)
    kind, input, more = NORM_OPS[key.op], dense(count, key.width), {}
    spec = NormSpec(1.0, dtype, kind.center, normalise=not kind.elementwise and "no_norm" not in key.steps)
    if kind.rotary:
        input, more = dense(count, 1, key.width), dict.fromkeys(("cos", "sin"), dense(key.width))
        spec = spec._replace(rotary_dim=key.width)
    if key.stage == "forward":
        return problem_of(spec._replace(out_dtype=torch.int8) if kind.quantised else spec, {"input": input, **more})
    stats = dense(*shape_of(Extent.GROUP, spec, input.shape), dtype=statistics_dtype([dtype]))
    more |= {"source": input, "stats": stats} if spec.normalise else {}
    return problem_of(spec.backward({"grad_input": dtype}), {"grad_out": input, **more})


class TunedBackend(Backend):
    @abstractmethod
    def device_name(self, device: torch.device) -> str:
        """Returns the device's name, as tuning files spell it."""

    @abstractmethod
    def has_float64(self, device: torch.device) -> bool:
        """Whether the kernels can compute in float64 there."""

    @abstractmethod
    def candidates(self, task: NormTask | GemmTask, device: torch.device) -> list[dict[str, int]]:
        """Returns whole configurations for the tuner to try, the default first."""

    @abstractmethod
    def program_with(self, problem: Problem, settings: Settings) -> Program:
        """Makes the program with `settings` in place of the defaults. Raises BadConfig if they are impossible."""

    @abstractmethod
    def fuses_by_rule(self, task: GemmTask, device: torch.device) -> bool:
        """Whether `fuse=None` fuses, where no table has an entry."""

    def fuses(self, task: GemmTask, device: torch.device, file: Path | None = None) -> bool:
        """Whether `fuse=None` fuses: as a table says, or else by the rule. `file` stands in for the user's table."""
        entry = self.entry(task, device, file)
        return self.fuses_by_rule(task, device) if entry is None else bool(entry.fuse)

    @abstractmethod
    def completed(self, task: NormTask | GemmTask, device: torch.device, settings: Settings) -> dict[str, int]:
        """Returns the whole configuration that these settings stand for, with the defaults for the rest."""

    def key(self, task: NormTask | GemmTask, device: torch.device) -> tuning.Key:
        """Returns the task's key in the tables.

        A norm's has no row count, so no table can make its bits depend on one.
        """
        common, dtype = (self.device_name(device), self.name), dtype_name(task.dtype)
        if isinstance(task, NormTask):
            return tuning.Key(*common, task.op, task.stage, dtype, task.width, steps=task.steps)
        return tuning.Key(
            *common, task.spec.op, "forward", dtype, task.k, sum(task.ns), task.m * task.batch, task.steps
        )

    def takes_entries(self, task: NormTask | GemmTask) -> bool:
        """Whether a table has a say in the task. Of the norms' kernels, only those with 16-byte accesses are tuned."""
        return isinstance(task, GemmTask) or task.vector > 1

    def entry(self, task: Task, device: torch.device, file: Path | None = None) -> tuning.Entry | None:
        """Returns the task's entry, if it has one. `file` stands in for the user's table."""
        if isinstance(task, WeightTask) or not self.takes_entries(task):
            return None
        return tuning.lookup(self.key(task, device), forms.form_of(task), file)

    def program(self, problem: Problem) -> Program:
        entry = self.entry(arrange(problem), problem.device)
        if entry is None or entry.config is None:
            return self.program_with(problem, {})
        try:
            return self.program_with(problem, entry.settings)
        except (BadConfig, Unsupported) as error:
            default = self.program_with(problem, {})  # if this fails too, the entry is not to blame
            reason = f"{entry.origin} is passed over: {error}"
        if not entry.shipped:
            self._check(entry, problem.device)
        return replace(default, explanation=default.explanation._replace(reason=reason))

    def _check(self, entry: tuning.Entry, device: torch.device) -> None:
        """Raises if a user's entry suits no call at all. One that only fails to suit this call is not at fault."""
        try:
            self.program_with(_plainest(entry.key, device), entry.settings)
        except OverKernelLimit as error:  # which is this driver's doing, and may have been otherwise when it was tuned
            warnings.warn(f"xpunorm is passing over {entry.origin}: {error}", stacklevel=1)
        except (BadConfig, Unsupported) as error:
            # A tensor of another dtype changes how many elements make a vector, so the plainest call proves nothing.
            if entry.key.op in GEMM_OPS or not any(":" in word for word in entry.form or ()):
                raise FileError(f"{entry.origin}: {error}") from None
