"""Generate text with a language model whose norms run on xpunorm, beside the stock model."""

import argparse
import copy
from typing import Any

import torch
import torch.nn.functional as F

from .. import functional, nn
from .._bench import environment, timing
from .._integrations.patch.patching import patch
from .._runtime import observe, selection
from . import shared

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TOKENS = 32
_TIMED_ROWS = 8192
_Foreign = Any  # a model, a part of one or a tokenizer, from transformers, which is optional


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_device(parser)
    parser.add_argument("--model", default=MODEL, help="a Llama-style model's name or folder (default: %(default)s)")
    parser.add_argument("--prompt", default="Explain what a GPU kernel is.")


def _load(name: str) -> tuple[_Foreign, _Foreign] | None:
    try:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        return AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except ImportError:
        print("transformers is not installed (it is in xpunorm's `hf` extra), so this runs a small built-in block.")
    except OSError as error:
        print(f"{name} could not be loaded ({str(error).splitlines()[0]}), so this runs a small built-in block.")
    return None


def _fused_head(norm: _Foreign, linear: _Foreign, eps: float, backend: str) -> nn.RMSNormLinear:
    head = nn.RMSNormLinear(
        linear.in_features, linear.out_features, eps=eps, device="meta", fuse=backend != "torch", backend=backend
    )
    head.weight, head.norm_weight = linear.weight, norm.weight
    return head


def _language_model(tokenizer: _Foreign, stock: _Foreign, prompt: str, device: torch.device, backend: str) -> bool:
    model = copy.deepcopy(stock.to(device))
    model.lm_head = _fused_head(model.model.norm, model.lm_head, model.config.rms_norm_eps, backend)
    model.model.norm = torch.nn.Identity()
    report = patch(model, backend=backend)
    print(f"Patched {len(report.replaced)} norms, {len(report.fused)} fused with the residual add; float32.")
    messages = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
    ).to(device)

    def generate(each: _Foreign) -> torch.Tensor:
        tokens = each.generate(**inputs, max_new_tokens=_TOKENS, min_new_tokens=_TOKENS, do_sample=False)
        return tokens[0, -_TOKENS:]

    with observe.recording() as calls:
        ours = generate(model)
    _print_kernels(calls)
    agreed = int((ours == generate(stock)).sum())
    print(f"\n> {prompt}\n{tokenizer.decode(ours)}\n\n{agreed} of {_TOKENS} greedy tokens equal the stock model's.")
    return agreed == _TOKENS


def _built_in_block(device: torch.device, backend: str) -> bool:
    torch.manual_seed(0)
    width = 576
    layers = (torch.nn.RMSNorm(width), torch.nn.Linear(width, width), torch.nn.SiLU(), torch.nn.RMSNorm(width, 1e-5))
    stock = torch.nn.Sequential(*layers, torch.nn.Linear(width, 1000, bias=False)).to(device)
    block = torch.nn.Sequential(*copy.deepcopy(list(stock)[:3]), _fused_head(stock[3], stock[4], 1e-5, backend))
    patch(block, backend=backend)
    x = torch.randn(8, width, device=device)
    with observe.recording() as calls:
        difference = float((block(x) - stock(x)).abs().max())
    _print_kernels(calls)
    print(f"The largest difference from the stock block is {difference:.1e}.")
    return difference < 1e-4


def _print_kernels(calls: list[observe.Call]) -> None:
    used = [(call.explanation.backend, call.explanation.kernel) for call in calls]
    for backend, kernel in dict.fromkeys(used):
        print(f"  {used.count((backend, kernel)):5} calls of {kernel} on the {backend} backend")


def _print_speed(width: int, device: torch.device, backend: str) -> None:
    with timing.side_stream(device):
        x, w = torch.randn(_TIMED_ROWS, width, device=device).bfloat16(), torch.randn(width, device=device).bfloat16()
        variants = {
            "torch": [lambda: F.rms_norm(x, (width,), w)],
            "ours": [lambda: functional.rms_norm(x, (width,), w, backend=backend)],
        }
        times = timing.medians(timing.device_rounds(variants, device))
    print(
        f"RMSNorm of {_TIMED_ROWS} x {width} in bfloat16: {times['ours']:.0f} us, against {times['torch']:.0f} us for"
        f" F.rms_norm, a speed-up of {times['torch'] / times['ours']:.1f}x."
    )


@torch.no_grad()
def run(options: argparse.Namespace) -> int:
    device = shared.device(options)
    backend = "sycl"
    if reason := selection.BACKENDS[backend].unavailable(device):
        print(f"The sycl backend is unavailable: {reason}.")
        backend = selection.available_backends(device)[0]
    print(f"Running on {device} ({environment.device_name(device)}), on the {backend} backend.")
    loaded = _load(options.model)
    agreed = _language_model(*loaded, options.prompt, device, backend) if loaded else _built_in_block(device, backend)
    _print_speed(loaded[1].config.hidden_size if loaded else 576, device, backend)
    return 0 if agreed else 1
