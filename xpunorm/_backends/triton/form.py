"""Constants that a kernel's functions pass along together: a norm's as `F`, and a quantised weight's as `Q`."""

from typing import NamedTuple

import torch


class Quantisation(NamedTuple):
    KIND: str = ""  # "int8", "uint8", "fp8", "int4" or "nf4"; empty for a weight that is not quantised
    GROUP: int = 0  # elements that share a scale; 0 for a whole row
    ZERO: str = ""  # the zero point's type, if there is one: "float", or an integer dtype's name
    NVIDIA: bool = False  # the instructions of an H100 may be used
    HIGH_FIRST: bool = False  # the first of a byte's two values is in its high half


class Form(NamedTuple):
    ROWS: int  # how many rows a program takes at a time
    BLOCK: int  # how many columns it takes at a time
    STAGES: int = 1  # backward: how many loads run ahead
    RELOAD: bool = False  # backward: what all rows share is read again for each, to save registers
    DIRECT_TABLES: bool = False
    NATIVE_FP8: bool = False
    ACCESS: int = 0  # the most neighbouring elements that a thread takes; 0 leaves that to their alignment
    PADDING: int = 0  # backward: columns at the tile's end that every thread is known to have nothing in

    WIDTH: int = 0
    GROUPS: int = 1
    TILES: int = 1  # programs that share the columns of a row
    Q_SHARE: int = 1  # how many programs q gets before it is k's turn
    K_SHARE: int = 0
    STRIDED: bool = False
    ALIGN: int = 1
    REAL: torch.dtype = torch.float32

    NORMALISE: bool = True
    CENTER: bool = False
    WEIGHT_OFFSET: float = 0.0
    GATE_FIRST: bool = False
    ACTIVATION: str = "sigmoid"
    INPUT_FACTOR: float = 1.0
    MODULATION_OFFSET: float = 1.0
    # Whether a broadcast operand has one value for a whole row.
    FLAT_INPUT_SCALE: bool = False
    FLAT_MODULATION_SCALE: bool = False
    FLAT_MODULATION_SHIFT: bool = False

    # See `RopeTables` in _core/rope.py. HALVES is a rotation that is not interleaved.
    HEAD_DIM: int = 0
    ROTARY_DIM: int = 0
    HALVES: bool = False
    MATRICES: bool = False
    WHOLE_MATRICES: bool = False  # each is read with one access; only where a row is one head
    PER_PAIR: bool = False
    DENSE_TABLES: bool = False
    SAME_ANGLES: bool = False  # all rows of a tile are rotated alike

    # Forward. The three dtypes are what the sum, the normalised value and its product with the weight are rounded to.
    EPS: float = 0.0
    SUM: torch.dtype | None = None
    NORMALISED: torch.dtype | None = None
    PRODUCT: torch.dtype | None = None
    LIMIT: float = 0  # a quantised result's largest value
    POWER_OF_TWO: bool = False
    BLOCKS: int = 1  # in a row, each with a scale
    BLOCK_SIZE: int = 1
    BLOCK_TILE: int = 1  # a power of two that holds one of them

    # Backward.
    FROM_OUTPUT: bool = False
    SEGMENTED: bool = False
    MEASURE: bool = False  # the first of the two launches that a row of several tiles takes
    TILE_SLOTS: int = 1  # a power of two that holds the tiles
    # The name of each gradient's `Summing`, if it is wanted.
    GRAD_WEIGHT: str = ""
    GRAD_BIAS: str = ""
    GRAD_INPUT_BIAS: str = ""
    GRAD_INPUT_SCALE: str = ""
    GRAD_MODULATION_SCALE: str = ""
    GRAD_MODULATION_SHIFT: str = ""
