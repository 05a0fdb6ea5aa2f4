"""What is kept, what is allocated, and that no kernel leaves its buffers."""

import gc
import math
import weakref

import pytest
import torch

import xpunorm
from xpunorm._bench import overheads
from xpunorm._runtime import observe
from xpunorm.testing._memory import Canaries, allocating_from


def keeps_input(weight, bias, backend, **options):
    x = torch.randn(4, 8, device=weight.device, dtype=weight.dtype, requires_grad=True) * 2
    alive = weakref.ref(x.untyped_storage())
    out = xpunorm.layer_norm(x, (8,), weight, bias, backend=backend, **options)
    del x
    gc.collect()  # Triton's interpreter leaves its arguments in reference cycles
    return out.grad_fn is not None and alive() is not None


@pytest.mark.parametrize(
    ("weight", "bias", "kept"),
    [(1.0, 3.9, False), (-0.01, 0.0, False), (0.0, 0.0, True), (1e-5, 0.0, True), (1.0, 4.1, True), (4e4, 0.0, True)],
)
def test_memory_efficient_frees_the_input_only_where_that_is_safe(backend, device, weight, bias, kept):
    weights, biases = torch.ones(8, device=device).half(), torch.zeros(8, device=device).half()
    weights[3], biases[3] = weight, bias
    assert keeps_input(weights, biases, backend, memory_efficient=True) == kept
    assert keeps_input(weights, biases, backend)


def test_memory_efficient_saves_one_activation_per_norm(backend, device):
    usual, efficient = (
        overheads.saved_activations(torch.device(device), backend, flag, layers=2) for flag in (False, True)
    )
    assert usual - efficient == pytest.approx(1, abs=0.01)


def test_rms_norm_linear_does_not_keep_the_normalised_input(backend, device):
    x, saved = torch.randn(32, 16, device=device, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.shape), lambda _: None):
        xpunorm.nn.RMSNormLinear(16, 8, device=device, backend=backend)(x)
    assert sorted(saved) == [(8, 16), (16,), (32, 16)]


def allocations(run):
    made = []

    def allocate(shape, **options):
        made.append((math.prod(shape), options["dtype"]))
        return torch.empty(shape, **options)

    with observe.watching(lambda call: allocate):
        run()
    return made


def test_views_are_read_in_place_and_nothing_is_widened(kernels, device):
    qkv = torch.randn(2, 400, 3, 4, 64, device=device, dtype=torch.bfloat16, requires_grad=True)
    q, k, grad = (qkv[:, :, at].transpose(1, 2) for at in range(3))
    weight = torch.randn(64, device=device, requires_grad=True)

    def run():
        outs = xpunorm.add_layer_norm(q, k, weight, backend=kernels)
        torch.autograd.grad(outs, (q, weight), (grad.detach(), grad.detach()))

    large = [each for each in allocations(run) if each[0] >= q.numel() // 2]
    assert large == [(q.numel(), torch.bfloat16)] * 3  # out, residual_out and the input's gradient


def test_canaries_notice_a_stray_write(kernels, device):
    with pytest.raises(AssertionError, match="outside a buffer"), allocating_from(Canaries()):
        xpunorm.rms_norm(torch.ones(4, device=device), (4,), backend=kernels).as_strided((5,), (1,)).zero_()


def test_a_guard_page_notices_a_stray_read(sycl_cpu, python):
    code = """
        import torch
        from xpunorm.testing._memory import GuardPages
        print(GuardPages(end=True)((4,), dtype=torch.float32, device="cpu").as_strided((5,), (1,)).sum())
    """
    with pytest.raises(AssertionError, match="status -11"):
        python(code)


def kept_bytes(run, parameters):
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        run()
    return sum(kept[at].nbytes() for at in kept.keys() - {each.data_ptr() for each in parameters})


@pytest.mark.parametrize("quantised", [False, True])
def test_a_gate_keeps_only_the_sum_and_its_two_products(backend, device, quantised):
    x, r = (torch.randn(32, 16, device=device, requires_grad=True) for _ in range(2))
    weights = parts = [torch.randn(48, 16, device=device) for _ in range(2)]
    if quantised:
        weights = [xpunorm.QuantizedWeight(each.to(torch.int8), each[:, :1].clone()) for each in weights]
        parts = [part for each in weights for part in each[:2]]
    kept = kept_bytes(lambda: xpunorm.add_rms_norm_linear(x, r, None, weights, glu="silu", backend=backend), parts)
    assert kept == x.nbytes + 2 * 32 * 48 * 4
