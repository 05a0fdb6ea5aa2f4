"""Under `torch.fx.symbolic_trace`, a public function becomes one node, as torch's own norms do."""

from collections.abc import Callable, Mapping
from typing import TypeVar, cast

from torch.fx import Proxy

_Result = TypeVar("_Result")


def is_symbolic(input: object, weight: object) -> bool:
    return isinstance(input, Proxy) or isinstance(weight, Proxy)


def record(function: Callable[..., _Result], arguments: Mapping[str, object]) -> _Result:
    tracer = next(value.tracer for value in arguments.values() if isinstance(value, Proxy))
    return cast(_Result, tracer.create_proxy("call_function", function, (), dict(arguments)))
