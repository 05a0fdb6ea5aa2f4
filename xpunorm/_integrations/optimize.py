"""`optimize` and `unoptimize`."""

import itertools
from typing import Any, TypeVar

import torch
from torch.nn import Module

from .._ops import checks
from .._runtime import selection
from .foreign import is_instance
from .patch import patching, swap
from .quantised import layers
from .replay import trial
from .traced import blocks, decoding

_Model = TypeVar("_Model")
_TRACED_ROLES = (blocks.ROLE, decoding.ROLE)
_MARK = "_xpunorm_optimized"  # an attribute of each module that `optimize` was given


def modules_of(model: Any) -> list[Module] | None:  # noqa: ANN401
    """Returns the module, or those of a pipeline of transformers' or diffusers'. For anything else, None."""
    if isinstance(model, Module):
        return [model]
    if is_instance(model, "transformers.pipelines.base", "Pipeline"):
        return [each for each in (model.model, getattr(model, "assistant_model", None)) if isinstance(each, Module)]
    if is_instance(model, "diffusers.pipelines.pipeline_utils", "DiffusionPipeline"):
        return [each for each in model.components.values() if isinstance(each, Module)]
    return None


def is_optimised(model: Module) -> bool:
    """Whether `optimize` was given this module, one inside it, or one around it that made parts of it traced."""
    return any(_MARK in vars(each) or swap.role_of(each) in _TRACED_ROLES for each in model.modules())


def _checked(op: str, model: object) -> list[Module]:
    if (modules := modules_of(model)) is None:
        wanted = "a torch.nn.Module, or a pipeline of transformers or diffusers"
        raise TypeError(f"{op}: model must be {wanted}, got {type(model).__name__}")
    return modules


def _devices(modules: list[Module]) -> set[torch.device]:
    tensors = (each for module in modules for each in itertools.chain(module.parameters(), module.buffers()))
    return {each.device for each in tensors} or {torch.device("cpu")}


def _check_devices(modules: list[Module], replay: bool | None, backend: str | None) -> None:
    if name := selection.requested(backend):
        selection.check_name(name, "optimize: backend (or XPUNORM_BACKEND)")
    for device in sorted(_devices(modules), key=str):
        is_gpu = device.type not in ("cpu", "meta")  # a model that is elsewhere may yet be moved
        if name and is_gpu and (reason := selection.BACKENDS[name].unavailable(device)):
            raise RuntimeError(f"optimize: the {name} backend cannot run on {device}: {reason}")
        verdict = trial.of_backend_in_use(device, name)
        if name and verdict.kernels:
            raise RuntimeError(f"optimize: the {name} backend failed its trial on {device}: {verdict.kernels}")
        if replay and verdict.replay:
            raise RuntimeError(f"optimize: replay=True, but it is not known to work on {device}: {verdict.replay}")


def optimize(model: _Model, *, replay: bool | None = None, backend: str | None = None) -> _Model:
    """Sets the model up to run on xpunorm, for `generate`, `Trainer` or any other caller. Returns the same model.

    It takes any module, a `PeftModel`, or a pipeline of transformers or diffusers. State dicts, `save_pretrained`,
    copies and pickles are unaffected. With `replay=None`, decoding steps are replayed as a device graph where that is
    known to work. `True` raises where it is not, and `False` never replays.
    """
    modules = _checked("optimize", model)
    checks.choice("optimize", "replay", replay, (None, True, False))
    checks.backend("optimize", backend)
    _check_devices(modules, replay, backend)
    for module in modules:
        _drop_traces(module)
        patching.patch(module, backend=backend)
        layers.take_over(module, backend)
        blocks.take_over(module, backend)
        decoding.take_over(module, backend, replay is not False)
        vars(module)[_MARK] = True
    return model


def _drop_traces(model: Module) -> None:
    for module in model.modules():
        if isinstance(state := swap.state_of(module), (blocks.BlockState, decoding.DecoderState)):
            state.traces.refuse("it is no longer optimised")
        if isinstance(state, decoding.DecoderState):
            state.release()
        if swap.role_of(module) in _TRACED_ROLES:
            swap.restore(module)
        vars(module).pop(_MARK, None)


def unoptimize(model: object) -> None:
    """Undoes `optimize`, and frees the memory of its graphs."""
    for module in (modules := _checked("unoptimize", model)):
        _drop_traces(module)
        layers.hand_back(module)
        patching.unpatch(module)
    for kind in {device.type for device in _devices(modules)} & {"cuda", "xpu"}:
        getattr(torch, kind).empty_cache()  # torch never reuses the memory of a graph that is gone
