"""The KV cache that a model sees inside a traced decoding step. Importing this imports transformers."""

from collections.abc import Sequence

from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin, StaticCache


class _Layer(CacheLayerMixin):  # type: ignore[misc]
    """Its buffers hold the last positions before `end`: all of them, unless it has a sliding window."""

    is_compileable = True

    def __init__(self, keys: Tensor, values: Tensor, window: int | None, position: Tensor, end: int) -> None:
        super().__init__()
        self.keys, self.values, self.is_initialized = keys, values, True
        self.is_sliding, self.sliding_window = window is not None, window
        self.position, self.start, self.is_updated = position, end - keys.shape[2] if self.is_sliding else 0, False

    def lazy_initialization(self, *args: object) -> None:
        pass

    def update(self, keys: Tensor, values: Tensor, *args: object, **kwargs: object) -> tuple[Tensor, Tensor]:
        place, self.is_updated = self.position - self.start if self.is_sliding else self.position, True
        self.keys.index_copy_(2, place, keys)
        self.values.index_copy_(2, place, values)
        return self.keys, self.values

    def get_mask_sizes(self, *args: object) -> tuple[int, int]:
        return self.keys.shape[2], self.start

    def get_seq_length(self) -> Tensor:
        return self.position[0] + 1 if self.is_updated else self.position[0]

    def get_max_length(self) -> int:
        return self.start + self.keys.shape[2]

    get_max_cache_shape = get_max_length  # its name in older transformers


class StepCache(StaticCache):  # type: ignore[misc]
    """It is made anew in each step, so a step changes nothing but its own position in the buffers."""

    def __init__(self, buffers: Sequence[Tensor], windows: Sequence[int | None], position: Tensor, end: int) -> None:
        layers = [_Layer(buffers[2 * at], buffers[2 * at + 1], each, position, end) for at, each in enumerate(windows)]
        Cache.__init__(self, layers=layers)
