"""Finds each norm, however it is spelled, and makes a bare `rms_norm` or `layer_norm` of it.

The matching is loose: it says what the nodes look like, and the probe says whether they are that.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from torch.fx import Node

from .... import functional
from ..builder import Builder
from ..nodes import Argument, argument, first, is_light_cast, keywords, kind, narrowest, pairs, uncast
from ..rewriter import Refusal, Rewriter
from ..values import dtype, is_float, is_like, is_number, is_vector_for, same, shape, value

NORMS = (functional.rms_norm, functional.layer_norm)
_OTHER_NORMS = ("group_norm", "batch_norm", "instance_norm", "normalize", "local_response_norm")
_OTHER_SPREADS = ("std", "norm", "linalg_norm", "linalg_vector_norm")


class _Norm(NamedTuple):
    function: Callable[..., object]
    input: Node
    eps: Argument
    dims: int = 1
    weight: Node | None = None
    bias: Node | None = None


def is_of_last_dim(norm: Node) -> bool:
    """Whether it is `rms_norm` or `layer_norm`, over the last dimension alone."""
    return norm.target in NORMS and len(keywords(norm)["normalized_shape"]) == 1


def _build(new: Builder, out: Node, norm: _Norm) -> list[Node]:
    row = tuple(new.size(norm.input, dim) for dim in range(-norm.dims, 0))
    arguments = {"input": norm.input, "normalized_shape": row, "eps": norm.eps, "out_dtype": dtype(out)}
    vectors = {name: narrowest(each) for name, each in (("weight", norm.weight), ("bias", norm.bias)) if each}
    return new.ours(norm.function, arguments | vectors, {(): (shape(norm.input), dtype(out))})


def _replace(rewriter: Rewriter, out: Node, norm: _Norm) -> Refusal | None:
    """With the cast of its input, or failing that without."""
    refusal = None
    for input in dict.fromkeys((narrowest(norm.input), norm.input)):
        result = rewriter.replace([out], [input], partial(_build, out=out, norm=norm._replace(input=input)))
        if not isinstance(result, Refusal):
            return None
        refusal = result
    return refusal


def from_torchs_functions(rewriter: Rewriter) -> None:
    for node in rewriter.each("rms_norm", "layer_norm"):
        row, weight = argument(node, 1, "normalized_shape"), argument(node, 2, "weight")
        dims = len(value(row)) if isinstance(value(row), (list, tuple)) else 1
        if kind(node) == "rms_norm":
            norm = _Norm(functional.rms_norm, first(node), argument(node, 3, "eps"), dims, weight)
        else:
            eps, bias = argument(node, 4, "eps", 1e-5), argument(node, 3, "bias")
            norm = _Norm(functional.layer_norm, first(node), eps, dims, weight, bias)
        if refusal := _replace(rewriter, node, norm):
            rewriter.refused[node] = str(refusal)


def _bare(node: Argument) -> Argument:
    """Without the casts and the views that led to it."""
    while is_light_cast(node) or kind(node) == "reshape":
        node = first(node)
    return node


def _averaged(node: Argument) -> Node | None:
    """What the node is a mean of."""
    if kind(node := _bare(node)) == "mean":
        return first(node)
    for total, count in [*pairs(node, "div")[:1], *pairs(node, "mul")]:
        if kind(total := _bare(total)) == "sum" and is_number(count) and is_float(first(total)):
            # The probe has one width, so it would pass a constant that suits only that.
            counted = (
                value(count) if kind(node) == "div" else round(1 / count) if isinstance(count, float) and count else 0
            )
            return first(total) if same([counted], shape(first(total))[-1:]) else None
    return None


def _squared(node: Argument) -> Node | None:
    node = _bare(node)
    if kind(node) == "square" or (kind(node) == "pow" and argument(node, 1, "exponent") == 2):
        return first(node)
    return next((a for a, b in pairs(node, "mul") if uncast(a) is uncast(b)), None)


def _uncentred(node: Node) -> Node | None:
    """`x`, if the node is `x - mean(x)`."""
    for x, mean in pairs(_bare(node), "sub")[:1]:
        if _bare(_averaged(mean)) is _bare(x):
            return x
    return None


def _measured(spread: Argument) -> tuple[Callable[..., object], Node] | None:
    """The norm whose statistic this is, and its input."""
    spread = _bare(spread)
    if kind(spread) == "item" and kind(first(spread)) == "var_mean":
        return functional.layer_norm, first(first(spread))
    if kind(spread) == "var":
        return functional.layer_norm, _uncentred(first(spread)) or first(spread)
    if not is_float(deviation := _squared(_averaged(spread))):
        return None
    return (functional.layer_norm, x) if (x := _uncentred(deviation)) else (functional.rms_norm, deviation)


def _is_root(node: Node) -> bool:
    """Of a "sqrt", an "rsqrt" or a "pow"."""
    return kind(node) != "pow" or argument(node, 1, "exponent") in (0.5, -0.5)


def _scaled_by(root: Node) -> Iterator[tuple[Node, Node]]:
    """Each product or quotient of rows with the root or its reciprocal, and those rows."""
    for user in root.users:
        is_reciprocal = kind(user) == "reciprocal" or (kind(user) == "div" and first(user) == 1)
        if is_light_cast(user) or kind(user) in ("reshape", "expand", "expand_as") or is_reciprocal:
            yield from _scaled_by(user)
        for rows, factor in [*pairs(user, "mul"), *pairs(user, "div")[:1]]:
            if factor is root and is_like(rows, user):
                yield user, rows


def _readings(root: Node, norm: _Norm) -> Iterator[tuple[Node, _Norm]]:
    """Each node that may be the norm's result."""
    for out, rows in _scaled_by(root):
        if not is_like(norm.input, out):  # the statistic was taken of another view
            yield out, norm._replace(input=_uncentred(rows) or rows)
            continue
        for scaled, weight in pairs(uncast(rows), "mul"):  # (weight * x) * rstd
            if is_vector_for(weight, out) and is_like(scaled, out) and _bare(rows) is not _bare(norm.input):
                yield out, norm._replace(weight=weight)
        yield out, norm


