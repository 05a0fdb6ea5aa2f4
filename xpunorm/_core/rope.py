"""Every form of RoPE's tables, as one way to address them."""

from typing import NamedTuple

from .layout import ACCESS_BYTES, Layout, Layouts
from .spec import NormSpec


class Table(NamedTuple):
    """Where a table's values lie, in elements. `Table` in _schema/abi.py describes the fields."""

    start: int
    step: int
    apart: int
    pitch: int


class RopeTables(NamedTuple):
    """How a kernel reads RoPE's tables, whichever form they were given in."""

    head_dim: int
    tables: dict[str, Table]  # "cos" and "sin", even where both lie in one tensor of matrices
    matrices: bool
    per_pair: bool
    dense: bool  # whether they can be read a vector at a time
    max_position: int
    whole: bool = False  # whether each matrix can be read with one access


def _in_matrices(cos: Layout, pitch: int) -> dict[str, Table]:
    """Addresses cos and sin inside 2 x 2 matrices. A pair's matrix is ((cos_a, -sin_a), (sin_b, cos_b))."""
    step, down, across = cos.strides[-3:]
    return {"cos": Table(0, step, down + across, pitch), "sin": Table(across, step, down + -1 * across, pitch)}


def _table(spec: NormSpec, layout: Layout, indexed: bool) -> Table:
    step, pitch = layout.strides[-1], layout.strides[0] if indexed else 0
    if layout.shape[-1] != spec.rotary_dim:
        return Table(0, step, 0, pitch)
    return Table(0, 2 * step, step, pitch) if spec.interleaved else Table(0, step, spec.rotary_dim // 2 * step, pitch)


def _is_in_vectors(layout: Layout, vector: int) -> bool:
    steps = [step for size, step in zip(layout.shape[:-1], layout.strides, strict=False) if size != 1]
    aligned = vector == 1 or (layout.address % ACCESS_BYTES == 0 and not any(step % vector for step in steps))
    return layout.strides[-1] == 1 and aligned


def tables_of(spec: NormSpec, layouts: Layouts, head_dim: int, vector: int) -> RopeTables:
    cos, indexed = layouts["cos"], "positions" in layouts
    max_position = cos.shape[0] if indexed else 0
    if "sin" not in layouts:
        steps = [step for size, step in zip(cos.shape[:-3], cos.strides, strict=False) if size != 1]
        whole = (
            cos.strides[-3:] == (4, 2, 1) and cos.address % ACCESS_BYTES == 0 and not any(step % 4 for step in steps)
        )
        tables = _in_matrices(cos, cos.strides[0] if indexed else 0)
        return RopeTables(head_dim, tables, True, False, False, max_position, whole)
    tables = {name: _table(spec, layouts[name], indexed) for name in ("cos", "sin")}
    per_pair = cos.shape[-1] != spec.rotary_dim
    dense = not (per_pair and spec.interleaved) and all(_is_in_vectors(layouts[name], vector) for name in tables)
    return RopeTables(head_dim, tables, False, per_pair, dense, max_position)
