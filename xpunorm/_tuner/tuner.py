"""Measures launch configurations, and fused against split, and makes table entries of the winners."""

from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from .._backends.plan import next_power_of_two
from .._backends.tuned import arrange
from .._bench import timing, workload
from .._bench.workload import Workload
from .._core.errors import BadConfig, Unsupported
from .._core.layout import Tensors
from .._core.matrices import GemmTask
from .._core.weights import WeightTask
from .._runtime import executor, observe, selection
from .._schema.operands import gradient_name
from .._tables import tuning
from .._tables.files import FileError

# The order in which a workload returns its results.
_ORDER = ("out", "out0", "out1", "out2", "out_k", "row_scale", "amax", "residual_out", "input_sum", "output_sum")
# Rounds of a call this long take minutes over all configurations, and two calls of each already rank them.
_LONG_SECONDS, _FINALISTS = 0.002, 3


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
    output: Path  # the tuning file, whose entry stands unless it is beaten


class Outcome(NamedTuple):
    key: tuning.Key
    config: dict[str, int]
    fuse: bool | None  # None for a norm
    times: dict[str, float]  # of every variant, the default first
    changes: bool  # whether the call would run any differently with this entry

    def entry(self) -> dict[str, object]:
        key = self.key
        common = {"device": key.device, "backend": key.backend, "op": key.op, "dtype": key.dtype}
        steps = {"steps": sorted(key.steps)} if key.steps else {}
        if self.fuse is None:
            return {**common, "stage": key.stage, "width": key.width, **steps, "config": self.config}
        most = next_power_of_two(key.rows)
        sizes = {"in_features": key.width, "out_features": key.out_features, "rows": [most // 2 + 1, most]}
        return {**common, **sizes, **steps, "fuse": self.fuse, "config": self.config}


def read_candidates(path: Path) -> tuple[Candidate, ...]:
    from .._tables import formats

    found = []
    for at, raw in enumerate(formats.read(formats.CandidatesFile, path)["candidates"], 1):
        clean = formats.checked(formats.Candidate, raw, origin := f"{path}, candidate {at}")
        config = tuning.current(clean["backend"], clean["op"], clean["config"])
        found.append(Candidate(clean["backend"], clean["op"], clean.get("stage", "forward"), config, origin))
    return tuple(found)


def _in_order(results: Tensors, call: observe.Call, data: Tensors) -> tuple[torch.Tensor, ...]:
    if "grad_out" not in call.tensors:
        return tuple(results[name] for name in _ORDER if name in results)
    # A gradient that no kernel writes is equal to another one.
    passed_on = {"grad_residual": results["grad_input"]} if "grad_residual_out" in call.tensors else {}
    trained = [gradient_name(name) for name, tensor in data.items() if tensor.requires_grad]
    return tuple((passed_on | results).get(name, call.tensors["grad_out"]) for name in trained)


def _name(config: Mapping[str, int]) -> str:
    return " ".join(f"{setting}={value}" for setting, value in config.items())


class _Contest(NamedTuple):
    key: tuning.Key
    variants: dict[str, list[timing.Function]]  # to time, all checked; the first is the default
    settings: dict[str, dict[str, int]]  # the settings of each variant
    standing: str  # what the call gets today
    fused: bool


def _contest(job: Job) -> _Contest:
    work, backend = job.work, selection.KERNEL_BACKENDS[job.backend]
    copies = workload.make_data(work, job.device)
    incoming = workload.incoming_gradients(work, copies[0]) if work.stage == "backward" else []
    wanted, allowed = workload.expected(work, copies[0], incoming)
    op = workload.ours(work, backend=job.backend, **({"fuse": True} if work.is_gemm else {}))

    # The public call is run once, to learn the problem and the tensors that it hands to the backend.
    calls = []
    for data in copies:
        with observe.recording() as recorded:
            workload.timed_part(work, op, data, incoming)()
        calls.append(recorded[-1])
    task = arrange(problem := calls[0].problem)
    assert not isinstance(task, WeightTask)
    key, built_in = backend.key(task, job.device), backend.candidates(task, job.device)
    entry = tuning.lookup(key, job.output)
    try:
        standing = backend.completed(task, job.device, entry.settings if entry else {})
    except BadConfig:  # the entry has a setting that does not exist, and is to be replaced
        standing = built_in[0] | (entry.settings if entry else {})
    built_in.append(standing)
    fused = isinstance(task, GemmTask) and backend.fuses(task, job.device, job.output)
    own = [
        (c.config, c.origin) for c in job.candidates if (c.backend, c.op, c.stage) == (job.backend, work.op, work.stage)
    ]

    variants: dict[str, list[timing.Function]] = {}
    settings = {}
    for config, origin in [*((config, "") for config in built_in), *own]:
        try:
            execute = executor.functions(backend.program_with(problem, config)).execute
        except (BadConfig, Unsupported) as refusal:
            if origin:
                raise FileError(f"{origin}, for {work}: {refusal}") from None
            continue
        error = workload.relative_error(_in_order(execute(calls[0].tensors, ()), calls[0], copies[0]), wanted)
        if not error <= allowed:
            raise RuntimeError(f"{config} is wrong on {work}: its relative error is {error:.2g}")
        config = backend.completed(task, job.device, config)
        settings[_name(config)] = config
        variants[_name(config)] = [partial(execute, call.tensors, ()) for call in calls]
    if not settings:
        raise RuntimeError(f"no configuration of {job.backend} builds for {work}")
    if work.is_gemm:
        split = workload.ours(work, backend=job.backend, fuse=False)
        variants["split"] = [workload.timed_part(work, split, data, incoming) for data in copies]
    return _Contest(key, variants, settings, _name(standing), fused)


def warm(job: Job) -> None:
    _contest(job)


def _outclassed(contest: _Contest, device: torch.device) -> dict[str, float]:
    """Returns the microseconds of each configuration that is not worth timing in rounds."""
    seconds = {
        name: min(timing.timed(contest.variants[name][0], device)[1] for _ in range(2)) for name in contest.settings
    }
    kept = {*sorted(seconds, key=seconds.__getitem__)[:_FINALISTS], contest.standing, next(iter(seconds))}
    return {name: round(time * 1e6, 2) for name, time in seconds.items() if time > _LONG_SECONDS and name not in kept}


def tune(job: Job) -> Outcome:
    def winner(standing: str, names: Iterable[str]) -> str:
        best = min(names, key=times.__getitem__)
        if not timing.beats(rounds[best], rounds[standing]):
            return standing
        # The best of many may owe its time to luck, so it has to win again.
        again = timing.device_rounds({name: variants[name] for name in (standing, best)}, job.device)
        return best if timing.beats(again[best], again[standing]) else standing

    with timing.side_stream(job.device):
        key, variants, settings, standing, fused = contest = _contest(job)
        outclassed = _outclassed(contest, job.device)
        rounds = timing.device_rounds({name: variants[name] for name in variants if name not in outclassed}, job.device)
        times = timing.medians(rounds) | outclassed
        contenders = [name for name in settings if name in rounds]
        best = winner(standing if standing in settings else contenders[0], contenders)
        fuse = winner(best if fused else "split", (best, "split")) == best if job.work.is_gemm else None
    return Outcome(key, settings[best], fuse, times, changes=(best, bool(fuse)) != (standing, fused))
