"""The number formats, as torch's dtypes."""

from collections.abc import Iterable

import torch

from .._schema import formats

BY_NAME: dict[str, torch.dtype] = {name: getattr(torch, name) for name in (*formats.FLOATS, *formats.QUANTISED_MAX)}
FLOATS = tuple(BY_NAME[name] for name in formats.FLOATS)
INDICES = tuple(getattr(torch, name) for name in formats.INDICES)
QUANTISED_MAX = {BY_NAME[name]: largest for name, largest in formats.QUANTISED_MAX.items()}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def statistics_dtype(dtypes: Iterable[torch.dtype | None]) -> torch.dtype:
    return torch.float64 if torch.float64 in list(dtypes) else torch.float32
