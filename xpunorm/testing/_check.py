"""Runs one case on one backend and device, and holds the result to the contract."""

import contextlib
from dataclasses import dataclass

import torch
from torch import Tensor

from .._core.dtypes import statistics_dtype
from .._core.errors import NoFloat64
from .._runtime import observe, selection
from .._schema.ops import ADD_NORM_LINEAR, GEMM_OPS, LINEAR, NORM_LINEAR
from . import _memory, _routes, _tolerance
from ._case import Allocate, Case, SkipCase, arguments, lay_out, make_tensors
from ._reference import Evaluation

# For these, float32 formulas in torch ops overflow or cancel, so their error is no yardstick.
EXTREME_VALUES = ("huge", "some_huge", "large_mean")


def pairs() -> list[tuple[str, str]]:
    """Returns every (backend, device) that can run here. "cuda" is also ROCm."""
    devices = [kind for kind in ("xpu", "cuda") if getattr(torch, kind).is_available()] + ["cpu"]
    return [(backend, device) for device in devices for backend in selection.available_backends(device)]


@dataclass
class Run:
    outputs: dict[str, Tensor]
    incoming: dict[str, Tensor]
    grads: dict[str, Tensor]


def name_results(case: Case, returned: _routes.Returned) -> dict[str, Tensor]:
    values = (returned,) if isinstance(returned, Tensor) else returned
    names = ["out", "scale", "amax", "residual_out"] if case.quantised else ["out", "residual_out"]
    if case.kind.rotary:
        names = ["out", "out_k"]
    if case.op in (LINEAR, NORM_LINEAR):
        names = [f"out{index}" for index in range(len(values))]
    if case.op == ADD_NORM_LINEAR:
        values = (*(values[:1] if isinstance(values[0], Tensor) else values[0]), values[-1])
        names = [*(f"out{index}" for index in range(len(values) - 1)), "residual_out"]
    return {name: value for name, value in zip(names, values, strict=False) if value is not None}


def same_bits(a: Tensor, b: Tensor) -> bool:
    as_int = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[a.itemsize]
    return a.dtype == b.dtype and torch.equal(a.detach().view(as_int), b.detach().view(as_int))


def _incoming(case: Case, outputs: dict[str, Tensor], allocate: Allocate) -> dict[str, Tensor]:
    generator, made = torch.Generator().manual_seed(0), {}
    for name, out in outputs.items():
        if case.grads == "sum":  # what y.sum().backward() sends
            made[name] = out.new_ones(()).expand(out.shape)
        elif case.grads not in ("out", "residual_out", "out_k") or case.grads == name:
            values = torch.randn(out.shape, generator=generator).to(out.dtype)
            made[name] = lay_out(values, "dense" if case.layout == "far" else case.layout, out.device, allocate)
    return made


@dataclass(frozen=True)
class Way:
    """How a case is run."""

    name: str
    memory: _memory.Canaries | None = None  # None: torch's own allocation, as users get it
    registered: bool = False
    watched: bool = True  # a watcher sees which programs run, but keeps a shortcut from running wholly in C


def _has_unlike_sides(case: Case) -> bool:
    weights = [(case.operands.get(slot, "absent"), case.masks.get(slot)) for slot in ("q_weight", "k_weight")]
    return weights[0] != weights[1] or case.operands.get("k") is not None or 0 in case.shape


def _passes_gradients_on(case: Case) -> bool:
    """Whether its backward is that of a plain sum or a plain product, which needs no kernel of ours."""
    if case.op == LINEAR:
        return not (case.weights or "glu" in case.options)
    if "input_scale" in case.operands or "input_scale" in case.options:
        return False
    return case.grads == "residual_out" or (case.op == "scaled_add" and "input_bias" not in case.operands)


def _assert_ran_as_asked(case: Case, backend: str, calls: list[observe.Call], forwards: int) -> None:
    """Checks the programs that ran, of which the first `forwards` were the forward's."""
    seen = [each.explanation for each in calls]
    assert forwards and {each.backend for each in seen} == {backend}, f"{backend} was asked for, and {seen} ran"
    assert forwards == 1 or not case.kind.rotary or _has_unlike_sides(case), f"q and k took {forwards} launches"
    if case.differentiable and not _passes_gradients_on(case):
        assert len(calls) > forwards, "the backward ran on no backend"
    if case.options.get("fuse") and 0 not in (*case.shape, *case.outputs):
        assert calls[0].program.fused, f"fuse=True ran {seen[0].kernel}"


