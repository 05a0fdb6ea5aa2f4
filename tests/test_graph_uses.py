"""The two backends of `torch.compile`, with what people use around a model."""

import copy
from collections import Counter

import pytest
import tiny_models
import torch
import whole_models
from compiled import assert_agree, compiled, error, fresh_dynamo, output_and_gradients  # noqa: F401
from torch._dynamo.utils import counters
from torch.nn.attention import SDPBackend, sdpa_kernel

import xpunorm
from xpunorm._integrations.graph import backends
from xpunorm._runtime import observe

transformers = pytest.importorskip("transformers")

_LAYER = {"rms_norm_linear": 1, "add_rms_norm_linear": 1, "qk_norm_rope": 1, "add_rms_norm": 1}


def one_layer(name="qwen3", dtype=torch.float32):
    return whole_models.build(name, dtype, num_hidden_layers=1)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_gives_stocks_tokens_with_no_more_graphs_than_the_eager_backend(sycl_cpu, cache):
    config = tiny_models.config("qwen3")
    config.update({"num_hidden_layers": 1, "initializer_range": 0.5})
    model, graphs = transformers.AutoModelForCausalLM.from_config(config).eval(), []

    def tokens():
        prompts = (tiny_models.tokens()[:1, :length] for length in (5, 9, 7))
        options = {"min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False, "cache_implementation": cache}
        return [model.generate(each, **options).tolist() for each in prompts]

    expected, forward = tokens(), model.forward
    for backend in ("eager", backends.xpunorm):
        torch._dynamo.reset()
        counters.clear()
        model.forward = torch.compile(forward, backend=backend)
        with observe.recording() as calls:
            assert tokens() == expected
        graphs.append(counters["stats"]["unique_graphs"])
    assert 0 < graphs[1] <= graphs[0]
    assert sum(call.explanation.backend == "sycl" for call in calls) == 3 * 4 * 4  # a layer's three, and the head


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_autocast(family):
    model, inputs = one_layer(family)
    exact = output_and_gradients(model, inputs)
    with xpunorm.use_backend("torch"):
        stock, ours = (
            output_and_gradients(model, inputs, torch.autocast("cpu", torch.bfloat16)(each.__call__))
            for each in (model, compiled(model))
        )
        with torch.autocast("cpu", torch.bfloat16):
            report = xpunorm.fusions(model, **inputs)
    assert report.skipped == {} and report.fused["qk_norm_rope"] == 1 and report.fused["rms_norm_linear"] >= 1
    for result, stocks, reference in zip(ours, stock, exact, strict=True):
        assert result.dtype == stocks.dtype and error(result, reference) < 1.5 * error(stocks, reference)


@pytest.mark.parametrize("in_the_graph", [False, True])
def test_loras_dropout_with_checkpointing(in_the_graph):
    peft = pytest.importorskip("peft")
    model, inputs = one_layer()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.disable_input_require_grads()
    config = peft.LoraConfig(target_modules=["q_proj", "up_proj"], lora_dropout=0.5, init_lora_weights=False)
    model = peft.inject_adapter_in_model(config, model).train()
    inputs |= {"use_cache": False}
    expected = output_and_gradients(model, inputs)
    if not in_the_graph:
        model.layers[0].compile(backend="xpunorm", fullgraph=True)
    # transformers' attention sets a global, which Dynamo would not take into a checkpoint.
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True), xpunorm.use_backend("torch"):
        fast = compiled(model, fullgraph=True) if in_the_graph else model
        assert_agree(output_and_gradients(model, inputs, fast), expected)
        with observe.recording() as calls:
            output_and_gradients(model, inputs, fast)
    assert [call.problem.stage for call in calls if call.problem.spec.rotary_dim] == ["forward", "forward", "backward"]


def test_a_patched_model_is_fused_as_the_stock_one_is(sycl_cpu):
    model, inputs = one_layer()
    expected = output_and_gradients(model, inputs)
    xpunorm.patch(model)
    assert_agree(output_and_gradients(model, inputs, fast := compiled(model, fullgraph=True)), expected)
    with observe.recording() as calls:
        output_and_gradients(model, inputs, fast)
    assert {call.explanation.backend for call in calls} == {"sycl"}
    assert xpunorm.fusions(model, **inputs)[:3] == (_LAYER, {}, {})
    with torch.inference_mode():
        assert xpunorm.fusions(compiled(model), **inputs)[:3] == (_LAYER, {}, {})


