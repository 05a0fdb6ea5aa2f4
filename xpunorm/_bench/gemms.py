"""The workloads of the fused GEMMs: their weights, their calls, and their formulas in torch ops."""

import importlib.util
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import functional
from .._backends.torch.weights import dequantise
from .._core.spec import DequantiseSpec
from .._ops.gemm.weights import Weight
from .._schema.formats import NF4, QUANTISED_WEIGHTS
from .._schema.ops import ADD_NORM_LINEAR, LINEAR, LINEAR_NORM
from . import compat
from .steps import EPS, Data

QKV, GLU = "qkv", "glu"
_STORED = {kind: getattr(torch, name) for kind, name in QUANTISED_WEIGHTS.items()}
_INT4_GROUP, _NF4_GROUP = 128, 64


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
    stored, is_nf4 = _STORED[form.weights], form.weights == NF4
    packed = stored == torch.uint8
    group, spread = (_NF4_GROUP, 1 / 2) if is_nf4 else (_INT4_GROUP, 4) if packed else (k, 64)
    if k % group:
        raise ValueError(f"{form.weights} weights are measured in groups of {group}, which does not divide K, {k}")
    codes = torch.randint(0, 256, (n, k // (1 + packed)), dtype=torch.int16, device=like.device)
    scale = (1 + torch.rand(n, k // group, device=like.device)) / (2 * spread * k**0.5)
    parts = {
        "data": (codes if packed else codes - 128).float().to(stored),
        "scale": scale if is_nf4 else scale.to(like.dtype),
    }
    if is_nf4:  # the values make no difference to the time
        parts["codebook"] = torch.linspace(-1, 1, 16, device=like.device)
    elif packed:
        parts["zero_point"] = torch.randint(7, 9, scale.shape, dtype=torch.int8, device=like.device)
    named = {"weight0" if name == "data" else f"{name}0": part for name, part in parts.items()}
    return parts | {"matrix": dequantise(DequantiseSpec(like.dtype, high_first=is_nf4), named)["out0"]}


def _layer(form: Form, d: Data) -> Sequence[Weight]:
    """Returns the layer's weights, as our functions take them."""
    width = d["input"].shape[1]
    if not form.weights:
        return form.split(d["matrix"], width)
    parts = [form.split(d[name], width) for name in ("data", "scale", "zero_point") if name in d]
    by_codebook: dict[str, Any] = {"codebook": d["codebook"], "high_first": True} if "codebook" in d else {}
    return [functional.QuantizedWeight(*own, **by_codebook) for own in zip(*parts, strict=True)]


def bytes_moved(form: Form, d: Data) -> int:
    read = [name for name in d if name != "weight" and (name != "matrix" or not form.weights)]
    out = len(d["input"]) * len(d["matrix"]) * d["input"].itemsize // (2 if form.layer == GLU else 1)
    return sum(d[name].nbytes for name in read) + out + (d["residual"].nbytes if "residual" in d else 0)


def ours(op: str, form: Form, d: Data, options: dict[str, object]) -> tuple[Tensor, ...]:
    function, x = getattr(functional, op), d["input"]
    if op == LINEAR_NORM:
        return function(x, d["matrix"], d["weight"], eps=EPS, residual=d["residual"], return_residual=True, **options)
    added = (d["residual"],) if op == ADD_NORM_LINEAR else ()
    norm, options = ((), options) if op == LINEAR else ((d["weight"],), options | {"eps": EPS})
    result = function(x, *added, *norm, _layer(form, d), glu="silu" if form.layer == GLU else None, **options)
    outs, *total = result if added else (result,)
    return *((outs,) if form.layer == GLU else outs), *total


def _linears(form: Form, x: Tensor, d: Data) -> tuple[Tensor, ...]:
    return tuple(F.linear(x, each) for each in form.split(d["matrix"], x.shape[1]))


def in_torch_ops(op: str, form: Form, d: Data) -> tuple[Tensor, ...]:
    x = F.linear(d["input"], d["matrix"]) if op == LINEAR_NORM else d["input"]
    x = x + d["residual"] if "residual" in d else x
    y = x if op == LINEAR else F.rms_norm(x, x.shape[-1:], d["weight"], EPS)
    outs = (y,) if op == LINEAR_NORM else _linears(form, y, d)
    outs = (F.silu(outs[0]) * outs[1],) if form.layer == GLU else outs
    return (*outs, x) if "residual" in d else outs


def floor(form: Form, d: Data) -> Callable[[], object]:
    """Returns the call that a GEMM is compared with: one bare F.linear for each dense weight."""
    return lambda: _linears(form, d["input"], d)


def _bitsandbytes_product(weight: Any) -> Callable[[Tensor], Tensor]:  # noqa: ANN401
    """Returns the product by bitsandbytes' own kernel, on the same codes and scales."""
    bitsandbytes, shape = importlib.import_module("bitsandbytes"), (len(weight.data), 2 * weight.data.shape[1])
    state = bitsandbytes.functional.QuantState(
        weight.scale.flatten(), torch.Size(shape), weight.codebook, _NF4_GROUP, "nf4", torch.bfloat16
    )
    return lambda x: bitsandbytes.matmul_4bit(x, weight.data.view(-1, 1), state)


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
    if form.weights == NF4 and importlib.util.find_spec("bitsandbytes"):
        layers = [_bitsandbytes_product(each) for each in _layer(form, d)]
        found["bitsandbytes"] = lambda: [product(x) for product in layers]
    return found
