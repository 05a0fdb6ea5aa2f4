"""One call to check, and the tensors for it."""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypedDict

import torch
from torch import Tensor

from .._core.dtypes import dtype_name
from .._schema.operands import NORM_INPUTS, Extent
from .._schema.ops import ADD_NORM_LINEAR, GEMM_OPS, LABELS, LINEAR, LINEAR_NORM, NORM_OPS, NormOp
from ..functional import QuantizedWeight
from ._quantised import Quantisation, quantised_parts

Allocate = Callable[..., Tensor]
_MAX_POSITION = 11
_GIVEN_SCALES = {torch.int8: 0.02, torch.float8_e4m3fn: 0.008, torch.float8_e5m2: 6e-5}


class SkipCase(Exception):
    """The device cannot hold the case's tensors."""


class Options(TypedDict, total=False):
    """A function's keywords. `out` stands for a tensor to write to."""

    eps: float
    weight_offset: float
    rounding: str
    group_size: int
    out_dtype: torch.dtype
    dtype: torch.dtype
    residual_dtype: torch.dtype
    return_residual: bool
    inplace: bool | str
    out: bool
    memory_efficient: bool
    gate_first: bool
    activation: str
    fuse: bool
    glu: str
    alpha: float
    beta: float
    modulation_offset: float
    input_scale: float
    block_size: int
    scale_dtype: torch.dtype
    norm: str | None
    interleaved: bool
    rotary_dim: int


@dataclass(frozen=True)
class Case:
    """One call to check. Take these from `cases()`; only `name` and `op` are public."""

    op: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    operands: dict[str, torch.dtype | None] = field(default_factory=dict)  # optional tensors; None: `dtype`
    options: Options = field(default_factory=Options)
    layout: str = "dense"
    values: str = "normal"
    # Or none, input (no parameter's), tables (theirs too), sum, or the name of the only result that is used.
    grads: str = "all"
    dims: int = 1
    outputs: tuple[int, ...] = ()  # a GEMM's out_features, one for each weight
    batched: tuple[str, ...] = ()  # a GEMM's tensors that differ from batch to batch
    # The shape of an operand that broadcasts, aligned at the right: "x" for each of the input's sizes, or "1".
    # A table's leaves out its width, and a weight with "xx" has a row for each head.
    masks: dict[str, str] = field(default_factory=dict)
    k_heads: int = 0  # 0: as many as q has
    tables: str = "elements"  # or pairs, spaced_pairs; without sin they are matrices
    weights: Quantisation | None = None  # how a GEMM's weights are quantised

    @property
    def name(self) -> str:
        def short(value: object) -> str:
            return dtype_name(value) if isinstance(value, torch.dtype) else str(value)

        words = [self.op, "x".join(map(str, self.shape)), *(f"n{n}" for n in self.outputs), short(self.dtype)]
        words += [slot if dtype is None else f"{slot}:{short(dtype)}" for slot, dtype in self.operands.items()]
        words += [f"{option}={short(value)}" for option, value in self.options.items()]
        usual = {"layout": "dense", "values": "normal", "grads": "all", "dims": 1, "k_heads": 0, "tables": "elements"}
        words += [f"{name}={getattr(self, name)}" for name, value in usual.items() if getattr(self, name) != value]
        words += [":".join(map(short, self.weights.words))] if self.weights else []
        words += [f"{slot}@{mask}" for slot, mask in self.masks.items()]
        return "-".join(words + [f"batched:{slot}" for slot in self.batched])

    @property
    def differentiable(self) -> bool:
        writes = self.options.get("inplace") or self.options.get("out")
        return not (self.grads == "none" or writes or self.quantised)

    @property
    def has_float64(self) -> bool:
        """Whether any of its tensors is float64."""
        return torch.float64 in (self.dtype, *self.operands.values(), *self.options.values(), *(self.weights or ()))

    @property
    def quantised(self) -> bool:
        return self.kind.quantised

    @property
    def kind(self) -> NormOp:
        return NORM_OPS.get(self.op, NormOp())


