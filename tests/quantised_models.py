"""Checkpoints that bitsandbytes and compressed-tensors have quantised themselves, loaded as users load them."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

BITSANDBYTES = {
    "nf4": {"bnb_4bit_quant_type": "nf4"},
    "nf4, twice": {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4": {"bnb_4bit_quant_type": "fp4"},
    "fp4, twice": {"bnb_4bit_quant_type": "fp4", "bnb_4bit_use_double_quant": True},
}
_GROUPS = {"strategy": "group", "group_size": 64}
COMPRESSED_TENSORS = {
    "w4": {"num_bits": 4, **_GROUPS},
    "w4, asymmetric": {"num_bits": 4, "symmetric": False, **_GROUPS},
    "w8": {"num_bits": 8, "strategy": "channel"},
    "w8, asymmetric": {"num_bits": 8, "symmetric": False, **_GROUPS},
    "fp8": {"num_bits": 8, "type": "float", "strategy": "channel"},
    "fp8, one scale": {"num_bits": 8, "type": "float", "strategy": "tensor"},
}
FORMATS = [*BITSANDBYTES, *COMPRESSED_TENSORS]


def small(folder, family="llama", **options):
    """Saves a random decoder whose rows are wide enough to be quantised in groups."""
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 2, "num_key_value_heads": 1}
    sizes |= {"vocab_size": 64, "num_hidden_layers": 2, "head_dim": 64, "initializer_range": 0.08}
    config = transformers.AutoConfig.for_model(family, pad_token_id=0, bos_token_id=1, eos_token_id=None, **sizes)
    config.update(options)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def _calibrate(layer):
    from compressed_tensors.quantization.utils import calculate_qparams

    weights = layer.quantization_scheme.weights
    groups = layer.weight.detach().view(*(layer.weight_scale.shape if layer.weight_scale.ndim == 2 else (1,)), -1)
    scale, zero_point = calculate_qparams(groups.amin(-1), groups.amax(-1), weights)
    layer.weight_scale.data.copy_(scale)
    if hasattr(layer, "weight_zero_point"):
        layer.weight_zero_point.data.copy_(zero_point)


def compressed(model, folder, *schemes):
    """Has compressed-tensors quantise the model's linears and save it. A scheme is that package's, as a dict."""
    quantization = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import ModelCompressor

    groups = {f"group_{at}": {"targets": ["Linear"]} | scheme for at, scheme in enumerate(schemes)}
    quantization.apply_quantization_config(
        model, quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    )
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            _calibrate(layer)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return folder


def loader(source, format, folder, device="cpu", dtype=torch.float32, **options):
    """Returns a function that loads the model at `source` in that format. It may use `folder` for a checkpoint."""
    load = transformers.AutoModelForCausalLM.from_pretrained
    if format in BITSANDBYTES:
        pytest.importorskip("bitsandbytes")
        settings = {"load_in_4bit": True, "bnb_4bit_compute_dtype": dtype, **BITSANDBYTES[format]}
        config = transformers.BitsAndBytesConfig(**settings)
        return lambda: load(source, dtype=dtype, device_map=device, quantization_config=config, **options)
    compressed(load(source, dtype=dtype, **options), folder, {"weights": COMPRESSED_TENSORS[format]})
    return lambda: load(folder, dtype=dtype, device_map=device)


def without_repacking(model):
    """On some CPUs bitsandbytes repacks a layer that runs, and rounds more from then on. This keeps it from that."""
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
    return model
