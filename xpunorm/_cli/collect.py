"""Run doctor, check and bench, and leave what they write in one folder, to attach to an issue.

IPEX and vllm-xpu-kernels join the benchmark where they are installed.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

from . import shared

_USUAL_BENCH = ("--suite", "rms", "few-rows", "host")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_device(parser)
    parser.add_argument(
        "--results", type=Path, default=Path("xpunorm-results"), help="the folder (default: %(default)s)"
    )
    parser.add_argument("--unitrace", action="store_true", help="wrap the benchmark in Intel's tracer")
    parser.add_argument(
        "bench", nargs="*", help=f"after `--`, the options of bench (default: {' '.join(_USUAL_BENCH)})"
    )


def _passes(command: list[str | Path], log: Path) -> bool:
    """Runs a step in a process of its own, since a driver may take that down. Its output is shown and kept."""
    variables = os.environ | {"PYTHONIOENCODING": "utf-8", "PYTHONUNBUFFERED": "1"}
    merged = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with log.open("wb", buffering=0) as file, subprocess.Popen(command, env=variables, bufsize=0, **merged) as step:  # type: ignore[call-overload]
        while piece := step.stdout.read(2**16):
            file.write(piece)
            print(piece.decode(errors="replace"), end="", flush=True)
    return step.returncode == 0


def run(options: argparse.Namespace) -> int:
    folder, xpunorm = options.results.absolute(), [sys.executable, "-m", "xpunorm"]
    if options.unitrace and not shutil.which("unitrace"):
        raise RuntimeError("unitrace, from Intel's pti-gpu, is not on PATH")
    shared.check_writable(folder / "bench.json")
    folder.mkdir(parents=True, exist_ok=True)
    tracer = ["unitrace", "--device-timing", "--output", folder / "unitrace.txt"] if options.unitrace else []
    device = [f"--device={options.device}"] if options.device else []
    steps: dict[str, list[str | Path]] = {
        "doctor": [*xpunorm, "doctor"],
        "check": [*xpunorm, "check", "--quick", *device, "--report", folder / "report.md"],
        "bench": [
            *tracer,
            *xpunorm,
            "bench",
            *device,
            "--output",
            folder / "bench.json",
            *(options.bench or _USUAL_BENCH),
        ],
    }
    # A step that fails, or crashes, is what the folder is for, so the others still run.
    if failed := [name for name, command in steps.items() if not _passes(command, folder / f"{name}.txt")]:
        print(f"These steps failed, which is just what we need to hear of: {' '.join(failed)}")
    print(f"Attach the files in {options.results} to an issue.")
    return int(bool(failed))
