"""Finds a model's quantised layers, swaps them, and says which of them cannot take our kernels."""

from torch.nn import Module

from ..patch import swap
from . import bitsandbytes, compressed_tensors
from .state import LinearState

_NOT_OPTIMISED = "it runs on its own package until xpunorm.optimize is called on the model"


def take_over(model: Module, backend: str | None) -> None:
    for module in model.modules():
        if bitsandbytes.is_theirs(module) and not bitsandbytes.obstacle(module):
            role = bitsandbytes.State.role
            swap.swap(module, role, swap.made(role, module, {"backend": backend}))
    compressed_tensors.take_over(model, backend)


def hand_back(model: Module) -> None:
    for module in model.modules():
        if swap.role_of(module) == bitsandbytes.State.role:
            swap.restore(module)
    compressed_tensors.hand_back(model)


def refusals(model: Module) -> dict[str, str]:
    """Returns the name of each quantised layer that does not run on our kernels, and the reason."""
    found, of_the_model = {}, compressed_tensors.obstacle(model)
    for name, module in model.named_modules():
        if isinstance(state := swap.state_of(module), LinearState):
            found[name] = state.refusal
        elif bitsandbytes.is_theirs(module):
            found[name] = bitsandbytes.obstacle(module) or _NOT_OPTIMISED
        elif compressed_tensors.is_theirs(module):
            found[name] = compressed_tensors.refusal(module) or of_the_model or _NOT_OPTIMISED
    return {name: reason for name, reason in found.items() if reason}
