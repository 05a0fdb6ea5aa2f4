"""The backend, in the real comfy-kitchen, and the node, in the ComfyUI that COMFYUI names."""

import os
import shutil
from pathlib import Path

import comfy_kitchen as kitchen
import pytest
import torch

import xpunorm
from xpunorm._integrations.kitchen import functions
from xpunorm._runtime import observe

B, H, T, D = 2, 3, 5, 32
ROPES = [name for name in functions() if "rope" in name]
LAYOUTS = {
    "cut from a QKV": (lambda heads: torch.randn(B, T, 2, heads, D)[:, :, 1].transpose(1, 2), (1, 1, T)),
    "heads first": (lambda heads: torch.randn(B, heads, T, D), (B, 1, T)),
    "tokens first": (lambda heads: torch.randn(B, T, heads, D), (1, T, 1)),
}


@pytest.fixture(scope="module", autouse=True)
def _registered():
    xpunorm.comfy.register()
    xpunorm.comfy.register()


def compare(name, *args, served=True, tolerance=1e-5, **options):
    """With the eager backend: the results, and the arguments as they are afterwards."""

    def outcome():
        copies = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype).copy_(t) for t in args]
        return getattr(kitchen, name)(*copies, **options), copies

    with observe.recording() as calls:
        ours = outcome()
    with kitchen.use_backend("eager"):
        torch.testing.assert_close(ours, outcome(), atol=tolerance, rtol=tolerance)
    assert {call.explanation.backend for call in calls} == ({"sycl"} if served else set())
    return ours[0], len(calls)


def test_it_serves_every_such_function_and_comes_first():
    public = {name for name in kitchen.__all__ if "rope" in name or "adaln" in name or name == "rms_gated_residual"}
    assert set(kitchen.list_backends()["xpunorm"]["capabilities"]) == public and len(public) == 19
    assert kitchen.registry._priority.count("xpunorm") == 1 and kitchen.registry._priority[-1] == "eager"


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.04)])
@pytest.mark.parametrize("shape", [(B, 1, D), (B, T, D), (D,)])
def test_adaln_and_the_gated_residual(shape, dtype, tolerance):
    x, residual, scale, shift, weight = (
        torch.randn(each, dtype=dtype) for each in ((B, T, D), (B, T, D), shape, shape, D)
    )
    for name in ("adaln", "rms_adaln"):
        compare(name, x, scale, shift, eps=0.1, tolerance=tolerance)
    compare("rms_gated_residual", x, weight, residual, scale, eps=0.1, tolerance=tolerance)
    compare("rms_gated_residual", x, weight, residual.float(), scale, tolerance=tolerance)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ROPES)
def test_rope_with_a_full_matrix_for_each_pair(name, layout):
    make, leading = LAYOUTS[layout]
    sides = [make(heads) for heads in ((H,) if "1" in name else (H, 1))]
    weights = list(torch.randn(len(sides), D)) if "rms" in name else []
    results, launches = compare(name, *sides, torch.randn(*leading, D // 2, 2, 2), *weights)
    assert launches == (len(sides) if layout == "heads first" else 1)
    first = results if len(sides) == 1 else results[0]
    assert name.endswith("_") or first.stride() == torch.empty_like(sides[0]).stride()  # as the op's fake says


@pytest.mark.parametrize("name", ["rms_rope_split_half", "rms_rope_split_half_"])
def test_a_partial_rotation_and_one_scale_for_both_in_bfloat16(name):
    q, k = torch.randn(2, B, T, H, D).bfloat16()
    compare(
        name, q, k, torch.randn(1, T, 1, 8, 2, 2), torch.randn(D).bfloat16(), rot_dim=16, epsilon=0.1, tolerance=0.06
    )


def test_what_it_declines_goes_to_the_next_backend():
    x = torch.randn(B, H, T, D)
    compare("apply_rope1", x, torch.randn(1, 1, T + 2, D // 2, 2, 2), served=False)
    compare("adaln", x[:1], x, x, served=False)


def test_the_node_loads_in_comfyui_and_compiles_a_model(python, tmp_path):
    root = os.environ.get("COMFYUI") or pytest.skip(
        "set COMFYUI to a checkout of ComfyUI, with its requirements installed"
    )
    (tmp_path / "custom_nodes").mkdir()
    shutil.copy(Path(__file__).parents[2] / "examples" / "xpunorm_nodes.py", tmp_path / "custom_nodes")
    code = f"""
        import asyncio, sys, torch
        sys.path.insert(0, {root!r})
        sys.argv = ["main.py", "--cpu", "--base-directory", {str(tmp_path)!r}]
        import comfy.options
        comfy.options.enable_args_parsing()
        import comfy.model_patcher, comfy.supported_models, comfy_kitchen, nodes
        from xpunorm._runtime import observe

        asyncio.run(nodes.init_external_custom_nodes())
        sizes = dict(in_channels=16, out_channels=16, patch_size=2, vec_in_dim=8, context_in_dim=8, hidden_size=64)
        sizes |= dict(num_heads=2, mlp_ratio=2.0)
        more = dict(depth=1, depth_single_blocks=1, axes_dim=[8, 12, 12], theta=10000, qkv_bias=True)
        config = comfy.supported_models.FluxSchnell(dict(image_model="flux", guidance_embed=False, **sizes, **more))
        config.set_inference_dtype(torch.float32, None)
        model = comfy.model_patcher.ModelPatcher(config.get_model({{}}), torch.device("cpu"), torch.device("cpu"))
        for each in model.model.parameters():
            torch.nn.init.normal_(each, std=0.2)
        node = nodes.NODE_CLASS_MAPPINGS["XpunormCompile"]()
        (compiled,) = getattr(node, node.FUNCTION)(model=model)
        inputs = dict(x=torch.randn(1, 16, 8, 8), t=torch.rand(1), c_crossattn=torch.randn(1, 4, 8))
        inputs["y"] = torch.randn(1, 8)
        with torch.inference_mode(), observe.recording() as calls:
            stock = model.model.apply_model(**inputs)
            before = len(calls)
            ours = compiled.model.apply_model(**inputs, transformer_options=dict(wrappers=compiled.wrappers))
        torch.testing.assert_close(ours, stock, atol=1e-3, rtol=1e-3)
        print(len(calls) > 2 * before, comfy_kitchen.list_backends()["xpunorm"]["available"])
    """
    assert python(code).endswith("True True")
