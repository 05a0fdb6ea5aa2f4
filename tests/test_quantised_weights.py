"""torchao's tensors and other subclasses as weights, and what a gate keeps."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing._internal.two_tensor import TwoTensor

import xpunorm as X
from xpunorm._runtime import observe

quantization = pytest.importorskip("torchao.quantization")
CONFIGS = {
    "int8": lambda: quantization.Int8WeightOnlyConfig(version=2),
    "int8 in groups": lambda: quantization.Int8WeightOnlyConfig(granularity=quantization.PerGroup(32), version=2),
    "fp8": quantization.Float8WeightOnlyConfig,
}


def quantised(config, device, n=48, k=128):
    layer = torch.nn.Linear(k, n, device=device)
    quantization.quantize_(layer, config)
    return layer.requires_grad_(False)


def launched(run):
    with observe.recording() as calls:
        return run(), calls


@pytest.mark.parametrize("name", CONFIGS)
def test_a_fused_call_reads_torchaos_own_memory(kernels, device, name):
    layer, x, w = quantised(CONFIGS[name](), device), torch.randn(3, 128, device=device), torch.rand(128, device=device)
    out, (call,) = launched(lambda: X.rms_norm_linear(x, w, layer.weight, layer.bias, fuse=True, backend=kernels))
    torch.testing.assert_close(out, layer(F.rms_norm(x, (128,), w)), atol=1e-4, rtol=1e-4)
    assert call.tensors["weight0"].data_ptr() == layer.weight.qdata.data_ptr()
    assert not any("Copy" in type(action).__name__ for action in call.program.actions)


def test_many_rows_and_gradients_go_through_torchaos_linear(backend, device):
    gate, up = (quantised(CONFIGS["int8"](), device) for _ in range(2))
    given = [torch.randn(shape, device=device, requires_grad=True) for shape in ((40, 128), (40, 128), (128,))]
    x, r, w = given
    (out, total), calls = launched(
        lambda: X.add_rms_norm_linear(
            *given, [gate.weight, up.weight], [gate.bias, up.bias], glu="silu", backend=backend
        )
    )
    normalised = F.rms_norm(x + r, (128,), w)
    wanted = F.silu(gate(normalised)) * up(normalised)
    assert not any("weight0" in call.tensors for call in calls)
    torch.testing.assert_close((out, total), (wanted, x + r), atol=1e-4, rtol=1e-4)
    grads = [torch.autograd.grad(each.sin().sum(), given) for each in (out, wanted)]
    torch.testing.assert_close(*grads, atol=1e-3, rtol=1e-3)


def xpu_int4(device, n=24, k=256, group=64):
    """torchao can quantise to this format, and multiply by it, only on an XPU. So this gives its formula too."""
    from torchao.quantization import Int4PlainInt32Tensor

    codes = torch.randint(0, 16, (n, k), dtype=torch.uint8)
    scale, zero = torch.rand(k // group, n).bfloat16() / 64, torch.randint(0, 16, (k // group, n), dtype=torch.int8)
    words = (codes[:, 0::2] | codes[:, 1::2] << 4).view(torch.int32)
    dense = (codes.view(n, -1, group).float() - zero.T[..., None]) * scale.T[..., None].float()
    parts = (each.to(device) for each in (words, scale, zero))
    return Int4PlainInt32Tensor(*parts, [1, group], torch.Size((n, k))), dense.flatten(1).to(device)


@pytest.mark.parametrize("fuse", [True, None])
def test_torchaos_xpu_format_against_its_formula(kernels, device, fuse):
    weight, dense = xpu_int4(device)
    x = torch.randn(2, 256, device=device, dtype=torch.bfloat16, requires_grad=True)
    out, wanted = (
        X.rms_norm_linear(x, None, weight, fuse=fuse, backend=kernels),
        F.rms_norm(x.float(), (256,)) @ dense.T,
    )
    got, exact = ((each.float(), *torch.autograd.grad(each.sum(), x)) for each in (out, wanted))
    torch.testing.assert_close(got, exact, atol=2e-2, rtol=2e-2)


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {})) * 2 if function is F.linear else function(*args, **(kwargs or {}))


def test_any_other_subclass_runs_its_own_linear(backend, device):
    x, m = torch.randn(2, 16, device=device), torch.randn(8, 16, device=device)
    out = X.rms_norm_linear(x, None, m.as_subclass(Doubling), backend=backend)
    torch.testing.assert_close(out, 2 * F.rms_norm(x, (16,)) @ m.T)


def test_a_subclass_that_only_wraps_its_tensors_can_be_fused(kernels, device):
    x, m = torch.randn(2, 16, device=device), torch.randn(8, 16, device=device)
    out = X.rms_norm_linear(x, None, TwoTensor(m, 2 * m), fuse=True, backend=kernels)
    wanted = F.rms_norm(x, (16,)) @ m.T
    torch.testing.assert_close((out.a, out.b), (wanted, 2 * wanted), atol=1e-4, rtol=1e-4)


def test_a_weight_that_scales_its_input_is_not_taken_apart():
    layer, x = quantised(CONFIGS["int8"](), "cpu"), torch.randn(2, 128)
    layer.weight.act_pre_scale = torch.rand(128)
    torch.testing.assert_close(X.rms_norm_linear(x, None, layer.weight), F.linear(F.rms_norm(x, (128,)), layer.weight))
    with pytest.raises(RuntimeError, match=r"fuse=True.*Int8Tensor"):
        X.rms_norm_linear(x, None, layer.weight, fuse=True)


@pytest.mark.parametrize("fuse", [True, None])
def test_a_call_with_torchaos_weights_compiles_whole(kernels, device, fuse):
    layer, x = quantised(CONFIGS["int8"](), device), torch.randn(2, 128, device=device)

    def run(x):
        return X.add_rms_norm_linear(x, x, None, layer.weight, fuse=fuse, backend=kernels)

    torch._dynamo.reset()
    torch.testing.assert_close(torch.compile(run, backend="aot_eager", fullgraph=True)(x), run(x))


@pytest.mark.parametrize("compiler", ["aot_eager", "xpunorm_inductor"])
def test_a_traced_call_takes_torchaos_weight_apart_only_where_it_will_fuse(
    sycl_cpu, fresh_plans, monkeypatch, compiler
):
    """The CPU stands in for Intel's Triton, whose rule fuses one row. With more, our op would dequantise it all."""
    monkeypatch.setattr(type(X._runtime.selection.SYCL), "fuses_by_rule", lambda self, task, device: task.m == 1)
    layer = quantised(CONFIGS["int8"](), "cpu")

    def run(x):
        if compiler == "aot_eager":
            return X.rms_norm_linear(x, None, layer.weight, layer.bias)
        return layer(F.rms_norm(x, (128,)))

    torch._dynamo.reset()
    fast = torch.compile(run, backend=compiler, fullgraph=True)
    for rows in (1, 2, 4):
        fast(x := torch.randn(rows, 128))
        out, (call,) = launched(partial(fast, x))
        torch.testing.assert_close(out, layer(F.rms_norm(x, (128,))), atol=1e-4, rtol=1e-4)
        assert ("weight0" in call.tensors) == (rows == 1) and call.program.fused == (rows == 1)


@pytest.mark.parametrize(("rows", "trains", "count"), [(1, False, 1), (40, False, 0), (1, True, 0)])
def test_a_compiled_linear_is_ours_only_where_it_may_be_faster(sycl_cpu, rows, trains, count):
    layer, x = quantised(CONFIGS["int8"](), "cpu"), torch.randn(rows, 128, requires_grad=trains)
    down, up = torch.randn(4, 128), torch.randn(48, 4)

    def adapted(x):
        return layer(x) + F.linear(F.linear(x, down), up)

    torch._dynamo.reset()
    assert X.fusions(adapted, x).fused.get("linear", 0) == count
    out, calls = launched(partial(torch.compile(adapted, backend="xpunorm"), x))
    torch.testing.assert_close(out, adapted(x), atol=1e-4, rtol=1e-4)
    assert sum(call.program.fused for call in calls) == count


def test_torchao_is_not_imported(python):
    code = """
        import sys, torch, xpunorm
        weight = xpunorm.QuantizedWeight(torch.ones(4, 8, dtype=torch.int8), torch.ones(4, 1))
        print(xpunorm.rms_norm_linear(torch.ones(8), None, weight).tolist(), "torchao" in sys.modules)
    """
    assert python(code).endswith("] False")
