"""The README, and the manual's pages for chat, fine-tuning and images, run, and reach our kernels."""

import pytest
import torch
import whole_models
from manual import ROOT, run_examples

from xpunorm._runtime import observe

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("sycl_cpu")


@pytest.fixture
def language_model(smollm2, tmp_path, monkeypatch, pytestconfig):
    """Puts the first two layers of the pages' model in its place, unless `--every-model` asks for it whole."""
    pytest.importorskip("bitsandbytes")
    monkeypatch.chdir(tmp_path)
    if pytestconfig.getoption("--every-model"):
        return {}
    transformers.AutoModelForCausalLM.from_pretrained(smollm2, num_hidden_layers=2).save_pretrained("cut")
    transformers.AutoTokenizer.from_pretrained(smollm2).save_pretrained("cut")
    return {smollm2: "cut"}


def kernels_of(page, stand_ins):
    """Runs the page, and gives its names and the calls that ran on our kernels."""
    with observe.recording() as calls:
        names = run_examples(ROOT / "docs" / page, stand_ins)
    return names, [call for call in calls if call.explanation.backend != "torch"]


def test_the_readme(language_model):
    _, calls = kernels_of("../README.md", language_model)
    assert any("cos" in call.tensors for call in calls)


def test_chat(language_model):
    names, calls = kernels_of("chat.md", language_model)
    assert any(call.program.fused and "codebook0" in call.tensors for call in calls)
    replies = [each["content"] for each in names["chat"][1::2]]
    assert len(replies) == 2 and (language_model or ("Paris" in replies[0] and "Rome" in replies[1]))


def test_fine_tuning(language_model, tmp_path):
    pytest.importorskip("peft")
    _, calls = kernels_of("finetune.md", language_model)
    assert any(call.problem.stage == "backward" and "cos" in call.tensors for call in calls)
    saved = pytest.importorskip("safetensors.torch").load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    assert saved and all(each.isfinite().all() and each.any() for each in saved.values())  # half began as zeros


def small_sd3(folder):
    diffusers, (kind, config, _) = pytest.importorskip("diffusers"), whole_models.DIFFUSERS["sd3"]
    torch.manual_seed(0)
    transformer = getattr(diffusers, kind)(**config)
    config, vocabulary = transformer.config, {"<|startoftext|>": 0, "<|endoftext|>": 1}
    text = transformers.CLIPTextConfig(
        vocab_size=2, hidden_size=config.joint_attention_dim // 2, projection_dim=config.pooled_projection_dim // 2,
        intermediate_size=8, num_hidden_layers=2, num_attention_heads=1, bos_token_id=0, eos_token_id=1,
    )  # fmt: skip
    parts = {"text_encoder_3": None, "tokenizer_3": None, "scheduler": diffusers.FlowMatchEulerDiscreteScheduler()}
    for suffix in ("", "_2"):
        parts[f"text_encoder{suffix}"] = transformers.CLIPTextModelWithProjection(text)
        parts[f"tokenizer{suffix}"] = transformers.CLIPTokenizer(vocabulary, [], model_max_length=77)
    vae = diffusers.AutoencoderKL(latent_channels=config.in_channels, block_out_channels=(32,), shift_factor=0.0)
    diffusers.StableDiffusion3Pipeline(transformer=transformer, vae=vae, **parts).save_pretrained(folder)
    return folder


def test_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, calls = kernels_of("images.md", {"stabilityai/stable-diffusion-3.5-medium": small_sd3("small")})
    assert any("modulation_scale" in call.tensors for call in calls)
    assert (tmp_path / "lighthouse.png").read_bytes().startswith(b"\x89PNG")
