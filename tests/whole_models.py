"""Small random models for the graph rewriter, each with inputs."""

import pytest
import tiny_models
import torch

transformers = pytest.importorskip("transformers")

_HEADS, _DECODER = tiny_models.CONFIGS["qwen3"], tiny_models.CONFIGS["llama"]
_IMAGES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 12, "patch_size": 4}
_MOE = {"moe_intermediate_size": 16, "num_experts": 2, "num_experts_per_tok": 2}
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 24, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
TRANSFORMERS = tiny_models.CONFIGS | {
    "qwen3_moe": _HEADS | _MOE,
    "phi3": _DECODER | {"partial_rotary_factor": 0.5},
    "dinov2": _IMAGES,
    "vit": _IMAGES | {"intermediate_size": 48},
    "deepseek_v3": _DECODER | _LATENT | {"num_key_value_heads": 2, "first_k_dense_replace": 2},
    "glm4": _HEADS,
    "gpt_neox": _DECODER,
    "gptj": {"vocab_size": tiny_models.VOCABULARY, "n_embd": 32, "n_layer": 2, "n_head": 2, "rotary_dim": 8},
    "granite": _DECODER | {"residual_multiplier": 0.25},
    "llama4_text": _HEADS | {"intermediate_size_mlp": 48, "moe_layers": [], "no_rope_layers": [1, 1]},
    "modernbert": _DECODER | {"cls_token_id": 1, "sep_token_id": 2},
    "nanochat": _DECODER,
    "opt": _DECODER | {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "stablelm": _DECODER,
}

_DIT = {"num_layers": 2, "attention_head_dim": 16, "num_attention_heads": 2}
_FLUX = _DIT | {"in_channels": 4, "num_single_layers": 2, "joint_attention_dim": 24}


def _random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def _text(**more):
    return {"encoder_hidden_states": _random(2, 5, 24), "timestep": torch.tensor([0.25, 0.5]), **more}


def _ids(tokens, axes=3):
    return torch.arange(tokens * axes).view(tokens, axes) % 5


DIFFUSERS = {
    "flux": (
        "FluxTransformer2DModel",
        _FLUX | {"pooled_projection_dim": 8, "axes_dims_rope": (4, 4, 8)},
        lambda: _text(
            hidden_states=_random(2, 12, 4), pooled_projections=_random(2, 8), img_ids=_ids(12), txt_ids=_ids(5)
        ),
    ),
    "sd3": (
        "SD3Transformer2DModel",
        _DIT
        | {"sample_size": 8, "in_channels": 4, "out_channels": 4, "joint_attention_dim": 24, "qk_norm": "rms_norm"}
        | {
            "caption_projection_dim": 32,
            "pooled_projection_dim": 8,
            "pos_embed_max_size": 8,
            "dual_attention_layers": (0,),
        },
        lambda: _text(hidden_states=_random(2, 4, 6, 8), pooled_projections=_random(2, 8)),
    ),
    "wan": (
        "WanTransformer3DModel",
        _DIT
        | {"in_channels": 4, "out_channels": 4, "text_dim": 24, "freq_dim": 16, "ffn_dim": 48, "rope_max_seq_len": 8},
        lambda: _text(hidden_states=_random(2, 4, 2, 4, 6)),
    ),
    "qwen_image": (
        "QwenImageTransformer2DModel",
        _DIT | {"in_channels": 4, "out_channels": 1, "joint_attention_dim": 24, "axes_dims_rope": (4, 4, 8)},
        lambda: _text(hidden_states=_random(2, 12, 4), img_shapes=[(1, 3, 4)] * 2),
    ),
    "ltx": (
        "LTXVideoTransformer3DModel",
        _DIT | {"in_channels": 4, "out_channels": 4, "cross_attention_dim": 32, "caption_channels": 24},
        lambda: _text(
            hidden_states=_random(2, 12, 4), encoder_attention_mask=torch.ones(2, 5), num_frames=2, height=2, width=3
        ),
    ),
    "flux2": (
        "Flux2Transformer2DModel",
        _FLUX | {"timestep_guidance_channels": 16, "axes_dims_rope": (4, 4, 4, 4)},
        lambda: _text(hidden_states=_random(2, 12, 4), guidance=torch.ones(2), img_ids=_ids(12, 4), txt_ids=_ids(5, 4)),
    ),
    "cogvideox": (
        "CogVideoXTransformer3DModel",
        _DIT
        | {"in_channels": 4, "out_channels": 4, "text_embed_dim": 24, "time_embed_dim": 8, "max_text_seq_length": 5}
        | {"use_rotary_positional_embeddings": True},
        lambda: _text(
            hidden_states=_random(2, 2, 4, 4, 6), image_rotary_emb=(_random(12, 16).cos(), _random(12, 16).sin())
        ),
    ),
}


def build(name, dtype=torch.float32, device="cpu", **changes):
    """The model, with no parameter at a value that would hide a fault, and its keyword arguments."""
    torch.manual_seed(0)
    if name in DIFFUSERS:
        kind, config, make_inputs = DIFFUSERS[name]
        model, inputs = getattr(pytest.importorskip("diffusers"), kind)(**config | changes), make_inputs()
    else:
        config = transformers.AutoConfig.for_model(name, **TRANSFORMERS[name] | changes)
        options = {"experts_implementation": "batched_mm"} if name in ("gpt_oss", "qwen3_moe") else {}
        model = transformers.AutoModel.from_config(config, **options)
        inputs = {"input_ids": tiny_models.tokens()} | (
            {"decoder_input_ids": tiny_models.tokens()} if name == "t5" else {}
        )
        inputs = {"pixel_values": _random(2, 3, 12, 12)} if hasattr(config, "patch_size") else inputs
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / (4 if parameter.ndim == 1 else parameter.shape[-1] ** 0.5)
        parameter.data = parameter.data.to(dtype)

    def placed(value):
        is_tensor = isinstance(value, torch.Tensor)
        return value.to(device, dtype if value.is_floating_point() else None) if is_tensor else value

    return model.to(device).eval(), {name: placed(value) for name, value in inputs.items()}
