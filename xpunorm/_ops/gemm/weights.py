"""The kinds of weight that a GEMM takes: a tensor, a `QuantizedWeight`, and tensor subclasses."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _compat
from ..._runtime import shortcuts

_Torchao = Any  # its types cannot be named without importing it
_WEIGHT_ONLY = ("Int8Tensor", "Float8Tensor", "Int4PlainInt32Tensor")


@shortcuts.allow_in_keys
class QuantizedWeight(NamedTuple):
    """The weight `(data - zero_point) * scale`, or `codebook[data] * scale`. It has no gradient.

    `data` is one of these, and `scale` and `zero_point` are (out, groups), with any strides:

    - (out, in) int8 or float8_e4m3fn, with a default zero point of 0.
    - (out, in / 4) int32, with four unsigned 8-bit values to a word, the first lowest, and a default zero point of 128.
    - (out, in / 2) uint8, with two unsigned 4-bit values to a byte, and a default zero point of 8. The first is in the
      low half, unless `high_first`. These may index a `codebook` of 16 floating-point values, with no zero point.
    """

    data: Tensor
    scale: Tensor
    zero_point: Tensor | None = None
    codebook: Tensor | None = None
    high_first: bool = False


Weight = Tensor | QuantizedWeight


def high_first_bits(op: str, weights: Sequence[object]) -> int:
    """Returns the `high_first` of a `GemmSpec` that has those weights."""
    bits = 0
    for index, weight in enumerate(weights):
        if isinstance(weight, QuantizedWeight):
            if not isinstance(weight.high_first, bool):
                raise TypeError(f"{op}: high_first must be True or False, got {type(weight.high_first).__name__}")
            bits += 2**index if weight.high_first else 0
    return bits


def has_own_linear(weight: object) -> bool:
    """Whether it is a tensor subclass that our ops know nothing of."""
    kind = type(weight)
    return isinstance(weight, Tensor) and kind not in _compat.TORCHS_OWN_TENSORS and kind.__name__ != "DTensor"


def is_torchaos(weight: object) -> bool:
    """Whether it is of one of torchao's quantised types."""
    return type(weight).__name__ in _WEIGHT_ONLY and type(weight).__module__.startswith("torchao.")


def has_no_backward(weight: object) -> bool:
    """Whether it is torchao's 4-bit type, whose product has no derivative in torch."""
    return type(weight).__name__ == "Int4PlainInt32Tensor"


def taken_apart(weight: _Torchao) -> Weight:
    """Returns views of what a weight-only tensor of torchao's holds. Any other weight comes back as it is."""
    does_more = any(getattr(weight, name, None) is not None for name in ("act_quant_kwargs", "act_pre_scale"))
    if not is_torchaos(weight) or weight.ndim != 2 or does_more:
        return weight
    data, scale, zero_point = weight.qdata, weight.scale, getattr(weight, "zero_point", None)
    if has_no_backward(weight):  # on an XPU its words are our bytes, in order; an NPU packs in its own way
        usable = data.device.type != "npu" and data.is_contiguous() and data.shape[0] == weight.shape[0]
        return QuantizedWeight(data.view(torch.uint8), scale.t(), weight.zero_point.t()) if usable else weight
    if data.dtype not in (torch.int8, torch.float8_e4m3fn) or scale.ndim != 2 or scale.shape[0] not in (1, len(data)):
        return weight
    if scale.shape[0] != len(data):
        scale = scale.expand(len(data), -1)
        zero_point = None if zero_point is None else zero_point.expand(len(data), -1)
    return QuantizedWeight(data, scale, zero_point)
