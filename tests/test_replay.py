"""Replaying graphs. A GPU does that for real, and on a CPU they are simulated."""

import contextlib
import copy
import gc
import re
import threading

import pytest
import quantised_models
import torch
import torch.nn.functional as F
from compiled import compiled, fresh_dynamo  # noqa: F401
from optimized import (
    SLIDING,
    assert_decodes_as_stock,
    assert_same_reply,
    cache_of,
    pair,
    prompt,
    reply,
    simulated_graphs,
)

import xpunorm
from xpunorm._integrations.replay import graphs, replayer
from xpunorm._integrations.traced import kv_buffers
from xpunorm._runtime import observe

transformers = pytest.importorskip("transformers")
_TRAINED = torch.ones(16, requires_grad=True)


@pytest.fixture
def captures(kernels, device, monkeypatch):
    """A list that gets an entry for each capture."""
    if (kernels, device) == ("triton", "cpu"):
        pytest.skip("the interpreter is slow")
    with simulated_graphs() if device == "cpu" else contextlib.nullcontext([]) as made:
        if device != "cpu":
            record = graphs.Pool._record
            monkeypatch.setattr(graphs.Pool, "_record", lambda *arguments: made.append(1) or record(*arguments))
        with xpunorm.use_backend(kernels):
            yield made


def at_step(step, action):
    """Options of `generate` that do something between two decoding steps."""
    calls = iter(range(10**6))

    def process(ids, scores):
        if next(calls) == step:
            action()
        return scores

    return {"logits_processor": [process]}


def test_a_step_is_captured_once_for_many_replies_and_again_as_the_cache_grows(kernels, device, captures):
    stock, model = pair("gemma3_text", device, backend=kernels, replay=True, **SLIDING)
    for length in (9, 20, 5):
        report = assert_decodes_as_stock(stock, model, prompt(1, length, device))[1]
        assert report.replay is None and len(captures) == 1
    assert_decodes_as_stock(stock, model, prompt(1, kv_buffers.GROWTH - 6, device), 14)
    assert len(captures) == 2
    for options in ({"num_beams": 3}, {"do_sample": True, "num_return_sequences": 3}):
        assert assert_decodes_as_stock(stock, model, prompt(1, 9, device), **options)[1].replay is None
    first = reply(model, prompt(1, 9, device))
    kept = [*first.logits, cache_of(first).layers[1].keys]
    copies = [each.clone() for each in kept]
    del first
    assert_decodes_as_stock(stock, model, prompt(1, 12, device))
    assert all(map(torch.equal, kept, copies))


def test_a_change_between_two_steps_counts_from_the_next(kernels, device, captures):
    def move(model):
        weight = model.model.layers[0].mlp.up_proj.weight
        weight.data = weight.data.flip(0)

    def replace(model):
        model.model.norm.weight = torch.nn.Parameter(model.model.norm.weight.flip(0))

    def rescale(model):
        model.model.layers[0].self_attn.scaling *= 2

    def halve_adapter(model):
        model.model.layers[0].mlp.down_proj.scaling["default"] /= 2

    def hook(model):
        model.model.layers[0].mlp.register_forward_hook(lambda _, args, out: 2 * out)

    peft, both = pytest.importorskip("peft"), pair("qwen3", device, backend=kernels, num_hidden_layers=1)
    for each in both:
        torch.manual_seed(0)
        peft.inject_adapter_in_model(
            peft.LoraConfig(target_modules=["down_proj"], init_lora_weights=False), each
        ).eval()
    for change in (move, replace, rescale, halve_adapter, hook):
        stock, ours = (reply(m, prompt(1, 9, device), 12, **at_step(6, lambda m=m, c=change: c(m))) for m in both)
        assert_same_reply(ours, stock)
    assert len(captures) >= 5


def test_the_later_steps_of_a_reply_skip_dynamo(kernels, device, captures, monkeypatch):
    stock, model = pair("qwen3", device, backend=kernels, num_hidden_layers=1)
    run, through_dynamo = model._xpunorm.traces.run, []
    monkeypatch.setattr(model._xpunorm.traces, "run", lambda *a, **k: through_dynamo.append(1) or run(*a, **k))
    for options in ({}, {"num_beams": 2}):
        assert_same_reply(*(reply(each, prompt(1, 9, device), 30, **options) for each in (model, stock)))
    assert len(through_dynamo) < 10


def test_threads_that_share_a_model(kernels, device, captures):
    stock, model = pair("qwen3", device, backend=kernels, num_hidden_layers=1)
    prompts, results = [prompt(1, length, device) for length in (5, 9, 14)], {}

    def work(at):
        results[at] = [reply(model, prompts[at], 30, do_sample=True, top_k=1) for _ in range(3)]

    threads = [threading.Thread(target=work, args=(at,)) for at in range(len(prompts))]
    for each in threads:
        each.start()
    for each in threads:
        each.join()
    for at, ids in enumerate(prompts):
        for ours in results[at]:
            assert_same_reply(ours, reply(stock, ids, 30))
    assert assert_decodes_as_stock(stock, model, prompts[0])[1].replay is None


