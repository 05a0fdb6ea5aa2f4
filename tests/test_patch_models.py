"""`patch` on models from transformers."""

import contextlib
import copy
import pickle

import pytest
import tiny_models
import torch
from tiny_models import build, logits_and_gradients, norms, tokens, transformers

import xpunorm
from xpunorm._runtime import observe

FUSED = {"llama": 2, "mistral": 2, "qwen3": 2, "gpt_oss": 2, "qwen3_next": 1}  # not its linear-attention layer


def ops_run(function):
    with observe.recording() as calls:
        function()
    return ["add" if call.problem.spec.sum_dtype else "norm" for call in calls if call.problem.stage == "forward"]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, dtype) for name in tiny_models.CONFIGS for dtype in (torch.float32, torch.bfloat16)]
    + [("t5", torch.float16)],
)
def test_a_patched_model_is_as_accurate_as_the_stock_one(kernels, device, name, dtype):
    if (kernels, device) == ("triton", "cpu") and name != "llama":
        pytest.skip("the interpreter is slow")
    stock = build(name).to(dtype)
    exact = logits_and_gradients(copy.deepcopy(stock).double())
    for block in stock.modules() if dtype == torch.float16 else ():
        if hasattr(block, "wo"):  # as from_pretrained loads T5, which makes its residual stream float32
            block.wo.float()
    patched = copy.deepcopy(stock.to(device))
    report = xpunorm.patch(patched, backend=kernels)
    assert report.skipped == {} and report.replaced == list(norms(stock))
    assert len(report.fused) == FUSED.get(name, 0)
    assert len(ops_run(lambda: patched(input_ids=tokens(device), labels=tokens(device)))) == len(report.replaced)
    for ours, theirs, wanted in zip(logits_and_gradients(patched), logits_and_gradients(stock), exact, strict=True):
        error, stock_error = ((each.cpu() - wanted).abs().max() for each in (ours, theirs))
        assert ours.dtype == theirs.dtype and error <= 2 * stock_error + 2 * torch.finfo(dtype).eps * wanted.abs().max()


@pytest.mark.parametrize("name", ["llama", "gemma2", "olmo2", "t5", "bert", "cohere"])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_patched_norm_returns_the_dtype_it_did(backend, device, name, autocast):
    for weights in (torch.float32, torch.bfloat16):
        stock = next(iter(norms(build(name)).values())).to(device, weights)
        xpunorm.patch(patched := copy.deepcopy(stock), backend=backend)
        for dtype in (torch.float32, torch.bfloat16):
            x = torch.randn(3, *stock.weight.shape, device=device, dtype=dtype)
            with torch.autocast(device, torch.bfloat16, enabled=autocast):
                try:
                    wanted = stock(x)
                except RuntimeError:
                    continue
                torch.testing.assert_close(patched(x), wanted, rtol=0.02, atol=0.02)


@pytest.fixture
def llama():
    xpunorm.patch(model := build("llama"))
    return model


def forward(model):
    return lambda: model(input_ids=tokens())


LLAMA_OPS = ["norm", "add", "norm", "add", "norm"]


def test_patching_twice_and_unpatching():
    model = build("llama")
    before = [(module, type(module), dict(vars(module))) for module in model.modules()]
    parameters, keys, wanted = list(model.parameters()), list(model.state_dict()), forward(model)().logits
    assert xpunorm.patch(model) == xpunorm.patch(model) and ops_run(forward(model)) == LLAMA_OPS
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True)) and list(model.state_dict()) == keys
    assert xpunorm.patch(model, fuse_residual=False).fused == [] and ops_run(forward(model)) == ["norm"] * 5
    xpunorm.unpatch(model)
    assert all(type(module) is kind and vars(module).keys() == held.keys() for module, kind, held in before)
    assert ops_run(forward(model)) == [] and torch.equal(forward(model)().logits, wanted)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_and_uses_its_own_weights(llama, duplicate):
    twin, wanted = duplicate(llama), forward(llama)().logits
    llama.model.norm.weight.data.zero_()
    assert ops_run(forward(twin)) == LLAMA_OPS and torch.equal(forward(twin)().logits, wanted)


