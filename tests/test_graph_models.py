"""Whole models under `backend="xpunorm"`: what is fused in each family, and that it agrees with the stock model."""

import copy
from pathlib import Path

import pytest
import torch
import whole_models
from compiled import assert_agree, compiled, error, fresh_dynamo, output_and_gradients  # noqa: F401
from torch.fx import GraphModule
from torch.nn.attention import SDPBackend, sdpa_kernel

import xpunorm
from xpunorm._bench import hub, model_tasks
from xpunorm._integrations.graph import nodes
from xpunorm._integrations.graph.backends import xpunorm as backend
from xpunorm._runtime import observe

F32, BF16, F16 = DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_DECODER = {"rms_norm_linear": 1, "add_rms_norm_linear": 3, "qk_norm_rope": 2, "add_rms_norm": 1}
_EXPERTS = {"rms_norm_linear": 1, "add_rms_norm_linear": 1, "qk_norm_rope": 2, "add_rms_norm": 3, "glu": 2}
_ENCODER = {"layer_norm": 1, "add_layer_norm": 4}
# The dtype that a plain `make test` takes, and the calls that two layers make when training.
FAMILIES = {
    "llama": (F16, _DECODER),
    "qwen3": (BF16, _DECODER),
    "qwen3_moe": (BF16, _EXPERTS),
    "gemma3_text": (BF16, {"rms_norm": 5, "rms_norm_linear": 4, "qk_norm_rope": 2}),
    "olmo2": (F32, {"rms_norm": 5, "qk_norm_rope": 2, "glu": 2}),
    "phi3": (F32, _DECODER | {"glu": 2}),
    "gpt_oss": (F32, _EXPERTS),
    "bert": (F32, _ENCODER),
    "dinov2": (F32, _ENCODER),
    "flux": (BF16, {"qk_norm_rope": 6, "add_layer_norm": 7, "layer_norm": 4, "scaled_add": 3}),
    "sd3": (F32, {"rms_norm": 10, "add_layer_norm": 6, "layer_norm": 3, "scaled_add": 1}),
    "wan": (BF16, {"add_layer_norm": 6, "rms_norm": 4, "qk_norm_rope": 2, "layer_norm": 1}),
    "qwen_image": (F32, {"add_layer_norm": 6, "qk_norm_rope": 4, "layer_norm": 2, "rms_norm_linear": 1}),
    "ltx": (F32, {"rms_norm": 5, "add_rms_norm": 3, "qk_norm_rope": 2, "scaled_add": 2, "add_layer_norm": 1}),
}
_PARTS_OF_A_NORM_OR_A_ROTATION = {"rsqrt", "layer_norm", "rms_norm", "neg", "view_as_complex", "assigned"}


def pytest_generate_tests(metafunc):
    if "family" in metafunc.fixturenames:
        everything = metafunc.config.getoption("--every-model")
        cases = [(name, dtype) for name in FAMILIES for dtype in (DTYPES if everything else FAMILIES[name][:1])]
        metafunc.parametrize(("family", "dtype"), cases, ids=str)
    if "other_family" in metafunc.fixturenames:
        others = [name for name in (*whole_models.TRANSFORMERS, *whole_models.DIFFUSERS) if name not in FAMILIES]
        metafunc.parametrize("other_family", others if metafunc.config.getoption("--every-model") else ["mamba2"])


def compile_and_keep(model):
    """The compiled model, and the list that its rewritten graphs go to."""
    graphs: list[GraphModule] = []
    return torch.compile(model, backend=lambda graph, inputs: graphs.append(graph) or backend(graph, inputs)), graphs


def _devices():
    return [
        (name, device)
        for name, device in xpunorm.testing.pairs()
        if name != "torch" and (name, device) != ("triton", "cpu")
    ]


@pytest.mark.parametrize(("name", "place"), _devices())
# Not cuDNN's attention: in torch 2.11, its backward gives the stock Flux NaN gradients.
@sdpa_kernel([each for each in SDPBackend.__members__.values() if each.name not in ("CUDNN_ATTENTION", "ERROR")])
def test_a_family_is_fused_and_agrees_with_stock(family, dtype, name, place):
    model, inputs = whole_models.build(family, dtype, place)
    before = copy.deepcopy(model.state_dict())
    fast, graphs = compile_and_keep(model)
    with xpunorm.use_backend(name):
        ours = output_and_gradients(model, inputs, fast)
        with observe.recording() as calls:
            output_and_gradients(model, inputs, fast)
    assert {call.explanation.backend for call in calls} == {name}
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)

    made = [node.target.__name__ for graph in graphs for node in graph.graph.nodes if nodes.is_ours(node)]
    if dtype != F16 or family not in ("flux", "qwen_image"):  # which then clip the sum at the end of each block
        assert {each: made.count(each) for each in made} == FAMILIES[family][1]
    assert not {nodes.kind(node) for graph in graphs for node in graph.graph.nodes} & _PARTS_OF_A_NORM_OR_A_ROTATION

    stock = output_and_gradients(model, inputs)
    if dtype == F32:
        assert_agree(ours, stock)
        return
    widened = {key: each.float() if getattr(each, "dtype", None) == dtype else each for key, each in inputs.items()}
    exact = output_and_gradients(model.float(), widened)
    for result, stocks, reference in zip(ours, stock, exact, strict=True):
        assert result.dtype == stocks.dtype and error(result, reference) < 1.5 * error(stocks, reference)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("wan", {"add_layer_norm": 9, "rms_norm": 6, "qk_norm_rope": 3, "layer_norm": 1}),
        ("flux", {"layer_norm": 4, "qk_norm_rope": 4, "scaled_add": 3, "add_layer_norm": 3}),
    ],
)
def test_real_sizes_are_fused_as_small_ones_are(name, expected):
    """Only then has a probe any sizes to cut down."""
    source = hub.find(str(Path(__file__).parent.parent / "benchmarks" / "models" / name))
    model = hub.load(source, BF16, torch.device("meta"), random_weights=True)
    with torch.no_grad():
        assert xpunorm.fusions(model, **model_tasks._inputs(model, source, 1, None))[:2] == (expected, {})


def test_a_family_that_no_rule_was_written_for_agrees_too(other_family):
    model, inputs = whole_models.build(other_family)
    with xpunorm.use_backend("torch"):
        report = xpunorm.fusions(model, **inputs)
        assert_agree(output_and_gradients(model, inputs, compiled(model)), output_and_gradients(model, inputs))
    assert report.fused and all("a row's length" in why for why in report.skipped.values())
