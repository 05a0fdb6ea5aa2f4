"""What the SYCL backend needs from the host code that loads an image and submits it to a `sycl::queue`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from ctypes import c_void_p, cast
from typing import Any, NamedTuple

from ...._core.direct import DpctlSubmit, OwnSubmit


class Device(NamedTuple):
    """What a queue's device says of itself."""

    name: str
    platform: str
    driver: str
    compute_units: int
    max_group: int
    local_memory: int
    sub_groups: tuple[int, ...]
    float64: bool
    has_matrix_engine: bool | None  # None: this launcher cannot ask


class LoadedKernel(NamedTuple):
    address: int  # of a `sycl::kernel`, which is never destroyed
    max_group: int
    sub_group: int | None  # None: this launcher could not ask


class Launcher(ABC):
    """Every queue here is the address of a `sycl::queue`, which is what torch gives for a stream."""

    name: str  # as `doctor` shows it
    # Takes the queue, the kernel, the argument block and its size, the work-groups, their size, and whether to wait.
    # Returns None, or a message.
    submit: Callable[[int, int, bytes, int, int, int, bool], bytes | None]

    @abstractmethod
    def cpu_queue(self) -> int | None:
        """Returns a new in-order queue on Intel's CPU device, if there is one."""

    @abstractmethod
    def describe(self, queue: int) -> Device: ...

    @abstractmethod
    def load(self, queue: int, image: bytes, entry: str) -> LoadedKernel:
        """Builds an image, once for each context and device, with indirect access on. Raises Unsupported."""

    @abstractmethod
    def native_submit(self) -> OwnSubmit | DpctlSubmit:
        """Returns the C functions with which the native executor does what `submit` does."""


def address_of(function: Any) -> int:  # noqa: ANN401
    """Returns the address of a function of `ctypes`."""
    return cast(function, c_void_p).value or 0
