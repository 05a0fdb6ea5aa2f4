"""Modules. The norms are subclasses of torch's, with the same constructors and state dicts."""

from collections.abc import Callable, Sequence
from typing import NoReturn, TypedDict

import torch
from torch import Tensor
from torch.fx import Proxy as _Proxy

from . import _compat
from . import functional as _functional
from ._core.spec import InPlace as _InPlace
from ._core.spec import Rounding as _Rounding
from ._ops import checks as _checks
from ._schema.operands import BROADCAST as _BROADCAST
from .functional._public import OneOrSeveral as _OneOrSeveral

__all__ = ["LayerNorm", "LinearRMSNorm", "RMSNorm", "RMSNormLinear"]

_Shape = int | Sequence[int]
_Device = torch.device | str | int | None
_Functions = tuple[Callable[..., Tensor], Callable[..., tuple[Tensor, Tensor]]]  # without a residual, and with one


class _NotScriptable(torch.nn.Module):
    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError(
            f"torch.jit.script cannot compile xpunorm.nn.{type(self).__name__}. Use torch.export or torch.jit.trace; "
            "or use torch's own modules, which `xpunorm.patch` speeds up, and which script with or without `unpatch`"
        )


class _Options(_NotScriptable):
    """What RMSNorm and LayerNorm add to torch's modules."""

    normalized_shape: tuple[int, ...]
    weight: torch.nn.Parameter
    bias: torch.nn.Parameter
    weight_offset: float = 0.0  # torch's constructor resets the parameters before the options are set

    def _configure(self, **options: object) -> None:
        _checks.choice(type(self).__name__, "rounding", options["rounding"], ("once", "llama"))
        _checks.backend(type(self).__name__, options["backend"])
        for name, value in options.items():
            setattr(self, name, value)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            torch.nn.init.constant_(self.weight, 1 - self.weight_offset)
        if getattr(self, "bias", None) is not None:
            torch.nn.init.zeros_(self.bias)

    def _functions(self) -> _Functions:
        raise NotImplementedError

    def forward(
        self,
        input: Tensor,
        residual: Tensor | None = None,
        modulation_scale: Tensor | None = None,
        modulation_shift: Tensor | None = None,
        input_scale: Tensor | float | None = None,
    ) -> _OneOrSeveral:
        norm, add_norm = self._functions()
        weight, bias, shape = self.weight, self.bias, self.normalized_shape
        options: dict[str, object] = {
            "eps": self.eps,
            "weight_offset": self.weight_offset,
            "rounding": self.rounding,
            "group_size": self.group_size,
            "out_dtype": self.out_dtype,
            "memory_efficient": self.memory_efficient,
            "backend": self.backend,
            "modulation_scale": modulation_scale,
            "modulation_shift": modulation_shift,
            "modulation_offset": self.modulation_offset,
        }
        if residual is None:
            if input_scale is not None:
                raise ValueError(f"{type(self).__name__}: input_scale needs a residual to add the scaled input to")
            return norm(input, shape, weight, bias=bias, **options)
        options |= {"residual_dtype": self.residual_dtype, "inplace": self.inplace, "input_scale": input_scale}
        has_shapes = not isinstance(input, _Proxy) and not (input.is_nested and input.layout == torch.strided)
        if has_shapes and (tuple(input.shape[-len(shape) :]) != shape or input.shape != residual.shape):
            raise RuntimeError(
                f"{type(self).__name__}: input and residual must have one shape that ends in {list(shape)}, "
                f"got {list(input.shape)} and {list(residual.shape)}"
            )
        if len(shape) == 1:
            return add_norm(input, residual, weight, bias=bias, **options)
        # The fused ops take the last dimension. In place that needs views, which `view` insists on.
        flat = input.shape[: -len(shape)] + (torch.Size(shape).numel(),)  # noqa: RUF005  (torch.fx cannot unpack)
        rows = [each.view(flat) if self.inplace else each.reshape(flat) for each in (input, residual)]
        flat_weight, flat_bias = (None if each is None else each.flatten() for each in (weight, bias))
        for name, value in options.items():
            if name in _BROADCAST and isinstance(value, Tensor):
                _checks.broadcasts(type(self).__name__, name, value.shape, input.shape, "the input's shape")
                options[name] = value.expand(*value.shape[: -len(shape)], *shape).flatten(-len(shape))
        out, total = add_norm(*rows, flat_weight, bias=flat_bias, **options)
        return out.view(input.shape), total.view(input.shape)


