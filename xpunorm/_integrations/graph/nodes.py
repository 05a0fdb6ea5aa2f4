"""One word for each kind of node, however the model spelled it, and ways to walk between nodes."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ... import functional
from .values import dtype, is_float, is_number, is_tensor, shape, value

Argument = Any  # of a node: a node, a constant, or a list of those

_KIND = "xpunorm_kind"
_TORCHS_MODULES = {"torch", "torch.functional", "torch.nn.functional", "torch._C._nn", "torch._C._linalg"}
_PYTHONS_MODULES = {"_operator", "builtins", "math"}
_SPELLINGS = {
    "cast": "to type type_as float half bfloat16 double contiguous",
    "reshape": "view view_as reshape reshape_as flatten unflatten squeeze unsqueeze",
    "permute": "permute transpose swapaxes swapdims movedim moveaxis t T mT",
    "index": "narrow select",
    "split": "chunk split split_with_sizes tensor_split unbind",
    "blank": "empty_like zeros_like",
    "cat": "concat concatenate",
    "sub": "subtract",
    "mul": "multiply",
    "div": "truediv true_divide divide",
    "neg": "negative",
}
_KINDS = {spelling: kind for kind, spellings in _SPELLINGS.items() for spelling in spellings.split()}
ATTENTION = "scaled_dot_product_attention"
VIEWS = ("reshape", "permute", "index", "split", "item", "real", "imag", "view_as_real", "view_as_complex")


def assigned(blank: Tensor, index: Any, values: Tensor) -> Tensor:  # noqa: ANN401
    """`blank[index] = values`, for a tensor that nothing has read yet, which makes it as good as a pure function."""
    blank[index] = values
    return blank


def is_pythons(node: Node) -> bool:
    return node.op == "call_function" and getattr(node.target, "__module__", None) in _PYTHONS_MODULES


def is_ours(node: Node) -> bool:
    return getattr(node.target, "__module__", None) == functional.__name__


def name(node: Node) -> str:
    """Of a tensor's method or attribute, or of a function of torch's or of Python's. Empty for any other."""
    if node.op == "call_method":
        return str(node.target) if is_tensor(node.args[0]) else ""
    if node.target is getattr:
        return str(node.args[1])
    known = is_pythons(node) or getattr(node.target, "__module__", None) in _TORCHS_MODULES
    return getattr(node.target, "__name__", "") if known else ""


def _kind_of_getitem(node: Node) -> str:
    if not is_tensor(node.args[0]):
        return "item"
    parts = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
    if all(part is None or part is ... or part in (slice(None), slice(0, None)) for part in parts):
        return "reshape"
    basic = all(part is None or part is ... or isinstance(part, slice) or is_number(part) for part in parts)
    return "index" if basic else "gather"


def _kind(node: Node) -> str:
    if is_ours(node) or node.target is assigned:
        return "ours" if is_ours(node) else "assigned"
    spelling = name(node)
    if spelling == "getitem":
        return _kind_of_getitem(node)
    found = _KINDS.get(spelling, spelling)
    if found not in ("cast", "reshape", "permute"):
        return found
    if not is_tensor(node) or not is_tensor(source := first(node)):
        return ""
    if found != "cast":
        return found if dtype(node) == dtype(source) else ""
    alike = is_float(node) and is_float(source) and value(node).device == value(source).device
    return found if alike and not node.kwargs.keys() & {"memory_format", "copy"} else ""


def kind(node: object) -> str:
    """A word of `_SPELLINGS`; "item" of a tuple; "ours"; "assigned"; or else its `name`.

    A "cast" is one between our dtypes, on one device.
    """
    if not isinstance(node, Node):
        return ""
    if (known := node.meta.get(_KIND)) is None or known[0] is not node.target:
        known = node.meta[_KIND] = (node.target, _kind(node))
    return known[1]


def argument(node: Node, place: int, keyword: str, default: object = None) -> Argument:
    return node.args[place] if place < len(node.args) else node.kwargs.get(keyword, default)


def function_of(node: Node) -> Callable[..., object]:
    assert callable(node.target)
    return node.target


def keywords(node: Node) -> dict[str, Argument]:
    """A copy of them. A call of ours has no other arguments."""
    return dict(node.kwargs)


def first(node: Node) -> Argument:
    """What a function of one tensor, or of one list of them, works on."""
    return node.args[0] if node.args else node.kwargs.get("input", node.kwargs.get("tensors"))


def operands(node: Node) -> list[Node]:
    """The nodes whose values it reads, and not those that only lend it a shape or a dtype."""
    return [first(node)] if kind(node) in ("cast", "reshape") else node.all_input_nodes


def pairs(node: object, wanted: str) -> list[tuple[Argument, Argument]]:
    """The two operands of an "add" or a "mul", in both orders. There are none for a node of another kind."""
    if not isinstance(node, Node) or kind(node) != wanted:
        return []
    a, b = first(node), argument(node, 1, "other")
    return [(a, b), (b, a)]


def permutation(node: Node) -> list[int]:
    """Of a "permute": for each dimension of its result, which of its operand's that is."""
    sample = torch.empty(tuple(range(len(shape(node)))), device="meta")
    options = {keyword: each for keyword, each in node.kwargs.items() if keyword != "input"}
    return list(call(node.target, (sample, *node.args[1:]), options).shape)


def call(target: Any, args: tuple[Argument, ...], kwargs: dict[str, Argument]) -> Argument:  # noqa: ANN401
    """A node's target is a function, or the name of a method."""
    return getattr(args[0], target)(*args[1:], **kwargs) if isinstance(target, str) else target(*args, **kwargs)


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def item(node: Node, index: int) -> Node | None:
    """The node that takes that result from a tuple of them."""
    return next((user for user in node.users if kind(user) == "item" and user.args[1] == index), None)


def is_light_cast(node: object) -> bool:
    """One that our ops can skip. To or from float64 it would change their arithmetic, and the default eps."""
    return (
        isinstance(node, Node)
        and kind(node) == "cast"
        and (dtype(node) == torch.float64) == (dtype(first(node)) == torch.float64)
    )


def before_casts(node: Argument) -> Iterator[Argument]:
    """The node, and then what each cast that led to it was given."""
    yield node
    while is_light_cast(node):
        yield (node := first(node))


def uncast(node: Argument) -> Argument:
    return list(before_casts(node))[-1]


def narrowest(node: Argument) -> Argument:
    """The same values in the fewest bytes: the node as it was before any casts that widened it."""
    while is_light_cast(node) and torch.promote_types(dtype(node), dtype(first(node))) == dtype(node):
        node = first(node)
    return node


def private(node: Argument) -> Node | None:
    """What is before its casts, if nothing else reads that or any of them."""
    chain = list(before_casts(node))
    return chain[-1] if all(isinstance(each, Node) and len(each.users) == 1 for each in chain) else None
