"""The backend that runs everywhere."""

import contextlib
from typing import Any

import torch

from ..._spec import GRAD_INPUTS, NORM_INPUTS, SLOTS, Problem
from ..base import Backend, Run, Tensors, Unsupported
from . import formulas


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


class TorchBackend(Backend):
    name = "torch"

    def unavailable(self, device: torch.device) -> str | None:
        return None

    def prepare(self, problem: Problem) -> tuple[str, Run]:
        if problem.stage not in ("forward", "backward"):
            raise Unsupported("it has no fused GEMM")
        slots = SLOTS[problem.stage]

        def run(tensors: Tensors) -> None:
            with torch.no_grad(), without_autocast(problem.device):
                if problem.stage == "forward":
                    inputs = tensors[: len(NORM_INPUTS)]
                    values = formulas.forward(problem.spec, *inputs, with_stats="stats" in problem.results)
                else:
                    values = formulas.backward(problem.spec, problem.from_output, *tensors[: len(GRAD_INPUTS)])
                for slot, value in values.items():
                    if layout := problem.results.get(slot):
                        # A sum over one row is a view of its terms, and results must not alias.
                        shared = problem.stage == "backward" and slot != "grad_input"
                        value = value.to(layout.dtype, copy=shared).contiguous()
                        tensors[slots.index(slot)] = value.detach()
                    elif slot in problem.given:
                        tensors[slots.index(slot)].copy_(value)

        return f"torch_{problem.stage}", run


BACKEND = TorchBackend()
