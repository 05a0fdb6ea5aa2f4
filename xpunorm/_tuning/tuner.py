"""Measures launch configurations, and fused against split, and makes table entries of the winners."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .. import _dispatch
from .._backends import kernel_backend
from .._backends.base import Unsupported
from .._backends.plan import BadConfig, next_power_of_two
from .._bench import timing, workload
from .._bench.workload import Workload
from .._spec import SLOTS, Problem
from . import table

_NOISE = 0.005  # a configuration must beat the default by this much to replace it
_CANDIDATE_FIELDS = ("backend", "op", "stage", "config", "note")


class Candidate(NamedTuple):
    backend: str
    op: str
    stage: str
    config: dict[str, int]
    origin: str


class Job(NamedTuple):
    work: Workload
    device: torch.device
    backend: str
    candidates: tuple[Candidate, ...]  # the user's, tried beside the built-in ones


def read_candidates(path: Path) -> tuple[Candidate, ...]:
    found = []
    for at, raw in enumerate(table.read_document(path, "candidates")["candidates"], 1):
        origin = f"{path}, candidate {at}"
        table.check_fields(raw, origin, _CANDIDATE_FIELDS)
        backend = table.field(raw, origin, "backend", ("sycl", "triton"))
        op = table.field(raw, origin, "op", table.NORM_OPS + table.GEMM_OPS)
        stage = table.field({"stage": "forward"} | raw, origin, "stage", ("forward", "backward"))
        config = table.field(raw, origin, "config", table.is_config, "an object of whole numbers")
        found.append(Candidate(backend, op, stage, config, origin))
    return tuple(found)


def _results(problem: Problem, tensors: list[Any]) -> tuple[torch.Tensor, ...]:
    """In the order of the workload's results."""
    found = dict(zip(SLOTS[problem.stage], tensors, strict=False))
    order = ["out", "out0", "residual_out", "row_scale", "amax", "grad_input", "grad_weight", "grad_bias", "grad_gate"]
    if "grad_residual_out" in problem.given:  # the residual's gradient is the input's
        order.append("grad_input")
    return tuple(found[slot] for slot in order if slot in problem.results)


def _variants(job: Job) -> tuple[dict[str, list[Any]], dict[str, dict[str, int]]]:
    """Functions to time, all checked, and the configuration of each. The first is the default."""
    work, backend = job.work, _dispatch.get_backend(job.backend)
    assert isinstance(backend, kernel_backend.KernelBackend)
    copies = workload.make_data(work, job.device)
    incoming = workload.incoming_gradients(work, copies[0]) if work.stage == "backward" else []
    wanted, allowed = workload.expected(work, copies[0], incoming)
    op = workload.ours(work, backend=job.backend, **({"fuse": True} if work.is_gemm else {}))

    # The public call is run once, to learn the problem and the tensors that it hands to the backend.
    calls = []
    for data in copies:
        with _dispatch.recording() as recorded:
            workload.timed_part(work, op, data, incoming)()
        calls.append(recorded[-1])
    problem = calls[0][0].problem
    configs = [(asdict(config), None) for config in backend.candidates(kernel_backend.arrange(problem), job.device)]
    own = [(c.config, c.origin) for c in job.candidates if c[:3] == (job.backend, work.op, work.stage)]

    variants: dict[str, list[Any]] = {}
    settings = {}
    for config, origin in [*configs, *own]:
        try:
            run = backend.prepare_with(problem, config)[1]
        except (BadConfig, Unsupported) as refusal:
            if origin is not None:
                raise table.TuningError(f"{origin}, for {work}: {refusal}") from None
            continue
        run(tensors := list(calls[0][1]))
        error = workload.relative_error(_results(problem, tensors), wanted)
        if not error <= allowed:
            raise RuntimeError(f"{config} is wrong on {work}: its relative error is {error:.2g}")
        config = configs[0][0] | config
        name = " ".join(f"{setting}={value}" for setting, value in config.items())
        settings[name] = config
        variants[name] = [lambda run=run, inputs=inputs: run(list(inputs)) for _, inputs in calls]
    if work.is_gemm:
        split = workload.ours(work, backend=job.backend, fuse=False)
        variants["split"] = [workload.timed_part(work, split, data, incoming) for data in copies]
    return variants, settings


def warm(job: Job) -> None:
    _variants(job)


def tune(job: Job) -> tuple[dict[str, Any], dict[str, float]]:
    """The table entry, and every time that was measured."""
    work = job.work
    with timing.side_stream(job.device):
        variants, settings = _variants(job)
        times = timing.device_microseconds(variants, job.device)
    default = next(iter(settings))
    best = min(settings, key=lambda name: times[name] * (1 - _NOISE if name == default else 1))
    device = _dispatch.get_backend(job.backend).device_name(job.device)  # type: ignore[attr-defined]
    entry: dict[str, Any] = {"device": device, "backend": job.backend, "op": work.op, "dtype": work.dtype}
    if work.is_gemm:
        most = next_power_of_two(work.rows)
        entry |= {"in_features": work.width, "out_features": work.out_features, "rows": [most // 2 + 1, most]}
        entry["fuse"] = times[best] < times["split"]
    else:
        entry |= {"stage": work.stage, "width": work.width}
    return entry | {"config": settings[best]}, times
