"""`fusions`, which makes one call of a model, and says what ran."""

import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import PurePath
from types import CodeType, FrameType
from typing import Any

import torch
from torch.nn import Module

from .. import functional
from . import optimize
from .graph import backends, dynamo_compat, report
from .graph.report import FusionReport
from .patch import norms, swap
from .quantised import layers

_PUBLIC = {
    each.__code__: name for name in functional.__all__ if hasattr(each := getattr(functional, name), "__wrapped__")
}
_UNCOMPILED = "it ran uncompiled, as code does that has a graph break inside a loop, or inside a module that it calls"


class _Frames:
    """Watches the Python functions that start outside our graphs. Nothing else shows what Dynamo has left alone."""

    def __init__(self, modules: list[Module], function: object, is_optimised: bool) -> None:
        self._names = {id(each): name for module in modules for name, each in module.named_modules()}
        self._function, self._is_optimised = getattr(function, "__code__", None), is_optimised
        self._stock_norms: dict[str, Module] = {}
        self.found = FusionReport(Counter(), {}, {}, {})
        self._note_outside_dynamo = torch.compiler.disable(self._note)  # or Dynamo would compile what this calls

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        previous = sys.gettrace()
        sys.settrace(self._started)
        try:
            yield
        finally:
            sys.settrace(previous)
        self.found.skipped.update({place: self._why_stock(norm) for place, norm in self._stock_norms.items()})

    def _started(self, frame: FrameType, event: str, argument: object) -> None:
        code = frame.f_code
        is_resumed = code.co_name.startswith(dynamo_compat.RESUMED)
        if code.co_name == "forward" or is_resumed or code is self._function or code.co_name in _PUBLIC.values():
            self._note_outside_dynamo(frame, is_resumed)

    def _note(self, frame: FrameType, is_resumed: bool) -> None:
        code = frame.f_code
        if report.is_inside_a_graph() or dynamo_compat.is_tracing_now():
            return
        if code in _PUBLIC:
            self.found.fused[_PUBLIC[code]] += 1
        elif is_resumed:
            self.found.breaks.setdefault(*dynamo_compat.graph_break_before(code))
        elif not dynamo_compat.is_made_by_dynamo(code) and not swap.is_our_forward(code):
            module = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
            if isinstance(module, Module) or code is self._function:
                self._ran_uncompiled(code, module if code.co_name == "forward" else None)

    def _ran_uncompiled(self, code: CodeType, module: Any) -> None:  # noqa: ANN401
        source = f"{PurePath(code.co_filename).name}:{code.co_firstlineno}"
        place = f"{name} ({source})" if (name := self._names.get(id(module))) else source
        if module is not None and norms.is_named_like_a_norm(module) and next(module.children(), None) is None:
            self._stock_norms[place] = module
        if not self._is_optimised:
            is_full = dynamo_compat.has_met_recompile_limit(code)
            self.found.breaks[place] = "it ran uncompiled, past Dynamo's recompile limit" if is_full else _UNCOMPILED

    def _why_stock(self, norm: Module) -> str:
        if not self._is_optimised:
            return "it ran uncompiled"
        if swap.state_of(norm) is not None:
            return "this call, or the module as it is now, is not what was probed"
        found = norms.recognise(norm, {})
        return found if isinstance(found, str) else "it was added after xpunorm.optimize was called"


def fusions(model: Callable[..., object], /, *args: object, **kwargs: object) -> FusionReport:
    """Calls `model(*args, **kwargs)` once, and says what ran fused and what did not.

    An optimised model, or a method of one such as `generate`, runs as it is. Anything else runs with
    `backend="xpunorm"`, under the same limits as `torch.compile` has.
    """
    if not callable(model):
        raise TypeError(f"fusions: model must be a torch.nn.Module or a function, got {type(model).__name__}")
    compiled_by, plain = dynamo_compat.backend_of(model), dynamo_compat.uncompiled(model)
    modules = optimize.modules_of(getattr(plain, "__self__", plain)) or []
    is_optimised = any(map(optimize.is_optimised, modules)) and compiled_by is None
    if not is_optimised and compiled_by is not backends.xpunorm:
        model = torch.compile(plain, backend=backends.xpunorm)
    # Asked first, since a package may change its layers when they run.
    of_layers = {name: why for module in modules for name, why in layers.refusals(module).items()}
    frames = _Frames(modules, plain, is_optimised)
    with report.collecting() as reports, frames.watching():
        model(*args, **kwargs)
    found = report.combined([frames.found, *reports])
    linears = {place: why for place, why in found.linears.items() if place.partition(" ")[0] not in of_layers}
    return found._replace(linears=of_layers | linears)
