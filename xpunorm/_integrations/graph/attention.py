"""Spares attention the work that a model does only because it is being traced.

A traced model cannot look at its mask, so it builds one even where that is plainly causal. Attention with a mask
takes slower kernels, and these need a copy of the keys and values for each query head.
"""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from ... import _compat
from .backward import kept_memory
from .builder import Builder, like
from .effects import is_repeatable
from .hazards import Hazards
from .nodes import Argument, Arguments, Function, argument, call, filled, first, kind, reached, read_as
from .rewriter import Rewriter
from .values import STOCK, VALUE, constant, dtype, fakes, memory, needs_gradient, same, shape, static_bytes, value

_HEADS = ("query", "key", "value")
_PARAMETERS = (*_HEADS, "attn_mask", "dropout_p", "is_causal")
_MOST_BYTES = 2**30  # the most that any tensor on the way to a mask may have
_WIDEST_HEAD = 256  # the widest key that the fast kernels can share between query heads


def _calls(rewriter: Rewriter) -> Iterator[tuple[Node, Arguments]]:
    """Yields each attention whose (batch, heads, tokens, width) tensors need no broadcasting, with its arguments."""
    for node in rewriter.each("attention"):
        given: Arguments = dict(zip(_PARAMETERS, node.args, strict=False)) | dict(node.kwargs)
        is_plain = all(_compat.is_plain_fake(each) and not each.is_nested for each in fakes(*node.all_input_nodes))
        roles = _HEADS[:1] if given.get("enable_gqa") else _HEADS
        if is_plain and len(shape(node)) == 4 and all(same(shape(given[r])[:-2], shape(node)[:2]) for r in roles):
            yield node, given


def _makers(mask: Node, hazards: Hazards) -> list[Node]:
    """Returns the nodes that make the mask, in order, or none if it could differ from one call to the next."""
    nodes = sorted(reached([mask], lambda node: node.all_input_nodes if is_repeatable(node) else ()))
    is_fixed = all(is_repeatable(n) and hazards.is_private(n) and static_bytes(n) <= _MOST_BYTES for n in nodes)
    return nodes if is_fixed else []


def _instead_of(makers: list[Node]) -> Arguments:
    """Returns the arguments that say the same as the mask, if any do. It is worked out on the CPU."""
    results: dict[Node, Argument] = {}
    for node in makers:
        args, kwargs = filled(node, results, torch.device, torch.device("cpu"))
        results[node] = call(node.target, args, kwargs | ({"device": "cpu"} if "device" in kwargs else {}))
    if (mask := results[makers[-1]]).all():
        return {"attn_mask": None}
    rows, columns = mask.shape[-2:]
    is_causal = 1 < rows == columns and bool((mask == mask.new_ones(rows, rows).tril_()).all())
    return {"attn_mask": None, "is_causal": True} if is_causal else {}


def drop_masks(rewriter: Rewriter) -> None:
    """Drops each mask that hides nothing, and has `is_causal` stand for one that is causal."""
    known, spare = dict[Node, Arguments](), set[Node]()
    for node, given in _calls(rewriter):
        mask, scale = given.get("attn_mask"), given.get("scale")
        if mask is None or given.get("is_causal") or dtype(mask) != torch.bool or len(shape(mask)) < 2:
            continue
        # The causal kernels multiply a hidden score, which is minus infinity, by the scale.
        if scale is not None and (isinstance(scale, Node) or not scale >= torch.finfo(torch.float32).tiny):
            continue
        shared = [given[role] for role in _HEADS if not rewriter.hazards.is_private(given[role])]
        if needs_gradient(node) and not memory(*shared) <= kept_memory(node):  # another kernel may keep those
            continue
        if mask not in known:
            makers = _makers(mask, rewriter.hazards)
            known[mask] = _instead_of(makers) if makers else {}
            spare.update(makers)
        if known[mask]:
            node.args, node.kwargs, node.meta[STOCK] = (), given | known[mask], value(node)
    for node in sorted(spare, reverse=True):
        if not node.users:
            rewriter.hazards.erase(node)


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns what attention makes of a boolean mask, and adds to its scores."""
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -torch.inf)


def share_masks(rewriter: Rewriter) -> None:
    """Converts one token's boolean mask once for all layers. Attention would do that in each, with three kernels."""
    readers: dict[tuple[Node, torch.dtype, int], list[tuple[Node, Arguments]]] = {}
    for node, given in _calls(rewriter):
        if (mask := given.get("attn_mask")) is None or dtype(mask) != torch.bool or needs_gradient(node):
            continue
        if same(shape(mask)[-2:-1], [1]) and rewriter.hazards.is_private(mask):
            readers.setdefault((mask, dtype(node), rewriter.hazards.stretch(node)), []).append((node, given))
    for (mask, wanted, _), found in readers.items():
        if len(found) > 1:
            with rewriter.graph.inserting_before(found[0][0]):
                converted = rewriter.graph.call_function(additive, (mask, wanted))
            with _compat.without_guards(value(mask)):
                converted.meta[VALUE] = value(mask).to(wanted)
            for node, given in found:
                node.args, node.kwargs = (), given | {"attn_mask": converted}


