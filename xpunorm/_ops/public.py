"""`torch.ops.xpunorm.<name>` for each public function. Each decomposes into the private ops.

A schema cannot say "sometimes writes" or "sometimes a tuple". So `out=` is the `.out` overload,
in-place forms end in an underscore, and the number of results is fixed.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import functional
from .registry import LIBRARY

_RMS = "Tensor? weight=None, float? eps=None, *"
_LAYER = "Tensor? weight=None, Tensor? bias=None, float eps=1e-05, *"
_PARAMETERS = {"rms_norm": f"{_RMS}, Tensor? bias=None", "layer_norm": _LAYER}
_OPTIONS = (
    'float weight_offset=0.0, str rounding="once", int? group_size=None, ScalarType? out_dtype=None, str? backend=None'
)
_TRAINING = "bool memory_efficient=False"
_ADD = "Tensor? input_bias=None, ScalarType? residual_dtype=None"
_QUANT = "ScalarType dtype, Tensor? scale=None, Tensor? residual=None, float weight_offset=0.0, str? backend=None"
_GEMM = "float weight_offset=0.0, ScalarType? out_dtype=None, bool? fuse=None, str? backend=None"


def _define(schema: str, function: Callable[..., Any]) -> None:
    LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(schema.partition("(")[0], function, "CompositeImplicitAutograd")


def _with_out(name: str, arguments: str) -> None:
    function = getattr(functional, name)

    def write(*args: Any, **kwargs: Any) -> None:
        function(*args, **kwargs)

    _define(f"{name}({arguments}, {_OPTIONS}, {_TRAINING}) -> Tensor", function)
    _define(f"{name}.out({arguments}, {_OPTIONS}, Tensor(a!) out) -> ()", write)


def _with_residual(name: str, parameters: str) -> None:
    function = getattr(functional, name)

    def overwrite_both(*args: Any, **kwargs: Any) -> None:
        function(*args, **kwargs, inplace=True)

    def overwrite_residual(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs, inplace="residual")[0]

    rest = f"{parameters}, {_ADD}, {_OPTIONS}"
    _define(f"{name}(Tensor input, Tensor? residual, {rest}, {_TRAINING}) -> (Tensor, Tensor)", function)
    _define(f"{name}_(Tensor(a!) input, Tensor(b!) residual, {rest}) -> ()", overwrite_both)
    _define(f"{name}_residual_(Tensor input, Tensor(a!) residual, {rest}) -> Tensor", overwrite_residual)


def _quantised(name: str, parameters: str) -> None:
    def run(input: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        data, scale, amax, residual_out = getattr(functional, name)(input, *args, **kwargs)
        # An op's results may not be its arguments, or None.
        scale = scale if kwargs.get("scale") is None else scale.clone()
        return data, scale, amax, input.new_empty(0) if residual_out is None else residual_out

    _define(f"{name}(Tensor input, {parameters}, {_QUANT}) -> (Tensor, Tensor, Tensor, Tensor)", run)


def _rms_norm_linear_list(*args: Any, **kwargs: Any) -> list[Tensor]:
    return list(functional.rms_norm_linear(*args, **kwargs))


def _linear_rms_norm_residual(*args: Any, **kwargs: Any) -> Any:
    return functional.linear_rms_norm(*args, **kwargs, return_residual=True)


for _name, _parameters in _PARAMETERS.items():
    _with_out(_name, f"Tensor input, SymInt[] normalized_shape, {_parameters}")
    _with_residual(f"add_{_name}", _parameters)
_with_out("gated_rms_norm", f'Tensor input, Tensor gate, {_RMS}, bool gate_first=False, str activation="silu"')
_quantised("rms_norm_quant", _RMS)
_quantised("layer_norm_quant", _LAYER)

_NORM_LINEAR = f"Tensor input, Tensor? norm_weight, {{}}, float? eps=None, *, {_GEMM}"
_define(
    f"rms_norm_linear({_NORM_LINEAR.format('Tensor weight, Tensor? bias=None')}) -> Tensor", functional.rms_norm_linear
)
_define(
    f"rms_norm_linear.list({_NORM_LINEAR.format('Tensor[] weight, Tensor?[]? bias=None')}) -> Tensor[]",
    _rms_norm_linear_list,
)
_LINEAR_NORM = (
    "Tensor input, Tensor weight, Tensor? norm_weight=None, Tensor? bias=None, float? eps=None, *,"
    f" Tensor? residual=None, float alpha=1.0, float beta=1.0, ScalarType? residual_dtype=None, {_GEMM}"
)
_define(f"linear_rms_norm({_LINEAR_NORM}) -> Tensor", functional.linear_rms_norm)
_define(f"linear_rms_norm.residual({_LINEAR_NORM}) -> (Tensor, Tensor)", _linear_rms_norm_residual)
