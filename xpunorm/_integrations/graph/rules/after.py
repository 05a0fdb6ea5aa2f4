"""Grows a norm forwards, over its cast, weight, bias, modulation and gate, and an add that follows it."""

from collections.abc import Callable, Iterator

from torch.fx import Node

from .... import functional
from ..builder import Builder, like
from ..nodes import (
    Argument,
    argument,
    first,
    function_of,
    is_light_cast,
    keywords,
    kind,
    narrowest,
    only_user,
    pairs,
    private,
    uncast,
)
from ..rewriter import Refusal, Rewriter
from ..values import broadcasts_to, constant, dtype, is_float, is_like, is_number, is_vector_for, shape
from .gates import last_cast, norm_gate
from .norms import NORMS, is_of_last_dim

_STEPS = ("weight", "bias", "modulation_scale", "modulation_shift")  # in the kernel's order
_MOST_COPIES = 3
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


def _product_and_term(norm: Node, addcmul: Node) -> dict[str, Argument] | None:
    shift, a, b = first(addcmul), argument(addcmul, 1, "tensor1"), argument(addcmul, 2, "tensor2")
    factor = b if a is norm else a
    if (a is norm) == (b is norm) or (steps := _factor(norm, factor)) is None:
        return None
    if shift is norm:
        return None if "weight" in steps else {"modulation_scale": narrowest(factor)}
    return steps | {"modulation_shift": narrowest(shift)} if broadcasts_to(shift, norm) else None


def _steps(norm: Node, user: Node) -> dict[str, Argument] | None:
    """The keywords that have the norm do what its user does."""
    if is_light_cast(user):
        return {}
    if not is_of_last_dim(norm):
        return None
    for wanted, step in (("mul", _factor), ("add", _term)):
        for own, other in pairs(user, wanted):
            if own is norm and other is not norm:
                return step(norm, other)
    return _product_and_term(norm, user) if kind(user) == "addcmul" else None


def _growths(norm: Node) -> Iterator[Growth]:
    function, arguments = function_of(norm), keywords(norm)
    if len(norm.users) == 2 and is_of_last_dim(norm):  # norm + norm * scale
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


def _grown(rewriter: Rewriter, growth: Growth, rows: list[Node]) -> Node | None:
    out, function, arguments = growth
    made = rewriter.call([out], rows, function, arguments | {"out_dtype": dtype(out)}, {(): like(out)})
    return None if isinstance(made, Refusal) else made[0]


def _past_view(rewriter: Rewriter, norm: Node) -> Node | None:
    """Where a view stands between a bare norm and its weight, the input is viewed instead. Rows may become groups."""
    view = only_user(norm)
    if kind(view) != "reshape" or not is_float(view) or not _is_free(norm, "weight") or not is_of_last_dim(norm):
        return None
    width, group = constant(shape(view)[-1]), constant(shape(norm)[-1])
    user = only_user(last_cast(view))
    if not width or not group or width % group or not any(is_vector_for(each, view) for _, each in pairs(user, "mul")):
        return None
    arguments = keywords(norm) | {"normalized_shape": (width,)} | ({"group_size": group} if group < width else {})

    def build(new: Builder) -> list[Node]:
        rows: Argument = keywords(norm)["input"]
        if kind(rows) == "reshape" and is_like(first(rows), view):
            rows = first(rows)
        else:
            rows = new.torch("reshape", rows, [new.size(view, dim) for dim in range(len(shape(view)))])
        return new.ours(function_of(norm), arguments | {"input": rows}, {(): like(view)})

    made = rewriter.replace([view], [], build)
    return None if isinstance(made, Refusal) else made[0]


def _for_each_user(rewriter: Rewriter, norm: Node) -> list[Node]:
    """A norm that is modulated in two ways is cheaper to work out twice than to store and read back."""
    users = sorted(norm.users)
    steps = [_steps(norm, user) if is_like(user, norm) else None for user in users]
    if not 1 < len(users) <= _MOST_COPIES or not all(steps):
        return []
    growths = [
        (user, function_of(norm), keywords(norm) | (each or {})) for user, each in zip(users, steps, strict=True)
    ]
    return list(filter(None, (_grown(rewriter, growth, []) for growth in growths)))


def _next(rewriter: Rewriter, norm: Node) -> list[Node]:
    """What the norm has become."""
    for growth in _growths(norm):
        if made := _grown(rewriter, growth, [growth[2]["input"]]):
            return [made]
    if norm.target not in NORMS:
        return []
    return [made] if (made := _past_view(rewriter, norm)) else _for_each_user(rewriter, norm)


def grow(rewriter: Rewriter) -> None:
    for node in rewriter.each(*NORMS):
        waiting = [node]
        while waiting:
            waiting += _next(rewriter, waiting.pop())
