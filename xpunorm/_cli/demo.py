"""Generate text with a language model that `optimize` has set up, and time it beside the stock model."""

import argparse
import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._bench import environment, timing
from .._core.errors import first_line
from .._integrations.graph import backends
from .._integrations.optimize import optimize
from .._runtime import observe, selection
from . import shared

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TOKENS = 32
_Foreign = Any  # a model or a tokenizer, from transformers, which is optional
_Call = Callable[[], torch.Tensor]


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
        print(f"{name} could not be loaded ({first_line(error)}), so this runs a small built-in block.")
    return None


class _Timed(NamedTuple):
    result: torch.Tensor
    seconds: float


def _compare(stock: _Call, ours: _Call, device: torch.device) -> tuple[_Timed, _Timed]:
    """Prints the kernels of our first call, and its time. Returns a later call of the stock model's, and of ours."""
    with observe.recording() as calls:
        _, first = timing.timed(ours, device)
    _print_kernels(calls)
    print(f"The first call took {first:.1f} s, with its tracing.", flush=True)
    stock()
    return _Timed(*timing.timed(stock, device)), _Timed(*timing.timed(ours, device))


def _language_model(tokenizer: _Foreign, stock: _Foreign, prompt: str, device: torch.device, backend: str) -> bool:
    print("Calling xpunorm.optimize(model), and then its own generate, in float32.", flush=True)
    model = optimize(copy.deepcopy(stock.to(device)), backend=backend)
    messages = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
    ).to(device)

    def generating(each: _Foreign) -> _Call:
        options = {"max_new_tokens": _TOKENS, "min_new_tokens": _TOKENS, "do_sample": False}
        return lambda: each.generate(**inputs, **options)[0, -_TOKENS:]

    before, after = _compare(generating(stock), generating(model), device)
    print(f"After it, ours makes {_TOKENS / after.seconds:.1f} tokens a second,", end=" ")
    print(f"and the stock model {_TOKENS / before.seconds:.1f}: ours is {before.seconds / after.seconds:.2f}x as fast.")
    agreed = int((after.result == before.result).sum())
    print(f"\n> {prompt}\n{tokenizer.decode(after.result)}\n")
    print(f"{agreed} of {_TOKENS} greedy tokens equal the stock model's.")
    return agreed == _TOKENS


class _Block(torch.nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.down = torch.nn.RMSNorm(width), torch.nn.Linear(2 * width, width, bias=False)
        self.gate, self.up = (torch.nn.Linear(width, 2 * width, bias=False) for _ in range(2))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normalised = self.norm(x)
        return x + self.down(torch.nn.functional.silu(self.gate(normalised)) * self.up(normalised))


def _built_in_block(device: torch.device, backend: str) -> bool:
    torch.manual_seed(0)
    stock, x = torch.nn.Sequential(_Block(576), _Block(576)).to(device), torch.randn(1, 576, device=device)
    print('Compiling with torch.compile(model, backend="xpunorm"), in float32.', flush=True)
    model = torch.compile(stock, backend=backends.xpunorm)
    with selection.use_backend(backend):
        before, after = _compare(lambda: stock(x), lambda: model(x), device)
    print(f"After it, a call takes {after.seconds * 1e3:.1f} ms,", end=" ")
    print(
        f"and the stock block's {before.seconds * 1e3:.1f} ms: ours is {before.seconds / after.seconds:.2f}x as fast."
    )
    difference = float((after.result - before.result).abs().max())
    print(f"The largest difference from the stock block is {difference:.1e}.")
    return difference < 1e-4


def _print_kernels(calls: list[observe.Call]) -> None:
    """Prints how often each kernel ran. The rewriter's probes, which alone are in float64, are left out."""
    calls = [call for call in calls if all(each.dtype != torch.float64 for each in call.tensors.values())]
    used = [(call.explanation.backend, call.explanation.kernel) for call in calls]
    for backend, kernel in dict.fromkeys(used):
        print(f"  {used.count((backend, kernel)):5} calls of {kernel} on the {backend} backend")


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
    return 0 if agreed else 1
