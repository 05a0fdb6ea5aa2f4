"""Turns the registered op that a patched model or `xpunorm.nn` leaves in a graph back into a public function.

That costs less in each call, and the other rules can then grow it.
"""

import torch
from torch.fx import Node

from .... import functional
from ..builder import Builder, like
from ..nodes import argument, first, keywords
from ..rewriter import Rewriter
from .norms import NORMS

_AS_TRACED = "input weight bias residual input_bias input_scale modulation_scale modulation_shift gate".split()
_SPEC_KEYWORDS = ("eps", "out_dtype", "backend", "weight_offset", "group_size", "modulation_offset")
_DTYPES = ("sum_dtype", "normalised_dtype", "product_dtype")
_IMPLIED = ("memory_efficient", "center", "keep_sum", "trainable", "activation", "gate_first", *_DTYPES)


def _as_public(node: Node, new: Builder, results: dict[int, Node]) -> list[Node]:
    tensors, spec = dict(zip(argument(node, 1, "names").split(), first(node), strict=True)), keywords(node)
    arguments = tensors | {name: spec[name] for name in _SPEC_KEYWORDS if spec.get(name) is not None}
    if "gate" in tensors:
        arguments |= {"activation": spec.get("activation", "sigmoid"), "gate_first": spec.get("gate_first", False)}
        return new.call(functional.gated_rms_norm, arguments, {(): like(results[0])})
    if spec.get("sum_dtype") is None:
        arguments["normalized_shape"] = (new.size(tensors["input"], -1),)
        return new.call(NORMS[bool(spec.get("center"))], arguments, {(): like(results[0])})
    function = functional.add_layer_norm if spec.get("center") else functional.add_rms_norm
    arguments |= {"residual": tensors.get("residual"), "residual_dtype": spec["sum_dtype"]}
    return new.call(function, arguments, {(index,): like(each) for index, each in results.items()})


def to_functions(rewriter: Rewriter) -> None:
    for node in rewriter.graph.find_nodes(op="call_function", target=torch.ops.xpunorm.traced_norm.v3):
        names, results = set(str(node.args[1]).split()), {argument(user, 1, ""): user for user in node.users}
        known = names <= set(_AS_TRACED) and node.kwargs.keys() <= {*_SPEC_KEYWORDS, *_IMPLIED}
        has_sum = node.kwargs.get("sum_dtype") is not None and node.kwargs.get("keep_sum")
        if known and results.keys() in ([{0}, {0, 1}] if has_sum else [{0}]):
            rewriter.replace(list(results.values()), [], lambda new: _as_public(node, new, results))  # noqa: B023
