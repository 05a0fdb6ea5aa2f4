"""Times a whole model: stock, and with each way of making it faster. Each of those has a process of its own."""

import contextlib
import functools
import importlib.util
import math
import os
import re
import statistics
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch.profiler import ProfilerActivity

from .._core.dtypes import BY_NAME
from .._core.errors import first_line
from .._integrations.graph import backends
from .._integrations.patch.patching import patch
from .._integrations.quantised import layers
from .._integrations.replay import trial
from .._schema.formats import NF4
from . import compat, hub, model_uses, model_weights, timing, workers
from .model_tasks import Run, Step, step_of

if TYPE_CHECKING:
    from .._tables.formats import OverheadResult

STOCK = "stock"
Use = model_uses.Generation | model_uses.FineTuning
_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "NEO_CACHE_DIR", "SYCL_CACHE_DIR")
_MATRIX_OPS = re.compile(r"aten::(\w*mm|.*attention.*|.*convolution.*)")
_ROUNDS = 7
_DECODED = 32  # tokens in a round
_CHECKED = 1024  # how many elements of the output are compared with stock's
_WALL, _GPU = ("called from Python", "ms"), ("GPU time", "ms")

_WAYS: dict[str, Callable[[hub.Model], object]] = {
    STOCK: lambda model: None,
    "patch": patch,
    "xpunorm": lambda model: model.compile(backend=backends.xpunorm),
    "xpunorm_inductor": lambda model: model.compile(backend=backends.xpunorm_inductor),
    "inductor": lambda model: model.compile(),
    model_uses.LIGER: compat.patch_with_liger,
}


class Side(NamedTuple):
    way: str
    backend: str | None = None

    def __str__(self) -> str:
        return self.way if self.backend is None else f"{self.way} on {self.backend}"


class Job(NamedTuple):
    model: str
    task: str
    dtype: str
    side: Side
    device: torch.device
    random_weights: bool
    tokens: int | None
    weights: str = ""  # one of `QUANTISED_WEIGHTS`, if they are quantised


class Measured(NamedTuple):
    figures: dict[tuple[str, str], float]  # by name and unit
    output: list[float]  # its first elements
    floor: float = 0.0  # the milliseconds of the stock model's matrix products and attention


def sides(run: Run, device: torch.device, ours: Sequence[str], with_inductor: bool) -> list[Side]:
    source, task = run.source, run.task
    is_gpu, optimised = device.type != "cpu", [Side(model_uses.OPTIMIZE, backend) for backend in ours]
    if task == model_uses.GENERATE:  # on a CPU, nothing is replayed, and transformers does not compile
        compiles = with_inductor and run.weights != NF4  # nor does it compile a model that bitsandbytes has loaded
        theirs = [Side(model_uses.COMPILE), Side(model_uses.NO_GRAPHS)] if compiles else []
        more = [*(Side(model_uses.NO_REPLAY, backend) for backend in ours), *theirs]
        return [Side(STOCK), *optimised, *(more if is_gpu else [])]
    found = optimised
    if task != model_uses.FINETUNE:
        found = [Side("patch", ours[0]), *(Side("xpunorm", backend) for backend in ours)]
        found += [*(Side("xpunorm_inductor", backend) for backend in ours), Side("inductor")] if with_inductor else []
    has_liger = is_gpu and not source.is_diffusers and importlib.util.find_spec("liger_kernel")
    return [Side(STOCK), *found, *([Side(model_uses.LIGER)] if has_liger else [])]


@functools.cache
def _empty_caches() -> tempfile.TemporaryDirectory[str]:
    """Points the compilers at empty caches while the process lives, so that a first call counts all its compiling."""
    folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    os.environ.update({name: str(Path(folder.name, name)) for name in _CACHES})
    trial.folder = Path(folder.name, "trials")
    return folder


def _first_call(job: Job, source: hub.Source, model: hub.Model) -> tuple[Step | Use, str, torch.Tensor, float]:
    """Returns what is to be timed, and the name, the output and the seconds of its first call."""
    if job.task in model_uses.USES:
        use = model_uses.USES[job.task](model, job.side.way, job.tokens)
        return use, use.first, *timing.timed(use.start, job.device)
    if job.weights and job.side.backend:  # before the first call, in which a package may change its layers
        layers.take_over(model, None)
    step = step_of(model, source, job.task, job.tokens)
    _WAYS[job.side.way](model)
    torch.manual_seed(0)
    first = timing.timed(step.run, job.device)
    step.run()
    return step, "first call", *first


