"""`Trainer`, and diffusers' pipelines, on an optimised model."""

import copy

import pytest
import quantised_models
import torch
import whole_models
from compiled import assert_agree, error
from optimized import prompt

import xpunorm
from xpunorm._runtime import observe

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("sycl_cpu")


def rotations(calls, stage):
    real = [call for call in calls if call.explanation.backend == "sycl" and call.problem.stage == stage]
    return sum(bool(call.problem.spec.rotary_dim) for call in real)


def trained(model, folder, **options):
    """The change in the trained parameters over four batches of different shapes, one of them padded."""
    rows = [prompt(length=length)[0] for length in (9, 9, 12, 12, 7, 15, 11)]

    def collate(batch):
        ids = torch.nn.utils.rnn.pad_sequence([each["input_ids"] for each in batch], batch_first=True)
        return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}

    arguments = transformers.TrainingArguments(
        folder, num_train_epochs=1, per_device_train_batch_size=2, optim="sgd", learning_rate=0.1, use_cpu=True,
        save_strategy="no", report_to="none", **options,
    )  # fmt: skip
    own = [each for each in model.parameters() if each.requires_grad]
    before = torch.nn.utils.parameters_to_vector(own).detach()
    transformers.Trainer(model, arguments, collate, [{"input_ids": row} for row in rows]).train()
    return torch.nn.utils.parameters_to_vector(own).detach() - before


@pytest.mark.parametrize(
    ("format", "adapted", "options"),
    [
        (None, "never", {}),
        (None, "after", {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}),
        ("nf4, twice", "before", {"gradient_checkpointing": True}),
        ("nf4", "after", {"gradient_checkpointing": True, "bf16": True}),
    ],
    ids=["every weight", "LoRA, reentrant", "QLoRA", "QLoRA, autocast"],
)
def test_trainer_which_turns_checkpointing_on_later(tmp_path, format, adapted, options):
    peft, source = pytest.importorskip("peft"), quantised_models.small(tmp_path / "source", "qwen3")

    def adapt(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules="all-linear", lora_dropout=0.1, init_lora_weights=False)
        return peft.get_peft_model(peft.prepare_model_for_kbit_training(model, False) if format else model, config)

    def load(prepare):
        loader = quantised_models.loader(source, format, tmp_path) if format else None
        model = loader() if loader else transformers.AutoModelForCausalLM.from_pretrained(source)
        model = prepare(adapt(model) if adapted == "before" else model)
        return adapt(model) if adapted == "after" else model

    with observe.recording() as calls:
        ours = trained(load(xpunorm.optimize), tmp_path, **options)
    assert error(ours, trained(load(lambda model: model), tmp_path, **options)) < (0.05 if "bf16" in options else 1e-3)
    layer_calls = 2 * 4
    assert rotations(calls, "backward") >= layer_calls and rotations(calls, "forward") >= layer_calls


def offloaded(model):
    pytest.importorskip("accelerate").cpu_offload(model, torch.device("cpu"))


def offloaded_in_groups(model):
    model.enable_group_offload(torch.device("cpu"), offload_type="block_level", num_blocks_per_group=1)


def stored_in_fp8(model):
    model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)


@pytest.mark.parametrize("hook", [offloaded, offloaded_in_groups, stored_in_fp8])
@pytest.mark.parametrize("is_hooked_first", [True, False])
def test_diffusers_hooks_leave_no_norm_stock(hook, is_hooked_first):
    stock, inputs = whole_models.build("flux")
    model = copy.deepcopy(stock)
    hook(stock)
    for step in (hook, xpunorm.optimize)[:: 1 if is_hooked_first else -1]:
        step(model)
    with torch.no_grad():
        assert_agree(model(**inputs)[:1], stock(**inputs)[:1], 1e-4)
        report = xpunorm.fusions(model, **inputs)
    assert report.fused and not report.skipped


@pytest.mark.parametrize("name", ["sd3", "wan", "qwen_image", "ltx"])
def test_each_family_of_diffusers_has_its_blocks_fused(name):
    stock, inputs = whole_models.build(name)
    model = xpunorm.optimize(copy.deepcopy(stock))
    with torch.no_grad(), observe.recording() as calls:
        assert_agree(model(**inputs)[:1], stock(**inputs)[:1], 1e-4)
    assert any("modulation_scale" in call.tensors and call.explanation.backend == "sycl" for call in calls)


def test_a_pipeline_of_diffusers_has_its_blocks_fused():
    diffusers, (transformer, inputs) = pytest.importorskip("diffusers"), whole_models.build("flux")
    parts = dict.fromkeys(("text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"))
    vae = diffusers.AutoencoderKL(latent_channels=1, block_out_channels=(32,), shift_factor=0.0)
    pipeline = diffusers.FluxPipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(), vae, transformer=transformer, **parts
    )

    def image(size):
        given = {"prompt_embeds": inputs["encoder_hidden_states"], "pooled_prompt_embeds": inputs["pooled_projections"]}
        options = {"num_inference_steps": 2, "output_type": "pt", "generator": torch.manual_seed(0)}
        return pipeline(height=size, width=size, **given, **options).images

    sizes = (8, 12, 16, 20, 24)
    stock = list(map(image, sizes))
    assert xpunorm.optimize(pipeline) is pipeline
    with observe.recording() as calls:
        assert_agree(list(map(image, sizes)), stock, 1e-4)
    assert rotations(calls, "forward") >= len(sizes) * 2 * 4
    assert len(transformer.transformer_blocks[1]._xpunorm.traces._traces) < len(sizes) - 1
    xpunorm.unoptimize(pipeline)
    assert torch.equal(image(8), stock[0])
