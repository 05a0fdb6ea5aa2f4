"""The layers of a compressed-tensors checkpoint.

That package has no kernels. It leaves a hook on the model, which decompresses every weight when the model first runs.
We take that hook away, so the weights stay as they were loaded, and are saved so.
"""

import copy
import dis
import importlib
import inspect
import itertools
import types
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from ... import _compat
from ..patch import swap
from .state import LinearState, align, frozen

_Theirs = Any  # a layer that the package has prepared, whose attributes have no type that can be named here
_PACKED, _UNPACKED = "pack-quantized", ("float-quantized", "int-quantized", "naive-quantized")
_CODES = ("weight", "weight_packed")
_STRATEGIES = ("tensor", "channel", "group", "block")
_HOOK_WAS_REMOVED = "_xpunorm_removed_decompression"  # an attribute of the module that had the hook


def _package(part: str) -> Any:  # noqa: ANN401
    return importlib.import_module(f"compressed_tensors.{part}")


def is_theirs(module: Module) -> bool:
    """Whether that package has quantised the module's weight."""
    scheme = getattr(module, "quantization_scheme", None)
    return type(scheme).__module__.startswith("compressed_tensors.") and getattr(scheme, "weights", None) is not None


def _is_compressed(module: _Theirs) -> bool:
    return bool(module.quantization_status == "compressed")


def _is_weight_only(module: _Theirs) -> bool:
    scheme = module.quantization_scheme
    return scheme.input_activations is None and scheme.output_activations is None


def _is_linear(module: Module) -> bool:
    return swap.original_class(module).forward is torch.nn.Linear.forward


def refusal(module: _Theirs) -> str | None:
    """Says why our kernels cannot read the layer's weight."""
    scheme, weights = module.quantization_scheme, module.quantization_scheme.weights
    if not _is_linear(module):
        return "it is not a plain linear layer"
    if not _is_weight_only(module):
        return "its activations are quantised too"
    if module.quantization_status == "decompressed":
        return "compressed-tensors decompressed it when the model first ran; call xpunorm.optimize before that"
    if not _is_compressed(module):
        return "compressed-tensors has not compressed it"
    if getattr(module, "weight_g_idx", None) is not None:
        return "its groups are reordered"
    if scheme.format == _PACKED:
        is_known = weights.num_bits in (4, 8) and module.in_features * weights.num_bits % 32 == 0
    else:
        is_known = scheme.format in _UNPACKED and module.weight.dtype in (torch.int8, torch.float8_e4m3fn)
    if not is_known or weights.strategy not in _STRATEGIES or not module.weight_scale.is_floating_point():
        name = getattr(scheme.format, "value", scheme.format)
        return f"we have no kernel for {weights.num_bits} bits in the format {name}"
    group = weights.block_structure[1] if weights.strategy == "block" else weights.group_size or 1
    return "its last group is short" if group > 0 and module.in_features % group else None


def _for_each_row(module: _Theirs, tensor: Tensor) -> Tensor:
    """Returns a scale or a zero point as (out, groups)."""
    weights = module.quantization_scheme.weights
    if weights.strategy == "block":
        return tensor.repeat_interleave(weights.block_structure[0], 0)[: module.out_features]
    return tensor.reshape(1, 1).expand(module.out_features, 1) if weights.strategy == "tensor" else tensor


def _zero_point(module: _Theirs) -> Tensor | None:
    """Returns the zero point for the codes as they are stored. Packing has made those unsigned, by adding to them."""
    scheme, weights = module.quantization_scheme, module.quantization_scheme.weights
    if weights.symmetric:
        return None
    zero = module.weight_zero_point.detach()
    if scheme.format != _PACKED:
        return _for_each_row(module, zero if zero.dtype == torch.int8 else zero.float())
    if weights.strategy in ("channel", "group"):
        unpack = _package("compressors.pack_quantized.helpers").unpack_from_int32
        zero = unpack(zero, weights.num_bits, module.weight_scale.shape, packed_dim=0)
    return _for_each_row(module, (zero.int() + 2 ** (weights.num_bits - 1)).to(torch.uint8).contiguous())


def _stand_in(module: Module) -> _Theirs:
    """Returns a module that shares this one's tensors and has the package's forward, but none of its hooks."""
    other = object.__new__(swap.original_class(module))
    own = {name: value for name, value in vars(module).items() if not isinstance(value, types.MethodType)}
    vars(other).update({name: copy.copy(value) if isinstance(value, dict) else value for name, value in own.items()})
    _package("quantization.lifecycle.forward").set_forward_quantized(other)
    return other


