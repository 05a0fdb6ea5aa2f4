"""`generate` and `pipeline` on an optimised model, beside the stock one."""

import copy
import io
import pickle
import threading

import pytest
import tiny_models
import torch
from optimized import (
    SLIDING,
    VOCABULARY,
    assert_decodes_as_stock,
    assert_same_reply,
    cache_keyword,
    cache_of,
    pair,
    prompt,
    reply,
    reported_reply,
    stock_model,
)
from torch.utils.flop_counter import FlopCounterMode

import xpunorm
from xpunorm._integrations.graph import passes
from xpunorm._integrations.traced import kv_buffers, traces
from xpunorm._runtime import observe

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("sycl_cpu")


@pytest.fixture(scope="module")
def chat():
    """One model for many tests, as over a day of chat."""
    return pair()


def trace_count(model):
    return len(model._xpunorm.traces._traces)


def padded(rows, length):
    mask = (torch.arange(length) >= 2 * torch.arange(rows)[:, None]).long()
    return {"ids": prompt(rows, length) * mask, "attention_mask": mask}


def test_a_day_of_chat_needs_two_traces_and_changes_none_of_dynamos_settings(chat):
    settings = torch._dynamo.config.get_config_copy()
    with observe.recording() as calls:
        for length in (1, 9, 40, kv_buffers.GROWTH - 3, 3 * kv_buffers.GROWTH):
            assert_decodes_as_stock(*chat, prompt(length=length))
        for rows in range(2, 12):
            assert_decodes_as_stock(*chat, tokens=3, **padded(rows, 20 + rows))
        with torch.inference_mode():
            assert_decodes_as_stock(*chat, prompt())
    ran = {call.explanation.backend for call in calls if all(t.dtype != torch.float64 for t in call.tensors.values())}
    assert ran == {"sycl"} and trace_count(chat[1]) == 2 and torch._dynamo.config.get_config_copy() == settings


@pytest.mark.parametrize(
    "options",
    [{"do_sample": True, "top_p": 0.9, "num_return_sequences": 2}, {"num_beams": 3}, {"repetition_penalty": 1.5}],
    ids=lambda options: next(iter(options)),
)
def test_each_way_of_choosing_tokens(chat, options):
    assert_decodes_as_stock(*chat, **padded(2, 9), **options)


def test_guessing_ahead_which_crops_the_cache(chat):
    stock, model = chat
    ids = prompt().repeat(1, 2)
    assert torch.equal(reply(stock, ids, 12, assistant_model=model).sequences, reply(stock, ids, 12).sequences)
    assert torch.equal(reply(model, ids, 12, prompt_lookup_num_tokens=2).sequences, reply(stock, ids, 12).sequences)


def test_a_cache_that_is_passed_back_in(chat):
    turns = []
    for model in chat:
        first = reply(model, prompt())
        cache = cache_of(first)
        assert type(cache) is transformers.DynamicCache and cache.get_seq_length() == 16
        ids, kept = torch.cat([first.sequences, prompt(length=4)], 1), {cache_keyword(first): copy.deepcopy(cache)}
        second = reply(model, ids, **{cache_keyword(first): cache})
        turns.append((second, reply(model, first.sequences, **kept), [layer.keys for layer in cache.layers]))
    for stock, ours in list(zip(*turns, strict=True))[:2]:
        assert_same_reply(ours, stock)
    torch.testing.assert_close(turns[1][2], turns[0][2], atol=1e-4, rtol=1e-4)


def test_what_the_caller_keeps_is_never_overwritten(chat):
    first = reply(chat[1], prompt())
    kept = [*first.logits, cache_of(first).layers[0].keys[0, 1], cache_of(first).layers[1].values]
    copies = [each.clone() for each in kept]
    del first
    assert_decodes_as_stock(*chat, prompt(length=12))
    assert all(map(torch.equal, kept, copies))


def test_a_reply_after_one_that_overflowed_is_not_spoilt(chat):
    for layer in cache_of(reply(chat[1], prompt(length=30))).layers:
        layer.values.fill_(torch.nan)
    del layer
    assert_decodes_as_stock(*chat, prompt())


def test_the_cache_grows_with_the_reply_and_not_with_max_new_tokens(chat):
    for length in (9, 700):
        stop = [lambda ids, scores, length=length: torch.full((1,), ids.shape[1] > length + 4)]
        keys = cache_of(reply(chat[1], prompt(length=length), 32768, stopping_criteria=stop)).layers[0].keys
        assert 0 < (keys.untyped_storage().nbytes() - keys.nbytes) // keys[:, :, 0].nbytes <= kv_buffers.GROWTH


