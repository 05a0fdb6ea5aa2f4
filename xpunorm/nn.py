"""Modules. The norms are subclasses of torch's, with the same constructors and state dicts."""

from typing import Any

import torch
from torch import Tensor

from . import functional as _functional
from ._checks import choice as _choice
from ._dispatch import check_name as _check_backend
from ._spec import InPlace as _InPlace
from ._spec import Rounding as _Rounding

__all__ = ["LayerNorm", "LinearRMSNorm", "RMSNorm", "RMSNormLinear"]


class _Options(torch.nn.Module):
    """What RMSNorm and LayerNorm add to torch's modules."""

    normalized_shape: tuple[int, ...]
    weight: Any
    bias: Any
    weight_offset: float = 0.0  # torch's constructor resets the parameters before the options are set

    def _configure(self, **options: Any) -> None:
        _choice(type(self).__name__, "rounding", options["rounding"], ("once", "llama"))
        if options["backend"] is not None:
            _check_backend(options["backend"], f"{type(self).__name__}: backend")
        for name, value in options.items():
            setattr(self, name, value)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            torch.nn.init.constant_(self.weight, 1 - self.weight_offset)
        if getattr(self, "bias", None) is not None:
            torch.nn.init.zeros_(self.bias)

    def _run(self, norm: Any, add_norm: Any, input: Tensor, residual: Tensor | None) -> Any:
        weight, bias, shape = self.weight, self.bias, self.normalized_shape
        options = {
            "eps": self.eps,
            "weight_offset": self.weight_offset,
            "rounding": self.rounding,
            "group_size": self.group_size,
            "out_dtype": self.out_dtype,
            "memory_efficient": self.memory_efficient,
            "backend": self.backend,
        }
        if residual is None:
            return norm(input, shape, weight, bias=bias, **options)
        options |= {"residual_dtype": self.residual_dtype, "inplace": self.inplace}
        if tuple(input.shape[-len(shape) :]) != shape or input.shape != residual.shape:
            raise RuntimeError(
                f"{type(self).__name__}: input and residual must have one shape that ends in {list(shape)}, "
                f"got {list(input.shape)} and {list(residual.shape)}"
            )
        if len(shape) == 1:
            return add_norm(input, residual, weight, bias=bias, **options)
        # The fused ops take the last dimension. In place that needs views, which `view` insists on.
        flat = (*input.shape[: -len(shape)], torch.Size(shape).numel())
        rows = [each.view(flat) if self.inplace else each.reshape(flat) for each in (input, residual)]
        weight, bias = (None if each is None else each.flatten() for each in (weight, bias))
        return tuple(each.view(input.shape) for each in add_norm(*rows, weight, bias=bias, **options))


class RMSNorm(_Options, torch.nn.RMSNorm):
    """`torch.nn.RMSNorm` with the options of `rms_norm`. `weight` starts at `1 - weight_offset`.

    `forward(input)` returns `out`, and `forward(input, residual)` returns `(out, residual_out)`.
    """

    def __init__(
        self,
        normalized_shape: Any,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Any = None,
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
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, device, dtype)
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
        )

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Any:
        return self._run(_functional.rms_norm, _functional.add_rms_norm, input, residual)


class LayerNorm(_Options, torch.nn.LayerNorm):
    """`torch.nn.LayerNorm` with the options of `layer_norm`; otherwise as `RMSNorm`."""

    def __init__(
        self,
        normalized_shape: Any,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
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
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, bias, device, dtype)
        self._configure(
            weight_offset=weight_offset,
            rounding=rounding,
            group_size=group_size,
            out_dtype=out_dtype,
            memory_efficient=memory_efficient,
            residual_dtype=residual_dtype,
            inplace=inplace,
            backend=backend,
        )

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Any:
        return self._run(_functional.layer_norm, _functional.add_layer_norm, input, residual)


class _NormAndLinear(torch.nn.Module):
    """Not a subclass of `nn.Linear`, so that tools which replace those do not drop the norm."""

    _norm_first: bool

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = False,
        eps: float | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        weight_offset: float = 0.0,
        out_dtype: torch.dtype | None = None,
        fuse: bool | None = None,
        backend: str | None = None,
    ) -> None:
        super().__init__()
        if backend is not None:
            _check_backend(backend, f"{type(self).__name__}: backend")
        self.in_features, self.out_features, self.eps = in_features, out_features, eps
        self.weight_offset, self.out_dtype, self.fuse, self.backend = weight_offset, out_dtype, fuse, backend

        def parameter(*shape: int) -> torch.nn.Parameter:
            return torch.nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.weight = parameter(out_features, in_features)
        self.bias: Tensor | None
        self.register_parameter("bias", parameter(out_features) if bias else None)
        self.norm_weight = parameter(in_features if self._norm_first else out_features)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.Linear.reset_parameters(self)  # type: ignore[arg-type]
        torch.nn.init.constant_(self.norm_weight, 1 - self.weight_offset)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}, eps={self.eps}"

    def _options(self) -> dict[str, Any]:
        return {
            "weight_offset": self.weight_offset,
            "out_dtype": self.out_dtype,
            "fuse": self.fuse,
            "backend": self.backend,
        }


class RMSNormLinear(_NormAndLinear):
    """An RMSNorm and then an `nn.Linear`. Its keys are `weight`, `bias` and `norm_weight`."""

    _norm_first = True

    def forward(self, input: Tensor) -> Any:
        return _functional.rms_norm_linear(input, self.norm_weight, self.weight, self.bias, self.eps, **self._options())


class LinearRMSNorm(_NormAndLinear):
    """An `nn.Linear` and then an RMSNorm. Its keys are `weight`, `bias` and `norm_weight`.

    `forward(input)` returns `out`, and `forward(input, residual)` returns `(out, residual_out)`.
    """

    _norm_first = False

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Any:
        options: dict[str, Any] = self._options() | {"residual": residual, "return_residual": residual is not None}
        return _functional.linear_rms_norm(input, self.weight, self.norm_weight, self.bias, self.eps, **options)
