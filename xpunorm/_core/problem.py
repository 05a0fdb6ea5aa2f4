"""A problem: a spec with the layouts of its tensors, which is all that a backend needs to make a program."""

from dataclasses import dataclass
from typing import Generic

import torch
from typing_extensions import TypeVar

from .layout import Layout, Layouts
from .results import results_of
from .spec import Spec

_Spec_co = TypeVar("_Spec_co", bound=Spec, default=Spec, covariant=True)
_Spec = TypeVar("_Spec", bound=Spec)


@dataclass(frozen=True)
class Problem(Generic[_Spec_co]):
    spec: _Spec_co
    given: dict[str, Layout]
    results: dict[str, Layout]  # those that the program allocates

    @property
    def device(self) -> torch.device:
        return next(iter(self.given.values())).device

    @property
    def stage(self) -> str:
        """The stage of a norm, "forward" or "backward", and for any other op its name."""
        return self.spec.stage


def problem_of(spec: _Spec, given: Layouts) -> Problem[_Spec]:
    """Returns the problem whose results are dense, on the device of the given tensors."""
    device = next(iter(given.values())).device
    results = {name: Layout.dense(*result, device) for name, result in results_of(spec, given).items()}
    return Problem(spec, dict(given), results)