def test_graph_breaks():
    model, inputs = one_layer()
    expected = output_and_gradients(model, inputs)
    model.layers[0].mlp.down_proj.register_forward_hook(torch.compiler.disable(lambda *arguments: None))
    with xpunorm.use_backend("torch"):
        assert_agree(output_and_gradients(model, inputs, compiled(model)), expected)
        assert xpunorm.fusions(model, **inputs).fused["qk_norm_rope"] == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_layers_share_one_tokens_mask_and_its_views_are_joined(kernels, device, dtype):
    def layers(x, keys, mask):
        mask = ~mask
        for each in keys:
            query = torch.nn.functional.rms_norm(x, (128,)).view(2, 1, 2, 64).transpose(1, 2)
            attended = torch.nn.functional.scaled_dot_product_attention(query, each, each, mask)
            x = torch.nn.functional.rms_norm(attended.transpose(1, 2).contiguous().view(2, 128), (128,))
        return x

    mask = torch.arange(32, device=device) >= torch.tensor([9, 0], device=device).view(2, 1, 1, 1)  # a row sees none
    inputs, graphs = (*(torch.randn(s, device=device).to(dtype) for s in ((2, 128), (3, 2, 2, 32, 64))), mask), []
    fast = torch.compile(
        layers, backend=lambda graph, example: graphs.append(graph) or backends.xpunorm(graph, example)
    )
    with sdpa_kernel(SDPBackend.MATH):  # torch 2.11's cuDNN attention wrongly ignores the mask of a row that sees none
        wanted = layers(*inputs)
    with xpunorm.use_backend(kernels):
        torch.testing.assert_close(fast(*inputs), wanted, atol=0.1 if dtype.itemsize == 2 else 1e-4, rtol=0)
    called = Counter(getattr(node.target, "__name__", node.target) for node in graphs[0].graph.nodes)
    assert (called["additive"], called["reshape"], called["transpose"]) == (1, 6, 0)


def test_graph_capture(kernels, device):
    gpu = getattr(torch, device)
    graph_type = getattr(gpu, f"{device.upper()}Graph", None) or pytest.skip("needs a GPU that has graphs")
    model, inputs = whole_models.build("qwen3", device=device)
    fast = compiled(model, fullgraph=True)
    with gpu.stream(gpu.Stream()), torch.no_grad(), xpunorm.use_backend(kernels):
        fast(**inputs, use_cache=False)
        with gpu.graph(graph := graph_type(), stream=gpu.current_stream()):
            captured = fast(**inputs, use_cache=False)[0]
        inputs["input_ids"].random_(3, tiny_models.VOCABULARY)
        graph.replay()
        assert_agree([captured], model(**inputs)[:1], tolerance=1e-4)


def test_the_repeated_blocks_of_diffusers_share_one_graph():
    model, inputs = whole_models.build("wan")
    expected = output_and_gradients(model, inputs)
    counters.clear()
    model.compile_repeated_blocks(backend="xpunorm", fullgraph=True)
    with xpunorm.use_backend("torch"):
        assert_agree(output_and_gradients(model, inputs), expected)
        with observe.recording() as calls:
            model(**inputs)
    assert counters["stats"]["unique_graphs"] == 1 and len(calls) == 2 * 7


def test_linears_that_torchao_quantised():
    quantization = pytest.importorskip("torchao.quantization")
    model, inputs = one_layer()
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig(version=2))
    with torch.no_grad(), xpunorm.use_backend("torch"):
        assert xpunorm.fusions(model, **inputs)[:3] == (_LAYER, {}, {})
        assert_agree(compiled(model)(**inputs)[:1], model(**inputs)[:1])


def test_each_call_decides_whether_to_fuse_into_the_gemm(sycl_cpu, fresh_plans, monkeypatch):
    rule = lambda self, task, device: task.m <= 4  # noqa: E731  (the CPU has none of its own)
    monkeypatch.setattr(type(xpunorm._runtime.selection.SYCL), "fuses_by_rule", rule)
    layers = torch.nn.Sequential(torch.nn.RMSNorm(32), torch.nn.Linear(32, 48, bias=False)).requires_grad_(False)
    fast, kernels = compiled(layers, dynamic=True), []
    counters.clear()
    for x in (torch.randn(18, 32), torch.randn(2, 32)):
        torch.testing.assert_close(fast(x), layers(x))
        kernels.append(xpunorm.explain(fast, x).kernel)
    assert counters["stats"]["unique_graphs"] == 1
    assert ["vendor's GEMM" in each for each in kernels] == [True, False]


def test_inductor_compiles_what_is_left(sycl_cpu):
    model, inputs = one_layer()
    fast = torch.compile(copy.deepcopy(model), backend="xpunorm_inductor", options={"fallback_random": True})
    with xpunorm.use_backend("torch"):
        fast(**inputs)
    with observe.recording() as calls:
        ours = output_and_gradients(fast, inputs)
    assert_agree(ours, output_and_gradients(model, inputs))
    assert len(calls) >= 8 and {call.explanation.backend for call in calls} == {"sycl"}


def test_options_are_for_inductor():
    with pytest.warns(UserWarning, match="ignores options, and any mode but"):
        assert torch.compile(torch.sin, backend="xpunorm", mode="max-autotune")(torch.zeros(1)) == 0
    with pytest.raises(RuntimeError, match="Unexpected optimization option no_such"):
        torch.compile(torch.cos, backend="xpunorm_inductor", options={"no_such": 1})(torch.zeros(1))


def test_importing_xpunorm_does_not_load_the_rules(python):
    assert python("import sys, xpunorm; print('xpunorm._integrations.graph.rules' in sys.modules)") == "False"


def test_it_needs_no_import_no_triton_and_no_compiler(sycl_cpu, python):
    code = """
        import sys
        sys.modules["triton"] = None
        import torch
        model = torch.nn.Sequential(torch.nn.RMSNorm(32), torch.nn.Linear(32, 48, bias=False))
        fast, x = torch.compile(model, backend="xpunorm"), torch.randn(18, 32)
        torch.testing.assert_close(fast(x), model(x))
        print(sys.modules["xpunorm"].explain(fast, x).backend)
    """
    assert python(code, PATH="", CXX="/nonexistent") == "sycl"
