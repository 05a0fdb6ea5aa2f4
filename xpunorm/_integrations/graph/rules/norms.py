"""Finds each norm, however it is spelled, and makes a bare `rms_norm` or `layer_norm` of it.

In arithmetic, a norm is some rows times the inverse root of their own mean square or variance. Each link of that is
matched node by node, with only casts and reshapes between them.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch.fx import Node

from .... import functional
from ..builder import Builder
from ..nodes import Argument, Function, argument, first, keywords, kind, name, pairs
from ..rewriter import Rewriter
from ..values import constant, dtype, is_float, is_like, is_number, is_vector_for, same, shape, value
from .casts import is_light_cast, narrowest, uncast

NORMS = (functional.rms_norm, functional.layer_norm)
_OTHER_NORMS = ("group_norm", "batch_norm", "instance_norm", "normalize", "local_response_norm")
_OTHER_SPREADS = ("std", "norm", "linalg_norm", "linalg_vector_norm")


class _Norm(NamedTuple):
    function: Function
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
    vectors = {role: narrowest(each) for role, each in (("weight", norm.weight), ("bias", norm.bias)) if each}
    return new.call(norm.function, arguments | vectors, {(): (shape(norm.input), dtype(out))})


def _replace(rewriter: Rewriter, out: Node, norm: _Norm) -> bool:
    """Takes in the cast of the norm's input too, where that can be done."""
    norms = (norm._replace(input=input) for input in dict.fromkeys((narrowest(norm.input), norm.input)))
    return any(rewriter.replace([out], [each.input], partial(_build, out=out, norm=each)) for each in norms)


def from_torchs_functions(rewriter: Rewriter) -> None:
    for node in rewriter.each("rms_norm", "layer_norm"):
        row, weight = argument(node, 1, "normalized_shape"), argument(node, 2, "weight")
        dims = len(value(row)) if isinstance(value(row), (list, tuple)) else 1
        if kind(node) == "rms_norm":
            if (eps := argument(node, 3, "eps")) is None:  # spelled out, or a wider weight would later change it
                eps = torch.finfo(torch.promote_types(dtype(first(node)), torch.float32)).eps
                node.args, node.kwargs = (first(node), row, weight, eps), {}
            norm = _Norm(functional.rms_norm, first(node), eps, dims, weight)
        else:
            eps, bias = argument(node, 4, "eps", 1e-5), argument(node, 3, "bias")
            norm = _Norm(functional.layer_norm, first(node), eps, dims, weight, bias)
        if not _replace(rewriter, node, norm):
            rewriter.refused[node] = rewriter.reason


def _origin(node: Argument) -> Argument:
    """Returns the node as it was before the casts and the views that led to it."""
    while is_light_cast(node) or kind(node) == "reshape":
        node = first(node)
    return node


def _are_same_rows(a: Node | None, b: Node) -> bool:
    return a is not None and _origin(a) is _origin(b) and same(shape(a)[-1:], shape(b)[-1:])


def _is_one_per_row(statistic: Argument, rows: Node) -> bool:
    return is_float(statistic) and same(shape(statistic), (*shape(rows)[:-1], 1))


def _reduced(node: Node) -> Node | None:
    """Returns the rows of a mean, a sum or a variance, if it is taken over each of them."""
    rows, dims = first(node), argument(node, 1, "dim")
    dims = list(dims) if isinstance(dims, (list, tuple)) else [dims]
    return rows if is_float(rows) and dims in ([-1], [len(shape(rows)) - 1]) else None


def _averaged(node: Argument) -> Node | None:
    """Returns the rows of which the node is the means."""
    if kind(node := _origin(node)) == "mean":
        return _reduced(node)
    if kind(node) == "item" and kind(first(node)) == "var_mean" and node.args[1] == 1:
        return _reduced(first(node))
    for total, number in [*pairs(node, "div")[:1], *pairs(node, "mul")]:
        if kind(total := _origin(total)) == "sum" and is_number(number) and (rows := _reduced(total)):
            width = shape(rows)[-1]
            fits = same([value(number)], [width]) if kind(node) == "div" else number == 1 / (constant(width) or -1) > 0
            return rows if fits else None
    return None


def _squared(node: Argument) -> Node | None:
    """Returns the rows of which the node is the squares."""
    if kind(square := _origin(node)) == "square" or (kind(square) == "pow" and argument(square, 1, "exponent") == 2):
        rows = first(square)
    else:
        rows = next((a for a, b in pairs(square, "mul") if uncast(a) is uncast(b)), None)
    return rows if is_float(rows) and same(shape(rows)[-1:], shape(node)[-1:]) else None


def _uncentred(node: Node) -> Node | None:
    """Returns `x`, if the node is `x - mean(x)`."""
    for x, mean in pairs(_origin(node), "sub")[:1]:
        if is_float(x) and _is_one_per_row(mean, x) and _are_same_rows(_averaged(mean), x):
            return x if same(shape(x)[-1:], shape(node)[-1:]) else None
    return None


