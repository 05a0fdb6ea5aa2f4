"""Measure launch configurations, and fused against split, and add the winners to a tuning file."""

import argparse
import itertools
from pathlib import Path

from tqdm import tqdm

from .._bench import suites, workers
from .._bench.gemms import GLU, QKV
from .._bench.workload import Workload
from .._schema.ops import ADD_NORM_LINEAR, GEMM_OPS, LINEAR, LINEAR_NORM, NORM_LINEAR, NORM_OPS
from .._tables import tuning
from .._tuner import tuner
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


def run(options: argparse.Namespace) -> int:
    if not (options.shape or options.preset or options.suite):
        raise ValueError("say what to tune, with --preset, --shape or --suite")
    output = options.output or tuning.user_path()
    shared.check_writable(output)
    if output.exists():
        tuning.read(output)
    candidates = tuner.read_candidates(options.candidates) if options.candidates else ()
    works = shared.workloads(options.shape, options, _USUAL_NORMS)
    works += [work for name in options.preset for work in _preset(name, options)]
    works += [work for name in options.suite for work in suites.SUITES[name] if not options.op or work.op in options.op]
    device = shared.device(options)
    backends = shared.backends(options, device)
    jobs = [
        tuner.Job(work, device, backend, candidates, output) for work in dict.fromkeys(works) for backend in backends
    ]

    shared.check_capture(device)
    if not output.exists():
        tuning.merge(output, [])  # first, because the calls that are measured read the file that XPUNORM_TUNING names

    written = 0
    for job, outcome in tqdm(
        workers.measure_all(tuner.warm, tuner.tune, jobs, options.jobs), total=len(jobs), disable=None
    ):
        if outcome.changes:
            tuning.merge(output, [outcome.entry()])  # at once, so that an interrupted run keeps what it found
            written += 1
        ranked = sorted(outcome.times.items(), key=lambda each: each[1])
        figures = f"default {next(iter(outcome.times.values()))} us; best {ranked[0][1]} us with {ranked[0][0]}"
        tqdm.write(f"{job.work}, {job.backend}: {figures}{'' if outcome.changes else '; no entry is needed'}")
        for name, time in ranked if options.verbose else ():
            tqdm.write(f"  {time:9.2f}  {name}")
    hint = "" if output == tuning.user_path() else "; set XPUNORM_TUNING to that path to use it"
    print(f"Wrote {written} {'entry' if written == 1 else 'entries'} to {output}{hint}")
    return 0
