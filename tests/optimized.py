"""What the tests of `optimize` share."""

import contextlib
import copy
import ctypes

import pytest
import torch

import xpunorm
from xpunorm._integrations.replay import graphs, trial

transformers = pytest.importorskip("transformers")

VOCABULARY = 64
SLIDING = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}


def stock_model(family="qwen3", device="cpu", **options):
    """Its weights are large enough for attention to matter, and its norms' are not all ones."""
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"vocab_size": VOCABULARY, "num_hidden_layers": 2, "head_dim": 16, "initializer_range": 0.15}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes | tokens | options)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for each in model.parameters():
        each.data += torch.randn_like(each) / 4 if each.ndim == 1 else 0
    return model.to(device)


def pair(*arguments, backend="sycl", replay=None, **options):
    """A stock model, and an optimised copy of it."""
    stock = stock_model(*arguments, **options)
    return stock, xpunorm.optimize(copy.deepcopy(stock), backend=backend, replay=replay)


def prompt(rows=1, length=9, device="cpu"):
    return torch.randint(3, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(length)).to(device)


def reply(model, ids, tokens=8, **options):
    torch.manual_seed(0)
    options = {"do_sample": False, "return_dict_in_generate": True, "output_logits": True} | options
    return model.generate(input_ids=ids, max_new_tokens=tokens, **options)


def reported_reply(model, *arguments, **options):
    """The reply, and the report of the very call that made it."""
    made = []

    class Replying(torch.nn.Module):
        def reply(self):
            made.append(reply(self.model, *arguments, **options))

    holder = Replying()
    holder.model = model
    report = xpunorm.fusions(holder.reply)
    return made.pop(), report


def assert_same_reply(ours, stock):
    assert torch.equal(ours.sequences, stock.sequences)
    torch.testing.assert_close(ours.logits, stock.logits, atol=2e-4, rtol=2e-4)


def assert_decodes_as_stock(stock, model, *arguments, **options):
    """Compares one reply, in which each decoding step must be traced, and no norm may run stock."""
    ours, report = reported_reply(model, *arguments, **options)
    assert_same_reply(ours, reply(stock, *arguments, **options))
    assert not report.breaks and not report.skipped and "qk_norm_rope" in report.fused, report
    return ours, report


def cache_of(result):
    return next(each for each in result.values() if isinstance(each, transformers.Cache))


def cache_keyword(result):
    return next(name for name, each in result.items() if isinstance(each, transformers.Cache))


def _at_its_address(argument):
    """A tensor that reads and writes where this one does now, and does not keep that memory alive."""
    if not isinstance(argument, torch.Tensor) or hasattr(argument, "__tensor_flatten__"):
        return argument
    storage = argument.untyped_storage()
    memory = torch.frombuffer((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()), dtype=argument.dtype)
    return memory.as_strided(argument.shape, argument.stride(), argument.storage_offset())


@contextlib.contextmanager
def simulated_graphs():
    """Gives the CPU graphs, which as a GPU's keep the addresses of their capture. Yields a list of those made."""
    made = []

    def record(pool, function, *arguments):
        fixed = list(map(_at_its_address, arguments))
        made.append(function)
        return torch.no_grad()(lambda: function(*fixed))

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(graphs, "why_none", lambda device: None)
        patches.setattr(graphs, "is_capturing", lambda device: False)
        patches.setattr(graphs, "stream_of", lambda device: 0)
        patches.setattr(graphs.Pool, "_record", record)
        patches.setattr(torch.cpu, "graph_pool_handle", object, raising=False)
        patches.setattr(trial, "of_backend_in_use", lambda device, backend: trial.Verdict())
        yield made
