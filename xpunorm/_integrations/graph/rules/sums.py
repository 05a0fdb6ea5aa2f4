"""`residual + scale * (input + bias)`: inside the norm that reads it, or else as `scaled_add`."""

from collections.abc import Iterator

from torch.fx import Node

from .... import functional
from ..builder import Path
from ..nodes import Argument, Arguments, argument, first, keywords, kind, pairs
from ..rewriter import Rewriter
from ..values import broadcasts_to, dtype, is_float, is_like, is_vector_for
from .casts import before_casts, last_cast, narrowest, private
from .gates import suit_our_kernel
from .norms import NORMS, is_of_last_dim

_ADDING: dict[object, object] = dict(zip(NORMS, (functional.add_rms_norm, functional.add_layer_norm), strict=True))


def _biased(input: Argument, total: Node) -> Iterator[Arguments]:
    if is_like(input, total):
        for rows, bias in pairs(private(input), "add"):
            if is_like(rows, total) and is_vector_for(bias, total):
                yield {"input": narrowest(rows), "input_bias": narrowest(bias)}
        yield {"input": narrowest(input)}


def _scaled(factors: list[tuple[Argument, Argument]], total: Node) -> Iterator[Arguments]:
    """Yields the ways to read a product as a scaled input. A number must be constant, as each is a new program."""
    for input, scale in factors:
        if type(scale) in (int, float) or broadcasts_to(scale, total):
            yield from (each | {"input_scale": narrowest(scale)} for each in _biased(input, total))


def _all_readings(total: Node) -> Iterator[tuple[Argument, Arguments]]:
    if kind(total) == "addcmul":
        a, b = argument(total, 1, "tensor1"), argument(total, 2, "tensor2")
        yield from ((first(total), each) for each in _scaled([(a, b), (b, a)], total))
    elif kind(total) == "add_with_alpha":
        yield from ((first(total), each) for each in _scaled([(total.args[1], total.kwargs["alpha"])], total))
    else:
        for residual, term in pairs(total, "add"):
            terms = [*_scaled(pairs(private(term), "mul"), total), *_biased(term, total)]
            yield from ((residual, each) for each in terms)


def _readings(total: Node) -> list[Arguments]:
    """Returns the ways to have our ops make the sum, those that do the most first. The residual is the wider term."""
    found = [each | {"residual": narrowest(r)} for r, each in _all_readings(total) if is_like(r, total)]
    return sorted(found, key=lambda each: (-len(each), dtype(each["input"]).itemsize))


def into_norms(rewriter: Rewriter) -> None:
    for norm in filter(is_of_last_dim, rewriter.each(*NORMS)):
        *casts, total = before_casts(keywords(norm)["input"])
        if kind(total) not in ("add", "add_with_alpha", "addcmul"):
            continue
        kept = total  # the value that is normalised: the sum, or a cast of it that alone reads it
        while casts and len(kept.users) == 1:
            kept = casts.pop()
        own = {name: each for name, each in norm.kwargs.items() if name not in ("input", "normalized_shape")}
        outputs: dict[Path, Node] = {(0,): norm, (1,): kept}
        if len(kept.users) == 1:
            outputs, own = {(): norm}, own | {"return_residual": False}
        for terms in _readings(total):
            arguments, rows = terms | own | {"residual_dtype": dtype(kept)}, [terms["input"], terms["residual"]]
            if rewriter.call(outputs, rows, _ADDING[norm.target], arguments):
                break


def on_their_own(rewriter: Rewriter) -> None:
    """Makes `scaled_add` of each sum that has a scale or a bias. A plain add is one kernel already."""
    for total in filter(is_float, rewriter.each("add")):
        out = last_cast(total)
        for terms in (each for each in _readings(total) if each.keys() - {"input", "residual"}):
            rows, arguments = [terms["input"]], terms | {"residual_dtype": dtype(out)}
            if suit_our_kernel(*rows) and rewriter.call({(): out}, rows, functional.scaled_add, arguments):
                break
