"""The order in which a graph is rewritten."""

import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from torch.fx import Graph, GraphModule

from . import attention, backward, checkpoints, effects, in_place, layout, report, tidy, views
from .hazards import Hazards
from .nodes import is_ours
from .report import FusionReport
from .rewriter import Rewriter
from .rules import after, gates, heads, linears, norms, rotations, sums, traced

_RULES = (
    norms.from_torchs_functions,
    norms.from_arithmetic,
    norms.of_other_kinds,
    traced.norms,
    traced.quantised_linears,
    after.grow,
    rotations.find,
    heads.grow,
    gates.before_norms,
    gates.on_their_own,
    sums.into_norms,
    sums.on_their_own,
    linears.note_obstacles,
    linears.after_norms,
    linears.on_their_own,
    heads.join,
    attention.drop_masks,
    attention.share_heads,
    attention.share_masks,
)


def _prepare(graph: Graph) -> Hazards:
    """Clears the way for the rules."""
    traced.respell_quantised_linears(graph)
    effects.correct_fakes(graph)
    backward.note_functions(graph)
    tidy.drop_identities(graph)
    tidy.share_sizes(graph)
    tidy.drop_unused(Hazards(graph))
    in_place.name_versions(graph)
    hazards = Hazards(graph)
    tidy.drop_idle(hazards)
    tidy.share_repeats(hazards)
    tidy.drop_unused(hazards)
    return hazards


def _rewrite(module: GraphModule) -> FusionReport:
    inner = [_rewrite(each) for each in checkpoints.subgraphs(module)]
    rewriter = Rewriter(hazards := _prepare(module.graph))
    for rule in _RULES:
        try:
            rule(rewriter)
        except Exception as error:  # the graph is whole between any two replacements, so the model still runs
            name = f"{rule.__module__.rpartition('.')[2]}.{rule.__name__}"
            warnings.warn(f"xpunorm fuses less than it could, as its rule {name} failed: {error!r}", stacklevel=1)
    tidy.drop_unused(hazards)
    layout.restore(hazards)
    views.shorten(hazards)
    module.graph.lint()
    module.recompile()
    fused = Counter(node.target.__name__ for node in module.graph.nodes if is_ours(node))
    skipped = {report.place(node): why for node, why in rewriter.refused.items()}
    return report.combined([FusionReport(fused, skipped, linears=rewriter.slow_linears), *inner])


def rewrite(module: GraphModule) -> FusionReport:
    """Rewrites the module in place.

    A thread of its own has none of the caller's modes: no autocast, fake tensors, default device or hooks on saved
    tensors, any of which would change the probes, or be disturbed by them.
    """
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_rewrite, module).result()