@functools.cache
def warm(job: Job) -> tuple[Step | Use, Measured] | str:
    """Prepares the model and makes its first calls. Returns what to time and its figures, or why it cannot run."""
    _empty_caches()
    os.environ.update({"XPUNORM_BACKEND": job.side.backend or "", "HF_HUB_DISABLE_PROGRESS_BARS": "1"})
    try:
        source = hub.find(job.model)
        model = hub.load(source, BY_NAME[job.dtype], job.device, job.random_weights)
        if job.weights:
            model_weights.quantise(model, job.weights, job.device)
        workers.release_memory()
        timed, name, output, seconds = _first_call(job, source, model.to(job.device))
    except Exception as error:  # a peer, or the model, fails in ways of its own
        return f"{type(error).__name__}: {first_line(error)}"
    if not output.isfinite().all():
        return "its output is not finite"
    return timed, Measured({(name, "s"): seconds}, output.flatten()[:_CHECKED].tolist())


def _median(step: Step, call: Callable[[], object], job: Job) -> float:
    """Returns the median wall time of a call, in milliseconds."""
    calls, times = _DECODED if job.task == "decode" else 1, []

    def one_round() -> None:
        for _ in range(calls):
            call()

    for _ in range(_ROUNDS):
        step.reset()
        times.append(timing.timed(one_round, job.device)[1] * 1e3 / calls)
    return statistics.median(times)


def _replayed(step: Step, job: Job) -> dict[tuple[str, str], float]:
    """Returns the time of a step that is replayed as a graph, or nothing if this GPU or model cannot be captured."""
    if trial.why_no_capture(job.device):
        return {}
    with timing.side_stream(job.device), contextlib.suppress(RuntimeError):
        step.reset()
        step.run()
        return {("replayed as a graph", "ms"): _median(step, timing.captured(step.run, job.device), job)}
    return {}


def _peak_memory(step: Step, device: torch.device) -> float:
    module = getattr(torch, device.type)
    module.reset_peak_memory_stats(device)
    before = module.memory_allocated(device)
    step.run()
    return (module.max_memory_allocated(device) - before) / 2**20


def _profiled(step: Step, device: torch.device) -> tuple[float, float]:
    """Returns the milliseconds of all a GPU's kernels in one step, and of torch's matrix products and attention."""
    step.reset()
    activities = {ProfilerActivity.CPU, getattr(ProfilerActivity, device.type.upper())}
    with torch.profiler.profile(activities=activities) as run:
        timing.timed(step.run, device)
    events = [each for each in run.events() if not each.is_user_annotation]
    kernels = sum(each.device_time_total for each in events if each.device_type.name != "CPU")
    own = "self_cpu_time_total" if device.type == "cpu" else "self_device_time_total"
    return kernels / 1e3, sum(getattr(each, own) for each in events if _MATRIX_OPS.fullmatch(each.key)) / 1e3


def measure(job: Job) -> Measured | str:
    """Measures one job. The profiler comes last, since launches are slower once it has run."""
    if isinstance(warmed := warm(job), str):
        return warmed
    step, measured = warmed
    if not isinstance(step, Step):
        return measured._replace(figures=measured.figures | step.measure())
    figures = measured.figures | {_WALL: _median(step, step.run, job)}
    if job.device.type == "cpu":  # its ops are timed by the wall, so a pause of the process counts as their time
        floors = [_profiled(step, job.device)[1] for _ in range(_ROUNDS)] if job.side.way == STOCK else [0.0]
        return Measured(figures, measured.output, statistics.median(floors))
    if job.task == "decode":
        figures |= _replayed(step, job)
    if job.task == "train":
        figures["peak memory beside the weights", "MiB"] = _peak_memory(step, job.device)
    kernels, floor = _profiled(step, job.device)
    return Measured(figures | {_GPU: kernels}, measured.output, floor)


def records(measured: dict[Job, Measured]) -> "list[OverheadResult]":
    """Returns a row for each figure of each task, with a column for each side. A task needs stock's figures."""
    rows: dict[tuple[str, str], dict[str, float]] = {}
    for job, own in measured.items():
        if (stock := measured.get(job._replace(side=Side(STOCK)))) is None:
            continue
        figures = dict(own.figures)
        if whole := figures.get(_GPU) or figures.get(_WALL):
            figures["outside matrix products and attention", "%"] = 100 * (1 - stock.floor / whole)
        size = math.hypot(*stock.output) or 1.0
        figures["difference from stock's output", "%"] = 100 * math.dist(own.output, stock.output) / size
        for (name, unit), figure in figures.items():
            label = f"{' '.join(filter(None, (Path(job.model).name, job.task, job.dtype, job.weights)))}: {name}"
            rows.setdefault((label, unit), {})[str(job.side)] = float(f"{figure:.4g}")
    return [{"name": name, "unit": unit, "values": values} for (name, unit), values in rows.items()]
