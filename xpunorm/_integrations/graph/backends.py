"""The two backends that `torch.compile` finds by entry point, and `fusions`."""

import contextvars
import warnings
from collections.abc import Callable, Mapping

import torch
from torch.fx import GraphModule

from ... import _compat
from ..._runtime import selection
from ..quantised import layers
from . import report
from .report import FusionReport

Run = Callable[..., object]
Options = Mapping[str, object] | None
_reports: contextvars.ContextVar[list[FusionReport] | None] = contextvars.ContextVar("reports", default=None)


def xpunorm(module: GraphModule, inputs: object, *, mode: str | None = None, options: Options = None) -> Run:
    """Rewrites the graph to our ops, and runs it as it is."""
    from . import checkpoints, passes  # here, so that only those who compile wait for the rules to load

    if mode or options:
        warnings.warn('backend="xpunorm" ignores mode and options, which are for "xpunorm_inductor"', stacklevel=2)
    found = passes.rewrite(module)
    checkpoints.restore_random_state(module)

    def run(*arguments: object) -> object:
        if (reports := _reports.get()) is not None:
            reports.append(found)
        return module.forward(*arguments)

    return run


def xpunorm_inductor(module: GraphModule, inputs: object, *, mode: str | None = None, options: Options = None) -> Run:
    """Rewrites the graph to our ops, and has Inductor compile what is left."""
    from . import passes

    inductor = _compat.inductor(mode, options)
    passes.rewrite(module)
    with selection.scope(None):  # nothing guards this graph on `use_backend`, so its ops ask in each call
        return inductor(module, inputs)


def fusions(model: Callable[..., object], /, *args: object, **kwargs: object) -> FusionReport:
    """Calls `model(*args, **kwargs)` once with `backend="xpunorm"`, and says what ran fused and what did not."""
    if not callable(model):
        raise TypeError(f"fusions: model must be a torch.nn.Module or a function, got {type(model).__name__}")
    model = _compat.uncompiled(model)
    # Asked first, since a package may change its layers when they run.
    of_layers = layers.refusals(model) if isinstance(model, torch.nn.Module) else {}
    token = _reports.set(reports := [FusionReport({}, {}, of_layers)])
    try:
        with _compat.with_ample_recompiles():
            torch.compile(model, backend=xpunorm)(*args, **kwargs)
    finally:
        _reports.reset(token)
    return report.combined(reports)
