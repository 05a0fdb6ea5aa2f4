"""The private names of Dynamo that `optimize` and `fusions` rely on. Each call imports Dynamo, if need be."""

import importlib
import inspect
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager
from pathlib import PurePath
from types import CodeType
from typing import Any

import torch

RESUMED = "torch_dynamo_resume_in"  # starts the name of the code that goes on after a graph break


def _dynamo(part: str) -> Any:  # noqa: ANN401
    return importlib.import_module(f"torch._dynamo.{part}")


def without_tracing_anew(function: Callable[..., object]) -> Callable[..., object]:
    """Returns a function that runs a trace of this one if its guards hold, and otherwise runs it uncompiled."""
    return _dynamo("decorators").run(function)


def only_sizes_dynamic() -> AbstractContextManager[object]:
    """Keeps Python's numbers constant meanwhile, where `dynamic=True` would make an argument of each."""
    return _dynamo("config").patch(specialize_int=True, specialize_float=True)


def mark_sizes(tensor: torch.Tensor, shared: Collection[int], own: Collection[int] = ()) -> None:
    """Says which of its sizes a trace with `dynamic=True` is to make symbols of. A size of 1 stays a constant.

    Equal `shared` sizes get one symbol between them, which makes tracing much faster, and must then stay equal.
    """
    decorators = _dynamo("decorators")
    decorators.mark_static(tensor, [dim for dim in range(tensor.ndim) if dim not in (*shared, *own)])
    decorators.maybe_mark_dynamic(tensor, [dim for dim in own if tensor.size(dim) > 1])


def versions_of(dicts: Iterable[dict[object, object]]) -> list[int]:
    """Returns a number for each dict, which is another one after any change to it."""
    return list(map(torch._C._dynamo.guards.dict_version, dicts))


def uncompiled(model: Callable[..., object]) -> Callable[..., object]:
    """Returns the model that `torch.compile` was given, if it made this one, and otherwise this one."""
    if isinstance(model, torch.nn.Module):
        return model._modules.get("_orig_mod", model)  # type: ignore[return-value]
    return getattr(model, "_torchdynamo_orig_callable", model)


def backend_of(model: object) -> object:
    """Returns the backend with which a model or a function is compiled, or None if it is not."""
    found: Any = getattr(model, "dynamo_ctx", None)
    if inspect.isfunction(call := getattr(model, "_compiled_call_impl", model)) and call.__closure__:
        found = found or inspect.getclosurevars(call).nonlocals.get("self")
    found = getattr(found, "callback", None)
    while inner := getattr(found, "_torchdynamo_orig_backend", getattr(found, "_torchdynamo_orig_callable", None)):
        found = inner
    return getattr(found, "compiler_fn", found)


def is_tracing_now() -> bool:
    """Whether this thread is inside Dynamo's own work on a frame."""
    return torch._guards.CompileContext.try_get() is not None


def is_made_by_dynamo(code: CodeType) -> bool:
    return code in _dynamo("utils").orig_code_map


def has_met_recompile_limit(code: CodeType) -> bool:
    return len(_dynamo("eval_frame")._debug_get_cache_entry_list(code)) >= _dynamo("config").recompile_limit


def graph_break_before(resumed: CodeType) -> tuple[str, str]:
    """Returns the place of the graph break after which that code goes on, and Dynamo's reason for it."""
    own = (resumed.co_filename, resumed.co_firstlineno)
    for each in reversed(_dynamo("utils").graph_break_reasons):
        if own in (places := [(frame.filename, frame.lineno) for frame in each.user_stack]):
            explained = (line.strip().removeprefix("Explanation: ") for line in each.reason.strip().splitlines()[:2])
            return f"{PurePath(places[-1][0]).name}:{places[-1][1]}", f"a graph break: {'. '.join(explained)}"
    return f"{PurePath(own[0]).name}:{own[1]}", "a graph break"
