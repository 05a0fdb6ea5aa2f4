"""Tensors whose memory is not what their shape and strides say."""

import torch


def negated(tensor):
    """Equal to `tensor`, over memory that holds its negative."""
    return torch._neg_view(-tensor)


def zero(tensor):
    """Zeros with no memory, as autograd makes them. A view of one has an address that is not null."""
    return torch._efficientzerotensor((tensor.numel() + 16,), dtype=tensor.dtype, device=tensor.device)[16:].view(
        tensor.shape
    )


def freed(tensor, keep=0):
    """As FSDP leaves a parameter that is not in use. It is a view, as those are."""
    view = torch.cat([tensor.new_zeros(16), tensor.flatten()])[16:].view(tensor.shape)
    view.untyped_storage().resize_(keep)
    return view


def shrunk(tensor):
    """With all but its last element."""
    return freed(tensor, (16 + tensor.numel() - 1) * tensor.itemsize)
