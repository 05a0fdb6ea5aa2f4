"""What every backend provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch

from .._spec import Problem

Tensors = list[Any]  # a tensor or None for each of the stage's SLOTS
Run = Callable[[Tensors], None]


class Unsupported(RuntimeError):
    """This backend cannot run this problem. Raised before any launch."""


class Backend(ABC):
    name: str

    @abstractmethod
    def unavailable(self, device: torch.device) -> str | None:
        """Why the backend cannot run on `device`, with the fix; None if it can."""

    @abstractmethod
    def prepare(self, problem: Problem) -> tuple[str, Run]:
        """The kernel's name, and a function that puts `problem.results` into their slots."""
