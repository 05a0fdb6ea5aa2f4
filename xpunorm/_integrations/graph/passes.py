"""The order in which a graph is rewritten."""

import warnings
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from torch.fx import GraphModule

from . import attention, checkpoints, in_place, joins, layout, report, tidy
from .nodes import is_ours
from .report import FusionReport
from .rewriter import Rewriter
from .rules import after, gates, heads, linears, norms, rotations, sums, traced

_Subject = TypeVar("_Subject", Rewriter, GraphModule)
_RULES = (
    norms.from_torchs_functions,
    norms.from_arithmetic,
    norms.of_other_kinds,
    traced.to_functions,
    after.grow,
    rotations.find,
    heads.grow,
    gates.before_norms,
    gates.on_their_own,
    sums.into_norms,
    sums.on_their_own,
    linears.fuse,
)


def _tidy(module: GraphModule) -> None:
    tidy.share_sizes(module)
    tidy.drop_unused(module)
    tidy.drop_repeats(module)


def _apply(rule: Callable[[_Subject], None], subject: _Subject) -> None:
    """The graph is whole between any two replacements, so a model that trips a rule up still runs."""
    try:
        rule(subject)
    except Exception as error:
        name = f"{rule.__module__.rpartition('.')[2]}.{rule.__name__}"
        warnings.warn(f"xpunorm fuses less than it could, as its rule {name} failed: {error!r}", stacklevel=1)


def _rewrite(module: GraphModule) -> FusionReport:
    inner = [_rewrite(each) for each in checkpoints.subgraphs(module)]
    tidy.drop_identities(module)
    in_place.make_pure(module)
    tidy.drop_idle(module)
    _tidy(module)
    rewriter = Rewriter(module)
    for rule in _RULES:
        _apply(rule, rewriter)
    _tidy(module)  # q and k now have the same nodes as tables
    _apply(heads.join, rewriter)
    _apply(attention.simplify, module)
    tidy.drop_unused(module)
    layout.restore(module)
    _apply(joins.split_linears, module)
    tidy.drop_unused(module)
    module.graph.lint()
    module.recompile()
    fused = Counter(node.target.__name__ for node in module.graph.nodes if is_ours(node))
    skipped = {report.place(node): why for node, why in rewriter.refused.items()}
    return report.combined([FusionReport(fused, skipped), *inner])


def rewrite(module: GraphModule) -> FusionReport:
    """In place.

    A thread of its own has none of the caller's modes: no autocast, fake tensors, default device or hooks on saved
    tensors, any of which would change the probes, or be disturbed by them.
    """
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_rewrite, module).result()
