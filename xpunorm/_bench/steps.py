"""The workloads of the steps around a norm: their tensors as models hold them, and their formulas in torch ops."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

EPS = 1e-6
FP8 = torch.float8_e4m3fn
Data = dict[str, Tensor]
_HEAD_DIM = 128


class Modulation(NamedTuple):
    batches: int = 1
    per_token: bool = False
    dtype: torch.dtype | None = None


class Rope(NamedTuple):
    norm: str | None = "head"
    queries_per_key: int = 1
    interleaved: bool = False
    dtype: torch.dtype | None = None  # the dtype of cos and sin
    spaced: bool = False  # a value per pair, at a stride of 2
    inplace: bool = False


class Blocks(NamedTuple):
    block_size: int
    scale_dtype: torch.dtype


Form = Modulation | Rope | Blocks
FORMS: dict[str, Form] = {
    "modulated per batch": Modulation(batches=2),
    "modulated in float32": Modulation(dtype=torch.float32),
    "modulated per token": Modulation(per_token=True),
    "per head": Rope(queries_per_key=4),
    "no norm": Rope(None, queries_per_key=4),
    "no norm, in place": Rope(None, queries_per_key=4, inplace=True),
    "interleaved": Rope(interleaved=True, dtype=torch.float32),
    "all heads": Rope("all_heads"),
    "all heads, spaced tables": Rope("all_heads", interleaved=True, dtype=torch.float32, spaced=True),
    "FP8 by 128": Blocks(128, torch.float32),
    "MXFP8": Blocks(32, torch.float8_e8m0fnu),
}


def head_dim(width: int) -> int:
    """Returns the size of a head, given a workload's width, which is that of all q's heads together."""
    return width if width % _HEAD_DIM else _HEAD_DIM


def _modulated(form: Modulation, adds: bool, x: Tensor) -> Data:
    x = x.unflatten(0, (form.batches, -1))
    shape = (form.batches, x.shape[1] if form.per_token else 1, 6 * x.shape[2])
    shift, scale, gate, *_ = (torch.randn(shape, dtype=form.dtype or x.dtype, device=x.device) / 4).chunk(6, -1)
    data = {"input": x, "modulation_scale": scale, "modulation_shift": shift}
    return data | ({"residual": torch.randn_like(x), "input_scale": gate} if adds else {})


def _rotated(form: Rope, x: Tensor) -> Data:
    q = x.unflatten(1, (-1, head_dim(x.shape[1])))
    tokens, heads, size = q.shape
    data = {"input": q, "input_k": torch.randn_like(q[:, : max(1, heads // form.queries_per_key)].contiguous())}
    for name, own in (("weight", q), ("weight_k", data["input_k"])) if form.norm else ():
        data[name] = 1 + torch.randn_like(own[0, 0] if form.norm == "head" else own[0].flatten()) / 4
    angles = 7 * torch.rand(tokens, 1, size // 2, device=x.device)
    angles = angles.repeat_interleave(2, -1) if form.interleaved else angles.repeat(1, 1, 2)
    cos, sin = angles.cos().to(form.dtype or x.dtype), angles.sin().to(form.dtype or x.dtype)
    return data | ({"cos": cos[..., 0::2], "sin": sin[..., 1::2]} if form.spaced else {"cos": cos, "sin": sin})


def make_data(op: str, form: Form | None, x: Tensor) -> Data:
    """Makes a workload's tensors, under their names in the table of operands. `x` is (rows, width)."""
    if isinstance(form, Modulation):
        return _modulated(form, op.startswith("add"), x)
    if isinstance(form, Rope):
        return _rotated(form, x)
    if op == "glu":
        return {"input": x, "gate": torch.randn_like(x)}
    vector = "input_scale" if op == "scaled_add" else "weight"
    return {"input": x, "residual": torch.randn_like(x), vector: 1 + torch.randn_like(x[0]) / 4}


def options(form: Form | None) -> dict[str, object]:
    if isinstance(form, Rope):
        return {"norm": form.norm, "interleaved": form.interleaved, "inplace": form.inplace}
    return {"dtype": FP8, **form._asdict()} if isinstance(form, Blocks) else {}


def bytes_moved(op: str, form: Form | None, stage: str, data: Data) -> int:
    """Counts the bytes of each tensor once. The gaps in a spaced table count, since memory delivers them too."""
    size = {name: tensor.nbytes * max(1, tensor.stride(-1)) for name, tensor in data.items()}
    rows = size["input"] + size.get("input_k", 0)
    if isinstance(form, Blocks):
        count, width = data["input"].shape
        scales = count * math.ceil(width / form.block_size) * form.scale_dtype.itemsize
        return sum(size.values()) + rows + count * width + scales
    outputs = rows * (2 if op.startswith("add") else 1)
    if stage == "forward":
        return sum(size.values()) + outputs
    # A gradient that equals the result's is not written, and only what a gradient depends on is read.
    passed_on = {"modulation_shift" if size.get("modulation_shift") == rows else "", "residual" * (op == "scaled_add")}
    written = sum(own for name, own in size.items() if name not in {"cos", "sin", *passed_on})
    unread = {"modulation_shift", "residual" * (op == "scaled_add")}
    unread |= {"input", "input_k"} if isinstance(form, Rope) and not form.norm else set()
    return outputs + written + sum(own for name, own in size.items() if name not in unread)


def _rotate(form: Rope, x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor) -> Tensor:
    y = x.float()
    if weight is not None:
        rows = y if form.norm == "head" else y.flatten(-2)
        y = F.rms_norm(rows, rows.shape[-1:], weight.float(), EPS).view(x.shape)
    a, b = y.unflatten(-1, (-1, 2)).unbind(-1) if form.interleaved else y.chunk(2, -1)
    if form.spaced:
        return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2).to(x.dtype)
    partner = torch.stack([-b, a], -1).flatten(-2) if form.interleaved else torch.cat([-b, a], -1)
    return (y * cos + partner * sin).to(x.dtype)


def _quantise(form: Blocks, y: Tensor) -> tuple[Tensor, ...]:
    blocks = y.unflatten(-1, (-1, form.block_size))
    largest = blocks.abs().amax(-1)
    scale = largest / torch.finfo(FP8).max
    stored = scale
    if form.scale_dtype != torch.float32:
        exponent = scale.log2().ceil()
        scale, stored = exponent.exp2(), (exponent + 127).to(torch.uint8).view(form.scale_dtype)
    return (blocks / scale.unsqueeze(-1)).to(FP8).flatten(-2), stored, largest.amax()


def in_torch_ops(op: str, form: Form | None, d: Data) -> tuple[Tensor, ...]:
    x = d["input"]
    if isinstance(form, Rope):
        return tuple(_rotate(form, d[f"input{k}"], d.get(f"weight{k}"), d["cos"], d["sin"]) for k in ("", "_k"))
    if op == "glu":
        return (F.silu(d["gate"]) * x,)
    if "residual" in d:
        x = (d["residual"] + (d["input_scale"] * x if "input_scale" in d else x)).to(x.dtype)
    if isinstance(form, Blocks):
        return *_quantise(form, F.rms_norm(x.float(), x.shape[-1:], d["weight"].float(), EPS)), x
    if form is None:
        return (x,)
    y = (F.layer_norm(x.float(), x.shape[-1:], eps=EPS) * (1 + d["modulation_scale"]) + d["modulation_shift"]).to(
        x.dtype
    )
    return (y, x) if "residual" in d else (y,)
