"""Every private or version-dependent name of torch, comfy-kitchen and Python that the library's calls rely on.

Checked on torch 2.8, 2.11, 2.13 and 2.14, and on Python 3.11 and 3.12. Triton's are in `_backends/triton/compat.py`.
"""

import importlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module

_Function = TypeVar("_Function", bound=Callable[..., object])
_is_compiling = torch.compiler.is_dynamo_compiling  # export without Dynamo uses modes
_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_function_mode = torch._C._is_torch_function_mode_enabled
_has_func_transform = torch._C._are_functorch_transforms_active
_jit_tracing = torch._C._get_tracing_state
# For the native executor, and so all written in C. With any of the first true, a call is intercepted. The others
# give what else of torch's state a call's route depends on, beside the mode of gradients.
INTERCEPTIONS = (_dispatch_modes, _has_function_mode, _has_func_transform, _jit_tracing)
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
MODE_FACTS = (partial(vars(forward_ad).get, "_current_level"), is_any_autocast_enabled)

IS_PROFILING = "_is_profiler_enabled"  # a variable of `torch.autograd.profiler`
profiler_range = torch._C._profiler._RecordFunctionFast

# The plain types, and those that stand for them while a graph is traced.
TORCHS_OWN_TENSORS = (torch.Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)


def is_intercepted() -> object:
    """Whether a compiler, a tracer, a mode or a transform expects to see each op."""
    return (
        _is_compiling()
        or _dispatch_modes()
        or _has_function_mode()
        or _has_func_transform()
        or _jit_tracing()
        or forward_ad._current_level >= 0
    )


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode AD is active. Those support only torch's own ops."""
    return _has_func_transform() or forward_ad._current_level >= 0


def is_each_op_watched() -> bool:
    """Whether a transform or a dispatch mode, such as a counter of FLOPs, is active. Dynamo cannot trace then."""
    return is_transformed() or _dispatch_modes() > 0


def is_exporting() -> bool:
    """Whether `torch.export` or `torch.jit.trace` is running, or an ONNX export, which uses one of those.

    Up to torch 2.9, `torch.compiler.is_exporting()` is also true under `torch.compile`.
    """
    return torch.compiler._is_exporting_flag or bool(not _is_compiling() and _jit_tracing())


def is_exporting_to_onnx() -> bool:
    return is_exporting() and torch.onnx.is_in_onnx_export()


def quantise_as(kind: type, base: type, check: Callable[[torch.nn.Module], None] = lambda module: None) -> None:
    """Makes `torch.ao`'s static quantisation, which goes by exact classes, treat `kind` as it does `base`.

    `check` may refuse a module. `torch.ao` is deprecated, and is loaded with torch for as long as it exists.
    """
    module = sys.modules.get("torch.ao.quantization.quantization_mappings")
    mappings = getattr(module, "DEFAULT_STATIC_QUANT_MODULE_MAPPINGS", {})
    if (quantised := mappings.get(base)) is None:
        return

    def from_float(module: torch.nn.Module) -> torch.nn.Module:
        check(module)
        return quantised.from_float(module)

    mappings[kind] = type(quantised.__name__, (), {"from_float": staticmethod(from_float)})


def apply_without_transforms(function: type[torch.autograd.Function]) -> Callable[..., tuple[torch.Tensor, ...]]:
    """Returns `function.apply` without its support for `torch.func`, which costs microseconds."""
    return cast(Callable[..., tuple[torch.Tensor, ...]], super(torch.autograd.Function, function).apply)  # type: ignore[misc]


def environment_reader(variable: str) -> Callable[[], str | None]:
    """Returns a faster `os.environ.get(variable) or None`. That takes a microsecond to miss, and each call asks."""
    data, key = os.environ._data, os.environ.encodekey(variable)  # type: ignore[attr-defined]
    return lambda: (os.environ[variable] or None) if key in data else None


def environment_bytes(variable: str) -> Callable[[], object]:
    """Returns a function in C that gives the variable as it is stored, or None."""
    return partial(os.environ._data.get, os.environ.encodekey(variable))  # type: ignore[attr-defined]


