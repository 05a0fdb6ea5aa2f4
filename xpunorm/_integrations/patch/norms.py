"""Which modules are patched as norms, and their forward."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ... import _compat
from ..._core.layout import inverse, memory_order
from ..._runtime import selection
from . import probe, swap
from .listed import Unrecognised
from .reads import Reader
from .recipe import Norm, Recipe, Situation, apply, operands, situation
from .watches import Reads

_MAX_KNOWN = 256


def is_named_like_a_norm(module: Module) -> bool:
    return "norm" in type(module).__name__.lower()


def is_in_order(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or (
        not tensor.is_nested and memory_order(tensor.shape, tensor.stride()) == list(range(tensor.ndim))
    )


def is_ordinary(tensor: Tensor) -> bool:
    """Whether the tensor is dense or jagged."""
    return tensor.layout == (torch.jagged if tensor.is_nested else torch.strided)


class NormState(NamedTuple):
    recipe: Recipe
    dtypes: dict[Situation, torch.dtype]  # what the module returned. Where there is no entry, its own forward runs
    row: tuple[int, ...] | None  # None: it takes any width
    devices: tuple[str, ...] | None  # the kinds that were probed, if its forward looks at a device
    reads: Reads
    forward: Callable[..., object]
    backend: str | None = None

    @property
    def runs_in_exports(self) -> bool:
        return False

    @property
    def settings(self) -> swap.Settings:
        return {"backend": self.backend}

    def _left_to_compiler(self) -> bool:
        """Whether a compiler is to trace the module's own forward.

        Without gradients its norm is as fast as ours, and a registered op's host time would slow decoding by 40%.
        """
        return torch.compiler.is_compiling() and not torch.is_grad_enabled() and not selection.is_named(self.backend)

    def norm_for(self, module: Module, input: Tensor) -> Norm | None:
        """Returns the norm to run, or None if the call, or the module as it is now, is not what was probed."""
        recipe, row, shape = self.recipe, self.row, tuple(input.shape)
        if self._left_to_compiler() or len(shape) < recipe.dims or not self.reads.hold_for(module):
            return None
        if row is not None and shape[-len(row) :] != row:  # the module broadcasts, or raises
            return None
        weight, bias, eps = found = operands(module, recipe)
        if recipe.weight and (weight is None or getattr(weight, "shape", None) != row):
            return None
        if recipe.bias and (weight is None or getattr(bias, "shape", None) != row or bias.dtype != weight.dtype):  # type: ignore[union-attr]
            return None
        if _compat.is_per_sample_weight(weight) or _compat.is_per_sample_weight(bias):
            return None
        if self.devices is not None and input.device.type not in self.devices:
            return None
        if not (isinstance(eps, (int, float)) or (eps is None and not recipe.center)):
            return None
        dtype = self.dtypes.get(situation(input, weight))
        return None if dtype is None else (recipe, found, dtype, self.backend)

    def run(self, module: Module, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        recipe, input, count = self.recipe, args[0] if args else None, len(args) + len(kwargs)
        if not isinstance(input, Tensor) or not is_ordinary(input):
            return NotImplemented
        by_name = recipe.gate is not None and recipe.gate in kwargs
        gate = kwargs[recipe.gate or ""] if by_name else args[1] if len(args) > 1 else None
        if recipe.gate is None:
            usual = count == 1
        elif gate is None:
            usual = recipe.gate_is_optional and count <= 2 and len(kwargs) == by_name
        else:
            usual = count == 2 and isinstance(gate, Tensor) and is_ordinary(gate) and gate.shape == input.shape
        if not usual or (norm := self.norm_for(module, input)) is None:
            return NotImplemented
        assert gate is None or isinstance(gate, Tensor)
        if recipe.order == "contiguous" or (is_in_order(input) and (gate is None or is_in_order(gate))):
            return apply(norm, input, gate)
        if recipe.order != "kept" or gate is not None or input.is_nested:
            return NotImplemented
        order = memory_order(input.shape, input.stride())
        if order[-recipe.dims :] != list(range(input.ndim - recipe.dims, input.ndim)):
            return NotImplemented
        out = apply(norm, input.permute(order)).permute(inverse(order))
        return out if out.requires_grad else out.detach()  # a view made with gradients off takes no write with them on


def why_parts_differ(module: Module) -> str | None:
    """Returns why the module cannot be one of our norms, from its parts alone."""
    if any(isinstance(each, torch.nn.UninitializedParameter) for each in module.parameters(recurse=False)):
        return "its parameters are not initialised"
    if next(module.children(), None) is not None or next(module.buffers(recurse=False), None) is not None:
        return "it has submodules or buffers"
    shapes = [parameter.shape for parameter in module.parameters(recurse=False)]
    if len(shapes) > 2 or len(set(shapes)) > 1 or any(len(shape) == 0 or shape.numel() < 2 for shape in shapes):
        return "its parameters are not a weight and a bias of one shape"
    return None


Known = dict[object, tuple[Reads, NormState | str]]  # a finding holds for any like module that reads the same


def recognise(module: Module, known: Known) -> NormState | str:
    """Returns the state with which to patch the module, or the reason why it is not a norm that xpunorm has."""
    if reason := swap.obstacle(module) or why_parts_differ(module):
        return reason
    kind = swap.original_class(module)
    parameters = tuple((name, p.shape) for name, p in module.named_parameters(recurse=False))
    key = (kind, kind.forward, parameters, repr(probe.plain_attributes(module)), tuple(probe.device_kinds()))
    if key not in known or not known[key][0].hold_for(module):
        reader = Reader(module, kind)
        try:
            recipe, dtypes, row, devices = probe.recognise(reader, kind)
            reads = reader.reads()
            known[key] = reads, NormState(recipe, dtypes, row, devices, reads.without(recipe.eps), kind.forward)
        except Unrecognised as refusal:
            known[key] = reader.own_reads(), str(refusal)
    return known[key][1]


_known_from_loading: Known = {}


def _loaded(module: Module, settings: swap.Settings) -> NormState | None:
    found = recognise(module, _known_from_loading)
    if isinstance(found, str) or len(_known_from_loading) > _MAX_KNOWN:
        _known_from_loading.clear()  # a failure may be that of a mode that is active only now
    return None if isinstance(found, str) else found._replace(backend=settings.get("backend"))


swap.ROLES["norm"] = _loaded
