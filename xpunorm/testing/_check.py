"""Runs one case on one backend and device, and holds the result to the contract."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import _dispatch, functional
from .._backends.base import Unsupported
from .._spec import statistics_dtype
from .._tuning.table import GEMM_OPS
from . import _memory, _tolerance
from ._case import Case, SkipCase, arguments, lay_out, make_tensors
from ._reference import Evaluation

# For these, float32 formulas in torch ops overflow or cancel, so their error is no yardstick.
EXTREME_VALUES = ("huge", "some_huge", "large_mean")


def pairs() -> list[tuple[str, str]]:
    """Every (backend, device) that can run here. "cuda" is also ROCm."""
    devices = [kind for kind in ("xpu", "cuda") if getattr(torch, kind).is_available()] + ["cpu"]
    return [(backend, device) for device in devices for backend in _dispatch.available_backends(device)]


@dataclass
class Run:
    outputs: dict[str, Tensor]
    incoming: dict[str, Tensor]
    grads: dict[str, Tensor]


def name_results(case: Case, returned: Any) -> dict[str, Tensor]:
    values = returned if isinstance(returned, tuple) else (returned,)
    if case.op == "rms_norm_linear":
        return {f"out{index}": out for index, out in enumerate(values)}
    names = ("out", "scale", "amax", "residual_out") if case.op.endswith("_quant") else ("out", "residual_out")
    return {name: value for name, value in zip(names, values, strict=False) if value is not None}


def same_bits(a: Tensor, b: Tensor) -> bool:
    as_int = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[a.itemsize]
    return a.dtype == b.dtype and torch.equal(a.detach().view(as_int), b.detach().view(as_int))


def _incoming(case: Case, outputs: dict[str, Tensor], allocate: _memory.Canaries) -> dict[str, Tensor]:
    generator, made = torch.Generator().manual_seed(0), {}
    for name, out in outputs.items():
        if case.grads == "sum":  # what y.sum().backward() sends
            made[name] = out.new_ones(()).expand(out.shape)
        elif case.grads not in ("out", "residual_out") or case.grads == name:
            values = torch.randn(out.shape, generator=generator).to(out.dtype)
            made[name] = lay_out(values, "dense" if case.layout == "far" else case.layout, out.device, allocate)
    return made


def _run(case: Case, backend: str, device: torch.device, out_dtype: torch.dtype, allocate: _memory.Canaries) -> Run:
    tensors = make_tensors(case, device, allocate)
    before = {slot: tensor.detach().clone() for slot, tensor in tensors.items()}
    given = arguments(case, tensors)
    inplace = case.options.get("inplace")
    targets = {"residual_out": tensors["residual"]} if inplace else {}
    if inplace is True:
        targets["out"] = tensors["input"]
    if case.options.get("out"):
        targets["out"] = given["out"] = lay_out(
            torch.full(case.shape, torch.nan, dtype=out_dtype), case.layout, device, allocate
        )
    if "scale" in tensors:
        targets["scale"] = tensors["scale"]

    with _memory.allocating_from(allocate), _dispatch.recording() as calls:
        outputs = name_results(case, getattr(functional, case.op)(**given, backend=backend))
        forwards, incoming, grads = len(calls), {}, {}
        if case.differentiable:
            incoming = _incoming(case, outputs, allocate)
            before |= {f"the gradient of {name}": grad.clone() for name, grad in incoming.items()}
            leaves = {slot: tensor for slot, tensor in tensors.items() if tensor.requires_grad}
            found = torch.autograd.grad(
                [outputs[n] for n in incoming], list(leaves.values()), list(incoming.values()), allow_unused=True
            )
            grads = {slot: grad for slot, grad in zip(leaves, found, strict=True) if grad is not None}
            assert len(calls) > forwards or case.grads == "residual_out", "the backward ran on no backend"

    seen = [prepared.explanation for prepared, _ in calls]
    assert forwards and {each.backend for each in seen} == {backend}, f"{backend} was asked for, and {seen} ran"
    if case.options.get("fuse") and 0 not in (*case.shape, *case.outputs):
        assert "vendor" not in seen[0].kernel, f"fuse=True ran {seen[0].kernel}"
    for slot, tensor in (tensors | {f"the gradient of {name}": grad for name, grad in incoming.items()}).items():
        if slot == "scale" or not any(tensor is target for target in targets.values()):
            assert same_bits(tensor, before[slot]), f"{slot} was changed"
    storages = {tensor.untyped_storage().data_ptr() for tensor in tensors.values() if tensor.numel()}
    for name, out in outputs.items():
        if name in targets:
            assert out is targets[name], f"{name} is not the tensor that was given for it"
        else:
            assert out.is_contiguous() and out.untyped_storage().data_ptr() not in storages, (
                f"{name} aliases an input or is strided"
            )
    return Run(outputs, incoming, grads)


def compare(case: Case, exact: Evaluation, usual: Evaluation, run: Run, real: torch.dtype) -> None:
    assert run.outputs.keys() - {"scale", "amax"} == exact.outputs.keys(), f"the results are {list(run.outputs)}"
    for name, wanted in exact.outputs.items():
        got = run.outputs[name]
        assert got.dtype == exact.dtypes[name], f"{name} is {got.dtype}, not {exact.dtypes[name]}"
        if got.itemsize == 1:
            _tolerance.assert_quantised(
                got, run.outputs["scale"], run.outputs["amax"], wanted, "scale" not in case.operands
            )
            continue
        _tolerance.assert_accurate(name, got, wanted, usual.outputs[name], real, wanted)
        if (
            case.op == "rms_norm"
            and got.itemsize == 2
            and "bias" not in case.operands
            and case.options.get("rounding") != "llama"
        ):
            _tolerance.assert_within_last_place(name, got, wanted)
    if not run.incoming:
        return
    wanted_grads, usual_grads = exact.gradients(run.incoming), usual.gradients(run.incoming)
    # From the output, the normalised value has only the output's precision.
    from_output = case.options.get("memory_efficient") and "gate" not in case.operands and case.values != "dead_weights"
    extra = torch.finfo(exact.dtypes["out"]).eps if from_output else 0.0
    for slot, wanted in wanted_grads.items():
        got = run.grads[slot]
        assert got.dtype == exact.given[slot], f"the gradient of {slot} is {got.dtype}, not {exact.given[slot]}"
        _tolerance.assert_accurate(
            f"the gradient of {slot}", got, wanted, usual_grads[slot], real, exact.scales[slot], extra
        )
    for slot in run.grads.keys() - wanted_grads.keys():
        assert not run.grads[slot].any(), f"{slot} has a gradient, though no used output depends on it"


def references(case: Case, tensors: dict[str, Tensor]) -> tuple[Evaluation, Evaluation, torch.dtype]:
    """The exact evaluation, the usual one, and the statistics dtype."""
    exact = Evaluation(case, tensors, torch.float64, exact=True)
    real = statistics_dtype([exact.given["input"], exact.dtypes.get("residual_out")])
    if case.values in EXTREME_VALUES:
        return exact, Evaluation(case, {slot: t.cpu() for slot, t in tensors.items()}, torch.float64, exact=False), real
    return exact, Evaluation(case, tensors, real, exact=False), real


def applies(case: Case, backend: str) -> bool:
    """The `torch` backend has no fused GEMM, and the range of torch's own ops."""
    return backend != "torch" or not (case.options.get("fuse") or case.values in EXTREME_VALUES)