def dlpack_exchange() -> object:
    """Returns the capsule of C functions that read a tensor, from torch 2.10 on.

    Not where there are XPUs: for a tensor on one, torch lists all of SYCL's devices to find its number.
    """
    capsule = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    return None if is_xpu_build() or type(capsule).__name__ != "PyCapsule" else capsule


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Whether it is zeros with no memory, which autograd sends as the gradient of a function such as `sgn`."""
    return tensor._is_zerotensor()


def ragged_dim(jagged: torch.Tensor) -> int:
    return jagged._ragged_idx  # type: ignore[attr-defined]


def jagged_like(jagged: Any, values: torch.Tensor) -> torch.Tensor:  # noqa: ANN401
    """Nests the values as `jagged` is. Its known lengths go too, or attention would wait on the device for them."""
    known = {"min_seqlen": jagged._maybe_min_seqlen, "max_seqlen": jagged._maybe_max_seqlen}
    return torch.nested.nested_tensor_from_jagged(
        values, jagged.offsets(), jagged.lengths(), jagged._ragged_idx, **known
    )


def add_to_compile_cache_keys(tag: str) -> None:
    """Adds the tag to the cache key of each graph that is compiled from now on, beside any tag of the user's."""
    config = importlib.import_module("torch.compiler.config")
    if tag not in config.cache_key_tag:
        config.cache_key_tag += tag  # type: ignore[attr-defined]


def autocast_dtype(tensor: torch.Tensor) -> tuple[str, torch.dtype] | None:
    """Returns the kind of the tensor's device and what autocast casts to there, if it is on."""
    # Quicker than asking for the device's kind.
    if not torch._C._is_any_autocast_enabled() and (tensor.is_cuda or tensor.is_cpu or tensor.is_xpu):
        return None
    kind = tensor.device.type
    return (kind, torch.get_autocast_dtype(kind)) if kind != "meta" and torch.is_autocast_enabled(kind) else None


def is_cached_by_autocast(weight: object) -> bool:
    """Whether autocast casts it only once, however many of torch's ops take it. Our own casts cannot use that copy."""
    if _is_compiling() or type(weight) not in (torch.Tensor, torch.nn.Parameter):
        return False
    tensor = cast(torch.Tensor, weight)
    is_parameter = tensor.requires_grad and tensor.is_leaf and not tensor._is_view()
    return is_parameter and tensor.dtype == torch.float32 and torch.is_autocast_cache_enabled()


def constant_while_tracing(function: _Function) -> _Function:
    """Marks a function as `torch.compiler.assume_constant_result` does, but without importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_traced(function: _Function) -> _Function:
    """Does what `torch.compiler.disable` does, but imports Dynamo only when the function is first called."""
    return torch._disable_dynamo(function)  # type: ignore[return-value]


def version_of(value: object) -> int:
    """Counts the writes to a tensor. For anything else, and for a tensor of inference mode, it is 0."""
    return value._version if isinstance(value, torch.Tensor) and not value.is_inference() else 0


def shares_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch._C._is_alias_of(a, b)  # type: ignore[attr-defined]


def has_views(tensor: torch.Tensor) -> bool:
    """Whether any other tensor has the same storage. This tensor and the storage's Python object count once each."""
    storage = tensor.untyped_storage()  # in torch 2.8 it counts only while it is held
    return torch._C._storage_Use_Count(storage._cdata) > 2


def without_subclasses() -> AbstractContextManager[object]:
    """Has tensors' methods skip a subclass's `__torch_function__`, which takes microseconds."""
    return torch._C.DisableTorchFunctionSubclass()


def stop_allocating_to_pool(device: torch.device, pool: object) -> None:
    getattr(torch._C, f"_{device.type}_endAllocateToPool")(device.index, pool)


def is_per_sample_weight(tensor: object) -> bool:
    """Whether it is what `call_for_per_sample_grads` makes of a parameter, which few of torch's functions take."""
    return type(tensor).__name__ == "ExpandedWeight"


def raw_stream_getter(kind: str) -> Callable[[int], int]:
    """Returns a function from a device's index to its current stream: a `CUstream`, or a `sycl::queue`'s address."""
    return getattr(torch._C, f"_{kind}_getCurrentRawStream")


def device_index_getter(kind: str) -> Callable[[], int]:
    return getattr(torch._C, f"_{kind}_getDevice")


