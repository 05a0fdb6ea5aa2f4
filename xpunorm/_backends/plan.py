"""What a planner returns, and the arithmetic that both planners use."""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

from .._spec import Layout
from .rows import NormTask

Step = TypeVar("Step")


@dataclass(frozen=True)
class Plan(Generic[Step]):
    """Launches, in order, and the temporary tensors that pass between them."""

    steps: list[Step]
    scratch: dict[str, Layout] = field(default_factory=dict)


class BadConfig(ValueError):
    """A launch configuration that this problem or this device rules out."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise BadConfig(message)


def divide_up(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def is_power_of_two(n: int) -> bool:
    return n == next_power_of_two(n)


def backward_blocks(task: NormTask, rows_at_once: int, tiles: int, resident: int) -> int:
    """How many work-groups share the rows, so that about `resident` run in all."""
    return max(1, min(divide_up(task.rows, rows_at_once), resident // (tiles * task.groups)))


def backward_scratch(task: NormTask, blocks: int, tiles: int) -> dict[str, Layout]:
    shapes: dict[str, tuple[int, ...]] = {}
    if task.parameter_grads:
        shapes["partials"] = (len(task.parameter_grads), blocks, task.groups * task.width)
    if tiles > 1:
        shapes["row_sums"] = (task.rows * task.groups, tiles, 2)
    return {slot: Layout.dense(shape, task.real, task.layouts["source"].device) for slot, shape in shapes.items()}
