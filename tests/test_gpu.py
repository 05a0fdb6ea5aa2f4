"""Streams, graph capture and large buffers, on whichever GPU is present."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import xpunorm
from xpunorm import testing
from xpunorm._backends.sycl.kernel_call import KernelCall
from xpunorm._runtime import cache, observe, selection
from xpunorm._tables import tuning


@pytest.fixture
def gpu(device):
    if device == "cpu":
        pytest.skip("needs a GPU")
    return getattr(torch, device)


def test_work_goes_to_the_current_stream(kernels, device, gpu):
    x, matrix = torch.zeros(64, 256, device=device), torch.randn(4096, 4096, device=device)
    xpunorm.rms_norm(x, (256,), backend=kernels)
    gpu.synchronize()
    with gpu.stream(stream := gpu.Stream()):
        for _ in range(20):
            matrix @ matrix
        out = xpunorm.rms_norm(x.fill_(2), (256,), backend=kernels)
    stream.synchronize()
    torch.testing.assert_close(out, torch.ones_like(x))


def test_a_thread_that_has_not_touched_the_gpu(kernels, device, gpu):
    x, out = torch.full((4, 256), 2.0, device=device), torch.zeros(4, 256, device=device)
    xpunorm.rms_norm(x, (256,), out=out, backend=kernels).zero_()
    thread = threading.Thread(target=lambda: xpunorm.rms_norm(x, (256,), out=out, backend=kernels))
    thread.start()
    thread.join()
    torch.testing.assert_close(out, torch.ones_like(x))


def test_a_fused_gemm_in_such_a_thread(kernels, device, gpu):
    x, weight = (torch.randn(shape, device=device, dtype=torch.bfloat16) for shape in ((256, 64), (64, 64)))
    call = partial(xpunorm.rms_norm_linear, x, None, weight, fuse=True, backend=kernels)
    wanted = call()
    call()  # frees its result, so that the thread need not allocate
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(call).result(), wanted)


def test_a_tensor_on_a_gpu_that_is_not_the_current_one(kernels, device, gpu):
    if gpu.device_count() < 2:
        pytest.skip("needs two GPUs")
    x = torch.randn(4, 256, device=f"{device}:1")
    torch.testing.assert_close(xpunorm.rms_norm(x, (256,), backend=kernels), F.rms_norm(x, (256,)))
    assert gpu.current_device() == 0


def test_graph_capture_of_forward_and_backward(kernels, device, gpu):
    graph_type = getattr(gpu, f"{device.upper()}Graph", None) or pytest.skip("this torch has no graphs here")
    with gpu.stream(gpu.Stream()):
        x, weight = (torch.randn(shape, device=device, requires_grad=True) for shape in ((33, 264), (264,)))

        def step(norm, **options):
            out = norm(x, (264,), weight, **options)
            return out.detach(), *torch.autograd.grad(out.sin().sum(), (x, weight))

        step(F.layer_norm)
        with gpu.graph(graph := graph_type(), stream=gpu.current_stream()):
            captured = step(xpunorm.layer_norm, memory_efficient=True, backend=kernels)
        x.detach().normal_()
        graph.replay()
        torch.testing.assert_close(captured, step(F.layer_norm), rtol=1e-4, atol=1e-4)


def test_a_new_row_count_compiles_nothing(kernels, device, gpu, monkeypatch):
    if kernels == "sycl":
        target, name = KernelCall, "image"
    else:
        target, name = pytest.importorskip("triton").runtime.JITFunction, "_do_compile"
    weight = torch.randn(64, device=device, requires_grad=True)
    for rows in (5, 1, 16, 1000, 70000):
        for x in (torch.randn(rows, 64, device=device), torch.randn(rows, 6, 64, device=device)[:, :4]):
            xpunorm.rms_norm(x, (64,), weight, backend=kernels).sum().backward()
        monkeypatch.setattr(target, name, lambda *_, **__: pytest.fail("compiled again"))


def test_more_than_2_to_the_31_elements(kernels, device, gpu):
    if gpu.mem_get_info()[0] < 24e9:
        pytest.skip("needs 24 GB")
    x = torch.empty(2**19 + 3, 4096, dtype=torch.bfloat16, device=device).normal_().requires_grad_()
    out = xpunorm.rms_norm(x, (4096,), backend=kernels)
    (grad,) = torch.autograd.grad(out, x, x.detach())
    tail = x[-3:].detach().requires_grad_()
    wanted = xpunorm.rms_norm(tail, (4096,), backend=kernels)
    assert torch.equal(out[-3:], wanted) and torch.equal(grad[-3:], torch.autograd.grad(wanted, tail, tail.detach())[0])
    del x, out, grad, tail, wanted
    gpu.empty_cache()


def test_each_shipped_fused_configuration_on_ragged_and_overflowing_rows(
    kernels, device, gpu, monkeypatch, fresh_plans
):
    backend = selection.BACKENDS[kernels]
    own = (backend.device_name(selection.indexed(device)), kernels)
    shipped = tuning.shipped_entries()
    entries = [entry for entry in shipped if entry.key[:2] == own and entry.fuse] or pytest.skip(
        "no table ships for it"
    )
    lookup = tuning.lookup
    for entry in entries:
        monkeypatch.setattr(
            tuning, "lookup", lambda key, *more, e=entry: e if key.op == e.key.op else lookup(key, *more)
        )
        cache.forget()
        options = {"fuse": True} | ({"return_residual": True} if entry.key.op == "linear_rms_norm" else {})
        shape, outputs = (min(entry.most_rows, 150), 1040), (min(entry.key.out_features, 1024) - 16,)
        for values in ("normal", "some_huge"):
            case = testing.Case(entry.key.op, shape, torch.bfloat16, {"norm_weight": None}, options, outputs=outputs)
            with observe.recording() as calls:
                testing.check(replace(case, values=values, grads="none"), kernels, device)
            assert not any("passed over" in call.explanation.reason for call in calls)