@pytest.mark.parametrize("format", ["nf4, twice", "w4, asymmetric", "torchao"])
def test_a_quantised_model_replays_the_decoding_kernel(kernels, device, captures, format, tmp_path):
    source = quantised_models.small(tmp_path / "source", num_hidden_layers=1)
    if format == "torchao":
        quantization = pytest.importorskip("torchao.quantization")
        stock = transformers.AutoModelForCausalLM.from_pretrained(source).to(device)
        quantization.quantize_(stock.model, quantization.Int8WeightOnlyConfig(version=2))
        model = copy.deepcopy(stock)
    else:
        load = quantised_models.loader(source, format, tmp_path, device)
        stock, model = quantised_models.without_repacking(load()), load()
    with observe.recording() as calls:
        report = assert_decodes_as_stock(stock, xpunorm.optimize(model), prompt(1, 9, device))[1]
    assert report.replay is None and not report.linears and report.fused["add_rms_norm_linear"] >= 7
    assert sum(f"scale{at}" in call.tensors for call in calls if call.program.fused for at in range(3)) >= 2 * 7


def test_replay_false_never_captures(kernels, device, captures):
    stock, model = pair("qwen3", device, backend=kernels, replay=False, num_hidden_layers=1)
    assert "not asked for" in assert_decodes_as_stock(stock, model, prompt(1, 9, device))[1].replay and not captures


def test_the_graphs_memory_is_bounded_and_unoptimize_frees_it(kernels, device, captures):
    if device == "cpu":
        pytest.skip("needs a GPU's allocator")
    gpu, (_, model) = getattr(torch, device), pair("qwen3", device, backend=kernels, num_hidden_layers=1)

    def memory_after(replies):
        kept = [reply(model, prompt(1, 9, device)) for _ in range(replies)]  # so each needs a capture of its own
        del kept
        gc.collect()
        return gpu.memory_allocated(), gpu.memory_reserved()

    memory_after(1)  # cuBLAS keeps memory for each stream that it has met
    xpunorm.unoptimize(model)
    before = gpu.memory_allocated()
    xpunorm.optimize(model, backend=kernels)
    few, many = memory_after(2 * replayer.MOST_KINDS), memory_after(2 * replayer.MOST_KINDS)
    assert len(captures) >= 4 * replayer.MOST_KINDS and many[0] == few[0] > before and many[1] <= few[1]
    xpunorm.unoptimize(model)
    assert gpu.memory_allocated() == before


def test_transformers_own_compile_replays_the_plain_backend(kernels, device, captures, recwarn):
    stock, _ = pair("qwen3", device, backend=kernels)
    config = transformers.CompileConfig(backend="xpunorm")
    config._compile_all_devices = True
    model, options = copy.deepcopy(stock), {"cache_implementation": "static", "compile_config": config}
    for _ in range(2):
        assert_same_reply(reply(model, prompt(1, 9, device), **options), reply(stock, prompt(1, 9, device)))
    assert captures and not any("xpunorm" in str(each.message) for each in recwarn)


def test_fresh_inputs_are_copied_in_writes_land_and_results_are_the_callers(kernels, device, captures):
    def step(x, total):
        total += x
        return F.rms_norm(total, (16,)) * torch.tensor(2.0, device=x.device)

    fast, totals = compiled(step, mode="reduce-overhead"), [torch.zeros(2, 16, device=device) for _ in range(2)]
    inputs = [each for x in torch.randn(6, 2, 16, device=device) for each in (x.clone(),) * 2]  # each twice in a row
    with torch.inference_mode():
        torch.testing.assert_close([fast(x, totals[0]) for x in inputs], [step(x, totals[1]) for x in inputs])
        assert xpunorm.fusions(fast, inputs[0], totals[0]).replay is None and 1 <= len(captures) <= 2


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * x.sum().item(), "waits for the device"),
        (lambda x: x[x > 0].sum(), "waits for the device"),
        (lambda x: x * torch.tensor([1.0] * 16, device=x.device), "waits for the device"),
        (lambda x: x[1:], "is a view"),
        (lambda x: x * _TRAINED.to(x.device), "needs gradients|several devices"),
    ],
    ids=["item", "mask", "host copy", "view", "gradients"],
)
def test_what_cannot_be_replayed_runs_as_it_is(kernels, device, captures, function, reason):
    def whole(x):
        return function(F.rms_norm(x, (16,)) if reason != "is a view" else x), F.rms_norm(x, (16,))

    fast = compiled(whole, mode="reduce-overhead", fullgraph=True)
    with torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True):
        for x in torch.randn(5, 2, 16, device=device):
            torch.testing.assert_close(fast(x), whole(x))
        assert re.search(reason, xpunorm.fusions(fast, x).replay) and not captures


def test_a_capture_that_fails_leaves_the_device_usable(kernels, device, captures, monkeypatch):
    if device == "cpu":
        pytest.skip("needs a GPU's graphs")
    monkeypatch.setattr(replayer.audit, "_waits", lambda op, args: False)
    fast = compiled(lambda x: F.rms_norm(x, (16,))[x > 0].sum(), mode="reduce-overhead", fullgraph=True)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for _ in range(5):
            x = torch.randn(2, 16, device=device)
            torch.testing.assert_close(fast(x), F.rms_norm(x, (16,))[x > 0].sum())
        assert "capturing it failed" in xpunorm.fusions(fast, x).replay
    getattr(torch, device).empty_cache()
