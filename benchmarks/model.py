"""Training step time, peak memory and decoding speed of a 1B Llama: stock, with Liger's norms, and patched."""

import argparse
import copy
import importlib.util
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, StaticCache

import xpunorm
from xpunorm._bench import results, timing, workers
from xpunorm._cli import shared
from xpunorm._tables.files import write_json

# Llama 3.2 1B, with random weights.
SIZES = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
BATCH, TOKENS, CACHED_TOKENS = 1, 2048, 512


class Job(NamedTuple):
    task: str
    compiled: bool
    variants: tuple[str, ...]
    layers: int
    device: torch.device


def with_liger(model: torch.nn.Module) -> None:
    from liger_kernel.transformers import LigerRMSNorm

    for name, module in list(model.named_modules()):
        if type(module).__name__ == "LlamaRMSNorm":
            norm = LigerRMSNorm(module.weight.shape[0], module.variance_epsilon)
            norm.weight = module.weight
            model.set_submodule(name, norm)


PATCHES: dict[str, Callable[[torch.nn.Module], object]] = {
    "stock": lambda model: None,
    "liger": with_liger,
    "xpunorm": xpunorm.patch,
}


def train(model: torch.nn.Module, tokens: torch.Tensor) -> None:
    model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
    model.zero_grad()


@torch.no_grad()
def decode(model: torch.nn.Module, token: torch.Tensor, past: StaticCache) -> None:
    token.copy_(model(input_ids=token, past_key_values=past, use_cache=True).logits.argmax(-1))


@cache
def steps(job: Job) -> dict[str, Callable[[], None]]:
    config = LlamaConfig(num_hidden_layers=job.layers, tie_word_embeddings=True, **SIZES)
    with job.device:
        stock = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train(job.task == "train")
    tokens, made = torch.randint(config.vocab_size, (BATCH, TOKENS), device=job.device), {}
    for name in job.variants:
        PATCHES[name](model := copy.deepcopy(stock))
        if job.task == "train":
            made[name] = partial(train, model, tokens)
        else:
            made[name] = partial(
                decode, model, tokens[:1, :1].clone(), StaticCache(config, max_cache_len=CACHED_TOKENS)
            )
            made[name]()  # allocates the cache
        if job.compiled:
            model.compile()
    return made


def warm(job: Job) -> None:
    for step in steps(job).values():
        step()
        step()


def measure(job: Job) -> dict[str, dict[str, float]]:
    module = getattr(torch, job.device.type)
    warm(job)
    if job.task == "decode":
        times = timing.host_microseconds(steps(job), job.device, calls=16)
        return {"decoding, batch 1|tokens/s": {name: round(1e6 / time, 1) for name, time in times.items()}}

    def finished(step: Callable[[], None]) -> float:
        module.reset_peak_memory_stats()
        before = module.memory_allocated()
        step()
        module.synchronize()
        return round((module.max_memory_allocated() - before) / 2**30, 3)

    timed = {name: partial(finished, step) for name, step in steps(job).items()}
    times = timing.host_microseconds(timed, job.device, calls=3)
    return {
        f"forward and backward, {BATCH} x {TOKENS} tokens|ms": {
            name: round(time / 1e3, 1) for name, time in times.items()
        },
        "peak memory of that, beside the weights|GiB": {name: step() for name, step in timed.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    shared.add_device(parser)
    parser.add_argument("--layers", type=shared.positive, default=16)
    parser.add_argument("--jobs", type=shared.positive, default=1, help="processes that compile")
    parser.add_argument("--output", type=Path)
    parser.add_argument("--commit")
    options = parser.parse_args()
    device = shared.device(options)
    if device.type == "cpu":
        parser.error("this benchmark needs a GPU")
    names = tuple(name for name in PATCHES if name != "liger" or importlib.util.find_spec("liger_kernel"))
    # Eager models are interleaved in one process. Each compiled one has its own, to compile at the same time.
    groups = [(False, names), *((True, (name,)) for name in names)]
    jobs = [Job(task, *group, options.layers, device) for group in groups for task in ("train", "decode")]
    measured = dict(workers.measure_all(warm, measure, jobs, options.jobs))

    rows: dict[str, dict[str, float]] = {}
    for job in jobs:
        for label, values in measured[job].items():
            rows.setdefault(f"{'compiled' if job.compiled else 'eager'}: {label}", {}).update(values)
    records = [
        dict(zip(("name", "unit"), label.split("|"), strict=True), values=values) for label, values in rows.items()
    ]
    print(results.overhead_table(records))
    if options.output:
        write_json(options.output, results.new(device, options.commit) | {"overheads": records})


if __name__ == "__main__":
    main()
