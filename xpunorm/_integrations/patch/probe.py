"""Recognises a norm by running its own forward on small inputs. Names tell nothing of the formula."""

import inspect
import itertools
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import get_args

import torch
from torch import Tensor

from ... import _compat
from ..._core.dtypes import FLOATS
from ..._core.spec import Activation, Rounding
from .listed import OF_A_NORM, ListedOps, Unrecognised
from .reads import Reader
from .recipe import Order, Recipe, Situation, apply, operands, situation
from .watches import is_plain

# Rows of very different sizes, since only the small ones show eps, and only the large ones a higher power.
_ROW_SCALES = (1.0, 3.0, 1e-2, 1e-4, 1e-7, 1e-10, 300.0, 1e12)
_USUAL_EPS = (None, 1e-5, 1e-6, 1e-8, 1e-12)
_WIDTH_WITHOUT_PARAMETERS = 48
_TOLERANCE = 2e-5
_ROUNDED_TOLERANCE = 2**-5  # a few roundings to bfloat16
_LEADING_SHAPES = ((2, 4), (8,), (1, 2, 4), (2, 1, 2, 2), (1, 2, 1, 2, 2))  # of the probe's rows, at each rank


def plain_attributes(module: torch.nn.Module) -> list[tuple[str, object]]:
    return [(name, v) for name, v in vars(module).items() if is_plain(v) and name != "training" and name[0] != "_"]


def device_kinds() -> list[str]:
    """Returns the kinds of device that are in use."""
    return ["cpu", *(kind for kind in ("cuda", "xpu") if getattr(torch, kind).is_initialized())]


