"""A launch in the terms of C, so that the native executor can make it without Python."""

from collections.abc import Callable
from typing import NamedTuple, NoReturn


class CudaTarget(NamedTuple):
    """What a launch through NVIDIA's driver needs. All but the last two fields are addresses."""

    launch: int  # cuLaunchKernel
    get_context: int
    push_context: int
    pop_context: int
    context: int
    function: int
    shared_bytes: int
    parameters: tuple[int, ...]  # where each begins in the block


class OwnSubmit(NamedTuple):
    submit: int  # the address of our launcher's xpunorm_submit


class DpctlSubmit(NamedTuple):
    """What a launch through dpctl's C library needs. All but the last two fields are addresses of its functions."""

    create_argument: int
    delete_argument: int
    submit: int
    wait: int
    delete_event: int
    argument_kind: int
    refusal: bytes  # the message for a launch that fails, since dpctl gives none


class QueueTarget(NamedTuple):
    through: OwnSubmit | DpctlSubmit
    wait: bool
    kernel_for: Callable[[int], int]  # from a queue's address to a kernel's


class Target(NamedTuple):
    on: CudaTarget | QueueTarget
    group_size: int
    stream: Callable[[], int]  # returns the current stream
    fail: Callable[..., NoReturn]  # takes the driver's status, or the launcher's message


class Field(NamedTuple):
    offset: int
    code: str  # a format character of Python's `struct`
    value: object  # an `Address`, a formula or a number


class Direct(NamedTuple):
    target: Target
    size: int  # of the argument block, which is zero but for the fields
    fields: tuple[Field, ...]
