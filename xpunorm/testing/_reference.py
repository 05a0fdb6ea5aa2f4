"""Each op's formula in plain torch ops, written apart from the `torch` backend so that it checks that too.

It is evaluated twice: exactly, in float64, and as a user would write it, with the op's roundings. The
second one's error is the yardstick for ours.
"""

from dataclasses import InitVar, dataclass, field

import torch
from torch import Tensor

from .._schema.ops import GEMM_OPS, NORM_OPS
from ._case import Case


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
        (self._gemm if self.case.op in GEMM_OPS else self._norm)()

    def _get(self, slot: str) -> Tensor:
        return self.leaves[slot].to(self.real)

    def _round(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return x if self.exact else x.to(dtype).to(self.real)

    def _output(self, name: str, x: Tensor, dtype: torch.dtype) -> None:
        self.dtypes[name] = dtype
        self.outputs[name] = x if self.exact or dtype.itemsize == 1 else x.to(dtype)

    def _normalise(self, x: Tensor, source: torch.dtype) -> Tensor:
        case, center = self.case, self.case.op in NORM_OPS and NORM_OPS[self.case.op].center
        default = 1e-5 if center else torch.finfo(torch.promote_types(source, torch.float32)).eps
        rows = x.flatten(-case.dims)
        rows = rows.unflatten(-1, (-1, case.options["group_size"])) if case.options.get("group_size") else rows
        shrink = 2.0**-996 if case.values == "huge" and source == torch.float64 else 1.0
        rows = rows * shrink
        rows = rows - rows.mean(-1, keepdim=True) if center else rows
        rstd = (rows.square().mean(-1, keepdim=True) + case.options.get("eps", default) * shrink * shrink).rsqrt()
        self.rstd = (rstd * shrink).expand(rows.shape).reshape(x.shape)
        self.xhat = (rows * rstd).reshape(x.shape)
        return self.xhat

    def _scale(self, y: Tensor, slot: str) -> Tensor:
        if slot in self.leaves:
            weight = self._get(slot) + self.case.options.get("weight_offset", 0)
            y = y * (weight.unsqueeze(1) if slot in self.case.batched else weight)
        self.scaled = y
        return y

    def _sum_dtype(self) -> torch.dtype:
        promoted = torch.promote_types(self.given["input"], self.given.get("residual", self.given["input"]))
        return self.case.options.get("residual_dtype") or promoted

    def _norm(self) -> None:
        options, source = self.case.options, self.given["input"]
        x = self._get("input")
        if self.case.adds or "residual" in self.leaves:
            source = self._sum_dtype()
            # The rounded sum is what is normalised, so the exact evaluation rounds it too.
            wide = torch.float64 if torch.float64 in (source, *self.given.values()) else torch.float32
            rounded = x.detach().to(wide)
            for slot in ("input_bias", "residual"):
                if slot in self.leaves:
                    x, rounded = x + self._get(slot), rounded + self._get(slot).detach().to(wide)
            x = x - x.detach() + rounded.to(source) if self.exact else self._round(x, source)
            if options.get("return_residual", True):
                self._output("residual_out", x, source)
        self.source = x
        if "gate" in self.leaves:
            gate = self._get("gate")
            gate = gate.sigmoid() * (gate if options.get("activation", "silu") == "silu" else 1)
        y = self._normalise(x * gate if options.get("gate_first") else x, source)
        dtype = source
        if options.get("rounding") == "llama":
            dtype = min(source, options.get("out_dtype") or source, key=lambda each: each.itemsize)
            y, dtype = self._round(y, dtype), torch.promote_types(dtype, self.given.get("weight", dtype))
            y = self._round(self._scale(y, "weight"), dtype)
        else:
            y = self._scale(y, "weight")
        y = y + self._get("bias") if "bias" in self.leaves else y
        y = y * gate if "gate" in self.leaves and not options.get("gate_first") else y
        self._output("out", y, options.get("dtype") or options.get("out_dtype") or dtype)

    def _linear(self, x: Tensor, index: int) -> Tensor:
        weight = self.leaves[f"weight{index}"]
        y = (x.to(weight.dtype) @ weight.mT).to(self.real) * self.case.options.get("alpha", 1)
        if (slot := f"bias{index}") in self.leaves:
            y = y + (self._get(slot).unsqueeze(1) if slot in self.case.batched else self._get(slot))
        return self._round(y, self.given["input"])

    def _gemm(self) -> None:
        options, dtype = self.case.options, self.given["input"]
        if self.case.op == "rms_norm_linear":
            self.source = self._get("input")
            y = self._scale(self._normalise(self.source, dtype), "norm_weight")
            y = y if self.exact else y.to(dtype)
            for index in range(len(self.case.outputs)):
                self._output(f"out{index}", self._linear(y, index), options.get("out_dtype") or dtype)
            return
        x, dtype = self._linear(self._get("input"), 0), self._sum_dtype()
        x = x + self._get("residual") * options.get("beta", 1) if "residual" in self.leaves else x
        self.source = x = self._round(x, dtype)
        self._output("out", self._scale(self._normalise(x, dtype), "norm_weight"), options.get("out_dtype") or dtype)
        if options.get("return_residual"):
            self._output("residual_out", x, dtype)

    def gradients(self, incoming: dict[str, Tensor]) -> dict[str, Tensor]:
        """Of each leaf that the used outputs depend on. Also fills `scales`."""
        leaves = {slot: leaf for slot, leaf in self.leaves.items() if leaf.requires_grad}
        outputs = [self.outputs[name] for name in incoming]
        grads = [grad.to(out.device).to(out.dtype) for grad, out in zip(incoming.values(), outputs, strict=True)]
        inner = [self.xhat, self.scaled, self.source]
        *found, at_xhat, at_scaled, at_source = torch.autograd.grad(
            outputs, [*leaves.values(), *inner], grads, allow_unused=True, retain_graph=True
        )
        results = {slot: grad for slot, grad in zip(leaves, found, strict=True) if grad is not None}

        with torch.no_grad():
            zero = torch.zeros_like(self.xhat)
            at_xhat, at_scaled = (zero if grad is None else grad for grad in (at_xhat, at_scaled))
            dx = torch.maximum((at_xhat * self.rstd).abs(), at_source.abs())
            terms = {
                "weight": at_scaled * self.xhat,
                "norm_weight": at_scaled * self.xhat,
                "bias": at_scaled,
                "input_bias": dx,
            }
            self.scales = {slot: grad.abs() for slot, grad in results.items()} | {"input": dx, "residual": dx}
            if self.case.options.get("gate_first"):
                self.scales["gate"] = (at_xhat * self.rstd * self.source).abs()
            for slot in terms.keys() & results.keys():
                shape = results[slot].shape
                self.scales[slot] = (
                    terms[slot].abs().sum_to_size((shape[0], 1, shape[1]) if slot in self.case.batched else shape)
                )
        return results