class State(LinearState):
    role = "compressed_tensors"

    def __init__(self, module: _Theirs, backend: str | None) -> None:
        self.refusal = refusal(module)
        self._scale: Tensor | None = None
        self._zero_point: Tensor | None = None
        self._stand_in: _Theirs = None
        super().__init__(module, backend)
        scheme = module.quantization_scheme
        self._bits = scheme.weights.num_bits if scheme.format == _PACKED else 0
        # The package's forward does nothing more for such a layer, but it breaks the graph.
        self._is_dense = module.quantization_status == "decompressed" and _is_weight_only(module) and _is_linear(module)
        if _is_offloaded(module) or self._is_dense:  # the first is looked at again when its tensors are there
            return
        if self.refusal:
            self._stand_in = _stand_in(module)
            if _is_compressed(module):
                _package("compressors").decompress_module(self._stand_in)
            return
        if scheme.weights.strategy in ("tensor", "block"):
            self._scale = _for_each_row(module, module.weight_scale.detach())
        self._zero_point = _zero_point(module)
        align(_weight(module))

    def sources_of(self, module: _Theirs) -> list[object]:
        # Not the codes, unless a dense copy was made of them: holding those would keep an offloaded layer in memory.
        own = _compat.parameters_of(module)
        return [module.quantization_status, *(own[name] for name in own if self.refusal or name not in _CODES)]

    def product(self, module: _Theirs, input: Tensor) -> object:
        if self._is_dense:
            return F.linear(input, module.weight, module.bias)
        if self._stand_in is not None:
            return self._stand_in.forward(input)
        codes = frozen(module.weight)
        scale = frozen(module.weight_scale) if self._scale is None else self._scale
        codes = codes.view(torch.uint8) if self._bits == 4 else codes
        return self.linear(input, (codes, scale, self._zero_point, None, False), module.bias)


def _is_offloaded(module: Module) -> bool:
    return any(each.is_meta for each in module.parameters(recurse=False))


def _holders_of_their_forward(module: Module) -> list[str]:
    """Names the attributes that hold the package's forward: `forward`, or under accelerate's hooks another."""
    methods = ((name, each) for name, each in vars(module).items() if isinstance(each, types.MethodType))
    return [name for name, each in methods if each.__func__.__code__.co_name == "quantized_forward"]


def _reads_weight_of(parent: Module, child: str) -> bool:
    """Whether the parent's own code reads that child's `weight`, as T5's does. It would need a dense one."""
    classes = [kind for kind in swap.original_class(parent).__mro__ if kind not in (Module, object)]
    methods = (
        inspect.unwrap(each)
        for kind in classes
        for name, each in vars(kind).items()
        if name != "__init__" and inspect.isfunction(each)
    )
    names = ([each.argval for each in dis.get_instructions(method)] for method in methods)
    return any((child, "weight") in itertools.pairwise(each) for each in names)


def obstacle(model: Module) -> str | None:
    """Says why the whole model is left to the package, which decompresses either all of its layers or none."""
    layers = {name: module for name, module in model.named_modules() if is_theirs(module)}
    compressed = {name: module for name, module in layers.items() if _is_compressed(module)}
    if compressed and all(reasons := [refusal(each) for each in compressed.values()]):
        return reasons[0]
    for name, module in layers.items():
        if swap.role_of(module) != State.role and not _holders_of_their_forward(module):
            return f"something else has replaced the forward of {name}"
        if torch.nn.utils.parametrize.is_parametrized(module) or (_is_offloaded(module) and refusal(module)):
            return f"{name} is offloaded or parametrized, and must be decompressed"
    places = (name.rpartition(".") for name in compressed if name)
    readers = {(type(parent := model.get_submodule(path)), child): parent for path, _, child in places}
    for (kind, child), parent in readers.items():
        if _reads_weight_of(parent, child):
            return f"{kind.__name__} reads {child}.weight, which must be decompressed for that"
    return None


def take_over(model: Module, backend: str | None) -> None:
    """Swaps all the model's layers of that package, and keeps it from decompressing them."""
    layers = [module for module in model.modules() if is_theirs(module)]
    if not layers or obstacle(model):
        return
    for module in layers:
        for name in _holders_of_their_forward(module):
            vars(module)[name] = types.MethodType(type(module).forward, module)
        swap.swap(module, State.role, swap.made(State.role, module, {"backend": backend}))
    for module in model.modules():
        if "ct_decompress_hook" in vars(module):
            _package("compressors").ModelCompressor().remove_decompression_hook(module)
            vars(module)[_HOOK_WAS_REMOVED] = True


def hand_back(model: Module) -> None:
    """Undoes `take_over`."""
    for module in model.modules():
        if swap.role_of(module) == State.role:
            theirs, holders = _stand_in(module).forward.__func__, swap.bound_forwards(module) or ["forward"]
            swap.restore(module)
            vars(module).update(dict.fromkeys(holders, types.MethodType(theirs, module)))
        if vars(module).pop(_HOOK_WAS_REMOVED, False):
            # The loader's compressor also notes in the model's config that the weights have been decompressed.
            compressor = getattr(getattr(module, "hf_quantizer", None), "compressor", None)
            (compressor or _package("compressors").ModelCompressor()).add_decompress_hook(module)


def _weight(module: Module) -> Tensor:
    """Gives a packed layer its codes as `weight`, as bitsandbytes does. PEFT cannot adapt a layer that has none."""
    own = _compat.parameters_of(module)
    for name in _CODES:
        if (codes := own.get(name)) is not None:
            return codes
    raise AttributeError("weight")


swap.add_renewed_role(State.role, State)
swap.MEMBERS[State.role] = lambda base: {"weight": property(_weight)}
