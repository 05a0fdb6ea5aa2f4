"""Check each result, then time it beside the floor (a plain copy of as many bytes), torch and installed peers.

With --model, time a whole model: a token of its own `generate`, beside stock and transformers' compile.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import torch
from tqdm import tqdm

from .._bench import measure, model_tasks, models, overheads, plot, results, suites, workers
from .._runtime import selection
from .._tables.files import write_json
from . import shared

if TYPE_CHECKING:
    from .._tables.formats import KernelResult, OverheadResult, ResultsFile

_Job = TypeVar("_Job")
_Result = TypeVar("_Result")
_FLOORS = {
    False: "The floor is the time that a plain copy or add takes to move as many bytes as the op must.",
    True: "The floor is the time of a bare F.linear for each weight, unquantised, with no norm.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_workloads(parser)
    names = (*suites.SUITES, *overheads.SUITES)
    parser.add_argument("--suite", nargs="+", choices=(*names, "all"), default=[], help="default: quick")
    parser.add_argument("--no-compile", action="store_true", help="leave out Inductor, which takes a while")
    shared.add_models(parser, model_tasks.TASKS, "time whole models")
    parser.add_argument("--output", type=Path, help="write the results to this JSON file")
    parser.add_argument("--commit", help="the commit to record, where the code is not in a git checkout")
    parser.add_argument("--read", type=Path, help="show this results file instead of measuring")
    parser.add_argument(
        "--plot", type=Path, nargs="?", const=Path("bandwidth.png"), help="draw bandwidth against width"
    )


def _check_flags(options: argparse.Namespace) -> None:
    """Refuses a flag that would change nothing."""
    has_gemms = shared.has_shape_with_weights(options)
    has_kernels = bool(options.shape or options.read or not options.model or set(options.suite) - {*overheads.SUITES})
    needs = {
        **dict.fromkeys(("--random-weights", "--task"), (options.model, "a --model")),
        "--tokens": (options.model and options.task != ["decode"], "a --model, and a --task other than decode"),
        "--weights": (options.model or has_gemms, "a --model, or a --shape of a GEMM that takes them"),
        "--glu": (has_gemms, "a --shape of a GEMM that takes it"),
        "--dtype": (options.model or options.shape, "a --model or a --shape"),
        **dict.fromkeys(("--op", "--plot"), (has_kernels, "a --shape or a --suite of kernels")),
    }
    for flag in shared.given_flags(options, add_arguments):
        if options.read and flag not in ("--read", "--plot", "--output"):
            raise ValueError(f"{flag} does not go with --read, which measures nothing")
        if flag in needs and not needs[flag][0]:
            raise ValueError(f"{flag} needs {needs[flag][1]}")


def _model_jobs(options: argparse.Namespace, device: torch.device, backends: tuple[str, ...]) -> list[models.Job]:
    ours = sorted(backends, key=selection.available_backends(device).index)
    return [
        models.Job(run.source.name, run.task, run.dtype, side, device, run.random_weights, run.tokens, run.weights)
        for run in shared.model_runs(options)
        for side in models.sides(run, device, ours, not options.no_compile)
    ]


def _outcomes(found: Iterator[tuple[_Job, _Result]], count: int, failures: list[str]) -> dict[_Job, _Result]:
    """Collects each job's outcome. If a measuring process dies, that is a failure, and what came before it is kept."""
    outcomes = {}
    try:
        for job, outcome in tqdm(found, total=count, disable=None if count else True):
            outcomes[job] = outcome
    except Exception as error:
        failures.append(str(error))
    return outcomes


def _measure_models(jobs: list[models.Job], at_once: int, failures: list[str]) -> list[OverheadResult]:
    outcomes = _outcomes(workers.measure_apart(models.warm, models.measure, jobs, at_once), len(jobs), failures)
    measured = {job: result for job in jobs if isinstance(result := outcomes.get(job), models.Measured)}
    for job in (job for job in outcomes if job not in measured):
        message = results.as_text(f"{job.model} failed to {job.task} as {job.side}: {outcomes[job]}")
        (failures.append if job.side.backend or job.side.way == models.STOCK else tqdm.write)(message)
    return models.records(measured)


def _measure_kernels(jobs: list[measure.Job], at_once: int, failures: list[str]) -> list[KernelResult]:
    outcomes = _outcomes(workers.measure_all(measure.warm, measure.measure, jobs, at_once), len(jobs), failures)
    records = []
    for job in filter(outcomes.__contains__, jobs):
        if isinstance(record := outcomes[job], str):
            failures.append(f"{job.work} could not be measured: {record}")
            continue
        failed = {name: why for name, why in record.get("left_out", {}).items() if name.startswith(results.OURS)}
        failures += [f"{name} failed on {results.workload_of(record)}: {why}" for name, why in failed.items()]
        records.append(record)
    return records


def _measure(options: argparse.Namespace, failures: list[str]) -> ResultsFile:
    """Takes all the figures. It goes on past a failure, so that one broken workload does not cost the others."""
    device = shared.device(options)
    chosen = options.suite or ([] if options.shape or options.model else ["quick"])
    if "all" in chosen:  # of those that need no other package
        chosen = [*chosen, *suites.SUITES, *(name for name in overheads.SUITES if name != "comfy")]
    works = [work for name in chosen for work in suites.SUITES.get(name, []) if not options.op or work.op in options.op]
    works = list(dict.fromkeys(works + shared.workloads(options.shape, options, ("rms_norm",))))
    backends = shared.backends(options, device)
    model_jobs = _model_jobs(options, device, backends)
    shared.check_capture(device)
    document = results.new(device, options.commit)
    for name, suite in overheads.SUITES.items():
        try:
            document["overheads"] += suite(device, backends) if name in chosen else []
        except Exception as error:
            failures.append(f"the {name} suite failed: {error}")
        workers.release_memory()
    document["overheads"] += _measure_models(model_jobs, options.jobs, failures)
    jobs = [measure.Job(work, device, backends, not options.no_compile) for work in works]
    return document | {"kernels": _measure_kernels(jobs, options.jobs, failures)}


def run(options: argparse.Namespace) -> int:
    _check_flags(options)
    for path in filter(None, (options.output, options.plot)):
        shared.check_writable(path)
    failures: list[str] = []
    document = results.read(options.read) if options.read else _measure(options, failures)
    if options.output:
        write_json(options.output, document)
    print(results.as_text(f"{document['device']}, torch {document['versions'].get('torch', 'of an unknown version')}"))
    for gemms in (False, True):
        if records := [record for record in document["kernels"] if bool(record["out_features"]) == gemms]:
            print(f"\nMicroseconds (ratio to the floor; *: a peer is over 3% faster)\n{_FLOORS[gemms]}")
            print(results.kernel_table(records))
    for name, reason in {
        name: why for record in document["kernels"] for name, why in record.get("left_out", {}).items()
    }.items():
        print(results.as_text(f"{name} is left out where it failed: {reason}"))
    if document["overheads"]:
        print(f"\n{results.overhead_table(document['overheads'])}")
    if options.plot:
        plot.draw(document["kernels"], document["device"], options.plot)
    if failures:
        raise RuntimeError("\n".join(failures))
    return 0
