"""Checkpoints that bitsandbytes and compressed-tensors have quantised themselves, loaded as users load them."""

import pytest
import torch

from xpunorm._bench import model_weights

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
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(family, **sizes | tokens | options)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def compressed(model, folder, *schemes):
    """Has compressed-tensors quantise the model's linears and save it. A scheme is that package's, as a dict."""
    pytest.importorskip("compressed_tensors")
    compressor = model_weights.with_compressed_tensors(model, schemes)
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
