"""All that a backend needs in order to make a program for a call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from .layout import Layout, Layouts
from .spec import GemmSpec, NormSpec

Results = dict[str, tuple[Sequence[int], torch.dtype]]  # the shape and the dtype of each


@dataclass(frozen=True)
class _Tensors:
    given: dict[str, Layout]
    results: dict[str, Layout]  # for the program to allocate

    @property
    def device(self) -> torch.device:
        return next(iter(self.given.values())).device


@dataclass(frozen=True)
class NormProblem(_Tensors):
    spec: NormSpec
    stage: str = "forward"
    from_output: bool = False  # backward: `source` is the forward's output


@dataclass(frozen=True)
class GemmProblem(_Tensors):
    spec: GemmSpec

    @property
    def stage(self) -> str:
        return self.spec.op


@dataclass(frozen=True)
class WeightProblem(_Tensors):
    """Dequantising one weight."""

    spec: torch.dtype  # of the result
    stage: str = "dequantise"


Problem = NormProblem | GemmProblem | WeightProblem


def to_allocate(given: Layouts, results: Mapping[str, tuple[Sequence[int], torch.dtype]]) -> dict[str, Layout]:
    """The layouts of the results that the caller did not supply."""
    device = next(iter(given.values())).device
    return {name: Layout.dense(*made, device) for name, made in results.items() if name not in given}