def allocator(device: torch.device) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]:
    """Returns `torch.empty_strided` for that device, as Inductor's code calls it, which takes a third of the time."""
    direct = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}", None)  # on the current device
    if direct is not None and (device.type == "cpu" or getattr(torch, device.type).device_count() == 1):
        return direct
    current = device_index_getter(device.type) if direct is not None and device.type in ("cuda", "xpu") else None

    def allocate(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if direct is not None and current is not None and current() == device.index:
            return direct(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return allocate


def is_xpu_build() -> bool:
    return torch.xpu._is_compiled()


def _symbolic_shapes() -> Any:  # noqa: ANN401
    """Imports torch's module of symbolic shapes when it is first needed, since that takes a second."""
    return importlib.import_module("torch.fx.experimental.symbolic_shapes")


def always_holds(condition: bool | torch.SymBool) -> bool:
    """Whether it does for every size that a graph serves. Asking adds no guard."""
    return condition if isinstance(condition, bool) else _symbolic_shapes().statically_known_true(condition)


def traced_size(size: int | torch.SymInt) -> int | None:
    """Returns what a size was in the traced call, and adds no guard. None if it depends on a tensor's values."""
    if isinstance(size, int):
        return size
    # Its own formula, since an assertion in the graph may have put a constant in the place of such a size.
    return None if _symbolic_shapes().free_unbacked_symbols(size.node._expr) else size.node.hint


def size_formula(size: torch.SymInt) -> object:
    """Returns the expression behind a symbolic size, or an int if that is constant."""
    formula = size.node.expr
    return int(formula) if formula.is_number else formula


def is_plain_fake(value: object) -> bool:
    """Whether it stands for a tensor that is no subclass's, and that no transform has wrapped."""
    return type(value) is FakeTensor


@contextmanager
def without_guards(fake: torch.Tensor) -> Iterator[None]:
    """Lets ops run on fakes meanwhile, and add no guard. torch 2.8 needs Python's dispatcher to view symbolic sizes."""
    shapes = fake.fake_mode.shape_env  # type: ignore[attr-defined]
    with torch._C._EnablePythonDispatcher(), nullcontext() if shapes is None else shapes.suppress_guards():
        yield


def fake_storage(tensor: torch.Tensor) -> object:
    """Returns the storage that a fake shares with its views. One with none, such as a subclass, gives its base's id."""
    if is_plain_fake(tensor) and tensor.layout == torch.strided:
        return tensor.untyped_storage()
    return id(tensor if tensor._base is None else tensor._base)


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def written_arguments(op: object) -> list[tuple[int, str]] | None:
    """Returns the place and name of each argument that a registered op may write. None if `op` is no such op."""
    if isinstance(op, torch._ops.OpOverloadPacket):
        return [each for name in op.overloads() for each in written_arguments(getattr(op, name)) or ()]
    if not isinstance(op, torch._ops.OpOverload):
        return None
    return [(at, each.name) for at, each in enumerate(op._schema.arguments) if each.is_write]


def may_be_written(tensor: torch.Tensor) -> bool:
    """Whether the tensor may have been written to since it was made. One of inference mode keeps no count."""
    return tensor.is_inference() or tensor._version > 0


def is_checkpoint(target: object) -> bool:
    """Whether it is what Dynamo makes of `torch.utils.checkpoint`. Its first argument is a subgraph."""
    return isinstance(target, torch._ops.HigherOrderOperator) and target.name() == "tag_activation_checkpoint"


def checkpoint_context(subgraph: torch.fx.GraphModule) -> Callable[[], object] | None:
    """Returns the `context_fn` that the user gave to a checkpoint, if any."""
    return subgraph.meta.get("_checkpoint_context_fn")


def inductor(mode: str | None, options: Mapping[str, object] | None) -> Callable[..., Callable[..., object]]:
    """Returns Inductor as a backend, with those arguments of `torch.compile`."""
    return torch._TorchCompileInductorWrapper(mode, options, None)


def attention_of(config: Any) -> str:  # noqa: ANN401
    """Returns the name of the attention function that one of transformers' models uses."""
    return config._attn_implementation


def kitchen_priority(kitchen: Any) -> list[str]:  # noqa: ANN401
    """Returns the order in which comfy-kitchen asks its backends, which it lets one set but not read."""
    return list(kitchen.registry._priority)


def children_of(module: torch.nn.Module) -> dict[str, torch.nn.Module | None]:
    """Returns the module's own dict of children, which also has its empty places and any child that it holds twice."""
    return module._modules


def parameters_of(module: torch.nn.Module) -> dict[str, torch.nn.Parameter | None]:
    """Returns the module's own dict of parameters, which also has its empty places."""
    return module._parameters


def parameter(module: torch.nn.Module, name: str) -> torch.Tensor | None:
    """Returns `getattr(module, name, None)`, without the microsecond that this takes to reach the parameters."""
    found = module._parameters.get(name)
    return getattr(module, name, None) if found is None or name in module.__dict__ else found


def forward_hooks(modules: list[torch.nn.Module]) -> list[dict[int, Callable[..., object]]]:
    """Returns the very dicts that hold those modules' forward hooks, and the global ones."""
    own = (hooks for module in modules for hooks in (module._forward_pre_hooks, module._forward_hooks))
    return [torch_module._global_forward_pre_hooks, torch_module._global_forward_hooks, *own]


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling the module would run anything besides its forward."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )
