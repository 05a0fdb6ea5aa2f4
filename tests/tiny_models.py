"""Small random models of each family that `patch` covers."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

VOCABULARY = 64
_BASE = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2}
_ENCODER = _BASE | {"intermediate_size": 48, "num_attention_heads": 2}
_DECODER = _ENCODER | {"num_key_value_heads": 1, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_HEADS = _DECODER | {"head_dim": 16}
_LINEAR_ATTENTION = {
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}

CONFIGS = {
    "llama": _DECODER,
    "mistral": _HEADS,
    "qwen3": _HEADS,
    "qwen3_next": _HEADS
    | _LINEAR_ATTENTION
    | {"layer_types": ["linear_attention", "full_attention"], "mlp_only_layers": [0, 1]},
    "gemma2": _HEADS,
    "gemma3_text": _HEADS,
    "olmo2": _DECODER,
    "gpt_oss": _HEADS | {"num_local_experts": 2, "num_experts_per_tok": 2},
    "t5": {
        "vocab_size": VOCABULARY,
        "d_model": 32,
        "d_kv": 16,
        "d_ff": 48,
        "num_layers": 1,
        "num_heads": 2,
        "decoder_start_token_id": 0,
    },
    "mamba2": _BASE | {"num_heads": 4, "head_dim": 16, "state_size": 8, "n_groups": 2, "chunk_size": 4},
    "cohere": _DECODER | {"use_qk_norm": True},
    "bert": _ENCODER,
    "gpt2": _BASE | {"num_attention_heads": 2, "bos_token_id": 1, "eos_token_id": 2},
}


def config(name):
    return transformers.AutoConfig.for_model(name, **CONFIGS[name])


def build(name):
    auto = {"t5": "AutoModelForSeq2SeqLM", "bert": "AutoModelForMaskedLM"}.get(name, "AutoModelForCausalLM")
    options = {"experts_implementation": "eager"} if name == "gpt_oss" else {}
    torch.manual_seed(0)
    model = getattr(transformers, auto).from_config(config(name), attn_implementation="eager", **options).eval()
    for module in norms(model).values():
        for parameter in module.parameters():
            parameter.data += torch.randn_like(parameter) / 4
    return model


def norms(model):
    return {name: module for name, module in model.named_modules() if "Norm" in type(module).__name__}


def tokens(device="cpu"):
    return torch.randint(3, VOCABULARY, (2, 9), generator=torch.Generator().manual_seed(1)).to(device)


def logits_and_gradients(model):
    ids = tokens(next(model.parameters()).device)
    model.zero_grad()
    out = model(input_ids=ids, labels=ids)
    out.loss.backward()
    return out.logits.detach(), torch.cat(
        [each.grad.flatten().cpu().double() for each in model.parameters() if each.grad is not None]
    )
