"""What the states of all quantised layers share: how they notice that what they have unpacked is out of date."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ... import _compat, functional
from ..patch import swap

_ALIGNMENT = 16  # bytes, which the decoding kernel reads at a time


class LinearState(ABC):
    """A layer's codes are looked up in each call. Only what is costly to make from its small tensors is kept here."""

    runs_in_exports = True  # a packed layer has no forward of its own that could
    role: str
    refusal: str | None  # why the layer does not run on our kernels

    def __init__(self, module: Module, backend: str | None) -> None:
        self.backend = backend
        self.forward: Callable[..., object] = swap.original_class(module).forward
        self._sources = self.sources_of(module)
        self._versions = [_compat.version_of(each) for each in self._sources]

    @property
    def settings(self) -> swap.Settings:
        return {"backend": self.backend}

    @abstractmethod
    def sources_of(self, module: Module) -> list[object]:
        """Returns the objects from which this state would be made now."""

    @abstractmethod
    def product(self, module: Module, input: Tensor) -> object:
        """Returns the layer's result, or NotImplemented if its own forward is to run."""

    def _holds_for(self, module: Module) -> bool:
        sources = self.sources_of(module)
        if len(sources) != len(self._sources):
            return False
        for at, source in enumerate(sources):
            if source is not self._sources[at]:
                return False
        # Dynamo cannot read a version. `load_state_dict`, which is what writes to these, renews the state itself.
        return torch.compiler.is_compiling() or self._versions == [_compat.version_of(each) for each in sources]

    def run(self, module: Module, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        if len(args) + len(kwargs) != 1 or not isinstance(input := [*args, *kwargs.values()][0], Tensor):
            return NotImplemented
        state = self if self._holds_for(module) else _renewed(module)
        return state.product(module, input)

    def linear(
        self, input: Tensor, parts: tuple[Any, ...], bias: Tensor | None, out_dtype: torch.dtype | None = None
    ) -> object:
        """Multiplies by the `QuantizedWeight` that has those five parts."""
        if not torch.compiler.is_dynamo_compiling():
            weight = functional.QuantizedWeight(*parts)
            return functional.linear(input, weight, bias, out_dtype=out_dtype, backend=self.backend)
        # Dynamo takes a registered op whole. It would spend a tenth of a second in the function's checks.
        data, scale, zero_point, codebook, high_first = parts
        return torch.ops.xpunorm.linear.quantized(
            input, [data], [bias], scale=[scale], zero_point=[zero_point], codebook=[codebook],
            high_first=[high_first], out_dtype=out_dtype, backend=self.backend,
        )[0]  # fmt: skip


@_compat.never_traced
def _renewed(module: Module) -> LinearState:
    swap.renew(module)
    return vars(module)[swap.STATE]


def align(codes: Tensor) -> None:
    """Moves codes that our kernels could not read. On a CPU they lie in the checkpoint's file, at any address."""
    if codes.data_ptr() % _ALIGNMENT:
        codes.data = codes.data.clone()


def frozen(tensor: Tensor) -> Tensor:
    """Returns a part of a weight without its need for a gradient, which a loader may have turned on for all floats."""
    return tensor.detach() if tensor.requires_grad else tensor
