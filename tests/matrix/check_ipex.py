"""Beside the real IPEX 2.8. `make matrix` runs this in an environment that has it."""

import inspect

import intel_extension_for_pytorch as real
import pytest
import torch

import xpunorm
from xpunorm import ipex
from xpunorm._runtime import observe

CALLS = {
    "rms_norm": lambda x, r, w, b: (x, w, 1e-5),
    "fast_layer_norm": lambda x, r, w, b: (x, (256,), w, b, 1e-5),
    "add_rms_norm": lambda x, r, w, b: (r, x, w, None, 1e-5, True),
    "add_layer_norm": lambda x, r, w, b: (r, x, w, b, 1e-5, True),
}


@pytest.mark.parametrize("name", [*CALLS, "RMSNorm", "FastLayerNorm"])
def test_same_arguments(name):
    theirs = getattr(real.llm.functional if name in CALLS else real.llm.modules, name)
    ours, theirs = (
        [(p.name, p.default) for p in inspect.signature(f).parameters.values()] for f in (getattr(ipex, name), theirs)
    )
    assert ours == theirs


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_same_results(name, dtype):
    ours = [torch.randn(shape).to(dtype) for shape in ((2, 5, 256), (2, 5, 256), (256,), (256,))]
    theirs = [each.clone() for each in ours]
    got, wanted = getattr(ipex, name)(*CALLS[name](*ours)), getattr(real.llm.functional, name)(*CALLS[name](*theirs))
    assert got.dtype == wanted.dtype
    assert (got - wanted).abs().max() <= 2 * torch.finfo(dtype).eps * wanted.abs().max()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)  # the same sum is written back


@pytest.mark.parametrize("order", ["xpunorm, intel_extension_for_pytorch", "intel_extension_for_pytorch, xpunorm"])
def test_either_import_order(python, order):
    code = f"""
        import torch, {order}
        x, w = torch.randn(4, 64), torch.randn(64)
        theirs = intel_extension_for_pytorch.llm.functional.rms_norm(x, w, 1e-6)
        print(torch.allclose(torch.ops.xpunorm.rms_norm(x, [64], w, 1e-6, backend="sycl"), theirs, atol=1e-5))
    """
    assert python(code).endswith("True")


@torch.no_grad()
def test_a_model_passed_through_ipex_optimize():
    layers = (
        torch.nn.Linear(64, 64),
        xpunorm.nn.RMSNorm(64),
        torch.nn.Linear(64, 64),
        xpunorm.nn.LayerNorm(64),
        ipex.RMSNorm(64),
    )
    model, x = torch.nn.Sequential(*layers).eval(), torch.randn(4, 64)
    wanted, optimised = model(x), real.optimize(model)
    with observe.recording() as calls:
        torch.testing.assert_close(optimised(x), wanted, rtol=1e-4, atol=1e-4)
    assert [call.explanation.backend for call in calls] == ["sycl"] * 3
