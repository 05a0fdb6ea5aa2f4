"""The launch configurations of the SYCL kernels. Tuning files name these fields."""

from dataclasses import dataclass

from ..plan import Config


@dataclass(frozen=True)
class NormConfig(Config):
    vectors: int  # vectors that each work-item holds; 0 streams the row, in the forward only
    lanes: int  # work-items that share a row
    rows: int  # rows that share a work-group
    resident: int = 0  # work-groups that run at once on one core of the GPU; 0 leaves that open
    prefetch: int = 0  # backward: how many rows ahead to prefetch. Forward: 1 reads the weight or RoPE's tables early
    ahead: int = 0  # 1 fetches a later row: the forward into the cache, and the backward into local memory
    reread: int = 0  # backward: a `Reread`, which saves registers


@dataclass(frozen=True)
class GemmConfig(Config):
    matrix: int  # 1 uses the matrix engine, where the operands allow it
    tile_rows: int  # the part of the result that one sub-group makes
    tile_columns: int
    splits: int = 1  # sub-groups of a work-group along K,
    across: int = 1  # along the columns,
    down: int = 0  # and along the rows. From 1 on, this picks the loop for many rows
    accesses: int = 1  # few rows: how many reads of each of its weight rows a lane has in flight
    prefetch: int = 0  # how many iterations of the K loop ahead to prefetch
    resident: int = 0  # caps the registers, where that can be done, so that this many work-groups fit on one core