def test_a_loop_of_ones_own(chat):
    logits = []
    for model in chat:
        with torch.no_grad():
            out = model(prompt(), use_cache=True)
            for token in prompt(length=4).split(1, 1):
                out = model(token, **{cache_keyword(out): cache_of(out)})
        logits.append(out.logits)
    torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)
    with torch.no_grad():
        assert xpunorm.fusions(model, token, **{cache_keyword(out): cache_of(out)}).fused["qk_norm_rope"] == 2


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_sliding_windows_keep_only_their_window(attention):
    stock, model = pair("gemma3_text", **SLIDING, attn_implementation=attention)
    for length in (3, 2 * kv_buffers.GROWTH - 4, 3 * kv_buffers.GROWTH - 4):
        ours, _ = assert_decodes_as_stock(stock, model, **padded(2, length))
    assert trace_count(model) <= 2
    keys = cache_of(ours).layers[0].keys
    torch.testing.assert_close(keys, cache_of(reply(stock, **padded(2, length))).layers[0].keys, atol=1e-4, rtol=1e-4)
    assert keys.untyped_storage().nbytes() // keys[:, :, 0].nbytes <= 512


def test_a_pipeline_that_streams_from_another_thread():
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{at}": at for at in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0")
    pipeline, texts = transformers.pipeline("text-generation", stock_model(), tokenizer=tokenizer, device="cpu"), []
    for prepare in (lambda each: each, xpunorm.optimize):
        assert prepare(pipeline) is pipeline
        streamer = transformers.TextIteratorStreamer(tokenizer, timeout=300)
        options = {"streamer": streamer, "max_new_tokens": 8, "do_sample": False}
        with observe.recording() as calls:
            (thread := threading.Thread(target=pipeline, args=("w5 w9 w7",), kwargs=options)).start()
            texts.append("".join(streamer))
            thread.join()
    assert texts[0] == texts[1] and sum(bool(getattr(c.problem.spec, "rotary_dim", 0)) for c in calls) >= 14


