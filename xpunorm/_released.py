"""Opens what earlier releases stored, by translating their names to today's. No other module knows those names.

Exported programs name ops, pickles name modules and attributes, and tuning files name settings.
"""

import sys
from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from . import nn, saved
from ._core.results import result_names
from ._core.spec import GELUS, GemmSpec, NormSpec
from ._integrations.patch.patching import PatchReport
from ._ops import dispatch, route
from ._ops.registry import Keyword, define_composite, named
from ._runtime.observe import Explanation
from ._schema.ops import GEMM_OPS
from ._tables import tuning

_Keywords = dict[str, Keyword]
_ops = torch.ops.xpunorm

# Exported programs of version 2 (release 0862dbd) hold the default overloads of the traced ops.

_NORM_KEYWORDS = (
    "float eps, ScalarType out_dtype, bool center=False, int dims=1, int group_size=0, float weight_offset=0.0,"
    " ScalarType? sum_dtype=None, ScalarType? normalised_dtype=None, ScalarType? product_dtype=None,"
    " bool gate_first=False, bool silu=False, str? gelu=None, bool normalise=True, float input_factor=1.0,"
    " float modulation_offset=1.0, int block_size=0, ScalarType? scale_dtype=None, int rotary_dim=0,"
    " bool interleaved=False"
)
_GEMM_KEYWORDS = (
    "bool? fuse=None, bool keep_sum=False, bool keep_stats=False, float eps, ScalarType out_dtype, bool norm_first,"
    " float weight_offset=0.0, float alpha=1.0, float beta=1.0, ScalarType? sum_dtype=None, str? glu=None,"
    " ScalarType? operand_dtype=None"
)
_GELU_NAMES = {approximate: name for name, approximate in GELUS.items()}


def _norm_keywords(silu: bool = False, gelu: str | None = None, keep_stats: bool = False, **same: Keyword) -> _Keywords:
    activation = _GELU_NAMES[gelu] if gelu else "silu" if silu else "sigmoid"
    return {**same, "activation": activation, "trainable": keep_stats}


def _gemm_arguments(
    tensors: list[Tensor],
    names: str,
    *,
    norm_first: bool,
    keep_sum: bool = False,
    keep_stats: bool = False,
    sum_dtype: torch.dtype | None = None,
    operand_dtype: torch.dtype | None = None,
    **same: Keyword,
) -> tuple[str, _Keywords]:
    """Returns today's names and keywords. `norm_first` said on which side of the product the norm and its add were."""
    side = "input" if norm_first else "output"
    keywords = {
        "operand_dtype": operand_dtype or named(tensors, names)["weight0"].dtype,
        f"{side}_norm": True,
        f"{side}_sum_dtype": sum_dtype if norm_first or keep_sum else None,
        "trainable": not same.get("glu") if norm_first else keep_stats,
    }
    renamed = [f"{side}_{name}" if name in ("residual", "norm_weight") else name for name in names.split()]
    return " ".join(renamed), same | keywords


def _traced_gemm(tensors: list[Tensor], names: str, **old: Keyword) -> list[Tensor]:
    names, keywords = _gemm_arguments(tensors, names, **old)
    return _ops.traced_gemm.v3(tensors, names, **keywords)


def _define_traced(name: str, keywords: str, run: Callable[..., object]) -> None:
    destinations, returns = ("Tensor(a!)[] destinations, ", "()") if name.endswith("_into") else ("", "Tensor[]")
    arguments = f"Tensor[] tensors, {destinations}str names, *, {keywords}"
    define_composite(f"{name}({arguments}) -> {returns}", run)


def _define_traced_norm(name: str, own_keywords: str) -> None:
    def run(*args: Keyword, **old: Keyword) -> object:
        return getattr(_ops, name).v3(*args, **_norm_keywords(**old))

    _define_traced(name, f"str? backend=None, {own_keywords}{_NORM_KEYWORDS}", run)


_define_traced_norm("traced_norm", "bool keep_sum=False, bool keep_stats=False, ")
_define_traced_norm("traced_norm_into", "")
_define_traced_norm("traced_norm_backward", "str wanted, bool from_output=False, ")
_define_traced("traced_gemm", f"str? backend=None, {_GEMM_KEYWORDS}", _traced_gemm)
_define_traced(
    "traced_dequantise",
    "ScalarType dtype, str? backend=None",
    lambda *args, dtype, backend=None: _ops.traced_dequantise.v3(*args, out_dtype=dtype, backend=backend),
)