def from_arithmetic(rewriter: Rewriter) -> None:
    for root in rewriter.each("sqrt", "rsqrt", "pow"):
        if not _is_root(root):
            continue
        sums = [(spread, eps) for spread, eps in pairs(_bare(first(root)), "add") if is_number(eps)]
        spread, eps = sums[0] if sums else (first(root), 0.0)
        if (found := _measured(spread)) is None or not is_float(found[1]):
            if kind(total := _bare(spread)) == "sum" and _squared(first(total)) and any(_scaled_by(root)):
                rewriter.refused[root] = "it divides by a row's length, which xpunorm has no op for"
            continue
        reason = "its statistic does not simply scale its input"
        for out, norm in list(_readings(root, _Norm(found[0], found[1], eps))):
            if (refusal := _replace(rewriter, out, norm)) is None:
                break
            reason = str(refusal)
        else:
            rewriter.refused[root] = reason


def _is_divided_by(node: Node) -> bool:
    for user in node.users:
        if kind(user) == "reciprocal" or any(divisor is node for _, divisor in pairs(user, "div")[:1]):
            return True
        if (
            is_like(user, node)
            and kind(user) in ("cast", "add", "mul", "div", "clamp", "clamp_min")
            and _is_divided_by(user)
        ):
            return True
    return False


def of_other_kinds(rewriter: Rewriter) -> None:
    """Only so that the report names them."""
    for node in rewriter.each(*_OTHER_NORMS, *_OTHER_SPREADS):
        if kind(node) in _OTHER_NORMS:
            rewriter.refused[node] = f"xpunorm has no {kind(node)}"
        elif is_float(node) and _is_divided_by(node):
            rewriter.refused[node] = f"it divides by torch's {kind(node)}, and our ops add eps under the root"
