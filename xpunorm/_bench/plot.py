"""Draws bandwidth against width."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from .results import as_text

if TYPE_CHECKING:
    from .._tables.formats import KernelResult

_STYLES = {
    "floor": {"color": "black", "linestyle": "--", "linewidth": 1},
    "sycl": {"color": "#0068b5", "marker": "o", "linewidth": 2},
    "triton": {"color": "#d55e00", "marker": "s", "linewidth": 2},
    "torch": {"color": "#777777", "marker": "v", "linewidth": 1},
    "compile": {"color": "#009e73", "marker": "^", "linewidth": 1},
    "liger": {"color": "#cc79a7", "marker": "D", "linewidth": 1},
    "ipex": {"color": "#e69f00", "marker": "P", "linewidth": 1},
    "vllm": {"color": "#56b4e9", "marker": "X", "linewidth": 1},
}


def one_for_each_width(records: Sequence[KernelResult]) -> list[KernelResult]:
    """Picks one record for each width: the one whose size is nearest to the usual, so that a line's points compare."""
    usual = statistics.median([record["bytes"] for record in records] or [0])
    nearest_last = sorted(records, key=lambda record: (record["width"], -abs(record["bytes"] - usual)))
    return list({record["width"]: record for record in nearest_last}.values())


def draw(records: Sequence[KernelResult], title: str, path: Path) -> None:
    """Writes a plot with one panel for each op, stage and dtype."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise RuntimeError("--plot needs matplotlib; install xpunorm's `bench` extra") from None
    records = [record for record in records if not record["out_features"] and not record["heads"]]
    if not records:
        raise ValueError("--plot draws the norms, and these results hold none")
    ops = list(dict.fromkeys(record["op"] for record in records))
    kinds = list(dict.fromkeys((record["stage"], record["dtype"]) for record in records))
    figure = Figure(figsize=(max(6, 3.8 * len(kinds)), 2.9 * len(ops) + 0.9), layout="constrained")
    legend = {}
    for op, panels in zip(ops, figure.subplots(len(ops), len(kinds), squeeze=False, sharey=True), strict=True):
        panels[0].set_ylabel("GB/s")
        for kind, panel in zip(kinds, panels, strict=True):
            own = one_for_each_width([r for r in records if (r["op"], r["stage"], r["dtype"]) == (op, *kind)])
            panel.set_visible(bool(own))
            for name, style in _STYLES.items():
                if points := [
                    (r["width"], r["bytes"] / r["microseconds"][name] / 1e3) for r in own if name in r["microseconds"]
                ]:
                    (legend[name],) = panel.plot(*zip(*points, strict=True), markersize=3.5, **style)
            panel.set_title(f"{op} {kind[0]}, {kind[1]}", fontsize=10)
            panel.set_xscale("log", base=2)
            panel.xaxis.set_major_formatter("{x:.0f}")
            panel.set_xlabel("width")
            panel.grid(alpha=0.25)
    figure.axes[0].set_ylim(bottom=0)
    figure.suptitle(title if title.isprintable() else as_text(title), parse_math=False)
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=len(legend), frameon=False)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
