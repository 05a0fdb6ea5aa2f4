"""Replays the later steps of one call of `generate` without Dynamo's guards.

For a quantised model of 32 layers, those take the host longer than the step takes a fast GPU. They have held for an
earlier step of this call, and since then only the caller's callbacks have run. So it is enough to see that no attribute
anywhere in the model has been set, and that no tensor has moved.
"""

import inspect
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import Module

from ..graph import dynamo_compat
from ..patch import swap
from ..replay.capture import Capture

_DEPTH = 3  # how far the objects that a module holds are followed, as to a dict in its config
_TORCHS = frozenset(vars(Module()))  # where one of these is empty, the forward reads nothing from it
_SKIPPED = {swap.STATE, *(name for name in _TORCHS if "hook" in name)}  # hooks.py looks at the hooks
_ATOMS = (str, int, float, type(None))


class _Attributes:
    """Notices a change to any dict or list that the model's modules hold, such as an adapter's scaling."""

    def __init__(self, model: Module) -> None:
        self._dicts: dict[int, Any] = {}
        self._lists: list[list[object]] = []
        for module in model.modules():
            own = vars(module)
            self._dicts[id(own)] = own
            for name, value in own.items():
                if name not in _SKIPPED and (name not in _TORCHS or value):
                    self._follow(value, _DEPTH)
        self._state = self._now()

    def _follow(self, value: object, depth: int) -> None:
        if isinstance(value, (*_ATOMS, Module, type)) or inspect.isroutine(value) or inspect.ismodule(value):
            return
        if isinstance(value, list):
            self._lists.append(value)
        contents = value if isinstance(value, (dict, list, tuple)) else getattr(value, "__dict__", None) or ()
        if isinstance(contents, dict):
            if id(contents) in self._dicts:
                return
            self._dicts[id(contents)] = contents
        for each in (contents.values() if isinstance(contents, dict) else contents) if depth > 1 else ():
            self._follow(each, depth - 1)

    def _now(self) -> object:
        return dynamo_compat.versions_of(self._dicts.values()), [list(map(id, each)) for each in self._lists]

    def are_unchanged(self) -> bool:
        return self._now() == self._state


class Steady:
    """The graph is launched first, and the model is checked while the device works.

    If it has changed, the step is simply run again. The wasted launch does no harm, since the graph writes only to this
    token's place in the KV buffers, and the memory of all else that it reads is held here.
    """

    def __init__(self, model: Module, capture: Capture, buffers: Sequence[Tensor], facts: object) -> None:
        self._capture, self._facts, self._attributes = capture, facts, _Attributes(model)
        self._held = capture.memory(apart_from=buffers)

    def step(self, facts: object) -> Sequence[object] | None:
        """Returns the step's results, or None if it must go through Dynamo. `facts` is all else that it depends on."""
        if facts != self._facts:
            return None
        self._capture.launch()
        return self._capture.results() if self._attributes.are_unchanged() and self._capture.is_in_place() else None
