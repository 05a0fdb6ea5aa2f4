"""Activation checkpoints, for a graph that runs as it is.

Dynamo's node for one recomputes without the random state, since Inductor makes its random ops repeatable by other
means. Run as it is, its dropout would get another mask in the backward, and the gradients would be wrong.
"""

import operator

import torch.utils.checkpoint
from torch.fx import GraphModule, Node

from ... import _compat
from .nodes import Argument, first


def _nodes_in(module: GraphModule) -> list[Node]:
    return [node for node in module.graph.nodes if _compat.is_checkpoint(node.target)]


def checkpointed(module: GraphModule, *args: Argument, **options: Argument) -> Argument:
    if (context := _compat.checkpoint_context(module)) is not None:
        options["context_fn"] = context
    options["use_reentrant"] = False
    return torch.utils.checkpoint.checkpoint(module.forward, *args, **options)


def restore_random_state(module: GraphModule) -> None:
    """Makes each checkpoint, in any subgraph, recompute with the random state that its forward had."""
    for each in module.modules():
        if isinstance(each, GraphModule) and (nodes := _nodes_in(each)):
            for node in nodes:
                node.target = checkpointed
            each.recompile()


def subgraphs(module: GraphModule) -> list[GraphModule]:
    return [operator.attrgetter(first(node).target)(module) for node in _nodes_in(module)]
