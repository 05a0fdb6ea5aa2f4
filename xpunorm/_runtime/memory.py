"""Tensors whose memory does not hold what their shape and strides say. No program matches one."""

from collections.abc import Collection

from torch import Tensor

from .. import _compat
from .._core.layout import Tensors


def require_storage(name: str, tensor: Tensor) -> None:
    if tensor.is_contiguous():
        span = tensor.numel()
    else:
        span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    needed, held = (tensor.storage_offset() + span) * tensor.itemsize, tensor.untyped_storage().nbytes()
    if needed > held and tensor.numel():
        raise RuntimeError(
            f"xpunorm: {name} has shape {list(tensor.shape)}, which needs {needed} bytes of storage, and its storage "
            f"holds {held}. It was freed or resized, as FSDP and offloading do to a weight that is not in use"
        )


def make_readable(tensors: Tensors, written: Collection[str] = ()) -> bool:
    """Puts real memory in the place of each lazily negated or zero tensor, and says whether there was one."""
    lazy = [name for name, tensor in tensors.items() if tensor.is_neg() or _compat.is_zero_tensor(tensor)]
    for name, tensor in tensors.items():
        if name in lazy and name in written:
            raise RuntimeError(f"xpunorm: {name} is written to, so it must not be a lazily negated or zero tensor")
        require_storage(name, tensor)
    tensors.update({name: tensors[name].clone() for name in lazy})
    return bool(lazy)
