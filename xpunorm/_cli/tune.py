"""Measure launch configurations, and fused against split, and add the winners to a tuning file."""

import argparse
import itertools
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from tqdm import tqdm

from .._bench import suites, workers
from .._bench.gemms import GLU, QKV
from .._bench.model_tasks import Run
from .._bench.workload import Workload
from .._runtime import selection
from .._schema.ops import ADD_NORM_LINEAR, GEMM_OPS, LINEAR, LINEAR_NORM, NORM_LINEAR, NORM_OPS
from .._tables import tuning
from .._tuner import model_calls, tuner
from .._tuner.samples import ModelCall
from . import shared

# Hidden size, the outputs of q, k and v together, and the MLP's inner size.
PRESETS = {
    "smollm2-135m": (576, 960, 1536),
    "llama-3.2-1b": (2048, 3072, 8192),
    "llama-3.1-8b": (4096, 6144, 14336),
    "qwen3-8b": (4096, 6144, 12288),
}
_PRESET_ROWS = (1, 2, 4, 8, 16, 4096)
_USUAL_NORMS = tuple(op for op, kind in NORM_OPS.items() if not (kind.elementwise or kind.rotary))
_PRESET_NORMS = ("rms_norm", "add_rms_norm")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_workloads(parser)
    shared.add_models(parser, model_calls.TASKS, "tune the calls that models make")
    parser.add_argument("--preset", nargs="+", choices=PRESETS, default=[], help="the shapes of a model")
    parser.add_argument("--suite", nargs="+", choices=suites.SUITES, default=[], help="the shapes of a benchmark")
    parser.add_argument("--candidates", type=Path, help="a JSON file of more configurations to try")
    parser.add_argument("--output", type=Path, help="default: $XPUNORM_TUNING, else the one that `doctor` names")
    parser.add_argument("--verbose", action="store_true", help="print every configuration's time")


def _preset(name: str, options: argparse.Namespace) -> list[Workload]:
    hidden, qkv, inner = PRESETS[name]
    layers = {
        NORM_LINEAR: [(hidden, qkv, QKV), (hidden, 2 * inner, "")],
        ADD_NORM_LINEAR: [(hidden, qkv, QKV), (hidden, 2 * inner, GLU)],
        LINEAR: [(hidden, hidden, ""), (inner, hidden, "")],
        LINEAR_NORM: [(hidden, hidden, ""), (inner, hidden, "")],
    }
    works = []
    for op in options.op or (*_PRESET_NORMS, *layers):
        if op not in GEMM_OPS:
            works += shared.workloads([(2**25 // hidden, hidden)], argparse.Namespace(op=[op], dtype=options.dtype), ())
        for (k, n, layer), rows, dtype in itertools.product(layers.get(op, ()), _PRESET_ROWS, options.dtype):
            work = Workload(op, "forward", dtype, rows, k, n)
            works += [work] if op == LINEAR_NORM else shared.with_each_weight(work, layer, options)
    return works


def _check_flags(options: argparse.Namespace) -> None:
    if not (options.model or options.shape or options.preset or options.suite):
        raise ValueError("say what to tune, with --model, --preset, --shape or --suite")
    for flag in shared.given_flags(options, add_arguments):
        if flag in ("--random-weights", "--task", "--tokens") and not options.model:
            raise ValueError(f"{flag} needs a --model")


def _calls_of(run: Run, backends: Sequence[str], device: torch.device, folder: str) -> list[ModelCall]:
    """Runs the model on the backend that it would get by default, and returns its calls."""
    backend = min(backends, key=selection.available_backends(device).index)
    calls = model_calls.record(run, backend, device, Path(tempfile.mkdtemp(dir=folder)))
    workers.release_memory()
    if not calls:
        raise ValueError(f"{run.source.name} makes no call that can be tuned. `xpunorm.fusions` says why")
    return calls


def _tune(jobs: list[tuner.Job], options: argparse.Namespace) -> int:
    """Tunes each job, prints its result, and returns how many entries were written."""
    written, outcomes = 0, workers.measure_all(tuner.warm, tuner.tune, jobs, options.jobs)
    for job, outcome in tqdm(outcomes, total=len(jobs), disable=None):
        if outcome.changes:
            tuning.merge(job.output, [outcome.entry()])  # at once, so that an interrupted run keeps what it found
            written += 1
        ranked = sorted(outcome.times.items(), key=lambda each: each[1])
        figures = f"default {next(iter(outcome.times.values()))} us; best {ranked[0][1]} us with {ranked[0][0]}"
        tqdm.write(f"{job.work}, {job.backend}: {figures}{'' if outcome.changes else '; no entry is needed'}")
        for name, time in ranked if options.verbose else ():
            tqdm.write(f"  {time:9.2f}  {name}")
    return written


def run(options: argparse.Namespace) -> int:
    _check_flags(options)
    output = options.output or tuning.user_path()
    shared.check_writable(output)
    if output.exists():
        tuning.read(output)
    candidates = tuner.read_candidates(options.candidates) if options.candidates else ()
    works = shared.workloads(options.shape, options, _USUAL_NORMS)
    works += [work for name in options.preset for work in _preset(name, options)]
    works += [work for name in options.suite for work in suites.SUITES[name] if not options.op or work.op in options.op]
    runs, device = shared.model_runs(options), shared.device(options)
    backends = shared.backends(options, device)

    shared.check_capture(device)
    if not output.exists():
        tuning.merge(output, [])  # first, because the calls that are measured read the file that XPUNORM_TUNING names

    with tempfile.TemporaryDirectory() as folder:
        calls = {str(call): call for run in runs for call in _calls_of(run, backends, device, folder)}.values()
        everything: list[Workload | ModelCall] = [*dict.fromkeys(works)]
        everything += [call for call in calls if not options.op or call.key.op in options.op]
        jobs = [tuner.Job(work, device, backend, candidates, output) for work in everything for backend in backends]
        written = _tune(jobs, options)
    hint = "" if output == tuning.user_path() else "; set XPUNORM_TUNING to that path to use it"
    print(f"Wrote {written} {'entry' if written == 1 else 'entries'} to {output}{hint}")
    return 0
