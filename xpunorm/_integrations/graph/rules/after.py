"""Grows a norm forwards, over its cast, weight, bias, modulation and gate, and an add that follows it."""

from collections.abc import Iterator

from torch.fx import Node

from .... import functional
from ..builder import Builder, like
from ..nodes import Argument, Arguments, Function, argument, first, keywords, kind, only_user, pairs
from ..rewriter import Nodes, Rewriter
from ..values import broadcasts_to, constant, dtype, is_float, is_like, is_number, is_vector_for, shape
from .casts import is_light_cast, last_cast, narrowest, private, uncast
from .gates import norm_gate
from .norms import NORMS, is_of_last_dim

_STEPS = ("weight", "bias", "modulation_scale", "modulation_shift")  # in the kernel's order
_MOST_COPIES = 3
Growth = tuple[Node, Function, Arguments]  # the node to replace, and the call to do it with


def _is_free(norm: Node, step: str) -> bool:
    return norm.kwargs.keys().isdisjoint(_STEPS[_STEPS.index(step) :])


def _factor(norm: Node, factor: Argument) -> Arguments | None:
    offsets = [(a, b) for a, b in pairs(uncast(factor), "add") if is_float(a) and is_number(b)]
    factor, offset = offsets[0] if offsets else (factor, 0.0)
    if is_vector_for(factor, norm) and _is_free(norm, "weight"):
        return {"weight": narrowest(factor), "weight_offset": offset}
    if broadcasts_to(factor, norm) and _is_free(norm, "modulation_scale"):
        return {"modulation_scale": narrowest(factor), "modulation_offset": offset}
    return None


def _term(norm: Node, term: Argument) -> Arguments | None:
    if is_vector_for(term, norm) and _is_free(norm, "bias"):
        return {"bias": narrowest(term)}
    if broadcasts_to(term, norm) and _is_free(norm, "modulation_shift"):
        return {"modulation_shift": narrowest(term)}
    return None


def _product_and_term(norm: Node, addcmul: Node) -> Arguments | None:
    shift, a, b = first(addcmul), argument(addcmul, 1, "tensor1"), argument(addcmul, 2, "tensor2")
    factor = b if a is norm else a
    if (a is norm) == (b is norm) or (steps := _factor(norm, factor)) is None:
        return None
    if shift is norm:
        return None if "weight" in steps else {"modulation_scale": narrowest(factor)}
    return steps | {"modulation_shift": narrowest(shift)} if broadcasts_to(shift, norm) else None


def _steps(norm: Node, user: Node) -> Arguments | None:
    """Returns the keywords that have the norm do what its user does."""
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
    function, arguments = norm.target, keywords(norm)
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


def _grown(rewriter: Rewriter, growth: Growth, rows: list[Node]) -> Nodes:
    out, function, arguments = growth
    return rewriter.call({(): out}, rows, function, arguments | {"out_dtype": dtype(out)})


def _is_modulated(view: Node) -> bool:
    """Whether the view is next multiplied by, or added to, something that broadcasts to it."""
    users = last_cast(view).users
    steps = [user for user in users if kind(user) in ("mul", "add", "addcmul")]
    others = (each for user in steps for each in user.all_input_nodes if each is not last_cast(view))
    return any(broadcasts_to(each, view) and not is_like(each, view) for each in others)


def _past_view(rewriter: Rewriter, norm: Node) -> Nodes:
    """Moves a view from between a norm and its weight or modulation to the norm's input.

    Rows may become groups by that, or a video's tokens may be sorted into frames that each have their own modulation.
    """
    view = only_user(norm)
    if kind(view) != "reshape" or not is_float(view) or not is_of_last_dim(norm):
        return []
    width, group = constant(shape(view)[-1]), constant(shape(norm)[-1])
    if not width or not group or width % group:
        return []
    factors = (each for _, each in pairs(only_user(last_cast(view)), "mul"))
    has_weight_next = _is_free(norm, "weight") and any(is_vector_for(each, view) for each in factors)
    if not has_weight_next and not (width == group and _is_free(norm, "modulation_scale") and _is_modulated(view)):
        return []
    arguments = keywords(norm) | {"normalized_shape": (width,)} | ({"group_size": group} if group < width else {})

    def build(new: Builder) -> list[Node]:
        rows: Argument = keywords(norm)["input"]
        sizes = (new.size(view, dim) for dim in range(len(shape(view))))
        is_undone = kind(rows) == "reshape" and is_like(first(rows), view)
        rows = first(rows) if is_undone else new.torch("reshape", rows, list(sizes))
        return new.call(norm.target, arguments | {"input": rows}, {(): like(view)})

    return rewriter.replace([view], [], build)


def _for_each_user(rewriter: Rewriter, norm: Node) -> list[Node]:
    """Gives each modulation of one norm a call of its own, which is cheaper than storing the norm and reading it."""
    users = sorted(norm.users)
    steps = [_steps(norm, user) if is_like(user, norm) else None for user in users]
    if not 1 < len(users) <= _MOST_COPIES or not all(steps):
        return []
    growths = ((user, norm.target, keywords(norm) | (own or {})) for user, own in zip(users, steps, strict=True))
    return [made for growth in growths for made in _grown(rewriter, growth, [])]


def _grow(rewriter: Rewriter, norm: Node) -> None:
    """Takes one step at a time, so that a refusal costs only that step."""
    steps = (_grown(rewriter, growth, [growth[2]["input"]]) for growth in _growths(norm))
    for made in next(filter(None, steps), None) or _past_view(rewriter, norm) or _for_each_user(rewriter, norm):
        if made.target in NORMS:
            _grow(rewriter, made)


def grow(rewriter: Rewriter) -> None:
    for norm in rewriter.each(*NORMS):
        _grow(rewriter, norm)
