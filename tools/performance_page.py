"""Writes docs/performance.md and the plots from the files in benchmarks/results."""

from collections.abc import Iterable
from pathlib import Path

import matplotlib

from xpunorm._bench import plot, results
from xpunorm._bench.suites import SUITES
from xpunorm._tables.formats import KernelResult, ResultsFile

from . import model_summary

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs" / "performance.md"


def _read(name: str) -> ResultsFile:
    return results.read(ROOT / "benchmarks" / "results" / f"{name}.json")


def _source(name: str) -> str:
    document = _read(name)
    shown = ("torch", "triton", "liger-kernel", "comfy-kitchen") if name != "cpu" else ("torch", "intel-sycl-rt")
    versions = ", ".join(
        f"{package} {document['versions'][package]}" for package in shown if package in document["versions"]
    )
    link = f"[{name}.json](../benchmarks/results/{name}.json)"
    return f"{document['device']}; {versions}; commit {document['commit']}; {document['date']}; {link}."


def _suite(*names: str, file: str = "h100") -> list[KernelResult]:
    """Fails if the file lacks one of their workloads."""
    found = {results.workload_of(record): record for record in _read(file)["kernels"]}
    return [found[work] for name in names for work in SUITES[name]]


def _span(ratios: Iterable[float]) -> str:
    least, most = min(ratios := list(ratios)), max(ratios)
    return f"{least:.2f} to {most:.2f}x"


def _decoding_summary() -> str:
    groups: dict[str, list[dict[str, float]]] = {}
    for record in _suite("decoding", "quantised", file="h100-gemm"):
        weights = results.workload_of(record).gemm.weights or "bfloat16"
        groups.setdefault(f"{weights}, M = {record['rows']}", []).append(record["microseconds"])
    rows = (
        [backend, *(_span(times[backend] / times["floor"] for times in group) for group in groups.values())]
        for backend in results.OURS
    )
    return results.markdown(["backend", *groups], rows)


def _summary() -> str:
    models = model_summary.table(_read("h100-model")["overheads"])
    return (
        f"**Whole models** under `torch.compile`, as speed-ups on the stock model.\n\n{models}\n\n"
        "**Decoding M tokens.** Our time for a layer's add, norm, GEMMs and gate, over that of its bare bfloat16\n"
        f"GEMMs alone, by the type of the weights.\n\n{_decoding_summary()}\n\n"
        "**The norms alone**, as geometric means over widths from 64 to 16384, in bfloat16 and float32.\n\n"
        + results.summary_table(_suite("widths"))
    )


def _overheads(name: str) -> str:
    return f"{_source(name)}\n\n{results.overhead_table(_read(name)['overheads'])}"


def render() -> str:
    sections = {
        "Summary": _summary(),
        "Whole models": "[Benchmarking](benchmarking.md#whole-models) explains each figure. Recording starts\n"
        "several processes at once, which lengthens every first call.\n\n" + _overheads("h100-model"),
        "RMSNorm": "From here on, a kernel's time is in microseconds. Ours are followed by their ratio to the floor,\n"
        f"and by * where a peer is more than 3% faster. Shapes are rows x width.\n\n{_source('h100')}\n\n"
        + results.kernel_table(_suite("rms")),
        "The other norms": results.kernel_table([record for record in _suite("family") if record["op"] != "rms_norm"]),
        "Odd and very wide rows, views, few rows, and many": results.kernel_table(
            _suite("awkward", "few-rows", "scaling")
        ),
        "Modulation, RoPE, gates and block scales": f"{_source('h100-steps')}\n\n"
        + results.kernel_table(_read("h100-steps")["kernels"]),
        "Decoding": f"{_source('h100-gemm')}\n\n"
        "Shapes are M x K x N: tokens, inputs and outputs, where N counts all of a layer's weights. The floor is one\n"
        "bare `F.linear` for each weight, as a model calls them, and ours also does the add, the norm and any gate. A\n"
        "backend's own column is `fuse=None`, `fused` is `fuse=True`, and `split` is `fuse=False`.\n\n"
        + results.kernel_table(_suite("decoding", file="h100-gemm")),
        "Decoding with quantised weights": "The floor is still that of bfloat16 weights, so 0.40x is 2.5 times as\n"
        "fast. 8-bit weights have a scale for each row, and 4-bit ones a scale and a zero point for each 128\n"
        "elements. torch's int4 kernel does only the products.\n\n"
        + results.kernel_table(_suite("quantised", file="h100-gemm")),
        "Fused GEMMs with one weight": "`linear_rms_norm` takes and returns a residual.\n\n"
        + results.kernel_table(_suite("gemm", file="h100-gemm")),
        "comfy-kitchen": "Its public functions, served by our two backends and by its own, at the shapes of Flux: two\n"
        "images of 4,608 tokens, with 24 heads of 128, in bfloat16.\n\n" + _overheads("h100-comfy"),
        "Host time and memory": _overheads("h100-host"),
        "The CPU device": f"{_overheads('cpu')}\n\n{results.kernel_table(_read('cpu')['kernels'])}",
        "Every width": "Each has 128 MiB of input, and is from the same run as [RMSNorm](#rmsnorm).\n\n"
        f"![Bandwidth against width](bandwidth.svg)\n\n{results.kernel_table(_suite('widths'))}",
    }
    introduction = (
        "# Performance\n\n"
        "**No figure here comes from an Intel GPU.** They are from an NVIDIA H100, where `sycl` is the same source\n"
        "compiled to PTX. A norm's *floor* is the time of a plain copy or add of as many bytes, and our *peers* are\n"
        "torch, `torch.compile` and Liger. [Benchmarking](benchmarking.md) gives the method and the commands, and\n"
        "`make performance` writes this page.\n\n"
        "Each table names the commit at which it was measured.\n"
    )
    return introduction + "".join(f"\n## {title}\n\n{body}\n" for title, body in sections.items())


if __name__ == "__main__":
    matplotlib.rcParams["svg.hashsalt"] = "xpunorm"  # or each drawing of the same figures would have new ids
    PAGE.write_text(render())
    plot.draw(_suite("widths"), _read("h100")["device"], PAGE.with_name("bandwidth.svg"))
    models = _read("h100-model")
    model_summary.draw(models["overheads"], models["device"], PAGE.with_name("models.svg"))
