"""What a call costs apart from its kernels: host time, memory, and the first call's compilation."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import functional
from . import kitchen, peers, timing, workload
from .workload import EPS, Workload

if TYPE_CHECKING:
    from .._tables.formats import OverheadResult

_SHAPES = 1600


def _record(name: str, unit: str, values: dict[str, float]) -> OverheadResult:
    return {"name": name, "unit": unit, "values": values}


def _norms(
    width: int, device: torch.device, backends: tuple[str, ...]
) -> dict[str, Callable[[Tensor, Tensor], Tensor]]:
    norms: dict[str, Callable[[Tensor, Tensor], Tensor]] = {"torch": lambda x, w: F.rms_norm(x, (width,), w, EPS)}
    norms |= {
        backend: lambda x, w, backend=backend: functional.rms_norm(x, (width,), w, EPS, backend=backend)
        for backend in backends
    }
    if liger := peers.peers(Workload("rms_norm", "forward", "bfloat16", 1, width), device, False).get("liger"):
        norms["liger"] = lambda x, w: liger({"input": x, "weight": w})[0]
    return norms


def _new_row_counts(device: torch.device, backends: tuple[str, ...]) -> Iterator[OverheadResult]:
    """Measures host time where each call has a new shape, and beside that for as many views of one shape."""
    x, w = workload.make_data(Workload("rms_norm", "forward", "bfloat16", 1 + _SHAPES, 64), device)[0].values()
    views = {
        "new": [x[:rows] for rows in range(1, 1 + _SHAPES)],
        "repeated": [x[: _SHAPES // 2] for _ in range(_SHAPES)],
    }

    def next_call(norm: Callable[[Tensor, Tensor], Tensor], inputs: Iterator[Tensor]) -> Tensor:
        return norm(next(inputs), w)

    norms = _norms(64, device, backends)
    calls = {f"{kind} {name}": partial(next_call, norms[name], iter(views[kind])) for kind in views for name in norms}
    times = timing.host_microseconds(calls, device, calls=_SHAPES // timing.HOST_ROUNDS)
    for kind in views:
        yield _record(
            f"host time, eager call at width 64, {kind} row count",
            "us",
            {name: times[f"{kind} {name}"] for name in norms},
        )


def host(device: torch.device, backends: tuple[str, ...]) -> Iterator[OverheadResult]:
    x, w = workload.make_data(Workload("rms_norm", "forward", "bfloat16", 1, 4096), device)[0].values()
    calls: dict[str, timing.Function] = {
        name: partial(norm, x, w) for name, norm in _norms(4096, device, backends).items()
    }
    yield _record("host time, eager call at 1 x 4096, no gradient", "us", timing.host_microseconds(calls, device))

    residual, cos, sin = torch.randn_like(x), *x.new_ones(2, 1, 1, 128)
    heads = (x.view(1, 32, 128), residual[:, :1024].view(1, 8, 128), cos, sin, w[:128], w[128:256])
    fused = {"add_rms_norm": (x, residual, w), "qk_norm_rope": heads}
    for op, tensors in fused.items():
        ours = {backend: partial(getattr(functional, op), *tensors, EPS, backend=backend) for backend in backends}
        times = timing.host_microseconds({"torch": calls["torch"], **ours}, device)
        yield _record(f"host time, {op} of one token, beside torch's rms_norm alone", "us", times)

    yield from _new_row_counts(device, backends)

    x, w = workload.make_data(Workload("rms_norm", "backward", "bfloat16", 2048, 1024), device)[0].values()
    grad = torch.randn_like(x)

    def both(norm: Callable[[Tensor, Tensor], Tensor]) -> object:
        return torch.autograd.grad(norm(x, w), (x, w), grad)

    calls = {name: partial(both, norm) for name, norm in _norms(1024, device, backends).items()}
    times = timing.host_microseconds(calls, device, calls=5 if device.type == "cpu" else 100)
    yield _record("host time, forward and backward at 2048 x 1024", "us", times)


def saved_activations(device: torch.device, backend: str, memory_efficient: bool, layers: int = 4) -> float:
    """Returns how many tensors of the activations' size a stack of norm and linear layers keeps, per layer."""
    x = torch.randn(512, 256, dtype=torch.bfloat16, device=device, requires_grad=True)
    saved: dict[int, int] = {}

    def keep(tensor: Tensor) -> Tensor:
        if tensor.shape[0] == x.shape[0]:
            saved[tensor.untyped_storage().data_ptr()] = tensor.nbytes
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        y = x
        for _ in range(layers):
            weight, matrix = x.new_ones(256).requires_grad_(), x.new_ones(256, 256).requires_grad_()
            y = F.linear(
                functional.rms_norm(y, (256,), weight, memory_efficient=memory_efficient, backend=backend), matrix
            )
    return round(sum(saved.values()) / x.nbytes / layers, 2)


def memory(device: torch.device, backends: tuple[str, ...]) -> Iterator[OverheadResult]:
    for efficient in (False, True):
        values = {backend: saved_activations(device, backend, efficient) for backend in backends}
        yield _record(f"activations kept per norm and linear layer, memory_efficient={efficient}", "tensors", values)


def first_call(device: torch.device, backends: tuple[str, ...]) -> Iterator[OverheadResult]:
    """Times the first call, with its compiling. That means something only as the first thing that a process runs."""
    x, w = workload.make_data(Workload("rms_norm", "forward", "bfloat16", 16, 4096), device)[0].values()
    seconds = {}
    for backend in backends:
        began = time.perf_counter()
        functional.rms_norm(x, (4096,), w, backend=backend)
        getattr(torch, device.type).synchronize(device)
        seconds[backend] = round(time.perf_counter() - began, 2)
    yield _record("first call, with the kernel's compilation", "s", seconds)


SUITES = {"first-call": first_call, "host": host, "memory": memory, "comfy": kitchen.suite}
