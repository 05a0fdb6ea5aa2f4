"""Holds a forward to a list of ops while it is probed.

A probe tries a few numbers, and so cannot see a clamp or a branch that only others would meet. Where every op is
smooth arithmetic or a view, and nothing is decided by the number of rows, there is no such thing to miss.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NoReturn

import torch
from torch import Tensor

from ..graph.nodes import LISTED

_ALSO_SMOOTH = "norm linalg_norm linalg_vector_norm std positive getitem rsub rdiv rtruediv"
_DESCRIPTIONS = "dtype device shape size ndim dim is_floating_point"
OF_A_NORM = frozenset({*LISTED, *_ALSO_SMOOTH.split(), *_DESCRIPTIONS.split()})
OF_A_LAYER = frozenset({"add", "mul", "div", "dropout"})


class Unrecognised(Exception):
    """A module cannot be patched. The message is the reason that the report gives."""


def _refuse(*_: object) -> NoReturn:
    raise Unrecognised("its forward decides something by the input's size")


def _propagating(name: str) -> Callable[[int, object], object]:
    def method(size: int, other: object) -> object:
        result = getattr(int, name)(size, other)
        return _VaryingSize(result) if type(result) is int else result

    return method


_VaryingSize: type[int] = type(  # a size that differs between calls: it may be computed with, but not compared
    "_VaryingSize",
    (int,),
    {f"__{name}__": _refuse for name in ("lt", "le", "gt", "ge", "eq", "ne", "bool", "int", "hash")}
    | {
        (name := f"__{r}{op}__"): _propagating(name)
        for op in ("add", "sub", "mul", "floordiv", "mod")
        for r in ("", "r")
    },
)


class ListedOps(torch.overrides.TorchFunctionMode):
    def __init__(self, listed: Collection[str], fixed_dims: int = 0) -> None:
        """Takes the ops' names, and how many of the input's last dimensions have the same size in every call."""
        super().__init__()
        self._listed, self._fixed_dims = listed, fixed_dims
        self._called: dict[str, None] = {}
        self.seen: set[str] = set()  # the names of the ops that any run has called

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Raises Unrecognised at its end, if an op was called that is not listed."""
        self._called = {}
        with self:
            yield
        self.seen.update(self._called)
        if unlisted := [name for name in self._called if name not in self._listed]:
            raise Unrecognised(f"its forward uses {unlisted[0]}, which is no part of a formula that xpunorm has")

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__.strip("_")  # type: ignore[attr-defined]
        self._called[name], result = None, func(*args, **kwargs or {})
        if name not in ("shape", "size") or not isinstance(tensor := args[0], Tensor):
            return result
        varying = 0 if isinstance(tensor, torch.nn.Parameter) else tensor.ndim - self._fixed_dims
        sizes = torch.Size(_VaryingSize(size) if dim < varying else size for dim, size in enumerate(tensor.shape))
        dims = [*args[1:], *(kwargs or {}).values()]
        return sizes[dims[0]] if dims and isinstance(dims[0], int) else sizes
