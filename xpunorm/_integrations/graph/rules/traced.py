"""Turns the registered ops that `optimize`, `patch` or `xpunorm.nn` leave in a graph back into public functions.

That costs less in each call, and the other rules can then grow them.
"""

import torch
from torch.fx import Graph, Node

from .... import functional
from .. import report
from ..builder import Builder, like
from ..nodes import argument, first, item, keywords, only_user
from ..rewriter import Rewriter
from ..values import VALUE, value
from .norms import NORMS

_AS_TRACED = "input weight bias residual input_bias input_scale modulation_scale modulation_shift gate".split()
_SPEC_KEYWORDS = ("eps", "out_dtype", "backend", "weight_offset", "group_size", "modulation_offset")
_DTYPES = ("sum_dtype", "normalised_dtype", "product_dtype")
_IMPLIED = ("memory_efficient", "center", "keep_sum", "trainable", "activation", "gate_first", *_DTYPES)
_OF_A_LINEAR = {"input", "weight0", "scale0", "zero_point0", "codebook0", "bias0"}
_LINEAR_KEYWORDS = {"eps", "out_dtype", "operand_dtype", "backend", "trainable", "high_first"}
_WEIGHT_PARTS = functional.QuantizedWeight._fields[1:]
_OF_THE_PUBLIC_OP = {*_WEIGHT_PARTS, "out_dtype", "backend"}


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


def _as_linear(node: Node, new: Builder, result: Node) -> list[Node]:
    tensors, spec = dict(zip(argument(node, 1, "names").split(), first(node), strict=True)), keywords(node)
    parts = (tensors.get(f"{name}0") for name in ("weight", "scale", "zero_point", "codebook"))
    weight = functional.QuantizedWeight._make((*parts, bool(spec.get("high_first"))))
    arguments = {"input": tensors["input"], "weight": weight, "bias": tensors.get("bias0")}
    arguments |= {name: spec.get(name) for name in ("out_dtype", "backend")}
    return new.call(functional.linear, arguments, {(): like(result)})


def respell_quantised_linears(graph: Graph) -> None:
    """Turns each call of the public op for one quantised weight into the function, before it is taken for a barrier."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.xpunorm.linear.quantized):
        options, result = keywords(node), item(node, 0)
        if len(node.args) != 3 or len(node.args[1]) != 1 or options.keys() != _OF_THE_PUBLIC_OP:
            continue
        if result is not None and only_user(node) is result:
            (data,), (bias,) = argument(node, 1, "weight"), argument(node, 2, "bias")
            weight = functional.QuantizedWeight(data, *(options.pop(name)[0] for name in _WEIGHT_PARTS))
            node.target, node.meta[VALUE] = functional.linear, value(result)
            node.kwargs, node.args = {"input": first(node), "weight": weight, "bias": bias, **options}, ()
            result.replace_all_uses_with(node)
            graph.erase_node(result)


def quantised_linears(rewriter: Rewriter) -> None:
    for node in rewriter.graph.find_nodes(op="call_function", target=torch.ops.xpunorm.traced_gemm.v3):
        names, result = set(str(node.args[1]).split()), only_user(node)
        if result and "scale0" in names and names <= _OF_A_LINEAR and node.kwargs.keys() <= _LINEAR_KEYWORDS:
            for made in rewriter.replace([result], [], lambda new: _as_linear(node, new, result), probed=False):  # noqa: B023
                report.take_place(made, node)


def norms(rewriter: Rewriter) -> None:
    for node in rewriter.graph.find_nodes(op="call_function", target=torch.ops.xpunorm.traced_norm.v3):
        names, results = set(str(node.args[1]).split()), {argument(user, 1, ""): user for user in node.users}
        known = names <= set(_AS_TRACED) and node.kwargs.keys() <= {*_SPEC_KEYWORDS, *_IMPLIED}
        has_sum = node.kwargs.get("sum_dtype") is not None and node.kwargs.get("keep_sum")
        if known and results.keys() in ([{0}, {0, 1}] if has_sum else [{0}]):
            rewriter.replace(list(results.values()), [], lambda new: _as_public(node, new, results))  # noqa: B023
