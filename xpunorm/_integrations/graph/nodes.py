"""The ops that the rewriter may fuse, with one word for each however it is spelled, and walks between nodes."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from ... import functional
from .values import dtype, is_float, is_number, is_tensor, shape, value

Argument = Any  # a node's argument: a node, a constant, or a list of those
Arguments = dict[str, Argument]  # by keyword
Function = Any  # the target of a node
_T = TypeVar("_T")

OPAQUE = "xpunorm_opaque"  # in a node's `meta`: its fake, or an operand's, cannot be trusted
_TRACED_OPS = (torch.ops.xpunorm.traced_norm.v3, torch.ops.xpunorm.traced_gemm.v3)
_KIND = "xpunorm_kind"
_TORCHS_MODULES = {"torch", "torch.functional", "torch.nn.functional", "torch._C._nn", "torch._C._linalg"}
_PYTHONS_MODULES = {"_operator", "builtins", "math"}
_SPELLINGS = {
    "cast": "to type type_as float half bfloat16 double contiguous",
    "reshape": "view view_as reshape reshape_as flatten unflatten squeeze unsqueeze",
    "permute": "permute transpose swapaxes swapdims movedim moveaxis t T mT",
    "expand": "expand expand_as",
    "index": "narrow select",
    "split": "chunk split split_with_sizes tensor_split unbind",
    "blank": "empty_like zeros_like",
    "cat": "cat concat concatenate",
    "sub": "sub subtract",
    "mul": "mul multiply",
    "div": "div truediv true_divide divide",
    "neg": "neg negative",
    "attention": "scaled_dot_product_attention",
}
_SPELLED_ONE_WAY = """real imag view_as_real view_as_complex complex resolve_conj stack flip clone repeat_interleave
    add addcmul pow square sqrt rsqrt reciprocal mean sum var var_mean
    silu sigmoid gelu rms_norm layer_norm linear matmul"""
_KINDS = {spelling: kind for kind, spellings in _SPELLINGS.items() for spelling in spellings.split()}
_KINDS |= {spelling: spelling for spelling in _SPELLED_ONE_WAY.split()}
LISTED = frozenset(_KINDS)  # the names of torch's functions and methods
_OPERAND_COUNTS = {"add": 2, "sub": 2, "mul": 2, "div": 2, "addcmul": 3}  # any other argument changes the formula
VIEWS = ("reshape", "permute", "index", "split", "item", "real", "imag", "view_as_real", "view_as_complex")
MOVES = (*VIEWS, "cast", "neg", "cat", "stack", "flip", "complex", "resolve_conj")  # these combine no two elements


def assigned(blank: Tensor, index: Any, values: Tensor) -> Tensor:  # noqa: ANN401
    """Does `blank[index] = values`, as a call that returns the tensor."""
    blank[index] = values
    return blank


def is_pythons(node: Node) -> bool:
    return node.op == "call_function" and getattr(node.target, "__module__", None) in _PYTHONS_MODULES


def is_ours(node: Node) -> bool:
    return getattr(node.target, "__module__", None) == functional.__name__


def name(node: Node) -> str:
    """Returns the name of the tensor method or attribute, or the torch or Python function, that it calls. Else ""."""
    if OPAQUE in node.meta:
        return ""
    if node.op == "call_method":
        return str(node.target) if is_tensor(node.args[0]) else ""
    if node.target is getattr:
        return str(node.args[1])
    known = is_pythons(node) or getattr(node.target, "__module__", None) in _TORCHS_MODULES
    return getattr(node.target, "__name__", "") if known else ""


def is_told_in_place(node: Node) -> bool:
    """Whether it is a call such as `F.relu(x, inplace=True)`."""
    if not inspect.isfunction(node.target):
        return False
    return bool(inspect.signature(node.target).bind(*node.args, **node.kwargs).arguments.get("inplace"))


def _kind_of_getitem(node: Node) -> str:
    if not is_tensor(node.args[0]):
        return "item"
    parts = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
    if all(part is None or part is ... or part in (slice(None), slice(0, None)) for part in parts):
        return "reshape"
    basic = all(part is None or part is ... or isinstance(part, slice) or is_number(part) for part in parts)
    return "index" if basic else ""


def _is_plain_form(node: Node, found: str) -> bool:
    """Whether none of its arguments makes it more than what the kind `found` stands for."""
    if not is_tensor(node) and found not in ("split", "var_mean"):
        return False
    if found in _OPERAND_COUNTS:
        return len(node.args) + len(node.kwargs) == _OPERAND_COUNTS[found]
    if found == "cast":
        alike = is_float(node) and is_float(source := first(node)) and value(node).device == value(source).device
        return alike and not node.kwargs.keys() & {"memory_format", "copy"}
    if found == "reshape":
        return dtype(node) == dtype(first(node))
    if found == "attention":
        return argument(node, 4, "dropout_p", 0) == 0
    if found == "repeat_interleave":
        return type(argument(node, 1, "repeats")) is int
    return "out" not in node.kwargs and not is_told_in_place(node)


def read_as(node: Node, spelling: str) -> str:
    """Sets and returns the node's kind, as that of a call which is spelled so."""
    if is_ours(node) or node.target in _TRACED_OPS:
        found = "" if OPAQUE in node.meta else "ours"
    elif node.target is assigned or spelling == "getitem":
        found = _kind_of_getitem(node) if spelling == "getitem" else "assigned"
    elif spelling == "add" and len(node.args) == 2 and node.kwargs.keys() == {"alpha"}:
        found = "add_with_alpha"
    else:
        found = _KINDS[spelling] if spelling in _KINDS and _is_plain_form(node, _KINDS[spelling]) else ""
    node.meta[_KIND] = found
    return found


