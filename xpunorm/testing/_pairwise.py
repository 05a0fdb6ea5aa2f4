"""Makes a few cases that cover every two choices of a table of factors."""

import itertools
import random
from collections.abc import Callable, Iterator
from typing import cast

from .._schema.operands import NORM_INPUTS
from ._case import Case

ABSENT = "absent"
# Their order is part of a case's name, which seeds its values.
_OPERANDS = (
    *dict.fromkeys(("weight", "bias", "residual", "input_bias", *NORM_INPUTS)),
    "norm_weight",
    "bias0",
    "k",
    "q_weight",
    "k_weight",
)
_FIELDS = ("op", "shape", "dtype", "layout", "grads", "outputs", "k_heads", "tables")


def pairwise(
    factors: dict[str, list[object]], is_allowed: Callable[[dict[str, object]], bool]
) -> Iterator[dict[str, object]]:
    """Yields a few choices in which every two values that can go together do. Greedy, from a seeded sample."""
    generator = random.Random(0)
    sample = [{name: generator.choice(values) for name, values in factors.items()} for _ in range(2500)]
    pool = [(choice, set(itertools.combinations(choice.items(), 2))) for choice in sample if is_allowed(choice)]
    missing = set().union(*(pairs for _, pairs in pool))
    while missing:
        choice, pairs = max(pool, key=lambda each: len(missing & each[1]))
        missing -= pairs
        yield choice


def case_of(choice: dict[str, object]) -> Case:
    """Makes the case for a choice.

    A factor such as "cos@" is that operand's mask, and "factor" a number as input_scale.
    """
    options = {name: value for name, value in choice.items() if value != ABSENT}
    fields = {name: options.pop(name) for name in _FIELDS if name in options}
    operands = {name: options.pop(name) for name in _OPERANDS if name in options}
    masks = {name[:-1]: options.pop(name) for name in list(options) if name.endswith("@")}
    fields["masks"] = {name: mask for name, mask in masks.items() if name in operands}
    if "factor" in options:
        options["input_scale"] = options.pop("factor")
    if "group_size" in options:
        width = cast(tuple[int, ...], fields["shape"])[-1]
        options["group_size"] = width // (8 if width == 64 else 5)
    if "quantised" in options:
        options["dtype"] = options.pop("quantised")
    mode = str(options.pop("mode", "train"))
    if mode not in ("train", "infer"):
        options |= {"inplace": "residual"} if mode == "inplace_residual" else {mode: True}
    make: Callable[..., Case] = Case
    return make(**({"grads": "none"} if mode == "infer" else {}) | fields, operands=operands, options=options)
