"""Writes docs/performance.md, its plots and the README's table from the files in benchmarks/results."""

from collections.abc import Iterable
from pathlib import Path

import matplotlib

from xpunorm._bench import plot, results
from xpunorm._bench.suites import SUITES
from xpunorm._tables.formats import KernelResult, OverheadResult, ResultsFile

from . import model_summary

ROOT = Path(__file__).resolve().parent.parent
PAGE, README = ROOT / "docs" / "performance.md", ROOT / "README.md"
_BEGIN, _END = "<!-- make performance -->", "<!-- end -->"
_MODELS, _IMAGES, _GEMMS, _NORMS = "h100-model", "h100-image", "h100-gemm", "h100"
_CONTENTS = {
    _MODELS: "a few layers of Llama and Qwen3, with first calls and memory",
    _IMAGES: "a few blocks of Flux and Wan",
    _GEMMS: "the fused GEMMs, beside the split route, from 1 row to 65,536",
    _NORMS: "each norm at each width, and odd, very wide and few rows",
    "h100-steps": "modulation, RoPE, gates and block scales",
    "h100-comfy": "comfy-kitchen's functions, beside its own backends",
    "h100-host": "what a call costs the host, and the activations that are kept",
    "cpu": "the SYCL CPU device",
}


def _read(name: str) -> ResultsFile:
    return results.read(ROOT / "benchmarks" / "results" / f"{name}.json")


def _blocks() -> list[OverheadResult]:
    return _read(_MODELS)["overheads"] + _read(_IMAGES)["overheads"]


def _speed_ups() -> str:
    return (
        f"Speed-ups on the stock model under `torch.compile`, on an {_read(_MODELS)['device']}. Each model has a real\n"
        f"one's widths, but only three or four of its blocks.\n\n{model_summary.table(_blocks())}"
    )


def _widths() -> list[KernelResult]:
    """Fails if the file lacks one of the suite's workloads."""
    found = {results.workload_of(record): record for record in _read(_NORMS)["kernels"]}
    return [found[work] for work in SUITES["widths"]]


def _span(ratios: Iterable[float]) -> str:
    least, most = min(ratios := list(ratios)), max(ratios)
    return f"{least:.2f} to {most:.2f}x"


def _decoding() -> str:
    groups: dict[tuple[str, int], list[dict[str, float]]] = {}
    for record in _read(_GEMMS)["kernels"]:
        if (work := results.workload_of(record)) in SUITES["decoding"] + SUITES["quantised"]:
            groups.setdefault((work.gemm.weights or work.dtype, work.rows), []).append(record["microseconds"])
    rows = (
        [*kind, *(_span(times[backend] / times["floor"] for times in group) for backend in results.OURS)]
        for kind, group in groups.items()
    )
    return results.markdown(["weights", "tokens", *results.OURS], rows)


def _files() -> str:
    def row(name: str) -> list[object]:
        document, link = _read(name), f"[{name}.json](../benchmarks/results/{name}.json)"
        origin = (document["device"], document["versions"]["torch"], document["commit"], document["date"])
        return [link, _CONTENTS[name], *origin]

    return results.markdown(["file", "holds", "device", "torch", "commit", "date"], map(row, _CONTENTS))


def render() -> str:
    return f"""# Performance

**No figure here comes from an Intel GPU.** They are from NVIDIA's, where `sycl` is the same source compiled to PTX.
An Arc card has far less bandwidth, so expect other ratios, and [measure your own model](benchmarking.md#whole-models).
That also times `generate` and `Trainer` under `optimize`, for which no figures are recorded here.

## Whole models

{_speed_ups()}

Seconds for the first call, with every cache empty. Several processes started together, which lengthens each.

{model_summary.first_calls(_blocks())}

![Speed-ups on the stock model](models.svg)

## A layer's matrix products

Our time for a decoder layer's add, norm, GEMMs and gate, over that of its bare bfloat16 GEMMs alone, on an
{_read(_GEMMS)["device"]}. Lower is better, and each range is over layers of widths 2048 to 4096.

{_decoding()}

## The norms alone

Geometric means over widths from 64 to 16384, in bfloat16 and float32, on an {_read(_NORMS)["device"]} with its
tuning table. The *floor* is the time of a plain copy or add of as many bytes. The *peers* are torch, `torch.compile`
and Liger.

{results.summary_table(_widths())}

![Bandwidth against width](bandwidth.svg)

## Every figure

In a checkout, this shows all of a file, with the cases in which we lose:

```sh
xpunorm bench --read benchmarks/results/{_GEMMS}.json
```

{_files()}

[Benchmarking](benchmarking.md) gives the method, and `make performance` writes this page.
"""


def with_headline(readme: str) -> str:
    """Returns the README with the figures between its two markers made anew."""
    before, after = readme[: readme.index(_BEGIN)], readme[readme.index(_END) :]
    return f"{before}{_BEGIN}\n{_speed_ups()}\n\n{after}"


if __name__ == "__main__":
    matplotlib.rcParams["svg.hashsalt"] = "xpunorm"  # or each drawing of the same figures would have new ids
    PAGE.write_text(render())
    README.write_text(with_headline(README.read_text()))
    plot.draw(_widths(), _read(_NORMS)["device"], PAGE.with_name("bandwidth.svg"))
    model_summary.draw(_blocks(), _read(_MODELS)["device"], PAGE.with_name("models.svg"))