def check_with(
    case: Case, backend: str, device: torch.device, first: _memory.Canaries, second: _memory.Canaries
) -> None:
    if not applies(case, backend):
        raise SkipCase("the torch backend does not promise this")
    if device.type == "xpu" and case.dtype == torch.float64 and not torch.xpu.get_device_properties(device).has_fp64:
        raise SkipCase("this GPU has no float64")
    exact, usual, real = references(case, make_tensors(case, device, _memory.Canaries()))
    out_dtype = exact.dtypes.get("out", case.dtype)
    try:
        run = _run(case, backend, device, out_dtype, first)
    except Unsupported as refusal:
        if "has no float64" in str(refusal):
            raise SkipCase(str(refusal)) from None
        raise
    compare(case, exact, usual, run, real)
    if backend != "torch":
        again = _run(case, backend, device, out_dtype, second)
        for name, tensor in (run.outputs | (run.grads if case.op not in GEMM_OPS else {})).items():
            assert same_bits(tensor, (again.outputs | again.grads)[name]), f"{name} differs between two runs"


def check(case: Case, backend: str, device: torch.device | str) -> None:
    """Raises AssertionError if the backend breaks the contract, and SkipCase if the case does not apply."""
    check_with(case, backend, _dispatch.indexed(device), _memory.Canaries(), _memory.Canaries())
