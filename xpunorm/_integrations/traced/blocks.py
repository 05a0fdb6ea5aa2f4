"""Traces the block that a model repeats: a layer of transformers' while it trains, or any of diffusers' blocks.

One trace serves all the blocks of a class. It lies inside any checkpoint, and inside the hooks of the block itself.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor
from torch.nn import Module, ModuleList
from torch.utils._pytree import tree_leaves

from ... import _compat
from ..._runtime import selection
from ..foreign import is_instance
from ..graph import report
from ..patch import layers, swap
from ..replay import trial
from . import hooks, turns
from .traces import MISSED, Traces

ROLE = "block"
_PLAIN = (Tensor, int, float, str, type(None), torch.dtype)


def _block(forward: Callable[..., object], module: Module, args: tuple[object], kwargs: dict[str, object]) -> object:
    return forward(module, *args, **kwargs)


def _is_transformers_layer(module: Module) -> bool:
    return is_instance(module, "transformers.modeling_layers", "GradientCheckpointingLayer")


class BlockState:
    runs_in_exports = False

    def __init__(self, module: Module, traces: Traces, backend: str | None) -> None:
        self.traces, self.settings = traces, {"backend": backend}
        self.forward: Callable[..., object] = swap.original_class(module).forward
        patched = swap.state_of(module)
        self._patched = patched if isinstance(patched, layers.LayerState) else layers.recognise(module)
        # Prefill is over in one call, which gains less from a trace than making one costs.
        self._only_in_training = _is_transformers_layer(module)

    def run(self, module: Module, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        if torch.compiler.is_compiling():
            return NotImplemented
        is_wanted = not self._only_in_training or (module.training and torch.is_grad_enabled())
        if is_wanted and (result := self._traced(module, args, kwargs)) is not MISSED:
            return result
        return NotImplemented if self._patched is None else self._patched.run(module, args, kwargs)

    def _traced(self, module: Module, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        """The traces keep their order, so that a checkpoint recomputes a call by the one that first made it."""
        if _compat.is_each_op_watched():
            return MISSED
        given = tree_leaves((args, kwargs))
        if given and isinstance(given[0], Tensor):  # the model may have been moved to a GPU since it was optimised
            trial.of_backend_in_use(given[0].device, selection.requested(self.settings["backend"]))
        if hooks.any_inside(module):
            refusal: str | None = hooks.HOOKED
        elif not all(isinstance(each, _PLAIN) for each in given):
            refusal = "it is given a cache, or another object that would need a trace for each block"
        else:
            if (result := self.traces.run(self.forward, module, args, kwargs)) is MISSED and not self.traces.refusal:
                with turns.tracing():
                    result = self.traces.add(self.forward, module, args, kwargs)
            if result is not MISSED:
                return result
            refusal = self.traces.refusal
        report.note_break(type(module).__name__, refusal)
        return MISSED


def _block_classes(module: Module) -> Iterable[str]:
    """Returns the names of the classes that a model of diffusers' repeats."""
    if declared := getattr(type(module), "_repeated_blocks", None):
        return declared
    if not any(each.__module__.startswith("diffusers.models.transformers.") for each in type(module).__mro__):
        return ()
    # Many transformers, such as SD3's, do not declare theirs.
    stacks = (child for name, child in module.named_children() if name.endswith(("blocks", "layers")))
    return [type(block).__name__ for stack in stacks if isinstance(stack, ModuleList) for block in stack]


def _blocks(model: Module) -> Iterator[Module]:
    names = {name for module in model.modules() for name in _block_classes(module)}

    def outermost(module: Module) -> Iterator[Module]:
        if _is_transformers_layer(module) or type(module).__name__ in names:
            yield module
        else:
            for child in module.children():
                yield from outermost(child)

    return outermost(model)


def take_over(model: Module, backend: str | None) -> None:
    shared: dict[type, Traces] = {}
    for module in _blocks(model):
        if not swap.obstacle(module):
            traces = shared.setdefault(swap.original_class(module), Traces(_block, backend))
            state = BlockState(module, traces, backend)
            swap.restore(module)
            swap.swap(module, ROLE, state)


_of_copies: weakref.WeakValueDictionary[object, Traces] = weakref.WeakValueDictionary()


def _loaded(module: Module, settings: swap.Settings) -> BlockState:
    backend, shapes = settings.get("backend"), tuple(each.shape for each in module.parameters())
    traces = _of_copies.setdefault((type(module), backend, shapes), Traces(_block, backend))
    return BlockState(module, traces, backend)


swap.ROLES[ROLE] = _loaded
