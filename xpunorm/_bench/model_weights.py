"""Quantises a model's linears for `bench --model --weights`, each kind with the package that users would take."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn import Linear, Module

from .._schema.formats import NF4
from .hub import Model, package

_INT4 = {"weights": {"num_bits": 4, "strategy": "group", "group_size": 64}}


def _linears(model: Model) -> dict[str, Linear]:
    """Returns all but the head, which quantised checkpoints leave as it is."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    return {name: each for name, each in model.named_modules() if type(each) is Linear and each is not head}


def _with_bitsandbytes(model: Model, device: torch.device) -> None:
    layers = package("bitsandbytes").nn
    for name in list(_linears(model)):
        dense = model.get_submodule(name)
        options = {"compute_dtype": dense.weight.dtype, "quant_type": NF4, "device": "meta"}
        layer = layers.Linear4bit(dense.in_features, dense.out_features, bias=False, **options)
        layer.weight = layers.Params4bit(dense.weight.data, requires_grad=False, quant_type=NF4, module=layer)
        layer.bias = dense.bias
        model.set_submodule(name, layer.train(dense.training).to(device))  # moving it is what quantises it
    model.is_loaded_in_4bit = True  # by which PEFT knows such a model


def _calibrate(layer: Any) -> None:  # noqa: ANN401
    groups = layer.weight.detach().view(*(layer.weight_scale.shape if layer.weight_scale.ndim == 2 else (1,)), -1)
    scale, zero_point = package("compressed_tensors.quantization.utils").calculate_qparams(
        groups.amin(-1), groups.amax(-1), layer.quantization_scheme.weights
    )
    layer.weight_scale.data.copy_(scale)
    if hasattr(layer, "weight_zero_point"):
        layer.weight_zero_point.data.copy_(zero_point)


def with_compressed_tensors(model: Module, schemes: Sequence[Mapping[str, object]]) -> Any:  # noqa: ANN401
    """Has that package quantise the model, and returns its compressor. A scheme is the package's own, as a dict."""
    quantization = package("compressed_tensors.quantization")
    groups = {f"group_{at}": {"targets": ["Linear"], **scheme} for at, scheme in enumerate(schemes)}
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            _calibrate(layer)
    compressor = package("compressed_tensors.compressors").ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    return compressor


def quantise(model: Model, kind: str, device: torch.device) -> None:
    """Quantises in place. The model may still be on the CPU, since its dense weights may not fit on the device."""
    if kind == NF4:
        _with_bitsandbytes(model, device)
    elif kind == "int4":
        with_compressed_tensors(model, [_INT4])
    else:
        torchao, names = package("torchao.quantization"), set(_linears(model))
        config = torchao.Int8WeightOnlyConfig(version=2) if kind == "int8" else torchao.Float8WeightOnlyConfig()
        torchao.quantize_(model, config, lambda _, name: name in names)
