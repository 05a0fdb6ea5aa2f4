"""What the backend needs from a way of reaching a device."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from ..._core.direct import Target
from ..._core.errors import OverKernelLimit, Unsupported
from .kernel_call import KernelCall, Variant
from .limits import Limits

Pack = Callable[..., bytes]  # makes the argument struct
Submit = Callable[..., None]  # takes the number of work-groups, and then the values for `Pack`


class Loaded(NamedTuple):
    handle: int
    max_group: int


class Runtime(ABC):
    """One device."""

    limits: Limits

    def __init__(self) -> None:
        self._kernels: dict[tuple[Variant, int], Loaded | str] = {}
        self._lock = threading.Lock()

    def kernel(self, call: KernelCall, queue: int = 0) -> int:
        """Returns a loaded kernel's handle.

        Each is loaded once, and a failure is remembered too, since builds are slow.
        """
        key = (call.variant, queue)
        with self._lock:
            if key not in self._kernels:
                try:
                    self._kernels[key] = self._load(call, queue)
                except Unsupported as refusal:
                    self._kernels[key] = str(refusal)
        if isinstance(found := self._kernels[key], str):
            raise Unsupported(found)
        if found.max_group < call.group_size:
            raise OverKernelLimit(
                f"{call} allows work-groups of {found.max_group}, and needs {call.group_size}", found.max_group
            )
        return found.handle

    @abstractmethod
    def _load(self, call: KernelCall, queue: int) -> Loaded: ...

    @abstractmethod
    def bind(self, call: KernelCall, pack: Pack) -> Submit:
        """Compiles the call's kernel, or raises Unsupported."""

    @abstractmethod
    def target(self, call: KernelCall) -> Target:
        """Returns what the native executor needs in order to launch that call itself."""
