"""Each op's formula in plain torch ops, written apart from the `torch` backend so that it checks that too.

It is evaluated twice: exactly, in float64, and as a user would write it, with the op's roundings. The
second one's error is the yardstick for ours.
"""

from collections.abc import Callable
from dataclasses import InitVar, dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._schema.ops import ADD_NORM_LINEAR, GEMM_OPS, LINEAR, LINEAR_NORM
from . import _quantised, _rotation
from ._case import Case


class _Inner(NamedTuple):
    """One norm's inner values, and the slots whose gradients' tolerances follow from them."""

    input: str
    weight: str
    source: Tensor
    rstd: Tensor
    xhat: Tensor
    scaled: Tensor


_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": torch.sigmoid,
    "silu": lambda x: x.sigmoid() * x,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
}


@dataclass
class Evaluation:
    """The outputs and their dtypes, and what the tolerances of the gradients are scaled by."""

    case: Case
    tensors: InitVar[dict[str, Tensor]]  # not kept, since a view of three rows may hold 4 GiB
    real: torch.dtype
    exact: bool
    outputs: dict[str, Tensor] = field(default_factory=dict)
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)

    def __post_init__(self, tensors: dict[str, Tensor]) -> None:
        self.given = {slot: tensor.dtype for slot, tensor in tensors.items()}
        self.leaves = {
            slot: t.detach().cpu().double() if self.exact else t.detach().clone() for slot, t in tensors.items()
        }
        for slot, leaf in self.leaves.items():
            leaf.requires_grad_(tensors[slot].requires_grad)
        self._inner: list[_Inner] = []
        self._factors: dict[str, Tensor] = {}  # what each broadcast operand is multiplied by
        self._input_scale: Tensor | float = 1
        (self._gemm if self.case.op in GEMM_OPS else self._rotary if self.case.kind.rotary else self._norm)()

    def _get(self, slot: str) -> Tensor:
        return self.leaves[slot].to(self.real)

    def _round(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return x if self.exact else x.to(dtype).to(self.real)

    def _output(self, name: str, x: Tensor, dtype: torch.dtype) -> None:
        self.dtypes[name] = dtype
        self.outputs[name] = x if self.exact or dtype.itemsize == 1 else x.to(dtype)

    def _normalise(self, x: Tensor, source: torch.dtype) -> Tensor:
        case, center = self.case, self.case.kind.center
        if case.kind.elementwise or case.options.get("norm", "head") is None:
            self.rstd, self.xhat = torch.ones_like(x), x
            return x
        default = 1e-5 if center else torch.finfo(torch.promote_types(source, torch.float32)).eps
        rows = x.flatten(-2 if case.options.get("norm") == "all_heads" else -case.dims)
        rows = rows.unflatten(-1, (-1, case.options["group_size"])) if case.options.get("group_size") else rows
        shrink = 2.0**-996 if case.values == "huge" and source == torch.float64 else 1.0
        rows = rows * shrink
        rows = rows - rows.mean(-1, keepdim=True) if center else rows
        rstd = (rows.square().mean(-1, keepdim=True) + case.options.get("eps", default) * shrink * shrink).rsqrt()
        self.rstd = (rstd * shrink).expand(rows.shape).reshape(x.shape)
        self.xhat = (rows * rstd).reshape(x.shape)
        return self.xhat

    def _scale(self, y: Tensor, slot: str, input: str = "input") -> Tensor:
        if slot in self.leaves:
            weight = self._get(slot) + self.case.options.get("weight_offset", 0)
            weight = weight.view(y.shape[-2:]) if self.case.options.get("norm") == "all_heads" else weight
            y = y * (weight.unsqueeze(1) if slot in self.case.batched else weight)
        self._inner.append(_Inner(input, slot, self.source, self.rstd, self.xhat, y))
        return y

    def _sum_dtype(self) -> torch.dtype:
        promoted = torch.promote_types(self.given["input"], self.given.get("residual", self.given["input"]))
        return self.case.options.get("residual_dtype") or promoted

    def _sum(self, dtype: torch.dtype, detached: bool) -> Tensor:
        def get(slot: str, absent: float) -> Tensor | float:
            if slot not in self.leaves:
                return absent
            return (self._get(slot).detach() if detached else self._get(slot)).to(dtype)

        x = torch.as_tensor(get("input", 0) + get("input_bias", 0))
        self._factors["input_scale"] = x
        self._input_scale = get("input_scale", self.case.options.get("input_scale", 1))
        return x * self._input_scale + get("residual", 0)

    def _rounded_sum(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Rounds the residual sum. The rounded sum is what is normalised, so the exact evaluation rounds it too."""
        wide = torch.float64 if torch.float64 in (dtype, *self.given.values()) else torch.float32
        return x - x.detach() + self._sum(wide, detached=True).to(dtype) if self.exact else self._round(x, dtype)

    def _weighted(self, y: Tensor, dtype: torch.dtype, slot: str, input: str = "input") -> tuple[Tensor, torch.dtype]:
        """Applies the weight. Returns the result, and the dtype that it has unless another is asked for."""
        if self.case.options.get("rounding") != "llama" or self.case.options.get("norm", "head") is None:
            return self._scale(y, slot, input), dtype
        dtype = min(dtype, self.case.options.get("out_dtype") or dtype, key=lambda each: each.itemsize)
        y, dtype = self._round(y, dtype), torch.promote_types(dtype, self.given.get(slot, dtype))
        return self._round(self._scale(y, slot, input), dtype), dtype

    def _norm(self) -> None:
        options, source, kind = self.case.options, self.given["input"], self.case.kind
        x = self._get("input")
        if kind.adds or "residual" in self.leaves:
            source, x = self._sum_dtype(), self._sum(self.real, detached=False)
        if not kind.elementwise and (kind.adds or "residual" in self.leaves):
            x = self._rounded_sum(x, source)
            if options.get("return_residual", True):
                self._output("residual_out", x, source)
        self.source = x
        if "gate" in self.leaves:
            gate = _ACTIVATIONS[options.get("activation", "silu")](self._get("gate"))
        y = self._normalise(x * gate if options.get("gate_first") else x, source)
        y, dtype = self._weighted(y, source, "weight")
        y = y + self._get("bias") if "bias" in self.leaves else y
        if "gate" in self.leaves and not options.get("gate_first"):
            y, dtype = y * gate, torch.promote_types(dtype, self.given["gate"]) if kind.elementwise else dtype
        if "modulation_scale" in self.leaves:
            self._factors["modulation_scale"] = y
            y = y * (self._get("modulation_scale") + options.get("modulation_offset", 1))
        y = y + self._get("modulation_shift") if "modulation_shift" in self.leaves else y
        self._output("out", y, options.get("dtype") or options.get("out_dtype") or dtype)

    def _rotary(self) -> None:
        tables = {slot: self._get(slot) for slot in ("cos", "sin") if slot in self.leaves}
        if "positions" in self.leaves:
            positions = self.leaves["positions"].long()
            tables = {slot: table[positions].unsqueeze(positions.ndim) for slot, table in tables.items()}
        for slot, weight, out in (("input", "q_weight", "out"), ("k", "k_weight", "out_k")):
            if slot in self.leaves:
                self.source = self._get(slot)
                y, dtype = self._weighted(
                    self._normalise(self.source, self.given[slot]), self.given[slot], weight, slot
                )
                self._output(out, _rotation.rotate(self.case, y, **tables), self.case.options.get("out_dtype") or dtype)

    def _linear(self, x: Tensor, index: int) -> Tensor:
        weight = self.leaves[f"weight{index}"]
        if how := self.case.weights:
            zero_point, codebook = (self.leaves.get(f"{part}{index}") for part in ("zero_point", "codebook"))
            weight = _quantised.weight_of(how, weight, self.leaves[f"scale{index}"], zero_point, codebook)
            weight = weight.to(x.dtype).to(x.device)
        y = (x.to(weight.dtype) @ weight.mT).to(self.real) * self.case.options.get("alpha", 1)
        if (slot := f"bias{index}") in self.leaves:
            y = y + (self._get(slot).unsqueeze(1) if slot in self.case.batched else self._get(slot))
        return self._round(y, self.given["input"])

    def _gemm(self) -> None:
        options, dtype = self.case.options, self.given["input"]
        if self.case.op != LINEAR_NORM:
            x = self._get("input")
            if adds := self.case.op == ADD_NORM_LINEAR:
                x = self._rounded_sum(self._sum(self.real, detached=False), self._sum_dtype())
            self.source = x
            y = x if self.case.op == LINEAR else self._scale(self._normalise(x, dtype), "norm_weight")
            outs = [self._linear(y if self.exact else y.to(dtype), index) for index in range(len(self.case.outputs))]
            for index, out in enumerate(
                [_ACTIVATIONS[options["glu"]](outs[0]) * outs[1]] if "glu" in options else outs
            ):
                self._output(f"out{index}", out, options.get("out_dtype") or dtype)
            if adds:
                self._output("residual_out", x, self._sum_dtype())
            return
        x, dtype = self._linear(self._get("input"), 0), self._sum_dtype()
        x = x + self._get("residual") * options.get("beta", 1) if "residual" in self.leaves else x
        self.source = x = self._round(x, dtype)
        self._output("out", self._scale(self._normalise(x, dtype), "norm_weight"), options.get("out_dtype") or dtype)
        if options.get("return_residual"):
            self._output("residual_out", x, dtype)

    def gradients(self, incoming: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns the gradient of each leaf that the used outputs depend on. Also fills `scales`."""
        leaves = {slot: leaf for slot, leaf in self.leaves.items() if leaf.requires_grad}
        outputs = [self.outputs[name] for name in incoming]
        grads = [grad.to(out.device).to(out.dtype) for grad, out in zip(incoming.values(), outputs, strict=True)]
        inner = [each for norm in self._inner for each in (norm.xhat, norm.scaled, norm.source)]
        found = torch.autograd.grad(outputs, [*leaves.values(), *inner], grads, allow_unused=True, retain_graph=True)
        results = {slot: grad for slot, grad in zip(leaves, found, strict=False) if grad is not None}
        at_inner = [
            torch.zeros_like(x) if grad is None else grad for x, grad in zip(inner, found[len(leaves) :], strict=True)
        ]
        at_out = dict(zip(incoming, grads, strict=True)).get("out", torch.zeros(())).to(self.real)

        with torch.no_grad():
            self.scales = {slot: grad.abs() for slot, grad in results.items()}
            for at, norm in enumerate(self._inner):
                self._note_scales(norm, at_out, *at_inner[3 * at : 3 * at + 3])
        return results

    def _note_scales(self, norm: _Inner, at_out: Tensor, at_xhat: Tensor, at_scaled: Tensor, at_source: Tensor) -> None:
        """Notes the scale of each gradient. For one that is a sum, that is the sum of its terms' magnitudes."""
        dx = torch.maximum((at_xhat * norm.rstd).abs(), at_source.abs())
        terms = {norm.weight: at_scaled * norm.xhat, "bias": at_scaled, "modulation_shift": at_out}
        terms |= {slot: x * (dx if slot == "input_scale" else at_out) for slot, x in self._factors.items()}
        terms["input_bias"] = dx * self._input_scale
        if self.case.options.get("gate_first"):
            self.scales["gate"] = (at_xhat * norm.rstd * norm.source).abs()
        for slot in terms.keys() & self.scales.keys():
            shape = self.scales[slot].shape
            own = terms[slot].flatten(-2) if self.case.options.get("norm") == "all_heads" else terms[slot]
            self.scales[slot] = own.abs().sum_to_size((shape[0], 1, shape[1]) if slot in self.case.batched else shape)
        self.scales |= {norm.input: terms["input_bias"].abs(), "residual": dx}
