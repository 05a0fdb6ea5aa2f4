"""The private names that files of release 6525e32 hold: ops in exported programs, and modules in pickles.

Files that are written now name only the traced ops and `xpunorm.saved`, so nothing is ever added here.
"""

import sys
from collections.abc import Callable
from types import ModuleType

from torch import Tensor

from . import saved
from ._core.spec import NormSpec
from ._integrations.patch.patching import PatchReport
from ._ops import route
from ._ops.gemm import traced as gemm
from ._ops.norm import traced as norm
from ._ops.registry import Keyword, define_composite
from ._runtime.observe import Explanation

_Arguments = dict[str, Keyword]
_NORM_INPUTS = (
    "Tensor input, Tensor? residual, Tensor? gate, Tensor? weight, Tensor? bias, Tensor? input_bias, Tensor? scale"
)
_NORM_SPEC = (
    "bool center, int dims, int group_size, float eps, float weight_offset, ScalarType out_dtype,"
    " ScalarType? sum_dtype, ScalarType? normalised_dtype, ScalarType? product_dtype, bool gate_first, bool silu"
)


def _op(
    name: str, tensors: str, others: str, results: str, run: Callable[[_Arguments, _Arguments], route.Arguments | None]
) -> None:
    """`run` takes the tensors and the other arguments by name. A result that is absent is an empty tensor."""
    tensor_names, other_names = ([each.split()[-1] for each in words.split(",")] for words in (tensors, others))

    def by_position(*args: Keyword) -> tuple[Tensor, ...] | None:
        given = route.present(dict(zip(tensor_names, args, strict=False)))
        made = run(given, dict(zip(other_names, args[len(tensor_names) :], strict=True))) or {}
        return tuple(made[name] if name in made else args[0].new_empty(0) for name in results.split()) or None  # type: ignore[misc]

    define_composite(f"{name}({tensors}, {others}) -> ({', '.join('Tensor' for _ in results.split())})", by_position)


def _norm(tensors: _Arguments, options: _Arguments) -> route.Arguments:
    backend = options.pop("backend")
    return norm.norm(norm.forward_of(**options), tensors, backend)


def _norm_into(tensors: _Arguments, options: _Arguments) -> None:
    backend, written = options.pop("backend"), {name: tensors.pop(name, None) for name in ("out", "residual_out")}
    norm.norm_into(NormSpec(**options), tensors, route.present(written), backend)


def _norm_backward(tensors: _Arguments, options: _Arguments) -> route.Arguments:
    dtypes = {name: options.pop(name) for name in list(options) if name.startswith("grad_")}
    dtypes["grad_gate"] = tensors["gate"].dtype if "gate" in tensors else None
    backend, from_output = options.pop("backend"), options.pop("from_output")
    wanted = tuple((name, dtype) for name, dtype in dtypes.items() if dtype is not None)
    return norm.norm_backward(norm.Backward(NormSpec(**options), wanted, from_output), tensors, backend)


def _gemm(tensors: _Arguments, options: _Arguments) -> route.Arguments:
    backend, norm_first = options.pop("backend"), options.pop("stage") == "rms_norm_linear"
    return gemm.run(gemm.gemm_of(norm_first=norm_first, **options), tensors, backend)


_op(
    "_norm",
    _NORM_INPUTS,
    f"{_NORM_SPEC}, bool keep_sum, bool keep_stats, str? backend",
    "out residual_out stats row_scale amax",
    _norm,
)
_op(
    "_norm_into",
    f"{_NORM_INPUTS}, Tensor(a!) out, Tensor(b!)? residual_out",
    f"{_NORM_SPEC}, str? backend",
    "",
    _norm_into,
)
_op(
    "_norm_backward",
    "Tensor grad_out, Tensor? grad_residual_out, Tensor source, Tensor? gate, Tensor? weight,"
    " Tensor? bias, Tensor stats",
    f"{_NORM_SPEC}, bool from_output, ScalarType grad_input, ScalarType? grad_residual, ScalarType? grad_weight,"
    " ScalarType? grad_bias, ScalarType? grad_input_bias, str? backend",
    "grad_input grad_residual grad_gate grad_weight grad_bias grad_input_bias",
    _norm_backward,
)
_op(
    "_gemm",
    "Tensor input, Tensor? norm_weight, Tensor? residual, Tensor weight0, Tensor? weight1, Tensor? weight2,"
    " Tensor? weight3, Tensor? bias0, Tensor? bias1, Tensor? bias2, Tensor? bias3",
    "str stage, float eps, float weight_offset, ScalarType out_dtype, float alpha, float beta, ScalarType? sum_dtype,"
    " bool keep_sum, bool keep_stats, bool? fuse, str? backend",
    "residual_out stats out0 out1 out2 out3",
    _gemm,
)


class _Unused:
    """A module is probed again when it is loaded, so what the release found out about it is not needed."""

    def __new__(cls, *fields: object) -> "_Unused":
        return super().__new__(cls)


class _NormState:
    def __new__(cls, recipe: object, dtypes: object, backend: str | None) -> dict[str, str | None]:  # type: ignore[misc]
        return {"backend": backend}


class _LayerState:
    def __new__(cls, *fields: object) -> dict[str, str | None]:  # type: ignore[misc]
        return {}


_MODULES: dict[str, dict[str, object]] = {
    "_integrations.swap": {"_rebuild": saved.patched_module},
    "_integrations.patched_norm": {"make_forward": "norm", "NormState": _NormState},
    "_integrations.layers": {"make_forward": "layer", "LayerState": _LayerState},
    "_integrations.recipe": {"Recipe": _Unused},
    "_integrations.patching": {"PatchReport": PatchReport},
    "_dispatch": {"Explanation": Explanation},
}
for _module, _names in _MODULES.items():
    sys.modules[f"{__package__}.{_module}"] = _shim = ModuleType(f"{__package__}.{_module}")
    vars(_shim).update(_names)
