"""`patch` and `unpatch`."""

from typing import NamedTuple

import torch
from torch.nn import Module

from ... import nn
from ..._ops import checks
from .. import reasons
from . import layers, norms, swap

_OURS = (nn.RMSNorm, nn.LayerNorm, nn.RMSNormLinear, nn.LinearRMSNorm)
_REASONS_SHOWN = 3


class PatchReport(NamedTuple):
    """What `patch` did, by the names that `named_modules` gives. It prints as a summary."""

    replaced: list[str]
    fused: list[str]  # those of `replaced` that also do the residual add before them
    skipped: dict[str, str]  # name -> why

    def __repr__(self) -> str:
        counts = f"{len(self.replaced)} replaced, {len(self.fused)} of them fused with a residual add"
        lines = reasons.lines(self.skipped, repr)
        rest = "\n  (`skipped` has the rest)" if len(lines) > _REASONS_SHOWN else ""
        return f"PatchReport: {counts}, {len(self.skipped)} skipped{''.join(lines[:_REASONS_SHOWN])}{rest}"


def _is_worth_probing(module: Module) -> bool:
    """Whether the module holds only vectors, whatever its name, or else calls itself a norm."""
    if isinstance(module, _OURS) or isinstance(module, torch.nn.modules.lazy.LazyModuleMixin):
        return False
    vectors = [parameter.ndim == 1 for parameter in module.parameters(recurse=False)]
    return norms.is_named_like_a_norm(module) or (
        bool(vectors) and all(vectors) and norms.why_parts_differ(module) is None
    )


def _holds_a_norm(module: Module) -> bool:
    """Whether there is a norm inside the module. The report then speaks of that one, and not of its container."""
    inside = [each for each in module.modules() if each is not module]
    return any(norms.is_named_like_a_norm(each) or swap.role_of(each) == "norm" for each in inside)


def _check_model(op: str, model: object) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"{op}: model must be a torch.nn.Module, got {type(model).__name__}")


def patch(model: Module, *, fuse_residual: bool = True, backend: str | None = None) -> PatchReport:
    """Makes the model's norms run on xpunorm, in place. Parameters, state dicts and hooks stay as they are.

    A norm is recognised by what its own forward computes; anything else is left alone. With
    `fuse_residual`, Llama-style decoder layers also add their residual inside the norm's kernel.
    """
    _check_model("patch", model)
    checks.backend("patch", backend)
    unpatch(model)
    report, refused = PatchReport([], [], {}), []
    known: norms.Known = {}
    for name, module in model.named_modules():
        if not _is_worth_probing(module):
            continue
        found = norms.recognise(module, known)
        if isinstance(found, norms.NormState):
            swap.swap(module, "norm", found._replace(backend=backend))
            report.replaced.append(name)
        elif norms.is_named_like_a_norm(module):
            refused.append((name, module, found))
    report.skipped.update({name: reason for name, module, reason in refused if not _holds_a_norm(module)})
    for name, module in model.named_modules() if fuse_residual else ():
        if state := layers.recognise(module):
            swap.swap(module, "layer", state)
            report.fused.append(f"{name}.{state.children.second_norm}".lstrip("."))
    return report


def unpatch(model: Module) -> None:
    """Undoes `patch`."""
    _check_model("unpatch", model)
    for module in model.modules():
        if swap.role_of(module) in ("norm", "layer"):
            swap.restore(module)
