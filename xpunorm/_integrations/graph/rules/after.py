"""Grows a norm forwards, over its cast, weight, bias, modulation and gate, and an add that follows it."""

from collections.abc import Callable, Iterator

from torch.fx import Node

from .... import functional
from ..builder import like
from ..nodes import Argument, argument, first, is_light_cast, kind, narrowest, only_user, pairs, private, uncast
from ..rewriter import Refusal, Rewriter
from ..values import broadcasts_to, dtype, is_float, is_like, is_number, is_vector_for, shape
from .gates import norm_gate
from .norms import NORMS

_STEPS = ("weight", "bias", "modulation_scale", "modulation_shift")  # in the kernel's order
Growth = tuple[Node, Callable[..., object], dict[str, Argument]]  # the node to replace, and the call to do it with


def _is_free(norm: Node, step: str) -> bool:
    return norm.kwargs.keys().isdisjoint(_STEPS[_STEPS.index(step) :])


def _factor(norm: Node, factor: Argument) -> dict[str, Argument] | None:
    offsets = [(a, b) for a, b in pairs(uncast(factor), "add") if is_float(a) and is_number(b)]
    factor, offset = offsets[0] if offsets and "alpha" not in uncast(factor).kwargs else (factor, 0.0)
    if is_vector_for(factor, norm) and _is_free(norm, "weight"):
        return {"weight": narrowest(factor), "weight_offset": offset}
    if broadcasts_to(factor, norm) and _is_free(norm, "modulation_scale"):
        return {"modulation_scale": narrowest(factor), "modulation_offset": offset}
    return None


def _term(norm: Node, term: Argument) -> dict[str, Argument] | None:
    if is_vector_for(term, norm) and _is_free(norm, "bias"):
        return {"bias": narrowest(term)}
    if broadcasts_to(term, norm) and _is_free(norm, "modulation_shift"):
        return {"modulation_shift": narrowest(term)}
    return None


def _steps(norm: Node, user: Node) -> dict[str, Argument] | None:
    """The keywords that have the norm do what its user does."""
    if is_light_cast(user):
        return {}
    if len(norm.kwargs["normalized_shape"]) > 1:  # type: ignore[arg-type]
        return None
    for wanted, step in (("mul", _factor), ("add", _term)):
        for own, other in pairs(user, wanted):
            if own is norm and other is not norm:
                return step(norm, other)
    if kind(user) == "addcmul":
        shift, factors = first(user), [argument(user, 1, "tensor1"), argument(user, 2, "tensor2")]
        if factors.count(norm) == 1 and (steps := _factor(norm, factors[1 - factors.index(norm)])) is not None:
            if shift is norm:
                return (
                    {"modulation_scale": narrowest(factors[1 - factors.index(norm)])} if "weight" not in steps else None
                )
            return steps | {"modulation_shift": narrowest(shift)} if broadcasts_to(shift, norm) else None
    return None


def _growths(norm: Node) -> Iterator[Growth]:
    function, arguments = norm.target, dict(norm.kwargs)
    assert callable(function)
    if len(norm.users) == 2:  # norm + norm * scale
        product, total = sorted(norm.users)
        if (norm, product) in pairs(total, "add") and _is_free(norm, "modulation_scale"):
            for own, scale in pairs(product, "mul"):
                if own is norm and broadcasts_to(scale, norm):
                    yield total, function, arguments | {"modulation_scale": narrowest(scale), "modulation_offset": 1.0}
    if (user := only_user(norm)) is None or not is_like(user, norm):
        return
    for own, other in pairs(user, "mul"):
        if own is norm and (gated := norm_gate(norm, private(other))):
            yield user, functional.gated_rms_norm, gated
    if (steps := _steps(norm, user)) is not None:
        yield user, function, arguments | steps


def _grown(rewriter: Rewriter, norm: Node) -> Node | None:
    if norm.target is functional.gated_rms_norm:
        user = only_user(norm)
        growths = [(user, functional.gated_rms_norm, dict(norm.kwargs))] if user and is_light_cast(user) else []
    else:
        growths = list(_growths(norm))  # type: ignore[arg-type]
    for out, function, arguments in growths:
        made = rewriter.call(
            [out], [arguments["input"]], function, arguments | {"out_dtype": dtype(out)}, {(): like(out)}
        )
        if not isinstance(made, Refusal):
            return made[0]
    return None


def grow(rewriter: Rewriter) -> None:
    for node in rewriter.each(*NORMS):
        norm: Node | None = node
        while norm is not None and len(shape(norm)) > 0:
            norm = _grown(rewriter, norm)
