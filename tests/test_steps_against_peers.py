"""The steps around a norm, against the code of the models that use them, and against torchao's quantiser."""

import importlib

import pytest
import torch
import torch.nn.functional as F

import xpunorm as X


def peer(module):
    pytest.importorskip(module.partition(".")[0])
    return importlib.import_module(module)


def modeling(name):
    return peer(f"transformers.models.{name}.modeling_{name}")


def leaves(device, *shapes):
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


def randomised(module, device):
    for parameter in module.parameters():
        if parameter.ndim == 1:
            parameter.data.normal_(0.5, 0.5)
    return module.to(device)


def assert_agree(ours, theirs, trained):
    """In results and in gradients."""

    def with_gradients(outs):
        outs = outs if isinstance(outs, (tuple, list)) else [outs]
        return list(outs), torch.autograd.grad(sum(out.sin().sum() for out in outs), trained, retain_graph=True)

    torch.testing.assert_close(with_gradients(ours), with_gradients(theirs), rtol=2e-4, atol=2e-4)


def tables(device, *shape):
    angles = 6 * torch.rand(shape, device=device)
    return angles.cos(), angles.sin()


@pytest.fixture(autouse=True)
def _on_the_backend(backend):
    with X.use_backend(backend):
        yield


@pytest.mark.parametrize(("name", "norm"), [("qwen3", "head"), ("olmo2", "all_heads"), ("llama", None)])
def test_a_language_models_norm_and_rotation(device, name, norm):
    code, title, (qkv,) = modeling(name), name.title(), leaves(device, (2, 3, 6 * 16))
    config = getattr(peer("transformers"), f"{title}Config")(hidden_size=64, num_attention_heads=4, head_dim=16)
    cos, sin = getattr(code, f"{title}RotaryEmbedding")(config).to(device)(
        qkv, torch.arange(3, device=device)[None] * 5
    )
    q, k, _ = (part.unflatten(-1, (-1, 16)) for part in qkv.split([64, 16, 16], -1))
    widths = {"head": (16, 16), "all_heads": (64, 16), None: ()}[norm]
    norms = [randomised(getattr(code, f"{title}RMSNorm")(width, 1e-6), device) for width in widths]
    weights = [module.weight for module in norms]

    normalised = [
        m(x.flatten(-2) if norm == "all_heads" else x).view(x.shape) for m, x in zip(norms, (q, k), strict=False)
    ]
    theirs = code.apply_rotary_pos_emb(*(x.transpose(1, 2) for x in normalised or (q, k)), cos, sin)
    ours = X.qk_norm_rope(q, k, cos[:, :, None], sin[:, :, None], *weights, eps=1e-6, norm=norm)
    assert_agree([x.transpose(1, 2) for x in ours], theirs, [qkv, *weights])


