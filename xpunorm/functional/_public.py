"""What every public function shares."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.fx import Proxy

from .. import _compat
from .._runtime import shortcuts

# The arguments say which of these a function returns. A union would make each typed caller check.
OneOrSeveral = Any
TensorOrNone = Any

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_PROFILER = vars(torch.autograd.profiler)
_is_compiling = torch.compiler.is_dynamo_compiling


def public(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Gives a function its shortcuts, and makes it one node under `torch.fx.symbolic_trace`, as torch's norms are.

    In torch's profiler, its calls have a name such as "xpunorm::rms_norm".
    """
    label = f"xpunorm::{function.__name__}"

    def wrapper(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        if _is_compiling():
            return function(*args, **kwargs)
        try:
            if _PROFILER[_compat.IS_PROFILING]:
                with _compat.profiler_range(label):
                    return shortcuts.caller()(function, args, kwargs)  # type: ignore[return-value]
            return shortcuts.caller()(function, args, kwargs)  # type: ignore[return-value]
        except (TypeError, ValueError):
            # A proxy is no tensor, so the checks refuse it. Looking for one only then costs a real call nothing.
            proxy = next((each for each in (*args, *kwargs.values()) if isinstance(each, Proxy)), None)
            if proxy is None:
                raise
            return proxy.tracer.create_proxy("call_function", wrapper, args, kwargs)  # type: ignore[return-value]

    # Dynamo keeps what it has compiled with a function's code, so each function needs its own.
    wrapper.__code__ = wrapper.__code__.replace(co_name=function.__name__)
    functools.update_wrapper(wrapper, function).__module__ = __package__
    return wrapper


def tensor_or_number(input_scale: Tensor | float | None) -> tuple[Tensor | None, float | None]:
    """Returns it in the first place if it is a tensor, which is an operand, and else in the second, as an option."""
    return (input_scale, None) if isinstance(input_scale, Tensor) else (None, input_scale)
