"""Estimates what each family of kernels costs on Xe2, from the instructions that our interpreter executes.

None of this is a time. Each figure has a ceiling a little above it, so that a change which is free on an H100 and
costly on an Intel GPU fails. `interpreter/counts.py` has the model, and docs/hardware.md says how to read the figures.
"""

from dataclasses import replace
from typing import NamedTuple

import torch

from xpunorm._bench.results import markdown
from xpunorm.testing._case import Case, Options
from xpunorm.testing._quantised import Quantisation

from . import problems
from .executing import executing_as
from .gpus import GPUS

# The cycles of all vector engines together in which memory moves one byte, at the bandwidth that programs reach.
# Arc B580: 160 engines at 2.85 GHz, and 410 GB/s. Lunar Lake: 64 engines at about 2 GHz, and about 110 GB/s.
CYCLES_PER_BYTE = {"bmg": 1.11, "lnl-m": 1.16}

_WEIGHTS = {
    "16 bits": None,
    "8 bits": Quantisation(torch.int8),
    "4 bits": Quantisation(torch.uint8, 128, torch.bfloat16),
    "NF4": Quantisation(torch.uint8, 64, codebook=torch.float32, high_first=True),
}


class Row(NamedTuple):
    """A call, and the ceilings for those of its kernels whose names begin with `kernel`."""

    title: str
    case: Case
    kernel: str
    instructions: float  # for each byte
    lines: float  # cache lines touched, over the distinct ones. For a GEMM of many rows: over the `dpas`
    load: float  # the high end
    atomics: float = 0  # for each row of the input


def _norm(op: str, *operands: str, trains: bool = False, options: Options | None = None) -> Case:
    grads = "all" if trains else "none"
    return Case(op, (1024, 4096), torch.bfloat16, dict.fromkeys(operands), options or Options(), grads=grads)


def _gemm(op: str, rows: int, weights: str = "16 bits", outputs: int = 512) -> Case:
    case = Case(op, (rows, 4096), torch.bfloat16, {"norm_weight": None}, Options(fuse=True), grads="none")
    return replace(case, outputs=(outputs,), weights=_WEIGHTS[weights])


def _decoding(rows: int, weights: str, *ceilings: float) -> Row:
    title = f"`rms_norm_linear`, {weights}, {rows} row{'s' * (rows > 1)}"
    return Row(title, _gemm("rms_norm_linear", rows, weights), "gemm", *ceilings)


_TRAINED = _norm("rms_norm", "weight", trains=True)
_ROPE = replace(_norm("qk_norm_rope", "k", "q_weight", "k_weight", "cos", "sin"), shape=(512, 32, 128), k_heads=8)
_TO_FP8 = _norm("layer_norm_quant", "weight", "bias", options=Options(dtype=torch.float8_e4m3fn))
_FOUR_BITS = replace(_gemm("rms_norm_linear", 1, "4 bits"), options=Options(fuse=False))
ROWS = (
    Row("`rms_norm`", _norm("rms_norm", "weight"), "forward", 0.29, 1.6, 0.28),
    Row("its backward", _TRAINED, "backward", 0.26, 1.5, 0.25),
    Row("the sum of its weight's gradient", _TRAINED, "sum_partials", 0.5, 1.3, 0.49),
    Row("`add_rms_norm`", _norm("add_rms_norm", "weight", "residual"), "forward", 0.32, 1.3, 0.31),
    Row("`layer_norm`", _norm("layer_norm", "weight", "bias"), "forward", 0.57, 2.1, 0.54),
    Row("`layer_norm_quant`, to FP8", _TO_FP8, "forward", 1.1, 4.5, 1.0, atomics=0.1),
    Row("`qk_norm_rope`", _ROPE, "rotary_forward", 0.61, 1.8, 0.6),
    Row("`glu`", _norm("glu", "gate"), "elementwise_forward", 0.43, 1.1, 0.5),
    Row("dequantising 4 bits", _FOUR_BITS, "dequantise", 0.37, 3.6, 0.34),
    _decoding(1, "16 bits", 0.17, 1.3, 0.16),
    _decoding(4, "16 bits", 0.5, 2.3, 0.47),
    _decoding(16, "16 bits", 0.28, 1.6, 0.32),
    _decoding(1, "8 bits", 0.33, 2.3, 0.31),
    _decoding(2, "8 bits", 0.45, 2.4, 0.47),
    _decoding(4, "8 bits", 0.47, 2.5, 0.49),
    _decoding(16, "8 bits", 0.54, 2.6, 0.6),
    _decoding(1, "4 bits", 0.61, 3.3, 0.56),
    _decoding(2, "4 bits", 0.28, 3.4, 0.43),
    _decoding(4, "4 bits", 0.32, 3.6, 0.47),
    _decoding(16, "4 bits", 0.51, 3.7, 0.76),
    _decoding(1, "NF4", 0.58, 3.9, 0.53),
    _decoding(4, "NF4", 0.81, 4.2, 0.84),
    _decoding(16, "NF4", 0.9, 4.2, 1.0),
    Row("`rms_norm_linear`, 256 rows", _gemm("rms_norm_linear", 256, outputs=1536), "gemm_many", 0.19, 3.5, 0.9),
    Row("`linear_rms_norm`, 256 rows", _gemm("linear_rms_norm", 256, outputs=1536), "gemm_many", 0.17, 3.5, 0.88),
    Row("the same, with 512 outputs", _gemm("linear_rms_norm", 256), "gemm_many", 0.15, 4.1, 0.7),
)


class Figures(NamedTuple):
    gpu: str
    row: Row
    instructions: float
    lines: float
    low_load: float
    load: float
    atomics: float


def figures(gpu: str, row: Row) -> Figures:
    with executing_as(gpu) as executed:
        executed.counts = {}
        problems.call(row.case, "sycl", torch.device("cpu"))
    (counts,) = (each for name, each in executed.counts.items() if name.startswith(row.kernel))
    lines = counts.lines_touched / (counts.issued["dpas"] if row.kernel == "gemm_many" else counts.distinct_lines)
    instructions, atomics = counts.issued["instructions"] / counts.bytes, counts.atomics / row.case.shape[0]
    return Figures(gpu, row, instructions, lines, *counts.load(CYCLES_PER_BYTE[gpu]), atomics)


def over_ceilings(found: Figures) -> list[str]:
    pairs = {
        name: (getattr(found, name), getattr(found.row, name)) for name in ("instructions", "lines", "load", "atomics")
    }
    return [
        f"{found.gpu}: {found.row.title}: the estimate of {name} is {figure:.2f}, and its ceiling {ceiling}"
        for name, (figure, ceiling) in pairs.items()
        if figure > ceiling
    ]


def report(found: list[Figures]) -> list[str]:
    """Prints a table, with the counts of the first GPU and the load on each. Returns what is over its ceiling."""
    gpus, table = list(dict.fromkeys(each.gpu for each in found)), []
    for row in {each.row.title: each.row for each in found}.values():
        own = [each for each in found if each.row.title == row.title]
        lines = f"{own[0].lines:.1f}{' for each `dpas`' * (row.kernel == 'gemm_many')}"
        table.append(
            [row.title, f"{own[0].instructions:.2f}", lines, *(f"{e.low_load:.2f} to {e.load:.2f}" for e in own)]
        )
    if table:
        print("\nEstimates from executed instructions; nothing was timed")
        print(
            markdown(["kernel", "instructions a byte", "lines", *(f"load on {GPUS[gpu].name}" for gpu in gpus)], table)
        )
    return [fault for each in found for fault in over_ceilings(each)]