def _strides(shape: tuple[int, ...], layout: str) -> tuple[list[int], int]:
    """Returns the strides, and the storage offset."""
    order = list(range(len(shape)))  # slowest first
    if layout == "heads" and len(shape) >= 3:  # as (batch, heads, tokens, width) views are
        order[-3], order[-2] = order[-2], order[-3]
    if layout == "transposed" or (layout == "shuffled" and len(shape) >= 2):
        order = order[::-1] if layout == "transposed" else [*order[-2::-1], order[-1]]
    strides, step = [0] * len(shape), 2 if layout == "spaced" else 1
    for dim in reversed(order):
        strides[dim] = step
        step *= max(shape[dim], 1)
        if layout == "padded" and dim == len(shape) - 1:
            step += 32
        if layout == "odd_pitch" and dim == len(shape) - 1:
            step += 3
        if layout == "sliced" and dim == 1:  # as q is, of a fused QKV
            step *= 2
    if layout == "far" and len(shape) > 1:
        strides[0] = 2**30
    if layout == "expanded" and len(shape) > 1:
        strides[0] = 0
    return strides, int(layout == "offset")


def lay_out(values: Tensor, layout: str, device: torch.device, allocate: Allocate) -> Tensor:
    strides, offset = _strides(tuple(values.shape), layout)
    size = offset + 1 + sum(step * (count - 1) for step, count in zip(strides, values.shape, strict=True))
    try:
        # Filling a far layout would touch gigabytes.
        storage = (torch.empty if layout == "far" else allocate)(
            (size if values.numel() else offset,), dtype=values.dtype, device=device
        )
    except RuntimeError as error:
        if layout != "far":
            raise
        raise SkipCase(f"{device} cannot allocate {size} elements") from error
    tensor = storage.as_strided(values.shape, strides, storage.storage_offset() + offset)
    rows = slice(0, 1) if layout == "expanded" and values.ndim > 1 else ...
    tensor[rows] = values[rows].to(device)
    return tensor.detach()


def _input_values(case: Case, normal: Callable[..., Tensor]) -> Tensor:
    x = normal(*case.shape) + 0.25
    rows = torch.arange(math.prod(case.shape[:-1])).view(*case.shape[:-1], 1)
    if case.values == "huge":
        return x * (2e29 if case.dtype != torch.float64 else 1e300)
    if case.values == "some_huge":
        return x * torch.where(rows % 3 == 1, 1e20, 1.0)
    if case.values == "large_mean":
        return x + 1e5
    if case.values == "largest":  # as an MLP's inner rows, which no norm has tamed
        x[..., 1::7] = x[..., 1::7].sign() * torch.finfo(torch.float16).max
        return x
    if case.values == "outliers":  # as a language model's residual stream: rows up to 26,000, and tiny ones
        x[..., 0] = 200
        return x * torch.tensor([130.0, 1.0, 1e-4])[rows % 3]
    return x * (1 + rows % 3)


def _masked(shape: tuple[int, ...], mask: str) -> tuple[int, ...]:
    return tuple(
        size if letter == "x" else 1 for size, letter in zip(shape[len(shape) - len(mask) :], mask, strict=True)
    )


