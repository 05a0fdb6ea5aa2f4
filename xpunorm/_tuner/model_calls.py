"""Runs a model as `optimize` sets it up, and collects the calls of ours that it makes: one for each table entry."""

import contextlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from .._backends.plan import next_power_of_two
from .._backends.tuned import arrange
from .._bench import hub, model_tasks, model_uses, model_weights
from .._bench.model_tasks import Run
from .._core.dtypes import BY_NAME
from .._core.errors import Unsupported
from .._core.spec import DequantiseSpec, GemmSpec
from .._core.weights import WeightTask
from .._integrations.optimize import optimize, unoptimize
from .._ops import dispatch
from .._ops.gemm import split
from .._ops.norm.entry import NORM
from .._runtime import observe, selection
from .._tables import forms, tuning
from .samples import ModelCall, Sample

TASKS = tuple(task for task in model_tasks.TASKS if task != "decode")  # `generate` makes that one's calls


class _Collector:
    """Watches calls. For each entry that could serve some, it keeps the largest of those and the smallest."""

    def __init__(self, backend: str, device: torch.device) -> None:
        self._backend, self._device = selection.KERNEL_BACKENDS[backend], device
        self._seen = set[tuple[int, tuple[int, ...]]]()
        self.kept: dict[tuple[tuning.Key, forms.Form], list[Sample]] = {}
        self.split_gemms: list[Sample] = []

    def __call__(self, call: observe.Call) -> None:
        if (program_and_sizes := (id(call.program), tuple(call.sizes))) in self._seen:
            return
        self._seen.add(program_and_sizes)
        if isinstance(call.problem.spec, DequantiseSpec) or call.problem.device != self._device:
            return
        sample = Sample.of(call)
        if isinstance(sample.spec, GemmSpec) and not call.program.fused:
            self.split_gemms.append(sample)
        with contextlib.suppress(Unsupported):  # by our kernels, so there is nothing to tune
            self._keep(sample)

    def _keep(self, sample: Sample) -> None:
        task = arrange(sample.problem)
        if isinstance(task, WeightTask) or not (sample.elements and self._backend.takes_entries(task)):
            return
        key = self._backend.key(task, self._device)
        is_gemm = isinstance(sample.spec, GemmSpec)  # whose entries each cover the rows up to a power of two
        entry = (key._replace(rows=next_power_of_two(key.rows)) if is_gemm else key, forms.form_of(task))
        by_size = sorted([*self.kept.get(entry, ()), sample], key=lambda each: -each.elements)
        has_two_sizes = by_size[0].elements > by_size[-1].elements and not is_gemm
        self.kept[entry] = [by_size[0], by_size[-1]] if has_two_sizes else by_size[:1]


def _prepared(run: Run, model: hub.Model) -> Callable[[], object]:
    """Optimises the model, and returns a function that does the task once."""
    if run.task in model_uses.USES:
        use = model_uses.USES[run.task](model, model_uses.NO_REPLAY, run.tokens)
        use.start()
        return use.repeat
    step = model_tasks.step_of(optimize(model, replay=False), run.source, run.task, run.tokens)
    step.run()
    return step.run


def record(run: Run, backend: str, device: torch.device, folder: Path) -> list[ModelCall]:
    """Returns the model's calls, whose tensors are then in that folder."""
    model = hub.load(run.source, BY_NAME[run.dtype], device, run.random_weights)
    if run.weights:
        model_weights.quantise(model, run.weights, device)
    collector = _Collector(backend, device)
    with selection.use_backend(backend):
        again = _prepared(run, model.to(device))  # only a second run is free of the calls with which we probe a model
        with observe.watching(collector):
            again()
            # The norms of a split GEMM are steps of its program, and are seen only when they run on their own.
            for gemm in list(collector.split_gemms):
                assert isinstance(gemm.spec, GemmSpec)
                split.run_steps(gemm.spec, gemm.tensors, partial(dispatch.run, NORM, backend=backend), backend)
    unoptimize(model)
    return [
        ModelCall.saved(*entry, samples, folder / f"{at}.pt")
        for at, (entry, samples) in enumerate(collector.kept.items())
    ]