def _random(shape: Sequence[int], seed: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")


class _Probe:
    """Gives the module's twin parameters of its own, so that the real ones may be anywhere."""

    def __init__(self, reader: Reader) -> None:
        self.reader, self.twin = reader, reader.twin
        self.shapes = {name: tuple(p.shape) for name, p in self.twin.named_parameters(recurse=False)}
        stated = getattr(self.twin, "normalized_shape", None)
        stated = (stated,) if isinstance(stated, int) else stated and tuple(stated)
        self.own_row: tuple[int, ...] | None = next(iter(self.shapes.values()), stated)
        self.row = self.own_row or (_WIDTH_WITHOUT_PARAMETERS,)
        self.ops = ListedOps(OF_A_NORM, len(self.own_row or ()))
        self.set_dtype(torch.float32)
        scales = torch.tensor(_ROW_SCALES, dtype=torch.float32, device="cpu").view(2, 4, *[1] * len(self.row))
        self.input = (_random((2, 4, *self.row), 0) + 0.5) * scales
        self.gate = _random(self.input.shape, 1) * 2

    def set_dtype(self, dtype: torch.dtype, device: str = "cpu") -> None:
        for seed, (name, shape) in enumerate(self.shapes.items(), 2):
            _compat.parameters_of(self.twin)[name] = torch.nn.Parameter(_random(shape, seed).to(device, dtype))

    def theirs(self, input: Tensor, gate: Tensor | None) -> Tensor:
        given = [each.clone() for each in (input, gate) if each is not None]
        result = self.reader.run(self.ops, *given)
        if not all(map(torch.equal, given, (input, gate))):  # type: ignore[arg-type]
            raise Unrecognised("its forward writes to its input")
        if not isinstance(result, Tensor) or result.shape != input.shape:
            raise Unrecognised("its forward does not return one tensor of the input's shape")
        return result

    def ours(self, recipe: Recipe, input: Tensor, gate: Tensor | None, dtype: torch.dtype) -> Tensor:
        return apply((recipe, operands(self.twin, recipe), dtype, "torch"), input, gate)

    def agrees(
        self, recipe: Recipe, wanted: Tensor, input: Tensor, gate: Tensor | None, tolerance: float = _TOLERANCE
    ) -> bool:
        got = self.ours(recipe, input, gate, torch.float32)
        rows = (-1, math.prod(self.row))  # each row on its own scale
        error, size = ((each.reshape(rows).abs().amax(1)) for each in (got - wanted.float(), wanted.float()))
        return bool((error <= tolerance * size).all())


def _candidates(probe: _Probe, gate: str | None) -> Iterator[Recipe]:
    attributes, size, dims = dict(plain_attributes(probe.twin)), math.prod(probe.row), len(probe.row)
    read = probe.reader.own_reads().own_values()
    epsilons: list[tuple[str | None, float | None]] = [
        (name, None)
        for name, v in attributes.items()
        if name in read and ((isinstance(v, float) and 0 <= v < 1) or (v is None and "eps" in name))
    ]
    epsilons += [(None, eps) for eps in _USUAL_EPS]
    counts = [v for v in attributes.values() if type(v) is int and 1 < v < size and size % v == 0]
    groups = dict.fromkeys([None, *(probe.row[-1:] if dims > 1 else ()), *counts, *(size // count for count in counts)])
    roles = [(*names, None, None)[:2] for names in itertools.permutations(probe.shapes)]
    gatings = list(itertools.product((False, True), get_args(Activation))) if gate else [(False, "silu")]
    for (eps, fixed), group, (weight, bias), offset, center, (first, activation) in itertools.product(
        epsilons, groups, roles, (0.0, 1.0), (False, True), gatings
    ):
        no_eps = (attributes[eps] if eps else fixed) is None
        if not ((center and no_eps) or (gate and (center or bias or dims > 1))):
            recipe = Recipe(center, weight, bias, eps, dims, fixed_eps=fixed, weight_offset=offset, group_size=group)
            yield recipe._replace(gate=gate, gate_first=first, activation=activation)


def _gate_argument(probe: _Probe, kind: type[torch.nn.Module]) -> tuple[str | None, bool]:
    """Returns the name of forward's second argument, and whether it runs without one."""
    arguments = list(inspect.signature(kind.forward).parameters.values())[2:]
    named = [each for each in arguments if each.kind == each.POSITIONAL_OR_KEYWORD]
    try:
        probe.theirs(probe.input, None)
        alone = True
    except Exception:
        if not named:
            raise
        alone = False
    return (named[0].name if named else None), alone


def _formula(probe: _Probe, gate_name: str | None) -> Recipe:
    gate = probe.gate if gate_name else None
    wanted = probe.theirs(probe.input, gate)
    for recipe in _candidates(probe, gate_name):
        if probe.agrees(recipe, wanted, probe.input, gate):
            return recipe
    raise Unrecognised("its forward matches no formula that xpunorm has")


def _check_behaviour(probe: _Probe, recipe: Recipe) -> None:
    """Raises unless the module computes the formula, with its gradients, in both modes and at other ranks."""
    gated = recipe.gate is not None
    for probe.twin.training, leading in itertools.product((True, False), _LEADING_SHAPES):
        input, gate = probe.input.view(*leading, *probe.row), probe.gate.view(*leading, *probe.row) if gated else None
        try:
            wanted = probe.theirs(input, gate)
        except Unrecognised:
            raise
        except Exception:
            continue  # a rank that the module itself refuses
        if not probe.agrees(recipe, wanted, input, gate):
            raise Unrecognised("its formula changes with the input's rank or with training mode")
    with torch.enable_grad():
        input, gate = probe.input.clone().requires_grad_(), probe.gate if gated else None
        outputs = (probe.theirs(input, gate).float(), probe.ours(recipe, input, gate, torch.float32))
        theirs, ours = (torch.autograd.grad(out, input, probe.gate)[0] for out in outputs)
    if not (theirs - ours).norm() <= 1e-3 * theirs.norm():
        raise Unrecognised("its gradient is not that of its formula")


def _order(probe: _Probe, recipe: Recipe) -> Order:
    """Finds how the module lays out the result for a transposed input.

    For torch's RMSNorm, that depends on the device.
    """
    input = probe.input.transpose(0, 1)
    try:
        result = probe.theirs(input, input if recipe.gate else None)
    except RuntimeError:  # such as from `view`
        return "unknown"
    if "rms_norm" in probe.ops.seen:
        return "unknown"
    return "contiguous" if result.is_contiguous() else "kept" if result.stride() == input.stride() else "unknown"


def _rounding(probe: _Probe, recipe: Recipe) -> Rounding:
    """Returns the rounding that gives the module's own bits more often."""
    probe.set_dtype(torch.bfloat16)
    input, gate = probe.input.bfloat16(), probe.gate.bfloat16() if recipe.gate else None
    wanted = probe.theirs(input, gate)
    return max(
        get_args(Rounding),
        key=lambda how: int((probe.ours(recipe._replace(rounding=how), input, gate, wanted.dtype) == wanted).sum()),
    )


def _dtypes(probe: _Probe, recipe: Recipe) -> dict[Situation, torch.dtype]:
    """Returns the module's output dtype in each situation in which it computes the formula, on the devices in use."""
    found: dict[Situation, set[torch.dtype | None]] = {}
    kinds = device_kinds() if "device" in probe.ops.seen else ["cpu"]
    settings = [*itertools.product(kinds, [None]), *itertools.product(device_kinds(), (torch.bfloat16, torch.float16))]
    tame = _random(probe.input.shape, 0)  # since 16 bits hold neither the largest squares nor the smallest
    for (kind, autocast), weight in itertools.product(settings, FLOATS):
        for dtype in FLOATS if autocast is None else FLOATS[:3]:
            if kind != "cpu" and torch.float64 in (weight, dtype):  # which not every GPU has
                continue
            probe.set_dtype(weight, kind)
            with torch.autocast(kind, autocast, enabled=autocast is not None):
                input = tame.to(kind, dtype)
                gate, key = input if recipe.gate else None, situation(input, operands(probe.twin, recipe)[0])
                try:
                    result = probe.theirs(input, gate)
                except Exception:  # a mix of dtypes that the module refuses, or for which it does something else
                    result = None
            agrees = result is not None and probe.agrees(recipe, result, input, gate, _ROUNDED_TOLERANCE)
            found.setdefault(key, set()).add(result.dtype if result is not None and agrees else None)
    return {key: dtype for key, (dtype, *others) in found.items() if dtype is not None and not others}


def recognise(
    reader: Reader, kind: type[torch.nn.Module]
) -> tuple[Recipe, dict[Situation, torch.dtype], tuple[int, ...] | None, tuple[str, ...] | None]:
    """Returns the formula, and then the `dtypes`, `row` and `devices` of a `NormState`. Raises Unrecognised."""
    try:
        with (
            warnings.catch_warnings(),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.random.fork_rng([]),
            torch.device("cpu"),
            torch.autocast("cpu", enabled=False),
        ):
            warnings.simplefilter("ignore")
            probe = _Probe(reader)
            gate, alone = _gate_argument(probe, kind)
            try:
                recipe = _formula(probe, gate)
            except Exception:
                if not (gate and alone):
                    raise
                recipe = _formula(probe, None)  # the second argument is something else
            if recipe.gate and alone:
                optional = probe.agrees(recipe, probe.theirs(probe.input, None), probe.input, None)
                recipe = recipe._replace(gate_is_optional=optional)
            _check_behaviour(probe, recipe)
            recipe = recipe._replace(order=_order(probe, recipe))
            recipe = recipe._replace(rounding=_rounding(probe, recipe))
            dtypes, devices = _dtypes(probe, recipe), tuple(device_kinds()) if "device" in probe.ops.seen else None
            return recipe, dtypes, probe.own_row, devices
    except Unrecognised:
        raise
    except Exception:
        # The error speaks of the probe's input, and would read as a fault of the model.
        raise Unrecognised(
            "its forward does not take a batch of rows, as a norm over the last dimensions does"
        ) from None
