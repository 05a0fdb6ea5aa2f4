"""A backend for comfy-kitchen, ComfyUI's library of kernels. Its registry passes every argument by name."""

import importlib
from collections.abc import Callable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .. import _compat, functional
from .._core.rows import MAX_WIDTH

NAME = "xpunorm"
_DEVICES = frozenset({"xpu", "cuda", "cpu"})
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_ROWS = ("x", "xq", "xk", "q", "k", "activation")
_Arguments = Mapping[str, Any]


def _adaln(norm: Callable[..., Tensor], x: Tensor, scale: Tensor, shift: Tensor, eps: float = 1e-6) -> Tensor:
    return norm(x, x.shape[-1:], eps=eps, modulation_scale=scale, modulation_shift=shift)


def _gated_residual(
    activation: Tensor, norm_weight: Tensor, residual: Tensor, gate: Tensor, eps: float = 1e-5
) -> Tensor:
    dtype = torch.promote_types(activation.dtype, torch.promote_types(gate.dtype, residual.dtype))
    steps = {"modulation_scale": gate, "modulation_shift": residual, "modulation_offset": 0.0, "out_dtype": dtype}
    return functional.rms_norm(activation, activation.shape[-1:], norm_weight, eps, **steps)  # type: ignore[arg-type]


def _rope(interleaved: bool, inplace: bool, **given: Any) -> Tensor | tuple[Tensor, ...]:  # noqa: ANN401
    """Runs any of kitchen's sixteen forms of RoPE: on one tensor or two, and with a norm if there is a scale for it."""
    sides, table = [given[name] for name in _ROWS if name in given], given["freqs_cis"]
    weight = given.get("scale", given.get("q_scale"))
    weights = (weight, weight if given.get("k_scale") is None else given["k_scale"])
    # Heads mostly come before tokens in the shape, and after them in memory. The results are then laid out alike.
    swaps = table.ndim == 6 and all(each.ndim == 4 and each.stride(1) < each.stride(2) for each in sides)
    views, table = ([each.transpose(1, 2) for each in sides], table.transpose(1, 2)) if swaps else (sides, table)
    options: dict[str, Any] = {
        "norm": None if weight is None else "head",
        "interleaved": interleaved,
        "inplace": inplace,
    }
    options |= {"eps": given.get("epsilon", 1e-6), "rotary_dim": 2 * table.shape[-3]}
    rotate: Callable[..., tuple[Tensor, ...]] = partial(functional.qk_norm_rope, **options)
    if len(views) == 2 and views[0].shape[:-2] == views[1].shape[:-2]:
        results = rotate(*views, table, None, *weights)
    else:
        results = tuple(rotate(view, None, table, None, each)[0] for view, each in zip(views, weights, strict=False))
    results = tuple(sides) if inplace else tuple(each.transpose(1, 2) if swaps else each for each in results)
    return results if len(sides) == 2 else results[0]


def _broadcasts(shape: torch.Size, whole: torch.Size) -> bool:
    return len(shape) <= len(whole) and all(a in (1, b) for a, b in zip(shape[::-1], whole[::-1], strict=False))


def _fits(rows: Tensor, name: str, other: Tensor, given: _Arguments) -> bool:
    if name == "freqs_cis":
        pairs, odd = divmod(given.get("rot_dim") or rows.shape[-1], 2)
        is_whole = not odd and rows.ndim > 1 and rows.shape[-1] % 2 == 0 and 0 < 2 * pairs <= rows.shape[-1]
        return is_whole and other.shape[-3:] == (pairs, 2, 2) and _broadcasts(other.shape[:-3], rows.shape[:-1])
    if name == "norm_weight" or "freqs_cis" in given:
        return other.shape == rows.shape[-1:]
    return _broadcasts(other.shape, rows.shape)


def _refusal(given: _Arguments) -> str | None:
    """Returns the argument that our functions do not take, if there is one. The registry then asks its next backend."""
    tensors = {name: each for name, each in given.items() if isinstance(each, Tensor)}
    sides = [tensors[name] for name in _ROWS if name in tensors]
    for name, each in tensors.items():
        if each.dtype not in _DTYPES or each.device != sides[0].device or each.device.type not in _DEVICES:
            return name
        if name in _ROWS and not (each.ndim and each.shape[-1] <= MAX_WIDTH):
            return name
    others = (name for name in tensors if name not in _ROWS)
    return next((name for name in others if not all(_fits(rows, name, tensors[name], given) for rows in sides)), None)


def functions() -> dict[str, Callable[..., object]]:
    found: dict[str, Callable[..., object]] = {
        "adaln": partial(_adaln, functional.layer_norm),
        "rms_adaln": partial(_adaln, functional.rms_norm),
        "rms_gated_residual": _gated_residual,
    }
    for stem in ("apply_rope", "apply_rope_split_half", "rms_rope", "rms_rope_split_half"):
        for ending in ("", "1", "_", "1_"):
            found[stem + ending] = partial(_rope, not stem.endswith("half"), ending.endswith("_"))
    return found


def register() -> None:
    """Adds the backend `"xpunorm"` to comfy-kitchen, ahead of its others. Calling it again does no harm."""
    try:
        kitchen, rules = map(importlib.import_module, ("comfy_kitchen", "comfy_kitchen.constraints"))
    except ImportError as error:
        raise ImportError(f"xpunorm.comfy.register needs the package comfy-kitchen: {error}") from None

    def rule(given: _Arguments) -> object:
        name = _refusal(given)
        return rules.ValidationResult(name is None, name, name and "xpunorm takes no such shape, dtype or device")

    served = functions()
    constraints = rules.FunctionConstraints(default_devices=_DEVICES, call_rules=(rule,))
    kitchen.registry.register(NAME, SimpleNamespace(**served), dict.fromkeys(served, constraints))
    kitchen.set_backend_priority([NAME, *(name for name in _compat.kitchen_priority(kitchen) if name != NAME)])
