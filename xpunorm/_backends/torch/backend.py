"""The backend that runs everywhere."""

import contextlib

import torch

from ..._core.errors import Unsupported
from ..._core.layout import Tensors
from ..._core.problem import Problem
from ..._core.program import Compute, Copy, Explanation, Program, Ref, refs
from ..._core.spec import DequantiseSpec, NormSpec
from ..._schema.operands import DESTINATIONS
from ..base import Backend
from . import formulas, weights


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def _forward(tensors: Tensors, spec: NormSpec, dtypes: dict[str, torch.dtype]) -> Tensors:
    with torch.no_grad(), without_autocast(tensors["input"].device):
        values = formulas.forward(spec, tensors, with_stats="stats" in dtypes)
        return {name: values[name].to(dtype).contiguous().detach() for name, dtype in dtypes.items()}


def _backward(tensors: Tensors, spec: NormSpec, dtypes: dict[str, torch.dtype]) -> Tensors:
    with torch.no_grad(), without_autocast(tensors["grad_out"].device):
        values = formulas.backward(spec, tensors)
        # A sum over one row is a view of its terms, and results must not alias.
        return {
            name: values[name].to(dtype, copy=name != "grad_input" or not spec.normalise).contiguous().detach()
            for name, dtype in dtypes.items()
        }


def _dequantise(tensors: Tensors, spec: DequantiseSpec) -> Tensors:
    with torch.no_grad():
        return weights.dequantise(spec, tensors)


class TorchBackend(Backend):
    name = "torch"

    def unavailable(self, device: torch.device) -> str | None:
        return None

    def program(self, problem: Problem) -> Program:
        if isinstance(problem.spec, DequantiseSpec):
            compute = Compute(_dequantise, (problem.spec,), refs(*problem.given), refs(*problem.results))
            return Program(problem, Explanation(self.name, "torch_dequantise", ""), (compute,))
        if not isinstance(problem.spec, NormSpec):
            raise Unsupported("it has no fused GEMM")
        written = {name: Ref(f"{name}_value") for name in DESTINATIONS if name in problem.given}
        operands = refs(*(name for name in problem.given if name not in written))
        results = refs(*problem.results) | written
        dtypes = {name: (problem.given | problem.results)[name].dtype for name in results}
        compute = Compute(
            _forward if problem.stage == "forward" else _backward, (problem.spec, dtypes), operands, results
        )
        copies = (Copy(Ref(name), value) for name, value in written.items())
        return Program(problem, Explanation(self.name, f"torch_{problem.stage}", ""), (compute, *copies))


BACKEND = TorchBackend()