def _measured(spread: Argument) -> tuple[Function, Node] | None:
    """Returns the norm whose statistic this is, and its input."""
    spread = _origin(spread)
    if kind(spread) == "item" and kind(first(spread)) == "var_mean" and spread.args[1] == 0:
        spread = first(spread)
    if kind(spread) in ("var", "var_mean"):
        is_biased = spread.kwargs.get("correction") == 0 or argument(spread, 2, "unbiased") is False
        rows = _reduced(spread) if is_biased else None
        return (functional.layer_norm, _uncentred(rows) or rows) if rows else None
    if (deviation := _squared(_averaged(spread))) is None:
        return None
    return (functional.layer_norm, x) if (x := _uncentred(deviation)) else (functional.rms_norm, deviation)


def _scaled_by(factor: Node, is_inverse: bool) -> Iterator[tuple[Node, Node]]:
    """Yields each node that divides rows by a root, and those rows. `factor` has the roots, or their inverses."""
    for user in factor.users:
        if (is_light_cast(user) or kind(user) == "reshape") and first(user) is factor:
            yield from _scaled_by(user, is_inverse)
        elif kind(user) == "reciprocal" or (kind(user) == "div" and first(user) == 1):
            yield from _scaled_by(user, not is_inverse)
        is_expanded = kind(user) == "expand" and first(user) is factor
        for out in user.users if is_expanded else (user,):
            for rows, own in pairs(out, "mul") if is_inverse else pairs(out, "div")[:1]:
                if own is (user if is_expanded else factor) and is_like(rows, out) and _is_one_per_row(factor, rows):
                    yield out, rows


def _readings(scaled: Node, norm: _Norm) -> Iterator[_Norm]:
    """Yields the norm with each input that it could take, if the rows that are scaled are those that it measured."""
    weighted = [(x, weight) for x, weight in pairs(uncast(scaled), "mul") if is_vector_for(weight, scaled)]
    for rows, weight in [(scaled, None), *weighted]:  # as in `weight * x * rstd`
        x = _uncentred(rows) if norm.function is functional.layer_norm and is_float(rows) else rows
        if is_float(x) and _are_same_rows(x, norm.input):
            inputs = dict.fromkeys(each for each in (x, norm.input, _origin(x)) if is_like(each, scaled))
            yield from (norm._replace(input=each, weight=weight) for each in inputs)


def _fuse(rewriter: Rewriter, root: Node, is_inverse: bool) -> str | None:
    """Fuses the norm that takes this root. Returns a reason if it looks like one, and stays as it is."""
    sums = [(spread, eps) for spread, eps in pairs(_origin(first(root)), "add") if is_number(eps)]
    spread, eps = sums[0] if sums else (first(root), 0.0)
    products = list(_scaled_by(root, is_inverse))
    if found := _measured(spread):
        readings = [(out, norm) for out, scaled in products for norm in _readings(scaled, _Norm(*found, eps))]
        if any(_replace(rewriter, *each) for each in readings):
            return None
        return rewriter.reason if readings else "its statistic does not simply scale the rows that it measures"
    if kind(total := _origin(spread)) == "sum" and products and _squared(first(total)):
        return "it divides by a row's length, which xpunorm has no op for"
    is_spread = kind(total) == "var" or (kind(total) == "mean" and _squared(first(total)))
    return "its statistic is not the mean square or the biased variance of each row" if is_spread else None


def from_arithmetic(rewriter: Rewriter) -> None:
    for root in rewriter.each("sqrt", "rsqrt", "pow"):
        exponent = {"sqrt": 0.5, "rsqrt": -0.5}.get(kind(root)) or argument(root, 1, "exponent")
        if exponent in (0.5, -0.5) and (reason := _fuse(rewriter, root, exponent == -0.5)):
            rewriter.refused[root] = reason


def _is_divided_by(node: Node) -> bool:
    for user in node.users:
        if kind(user) == "reciprocal" or any(divisor is node for _, divisor in pairs(user, "div")[:1]):
            return True
        adjusts = kind(user) in ("cast", "add", "mul", "div") or name(user) in ("clamp", "clamp_min")
        if adjusts and is_like(user, node) and _is_divided_by(user):
            return True
    return False


def of_other_kinds(rewriter: Rewriter) -> None:
    """Changes nothing, but has the report name the norms that xpunorm has no op for."""
    for node in rewriter.graph.nodes:
        if name(node) in _OTHER_NORMS:
            rewriter.refused[node] = f"xpunorm has no {name(node)}"
        elif name(node) in _OTHER_SPREADS and is_float(node) and _is_divided_by(node):
            rewriter.refused[node] = f"it divides by torch's {name(node)}, and our ops add eps under the root"
