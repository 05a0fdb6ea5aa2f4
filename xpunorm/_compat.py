"""Every private or version-dependent name of torch, Triton, Liger, comfy-kitchen and Python that xpunorm relies on.

Checked on torch 2.8, 2.11 and 2.13, on Triton 3.6, 3.7 and Triton-XPU 3.3 (3.4 and 3.8 only compile), and on
Python 3.11 and 3.12. Triton is imported only by the functions that need it.
"""

import importlib
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module
from torch.utils._python_dispatch import TorchDispatchMode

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

# The plain types, and those that stand for them while a graph is traced.
TORCHS_OWN_TENSORS = (torch.Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)


def is_intercepted() -> object:
    """True where a compiler, a tracer, a mode or a transform expects to see each op."""
    return (
        _is_compiling()
        or _dispatch_modes()
        or _has_function_mode()
        or _has_func_transform()
        or _jit_tracing()
        or forward_ad._current_level >= 0
    )


def is_transformed() -> bool:
    """Under `torch.func` or forward-mode AD, which only torch's own ops support."""
    return _has_func_transform() or forward_ad._current_level >= 0


def is_exporting() -> bool:
    """Under `torch.export`, `torch.jit.trace` or an ONNX export, which uses one of those.

    Up to torch 2.9, `torch.compiler.is_exporting()` is also true under `torch.compile`.
    """
    return torch.compiler._is_exporting_flag or bool(not _is_compiling() and _jit_tracing())


def is_exporting_to_onnx() -> bool:
    return is_exporting() and torch.onnx.is_in_onnx_export()


def quantise_as(kind: type, base: type, check: Callable[[torch.nn.Module], None] = lambda module: None) -> None:
    """Has `torch.ao`'s static quantisation, which goes by exact classes, treat `kind` as it does `base`.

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


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., tuple[torch.Tensor, ...]]:
    """`function.apply` without its support for `torch.func`, which costs microseconds."""
    return cast(Callable[..., tuple[torch.Tensor, ...]], super(torch.autograd.Function, function).apply)  # type: ignore[misc]


def dispatch_watcher(note: Callable[[Callable[..., object]], None]) -> AbstractContextManager[object]:
    """A dispatch mode that tells `note` of each op, and changes nothing."""

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(
            self,
            func: Callable[..., object],
            types: object,
            args: Sequence[object] = (),
            kwargs: Mapping[str, object] | None = None,
        ) -> object:
            note(func)
            return func(*args, **kwargs or {})

    return Watcher()


def environment_test(variable: str) -> Callable[[], str | None]:
    """A quick `os.environ.get(variable) or None`. That takes a microsecond to miss, and calls ask each time."""
    data, key = os.environ._data, os.environ.encodekey(variable)  # type: ignore[attr-defined]
    return lambda: (os.environ[variable] or None) if key in data else None


def environment_bytes(variable: str) -> Callable[[], object]:
    """A function in C that gives the variable as it is stored, or None."""
    return partial(os.environ._data.get, os.environ.encodekey(variable))  # type: ignore[attr-defined]


def dlpack_exchange() -> object:
    """The capsule of C functions that read a tensor, from torch 2.10 on.

    Not where there are XPUs: for a tensor on one, torch lists all of SYCL's devices to find its number.
    """
    capsule = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    return None if is_xpu_build() or type(capsule).__name__ != "PyCapsule" else capsule


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """One of zeros that has no memory, which autograd sends as the gradient of a function such as `sgn`."""
    return tensor._is_zerotensor()


def ragged_dim(jagged: torch.Tensor) -> int:
    return jagged._ragged_idx  # type: ignore[attr-defined]


def jagged_like(jagged: Any, values: torch.Tensor) -> torch.Tensor:  # noqa: ANN401
    """With what is known of the lengths, which attention would otherwise wait for the device to find again."""
    known = {"min_seqlen": jagged._maybe_min_seqlen, "max_seqlen": jagged._maybe_max_seqlen}
    return torch.nested.nested_tensor_from_jagged(
        values, jagged.offsets(), jagged.lengths(), jagged._ragged_idx, **known
    )


def add_to_compile_cache_keys(tag: str) -> None:
    """For each graph that is compiled from now on, beside any tag of the user's."""
    config = importlib.import_module("torch.compiler.config")
    if tag not in config.cache_key_tag:
        config.cache_key_tag += tag  # type: ignore[attr-defined]


def autocast_dtype(tensor: torch.Tensor) -> tuple[str, torch.dtype] | None:
    """The kind of the tensor's device and what autocast casts to there, if it is on."""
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
    """As `torch.compiler.assume_constant_result`, which would import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_per_sample_weight(tensor: object) -> bool:
    """Whether it is what `call_for_per_sample_grads` makes of a parameter, which few of torch's functions take."""
    return type(tensor).__name__ == "ExpandedWeight"


