"""Executes the harness as the machine code of Intel's GPUs, in our interpreter. That shows no speed of a kernel."""

import argparse
import math
import multiprocessing
from collections import Counter
from typing import NamedTuple

import torch
from tqdm import tqdm

from xpunorm import testing
from xpunorm._bench.results import markdown
from xpunorm.testing._check import Way, check_ways
from xpunorm.testing._memory import Canaries

from . import estimates, ocloc, problems
from .executing import executing_as
from .gpus import GPUS, images_for

# One of each generation. The others differ from these by little more than their counts of cores.
_WITH_EVERY_CASE = ("bmg", "dg2-g10", "ptl-h")
_SAMPLE_STRIDE = 16
# Calls with so few operands that even the images which no planner picks have the registers for them.
_LIGHT_CASES = (
    testing.Case("rms_norm", (3, 4096), torch.bfloat16),
    testing.Case("rms_norm_quant", (3, 4096), torch.bfloat16, options={"dtype": torch.int8}),
    testing.Case("qk_norm_rope", (3, 2, 64), torch.float32, dict.fromkeys(("cos", "sin"))),
)


class Job(NamedTuple):
    gpu: str
    case: testing.Case
    wanted_image: str | None = None  # None: the default plan


class Outcome(NamedTuple):
    job: Job
    state: str  # "passed", "skipped" or "FAILED"
    detail: str
    images: set[str]


def run(job: Job) -> Outcome:
    """Holds the results of one case to the contract."""
    state, detail = "passed", ""
    with executing_as(job.gpu, job.wanted_image) as executed:
        try:
            check_ways(job.case, "sycl", torch.device("cpu"), [Way(f"as the machine code of {job.gpu}", Canaries())])
        except testing.SkipCase as reason:
            state, detail = "skipped", str(reason)
        except Exception as error:
            state, detail = "FAILED", f"{type(error).__name__}: {error}"
    return Outcome(job, state, detail, {call.kernel.name for call in executed.calls})


def _size(case: testing.Case) -> int:
    return math.prod(case.shape) * max(1, sum(case.outputs))


def _for_every_image(gpu: str, cases: list[testing.Case]) -> list[Job]:
    """Returns jobs that between them launch each image. Of the cases that can launch one, the smallest does."""
    missing, jobs = {kernel.name for kernel in images_for(GPUS[gpu])}, []
    # At other widths, the harness's cases lead to the images that are still missing.
    widened = [wider for case in cases for wider in problems.at_every_width(case)]
    for case in (*_LIGHT_CASES, *sorted(cases, key=_size), *sorted(widened, key=_size)):
        for problem in problems.problems_of([case]) if missing else ():
            reached = missing & problems.settings_by_image(problem, GPUS[gpu]).keys()
            jobs += [Job(gpu, case, image) for image in sorted(reached)]
            missing -= reached
    return jobs


def _jobs(request: tuple[str, bool, str]) -> list[Job]:
    gpu, is_sample, match = request
    cases = [case for case in testing.cases() if 0 not in case.shape and match in case.name]
    whole = [Job(gpu, case) for case in cases[:: _SAMPLE_STRIDE if is_sample and not match else 1]]
    return whole if match else whole + _for_every_image(gpu, cases)


def _report(gpus: list[str], outcomes: list[Outcome], wants_every_image: bool) -> list[str]:
    """Prints a row for each GPU, and returns what is wrong."""
    rows, wrong = [], []
    for gpu in gpus:
        own = [outcome for outcome in outcomes if outcome.job.gpu == gpu]
        states, images = Counter(outcome.state for outcome in own), set[str]().union(*(each.images for each in own))
        unreached = sorted(kernel.name for kernel in images_for(GPUS[gpu]) if kernel.name not in images)
        rows.append([gpu, *(states[state] for state in ("passed", "skipped", "FAILED")), len(images)])
        wrong += [f"{gpu}: {each.job.case.name}: {each.detail}" for each in own if each.state == "FAILED"]
        wrong += [f"{gpu}: nothing launched {', '.join(unreached)}"] if unreached and wants_every_image else []
        for reason, count in Counter(each.detail for each in own if each.state == "skipped").items():
            print(f"{gpu}: {count} skipped, because {reason}")
    print(markdown(["GPU", "passed", "skipped", "failed", "images"], rows))
    return wrong


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", nargs="+", choices=GPUS, default=list(GPUS))
    parser.add_argument(
        "--sample",
        action="store_true",
        help=f"every {_SAMPLE_STRIDE}th case, and one for each image, also for {', '.join(_WITH_EVERY_CASE)}",
    )
    parser.add_argument("--match", default="", help="only the cases whose name holds this text, and no estimates")
    parser.add_argument("--estimates", action="store_true", help="only the estimates and their ceilings")
    options = parser.parse_args()
    print(f"ocloc {ocloc.version()}")
    gpus = [] if options.estimates else options.gpu
    requests = [(gpu, options.sample or gpu not in _WITH_EVERY_CASE, options.match) for gpu in gpus]
    estimated = [] if options.match else [gpu for gpu in options.gpu if gpu in estimates.CYCLES_PER_BYTE]
    with multiprocessing.get_context("spawn").Pool(initializer=torch.set_num_threads, initargs=(1,)) as pool:
        jobs = [job for some in pool.map(_jobs, requests) for job in some]
        if gpus and not jobs:
            parser.error(f"no case's name holds {options.match!r}")
        outcomes = list(tqdm(pool.imap_unordered(run, jobs), total=len(jobs), unit="case", disable=None))
        figures = pool.starmap(estimates.figures, [(gpu, row) for gpu in estimated for row in estimates.ROWS], 1)
    wrong = (_report(gpus, outcomes, not options.match) if gpus else []) + estimates.report(figures)
    print(*wrong, f"{len(wrong)} faults", sep="\n")
    return int(bool(wrong))


if __name__ == "__main__":
    raise SystemExit(main())
