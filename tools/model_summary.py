"""The whole models' speed-ups on stock, as a table and as a plot, and their first calls."""

from collections.abc import Sequence
from pathlib import Path

from xpunorm._bench import results
from xpunorm._bench.models import STOCK
from xpunorm._tables.formats import OverheadResult

_WORK = {
    "Llama decoding, from Python": "llama decode bfloat16: called from Python",
    "Qwen3 decoding, from Python": "qwen3 decode bfloat16: called from Python",
    "Llama decoding, graph replay": "llama decode bfloat16: replayed as a graph",
    "Qwen3 decoding, graph replay": "qwen3 decode bfloat16: replayed as a graph",
    "Qwen3 training, GPU time": "qwen3 train bfloat16: GPU time",
    "Flux step, GPU time": "flux forward bfloat16: GPU time",
    "Wan step, GPU time": "wan forward bfloat16: GPU time",
}
_COLOURS = {
    "xpunorm on sycl": "#0068b5",
    "xpunorm on triton": "#d55e00",
    "xpunorm_inductor on triton": "#e69f00",
    "inductor": "#009e73",
    "liger": "#cc79a7",
}


def _speed_ups(records: Sequence[OverheadResult]) -> dict[str, tuple[float, dict[str, float]]]:
    """Returns, for each piece of work, stock's milliseconds and the speed-up of each side that ran."""
    found = {record["name"]: record["values"] for record in records}
    return {
        work: (times[STOCK], {side: times[STOCK] / times[side] for side in _COLOURS if side in times})
        for work, name in _WORK.items()
        for times in [found[name]]
    }


def table(records: Sequence[OverheadResult]) -> str:
    rows = (
        [work, f"{stock:.2f}", *(f"{gains[side]:.2f}x" if side in gains else "-" for side in _COLOURS)]
        for work, (stock, gains) in _speed_ups(records).items()
    )
    return results.markdown(["work", "stock, ms", *_COLOURS], rows)


def first_calls(records: Sequence[OverheadResult]) -> str:
    rows = (
        [task, *(f"{record['values'][side]:.0f}" if side in record["values"] else "-" for side in _COLOURS)]
        for record in records
        if (task := record["name"].removesuffix(" bfloat16: first call")) != record["name"]
    )
    return results.markdown(["model and task", *_COLOURS], rows)


def draw(records: Sequence[OverheadResult], device: str, path: Path) -> None:
    from matplotlib.figure import Figure

    speed_ups, figure = _speed_ups(records), Figure(figsize=(10, 3.4), layout="constrained")
    panel, width = figure.subplots(), 0.84 / len(_COLOURS)
    for place, (side, colour) in enumerate(_COLOURS.items(), -(len(_COLOURS) // 2)):
        bars = {at + place * width: gains[side] for at, (_, gains) in enumerate(speed_ups.values()) if side in gains}
        panel.bar_label(panel.bar(list(bars), bars.values(), width, color=colour, label=side), fmt="%.1f", fontsize=7)
    panel.axhline(1, color="black", linestyle="--", linewidth=1)
    panel.set_xticks(range(len(speed_ups)), [work.replace(", ", ",\n") for work in speed_ups], fontsize=9)
    panel.set_ylabel("speed-up on the stock model")
    panel.set_title(f"{device}, bfloat16, three or four blocks of each model", fontsize=10)
    panel.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(_COLOURS), frameon=False, fontsize=9)
    figure.savefig(path, metadata={"Date": None})