@pytest.mark.parametrize(
    ("name", "width", "options"),
    [
        ("gpt_oss", 8, {"rotary_dim": 16}),
        ("gpt_neox", 4, {"rotary_dim": 4}),
        ("glm4", 8, {"rotary_dim": 8, "interleaved": True}),
    ],
)
def test_rotations_by_pair_and_of_part_of_a_head(device, name, width, options):
    (q, k), (cos, sin) = leaves(device, (2, 4, 3, 16), (2, 2, 3, 16)), tables(device, 2, 3, width)
    theirs = modeling(name).apply_rotary_pos_emb(q, k, cos, sin)
    cos, sin = (table[:, :, None, : width // 2 if name == "glm4" else width] for table in (cos, sin))
    ours = X.qk_norm_rope(q.transpose(1, 2), k.transpose(1, 2), cos, sin, norm=None, **options)
    assert_agree([x.transpose(1, 2) for x in ours], theirs, [q, k])


def test_the_rotations_of_flux_ltx_and_qwen_image(device):
    (x,), (cos, sin) = leaves(device, (2, 3, 2, 16)), tables(device, 2, 3, 2, 16)

    def ours(cos, sin):
        return X.qk_norm_rope(x, None, cos, sin, norm=None, interleaved=True, rotary_dim=16)[0]

    flux = peer("diffusers.models.embeddings").apply_rotary_emb(x, (cos[0, :, 0], sin[0, :, 0]), sequence_dim=1)
    assert_agree(ours(cos[0, :, :1], sin[0, :, :1]), flux, [x])
    ltx = peer("diffusers.models.transformers.transformer_ltx").apply_rotary_emb
    assert_agree(ours(cos, sin).flatten(2), ltx(x.flatten(2), (cos.flatten(2), sin.flatten(2))), [x])
    turns = torch.complex(cos[0, :, 0, :8], sin[0, :, 0, :8])
    qwen = peer("diffusers.models.transformers.transformer_qwenimage").apply_rotary_emb_qwen
    assert_agree(ours(turns.real[:, None], turns.imag[:, None]), qwen(x, turns, use_real=False), [x])


@pytest.mark.parametrize("per_token", [False, True])
def test_a_whole_wan_block(device, per_token):
    wan = peer("diffusers.models.transformers.transformer_wan")
    block = randomised(wan.WanTransformerBlock(32, 48, 2, cross_attn_norm=True), device)
    x, text, time = leaves(device, (2, 5, 32), (2, 3, 32), (2, 5, 6, 32) if per_token else (2, 6, 32))
    cos, sin = tables(device, 1, 5, 1, 16)

    shift, scale, gate, ff_shift, ff_scale, ff_gate = (block.scale_shift_table + time).view(2, -1, 6 * 32).chunk(6, -1)
    h, own = X.layer_norm(x, (32,), eps=1e-6, modulation_scale=scale, modulation_shift=shift), block.attn1
    q, k, v = (project(h).unflatten(-1, (2, 16)) for project in (own.to_q, own.to_k, own.to_v))
    options = {"norm": "all_heads", "interleaved": True, "rotary_dim": 16}
    q, k = X.qk_norm_rope(q, k, cos[..., 0::2], sin[..., 1::2], own.norm_q.weight, own.norm_k.weight, 1e-6, **options)
    h = own.to_out[0](
        F.scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, v))).transpose(1, 2).flatten(2)
    )
    h, stream = X.add_layer_norm(h, x, block.norm2.weight, block.norm2.bias, 1e-6, input_scale=gate)
    h, stream = X.add_layer_norm(
        block.attn2(h, text), stream, eps=1e-6, modulation_scale=ff_scale, modulation_shift=ff_shift
    )
    ours = X.scaled_add(block.ffn(h), stream, ff_gate)
    assert_agree(ours, block(x, text, time, (cos, sin)), [x, time, *block.parameters()])


def test_the_modules_against_adaln_and_layer_scale(device):
    ada = peer("diffusers.models.normalization").AdaLayerNormZero(16).to(device)
    x, residual, time, layer_scale = leaves(device, (2, 3, 16), (2, 3, 16), (2, 16), (16,))
    shift, scale, *_ = ada.linear(ada.silu(time))[:, None].chunk(6, -1)
    norm = X.nn.LayerNorm(16, 1e-6, elementwise_affine=False)
    assert_agree(norm(x, modulation_scale=scale, modulation_shift=shift), ada(x, emb=time)[0], [x, time])
    total = residual + layer_scale * x
    ours = norm(x, residual, scale, shift, input_scale=layer_scale)
    assert_agree(ours, (ada(total, emb=time)[0], total), [x, residual, time, layer_scale])


def test_gemmas_add_after_the_norm(device):
    norm, (x, residual) = randomised(modeling("gemma3").Gemma3RMSNorm(16), device), leaves(device, (3, 16), (3, 16))
    ours = X.rms_norm(x, (16,), norm.weight, norm.eps, weight_offset=1.0, modulation_shift=residual)
    assert_agree(ours, residual + norm(x), [x, residual, norm.weight])


@pytest.mark.parametrize(
    ("activation", "name"), [("silu", "silu"), ("sigmoid", "sigmoid"), ("gelu", "gelu"), ("gelu_tanh", "gelu_new")]
)
def test_an_mlps_gate(device, activation, name):
    config = peer("transformers").LlamaConfig(hidden_size=32, intermediate_size=40, hidden_act=name)
    mlp, (x,) = modeling("llama").LlamaMLP(config).to(device), leaves(device, (3, 32))
    ours = mlp.down_proj(X.glu(mlp.gate_proj(4 * x), mlp.up_proj(4 * x), activation=activation))
    assert_agree(ours, mlp(4 * x), [x, *mlp.parameters()])


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_mxfp8_has_the_bytes_of_torchaos(device, dtype):
    mx = peer("torchao.prototype.mx_formats.mx_tensor")
    x = torch.randn(6, 256, device=device)
    weight = torch.exp2(torch.randint(-40, 40, (8,), device=device).float()).repeat_interleave(32) * 1.3
    data, scale, _, _ = X.rms_norm_quant(x, weight, dtype=dtype, block_size=32, scale_dtype=torch.float8_e8m0fnu)
    their_scale, their_data = mx.to_mx(X.rms_norm(x, (256,), weight), dtype, 32, mx.ScaleCalculationMode.RCEIL)
    assert torch.equal(scale.view(torch.uint8), their_scale.view(torch.uint8))
    assert torch.equal(data.view(torch.uint8), their_data.view(torch.uint8))