def raw_stream_getter(kind: str) -> Callable[[int], int]:
    """From a device's index to its current stream: a `CUstream`, or the address of a `sycl::queue`."""
    return getattr(torch._C, f"_{kind}_getCurrentRawStream")


def device_index_getter(kind: str) -> Callable[[], int]:
    return getattr(torch._C, f"_{kind}_getDevice")


def allocator(device: torch.device) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]:
    """`torch.empty_strided` on that device, as Inductor's code calls it, in a third of the time."""
    quick = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}", None)  # on the current device
    if quick is not None and (device.type == "cpu" or getattr(torch, device.type).device_count() == 1):
        return quick
    current = device_index_getter(device.type) if quick is not None and device.type in ("cuda", "xpu") else None

    def allocate(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if quick is not None and current is not None and current() == device.index:
            return quick(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return allocate


def is_xpu_build() -> bool:
    return torch.xpu._is_compiled()


def allow_repeated_compiled_backwards() -> None:
    importlib.import_module("torch._functorch.config").donated_buffer = False  # type: ignore[attr-defined]


def _symbolic_shapes() -> Any:  # noqa: ANN401
    """Which takes a second to import."""
    return importlib.import_module("torch.fx.experimental.symbolic_shapes")


def always_holds(condition: bool | torch.SymBool) -> bool:
    """Whether it does for every size that a graph serves. Asking adds no guard."""
    return condition if isinstance(condition, bool) else _symbolic_shapes().statically_known_true(condition)


def traced_size(size: int | torch.SymInt) -> int | None:
    """What it was in the call that was traced, with no guard added. None if it depends on a tensor's values."""
    if isinstance(size, int):
        return size
    # Its own formula, since an assertion in the graph may have put a constant in the place of such a size.
    return None if _symbolic_shapes().free_unbacked_symbols(size.node._expr) else size.node.hint


def size_formula(size: torch.SymInt) -> object:
    """An int if it is constant."""
    formula = size.node.expr
    return int(formula) if formula.is_number else formula


def is_plain_fake(value: object) -> bool:
    """Whether it stands for a tensor that is no subclass's, and that no transform has wrapped."""
    return type(value) is FakeTensor


def without_guards(fake: torch.Tensor) -> AbstractContextManager[object]:
    shapes = fake.fake_mode.shape_env  # type: ignore[attr-defined]
    return nullcontext() if shapes is None else shapes.suppress_guards()


def fake_storage(tensor: torch.Tensor) -> object:
    """The storage that a fake shares with its views. One with none, such as a subclass, gives its base's id."""
    if is_plain_fake(tensor) and tensor.layout == torch.strided:
        return tensor.untyped_storage()
    return id(tensor if tensor._base is None else tensor._base)


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def written_arguments(op: object) -> list[tuple[int, str]] | None:
    """The places and names of those that a registered op may write. None if `op` is no such op."""
    if isinstance(op, torch._ops.OpOverloadPacket):
        return [each for name in op.overloads() for each in written_arguments(getattr(op, name)) or ()]
    if not isinstance(op, torch._ops.OpOverload):
        return None
    return [(at, each.name) for at, each in enumerate(op._schema.arguments) if each.is_write]


def may_be_written(tensor: torch.Tensor) -> bool:
    """Since it was made. A tensor of inference mode keeps no count."""
    return tensor.is_inference() or tensor._version > 0


def is_checkpoint(target: object) -> bool:
    """Whether it is what Dynamo makes of `torch.utils.checkpoint`. Its first argument is a subgraph."""
    return isinstance(target, torch._ops.HigherOrderOperator) and target.name() == "tag_activation_checkpoint"


def checkpoint_context(subgraph: torch.fx.GraphModule) -> Callable[[], object] | None:
    """The user's `context_fn`."""
    return subgraph.meta.get("_checkpoint_context_fn")


def uncompiled(model: Callable[..., object]) -> Callable[..., object]:
    """What `torch.compile` was given, if it made this."""
    if isinstance(model, torch.nn.Module):
        return model._modules.get("_orig_mod", model)  # type: ignore[return-value]
    return getattr(model, "_torchdynamo_orig_callable", model)


def with_ample_recompiles() -> AbstractContextManager[object]:
    """Past its usual limit for one function, Dynamo runs that uncompiled."""
    config = importlib.import_module("torch._dynamo.config")
    return config.patch(recompile_limit=config.accumulated_recompile_limit)


def inductor(mode: str | None, options: Mapping[str, object] | None) -> Callable[..., Callable[..., object]]:
    """As a backend, with those arguments of `torch.compile`."""
    return torch._TorchCompileInductorWrapper(mode, options, None)


def patch_with_liger(model: torch.nn.Module) -> None:
    """With all its patches, as transformers' trainer does. Some change transformers for the whole process."""
    patches = importlib.import_module("liger_kernel.transformers.monkey_patch")
    if model.config.model_type not in patches.MODEL_TYPE_TO_APPLY_LIGER_FN:  # type: ignore[union-attr]
        raise ValueError("Liger has no patches for this model")
    patches._apply_liger_kernel_to_instance(model, fused_linear_cross_entropy=hasattr(model, "lm_head"))


def kitchen_priority(kitchen: Any) -> list[str]:  # noqa: ANN401
    """The order in which comfy-kitchen asks its backends, which it lets one set but not read."""
    return list(kitchen.registry._priority)


def children_of(module: torch.nn.Module) -> dict[str, torch.nn.Module | None]:
    """The module's own dict, which also has its empty places and any child that it holds twice."""
    return module._modules


def parameters_of(module: torch.nn.Module) -> dict[str, torch.nn.Parameter | None]:
    """The module's own dict, which also has its empty places."""
    return module._parameters


def parameter(module: torch.nn.Module, name: str) -> torch.Tensor | None:
    """`getattr(module, name, None)`, which takes a microsecond to fail over to the parameters."""
    found = module._parameters.get(name)
    return getattr(module, name, None) if found is None or name in module.__dict__ else found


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


def triton_device(index: int) -> tuple[Any, int]:
    """The `GPUTarget` of the current device, and the bytes of shared memory that device `index` has."""
    driver = importlib.import_module("triton").runtime.driver.active
    return driver.get_current_target(), driver.utils.get_device_properties(index)["max_shared_mem"]


def triton_pads_rows() -> bool:
    """Whether its `dot` takes fewer than 16 rows on NVIDIA GPUs. Version 3.4 does not."""
    return tuple(map(int, importlib.import_module("triton").__version__.split(".")[:2])) >= (3, 6)


def is_triton_xpu() -> bool:
    return "intel" in importlib.import_module("triton.backends").backends


def triton_lanes_option() -> str | None:
    """The compile option for the lanes of a warp, if the current device is an Intel GPU. Triton-XPU 3.6 renamed it."""
    if importlib.import_module("triton").runtime.driver.active.get_current_target().backend != "xpu":
        return None
    options = importlib.import_module("triton.backends.intel.compiler").XPUOptions
    return "warp_size" if hasattr(options, "warp_size") else "threads_per_warp"


def triton_specialised_parameters(kernel: Any) -> set[str]:  # noqa: ANN401
    """Those for whose integers Triton compiles anew if they are 1, or a multiple of 16."""
    return {parameter.name for parameter in kernel.params if not parameter.do_not_specialize}


def triton_launcher(compiled: Any) -> tuple[Callable[..., None], dict[str, object]]:  # noqa: ANN401
    """Loads a compiled kernel. Its launcher takes the grid, the stream, this dict's values, then the arguments.

    That is how Inductor calls it: with no launch metadata and no hooks.
    """
    launcher = compiled.run  # which loads it, and so sets `function`
    unused = dict.fromkeys(("launch_metadata", "enter_hook", "exit_hook"))
    return launcher, {"function": compiled.function, "metadata": compiled.packed_metadata, **unused}


def triton_cuda_launch(compiled: Any) -> tuple[list[object], str, int, int] | None:  # noqa: ANN401
    """Of a kernel for NVIDIA that needs no more than a plain launch: each argument's type, its PTX, its threads and
    its bytes of shared memory. A type is a string, or a tuple of types.
    """
    facts = compiled.metadata
    more = ("global_scratch_size", "profile_scratch_size", "launch_cooperative_grid", "launch_pdl", "tensordesc_meta")
    if facts.target.backend != "cuda" or facts.num_ctas != 1 or any(getattr(facts, name, None) for name in more):
        return None
    return list(compiled.src.signature.values()), compiled.asm["ptx"], 32 * facts.num_warps, facts.shared


def triton_descriptor_type() -> Callable[..., object]:
    """Triton-XPU 3.3 has none."""
    return importlib.import_module("triton.tools.tensor_descriptor").TensorDescriptor


def int4_product(data: torch.Tensor, group: int, tables: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    """torch's own 4-bit kernel on CUDA, as a function of the input. `tables` is (groups, out, scale and offset)."""
    packed = torch._convert_weight_to_int4pack(data << 4 | data >> 4, 8)
    return lambda input: torch._weight_int4pack_mm(input, packed, group, tables)
