"""The workloads of the fused GEMMs: their weights, their calls, and their formulas in torch ops."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import functional
from .._backends.torch.weights import dequantise
from .._core.spec import DequantiseSpec
from .._schema.formats import QUANTISED_WEIGHTS
from .._schema.ops import LINEAR_NORM, NORM_LINEAR
from . import compat
from .steps import EPS, Data

QKV, GLU = "qkv", "glu"
_STORED = {step: getattr(torch, name) for name, step in QUANTISED_WEIGHTS.items()}
_INT4_GROUP = 128
_PARTS = ("data", "scale", "zero_point")


class Form(NamedTuple):
    """A workload's `form` has those of these words that are not empty."""

    layer: str = ""  # QKV or GLU: how the out_features are shared among weights
    weights: str = ""  # how they are quantised

    @classmethod
    def of(cls, text: str) -> "Form":
        words = text.split(", ")
        return cls(*(next((word for word in words if word in known), "") for known in ((QKV, GLU), _STORED)))

    def __str__(self) -> str:
        return ", ".join(filter(None, self))

    def split(self, joined: Tensor, width: int) -> tuple[Tensor, ...]:
        """Splits a layer's joined weight into its weights, along the rows. q has as many rows as the input is wide."""
        if self.layer == QKV:
            return joined[:width], *joined[width:].chunk(2)
        return joined.chunk(2 if self.layer == GLU else 1)


def weights(form: Form, like: Tensor, n: int) -> Data:
    """Makes a layer's weights, joined. `matrix` is the dense one, which any quantised parts stand for."""
    k = like.shape[-1]
    if not form.weights:
        return {"matrix": torch.randn(n, k, dtype=like.dtype, device=like.device) / k**0.5}
    stored, packed = _STORED[form.weights], form.weights == "int4"
    if packed and k % _INT4_GROUP:
        raise ValueError(f"4-bit weights are measured in groups of {_INT4_GROUP}, which does not divide K, {k}")
    groups, spread = (k // _INT4_GROUP, 4) if packed else (1, 64)
    codes = torch.randint(0, 256, (n, k // (1 + packed)), dtype=torch.int16, device=like.device)
    parts = {
        "data": (codes if packed else codes - 128).float().to(stored),
        "scale": ((1 + torch.rand(n, groups, device=like.device)) / (2 * spread * k**0.5)).to(like.dtype),
    }
    if packed:
        parts["zero_point"] = torch.randint(7, 9, (n, groups), dtype=torch.int8, device=like.device)
    named = {"weight0" if name == "data" else f"{name}0": part for name, part in parts.items()}
    return parts | {"matrix": dequantise(DequantiseSpec(like.dtype), named)["out0"]}


def bytes_moved(op: str, form: Form, d: Data) -> int:
    read = [name for name in d if name != "weight" and (name != "matrix" or not form.weights)]
    out = len(d["input"]) * len(d["matrix"]) * d["input"].itemsize // (2 if form.layer == GLU else 1)
    return sum(d[name].nbytes for name in read) + out + (0 if op == NORM_LINEAR else d["residual"].nbytes)


def ours(op: str, form: Form, d: Data, options: dict[str, object]) -> tuple[Tensor, ...]:
    function, x = getattr(functional, op), d["input"]
    if op == LINEAR_NORM:
        return function(x, d["matrix"], d["weight"], eps=EPS, residual=d["residual"], return_residual=True, **options)
    parts = [form.split(d[name], x.shape[1]) for name in (_PARTS if form.weights else ("matrix",)) if name in d]
    each = [functional.QuantizedWeight(*own) for own in zip(*parts, strict=True)] if form.weights else parts[0]
    added = () if op == NORM_LINEAR else (d["residual"],)
    result = function(x, *added, d["weight"], each, eps=EPS, glu="silu" if form.layer == GLU else None, **options)
    outs, *total = result if added else (result,)
    return *((outs,) if form.layer == GLU else outs), *total


def _linears(form: Form, x: Tensor, d: Data) -> tuple[Tensor, ...]:
    return tuple(F.linear(x, each) for each in form.split(d["matrix"], x.shape[1]))


def in_torch_ops(op: str, form: Form, d: Data) -> tuple[Tensor, ...]:
    x = F.linear(d["input"], d["matrix"]) if op == LINEAR_NORM else d["input"]
    x = x if op == NORM_LINEAR else x + d["residual"]
    y = F.rms_norm(x, x.shape[-1:], d["weight"], EPS)
    outs = (y,) if op == LINEAR_NORM else _linears(form, y, d)
    outs = (F.silu(outs[0]) * outs[1],) if form.layer == GLU else outs
    return outs if op == NORM_LINEAR else (*outs, x)


def floor(form: Form, d: Data) -> Callable[[], object]:
    """Returns the call that a GEMM is compared with: one bare F.linear for each dense weight."""
    return lambda: _linears(form, d["input"], d)


def bare_products(form: Form, d: Data) -> dict[str, Callable[[], object]]:
    """Returns other ways to make the products alone, with no norm, add or gate."""
    x, found = d["input"], dict[str, Callable[[], object]]()
    if form.layer:
        found["joined linear"] = lambda: F.linear(x, d["matrix"])
    if form.weights == "int4" and x.is_cuda and x.dtype == torch.bfloat16 and not torch.version.hip:
        tables = torch.stack([d["scale"], (8 - d["zero_point"]) * d["scale"]], -1)
        pairs = zip(form.split(d["data"], x.shape[1]), form.split(tables, x.shape[1]), strict=True)
        products = [compat.int4_product(data, _INT4_GROUP, own.transpose(0, 1).contiguous()) for data, own in pairs]
        found["torch's int4"] = lambda: [product(x) for product in products]
    return found
