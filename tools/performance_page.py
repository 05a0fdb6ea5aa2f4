"""Writes docs/performance.md, its plot and the README's table from the files in benchmarks/results."""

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
_NORMS, _GEMMS, _IMAGES = "h200", "h200-gemm", "h200-image"
_GENERATE, _NF4, _FINETUNE = "h200-generate", "h200-nf4", "h200-finetune"
_CONTENTS = {
    _GENERATE: "`generate` in bfloat16",
    _NF4: "`generate` with NF4 weights",
    _FINETUNE: "a step of `Trainer` with QLoRA",
    _IMAGES: "a few blocks of Flux and Wan",
    _GEMMS: "the fused GEMMs, beside the split route, from 1 row to 65,536",
    _NORMS: "each norm at each width, and odd, very wide and few rows",
    "h200-comfy": "comfy-kitchen's functions, beside its own backends",
    "h200-host": "what a call costs the host, and the activations that are kept",
    "cpu": "the SYCL CPU device",
}


def _read(name: str) -> ResultsFile:
    return results.read(ROOT / "benchmarks" / "results" / f"{name}.json")


def _replies() -> list[OverheadResult]:
    return _read(_GENERATE)["overheads"] + _read(_NF4)["overheads"]


def _headline() -> str:
    return (
        f"Tokens a second from `generate`, on an {_read(_GENERATE)['device']}, for whole models with random weights.\n"
        f"transformers does not compile NF4 models.\n\n{model_summary.tokens_a_second(_replies())}"
    )


def _suite(name: str) -> list[KernelResult]:
    """Fails if the file lacks one of the suite's workloads."""
    found = {results.workload_of(record): record for record in _read(_NORMS)["kernels"]}
    return [found[work] for work in SUITES[name]]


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
Our figures use no tuning table, as on an Arc card.

## Generating text

{_headline()}

On so fast a card, the stock model waits for the CPU, which launches each of its small kernels. A slower card, or a
faster CPU, gains less.

Arc A and Meteor Lake have no graphs. These are the tokens a second without them, on the same card:

{model_summary.tokens_a_second(_replies(), with_graphs=False)}

Seconds for the very first reply, of 72 tokens, with every cache empty. Ten or more such processes ran at once, which
lengthens each. Ours count [the trial](optimize.md#replay), which later processes skip.

{model_summary.first_replies(_replies())}

## Fine-tuning

QLoRA of Qwen3-1.7B under `Trainer`, with 2,048 tokens a step, on an {_read(_FINETUNE)["device"]}. The
matrix products and attention stay torch's, so there is less to gain than in decoding.

{model_summary.finetuning(_read(_FINETUNE)["overheads"])}

## Under `torch.compile`

One forward of a few blocks of each model, at its real widths, on an {_read(_IMAGES)["device"]}. `inductor` is torch's
own compiler, and the others are [ours](compile.md).

{model_summary.image_steps(_read(_IMAGES)["overheads"])}

## A layer's matrix products

Our time for a decoder layer's add, norm, GEMMs and gate, over that of its bare bfloat16 GEMMs alone, on an
{_read(_GEMMS)["device"]}. Lower is better, and each range is over layers of widths 2048 to 4096.
The lowest ratios are for q, k and v, which the stock model makes with three small products, and we with one.

{_decoding()}

## The norms alone

Geometric means over the widths of real models, from 256 to 8192, in bfloat16, on an {_read(_NORMS)["device"]}.
The *floor* is the time of a plain copy or add of as many bytes. The *peers* are torch, `torch.compile` and Liger.

{results.summary_table(_suite("model-widths"))}

Narrower, wider and odd rows are further from the floor, and so is float32. [Tuning](tuning.md) may gain there.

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
    return f"{before}{_BEGIN}\n{_headline()}\n\n{after}"


if __name__ == "__main__":
    matplotlib.rcParams["svg.hashsalt"] = "xpunorm"  # or each drawing of the same figures would have new ids
    PAGE.write_text(render())
    README.write_text(with_headline(README.read_text()))
    plot.draw(_suite("widths"), _read(_NORMS)["device"], PAGE.with_name("bandwidth.svg"))
