"""The order in which a graph is rewritten."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from torch.fx import GraphModule

from . import checkpoints, in_place, layout, report, tidy
from .nodes import is_ours
from .report import FusionReport
from .rewriter import Rewriter
from .rules import after, gates, heads, linears, norms, rotations, sums

_RULES = (
    norms.from_torchs_functions,
    norms.from_arithmetic,
    norms.from_our_traced_op,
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
    tidy.drop_idle(module)
    tidy.drop_repeats(module)


def _rewrite(module: GraphModule) -> FusionReport:
    inner = [_rewrite(each) for each in checkpoints.subgraphs(module)]
    tidy.drop_idle(module)
    in_place.make_pure(module)
    _tidy(module)
    rewriter = Rewriter(module)
    for rule in _RULES:
        rule(rewriter)
    _tidy(module)  # q and k now have the same nodes as tables
    heads.join(rewriter)
    layout.restore(module)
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
