"""A GEMM's weight as its kernels address it: plain, 8-bit or 4-bit."""

import operator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .._schema.formats import NF4
from .._schema.operands import PRODUCTS, Product
from .errors import Unsupported
from .layout import ACCESS_BYTES, Layout, Layouts
from .problem import Problem
from .results import in_features
from .spec import DequantiseSpec

MAX_SIZE = 2**30  # M, K and N are 32-bit in the kernels; offsets are 64-bit


class Format(NamedTuple):
    """What the weights of one launch have in common."""

    dtype: torch.dtype  # as stored
    scale: torch.dtype | None = None  # None: it is not quantised
    zero_point: torch.dtype | None = None
    group: int = 0  # elements that share a scale; 0 for a whole row
    codebook: torch.dtype | None = None
    high_first: bool = False

    @property
    def packed(self) -> bool:
        return self.dtype == torch.uint8

    @property
    def kind(self) -> str:
        """Its name among `QUANTISED_WEIGHTS`, or "" if it is not quantised."""
        if self.packed:
            return "int4" if self.codebook is None else NF4
        return "" if self.scale is None else "fp8" if self.dtype.is_floating_point else "int8"

    @property
    def itemsize(self) -> int:
        """The bytes in the unit by which kernels address the weight. They take any quantised one as bytes."""
        return self.dtype.itemsize if self.scale is None else 1

    @property
    def per_access(self) -> int:
        """The number of elements in 16 bytes."""
        return ACCESS_BYTES * (2 if self.packed else 1) // self.itemsize


def format_of(layouts: Layouts, names: Product, high_first: bool) -> Format:
    weight = layouts[names.weight]
    if names.scale not in layouts:
        return Format(weight.dtype)
    scale, zero_point = layouts[names.scale], layouts.get(names.zero_point)
    if any(sum(map(operator.mul, each.shape, each.strides)) >= 2**32 for each in (scale, zero_point) if each):
        raise Unsupported(f"it takes scales and zero points that span less than {2**32} elements")
    group = in_features(weight) // scale.shape[1] if scale.shape[1] > 1 else 0
    codebook = layouts.get(names.codebook)
    return Format(
        weight.dtype, scale.dtype, zero_point and zero_point.dtype, group, codebook and codebook.dtype, high_first
    )


def group_strides(layouts: Layouts, names: Product) -> tuple[int, ...]:
    """Returns the scale's strides from row to row and from group to group, and then the zero point's."""
    return tuple(
        step
        for name in (names.scale, names.zero_point)
        for step in (layouts[name].strides if name in layouts else (0, 0))
    )


@dataclass(frozen=True)
class WeightTask:
    """The dequantising of one n x k weight, as the planners see it."""

    layouts: dict[str, Layout]
    format: Format
    n: int
    k: int
    pitch: int

    @property
    def aligned(self) -> bool:
        """Whether it can be read 16 bytes at a time, with one scale for those."""
        size, weight = self.format.per_access, self.layouts["weight0"]
        are_rows_aligned = not (weight.address % ACCESS_BYTES or self.pitch * weight.dtype.itemsize % ACCESS_BYTES)
        return not (self.k % size or self.format.group % size) and are_rows_aligned


def arrange(problem: Problem[DequantiseSpec]) -> WeightTask:
    layouts = problem.given | problem.results
    n, k = layouts["out0"].shape
    if max(n, k) > MAX_SIZE or not 0 < n * k < 2**33:
        raise Unsupported(f"it dequantises from 1 to {2**33} elements, got {n} x {k}")
    if layouts["weight0"].strides[1] != 1:
        layouts["weight0"] = layouts["weight0"].copied()
    if "codebook0" in layouts and not layouts["codebook0"].is_dense:
        layouts["codebook0"] = layouts["codebook0"].copied()
    format = format_of(layouts, PRODUCTS[0], problem.spec.high_first)
    return WeightTask(layouts, format, n, k, layouts["weight0"].strides[0])
