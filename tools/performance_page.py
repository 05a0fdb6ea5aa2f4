"""Writes docs/performance.md and its plot from the files in benchmarks/results."""

from pathlib import Path

from xpunorm._bench import plot, results
from xpunorm._bench.suites import SUITES
from xpunorm._tables.formats import KernelResult, ResultsFile

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs" / "performance.md"


def _read(name: str) -> ResultsFile:
    return results.read(ROOT / "benchmarks" / "results" / f"{name}.json")


def _source(name: str) -> str:
    document = _read(name)
    shown = ("torch", "triton", "liger-kernel") if name != "cpu" else ("torch", "intel-sycl-rt")
    versions = ", ".join(
        f"{package} {document['versions'][package]}" for package in shown if package in document["versions"]
    )
    link = f"[{name}.json](../benchmarks/results/{name}.json)"
    return f"{document['device']}; {versions}; commit {document['commit']}; {document['date']}; {link}."


def _suite(*names: str, file: str = "h100") -> list[KernelResult]:
    found = {results.workload_of(record): record for record in _read(file)["kernels"]}
    return [found[work] for name in names for work in SUITES[name]]


def render() -> str:
    sections = {
        "Summary": "Geometric means over widths from 64 to 16384, in bfloat16 and float32, with 128 MiB of input.\n\n"
        f"{results.summary_table(_suite('widths'))}\n\n![Bandwidth against width](bandwidth.svg)",
        "RMSNorm": results.kernel_table(_suite("rms")),
        "The other norms": results.kernel_table([record for record in _suite("family") if record["op"] != "rms_norm"]),
        "Modulation, RoPE, gates and block scales": f"{_source('h100-steps')}\n\n"
        + results.kernel_table(_read("h100-steps")["kernels"]),
        "Odd and very wide rows, views, few rows, and many": results.kernel_table(
            _suite("awkward", "few-rows", "scaling")
        ),
        "Decoding": f"{_source('h100-gemm')}\n\n"
        "Shapes are M x K x N, where N counts all of a layer's weights. The floor is one bare `F.linear` for each\n"
        "weight, as a model calls them, and ours also does the add, the norm and any gate. A backend's own column is\n"
        f"`fuse=None`.\n\n{results.kernel_table(_suite('decoding', file='h100-gemm'))}",
        "Decoding with quantised weights": "The floor is still that of bfloat16 weights, so 0.40x is 2.5 times as\n"
        "fast. 8-bit weights have a scale for each row, and 4-bit ones a scale and a zero point for each 128\n"
        "elements. torch's int4 kernel does only the products.\n\n"
        + results.kernel_table(_suite("quantised", file="h100-gemm")),
        "Fused GEMMs with one weight": "`linear_rms_norm` takes and returns a residual.\n\n"
        + results.kernel_table(_suite("gemm", file="h100-gemm")),
        "Host time and memory": f"{_source('h100-host')}\n\n{results.overhead_table(_read('h100-host')['overheads'])}",
        "Whole models": f"{_source('h100-model')}\n\n{results.overhead_table(_read('h100-model')['overheads'])}",
        "The CPU device": f"{_source('cpu')}\n\n{results.kernel_table(_read('cpu')['kernels'])}\n\n"
        + results.overhead_table(_read("cpu")["overheads"]),
        "Every width": results.kernel_table(_suite("widths")),
    }
    introduction = (
        "# Performance\n\n"
        "**No figure here comes from an Intel GPU.** On the H100, `sycl` is the same source compiled to PTX.\n"
        "[Benchmarking](benchmarking.md) gives the method and the commands; `make performance` writes this page.\n\n"
        "Times are in microseconds. Ours are followed by their ratio to the floor, and by * where a peer is more\n"
        "than 3% faster.\n\n"
        "Each table names its commit. Those of 0fed6e5 are older than the kernels, which have since gained the steps\n"
        "for modulation and RoPE. In a comparison on an H100, calls without those steps took 1.006 times as long as\n"
        "before, as a geometric mean, while the floor took 1.010 times. Those of 0cc5aaf are older than Triton's\n"
        f"loop for one row of quantised weights, which has not run on a GPU in today's form.\n\n{_source('h100')}\n"
    )
    return introduction + "".join(f"\n## {title}\n\n{body}\n" for title, body in sections.items())


if __name__ == "__main__":
    PAGE.write_text(render())
    plot.draw(_suite("widths"), _read("h100")["device"], PAGE.with_name("bandwidth.svg"))
