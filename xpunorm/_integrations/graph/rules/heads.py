"""Grows a rotation backwards over the norm before it, and then joins q's with k's."""

from collections.abc import Callable, Iterator

import torch
from torch.fx import Node

from .... import functional
from ...._core.layout import inverse
from ..builder import Builder
from ..nodes import Arguments, argument, first, item, keywords, kind, only_user, permutation
from ..rewriter import Build, Rewriter
from ..tidy import share_tables
from ..values import dtype, is_like, same, shape, value
from .casts import is_light_cast, narrowest
from .norms import is_of_last_dim

_TABLES = ("cos", "sin")
_OF_A_NORM = {"weight": "q_weight", "eps": "eps", "weight_offset": "weight_offset", "backend": "backend"}
Growth = tuple[list[Node], Build]  # the rows, and their replacement


def _rotated(new: Builder, arguments: Arguments) -> Node:
    return new.call(functional.qk_norm_rope, arguments, {(0,): (shape(arguments["q"]), arguments["out_dtype"])})[0]


def _with_tables(arguments: Arguments, change: Callable[[Node, int], Node]) -> Arguments:
    """Applies `change` to each table, and tells it how many more dimensions the table has for a row than q has."""
    more = 2 if arguments["sin"] is None else 0
    return arguments | {name: change(arguments[name], more) for name in _TABLES if arguments[name] is not None}


def _before_permutation(arguments: Arguments) -> Growth | None:
    """Moves a rotation before the model's transpose of (tokens, heads), where the rows suit the kernel."""
    q = arguments["q"]
    if kind(q) != "permute" or arguments["norm"] == "all_heads" or (order := permutation(q))[-1] != len(order) - 1:
        return None

    def build(new: Builder) -> list[Node]:
        turned = _with_tables(
            arguments, lambda table, more: new.permuted(table, [*inverse(order), *range(len(order), len(order) + more)])
        )
        return [new.permuted(_rotated(new, turned | {"q": first(q)}), order)]

    return [first(q)], build


def _norm_arguments(norm: Node) -> Arguments | None:
    """Returns the arguments of `qk_norm_rope` that make it do this norm, if nothing else reads the norm."""
    if norm.target is not functional.rms_norm or len(norm.users) > 1 or not is_of_last_dim(norm):
        return None
    own = {name: each for name, each in norm.kwargs.items() if name not in ("input", "normalized_shape", "out_dtype")}
    return {_OF_A_NORM[name]: each for name, each in own.items()} if own.keys() <= _OF_A_NORM.keys() else None


def _over_norm(arguments: Arguments) -> Growth | None:
    q = arguments["q"]
    splits = kind(q) == "reshape" and len(q.users) == 1 and same(shape(q)[:-2], shape(first(q))[:-1])
    norm = first(q) if splits else q
    if arguments["norm"] is not None or (steps := _norm_arguments(norm)) is None:
        return None
    rows = keywords(norm)["input"]

    def build(new: Builder) -> list[Node]:
        heads = new.torch("unflatten", rows, -1, (-1, new.size(q, -1))) if splits else rows
        return [_rotated(new, arguments | steps | {"q": heads, "norm": "all_heads" if splits else "head"})]

    return [rows], build


def _over_cast(arguments: Arguments) -> Growth | None:
    rows = narrowest(arguments["q"])
    return None if rows is arguments["q"] else ([rows], lambda new: [_rotated(new, arguments | {"q": rows})])


def _before_concatenation(arguments: Arguments) -> Growth | None:
    """Moves a rotation before the `cat` of text and image tokens, so that each part can join its own norm."""
    q = arguments["q"]
    if kind(q) != "cat" or len(q.users) > 1 or arguments["norm"] is not None:
        return None
    parts, rank = list(first(q)), len(shape(q))
    dim = argument(q, 1, "dim", 0) % rank - rank
    if dim == -1 or not all(len(shape(each)) == rank and _norm_arguments(each) is not None for each in parts):
        return None

    def build(new: Builder) -> list[Node]:
        rotated, sizes = [], [new.size(keywords(each)["input"], dim) for each in parts]
        for at, part in enumerate(parts):

            def own_part(table: Node, more: int, at: int = at) -> Node:
                is_shared = len(shape(table)) < more - dim or same([shape(table)[dim - more]], [1])
                return table if is_shared else new.index(new.torch("split_with_sizes", table, sizes, dim - more), at)

            rotated.append(_rotated(new, _with_tables(arguments, own_part) | {"q": part}))
        return [new.torch(torch.cat, rotated, dim)]

    return parts, build


def _grow(rewriter: Rewriter, rotation: Node) -> bool:
    if (out := item(rotation, 0)) is None or keywords(rotation)["k"] is not None:
        return False
    arguments = keywords(rotation)
    if (user := only_user(out)) is not None and is_light_cast(user) and is_like(user, out):
        if rewriter.replace([user], [], lambda new: [_rotated(new, arguments | {"out_dtype": dtype(user)})]):
            return True
    for find in (_over_norm, _before_permutation, _over_cast, _before_concatenation):
        if (growth := find(arguments)) and rewriter.replace([out], *growth, probed=find is not _before_concatenation):
            return True
    return False


def grow(rewriter: Rewriter) -> None:
    while any([_grow(rewriter, each) for each in rewriter.each(functional.qk_norm_rope)]):  # noqa: C419
        pass


def _sides(rewriter: Rewriter) -> Iterator[tuple[Node, Node]]:
    """Yields each rotation with the last one before it that has the same tables and options, and is still alone."""
    last: dict[str, Node] = {}
    for k in rewriter.each(functional.qk_norm_rope):
        rows, weight = keywords(k)["q"], k.kwargs.get("q_weight")
        options = {name: each for name, each in sorted(k.kwargs.items()) if name not in ("q", "q_weight")}
        key = repr((options, value(rows).dtype, weight and value(weight).dtype))
        if (q := last.get(key)) is not None and q.users:
            yield q, k
        last[key] = k


def join(rewriter: Rewriter) -> None:
    share_tables(rewriter.hazards)
    for q, k in _sides(rewriter):
        outputs = [each for each in (item(q, 0), item(k, 0)) if each is not None]
        if not same(*((*shape(each)[:-2], shape(each)[-1]) for each in outputs)):
            continue
        arguments = keywords(q) | {"k": keywords(k)["q"]}
        arguments |= {"k_weight": keywords(k)["q_weight"]} if "q_weight" in arguments else {}
        rewriter.call({(at,): each for at, each in enumerate(outputs)}, [], functional.qk_norm_rope, arguments)
