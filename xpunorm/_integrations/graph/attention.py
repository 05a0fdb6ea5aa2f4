"""Spares attention the work that a model does only because it is being traced.

A traced model cannot look at its mask, so it builds one even where that is plainly causal. Attention with a mask
takes slower kernels, and these need a copy of the keys and values for each query head.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from ... import _compat
from .builder import Builder
from .effects import Effects, is_pure, own_storages
from .nodes import ATTENTION, Argument, argument, call, first, kind, name
from .values import STOCK, VALUE, constant, dtype, is_tensor, same, shape, value

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_MOST_BYTES = 2**30  # of any tensor on the way to a mask
_Arguments = dict[str, Argument]


def _is_fixed(node: Node, effects: Effects) -> bool:
    if not node.op.startswith("call") or not is_pure(node) or "empty" in name(node) or not is_tensor(node):
        return False
    is_static = all(constant(size) is not None for size in shape(node))
    return is_static and value(node).numel() * dtype(node).itemsize <= _MOST_BYTES and not effects.is_written(node)


def _fixed_value(mask: Node, effects: Effects) -> Tensor | None:
    """Worked out on the CPU, if it depends on none of the graph's inputs."""
    nodes, waiting = set[Node](), [mask]
    while waiting:
        if (node := waiting.pop()) not in nodes:
            if not _is_fixed(node, effects):
                return None
            nodes.add(node)
            waiting += node.all_input_nodes
    results: dict[Node, Argument] = {}
    for node in sorted(nodes):
        args, kwargs = map_aggregate(
            map_arg((node.args, node.kwargs), results.__getitem__),
            lambda each: torch.device("cpu") if isinstance(each, torch.device) else each,
        )
        results[node] = call(node.target, args, dict(kwargs) | ({"device": "cpu"} if "device" in kwargs else {}))
    return results[mask]


def _instead_of(mask: Node, effects: Effects) -> _Arguments:
    """The arguments that say the same as the mask, if any do."""
    if dtype(mask) != torch.bool or len(shape(mask)) < 2 or (fixed := _fixed_value(mask, effects)) is None:
        return {}
    if fixed.all():
        return {"attn_mask": None}
    rows, columns = fixed.shape[-2:]
    is_causal = 1 < rows == columns and bool((fixed == fixed.new_ones(rows, rows).tril_()).all())
    return {"attn_mask": None, "is_causal": True} if is_causal else {}


def _before_repeating(heads: Node) -> Node | None:
    """The (batch, heads, tokens, width) tensor of which this has each head several times in a row."""
    if name(heads) == "repeat_interleave":
        is_plain = type(argument(heads, 1, "repeats")) is int and argument(heads, 2, "dim") in (1, -3)
        return first(heads) if is_plain else None
    if kind(heads) != "reshape" or kind(wide := first(heads)) != "expand" or kind(first(wide)) != "reshape":
        return None
    if len(shape(source := first(first(wide)))) != 4 or len(shape(wide)) != 5:
        return None
    batch, count, *rest = shape(source)
    times = shape(wide)[2]
    wanted = ((first(wide), (count, 1)), (wide, (count, times)), (heads, (count * times,)))
    return source if all(same(shape(node), (batch, *middle, *rest)) for node, middle in wanted) else None


def _shared_heads(node: Node, given: _Arguments, effects: Effects) -> _Arguments:
    """The key and the value as they were before they were repeated, if attention can read those in their place."""
    sources = {}
    for role in ("key", "value"):
        if (source := _before_repeating(given[role])) is None or not same(shape(given[role])[:2], shape(node)[:2]):
            return {}
        writers = effects.writers(effects.storages(source, given[role]))
        if any(given[role] < each < node for each in writers):
            return {}
        if value(node).requires_grad and any(each > node for each in effects.writers(own_storages(source))):
            return {}
        sources[role] = source
    return sources if same(*(shape(each)[:2] for each in sources.values())) else {}


def _as_tokens(node: Node, given: _Arguments, new: Builder) -> Node:
    """With one token, the query heads that share a key can stand where its tokens would."""
    query = new.torch("unflatten", new.torch("squeeze", given["query"], 2), 1, (constant(shape(given["key"])[1]), -1))
    out = new.add(F.scaled_dot_product_attention, (), given | {"query": query}, None)
    with _compat.without_guards(value(query)):
        out.meta[VALUE] = value(query).new_empty((*shape(query)[:3], shape(node)[3]), dtype=dtype(node))
    return new.torch("unsqueeze", new.torch("flatten", out, 1, 2), 2)


def _can_fold(node: Node, given: _Arguments) -> bool:
    is_alike = same(((1, 1, 1, *shape(given["attn_mask"]))[-3],), (1,)) and constant(shape(given["key"])[1]) is not None
    return is_alike and same(shape(given["query"])[1:3], (shape(node)[1], 1)) and not given.get("is_causal")


def _shares_quickly(node: Node) -> bool:
    """On CUDA and ROCm, only the 16-bit kernels take `enable_gqa`."""
    return value(node).device.type != "cuda" or dtype(node).itemsize == 2


def simplify(module: GraphModule) -> None:
    effects, masks = Effects(module), dict[Node, _Arguments]()
    for node in [node for node in module.graph.nodes if name(node) == ATTENTION and len(shape(node)) == 4]:
        stock = given = dict(zip(_PARAMETERS, node.args, strict=False)) | dict(node.kwargs)
        tensors = [value(each) for each in node.all_input_nodes if is_tensor(each)]
        if given.get("dropout_p", 0) != 0 or not all(_compat.is_plain_fake(t) and not t.is_nested for t in tensors):
            continue  # another kernel would drop other elements
        if (mask := given.get("attn_mask")) is not None and not given.get("is_causal"):
            given = given | (masks[mask] if mask in masks else masks.setdefault(mask, _instead_of(mask, effects)))
        shared, result = _shared_heads(node, given, effects), node
        if shared and given.get("attn_mask") is None and _shares_quickly(node):
            given = given | shared | {"enable_gqa": True}
        elif shared and given.get("attn_mask") is not None and _can_fold(node, given | shared):
            result = _as_tokens(node, given | shared, new := Builder(module.graph, {}, False))
            new.put_for(node, result)
        if given != stock or result is not node:
            result.meta[STOCK] = value(node)
        if result is node and given != stock:
            node.args, node.kwargs = (), given
