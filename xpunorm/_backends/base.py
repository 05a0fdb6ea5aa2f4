"""What every backend provides."""

from abc import ABC, abstractmethod

import torch

from .._core.problem import Problem
from .._core.program import Program


class Backend(ABC):
    name: str

    @abstractmethod
    def unavailable(self, device: torch.device) -> str | None:
        """Returns why the backend cannot run on `device`, with the fix; None if it can."""

    @abstractmethod
    def program(self, problem: Problem) -> Program:
        """Returns the problem's program, with its kernels compiled. Raises Unsupported if this backend has none."""
