"""bitsandbytes' `Linear4bit`, which `load_in_4bit` makes: NF4 or FP4, with or without double quantisation."""

import math
import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..patch import swap
from .state import LinearState, align

_Theirs = Any  # a layer or a `QuantState` of bitsandbytes, whose types cannot be named without importing it
_SMALLEST_GROUP = 32  # that the fast kernels take


def is_theirs(module: Module) -> bool:
    """Whether it is one of that package's quantised linears, in 4 bits or 8."""
    layers = sys.modules.get("bitsandbytes.nn")
    return layers is not None and isinstance(module, (layers.Linear4bit, layers.Linear8bitLt))


def obstacle(module: _Theirs) -> str | None:
    """Says why the layer cannot be swapped, whatever its weight comes to be."""
    own = sys.modules["bitsandbytes.nn"].Linear4bit
    if not isinstance(module, own):
        return "bitsandbytes' 8-bit layers quantise their activations"
    return swap.obstacle(module) if swap.original_class(module).forward is own.forward else "it has its own forward"


def _refusal(module: _Theirs) -> str | None:
    if (state := getattr(module.weight, "quant_state", None)) is None:
        return "bitsandbytes has not quantised it yet, which it does when the model is moved to a device"
    if getattr(state, "packing_format_for_cpu", False):
        return "bitsandbytes repacked it for this CPU when it first ran; call xpunorm.optimize before that"
    if tuple(state.shape) != (module.out_features, module.in_features):
        return "its weight was quantised in another shape than the layer's"
    if math.gcd(module.in_features, state.blocksize) < _SMALLEST_GROUP:
        return f"its in_features are no multiple of {_SMALLEST_GROUP}"
    return None


def _scale(state: _Theirs) -> Tensor:
    """Returns the scales as (out, groups). bitsandbytes' blocks may run on into the next row, and are then cut up."""
    scale, (n, k) = state.absmax, state.shape
    if state.nested:
        scale = sys.modules["bitsandbytes.functional"].dequantize_blockwise(scale, state.state2) + state.offset
    if (group := math.gcd(k, state.blocksize)) < state.blocksize:
        scale = scale.repeat_interleave(state.blocksize // group)[: n * k // group]
    return scale.view(n, k // group)


class State(LinearState):
    role = "bitsandbytes"

    def __init__(self, module: _Theirs, backend: str | None) -> None:
        super().__init__(module, backend)
        self.refusal = _refusal(module)
        # Unpacked, the scales add an eighth to a layer's memory. Training needs that more than it does the time.
        self._scale = None if self.refusal or module.training else _scale(module.weight.quant_state)
        if not self.refusal:
            align(module.weight)

    def sources_of(self, module: _Theirs) -> list[object]:
        state = getattr(module.weight, "quant_state", None)
        return [] if state is None else [state.absmax]

    def product(self, module: _Theirs, input: Tensor) -> object:
        if self.refusal:
            return NotImplemented
        if not module.compute_type_is_set:
            module.set_compute_type(input)
            module.compute_type_is_set = True
        dtype = module.compute_dtype or input.dtype
        # float32 is transformers' default. Our kernels multiply one row in that anyway, so it need not be cast.
        if dtype == torch.float32 and input.numel() == module.in_features and not input.requires_grad:
            dtype = input.dtype
        codes = module.weight if module.weight.dtype == torch.uint8 else module.weight.view(torch.uint8)
        codes, codebook = codes.view(module.out_features, module.in_features // 2), module.weight.quant_state.code
        scale = _scale(module.weight.quant_state) if self._scale is None else self._scale
        bias = None if module.bias is None else module.bias.to(dtype)
        cast = input if input.dtype == dtype else input.to(dtype)
        return self.linear(cast, (codes, scale, None, codebook, True), bias, input.dtype)


def _train_of(base: type[Module]) -> dict[str, object]:
    def train(self: Module, mode: bool = True) -> Module:
        was_training = self.training
        base.train(self, mode)
        if mode != was_training:
            swap.renew(self)
        return self

    return {"train": train}


swap.add_renewed_role(State.role, State)
swap.MEMBERS[State.role] = _train_of