def test_adapters_can_be_switched_merged_and_saved(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    stock = peft.get_peft_model(stock_model(), config)
    stock.add_adapter("other", config)
    model = xpunorm.optimize(copy.deepcopy(stock.eval()))
    model.enable_input_require_grads()  # as training with checkpointing leaves it
    for adapter in ("default", "other", "default"):
        stock.set_adapter(adapter), model.set_adapter(adapter)
        assert_decodes_as_stock(stock, model, prompt())
    with stock.disable_adapter(), model.disable_adapter():
        assert_decodes_as_stock(stock, model, prompt())
    for name, each in (("stock", stock), ("ours", model)):
        each.save_pretrained(tmp_path / name)
    assert len({(tmp_path / name / "adapter_model.safetensors").read_bytes() for name in ("stock", "ours")}) == 1
    assert_decodes_as_stock(stock.merge_and_unload(), model.merge_and_unload(), prompt())


def test_a_new_hook_runs_in_every_step_and_the_report_says_what_that_costs(chat):
    stock, model = chat
    assert_decodes_as_stock(stock, model, prompt())
    hooks = [each.model.layers[1].mlp.register_forward_hook(lambda _, args, out: 2 * out) for each in chat]
    ours, report = reported_reply(model, prompt())
    assert_same_reply(ours, reply(stock, prompt()))
    assert "has a hook" in report.breaks["Qwen3ForCausalLM"] and "has a hook" in report.replay and not report.skipped
    for hook in hooks:
        hook.remove()
    hidden = [reply(each, prompt(), output_hidden_states=True).hidden_states for each in chat]
    torch.testing.assert_close(*hidden, atol=1e-4, rtol=1e-4)
    assert_decodes_as_stock(stock, model, prompt())


def test_an_unusual_call_does_not_cost_the_later_ones_their_trace(chat):
    stock, model = chat
    with torch.no_grad():
        out = model(prompt(), use_cache=True)
        assert isinstance(model(prompt(length=1), return_dict=False, **{cache_keyword(out): cache_of(out)}), tuple)
    with FlopCounterMode(display=False):
        assert_same_reply(reply(model, prompt(), 3), reply(stock, prompt(), 3))
    assert_decodes_as_stock(stock, model, prompt())


def test_under_a_default_device():
    with torch.device("cpu"):
        assert_decodes_as_stock(*pair(num_hidden_layers=1), prompt())


def test_a_model_that_would_be_wrong_with_a_static_cache_keeps_its_own():
    stock = stock_model()

    class Counting(type(stock)):
        def forward(self, input_ids, attention_mask=None, **options):
            out = super().forward(input_ids, attention_mask=attention_mask, **options)
            out.logits = out.logits * attention_mask.shape[1] / 10
            return out

    stock.__class__ = Counting
    ours, report = reported_reply(xpunorm.optimize(copy.deepcopy(stock)), **padded(2, 9))
    assert_same_reply(ours, reply(stock, **padded(2, 9)))
    assert "it gave other logits" in report.breaks["Counting"]


def test_past_the_most_traces_it_runs_patched(monkeypatch):
    monkeypatch.setattr(traces, "MOST_TRACES", 1)
    stock, model = pair(num_hidden_layers=1)
    assert_decodes_as_stock(stock, model, prompt())
    ours, report = reported_reply(model, prompt(2))
    assert_same_reply(ours, reply(stock, prompt(2)))
    assert "times already" in report.breaks["Qwen3ForCausalLM"] and not report.skipped
    assert_decodes_as_stock(stock, model, prompt())


@pytest.mark.parametrize("family", ["qwen3_next", "mamba2", "gpt2", "t5"])
def test_other_kinds_of_model_have_no_stock_norm(family):
    stock = tiny_models.build(family)
    ours, report = reported_reply(xpunorm.optimize(copy.deepcopy(stock)), prompt())
    assert_same_reply(ours, reply(stock, prompt()))
    assert report.fused and not report.skipped


def test_whispers_encoder_and_decoder():
    sizes = {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads")}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = transformers.WhisperConfig(
        vocab_size=VOCABULARY, d_model=32, max_source_positions=16, begin_suppress_tokens=None, **sizes, **tokens
    )
    stock, sound = transformers.WhisperForConditionalGeneration(config).eval(), torch.randn(1, 80, 32)
    model = xpunorm.optimize(copy.deepcopy(stock))
    assert torch.equal(*(each.generate(sound, max_new_tokens=4) for each in (model, stock)))
    report = xpunorm.fusions(model.generate, sound, max_new_tokens=4, min_new_tokens=4)
    assert report.fused == {"layer_norm": 5 + 4 * 7} and not report.skipped


def test_copies_pickles_and_checkpoints_are_unaffected_and_unoptimize_undoes_it(tmp_path):
    stock, model = pair(num_hidden_layers=1)
    assert_decodes_as_stock(stock, model, prompt())
    for name, each in (("stock", stock), ("ours", model)):
        each.save_pretrained(tmp_path / name)
    for file in ("model.safetensors", "config.json"):
        assert (tmp_path / "ours" / file).read_bytes() == (tmp_path / "stock" / file).read_bytes()
    torch.save(model, file := io.BytesIO())
    copies = [copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    xpunorm.unoptimize(model)
    assert b"xpunorm" not in pickle.dumps(model)
    with observe.recording() as calls:
        assert torch.equal(reply(model, prompt()).logits[-1], reply(stock, prompt()).logits[-1]) and not calls
    for each in copies:
        assert_decodes_as_stock(stock, each, prompt())


def test_replay_true_raises_where_it_cannot_be_had_and_changes_nothing():
    model = stock_model()
    with pytest.raises(RuntimeError, match=r"replay=True.*no graphs on cpu"):
        xpunorm.optimize(model, replay=True)
    assert b"xpunorm" not in pickle.dumps(model)


def test_no_other_thread_runs_a_model_while_one_is_traced(monkeypatch):
    """torch tells every thread that it is compiling, and transformers' own code would then take other branches."""
    (_, traced), (_, other), seen = pair(num_hidden_layers=1), pair(num_hidden_layers=1), []
    other.model.layers[0].register_forward_hook(lambda *_: seen.append(torch.compiler.is_compiling()))
    thread, rewrite = threading.Thread(target=reply, args=(other, prompt(), 2)), passes.rewrite

    def rewrite_beside_the_thread(module):
        thread.start()
        thread.join(1)
        return rewrite(module)

    monkeypatch.setattr(passes, "rewrite", rewrite_beside_the_thread)
    reply(traced, prompt(), 3)
    thread.join()
    assert seen == [False, False]
