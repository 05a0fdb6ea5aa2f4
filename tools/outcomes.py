"""Runs checks in processes of their own, and says of each whether it passed, failed, or did not really run."""

import os
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parent.parent
Command = Sequence[str | Path]


class Outcome(NamedTuple):
    state: Literal["FAILED", "skipped", "passed"]
    detail: str = ""


Check = Callable[[], Outcome]


def worst(outcomes: Iterable[Outcome]) -> Outcome:
    return min(outcomes, key=lambda outcome: ("FAILED", "skipped", "passed").index(outcome.state))


def of_module(python: Command, *arguments: str, **variables: str) -> Outcome:
    status = subprocess.run([*python, "-m", *arguments], cwd=ROOT, env=os.environ | variables).returncode
    return Outcome("FAILED", f"status {status}") if status else Outcome("passed")


def of_tests(python: Command, *arguments: str, **variables: str) -> Outcome:
    """Runs tests. They count as skipped if most were, since the rest then show only that something compiles."""
    with tempfile.TemporaryDirectory() as folder:
        report = f"{folder}/report.xml"
        if (outcome := of_module(python, "pytest", "-q", f"--junitxml={report}", *arguments, **variables)).detail:
            return outcome
        tests = ElementTree.parse(report)
    reasons = Counter(skip.get("message", "") for skip in tests.iter("skipped"))
    total, skipped = len(list(tests.iter("testcase"))), reasons.total()
    detail = f"{total - skipped} of {total} tests ran" + "".join(f"; {reason}" for reason, _ in reasons.most_common())
    return Outcome("skipped" if 2 * skipped > total else "passed", detail)


def run_all(checks: Mapping[str, Check]) -> list[Outcome]:
    """Runs the checks, and ends by printing a line for each."""
    outcomes, lines = [], []
    for name, check in checks.items():
        print(f"\n== {name}", flush=True)
        began = time.monotonic()
        outcomes.append(outcome := check())
        detail = f": {outcome.detail}" if outcome.detail else ""
        lines.append(f"{name:{max(map(len, checks))}}  {outcome.state} in {time.monotonic() - began:.0f} s{detail}")
    print("", *lines, sep="\n")
    return outcomes
