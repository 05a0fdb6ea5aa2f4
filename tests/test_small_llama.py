"""One whole model through the compile backend. It needs few packages, so the checks on Windows run it too."""

import copy

import pytest
import torch

import xpunorm
from xpunorm._runtime import observe

transformers = pytest.importorskip("transformers")


def test_a_small_llama_trains_on_the_sycl_kernels(sycl_cpu):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    stock = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=99, num_hidden_layers=2, **sizes))
    model, ids = copy.deepcopy(stock), torch.randint(99, (2, 9))

    def trained(call, module):
        (result := call(input_ids=ids, labels=ids, use_cache=False)).loss.backward()
        return [result.logits, *(each.grad for each in module.parameters())]

    with xpunorm.use_backend("sycl"), observe.recording() as calls:
        ours = trained(torch.compile(model, backend="xpunorm"), model)
    torch.testing.assert_close(ours, trained(stock, stock))
    assert {"forward", "backward"} <= {call.problem.stage for call in calls if call.explanation.backend == "sycl"}
