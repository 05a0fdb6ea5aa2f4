"""The two ways to call a case: the function, and the registered op."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .. import functional
from .._schema.ops import ADD_NORM_LINEAR, LINEAR, NORM_LINEAR, NORM_OPS
from ._case import Case

Returned = Tensor | Sequence[Any]


def by_function(case: Case, given: Mapping[str, object]) -> Returned:
    return getattr(functional, case.op)(**given)


def _rotated(packet: Callable[..., object], given: dict[str, object]) -> Returned:
    overload = "single" if given["k"] is None else "default"
    if not given.pop("inplace", False):
        return getattr(packet, overload)(**given)
    getattr(torch.ops.xpunorm.qk_norm_rope_, overload)(**given)
    return [_tensor(given[name]) for name in ("q", "k") if given[name] is not None]


def _linears(case: Case, given: dict[str, Any]) -> Returned:
    packet = getattr(torch.ops.xpunorm, case.op)
    if not case.weights:
        return (packet.list if len(case.outputs) > 1 else packet.default)(**given)
    given |= {name: [given[name]] for name in ("weight", "bias") if len(case.outputs) == 1}
    parts = dict(zip(functional.QuantizedWeight._fields, map(list, zip(*given["weight"], strict=True)), strict=True))
    return packet.quantized(**given | {"weight": parts.pop("data")}, **parts)


def by_op(case: Case, given: Mapping[str, object]) -> Returned:
    """Calls the case through `torch.ops.xpunorm`, and returns what the function would. Call it inside `tracing`."""
    given, packet = dict(given), getattr(torch.ops.xpunorm, case.op)
    if case.op in (LINEAR, NORM_LINEAR, ADD_NORM_LINEAR):
        return _linears(case, given)
    if case.op not in NORM_OPS:
        return (packet.residual if given.pop("return_residual", False) else packet.default)(**given)
    if NORM_OPS[case.op].quantised:
        data, scale, amax, residual_out = packet(**given)
        assert "scale" not in case.operands or torch.equal(scale, _tensor(given["scale"])), "scale is not the one given"
        return data, _tensor(given.get("scale", scale)), amax, residual_out if "residual" in case.operands else None
    if case.kind.rotary:
        return _rotated(packet, given)
    overload = "scalar" if isinstance(given.get("input_scale"), float) else "default"
    if NORM_OPS[case.op].adds and ("out" in given or given.get("return_residual") is False):
        return by_function(case, given)  # no public op has these forms, but the function still takes the traced one
    if "out" in given:
        packet.out(**given)
        return _tensor(given["out"])
    if not (inplace := given.pop("inplace", False)):
        return getattr(packet, overload)(**given)
    if inplace == "residual":
        return getattr(torch.ops.xpunorm, f"{case.op}_residual_")(**given), _tensor(given["residual"])
    getattr(torch.ops.xpunorm, f"{case.op}_")(**given)
    return _tensor(given["input"]), _tensor(given["residual"])


def _tensor(value: object) -> Tensor:
    assert isinstance(value, Tensor)
    return value


class _Tracer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: list[str] = []

    def __torch_dispatch__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if str(func).startswith("xpunorm.traced_"):
            self.seen.append(str(func))
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def tracing() -> Iterator[list[str]]:
    """Looks on as a tracer does, so that calls take the traced route. Yields the list of our ops that it sees."""
    with (tracer := _Tracer()):
        yield tracer.seen
