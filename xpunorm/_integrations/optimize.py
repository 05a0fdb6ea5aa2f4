"""`optimize` and `unoptimize`."""

from typing import TypeVar

from torch.nn import Module

from .._ops import checks
from .patch import patching
from .quantised import layers

_Model = TypeVar("_Model", bound=Module)


def optimize(model: _Model, *, replay: bool | None = None, backend: str | None = None) -> _Model:
    """Makes the model's norms and quantised linears run on xpunorm, in place, and returns it.

    Call it before the model first runs, since compressed-tensors then decompresses its weights. State dicts,
    `save_pretrained`, copies and pickles are unaffected. No call is replayed as a graph, so `replay=True` raises.
    """
    patching.check_model("optimize", model)
    checks.choice("optimize", "replay", replay, (None, True, False))
    checks.backend("optimize", backend)
    if replay:
        raise RuntimeError("optimize: replay=True needs a device on which replay is known to work, and there is none")
    patching.patch(model, backend=backend)
    layers.take_over(model, backend)
    return model


def unoptimize(model: Module) -> None:
    """Undoes `optimize`."""
    patching.check_model("unoptimize", model)
    layers.hand_back(model)
    patching.unpatch(model)
