"""What the backend needs from a way of reaching a device."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from ..base import Unsupported
from .limits import Limits
from .step import Step

Submit = Callable[[bytes], None]  # launches with this argument struct


class GroupTooLarge(Unsupported):
    """The compiled kernel allows smaller work-groups than the device does."""

    def __init__(self, step: Step, most: int) -> None:
        super().__init__(f"{step} allows work-groups of {most}, and needs {step.group_size}")
        self.most = most


class Runtime(ABC):
    """One device."""

    limits: Limits

    def __init__(self) -> None:
        self._kernels: dict[tuple[Any, ...], Any] = {}
        self._lock = threading.Lock()

    def kernel(self, step: Step, *scope: Any) -> Any:
        """`_load(step, *scope)`, done once. A failure is remembered too, since a build takes a while."""
        key = (*step.variant, *scope)
        with self._lock:
            if key not in self._kernels:
                try:
                    self._kernels[key] = self._load(step, *scope)
                except Unsupported as refusal:
                    self._kernels[key] = str(refusal)
        if isinstance(found := self._kernels[key], str):
            raise Unsupported(found)
        return found

    @abstractmethod
    def _load(self, step: Step, *scope: Any) -> Any: ...

    @abstractmethod
    def bind(self, step: Step) -> Submit:
        """Compiles the step's kernel, or raises Unsupported."""
