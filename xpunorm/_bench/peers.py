"""The other implementations that a benchmark runs beside ours, where they are installed."""

import contextlib
import importlib
import types
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from . import compat, gemms
from .steps import EPS, Data, Modulation
from .workload import Op, Workload, in_torch_ops


def _optional(module: str) -> types.ModuleType | None:
    # A peer that is built for another torch or another device fails in ways of its own.
    with contextlib.suppress(Exception):
        return importlib.import_module(module)
    return None


@cache
def _compiled(work: Workload) -> Op:
    # Each shape gets static code of its own, and its backward is run many times.
    compat.allow_repeated_compiled_backwards()
    function = in_torch_ops(work)
    fresh = types.FunctionType(function.__code__.replace(), function.__globals__, closure=function.__closure__)
    compiled = torch.compile(fresh, dynamic=False, fullgraph=True)
    if not isinstance(work.steps, Modulation):
        return compiled
    # torch 2.11 gives a (1, 1, D) operand a gradient of the wrong shape.
    return lambda d: compiled({name: t.view(-1) if t.numel() == work.width else t for name, t in d.items()})


def _liger(work: Workload, device: torch.device) -> Op | None:
    api = _optional("liger_kernel.transformers.functional") if device.type != "cpu" and work.width <= 65536 else None
    if api is None:
        return None

    def own(tensor: Tensor) -> Tensor:
        """Copies a tensor that needs a gradient, since two of Liger's backwards overwrite what they saved."""
        return tensor.clone() if tensor.requires_grad else tensor

    def rope(d: Data) -> tuple[Tensor, ...]:
        """Rotates in place. That keeps the values' size, and comes after the other implementations are checked."""
        q, k = (own(d[name])[None].transpose(1, 2) for name in ("input", "input_k"))
        rotated = api.liger_rope(q, k, d["cos"].transpose(0, 1), d["sin"].transpose(0, 1))
        return tuple(each.transpose(1, 2).squeeze(0) for each in rotated)

    if work.form:
        return rope if work.form.startswith("no norm") else None
    ops: dict[str, Op] = {
        "glu": lambda d: (api.liger_swiglu(own(d["gate"]), own(d["input"])),),
        "rms_norm": lambda d: (api.liger_rms_norm(d["input"], d["weight"], EPS, in_place=False),),
        "layer_norm": lambda d: (api.liger_layer_norm(d["input"], d["weight"], d["bias"], EPS),),
        "add_rms_norm": lambda d: api.liger_fused_add_rms_norm(
            d["input"], d["residual"], d["weight"], EPS, in_place=False
        ),
    }
    return ops.get(work.op)


def _ipex(work: Workload) -> Op | None:
    api = _optional("intel_extension_for_pytorch.llm.functional") if work.stage == "forward" and not work.form else None
    if api is None:
        return None
    ops: dict[str, Op] = {
        "rms_norm": lambda d: (api.rms_norm(d["input"], d["weight"], EPS),),
        "layer_norm": lambda d: (api.fast_layer_norm(d["input"], (work.width,), d["weight"], d["bias"], EPS),),
    }
    return ops.get(work.op)


def _vllm(work: Workload, device: torch.device) -> Op | None:
    if (device.type, work.op, work.stage) != ("xpu", "rms_norm", "forward") or not _optional("vllm_xpu_kernels._C"):
        return None

    def run(d: Data) -> tuple[Tensor, ...]:
        out = torch.empty(d["input"].shape, dtype=work.torch_dtype, device=device)
        torch.ops._C.rms_norm(out, d["input"], d["weight"], EPS)  # noqa: SLF001  (vLLM's namespace)
        return (out,)

    return run


def peers(work: Workload, device: torch.device, with_compile: bool) -> dict[str, Op]:
    found = {
        "torch": in_torch_ops(work),
        "compile": _compiled(work) if with_compile else None,
        "liger": _liger(work, device),
        "ipex": _ipex(work),
        "vllm": _vllm(work, device),
    }
    return {name: op for name, op in found.items() if op is not None}


def floors(work: Workload, data: Data, incoming: list[Tensor]) -> tuple[list[Callable[[], object]], float]:
    """Returns the cheapest things like the op, and what to multiply the best time by to move as many bytes."""
    if work.is_gemm:
        return [gemms.floor(work.gemm, data)], 1.0
    x = data["input"].detach().contiguous()
    if work.stage == "forward":  # the driver's copy and a kernel's: on an H100, each wins at some sizes
        return [x.clone, x.neg], work.bytes_moved / (2 * x.nbytes)
    return [lambda: torch.add(x, incoming[0])], work.bytes_moved / (3 * x.nbytes)
