"""Arguments that several subcommands take."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from .._bench import environment, gemms, hub, model_tasks
from .._bench.workload import Workload
from .._integrations.replay import trial
from .._runtime import selection
from .._schema.formats import QUANTISED_WEIGHTS
from .._schema.ops import GEMM_OPS, LINEAR_NORM, NORM_LINEAR, NORM_OPS

KERNEL_BACKENDS = tuple(selection.KERNEL_BACKENDS)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"needs a positive whole number, got {text!r}")
    return int(text)


def _shape(text: str) -> tuple[int, ...]:
    if text.count("x") not in (1, 2):
        raise argparse.ArgumentTypeError(f"needs ROWSxWIDTH or MxKxN, got {text!r}")
    return tuple(map(positive, text.split("x")))


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="such as xpu, cuda:1 or cpu (default: the first GPU, else the CPU)")


def add_workloads(parser: argparse.ArgumentParser) -> None:
    add_device(parser)
    parser.add_argument("--backend", nargs="+", choices=KERNEL_BACKENDS, help="default: those that are available")
    parser.add_argument("--shape", nargs="+", type=_shape, default=[], help="ROWSxWIDTH for a norm, MxKxN for a GEMM")
    parser.add_argument(
        "--op", nargs="+", choices=(*NORM_OPS, *GEMM_OPS), metavar="OP", help="public functions, by name"
    )
    parser.add_argument(
        "--dtype", nargs="+", choices=("float16", "bfloat16", "float32"), default=["bfloat16"], help="for shapes"
    )
    parser.add_argument(
        "--weights", nargs="+", choices=("plain", *QUANTISED_WEIGHTS), default=["plain"], help="of a GEMM"
    )
    parser.add_argument("--glu", action="store_true", help="a shape's N is shared by the two weights of a gate")
    parser.add_argument("--jobs", type=positive, default=1, help="processes that compile; one at a time measures")


def add_models(parser: argparse.ArgumentParser, tasks: Sequence[str], purpose: str) -> None:
    parser.add_argument("--model", nargs="+", default=[], help=f"{purpose}: names on the Hub, or folders")
    parser.add_argument("--random-weights", action="store_true", help="read only a model's config.json")
    parser.add_argument("--task", nargs="+", choices=tasks, help="default: generate, or else forward")
    parser.add_argument("--tokens", type=positive, help="in a prompt, a sequence or an image")


def given_flags(options: argparse.Namespace, add_arguments: Callable[[argparse.ArgumentParser], None]) -> list[str]:
    """Returns the flags that do not have their default values, as they are typed."""
    add_arguments(parser := argparse.ArgumentParser())
    names = (name for name, default in vars(parser.parse_args([])).items() if getattr(options, name) != default)
    return sorted(f"--{name.replace('_', '-')}" for name in names)


def has_shape_with_weights(options: argparse.Namespace) -> bool:
    """Whether `--shape` and `--op` name a GEMM that can have quantised weights and a gate."""
    has_op = any(op in GEMM_OPS and op != LINEAR_NORM for op in options.op or GEMM_OPS)
    return has_op and any(len(shape) == 3 for shape in options.shape)


def model_runs(options: argparse.Namespace) -> list[model_tasks.Run]:
    """Returns each `--model` with each `--task`, `--dtype` and `--weights`."""
    return [
        model_tasks.Run(source, task, dtype, weights, options.random_weights, options.tokens)
        for source in map(hub.find, dict.fromkeys(options.model))
        for task in dict.fromkeys(model_tasks.tasks_of(source, options.task))
        for dtype in dict.fromkeys(options.dtype)
        for weights in dict.fromkeys(each.replace("plain", "") for each in options.weights)
    ]


def device(options: argparse.Namespace) -> torch.device:
    present = environment.devices()
    chosen = present[0] if options.device is None else selection.indexed(options.device)
    if chosen not in present:
        raise ValueError(f"--device must be one of {', '.join(map(str, present))}, got {options.device}")
    return chosen


def check_capture(chosen: torch.device) -> None:
    """Finds out whether calls can be timed as graphs, before any worker starts, and says so if they cannot."""
    if chosen.type != "cpu" and (reason := trial.why_no_capture(chosen)):
        print(f"Timing without graphs, which {chosen} cannot capture: {reason}", file=sys.stderr)


def backends(options: argparse.Namespace, chosen: torch.device) -> tuple[str, ...]:
    # Triton's interpreter is for checking results, and its times mean nothing.
    names = options.backend or (KERNEL_BACKENDS if chosen.type != "cpu" else KERNEL_BACKENDS[:1])
    refusals = {name: selection.BACKENDS[name].unavailable(chosen) for name in names}
    usable = tuple(name for name, reason in refusals.items() if reason is None)
    if not usable or (options.backend and len(usable) < len(refusals)):
        raise RuntimeError(
            "; ".join(f"{name} is unavailable on {chosen}: {why}" for name, why in refusals.items() if why)
        )
    return usable


def with_each_weight(work: Workload, layer: str, options: argparse.Namespace) -> list[Workload]:
    """Returns the workload of a GEMM, once with each kind of `--weights`."""
    if layer == gemms.GLU and work.out_features % 2:
        raise ValueError(f"with --glu, N counts both weights, so it must be even, got {work.out_features}")
    return [work._replace(form=str(gemms.Form(layer, "" if each == "plain" else each))) for each in options.weights]


def workloads(shapes: Sequence[tuple[int, ...]], options: argparse.Namespace, norms: tuple[str, ...]) -> list[Workload]:
    """Returns each op of `--op` that fits a shape, forward and backward. The default is `norms` and a GEMM each way."""
    found = []
    for shape in shapes:
        ops = [op for op in options.op or (*norms, NORM_LINEAR, LINEAR_NORM) if (op in GEMM_OPS) == (len(shape) == 3)]
        if not ops:
            raise ValueError(
                f"no --op takes the shape {'x'.join(map(str, shape))}; norms take two sizes, and GEMMs three"
            )
        rows, width, out_features = (*shape, 0)[:3]
        for op in ops:
            stages = ("forward",) if op in GEMM_OPS or NORM_OPS[op].quantised else ("forward", "backward")
            for work in (Workload(op, s, dtype, rows, width, out_features) for s in stages for dtype in options.dtype):
                takes_forms = op in GEMM_OPS and op != LINEAR_NORM
                found += with_each_weight(work, gemms.GLU if options.glu else "", options) if takes_forms else [work]
    return found


def check_writable(path: Path) -> None:
    """Raises if the file cannot be written, so that this is known before a long run, and not after it."""
    existing = next(each for each in (path.resolve(), *path.resolve().parents) if each.exists())
    if existing.is_dir() == (existing == path.resolve()) or not os.access(existing, os.W_OK):
        raise ValueError(f"{path} must be a file that can be written")
