"""Measures launch configurations, and fused against split, and makes table entries of the winners."""

from collections.abc import Callable, Iterable, Mapping, Sequence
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
from .._core.program import Program
from .._core.spec import GemmSpec
from .._core.weights import WeightTask
from .._ops.gemm import split
from .._runtime import executor, selection
from .._tables import forms, tuning
from .._tables.files import FileError
from . import samples
from .samples import ModelCall, Sample

_SPLIT = "split"
# Rounds of a call this long take minutes over all configurations, and two calls of each already rank them.
_LONG_SECONDS, _FINALISTS = 0.002, 3


class Candidate(NamedTuple):
    backend: str
    op: str
    stage: str
    config: dict[str, int]
    origin: str


class Job(NamedTuple):
    work: Workload | ModelCall
    device: torch.device
    backend: str
    candidates: tuple[Candidate, ...]  # the user's, tried beside the built-in ones
    output: Path  # the tuning file, whose entry stands unless it is beaten


class Outcome(NamedTuple):
    key: tuning.Key
    form: forms.Form
    config: dict[str, int]
    fuse: bool | None  # None for a norm
    times: dict[str, float]  # of every variant, the default first
    changes: bool  # whether the call would run any differently with this entry

    def entry(self) -> dict[str, object]:
        key = self.key
        common = {"device": key.device, "backend": key.backend, "op": key.op, "dtype": key.dtype}
        kind = ({"steps": sorted(key.steps)} if key.steps else {}) | {"form": sorted(self.form)}
        if self.fuse is None:
            return {**common, "stage": key.stage, "width": key.width, **kind, "config": self.config}
        most = next_power_of_two(key.rows)
        sizes = {"in_features": key.width, "out_features": key.out_features, "rows": [most // 2 + 1, most]}
        return {**common, **sizes, **kind, "fuse": self.fuse, "config": self.config}


def read_candidates(path: Path) -> tuple[Candidate, ...]:
    from .._tables import formats

    found = []
    for at, raw in enumerate(formats.read(formats.CandidatesFile, path)["candidates"], 1):
        clean = formats.checked(formats.Candidate, raw, origin := f"{path}, candidate {at}")
        config = tuning.current(clean["backend"], clean["op"], clean["config"])
        found.append(Candidate(clean["backend"], clean["op"], clean.get("stage", "forward"), config, origin))
    return tuple(found)


def _name(config: Mapping[str, int]) -> str:
    return " ".join(f"{setting}={value}" for setting, value in config.items())


def _runs(program: Program, copies: Iterable[Sample]) -> list[Callable[[], Tensors]]:
    """Returns a function for each copy, which runs the program on its tensors."""
    execute = executor.functions(program).execute
    return [partial(execute, sample.tensors, ()) for sample in copies]


def _checker(sample: Sample, job: Job) -> Callable[[Program, str], None]:
    """Returns a function that raises if a program's results are not the torch backend's."""
    problem, is_gemm = sample.problem, isinstance(sample.spec, GemmSpec)
    wanted = _runs((split.program if is_gemm else selection.program)(problem, "torch"), [sample])[0]()
    names = [name for name, each in wanted.items() if not name.startswith("stats") and each.float().any()]
    names.sort(key=lambda name: name not in ("out", "row_scale"))  # where `relative_error` looks for those two
    dtypes = {each.dtype for each in (*sample.tensors.values(), *wanted.values()) if each.itemsize > 1}
    is_quantised = "amax" in wanted
    allowed = max(workload.allowed_error(each, is_quantised) for each in dtypes if each.is_floating_point)

    def check(program: Program, name: str) -> None:
        got = _runs(program, [sample])[0]()
        error = workload.relative_error(*(tuple(each[n] for n in names) for each in (got, wanted))) if names else 0
        if not error <= allowed:
            raise RuntimeError(f"{name} is wrong on {job.work}: its relative error is {error:.2g}")

    return check


class _Contest(NamedTuple):
    key: tuning.Key
    form: forms.Form
    variants: Mapping[str, Sequence[timing.Function]]  # to time, all checked; the first is the default
    settings: dict[str, dict[str, int]]  # the settings of each variant
    standing: str  # the configuration that the call gets without a new entry
    fused: bool


def _contest(job: Job) -> _Contest:
    backend, copies = selection.KERNEL_BACKENDS[job.backend], samples.copies_of(job.work, job.backend, job.device)
    task = arrange(problem := copies[0].problem)
    assert not isinstance(task, WeightTask)
    key, built_in = backend.key(task, job.device), backend.candidates(task, job.device)
    entry = backend.entry(task, job.device, job.output)
    try:
        standing = backend.completed(task, job.device, entry.settings if entry else {})
    except BadConfig:  # the entry has a setting that does not exist, and is to be replaced
        standing = built_in[0] | (entry.settings if entry else {})
    built_in.append(standing)
    fused = isinstance(task, GemmTask) and backend.fuses(task, job.device, job.output)
    wanted = (job.backend, key.op, key.stage)
    own = [(c.config, c.origin) for c in job.candidates if (c.backend, c.op, c.stage) == wanted]

    check, variants, settings = _checker(copies[0], job), {}, {}
    for config, origin in [*((config, "") for config in built_in), *own]:
        try:
            program = backend.program_with(problem, config)
        except (BadConfig, Unsupported) as refusal:
            if origin:
                raise FileError(f"{origin}, for {job.work}: {refusal}") from None
            continue
        config = backend.completed(task, job.device, config)
        check(program, name := _name(config))
        settings[name], variants[name] = config, _runs(program, copies)
    if not settings:
        raise RuntimeError(f"no configuration of {job.backend} builds for {job.work}")
    if isinstance(task, GemmTask):
        variants[_SPLIT] = _runs(split.program(problem, job.backend), copies)
    return _Contest(key, forms.form_of(task), variants, settings, _name(standing), fused)


def warm(job: Job) -> None:
    _contest(job)


def _outclassed(contest: _Contest, device: torch.device) -> dict[str, float]:
    """Returns the microseconds of each configuration that is not worth timing in rounds."""
    seconds = {
        name: min(timing.timed(contest.variants[name][0], device)[1] for _ in range(2)) for name in contest.settings
    }
    kept = {*sorted(seconds, key=seconds.__getitem__)[:_FINALISTS], contest.standing, next(iter(seconds))}
    return {name: round(time * 1e6, 2) for name, time in seconds.items() if time > _LONG_SECONDS and name not in kept}


def _loses_at_another_size(job: Job, winner: Mapping[str, int], standing: Mapping[str, int]) -> bool:
    backend, configs = selection.KERNEL_BACKENDS[job.backend], {"winner": winner, "standing": standing}
    for sample in samples.other_sizes(job.work):
        try:
            programs = {name: backend.program_with(sample.problem, each) for name, each in configs.items()}
        except (BadConfig, Unsupported):  # so the entry would be passed over for that call
            continue
        rounds = timing.device_rounds({name: _runs(each, [sample]) for name, each in programs.items()}, job.device)
        if timing.beats(rounds["standing"], rounds["winner"]):
            return True
    return False


def tune(job: Job) -> Outcome:
    def winner(standing: str, names: Iterable[str]) -> str:
        best = min(names, key=times.__getitem__)
        if not timing.beats(rounds[best], rounds[standing]):
            return standing
        # The best of many may owe its time to luck, so it has to win again.
        again = timing.device_rounds({name: variants[name] for name in (standing, best)}, job.device)
        return best if timing.beats(again[best], again[standing]) else standing

    with timing.side_stream(job.device):
        key, form, variants, settings, standing, fused = contest = _contest(job)
        outclassed = _outclassed(contest, job.device)
        rounds = timing.device_rounds({name: variants[name] for name in variants if name not in outclassed}, job.device)
        times = timing.medians(rounds) | outclassed
        contenders = [name for name in settings if name in rounds]
        best = winner(to_beat := standing if standing in settings else contenders[0], contenders)
        if best != to_beat and _loses_at_another_size(job, settings[best], settings[to_beat]):
            best = to_beat
        fuse = winner(best if fused else _SPLIT, (best, _SPLIT)) == best if _SPLIT in variants else None
    return Outcome(key, form, settings[best], fuse, times, changes=(best, bool(fuse)) != (standing, fused))