def _rotary_shapes(case: Case) -> dict[str, tuple[int, ...]]:
    *tokens, heads, size = case.shape
    rotated = case.options.get("rotary_dim", size)
    width = (
        (rotated // 2, 2, 2) if "sin" not in case.operands else (rotated // (1 if case.tables == "elements" else 2),)
    )
    leading = (
        (_MAX_POSITION,) if "positions" in case.operands else _masked(case.shape[:-1], case.masks.get("cos", "x1"))
    )
    shapes = {"k": (*tokens, case.k_heads or heads, size), "positions": tuple(tokens)}
    for slot, count in (("q_weight", heads), ("k_weight", case.k_heads or heads)):
        of_head = (count, size) if case.masks.get(slot) == "xx" else (size,)
        shapes[slot] = (count * size,) if case.options.get("norm") == "all_heads" else of_head
    return shapes | dict.fromkeys(("cos", "sin"), (*leading, *width))


def _shapes(case: Case) -> dict[str, tuple[int, ...]]:
    if case.kind.rotary:
        return _rotary_shapes(case)
    if case.op not in GEMM_OPS:
        row = case.shape[len(case.shape) - case.dims :]
        shapes = {name: row if each.extent is Extent.COLUMN else case.shape for name, each in NORM_INPUTS.items()}
        return shapes | {name: _masked(case.shape, mask) for name, mask in case.masks.items()}
    n, k = case.outputs[0], case.shape[-1]
    width = n if case.op == LINEAR_NORM else k
    shapes = {"norm_weight": (width,), "residual": (*case.shape[:-1], width)}
    for index, n in enumerate(case.outputs):
        shapes |= {f"weight{index}": (n, k), f"bias{index}": (n,)}
    return {slot: (case.shape[0], *shape) if slot in case.batched else shape for slot, shape in shapes.items()}


def make_tensors(case: Case, device: torch.device, allocate: Allocate) -> dict[str, Tensor]:
    """Makes a case's tensors, of ordinary size and with weights that are not all ones, so that a wrong kernel fails."""
    generator = torch.Generator().manual_seed(zlib.crc32(case.name.encode()))

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    shapes, values = _shapes(case), {"input": _input_values(case, normal).to(case.dtype)}
    for slot, dtype in ({f"weight{index}": None for index in range(len(case.outputs))} | case.operands).items():
        if slot == "scale":  # small enough that the largest values saturate
            value = torch.tensor([_GIVEN_SCALES[case.options["dtype"]]])
        elif slot == "positions":
            value = torch.randint(_MAX_POSITION, shapes[slot], generator=generator)
        elif slot.endswith("weight"):
            magnitude = (0.5 + normal(*shapes[slot]).abs()) * (8 if case.values == "outliers" else 1)
            value = magnitude * (normal(*shapes[slot]) + 1).sign() - case.options.get("weight_offset", 0)
            if case.values == "dead_weights":
                value.view(-1)[:3] = torch.tensor([0.0, 1e-7, -1e-20]) - case.options.get("weight_offset", 0)
        elif slot.startswith("weight"):
            value = normal(*shapes[slot]) / max(case.shape[-1], 1) ** 0.5 / (8 if case.values == "largest" else 1)
        else:
            value = normal(*shapes[slot]) * (0.3 if "bias" in slot else 1)
        values[slot] = value.to(dtype or case.dtype)
    if case.weights:
        for index in range(len(case.outputs)):
            parts = quantised_parts(values[f"weight{index}"], case.weights, generator)
            values |= {f"{part}{index}": tensor for part, tensor in parts.items()}

    tensors = {}
    for slot, value in values.items():
        strided = value.ndim > 1 or case.layout in ("spaced", "offset")
        layout = case.layout if strided and (slot == "input" or case.layout not in ("far", "expanded")) else "dense"
        if is_table := slot in ("cos", "sin"):
            layout = "spaced" if case.tables == "spaced_pairs" else layout
        is_part = case.weights and slot[-1].isdigit() and not slot.startswith("bias")
        if is_part and case.weights and case.weights.transposed and not slot.startswith("weight"):
            layout = "transposed"
        tensors[slot] = lay_out(value, layout, device, allocate)
        trained = case.grads == "tables" if is_table else case.grads != "input" or slot == "input"
        if case.differentiable and trained and not is_part and value.is_floating_point():
            tensors[slot].requires_grad_()
    return tensors


def _quantised_weight(tensors: dict[str, Tensor], at: int, how: Quantisation) -> QuantizedWeight:
    zero_point, codebook = (tensors.get(f"{part}{at}") for part in ("zero_point", "codebook"))
    return QuantizedWeight(tensors[f"weight{at}"], tensors[f"scale{at}"], zero_point, codebook, how.high_first)


def arguments(case: Case, tensors: dict[str, Tensor]) -> dict[str, object]:
    """Returns the keyword arguments with which to call `getattr(xpunorm, case.op)`."""
    made: dict[str, object] = {slot: t for slot, t in tensors.items() if not slot[-1].isdigit()}
    made |= {option: value for option, value in case.options.items() if option != "out"}
    if case.op in NORM_OPS and NORM_OPS[case.op].takes_shape:
        made["normalized_shape"] = case.shape[len(case.shape) - case.dims :]
    if case.kind.rotary:
        made = {"k": None, "sin": None} | made
    made[LABELS.get(case.op, {}).get("input", "input")] = made.pop("input")
    if case.kind.adds or case.op == ADD_NORM_LINEAR:
        made.setdefault("residual", None)
    if case.op in GEMM_OPS:
        made |= {} if case.op == LINEAR else {"norm_weight": made.get("norm_weight")}
        for name in ("weight", "bias"):
            several: list[object] = [tensors.get(f"{name}{index}") for index in range(len(case.outputs))]
            if case.weights and name == "weight":
                several = [_quantised_weight(tensors, at, case.weights) for at in range(len(several))]
            made[name] = several if len(several) > 1 else several[0]
    return made