def test_saving_tied_weights_and_loading_onto_a_meta_model(tmp_path):
    xpunorm.patch(model := build("gpt2"))
    model.save_pretrained(tmp_path)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert model.lm_head.weight is model.transformer.wte.weight
    with torch.device("meta"):
        empty = transformers.AutoModelForCausalLM.from_config(tiny_models.config("gpt2")).eval()
        assert len(xpunorm.patch(empty).replaced) == 5
    empty.load_state_dict(stock.state_dict(), assign=True)
    assert len(ops_run(forward(empty))) == 5
    torch.testing.assert_close(forward(empty)().logits, forward(stock)().logits)


def test_the_patch_survives_modes_and_the_loss_of_instance_forwards(llama):
    for switch in (llama.train, llama.eval):
        for module in switch().modules():
            vars(module).pop("forward", None)
        assert ops_run(forward(llama)) == LLAMA_OPS


def test_a_norm_with_a_hook_runs_unfused(llama):
    seen = []
    handle = llama.model.layers[0].post_attention_layernorm.register_forward_hook(lambda *call: seen.append(call))
    assert ops_run(forward(llama)) == ["norm", "norm", *LLAMA_OPS[2:]] and len(seen) == 1
    handle.remove()
    assert ops_run(forward(llama)) == LLAMA_OPS


def test_hidden_states_and_generation(llama):
    stock, options = build("llama"), {"max_new_tokens": 4, "do_sample": False}
    torch.testing.assert_close(*(model(tokens(), output_hidden_states=True).hidden_states for model in (llama, stock)))
    assert torch.equal(llama.generate(tokens(), **options), stock.generate(tokens(), **options))


@pytest.mark.parametrize("hooks_first", [False, True])
def test_accelerates_offloading_hooks(hooks_first):
    accelerate, model = pytest.importorskip("accelerate"), build("llama")
    wanted = forward(model)().logits
    steps = [xpunorm.patch, lambda model: accelerate.cpu_offload(model, torch.device("cpu"))]
    for step in steps[:: -1 if hooks_first else 1]:
        step(model)
    assert len(ops_run(forward(model))) == 5
    torch.testing.assert_close(forward(model)().logits, wanted)


def test_peft(llama):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        return peft.get_peft_model(
            model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, modules_to_save=["norm"])
        )

    ours, theirs = adapted(llama), adapted(build("llama"))
    assert len(ops_run(forward(ours))) == 5
    torch.testing.assert_close(logits_and_gradients(ours), logits_and_gradients(theirs), rtol=1e-4, atol=1e-5)


def test_gradient_checkpointing_still_recomputes(llama):
    wanted = logits_and_gradients(llama.train())
    llama.gradient_checkpointing_enable()
    assert ops_run(lambda: logits_and_gradients(llama)) == LLAMA_OPS + LLAMA_OPS[:4]
    torch.testing.assert_close(logits_and_gradients(llama), wanted)


@pytest.mark.parametrize("name", ["llama", "bert", "gemma3_text"])
def test_a_patched_model_compiles_with_no_graph_break(name):
    torch.compiler.reset()
    xpunorm.patch(model := build(name))
    model.config.use_cache = False  # torch 2.8 cannot trace transformers' own cache
    wanted, eager = logits_and_gradients(model), ops_run(forward(model))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert (
        ops_run(lambda: torch.testing.assert_close(logits_and_gradients(compiled), wanted, rtol=1e-4, atol=1e-5))
        == eager
    )


@pytest.mark.parametrize("how", ["nowhere", "patch", "use_backend", "environment"])
def test_compiled_inference_is_left_to_the_compiler_unless_a_backend_is_named(how, monkeypatch):
    torch.compiler.reset()
    xpunorm.patch(model := build("llama"), backend="torch" if how == "patch" else None)
    if how == "environment":
        monkeypatch.setenv("XPUNORM_BACKEND", "torch")
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.no_grad(), xpunorm.use_backend("torch") if how == "use_backend" else contextlib.nullcontext():
        eager = ops_run(forward(model))
        assert eager and ops_run(forward(compiled)) == ([] if how == "nowhere" else eager)
        torch.testing.assert_close(forward(compiled)().logits, forward(model)().logits)
