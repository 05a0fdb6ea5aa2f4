"""Keeps the contents of the caller's KV cache at fixed addresses, with room for the next tokens.

The caller's cache stays transformers' own `DynamicCache`. After each step, its layers hold views of the filled part of
our buffers. A step only appends, so it overwrites none of those views. If the cache holds anything else when it comes
back, as after a prefill or a reordering of beams, its contents are copied in again.
"""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ... import _compat
from ..._core.sizes import divide_up

Cache = Any  # a `DynamicCache` of transformers, or one of its layers
GROWTH = 256  # tokens. Attention reads all of a buffer, and each growth costs a new capture
_ALIGNMENT = 16  # tokens, as the fast kernels for attention want of a mask's rows


def is_dynamic_cache(value: object) -> bool:
    return type(value) is getattr(sys.modules.get("transformers.cache_utils"), "DynamicCache", None)


def _window(layer: Cache) -> int | None:
    return layer.sliding_window if layer.is_sliding else None


def _kept(length: int, window: int | None) -> int:
    """Returns how many of that many tokens a layer of transformers' holds."""
    return length if window is None else min(length, window - 1)


def _places(cache: Cache) -> Iterator[tuple[Cache, str]]:
    return ((layer, name) for layer in cache.layers for name in ("keys", "values"))


def obstacle(cache: Cache, batch: int, device: torch.device) -> str | None:
    """Says why the cache's contents cannot be kept in buffers."""
    kinds = sys.modules["transformers.cache_utils"]
    if cache.offloading:
        return "its cache is offloaded"
    for layer in cache.layers:
        if type(layer) not in (kinds.DynamicLayer, kinds.DynamicSlidingWindowLayer):
            return f"its cache has a {type(layer).__name__}"
        if getattr(layer, "record_past", False):
            return "its cache keeps what has left the sliding window"
    length = cache.get_seq_length()
    for layer, name in _places(cache):
        past = getattr(layer, name)
        if type(past) is not Tensor or past.ndim != 4 or past.shape[::2] != (batch, _kept(length, _window(layer))):
            return "the layers of its cache do not hold the same tokens"
        if past.device != device or past.requires_grad:
            return "its cache is on several devices, or needs gradients"
    return None


class KvBuffers:
    def __init__(self) -> None:
        self.tensors: list[Tensor] = []  # each layer's keys, and then its values
        self.windows: list[int | None] = []
        self.length = self.end = 0  # how many tokens there are, and how many there is room for
        self.renewals = 0  # grows whenever a tensor that a step reads is replaced
        self._views: list[Tensor] = []  # that the cache was given

    def hold(self, cache: Cache) -> bool:
        """Whether the cache has just what it was given, and the next token has room."""
        layers, views = cache.layers, self._views
        if 2 * len(layers) != len(views) or self.length == self.end or cache.get_seq_length() != self.length:
            return False
        pairs = zip(layers, views[::2], views[1::2], strict=True)
        return all(
            layer.keys is keys and layer.values is values and not getattr(layer, "record_past", False)
            for layer, keys, values in pairs
        )

    def load(self, cache: Cache, is_same_cache: bool) -> None:
        """Copies the cache in, a layer at a time, so that little memory is needed beside the buffers."""
        length, self._views = cache.get_seq_length(), []
        is_clean = is_same_cache and length == self.length < self.end  # then all that is stale is overwritten
        self.length, self.end = length, GROWTH * divide_up(length + 1, GROWTH)
        self.windows, spare = [_window(layer) for layer in cache.layers], self.tensors[::-1]
        self.tensors = []
        for layer, name in _places(cache):
            window, buffer = _window(layer), spare.pop() if spare else None
            if buffer is not None and _compat.shares_memory(getattr(layer, name), buffer):
                setattr(layer, name, getattr(layer, name).clone())
            past = getattr(layer, name)
            size = min(self.end, _ALIGNMENT * divide_up(_kept(length, window) + GROWTH, _ALIGNMENT))
            shape = (*past.shape[:2], size, past.shape[3])
            fits = buffer is not None and (buffer.shape, buffer.dtype, buffer.device) == (
                shape,
                past.dtype,
                past.device,
            )
            if buffer is None or not fits or _compat.has_views(buffer):  # what the caller has kept stays as it is
                buffer, self.renewals = past.new_zeros(shape), self.renewals + 1
            elif not is_clean:
                buffer.zero_()  # attention multiplies what its mask hides by 0, so that must be finite
            setattr(layer, name, view := self._filled(buffer, window).copy_(past))
            self.tensors.append(buffer)
            self._views.append(view)

    def _filled(self, buffer: Tensor, window: int | None) -> Tensor:
        if window is None:
            return buffer.narrow(2, 0, self.length)
        kept = _kept(self.length, window)
        return buffer.narrow(2, self.length - kept - (self.end - buffer.size(2)), kept)

    def advance(self, cache: Cache) -> None:
        """Gives the cache the token that a step has written."""
        self.length += 1
        self._views = views = [self._filled(each, self.windows[at // 2]) for at, each in enumerate(self.tensors)]
        for layer, keys, values in zip(cache.layers, views[::2], views[1::2], strict=True):
            layer.keys, layer.values = keys, values
            if layer.is_sliding:
                layer.cumulative_length = self.length