def _run(case: Case, backend: str, device: torch.device, out_dtype: torch.dtype, way: Way) -> Run:
    allocate = way.memory or torch.empty
    tensors = make_tensors(case, device, allocate)
    before = {slot: tensor.detach().clone() for slot, tensor in tensors.items()}
    given = arguments(case, tensors)
    inplace = case.options.get("inplace")
    replaced = {"residual_out": "residual", "out_k": "k"} if inplace else {}
    targets = {name: tensors[slot] for name, slot in replaced.items() if slot in tensors}
    if inplace is True:
        targets["out"] = tensors["input"]
    if case.options.get("out"):
        targets["out"] = given["out"] = lay_out(
            torch.full(case.shape, torch.nan, dtype=out_dtype), case.layout, device, allocate
        )
    if "scale" in tensors:
        targets["scale"] = tensors["scale"]

    with contextlib.ExitStack() as stack:
        calls = stack.enter_context(observe.recording()) if way.watched else []
        if way.memory:
            stack.enter_context(_memory.allocating_from(way.memory))
        ops = stack.enter_context(_routes.tracing()) if way.registered else []
        call = _routes.by_op if way.registered else _routes.by_function
        outputs = name_results(case, call(case, given | {"backend": backend}))
        forwards, incoming, grads = len(calls), {}, {}
        if case.differentiable:
            incoming = _incoming(case, outputs, allocate)
            before |= {f"the gradient of {name}": grad.clone() for name, grad in incoming.items()}
            leaves = {slot: tensor for slot, tensor in tensors.items() if tensor.requires_grad}
            found = torch.autograd.grad(
                [outputs[n] for n in incoming], list(leaves.values()), list(incoming.values()), allow_unused=True
            )
            grads = {slot: grad for slot, grad in zip(leaves, found, strict=True) if grad is not None}

    if way.watched:
        _assert_ran_as_asked(case, backend, calls, forwards)
        assert not way.registered or len(ops) == len(calls), f"{len(calls)} programs ran, from the registered ops {ops}"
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
    return Run(
        {name: out.detach() for name, out in outputs.items()}, incoming, grads
    )  # detached, so that the inputs can be freed


def compare(case: Case, exact: Evaluation, usual: Evaluation, run: Run, real: torch.dtype) -> None:
    assert run.outputs.keys() - {"scale", "amax"} == exact.outputs.keys(), f"the results are {list(run.outputs)}"
    for name, wanted in exact.outputs.items():
        got = run.outputs[name]
        assert got.dtype == exact.dtypes[name], f"{name} is {got.dtype}, not {exact.dtypes[name]}"
        if got.itemsize == 1:
            _tolerance.assert_quantised(got, run.outputs["scale"], run.outputs["amax"], wanted, case)
            continue
        _tolerance.assert_accurate(name, got, wanted, usual.outputs[name], real, wanted)
        if (
            case.op == "rms_norm"
            and got.itemsize == 2
            and not {"bias", "modulation_shift"} & case.operands.keys()
            and case.options.get("rounding") != "llama"
        ):
            _tolerance.assert_within_last_place(name, got, wanted)
    if not run.incoming:
        return
    wanted_grads, usual_grads = exact.gradients(run.incoming), usual.gradients(run.incoming)
    # From the output, the normalised value has only the output's precision.
    kept_anyway = {"gate", "modulation_scale", "modulation_shift"} & case.operands.keys()
    from_output = case.options.get("memory_efficient") and not kept_anyway and case.values != "dead_weights"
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
    """Returns the exact evaluation, the usual one, and the statistics dtype."""
    exact = Evaluation(case, tensors, torch.float64, exact=True)
    real = statistics_dtype([exact.given["input"], exact.dtypes.get("residual_out")])
    if case.values in EXTREME_VALUES:
        return exact, Evaluation(case, {slot: t.cpu() for slot, t in tensors.items()}, torch.float64, exact=False), real
    return exact, Evaluation(case, tensors, real, exact=False), real


def applies(case: Case, backend: str) -> bool:
    """Whether the backend promises to pass the case.

    `torch` has no fused GEMM, and only the range of torch's own ops.
    """
    return backend != "torch" or not (case.options.get("fuse") or case.values in EXTREME_VALUES)


def _assert_same_bits(case: Case, first: Run, second: Run, way: Way) -> None:
    # A GEMM's gradients come from the vendor's kernels, and a registered op always keeps its input.
    own_grads = case.op not in GEMM_OPS and not (way.registered and case.options.get("memory_efficient"))
    for name, tensor in (first.outputs | (first.grads if own_grads else {})).items():
        assert same_bits(tensor, (second.outputs | second.grads)[name]), f"{name} differs between two runs"


def has_float64(device: torch.device) -> bool:
    """Whether torch's own ops can compute in float64 there. On Arc A they cannot."""
    return device.type != "xpu" or bool(torch.xpu.get_device_properties(device).has_fp64)


def check_ways(case: Case, backend: str, device: torch.device, ways: list[Way]) -> None:
    if not applies(case, backend):
        raise SkipCase("the torch backend does not promise this")
    if case.has_float64 and not has_float64(device):
        raise SkipCase("this GPU has no float64")
    exact, usual, real = references(case, make_tensors(case, device, torch.empty))
    first = None
    for way in ways:
        try:
            run = _run(case, backend, device, exact.dtypes.get("out", case.dtype), way)
            compare(case, exact, usual, run, real)
            if first is not None and backend != "torch":
                _assert_same_bits(case, first, run, way)
        except NoFloat64 as refusal:
            if selection.KERNEL_BACKENDS[backend].has_float64(device):
                raise
            raise SkipCase(str(refusal)) from None
        except AssertionError as failure:
            raise AssertionError(f"{failure} ({way.name})") from failure
        first = first or run


def check(case: Case, backend: str, device: torch.device | str) -> None:
    """Raises AssertionError if the backend breaks the contract, and SkipCase if the case does not apply."""
    device = selection.indexed(device)
    ways = [Way("between canaries", _memory.Canaries()), Way("through the registered ops", registered=True)]
    if (backend, device.type) != ("triton", "cpu"):  # the interpreter is slow, and the second way allocates alike
        ways.append(Way("as users call it, by any shortcut that the first way left", watched=False))
    check_ways(case, backend, device, ways)
