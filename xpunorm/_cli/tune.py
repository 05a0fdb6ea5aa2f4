"""Measure launch configurations, and fused against split, and add the winners to a tuning file."""

import argparse
from pathlib import Path

from tqdm import tqdm

from .._bench import suites, workers
from .._bench.workload import Workload
from .._tuning import table, tuner
from . import shared

# Hidden size, the outputs of q, k and v together, and the MLP's inner size.
PRESETS = {
    "smollm2-135m": (576, 960, 1536),
    "llama-3.2-1b": (2048, 3072, 8192),
    "llama-3.1-8b": (4096, 6144, 14336),
    "qwen3-8b": (4096, 6144, 12288),
}
_PRESET_ROWS = (1, 2, 4, 8, 16, 4096)
_PRESET_NORMS = ("rms_norm", "add_rms_norm")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_workloads(parser)
    parser.add_argument("--preset", nargs="+", choices=PRESETS, default=[], help="the shapes of a model")
    parser.add_argument("--suite", nargs="+", choices=suites.SUITES, default=[], help="the shapes of a benchmark")
    parser.add_argument("--candidates", type=Path, help="a JSON file of more configurations to try")
    parser.add_argument("--output", type=Path, help="default: $XPUNORM_TUNING, else ~/.config/xpunorm/tuning.json")
    parser.add_argument("--verbose", action="store_true", help="print every configuration's time")


def _preset(name: str, options: argparse.Namespace) -> list[Workload]:
    hidden, qkv, inner = PRESETS[name]
    gemms = {
        "rms_norm_linear": [(hidden, qkv), (hidden, 2 * inner)],
        "linear_rms_norm": [(hidden, hidden), (inner, hidden)],
    }
    works = []
    for op in options.op or (*_PRESET_NORMS, *gemms):
        shapes = (
            [(rows, *sizes) for sizes in gemms[op] for rows in _PRESET_ROWS]
            if op in gemms
            else [(2**25 // hidden, hidden)]
        )
        works += shared.workloads(shapes, argparse.Namespace(op=[op], dtype=options.dtype), ())
    return works


def run(options: argparse.Namespace) -> int:
    if not (options.shape or options.preset or options.suite):
        raise ValueError("say what to tune, with --preset, --shape or --suite")
    output = options.output or table.user_path()
    shared.check_writable(output)
    if output.exists():
        table.read(output)
    candidates = tuner.read_candidates(options.candidates) if options.candidates else ()
    works = shared.workloads(options.shape, options, table.NORM_OPS)
    works += [work for name in options.preset for work in _preset(name, options)]
    works += [work for name in options.suite for work in suites.SUITES[name] if not options.op or work.op in options.op]
    device = shared.device(options)
    backends = shared.backends(options, device)
    jobs = [tuner.Job(work, device, backend, candidates) for work in dict.fromkeys(works) for backend in backends]

    measured = workers.measure_all(tuner.warm, tuner.tune, jobs, options.jobs)
    for job, (entry, times) in tqdm(measured, total=len(jobs), disable=None):
        table.merge(output, [entry])  # at once, so that an interrupted run keeps what it found
        best = min(times, key=times.get)
        tqdm.write(
            f"{job.work}, {job.backend}: default {next(iter(times.values()))} us; best {times[best]} us with {best}"
        )
        for name in sorted(times, key=times.get) if options.verbose else ():
            tqdm.write(f"  {times[name]:9.2f}  {name}")
    hint = "" if output == table.user_path() else f"; set XPUNORM_TUNING={output} to use it"
    print(f"Wrote {output}{hint}")
    return 0
