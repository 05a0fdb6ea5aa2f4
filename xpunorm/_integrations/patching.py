"""`patch` and `unpatch`."""

from typing import Any, NamedTuple

import torch

from .. import _dispatch, nn
from . import layers, patched_norm, probe, swap
from .recipe import Recipe

_OURS = (nn.RMSNorm, nn.LayerNorm, nn.RMSNormLinear, nn.LinearRMSNorm)


class PatchReport(NamedTuple):
    """Module names, as `named_modules` gives them."""

    replaced: list[str]
    fused: list[str]  # those of `replaced` that also do the residual add before them
    skipped: dict[str, str]  # name -> why


def _is_named_like_a_norm(module: torch.nn.Module) -> bool:
    return "norm" in type(module).__name__.lower()


def _wrong_build(module: torch.nn.Module) -> str | None:
    """Why the module cannot be one of our norms, from its parts alone."""
    shapes = [parameter.shape for parameter in module.parameters(recurse=False)]
    if any(isinstance(each, torch.nn.UninitializedParameter) for each in module.parameters(recurse=False)):
        return "its parameters are not initialised"
    if next(module.children(), None) is not None or next(module.buffers(recurse=False), None) is not None:
        return "it has submodules or buffers"
    if len(shapes) > 2 or len(set(shapes)) > 1 or any(len(shape) == 0 or shape.numel() < 2 for shape in shapes):
        return "its parameters are not a weight and a bias of one shape"
    return None


def _is_worth_probing(module: torch.nn.Module) -> bool:
    """Any module that holds only vectors, whatever its name, and any that calls itself a norm."""
    if isinstance(module, _OURS) or isinstance(module, torch.nn.modules.lazy.LazyModuleMixin):
        return False
    vectors = [parameter.ndim == 1 for parameter in module.parameters(recurse=False)]
    return _is_named_like_a_norm(module) or (bool(vectors) and all(vectors) and _wrong_build(module) is None)


def _recipe(module: torch.nn.Module, known: dict[Any, Recipe | str]) -> Recipe | str:
    """Or why there is none."""
    if reason := swap.obstacle(module) or _wrong_build(module):
        return reason
    kind = swap.original_class(module)
    parameters = tuple((name, p.shape, p.dtype) for name, p in module.named_parameters(recurse=False))
    # Anything else that it holds, such as a function or a config, must be the same object.
    plain = dict(probe.plain_attributes(module))
    skip = {*plain, *vars(torch.nn.Module()), "forward"}
    others = tuple((name, id(value)) for name, value in vars(module).items() if name not in skip and name[0] != "_")
    key = (kind, parameters, tuple(plain.items()), others)
    if key not in known:
        try:
            known[key] = probe.recognise(module, kind)
        except probe.Unrecognised as reason:
            known[key] = str(reason)
    return known[key]


def _check_model(name: str, model: Any) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"{name}: model must be a torch.nn.Module, got {type(model).__name__}")


def patch(model: torch.nn.Module, *, fuse_residual: bool = True, backend: str | None = None) -> PatchReport:
    """Makes the model's norms run on xpunorm, in place. Parameters, state dicts and hooks stay as they are.

    A norm is recognised by what its own forward computes; anything else is left alone. With
    `fuse_residual`, Llama-style decoder layers also add their residual inside the norm's kernel.
    """
    _check_model("patch", model)
    if backend is not None:
        _dispatch.check_name(backend, "patch: backend")
    unpatch(model)
    report = PatchReport([], [], {})
    known: dict[Any, Recipe | str] = {}
    for name, module in model.named_modules():
        if not _is_worth_probing(module):
            continue
        found = _recipe(module, known)
        if isinstance(found, Recipe):
            swap.swap(
                module,
                patched_norm.make_forward,
                patched_norm.NormState(found._replace(dtypes=()), dict(found.dtypes), backend),
            )
            report.replaced.append(name)
        elif _is_named_like_a_norm(module):
            report.skipped[name] = found
    for name, module in model.named_modules() if fuse_residual else ():
        if state := layers.recognise(module):
            swap.swap(module, layers.make_forward, state)
            report.fused.append(f"{name}.{state.second_norm}".lstrip("."))
    return report


def unpatch(model: torch.nn.Module) -> None:
    """Undoes `patch`."""
    _check_model("unpatch", model)
    for module in model.modules():
        swap.restore(module)
