"""Checks each implementation's result for a workload, and then times them side by side."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, NamedTuple, cast

import torch

from .._core.errors import first_line
from . import gemms, peers, timing, workload
from .workload import Op, Workload

if TYPE_CHECKING:
    from .._tables.formats import KernelResult


class Job(NamedTuple):
    work: Workload
    device: torch.device
    backends: tuple[str, ...]
    with_compile: bool


def _ours(job: Job) -> dict[str, Op]:
    variants = {backend: workload.ours(job.work, backend=backend) for backend in job.backends}
    for backend in job.backends if job.work.is_gemm else ():
        variants[f"{backend} fused"] = workload.ours(job.work, backend=backend, fuse=True)
        variants[f"{backend} split"] = workload.ours(job.work, backend=backend, fuse=False)
    return variants


def _checked(job: Job) -> tuple[dict[str, list[timing.Function]], float, dict[str, str]]:
    """Returns the functions to time, the floor's factor, and why any implementation is left out."""
    work, copies = job.work, workload.make_data(job.work, job.device)
    incoming = workload.incoming_gradients(work, copies[0]) if work.stage == "backward" else []
    wanted, allowed = workload.expected(work, copies[0], incoming)
    floors, factors = zip(*(peers.floors(work, data, incoming) for data in copies), strict=True)
    variants: dict[str, list[timing.Function]] = {
        f"floor {at}": list(functions) for at, functions in enumerate(zip(*floors, strict=True))
    }
    for data in copies if work.is_gemm else ():
        for name, product in gemms.bare_products(work.gemm, data).items():
            variants.setdefault(name, []).append(product)
    left_out = {}
    for name, op in (_ours(job) | peers.peers(work, job.device, job.with_compile)).items():
        try:
            functions = [workload.timed_part(work, op, data, incoming) for data in copies]
            error = workload.relative_error(functions[0](), wanted)
            if not error <= allowed:
                raise RuntimeError(f"{name} is wrong on {work}: its relative error is {error:.2g}")
            variants[name] = [*functions]
        except Exception as failure:
            left_out[name] = f"{type(failure).__name__}: {first_line(failure)}"
    return variants, factors[0], left_out


def warm(job: Job) -> None:
    with contextlib.suppress(Exception), timing.side_stream(job.device):  # `measure` meets it again, and reports it
        _checked(job)


def measure(job: Job) -> KernelResult | str:
    """Returns the workload's record, or why there is none, as when its tensors do not fit the device."""
    try:
        return _record(job)
    except Exception as failure:
        return f"{type(failure).__name__}: {first_line(failure)}"


def _record(job: Job) -> KernelResult:
    with timing.side_stream(job.device):
        variants, factor, left_out = _checked(job)
        times = timing.medians(timing.device_rounds(variants, job.device))
    floor = min(times.pop(name) for name in variants if name.startswith("floor"))
    times = {"floor": round(floor * factor, 2)} | times
    record = {**job.work._asdict(), "bytes": job.work.bytes_moved, "microseconds": times}
    return cast("KernelResult", record | ({"left_out": left_out} if left_out else {}))
