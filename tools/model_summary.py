"""Tables of whole models under `generate`, `Trainer` and `torch.compile`."""

from collections.abc import Callable, Sequence

from xpunorm._bench import results
from xpunorm._bench.model_uses import COMPILE, LIGER, NO_GRAPHS, NO_REPLAY, OPTIMIZE, FineTuning, Generation
from xpunorm._bench.models import STOCK, Side
from xpunorm._tables.formats import OverheadResult

_MODELS = {
    "Qwen3-1.7B, bfloat16": "qwen3-1.7b generate bfloat16",
    "Qwen3-1.7B, 4-bit NF4": "qwen3-1.7b generate bfloat16 nf4",
    "Mistral-7B, bfloat16": "mistral-7b generate bfloat16",
    "Mistral-7B, 4-bit NF4": "mistral-7b generate bfloat16 nf4",
}
_IMAGE_MODELS = {"Flux": "flux forward bfloat16", "Wan": "wan forward bfloat16"}
_IMAGE_FIGURES = {"GPU time": "{:.1f}", "called from Python": "{:.1f}", "first call": "{:.0f}"}
_FINETUNING = "qwen3-1.7b finetune bfloat16 nf4"


def _on_each_backend(way: str) -> list[str]:
    return [str(Side(way, backend)) for backend in results.OURS]


_WITH_GRAPHS = [STOCK, COMPILE, *_on_each_backend(OPTIMIZE)]
_WITHOUT_GRAPHS = [STOCK, NO_GRAPHS, *_on_each_backend(NO_REPLAY)]


def _cells(record: OverheadResult, sides: Sequence[str], shown: Callable[[float], str]) -> list[str]:
    return [shown(record["values"][side]) if side in record["values"] else "-" for side in sides]


def _by_model(records: Sequence[OverheadResult], figure: str, sides: list[str], shown: Callable[[float], str]) -> str:
    found = {record["name"]: record for record in records}
    rows = ([model, *_cells(found[f"{name}: {figure}"], sides, shown)] for model, name in _MODELS.items())
    return results.markdown(["model", *sides], rows)


def tokens_a_second(records: Sequence[OverheadResult], with_graphs: bool = True) -> str:
    sides = _WITH_GRAPHS if with_graphs else _WITHOUT_GRAPHS
    return _by_model(records, "a token", sides, lambda milliseconds: f"{1000 / milliseconds:.0f}")


def first_replies(records: Sequence[OverheadResult]) -> str:
    return _by_model(records, Generation.first, _WITH_GRAPHS, "{:.0f}".format)


def finetuning(records: Sequence[OverheadResult]) -> str:
    found, sides = {record["name"]: record for record in records}, [STOCK, LIGER, *_on_each_backend(OPTIMIZE)]
    rows = (
        [f"{figure}, {record['unit']}", *_cells(record, sides, "{:.0f}".format)]
        for figure in ("a step", "peak memory", FineTuning.first)
        for record in [found[f"{_FINETUNING}: {figure}"]]
    )
    return results.markdown(["figure", *sides], rows)


def image_steps(records: Sequence[OverheadResult]) -> str:
    found = {record["name"]: record for record in records}
    sides = [STOCK, "inductor", *_on_each_backend("xpunorm"), str(Side("xpunorm_inductor", "sycl"))]
    rows = (
        [f"{model}: {figure}, {record['unit']}", *_cells(record, sides, shown.format)]
        for model, name in _IMAGE_MODELS.items()
        for figure, shown in _IMAGE_FIGURES.items()
        for record in [found[f"{name}: {figure}"]]
    )
    return results.markdown(["figure", *sides], rows)