def _before_repeating(heads: Node) -> Node | None:
    """Returns the (batch, heads, tokens, width) tensor of which this has each head several times in a row."""
    if kind(heads) == "repeat_interleave":
        return first(heads) if argument(heads, 2, "dim") in (1, -3) else None
    if kind(heads) != "reshape" or kind(wide := first(heads)) != "expand" or kind(first(wide)) != "reshape":
        return None
    if len(shape(source := first(first(wide)))) != 4 or len(shape(wide)) != 5:
        return None
    batch, count, *rest = shape(source)
    times = shape(wide)[2]
    wanted = ((first(wide), (count, 1)), (wide, (count, times)), (heads, (count * times,)))
    return source if all(same(shape(node), (batch, *middle, *rest)) for node, middle in wanted) else None


def attention_on_cuda(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool, **options: Argument) -> Tensor:
    """Repeats the heads after all if flash attention cannot run now, since the next fastest kernel needs that."""
    call = torch.backends.cuda.SDPAParams(query, key, value, None, 0.0, options.get("is_causal", False), enable_gqa)
    if not torch.backends.cuda.can_use_flash_attention(call):
        key, value = (each.repeat_interleave(query.size(1) // key.size(1), 1) for each in (key, value))
        enable_gqa = False
    return F.scaled_dot_product_attention(query, key, value, enable_gqa=enable_gqa, **options)


def _with_gqa(new: Builder, node: Node, given: Arguments) -> list[Node]:
    function = attention_on_cuda if value(node).is_cuda else F.scaled_dot_product_attention
    casts = {role: new.torch("to", given[role], dtype(node)) for role in _HEADS if dtype(given[role]) != dtype(node)}
    made = new.call(function, given | casts | {"enable_gqa": True}, {(): like(node)})  # the casts are autocast's
    read_as(made[0], "scaled_dot_product_attention")
    return made


def _as_tokens(new: Builder, node: Node, given: Arguments) -> list[Node]:
    """Builds the attention of one token, in which the query heads that share a key stand where its tokens would."""
    query = new.torch("unflatten", new.torch("squeeze", given["query"], 2), 1, (constant(shape(given["key"])[1]), -1))
    result = (*shape(query)[:3], shape(node)[3]), dtype(node)
    (out,) = new.call(F.scaled_dot_product_attention, given | {"query": query}, {(): result})
    return [new.torch("unsqueeze", new.torch("flatten", out, 1, 2), 2)]


def _way_to_share(given: Arguments) -> Function | None:
    """Returns the function that builds an attention of those arguments on a fast kernel, if there is one."""
    heads, _, width = map(constant, shape(given["key"])[1:])
    if not all(same(value(given[role]).stride()[-1:], [1]) for role in ("key", "value")):
        return None
    if (mask := given.get("attn_mask")) is None:
        return _with_gqa if width and width <= _WIDEST_HEAD and same(shape(given["value"])[3:], [width]) else None
    is_alike = heads and same((1, 1, 1, *shape(mask))[-3:-2], [1])  # for all heads
    return _as_tokens if is_alike and same(shape(given["query"])[2:3], [1]) and not given.get("is_causal") else None


def share_heads(rewriter: Rewriter) -> None:
    """Makes attention read the keys and values as they were before the model repeated them for each query head."""
    for node, given in _calls(rewriter):
        key, values = (_before_repeating(given[role]) for role in ("key", "value"))
        if key is None or values is None or given.get("enable_gqa") or not same(shape(key)[:2], shape(values)[:2]):
            continue
        if build := _way_to_share(given := given | {"key": key, "value": values}):
            rewriter.replace([node], [], partial(build, node=node, given=given), probed=False)
