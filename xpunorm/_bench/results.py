"""The results file, and its tables. docs/benchmarking.md describes the format."""

from __future__ import annotations

import datetime
import math
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from .._tables.files import VERSION
from . import environment
from .workload import Workload

if TYPE_CHECKING:
    from .._tables.formats import KernelResult, OverheadResult, ResultsFile

OURS = ("sycl", "triton")
PEERS = ("torch", "compile", "liger", "ipex", "vllm")


def new(device: torch.device, commit: str | None) -> ResultsFile:
    return {
        "version": VERSION,
        "date": datetime.date.today().isoformat(),
        "device": environment.device_name(device),
        "commit": commit or environment.commit(),
        "versions": environment.versions(),
        "kernels": [],
        "overheads": [],
    }


def read(path: Path) -> ResultsFile:
    from .._tables import formats

    return formats.read(formats.ResultsFile, path)


def workload_of(record: KernelResult) -> Workload:
    return Workload._make(record.get(name, "") for name in Workload._fields)


def best_peer(record: KernelResult) -> float:
    """Returns the time of the fastest peer, or infinity if none ran."""
    return min((time for name, time in record["microseconds"].items() if name in PEERS), default=math.inf)


def as_text(value: object) -> str:
    """Returns the value on one line, with nothing that a terminal or a table would act on."""
    shown = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(value))
    return shown.replace("|", "\\|").replace("<", "\\<")


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Returns a Markdown table, padded so that it also reads well in a terminal."""
    cells = [[as_text(cell) for cell in row] for row in (header, *rows)]
    widths = [max(len(row[at]) for row in cells) for at in range(len(header))]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(c.ljust(w) for c, w in zip(row, widths, strict=True)) + " |" for row in cells)


def kernel_table(records: Sequence[KernelResult]) -> str:
    """Returns a table of microseconds. Ours have their ratio to the floor, and * where a peer is over 3% faster."""
    names = list(dict.fromkeys(name for record in records for name in record["microseconds"]))

    def cell(record: KernelResult, name: str) -> str:
        times = record["microseconds"]
        if name not in times:
            return "-"
        if not name.startswith(OURS):
            return f"{times[name]:.1f}"
        behind = " *" if name in OURS and times[name] > 1.03 * best_peer(record) else ""
        return f"{times[name]:.1f} ({times[name] / times['floor']:.2f}x){behind}"

    def row(record: KernelResult) -> list[str]:
        ours = min((time for name, time in record["microseconds"].items() if name.startswith(OURS)), default=None)
        gain = f"{best_peer(record) / ours:.2f}x" if ours and best_peer(record) < math.inf else "-"
        summary = [f"{record['bytes'] / ours / 1e3:.0f}" if ours else "-", gain]
        return [str(workload_of(record)), *(cell(record, name) for name in names), *summary]

    return markdown(["workload", *names, "our GB/s", "speed-up on best peer"], map(row, records))


def overhead_table(records: Sequence[OverheadResult]) -> str:
    names = list(dict.fromkeys(name for record in records for name in record["values"]))
    rows = (
        [record["name"], record["unit"], *(record["values"].get(name, "-") for name in names)] for record in records
    )
    return markdown(["measure", "unit", *names], rows)


def summary_table(records: Sequence[KernelResult]) -> str:
    """Returns a table with a row for each op, stage and backend, over all its shapes and dtypes."""
    rows = []
    for op, stage in dict.fromkeys((record["op"], record["stage"]) for record in records):
        group = [record for record in records if (record["op"], record["stage"]) == (op, stage)]
        for backend in (name for name in OURS if name in group[0]["microseconds"]):
            times = [(record["microseconds"][backend], record["microseconds"], best_peer(record)) for record in group]
            floors = [ours / others["floor"] for ours, others, _ in times]
            gains = [peer / ours for ours, _, peer in times]
            on_torch = statistics.geometric_mean(others["torch"] / ours for ours, others, _ in times)
            figures = (
                statistics.geometric_mean(floors),
                max(floors),
                on_torch,
                statistics.geometric_mean(gains),
                min(gains),
            )
            rows.append([f"{op} {stage}", backend, *(f"{figure:.2f}x" for figure in figures)])
    return markdown(["op", "backend", "time / floor", "worst", "speed-up on torch", "on best peer", "worst"], rows)
