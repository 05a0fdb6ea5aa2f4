"""A backend whose launch settings come from the tuning tables."""

import warnings
from abc import abstractmethod
from dataclasses import replace

import torch

from .._core import matrices, rows, weights
from .._core.dtypes import BY_NAME, dtype_name, statistics_dtype
from .._core.errors import BadConfig, OverKernelLimit, Unsupported
from .._core.layout import Layout
from .._core.matrices import GemmTask
from .._core.problem import GemmProblem, NormProblem, Problem, WeightProblem
from .._core.program import Program
from .._core.rows import NormTask
from .._core.spec import GemmSpec, NormSpec
from .._core.weights import WeightTask
from .._schema.formats import QUANTISED_WEIGHTS
from .._schema.operands import PRODUCTS
from .._schema.ops import ADD_NORM_FIRST, GEMM_OPS, NORM_LAST, NORM_OPS
from .._tables import tuning
from .._tables.files import FileError
from .base import Backend
from .plan import Settings

Task = NormTask | GemmTask | WeightTask


def arrange(problem: Problem) -> Task:
    if isinstance(problem, WeightProblem):
        return weights.arrange(problem)
    return rows.arrange(problem) if isinstance(problem, NormProblem) else matrices.arrange(problem)


def _plainest_gemm(key: tuning.Key, device: torch.device) -> GemmProblem:
    dtype, first, gated = BY_NAME[key.dtype], key.op != NORM_LAST, "glu" in key.steps
    stored = next((getattr(torch, name) for name, step in QUANTISED_WEIGHTS.items() if step in key.steps), None)
    n = max(1, key.out_features // (1 + gated))

    def dense(*shape: int, dtype: torch.dtype = dtype) -> Layout:
        return Layout.dense(shape, dtype, device)

    given = {"input": dense(key.rows, key.width), "norm_weight": dense(key.width if first else n)}
    for names in PRODUCTS[: 1 + gated]:
        given[names.weight] = dense(n, key.width // (2 if "int4" in key.steps else 1), dtype=stored or dtype)
        given |= {names.scale: dense(n, 1)} if stored else {}
    spec, results = (
        GemmSpec(1.0, dtype, first, glu="silu" if gated else None, operand_dtype=dtype),
        {"out0": dense(key.rows, n)},
    )
    if key.op == ADD_NORM_FIRST:
        spec, results = spec._replace(sum_dtype=dtype), results | {"residual_out": given["input"]}
    return GemmProblem(given, results, spec)


def _plainest(key: tuning.Key, device: torch.device) -> Problem:
    """The least that an entry with this key speaks of: dense tensors of its dtype, and no optional operand."""
    dtype, count = BY_NAME[key.dtype], max(key.rows, 1)

    def dense(*shape: int, dtype: torch.dtype = dtype) -> Layout:
        return Layout.dense(shape, dtype, device)

    input = dense(count, key.width)
    if key.op in GEMM_OPS:
        return _plainest_gemm(key, device)
    kind, more = NORM_OPS[key.op], {}
    spec = NormSpec(1.0, dtype, kind.center, normalise=not kind.elementwise and "no_norm" not in key.steps)
    if kind.rotary:
        input, more = dense(count, 1, key.width), dict.fromkeys(("cos", "sin"), dense(key.width))
        spec = spec._replace(rotary_dim=key.width)
    if key.stage == "backward":
        stats = dense(*input.shape[:-1], 1, 3 if spec.center else 1, dtype=statistics_dtype([dtype]))
        more |= {"source": input, "stats": stats} if spec.normalise else {}
        return NormProblem({"grad_out": input, **more}, {"grad_input": input}, spec, "backward")
    if not kind.quantised:
        return NormProblem({"input": input, **more}, {"out": input}, spec)
    scales = {"row_scale": dense(count, 1, dtype=torch.float32), "amax": dense(dtype=torch.float32)}
    return NormProblem(
        {"input": input}, {"out": input._replace(dtype=torch.int8), **scales}, spec._replace(out_dtype=torch.int8)
    )


class TunedBackend(Backend):
    @abstractmethod
    def device_name(self, device: torch.device) -> str:
        """As tuning files spell it."""

    @abstractmethod
    def candidates(self, task: NormTask | GemmTask, device: torch.device) -> list[dict[str, int]]:
        """Whole configurations for the tuner to try, the default first."""

    @abstractmethod
    def program_with(self, problem: Problem, settings: Settings) -> Program:
        """`settings` replace those of the default configuration. Raises BadConfig if they are impossible."""

    @abstractmethod
    def fuses_by_rule(self, task: GemmTask, device: torch.device) -> bool:
        """Whether `fuse=None` fuses, where no table has an entry."""

    def migrated(self, task: Task, device: torch.device, settings: Settings) -> Settings:
        """Settings that may be an earlier release's, as today's."""
        return settings

    def key(self, task: NormTask | GemmTask, device: torch.device) -> tuning.Key:
        """A standalone norm's has no row count, so no table can make its bits depend on one."""
        common, dtype = (self.device_name(device), self.name), dtype_name(task.dtype)
        if isinstance(task, NormTask):
            return tuning.Key(*common, task.op, task.stage, dtype, task.width, steps=task.steps)
        return tuning.Key(
            *common, task.spec.op, "forward", dtype, task.k, sum(task.ns), task.m * task.batch, task.steps
        )

    def entry(self, task: Task, device: torch.device) -> tuning.Entry | None:
        if isinstance(task, WeightTask):
            return None
        # Only the 16-byte kernels are tuned; an entry does not describe the general ones.
        return tuning.lookup(self.key(task, device)) if isinstance(task, GemmTask) or task.vector > 1 else None

    def program(self, problem: Problem) -> Program:
        entry = self.entry(arrange(problem), problem.device)
        if entry is None or entry.config is None:
            return self.program_with(problem, {})
        try:
            return self.program_with(problem, entry.config)
        except (BadConfig, Unsupported) as error:
            default = self.program_with(problem, {})  # if this fails too, the entry is not to blame
            reason = f"{entry.origin} is passed over: {error}"
        if not entry.shipped:
            self._check(entry, entry.config, problem.device)
        return replace(default, explanation=default.explanation._replace(reason=reason))

    def _check(self, entry: tuning.Entry, settings: Settings, device: torch.device) -> None:
        """An entry covers calls with other operands and dtypes too. It is at fault only if it can suit none."""
        try:
            self.program_with(_plainest(entry.key, device), settings)
        except OverKernelLimit as error:  # which is this driver's doing, and may have been otherwise when it was tuned
            warnings.warn(f"xpunorm is passing over {entry.origin}: {error}", stacklevel=1)
        except (BadConfig, Unsupported) as error:
            raise FileError(f"{entry.origin}: {error}") from None