def kind(node: object) -> str:
    """Returns the word for a listed op, and "" for any other node, which no region may hold.

    Listed ops draw no random numbers, and raise for no value. "item" takes one of a tuple of results, "ours" is a call
    of xpunorm, and a "cast" is one between our dtypes on one device.
    """
    if not isinstance(node, Node):
        return ""
    return node.meta[_KIND] if _KIND in node.meta else read_as(node, name(node))


def argument(node: Node, place: int, keyword: str, default: object = None) -> Argument:
    return node.args[place] if place < len(node.args) else node.kwargs.get(keyword, default)


def keywords(node: Node) -> Arguments:
    """Returns a copy of the node's keyword arguments. A call of ours has no others."""
    return dict(node.kwargs)


def first(node: Node) -> Argument:
    """Returns what a function of one tensor, or of one list of them, works on."""
    return node.args[0] if node.args else node.kwargs.get("input", node.kwargs.get("tensors"))


def operands(node: Node) -> list[Node]:
    """Returns the nodes whose values it reads, and not those that only lend it a shape or a dtype."""
    return [first(node)] if kind(node) in ("cast", "reshape", "expand") else node.all_input_nodes


def pairs(node: object, wanted: str) -> list[tuple[Argument, Argument]]:
    """Returns the operands of a node of the wanted kind, such as "mul", in both orders. Another kind has none."""
    if not isinstance(node, Node) or kind(node) != wanted:
        return []
    a, b = first(node), argument(node, 1, "other")
    return [(a, b), (b, a)]


def permutation(node: Node) -> list[int]:
    """Returns, for each dimension of a "permute" node's result, which dimension of its operand that is."""
    sample = torch.empty(tuple(range(len(shape(node)))), device="meta")
    options = {keyword: each for keyword, each in node.kwargs.items() if keyword != "input"}
    return list(call(node.target, (sample, *node.args[1:]), options).shape)


def call(target: Function, args: Sequence[Argument], kwargs: Arguments) -> Argument:
    """Calls a node's target, which is a function or the name of a method."""
    return getattr(args[0], target)(*args[1:], **kwargs) if isinstance(target, str) else target(*args, **kwargs)


def filled(node: Node, results: dict[Node, Argument], of_type: type, stand_in: Argument) -> tuple[Argument, Arguments]:
    """Returns the node's arguments, with results in place of nodes, and `stand_in` for each constant of that type."""
    given = map_arg((node.args, node.kwargs), results.__getitem__)
    args, kwargs = map_aggregate(given, lambda each: stand_in if isinstance(each, of_type) else each)
    return list(args), dict(kwargs)


def reached(starts: Iterable[_T], onward: Callable[[_T], Iterable[_T]]) -> set[_T]:
    """Returns the starts, and all that `onward` leads to from them."""
    found, waiting = set[_T](), list(starts)
    while waiting:
        if (each := waiting.pop()) not in found:
            found.add(each)
            waiting += onward(each)
    return found


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def item(node: Node, index: int) -> Node | None:
    """Returns the node that takes that result from a tuple of them."""
    return next((user for user in node.users if kind(user) == "item" and user.args[1] == index), None)