class RMSNorm(_Options, torch.nn.RMSNorm):
    """`torch.nn.RMSNorm` with the options of `rms_norm`. `weight` starts at `1 - weight_offset`.

    `forward(input)` returns `out`, and `forward(input, residual)` returns `(out, residual_out)`. Both also take
    `modulation_scale` and `modulation_shift`, and the second `input_scale`.
    """

    def __init__(
        self,
        normalized_shape: _Shape,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: _Device = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = False,
        weight_offset: float = 0.0,
        rounding: _Rounding = "once",
        group_size: int | None = None,
        out_dtype: torch.dtype | None = None,
        memory_efficient: bool = False,
        residual_dtype: torch.dtype | None = None,
        inplace: _InPlace = False,
        backend: str | None = None,
        modulation_offset: float = 1.0,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, device, dtype)  # type: ignore[arg-type]
        shift = torch.nn.Parameter(torch.empty_like(self.weight)) if bias and elementwise_affine else None
        self.register_parameter("bias", shift)
        self._configure(
            weight_offset=weight_offset,
            rounding=rounding,
            group_size=group_size,
            out_dtype=out_dtype,
            memory_efficient=memory_efficient,
            residual_dtype=residual_dtype,
            inplace=inplace,
            backend=backend,
            modulation_offset=modulation_offset,
        )

    def _functions(self) -> _Functions:
        return _functional.rms_norm, _functional.add_rms_norm


class LayerNorm(_Options, torch.nn.LayerNorm):
    """`torch.nn.LayerNorm` with the options of `layer_norm`; otherwise as `RMSNorm`."""

    def __init__(
        self,
        normalized_shape: _Shape,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: _Device = None,
        dtype: torch.dtype | None = None,
        *,
        weight_offset: float = 0.0,
        rounding: _Rounding = "once",
        group_size: int | None = None,
        out_dtype: torch.dtype | None = None,
        memory_efficient: bool = False,
        residual_dtype: torch.dtype | None = None,
        inplace: _InPlace = False,
        backend: str | None = None,
        modulation_offset: float = 1.0,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, bias, device, dtype)  # type: ignore[arg-type]
        self._configure(
            weight_offset=weight_offset,
            rounding=rounding,
            group_size=group_size,
            out_dtype=out_dtype,
            memory_efficient=memory_efficient,
            residual_dtype=residual_dtype,
            inplace=inplace,
            backend=backend,
            modulation_offset=modulation_offset,
        )

    def _functions(self) -> _Functions:
        return _functional.layer_norm, _functional.add_layer_norm


def _check_quantisable(module: torch.nn.Module) -> None:
    if module.weight_offset or module.group_size:
        raise RuntimeError(
            "torch's quantised LayerNorm has no weight_offset and no group_size, and this module has one"
        )


_compat.quantise_as(LayerNorm, torch.nn.LayerNorm, _check_quantisable)


class _GemmOptions(TypedDict):
    weight_offset: float
    out_dtype: torch.dtype | None
    fuse: bool | None
    backend: str | None


class _NormAndLinear(_NotScriptable):
    """A norm with a linear.

    It is no subclass of `nn.Linear`, so that tools which replace those do not drop the norm.
    """

    _normalises_input: bool  # or else the linear's output

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = False,
        eps: float | None = None,
        device: _Device = None,
        dtype: torch.dtype | None = None,
        *,
        weight_offset: float = 0.0,
        out_dtype: torch.dtype | None = None,
        fuse: bool | None = None,
        backend: str | None = None,
    ) -> None:
        super().__init__()
        _checks.backend(type(self).__name__, backend)
        self.in_features, self.out_features, self.eps = in_features, out_features, eps
        self.weight_offset, self.out_dtype, self.fuse, self.backend = weight_offset, out_dtype, fuse, backend

        def parameter(*shape: int) -> torch.nn.Parameter:
            return torch.nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.weight = parameter(out_features, in_features)
        self.bias: Tensor | None
        self.register_parameter("bias", parameter(out_features) if bias else None)
        self.norm_weight = parameter(in_features if self._normalises_input else out_features)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.Linear.reset_parameters(self)  # type: ignore[arg-type]
        torch.nn.init.constant_(self.norm_weight, 1 - self.weight_offset)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}, eps={self.eps}"

    def _options(self) -> _GemmOptions:
        return {
            "weight_offset": self.weight_offset,
            "out_dtype": self.out_dtype,
            "fuse": self.fuse,
            "backend": self.backend,
        }


class RMSNormLinear(_NormAndLinear):
    """An RMSNorm and then an `nn.Linear`. Its keys are `weight`, `bias` and `norm_weight`."""

    _normalises_input = True

    def forward(self, input: Tensor) -> Tensor:
        return _functional.rms_norm_linear(input, self.norm_weight, self.weight, self.bias, self.eps, **self._options())


class LinearRMSNorm(_NormAndLinear):
    """An `nn.Linear` and then an RMSNorm. Its keys are `weight`, `bias` and `norm_weight`.

    `forward(input)` returns `out`, and `forward(input, residual)` returns `(out, residual_out)`.
    """

    _normalises_input = False

    def forward(self, input: Tensor, residual: Tensor | None = None) -> _OneOrSeveral:
        return _functional.linear_rms_norm(
            input,
            self.weight,
            self.norm_weight,
            self.bias,
            self.eps,
            residual=residual,
            return_residual=residual is not None,
            **self._options(),
        )
