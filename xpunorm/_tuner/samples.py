"""A call as the tuner takes it: a spec with real tensors, from a benchmark's workload or saved from a model."""

import copy
import math
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .._bench import workload
from .._bench.workload import Workload
from .._core.layout import Layout, Tensors
from .._core.problem import Problem, problem_of
from .._core.spec import GemmSpec, NormSpec
from .._runtime import observe
from .._schema.operands import DESTINATIONS, STAGES
from .._tables import forms, tuning

_LARGE_ELEMENTS = 2**25  # of a norm's input, at which the memory's speed decides and not a launch's


class Sample(NamedTuple):
    spec: NormSpec | GemmSpec
    tensors: Tensors

    @classmethod
    def of(cls, call: observe.Call) -> "Sample":
        """Takes a call without its destinations, so that running it again and again changes none of its tensors."""
        spec = call.problem.spec
        assert isinstance(spec, NormSpec | GemmSpec)
        return cls(spec, {name: each.detach() for name, each in call.tensors.items() if name not in DESTINATIONS})

    @property
    def problem(self) -> Problem[Any]:
        layouts = {
            name: Layout(tuple(each.shape), each.stride(), each.dtype, each.device, each.data_ptr())
            for name, each in self.tensors.items()
        }
        return problem_of(self.spec, layouts)

    @property
    def elements(self) -> int:
        return self.tensors["grad_out" if self.spec.stage == "backward" else "input"].numel()

    def enlarged(self) -> "Sample":
        """Returns a norm's call with its rows repeated, along a new first dimension, until no cache holds them."""
        times, table = math.ceil(_LARGE_ELEMENTS / self.elements), STAGES[self.spec.stage]
        rows = {name: each.expand(times, *each.shape) for name, each in self.tensors.items() if table[name].has_rows}
        return Sample(self.spec, self.tensors | {name: each.contiguous() for name, each in rows.items()})


class ModelCall(NamedTuple):
    """A call that a model made. Its tensors wait in a file, from which any process can read them."""

    key: tuning.Key
    form: forms.Form
    path: Path
    specs: tuple[NormSpec | GemmSpec, ...]  # of its largest call, and for a norm then of any smaller one

    @classmethod
    def saved(cls, key: tuning.Key, form: forms.Form, samples: list[Sample], path: Path) -> "ModelCall":
        torch.save([sample.tensors for sample in samples], path)
        return cls(key, form, path, tuple(sample.spec for sample in samples))

    def load(self) -> list[Sample]:
        return list(map(Sample, self.specs, torch.load(self.path, weights_only=True)))

    def __str__(self) -> str:
        key, words = self.key, ", ".join([*sorted(self.key.steps), *sorted(self.form)])
        shape = f"{key.rows}x{key.width}x{key.out_features}" if key.rows else f"width {key.width}"
        return f"{key.op} {key.stage} {key.dtype} {shape}{f' ({words})' if words else ''}"


def _of_workload(work: Workload, backend: str, device: torch.device) -> list[Sample]:
    """Runs the public call on each copy of the data, to learn the spec and the tensors that it hands to the backend."""
    copies, samples = workload.make_data(work, device), []
    incoming = workload.incoming_gradients(work, copies[0]) if work.stage == "backward" else []
    op = workload.ours(work, backend=backend, **({"fuse": True} if work.is_gemm else {}))
    for data in copies:
        with observe.recording() as calls:
            workload.timed_part(work, op, data, incoming)()
        samples.append(Sample.of(calls[-1]))
    return samples


def copies_of(work: Workload | ModelCall, backend: str, device: torch.device) -> list[Sample]:
    """Returns the call to time. A GEMM comes in several copies, so that no cache holds its weight."""
    if isinstance(work, Workload):
        return _of_workload(work, backend, device)
    sample = work.load()[0]
    size = sum(each.nbytes for each in sample.tensors.values())
    count = workload.cold_copies(size, device) if isinstance(sample.spec, GemmSpec) else 1
    return [sample, *(copy.deepcopy(sample) for _ in range(count - 1))]


def other_sizes(work: Workload | ModelCall) -> list[Sample]:
    """Returns the calls of other sizes that a norm's entry will serve too, since it has no row count."""
    if isinstance(work, Workload) or isinstance(work.specs[0], GemmSpec):
        return []
    largest, *smaller = work.load()
    return [*smaller, *([largest.enlarged()] if 2 * largest.elements <= _LARGE_ELEMENTS else [])]
