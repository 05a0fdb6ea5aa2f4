"""What `bench --model` has a model do, and the inputs for it."""

import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import hub
from .hub import Model, Source
from .model_uses import FINETUNE, GENERATE

TASKS = (GENERATE, FINETUNE, "decode", "forward", "train")
CACHED_TOKENS = 512
_TRAINING_BATCH, _TOKENS = 2, 2048
_IMAGE_TOKENS, _TEXT_TOKENS = 4096, 512
_VIDEO = (5, 30, 52)  # frames, and tokens down and across: a second at 480 x 832 pixels
Inputs = dict[str, object]


class Run(NamedTuple):
    """A model, and what it is to do."""

    source: Source
    task: str
    dtype: str
    weights: str  # one of `QUANTISED_WEIGHTS`, if the model is to be quantised first
    random_weights: bool
    tokens: int | None


class Step(NamedTuple):
    """One call of the model, which gives its first output. Decoding must start afresh before its cache is full."""

    run: Callable[[], Tensor]
    reset: Callable[[], object] = lambda: None


class _Denoising(NamedTuple):
    """Makes the inputs of one of diffusers' transformers."""

    model: Model
    tokens: int | None

    def random(self, *shape: int) -> Tensor:
        parameter = next(self.model.parameters())
        return torch.randn(1, *shape, dtype=parameter.dtype, device=parameter.device)

    def grid(self, is_video: bool = False) -> tuple[int, int, int]:
        side = math.isqrt(self.tokens or _IMAGE_TOKENS)
        return _VIDEO if is_video and self.tokens is None else (1, side, side)

    def common(self, latent: tuple[int, ...], text_width: int) -> dict[str, Tensor]:
        text = self.random(min(_TEXT_TOKENS, self.tokens or _TEXT_TOKENS), text_width)
        return {"hidden_states": self.random(*latent), "encoder_hidden_states": text, "timestep": self.random().abs()}


def _flux(make: _Denoising, config: Any) -> Inputs:  # noqa: ANN401
    inputs = make.common((math.prod(make.grid()), config.in_channels), config.joint_attention_dim)
    positions = torch.cartesian_prod(*map(torch.arange, make.grid())).to(inputs["timestep"])
    text_positions = positions.new_zeros(inputs["encoder_hidden_states"].shape[1], 3)
    more = {
        "img_ids": positions,
        "txt_ids": text_positions,
        "pooled_projections": make.random(config.pooled_projection_dim),
    }
    return {**inputs, **more, "guidance": inputs["timestep"] if config.guidance_embeds else None}


def _sd3(make: _Denoising, config: Any) -> Inputs:  # noqa: ANN401
    latent = (config.in_channels, *(size * config.patch_size for size in make.grid()[1:]))
    pooled = make.random(config.pooled_projection_dim)
    return {**make.common(latent, config.joint_attention_dim), "pooled_projections": pooled}


def _wan(make: _Denoising, config: Any) -> Inputs:  # noqa: ANN401
    sizes = (size * patch for size, patch in zip(make.grid(is_video=True), config.patch_size, strict=True))
    return {**make.common((config.in_channels, *sizes), config.text_dim)}


def _qwen_image(make: _Denoising, config: Any) -> Inputs:  # noqa: ANN401
    inputs = make.common((math.prod(make.grid()), config.in_channels), config.joint_attention_dim)
    return {**inputs, "img_shapes": [make.grid()]}


def _ltx(make: _Denoising, config: Any) -> Inputs:  # noqa: ANN401
    grid = dict(zip(("num_frames", "height", "width"), make.grid(is_video=True), strict=True))
    inputs = make.common((math.prod(grid.values()), config.in_channels), config.caption_channels)
    return {**inputs, **grid, "encoder_attention_mask": None}


_DENOISERS = {
    "FluxTransformer2DModel": _flux,
    "SD3Transformer2DModel": _sd3,
    "WanTransformer3DModel": _wan,
    "QwenImageTransformer2DModel": _qwen_image,
    "LTXVideoTransformer3DModel": _ltx,
}


def _decodes(source: Source) -> bool:
    names = hub.package("transformers.models.auto.modeling_auto")
    kind = source.config.get("model_type")
    is_encoder = kind in names.MODEL_FOR_MASKED_LM_MAPPING_NAMES or source.config.get("is_encoder_decoder")
    return kind in names.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not is_encoder


def tasks_of(source: Source, asked: list[str] | None) -> list[str]:
    if source.is_diffusers and (kind := source.config["_class_name"]) not in list(_DENOISERS):
        raise ValueError(f"bench can make inputs for {', '.join(_DENOISERS)}, and {source.name} is a {kind}")
    decodes = not source.is_diffusers and _decodes(source)
    for task in asked or ():
        if task in (GENERATE, FINETUNE, "decode") and not decodes:
            raise ValueError(f"--task {task} needs a decoder-only language model, and {source.name} is not one")
    return asked or [GENERATE if decodes else "forward"]


def _inputs(model: Model, source: Source, batch: int, tokens: int | None) -> Inputs:
    if source.is_diffusers:
        return _DENOISERS[source.config["_class_name"]](_Denoising(model, tokens), model.config)
    if model.main_input_name == "pixel_values":
        shape = (batch, model.config.num_channels, model.config.image_size, model.config.image_size)
        return {"pixel_values": torch.randn(shape, dtype=model.dtype, device=model.device)}
    if model.main_input_name != "input_ids":
        raise ValueError(f"bench can make tokens and images, and {source.name} takes {model.main_input_name}")
    config = model.config.get_text_config()
    length = tokens or min(_TOKENS, getattr(config, "max_position_embeddings", _TOKENS))
    ids = torch.randint(config.vocab_size, (batch, length), device=model.device)
    more = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    return {"input_ids": ids, **more, **({"use_cache": False} if _decodes(source) else {})}


def _decoding(model: Model, source: Source) -> Step:
    cache = hub.package("transformers").StaticCache(model.config, max_cache_len=CACHED_TOKENS)
    keyword = (
        "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    )  # the former is its name in older transformers
    inputs = _inputs(model, source, 1, 1) | {keyword: cache, "use_cache": True}
    run = torch.no_grad()(lambda: model(**inputs)[0])
    run()  # which allocates the cache
    cache.reset()
    return Step(run, cache.reset)


def _training(model: Model, source: Source, tokens: int | None) -> Step:
    inputs, incoming = _inputs(model, source, _TRAINING_BATCH, tokens), list[Tensor]()
    if not source.is_diffusers and model.can_generate():
        inputs["labels"] = inputs["input_ids"]

    def run() -> Tensor:
        out = model(**inputs)[0]
        incoming[:] = incoming or [torch.randn_like(out) / out.numel()]
        out.backward(incoming[0])
        model.zero_grad()
        return out.detach()

    return Step(run)


def step_of(model: Model, source: Source, task: str, tokens: int | None) -> Step:
    """Returns one step of the task.

    It calls the model as it is by then, so the model may be patched or compiled later.
    """
    torch.manual_seed(0)
    model.train(task == "train")
    if task == "forward":
        inputs = _inputs(model, source, 1, tokens)
        return Step(torch.no_grad()(lambda: model(**inputs)[0]))
    return _decoding(model, source) if task == "decode" else _training(model, source, tokens)
