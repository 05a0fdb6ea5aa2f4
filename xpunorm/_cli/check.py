"""Run the test harness on this machine, and write a report to paste into a bug report."""

import argparse
from collections import Counter
from pathlib import Path

from tqdm import tqdm

from .. import testing
from .._runtime import selection
from . import doctor, shared

_QUICK_STEP = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_device(parser)
    parser.add_argument("--backend", nargs="+", choices=selection.BACKENDS, help="default: all that are available")
    parser.add_argument(
        "--quick", action="store_true", help=f"run every {_QUICK_STEP}th case, and none that needs much memory"
    )
    parser.add_argument("--match", default="", help="run only the cases whose name holds this text")
    parser.add_argument("--report", type=Path, default=Path("xpunorm-report.md"), help="default: %(default)s")


def run(options: argparse.Namespace) -> int:
    shared.check_writable(options.report)
    device = shared.device(options)
    backends = options.backend or selection.available_backends(device)
    for name in backends:
        if reason := selection.BACKENDS[name].unavailable(device):
            raise RuntimeError(f"{name} is unavailable on {device}: {reason}")
    cases = [case for case in testing.cases() if options.match in case.name]
    if options.quick:  # a far layout spreads three rows over 4 GiB
        cases = [case for case in cases if case.layout != "far"][::_QUICK_STEP]
    if not cases:
        raise ValueError(f"no case's name holds {options.match!r}")

    heading = "\n".join(["# xpunorm check", "", "```", *doctor.report(), "```", ""])
    tally: dict[str, Counter[str]] = {backend: Counter() for backend in backends}
    failures: list[str] = []

    def summary() -> list[str]:
        counts = {
            name: ", ".join(f"{each[o]} {o}" for o in ("passed", "failed", "skipped")) for name, each in tally.items()
        }
        return [f"- {name} on {device}: {text}" for name, text in counts.items()]

    for backend, case in tqdm([(backend, case) for backend in backends for case in cases], unit="case"):
        # Written first, so that the report names the case even if a driver takes the process down.
        options.report.write_text(
            "\n".join([heading, *summary(), *failures, f"\nStopped in {case.name}, on {backend}.\n"]), "utf-8"
        )
        try:
            testing.check(case, backend, device)
            tally[backend]["passed"] += 1
        except testing.SkipCase:
            tally[backend]["skipped"] += 1
        except Exception as error:
            tally[backend]["failed"] += 1
            failures.append(f"- FAILED on {backend}: `{case.name}`: {type(error).__name__}: {error}")
    options.report.write_text("\n".join([heading, *summary(), *failures, ""]), "utf-8")
    print("\n".join([*failures, *summary(), f"The report is in {options.report}"]))
    return int(bool(failures))
