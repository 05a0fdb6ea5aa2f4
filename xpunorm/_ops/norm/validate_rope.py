"""The checks that only `qk_norm_rope` needs."""

from collections.abc import Sequence

from ..._core.layout import Tensors
from ..._schema.operands import OF_K, name_on
from ..._schema.ops import ROTARY_LABELS
from .. import checks

_FOR_THE_HEADS = "A table that all heads share has a 1 before its width, which `unsqueeze(-2)` gives it"


def heads(op: str, tensors: Tensors, lead: str) -> None:
    """Checks the shapes of q and k, or of their gradients. `lead` names q's tensor."""
    q, k = tensors[lead], tensors.get(lead + OF_K)
    if q.ndim < 2 or q.shape[-1] % 2:
        raise RuntimeError(f"{op}: q must have shape (..., heads, head_dim) with an even head_dim, got {list(q.shape)}")
    if k is None and any(name.endswith(OF_K) for name in tensors):
        raise ValueError(f"{op}: k_weight must be None, as k is")
    if k is not None and (k.ndim != q.ndim or k.shape[:-2] != q.shape[:-2] or k.shape[-1] != q.shape[-1]):
        raise RuntimeError(f"{op}: k must have q's shape, {list(q.shape)}, in all but its heads, got {list(k.shape)}")


def sides_differ(tensors: Tensors) -> bool:
    """Whether q and k need a launch each. One launch has one set of dtypes and steps, and needs heads on both sides."""
    if "input_k" not in tensors and "grad_out_k" not in tensors:
        return False
    for name in ("input", "weight", "source", "grad_out", "stats", "out"):
        q, k = tensors.get(name), tensors.get(name + OF_K)
        if q is None or k is None:
            if q is not k:
                return True
        elif q.dtype != k.dtype or q.ndim != k.ndim or (name == "input" and 0 in (*q.shape[-2:-1], *k.shape[-2:-1])):
            return True
    return False


def _width(op: str, tensors: Tensors) -> int:
    """Returns the width of cos and sin. For 2 x 2 matrices, that is how many elements they rotate."""
    cos = tensors["cos"]
    if "sin" in tensors and cos.ndim == 0:
        raise RuntimeError(f"{op}: cos must have at least 1 dimension, got shape []")
    if "sin" not in tensors and (cos.ndim < 3 or tuple(cos.shape[-2:]) != (2, 2)):
        raise RuntimeError(f"{op}: with sin=None, cos must have shape (..., pairs, 2, 2), got {list(cos.shape)}")
    return cos.shape[-1] if "sin" in tensors else 2 * cos.shape[-3]


def _refuse_trailing_one(op: str, tensors: Tensors, error: type[Exception]) -> None:
    """Raises for tables of a wrong width if that width is 1, since the dimension for the heads is then misplaced."""
    if "sin" in tensors and tensors["cos"].shape[-1] == 1:
        raise error(f"{op}: cos must end in its width, got shape {list(tensors['cos'].shape)}. {_FOR_THE_HEADS}")


def _checked_rotary_dim(op: str, size: int, head_dim: int) -> int:
    if size % 2 or not 0 < size <= head_dim:
        raise ValueError(f"{op}: rotary_dim must be even, and from 2 to head_dim, {head_dim}, got {size}")
    return checks.as_size(size)


def geometry(op: str, norm: str | None, rotary_dim: int | None, tensors: Tensors, side: int) -> tuple[int, int, int]:
    """Returns a spec's `dims`, `group_size` and `rotary_dim`.

    Each head is a row. If each has a weight of its own, it is a group instead, and with "all_heads" a token is the row.
    """
    (count, head_dim), weight = tensors["input"].shape[-2:], tensors.get("weight")
    label = ROTARY_LABELS[name_on(side, "weight")]
    if norm is None and weight is not None:
        raise ValueError(f"{op}: {label} must be None with norm=None, which rotates and does no more")
    if norm == "head":
        checks.shape(op, label, weight, (head_dim,), (count, head_dim))
    if rotary_dim is None and (width := _width(op, tensors)) != head_dim:
        _refuse_trailing_one(op, tensors, ValueError)
        raise ValueError(f"{op}: rotary_dim is required, since the tables' width, {width}, is not head_dim, {head_dim}")
    rotary_dim = _checked_rotary_dim(op, head_dim if rotary_dim is None else rotary_dim, head_dim)
    if norm == "head" and weight is not None and weight.ndim == 2:
        return 2, checks.as_size(head_dim), rotary_dim
    return 2 if norm == "all_heads" else 1, 0, rotary_dim


def tables(op: str, rotary_dim: int, tensors: Tensors, label: str, shape: Sequence[int]) -> None:
    """Holds cos, sin and positions to the shape of q or of k, which `label` names."""
    width, cos, own_dims = _width(op, tensors), tensors["cos"], 1 if "sin" in tensors else 3
    pairs = _checked_rotary_dim(op, rotary_dim, shape[-1]) // 2
    if width != rotary_dim and (own_dims == 3 or width != pairs):
        _refuse_trailing_one(op, tensors, RuntimeError)
        needed = f"hold {pairs} matrices" if own_dims == 3 else f"have a width of {rotary_dim} or {pairs}"
        raise RuntimeError(f"{op}: cos must {needed} for rotary_dim {rotary_dim}, got {list(cos.shape)}")
    checks.shape(op, "positions", tensors.get("positions"), shape[:-2])
    for name in ("cos", "sin") if own_dims == 1 else ("cos",):
        own = tensors[name].shape
        if own[-1:] != cos.shape[-1:] or ("positions" in tensors and own != cos.shape):
            raise RuntimeError(f"{op}: sin must match cos, whose shape is {list(cos.shape)}, got {list(own)}")
        if "positions" not in tensors:
            if not checks.can_broadcast(leading := own[:-own_dims], shape[:-1]):
                hint = f". {_FOR_THE_HEADS}" if own_dims == 1 and checks.can_broadcast(leading, shape[:-2]) else ""
                needed = f"broadcast to those of {label}, {list(shape[:-1])}"
                raise RuntimeError(f"{op}: {name}'s leading dimensions must {needed}, got {list(leading)}{hint}")
        elif len(own) != own_dims + 1:
            row = "width" if own_dims == 1 else "pairs, 2, 2"
            raise RuntimeError(f"{op}: with positions, {name} must be (max_position, {row}), got {list(own)}")
