"""Recognises a norm by running its own forward on small inputs. Names tell nothing of the formula."""

import copy
import inspect
import itertools
import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._spec import FLOATS
from .recipe import Recipe, apply, situation

# Rows of very different sizes: the small ones show eps, and the large ones any clamping.
_ROW_SCALES = (1.0, 3.0, 1e-2, 1e-3, 1e-4, 300.0)
_USUAL_EPS = (None, 1e-5, 1e-6, 1e-8, 1e-12)
_WIDTH_WITHOUT_PARAMETERS = 48
_TOLERANCE = 2e-5


class Unrecognised(Exception):
    pass


def plain_attributes(module: torch.nn.Module) -> tuple[tuple[str, Any], ...]:
    """With its class and its parameters' shapes, these decide a module's formula."""

    def is_plain(value: Any) -> bool:
        return (
            value is None
            or isinstance(value, (bool, int, float, str, torch.dtype))
            or (isinstance(value, tuple) and all(map(is_plain, value)))
        )

    return tuple(
        (name, value)
        for name, value in vars(module).items()
        if is_plain(value) and name != "training" and name[0] != "_"
    )


def _random(shape: tuple[int, ...], seed: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")


class _Probe:
    """A stand-in for the module, with parameters of its own, so that the real one may be anywhere."""

    def __init__(self, module: torch.nn.Module, kind: type) -> None:
        self.twin: Any = object.__new__(kind)
        shallow = {name: copy.copy(v) if isinstance(v, (dict, list)) else v for name, v in vars(module).items()}
        self.twin.__dict__.update(shallow)
        self.forward = kind.forward  # type: ignore[attr-defined]
        self.shapes = {name: tuple(p.shape) for name, p in module.named_parameters(recurse=False)}
        stated = getattr(module, "normalized_shape", _WIDTH_WITHOUT_PARAMETERS)
        self.row = next(iter(self.shapes.values()), (stated,) if isinstance(stated, int) else tuple(stated))
        self.set_dtype(torch.float32)
        scales = torch.tensor(_ROW_SCALES, dtype=torch.float32, device="cpu").view(2, 3, *[1] * len(self.row))
        self.input = (_random((2, 3, *self.row), 0) + 0.5) * scales
        self.gate = _random(self.input.shape, 1) * 2

    def set_dtype(self, dtype: torch.dtype, device: str = "cpu") -> None:
        for seed, (name, shape) in enumerate(self.shapes.items(), 2):
            self.twin._parameters[name] = torch.nn.Parameter(_random(shape, seed).to(device, dtype))

    def theirs(self, input: Tensor, gate: Tensor | None) -> Any:
        return (
            self.forward(self.twin, input.clone())
            if gate is None
            else self.forward(self.twin, input.clone(), gate.clone())
        )

    def ours(self, recipe: Recipe, input: Tensor, gate: Tensor | None, dtype: torch.dtype) -> Tensor:
        return apply(self.twin, recipe, input, gate, None, dtype, "torch")

    def agrees(self, recipe: Recipe, wanted: Tensor, input: Tensor, gate: Tensor | None) -> bool:
        got = self.ours(recipe, input, gate, torch.float32)
        rows = (-1, math.prod(self.row))  # each row on its own scale
        error, size = ((each.reshape(rows).abs().amax(1)) for each in (got - wanted, wanted))
        return bool((error <= _TOLERANCE * size).all())


def _candidates(probe: _Probe, gate: str | None) -> Iterator[Recipe]:
    attributes, size = plain_attributes(probe.twin), math.prod(probe.row)
    epsilons = [
        (name, None) for name, v in attributes if (isinstance(v, float) and 0 <= v < 1) or (v is None and "eps" in name)
    ]
    counts = [v for _, v in attributes if type(v) is int and 1 < v < size and size % v == 0]
    groups = dict.fromkeys(
        [None, *(probe.row[-1:] if len(probe.row) > 1 else ()), *counts, *(size // count for count in counts)]
    )
    roles = [(*names, None, None)[:2] for names in itertools.permutations(probe.shapes)]
    gatings = list(itertools.product((False, True), ("silu", "sigmoid"))) if gate else [(False, "silu")]
    for (eps, fixed), group, (weight, bias), offset, center, (first, activation) in itertools.product(
        epsilons + [(None, eps) for eps in _USUAL_EPS], groups, roles, (0.0, 1.0), (False, True), gatings
    ):
        no_eps = (getattr(probe.twin, eps) if eps else fixed) is None
        if not ((center and no_eps) or (gate and (center or bias or len(probe.row) > 1))):
            yield Recipe(
                center, weight, bias, eps, len(probe.row), fixed, offset, "once", group, gate, first, activation
            )


def _gate_argument(probe: _Probe) -> tuple[str | None, bool]:
    """The name of forward's second argument, and whether it runs without one."""
    arguments = list(inspect.signature(probe.forward).parameters.values())[2:]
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
    if not isinstance(wanted, Tensor) or wanted.shape != probe.input.shape:
        raise Unrecognised("its forward does not return one tensor of the input's shape")
    for recipe in _candidates(probe, gate_name):
        if probe.agrees(recipe, wanted.float(), probe.input, gate):
            return recipe
    raise Unrecognised("its forward matches no formula that xpunorm has")


def _check_behaviour(probe: _Probe, recipe: Recipe) -> None:
    """The same formula in both modes and at other ranks, with the formula's own gradients."""
    gated = recipe.gate is not None
    for training, view in itertools.product((True, False), (lambda t: t, lambda t: t[0], lambda t: t[None])):
        probe.twin.training = training
        input, gate = view(probe.input), view(probe.gate) if gated else None
        try:
            wanted = probe.theirs(input, gate)
        except Exception:
            continue  # a rank that the module itself refuses
        if wanted.shape != input.shape or not probe.agrees(recipe, wanted.float(), input, gate):
            raise Unrecognised("its formula changes with the input's rank or with training mode")
    with torch.enable_grad():
        input, gate = probe.input.clone().requires_grad_(), probe.gate if gated else None
        outputs = (probe.theirs(input, gate).float(), probe.ours(recipe, input, gate, torch.float32))
        theirs, ours = (torch.autograd.grad(out, input, probe.gate)[0] for out in outputs)
    if not (theirs - ours).norm() <= 1e-3 * theirs.norm():
        raise Unrecognised("its gradient is not that of its formula")


def _rounding(probe: _Probe, recipe: Recipe) -> str:
    """Whichever gives the module's own bits more often."""
    probe.set_dtype(torch.bfloat16)
    input, gate = probe.input.bfloat16(), probe.gate.bfloat16() if recipe.gate else None
    wanted = probe.theirs(input, gate)
    return max(
        ("once", "llama"),
        key=lambda how: int((probe.ours(recipe._replace(rounding=how), input, gate, wanted.dtype) == wanted).sum()),
    )


def _dtypes(probe: _Probe, recipe: Recipe) -> Iterator[tuple[tuple[Any, ...], torch.dtype]]:
    """Autocast has other rules on each kind of device, so it is tried on each that is in use."""
    kinds = ["cpu", *(kind for kind in ("cuda", "xpu") if getattr(torch, kind).is_initialized())]
    settings = [("cpu", None), *itertools.product(kinds, (torch.bfloat16, torch.float16))]
    for (kind, autocast), weight in itertools.product(settings, FLOATS):
        for dtype in FLOATS if autocast is None else FLOATS[:3]:
            try:
                probe.set_dtype(weight, kind)
                input = probe.input.to(kind, dtype)
                with torch.autocast(kind, autocast, enabled=autocast is not None):
                    yield (
                        situation(probe.twin, recipe, input),
                        probe.theirs(input, input if recipe.gate else None).dtype,
                    )
            except Exception:
                continue  # a mix of dtypes that the module refuses; it will go on doing so


def recognise(module: torch.nn.Module, kind: type) -> Recipe:
    """`kind` is the class whose forward is probed. Raises Unrecognised, with the reason."""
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
            probe = _Probe(module, kind)
            gate, alone = _gate_argument(probe)
            try:
                recipe = _formula(probe, gate)
            except Exception:
                if not (gate and alone):
                    raise
                recipe = _formula(probe, None)  # the second argument is something else
            if recipe.gate and alone:
                optional = probe.agrees(recipe, probe.theirs(probe.input, None).float(), probe.input, None)
                recipe = recipe._replace(gate_is_optional=optional)
            _check_behaviour(probe, recipe)
            return recipe._replace(
                rounding=_rounding(probe, recipe), dtypes=tuple(dict(list(_dtypes(probe, recipe))).items())
            )
    except Unrecognised:
        raise
    except Exception as error:
        raise Unrecognised(f"its forward could not be probed ({type(error).__name__}: {error})") from None
