"""The checks that only `qk_norm_rope` needs."""

from collections.abc import Sequence

from ..._core.layout import Tensors
from ..._core.spec import NormSpec
from ..._schema.operands import OF_K, name_on
from ..._schema.ops import ROTARY_LABELS
from .. import checks
from .call import Rotation

_ALIKE = ("input", "weight", "source", "grad_out", "stats", "out")


def heads(op: str, tensors: Tensors, lead: str) -> None:
    """`lead` names a tensor that has q's shape."""
    q, k = tensors[lead], tensors.get(lead + OF_K)
    if q.ndim < 2 or q.shape[-1] % 2:
        raise RuntimeError(f"{op}: q must have shape (..., heads, head_dim) with an even head_dim, got {list(q.shape)}")
    if k is None:
        if any(name.endswith(OF_K) for name in tensors):
            raise ValueError(f"{op}: k_weight must be None, as k is")
    elif k.ndim != q.ndim or k.shape[:-2] != q.shape[:-2] or k.shape[-1] != q.shape[-1]:
        raise RuntimeError(f"{op}: k must have q's shape, {list(q.shape)}, in all but its heads, got {list(k.shape)}")


def sides_differ(tensors: Tensors) -> bool:
    """Whether one launch cannot take both. It has one set of dtypes and steps, and needs rows on each side."""
    if "input_k" not in tensors and "grad_out_k" not in tensors:
        return False
    for name in _ALIKE:
        q, k = tensors.get(name), tensors.get(name + OF_K)
        if (q is None) != (k is None):
            return True
        if q is not None and k is not None:
            if q.dtype != k.dtype or q.ndim != k.ndim or (name == "input" and 0 in (q.shape[-2], k.shape[-2])):
                return True
    return False


def _width(op: str, tensors: Tensors) -> int:
    """Of the tables; for matrices, the elements that they rotate."""
    cos = tensors["cos"]
    if "sin" in tensors:
        if cos.ndim == 0:
            raise RuntimeError(f"{op}: cos must have at least 1 dimension, got shape []")
        return cos.shape[-1]
    if cos.ndim < 3 or tuple(cos.shape[-2:]) != (2, 2):
        raise RuntimeError(f"{op}: with sin=None, cos must have shape (..., pairs, 2, 2), got {list(cos.shape)}")
    return 2 * cos.shape[-3]


def _rotary_dim(op: str, given: int | None, width: int, head_dim: int) -> int:
    if given is None and width != head_dim:
        raise ValueError(f"{op}: rotary_dim is required, since the tables' width, {width}, is not head_dim, {head_dim}")
    size = head_dim if given is None else checks.count(op, "rotary_dim", given)
    if size % 2 or not 0 < size <= head_dim:
        raise ValueError(f"{op}: rotary_dim must be even, and from 2 to head_dim, {head_dim}, got {size}")
    return size


def resolve(op: str, rotation: Rotation, spec: NormSpec, tensors: Tensors, side: int) -> NormSpec:
    """Each head is a row. With a weight for each it is a group instead, and with "all_heads" a token is the row."""
    checks.choice(op, "norm", rotation.norm, ("head", "all_heads", None))
    (count, head_dim), weight = tensors["input"].shape[-2:], tensors.get("weight")
    label = ROTARY_LABELS[name_on(side, "weight")]
    if rotation.norm is None and weight is not None:
        raise ValueError(f"{op}: {label} must be None with norm=None, which rotates and does no more")
    if rotation.norm == "head":
        checks.shape(op, label, weight, (head_dim,), (count, head_dim))
    grouped = rotation.norm == "head" and weight is not None and weight.ndim == 2
    return NormSpec(
        spec.eps,
        spec.out_dtype,
        dims=2 if grouped or rotation.norm == "all_heads" else 1,
        group_size=head_dim if grouped else 0,
        weight_offset=spec.weight_offset,
        normalised_dtype=spec.normalised_dtype,
        product_dtype=spec.product_dtype,
        normalise=spec.normalise,
        rotary_dim=_rotary_dim(op, rotation.rotary_dim, _width(op, tensors), head_dim),
        interleaved=bool(rotation.interleaved),
    )


def tables(op: str, rotary_dim: int, tensors: Tensors, label: str, shape: Sequence[int]) -> None:
    """Holds cos, sin and positions to one side's shape."""
    width, own = _width(op, tensors), 1 if "sin" in tensors else 3
    _rotary_dim(op, rotary_dim, width, shape[-1])
    if width != rotary_dim and (own == 3 or 2 * width != rotary_dim):
        needed = (
            f"hold {rotary_dim // 2} matrices" if own == 3 else f"have a width of {rotary_dim} or {rotary_dim // 2}"
        )
        raise RuntimeError(f"{op}: cos must {needed} for rotary_dim {rotary_dim}, got {list(tensors['cos'].shape)}")
    checks.shape(op, "positions", tensors.get("positions"), shape[:-2])
    for name in ("cos", "sin") if own == 1 else ("cos",):
        table, cos = tensors[name], tensors["cos"]
        if table.shape[-1:] != cos.shape[-1:] or ("positions" in tensors and table.shape != cos.shape):
            raise RuntimeError(f"{op}: sin must match cos, whose shape is {list(cos.shape)}, got {list(table.shape)}")
        if "positions" not in tensors:
            checks.broadcasts(op, f"{name}'s leading dimensions", table.shape[:-own], shape[:-1], f"those of {label}")
        elif table.ndim != own + 1:
            row = "width" if own == 1 else "pairs, 2, 2"
            raise RuntimeError(f"{op}: with positions, {name} must be (max_position, {row}), got {list(table.shape)}")