# Exported programs of version 1 (release 6525e32) hold ops that take every argument by position.

_NORM_INPUTS = (
    "Tensor input, Tensor? residual, Tensor? gate, Tensor? weight, Tensor? bias, Tensor? input_bias, Tensor? scale"
)
_NORM_SPEC = (
    "bool center, int dims, int group_size, float eps, float weight_offset, ScalarType out_dtype,"
    " ScalarType? sum_dtype, ScalarType? normalised_dtype, ScalarType? product_dtype, bool gate_first, bool silu"
)


def _define_positional(name: str, tensors: str, others: str, results: str, run: Callable[..., _Keywords]) -> None:
    """Defines an op for which `run` gets the tensors by name. A result that `run` lacks becomes an empty tensor."""
    tensor_names, other_names = ([each.split()[-1] for each in words.split(",")] for words in (tensors, others))

    def by_position(*args: Keyword) -> tuple[Tensor, ...] | None:
        given = route.present(dict(zip(tensor_names, args, strict=False)))
        made = run(given, **dict(zip(other_names, args[len(tensor_names) :], strict=True)))
        return tuple(made[name] if name in made else args[0].new_empty(0) for name in results.split()) or None

    define_composite(f"{name}({tensors}, {others}) -> ({', '.join('Tensor' for _ in results.split())})", by_position)


def _norm(tensors: _Keywords, backend: str | None, **old: Keyword) -> _Keywords:
    keywords = _norm_keywords(**old)
    results = _ops.traced_norm.v3(list(tensors.values()), " ".join(tensors), backend=backend, **keywords)
    return dict(zip(result_names(NormSpec(**keywords), tensors), results, strict=True))


def _norm_into(tensors: _Keywords, backend: str | None, **old: Keyword) -> _Keywords:
    written: _Keywords = {name: tensors.pop(name) for name in ("out", "residual_out") if name in tensors}
    return dispatch.call_op_into(NormSpec(**_norm_keywords(**old)), tensors, written, backend)


def _gemm(tensors: _Keywords, backend: str | None, stage: str, **old: Keyword) -> _Keywords:
    listed = list(tensors.values())
    names, keywords = _gemm_arguments(listed, " ".join(tensors), norm_first=stage == "rms_norm_linear", **old)
    results = _ops.traced_gemm.v3(listed, names, backend=backend, **keywords)
    return dict(zip(result_names(GemmSpec(**keywords), named(listed, names)), results, strict=True))


_define_positional(
    "_norm",
    _NORM_INPUTS,
    f"{_NORM_SPEC}, bool keep_sum, bool keep_stats, str? backend",
    "out residual_out stats row_scale amax",
    _norm,
)
_define_positional(
    "_norm_into",
    f"{_NORM_INPUTS}, Tensor(a!) out, Tensor(b!)? residual_out",
    f"{_NORM_SPEC}, str? backend",
    "",
    _norm_into,
)
_define_positional(
    "_gemm",
    "Tensor input, Tensor? norm_weight, Tensor? residual, Tensor weight0, Tensor? weight1, Tensor? weight2,"
    " Tensor? weight3, Tensor? bias0, Tensor? bias1, Tensor? bias2, Tensor? bias3",
    "str stage, float eps, float weight_offset, ScalarType out_dtype, float alpha, float beta, ScalarType? sum_dtype,"
    " bool keep_sum, bool keep_stats, bool? fuse, str? backend",
    "output_sum stats out0 out1 out2 out3",
    _gemm,
)

# Pickles of version 1 name private modules, and their norms have no `modulation_offset`.

for _kind in (nn.RMSNorm, nn.LayerNorm):
    _kind.modulation_offset = 1.0  # type: ignore[union-attr]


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


# Tuning files of release 6525e32 may name a tile of a SYCL GEMM that no longer exists.


def _without_old_tile(backend: str, op: str, settings: dict[str, int]) -> dict[str, int]:
    """Keeps only the choice of the matrix engine from such settings."""
    is_old = backend == "sycl" and op in GEMM_OPS and settings.keys() & {"rows", "columns", "depth"}
    return {name: value for name, value in settings.items() if name == "matrix"} if is_old else settings


tuning.MIGRATIONS.append(_without_old_tile)
