"""Frozen descriptions of a call: what the user asked for, what that means, and on which tensors."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import torch

Rounding = Literal["once", "llama"]
Activation = Literal["silu", "sigmoid"]
InPlace = bool | Literal["residual"]

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
QUANTISED_MAX = {torch.float8_e4m3fn: 448.0, torch.float8_e5m2: 57344.0, torch.int8: 127.0}
ALIGNMENT = 64  # the most bytes that any kernel needs an address to be a multiple of
MAX_WEIGHTS = 4  # in one launch of a fused GEMM


class NormCall(NamedTuple):
    """The arguments of a public norm function that are not tensors, as given and unchecked."""

    name: str
    normalized_shape: Any  # None: the last dimension
    eps: float | None
    weight_offset: float
    backend: str | None
    rounding: str = "once"
    group_size: int | None = None
    out_dtype: torch.dtype | None = None
    memory_efficient: bool = False
    residual_dtype: torch.dtype | None = None
    return_residual: bool = True
    inplace: bool | str = False
    gate_first: bool = False
    activation: str = "silu"


class GemmCall(NamedTuple):
    """The same for the two GEMM functions."""

    name: str
    eps: float | None
    weight_offset: float
    out_dtype: torch.dtype | None
    fuse: bool | None
    backend: str | None
    alpha: float = 1.0
    beta: float = 1.0
    residual_dtype: torch.dtype | None = None
    return_residual: bool = False


class NormSpec(NamedTuple):
    """A checked norm, with every default resolved."""

    center: bool  # LayerNorm
    dims: int  # how many trailing dimensions make a row
    group_size: int  # 0: the whole row
    eps: float
    weight_offset: float
    out_dtype: torch.dtype
    sum_dtype: torch.dtype | None = None  # what input + input_bias + residual is rounded to
    normalised_dtype: torch.dtype | None = None  # the two roundings of "llama"
    product_dtype: torch.dtype | None = None
    gate_first: bool = False
    silu: bool = False


class GradSpec(NamedTuple):
    """Which gradients a backward gives, by their dtypes."""

    from_output: bool
    grad_input: torch.dtype
    grad_residual: torch.dtype | None = None
    grad_weight: torch.dtype | None = None
    grad_bias: torch.dtype | None = None
    grad_input_bias: torch.dtype | None = None


class GemmSpec(NamedTuple):
    """A checked GEMM with a norm before or after it."""

    eps: float
    weight_offset: float
    out_dtype: torch.dtype
    alpha: float = 1.0
    beta: float = 1.0
    sum_dtype: torch.dtype | None = None  # set where the sum is rounded and kept


class Described(Protocol):
    """A tensor or a `Layout`."""

    @property
    def shape(self) -> Sequence[int]: ...
    @property
    def dtype(self) -> torch.dtype: ...
    @property
    def device(self) -> torch.device: ...


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    misalignment: int = 0  # the address, modulo ALIGNMENT

    @classmethod
    def dense(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> "Layout":
        strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        return cls(tuple(shape), strides, dtype, device)

    def copied(self) -> "Layout":
        return Layout.dense(self.shape, self.dtype, self.device)


def _numbered(name: str) -> tuple[str, ...]:
    return tuple(f"{name}{index}" for index in range(MAX_WEIGHTS))


WEIGHTS, BIASES, OUTS = _numbered("weight"), _numbered("bias"), _numbered("out")
NORM_INPUTS = ("input", "residual", "gate", "weight", "bias", "input_bias", "scale")
NORM_OUTPUTS = ("out", "residual_out", "stats", "row_scale", "amax")
GRAD_INPUTS = ("grad_out", "grad_residual_out", "source", "gate", "weight", "bias", "stats")
GRAD_OUTPUTS = ("grad_input", "grad_residual", "grad_gate", "grad_weight", "grad_bias", "grad_input_bias")
GEMM_INPUTS = ("input", "norm_weight", "residual", *WEIGHTS, *BIASES)
GEMM_OUTPUTS = ("residual_out", "stats", *OUTS)

# A call's tensors travel as one list, in this order, with None for those that are absent.
SLOTS = {
    "forward": NORM_INPUTS + NORM_OUTPUTS,
    "backward": GRAD_INPUTS + GRAD_OUTPUTS,
    "rms_norm_linear": GEMM_INPUTS + GEMM_OUTPUTS,
    "linear_rms_norm": GEMM_INPUTS + GEMM_OUTPUTS,
}

Results = dict[str, tuple[Sequence[int], torch.dtype]]  # slot -> shape and dtype


@dataclass(frozen=True)
class Problem:
    """All that a backend needs to prepare a call."""

    stage: str
    spec: Any  # a NormSpec, or a GemmSpec in the GEMM stages
    device: torch.device
    given: dict[str, Layout]
    results: dict[str, Layout]  # for the backend to allocate
    from_output: bool = False

    @classmethod
    def of(cls, stage: str, spec: Any, given: dict[str, Layout], results: Results, **flags: bool) -> "Problem":
        device = next(iter(given.values())).device
        fresh = {slot: Layout.dense(*made, device) for slot, made in results.items() if slot not in given}
        return cls(stage, spec, device, given, fresh, **flags)


def statistics_dtype(dtypes: Iterable[torch.dtype | None]) -> torch.dtype:
    return torch.float64 if torch.float64 in list(dtypes) else torch.float32


def row_split(spec: NormSpec, shape: Sequence[int]) -> tuple[tuple[int, ...], int, int]:
    """The leading dimensions, the groups in a row, and the elements in a group."""
    leading, size = tuple(shape[: len(shape) - spec.dims]), math.prod(shape[len(shape) - spec.dims :])
    return (leading, size // spec.group_size, spec.group_size) if spec.group_size else (leading, 1, size)
