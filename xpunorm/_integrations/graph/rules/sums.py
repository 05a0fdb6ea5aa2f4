"""`residual + scale * (input + bias)`: inside the norm that reads it, or else as `scaled_add`."""

from collections.abc import Callable, Iterator

from torch.fx import Node

from .... import functional
from ..builder import Like, Path, like
from ..nodes import (
    Argument,
    argument,
    before_casts,
    first,
    is_light_cast,
    keywords,
    kind,
    narrowest,
    only_user,
    pairs,
    private,
)
from ..rewriter import Refusal, Rewriter
from ..values import broadcasts_to, dtype, is_float, is_like, is_vector_for
from .gates import last_cast, suit_a_kernel
from .norms import is_of_last_dim

_ADDING: dict[object, Callable[..., object]] = {
    functional.rms_norm: functional.add_rms_norm,
    functional.layer_norm: functional.add_layer_norm,
}
Arguments = dict[str, Argument]


def _biased(input: Argument, total: Node) -> Iterator[Arguments]:
    if is_like(input, total):
        for rows, bias in pairs(private(input), "add"):
            if is_like(rows, total) and is_vector_for(bias, total):
                yield {"input": narrowest(rows), "input_bias": narrowest(bias)}
        yield {"input": narrowest(input)}


def _scaled(factors: list[tuple[Argument, Argument]], total: Node) -> Iterator[Arguments]:
    """A number must be a constant, since each is a program of its own."""
    for input, scale in factors:
        if type(scale) in (int, float) or broadcasts_to(scale, total):
            yield from (each | {"input_scale": narrowest(scale)} for each in _biased(input, total))


def _all_readings(total: Node) -> Iterator[tuple[Argument, Arguments]]:
    if kind(total) == "addcmul":
        a, b = argument(total, 1, "tensor1"), argument(total, 2, "tensor2")
        yield from ((first(total), each) for each in _scaled([(a, b), (b, a)], total))
    elif kind(total) == "add" and "alpha" in total.kwargs:
        yield from (
            (first(total), each) for each in _scaled([(argument(total, 1, "other"), total.kwargs["alpha"])], total)
        )
    else:
        for residual, term in pairs(total, "add"):
            terms = [*_scaled(pairs(private(term), "mul"), total), *_biased(term, total)]
            yield from ((residual, each) for each in terms)


def _readings(total: Node) -> list[Arguments]:
    """The ways to have our ops make the sum, those that do the most first. The residual is the wider term."""
    found = [each | {"residual": narrowest(r)} for r, each in _all_readings(total) if is_like(r, total)]
    return sorted(found, key=lambda each: (-len(each), dtype(each["input"]).itemsize))


def _sum_before(norm: Node) -> tuple[Node, Node] | None:
    """The addition, and the value that is normalised: it, or a cast of it that alone reads it."""
    chain = list(before_casts(keywords(norm)["input"]))
    if kind(chain[-1]) not in ("add", "addcmul") or not is_of_last_dim(norm):
        return None
    kept = chain[-1]
    while (user := only_user(kept)) in chain and is_light_cast(user):
        kept = user
    return chain[-1], kept


def _is_read_beside(kept: Node, norm: Node) -> bool:
    chain = [norm, *before_casts(keywords(norm)["input"])]
    return any(len(each.users) > 1 for each in chain[1 : chain.index(kept) + 1])


def into_norms(rewriter: Rewriter) -> None:
    for norm in rewriter.each(*_ADDING):
        if (found := _sum_before(norm)) is None:
            continue
        total, kept = found
        own = {name: each for name, each in norm.kwargs.items() if name not in ("input", "normalized_shape")}
        results: dict[Path, Like]
        if _is_read_beside(kept, norm):
            outputs, results = [norm, kept], {(0,): like(norm), (1,): like(kept)}
        else:
            outputs, results, own = [norm], {(): like(norm)}, own | {"return_residual": False}
        for terms in _readings(total):
            arguments, rows = terms | own | {"residual_dtype": dtype(kept)}, [terms["input"], terms["residual"]]
            if not isinstance(rewriter.call(outputs, rows, _ADDING[norm.target], arguments, results), Refusal):
                break


def on_their_own(rewriter: Rewriter) -> None:
    """A plain add is one kernel already."""
    for total in rewriter.each("add"):
        if not is_float(total) or "alpha" in total.kwargs:
            continue
        out = last_cast(total)
        for terms in (each for each in _readings(total) if each.keys() - {"input", "residual"}):
            arguments = terms | {"residual_dtype": dtype(out)}
            if not suit_a_kernel(terms["input"]):
                continue
            if not isinstance(
                rewriter.call([out], [terms["input"]], functional.scaled_add, arguments, {(): like(out)}), Refusal
            ):
                break
