"""A rewrite must not cost memory or work that the model did not spend."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from compiled import fresh_dynamo, tensors_in  # noqa: F401
from torch.utils._python_dispatch import TorchDispatchMode

import xpunorm
from xpunorm._integrations.graph import backends

D = 128


class Spending(TorchDispatchMode):
    """Counts the bytes of the tensors that are made under it, and the casts of matrices."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak, self.casts = weakref.WeakSet(), 0, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        given = {each.untyped_storage() for each in tensors_in(args)}
        self.alive.update({each.untyped_storage() for each in tensors_in(result)} - given)
        self.peak = max(self.peak, sum(each.nbytes() for each in self.alive))
        self.casts += function is torch.ops.aten._to_copy.default and result.shape[-2:] in ((D, D), (2 * D, D))
        return result


def rewritten(function, *arguments):
    """The graph that the backend runs for this call, and its inputs."""
    found = []

    def keeping(module, inputs):
        found.extend((module, inputs))
        return backends.xpunorm(module, inputs)

    torch.compile(function, backend=keeping, fullgraph=True)(*arguments)
    return found


def spent(function, arguments, calls=1):
    with Spending() as spending:
        for _ in range(calls):
            function(*arguments)
    return spending


def upcasting_twice(x, weights):
    for weight in (*weights, *weights):
        x = F.linear(x, weight.float()).tanh()
    return x


def scaled_logits(x, weights):
    logits = F.linear(x.repeat(64, 1), torch.cat(weights).float())
    logits /= 0.7
    logits += 1
    return logits


def summed_in_place(x, weights):
    logits, noise = (F.linear(x.repeat(64, 1), torch.cat(weights).float()) for _ in range(2))
    return logits.mul_(0.7).add_(noise)


@pytest.mark.parametrize("function", [upcasting_twice, scaled_logits, summed_in_place])
def test_peak_memory_does_not_rise(function):
    arguments = torch.randn(8, D), [*torch.randn(12, D, D).bfloat16()]
    module, inputs = rewritten(function, *arguments)
    assert 0 < spent(module.forward, inputs).peak <= spent(function, arguments).peak


class Gated(torch.nn.Module):
    def __init__(self, in_one):
        super().__init__()
        self.norm = torch.nn.RMSNorm(D)
        self.linears = torch.nn.ModuleList(torch.nn.Linear(D, each) for each in ([2 * D] if in_one else [D, D]))

    def forward(self, x):
        normalised = self.norm(x)
        gate, up = (
            self.linears[0](normalised).chunk(2, -1)
            if len(self.linears) == 1
            else (each(normalised) for each in self.linears)
        )
        return F.silu(gate) * up


@pytest.mark.parametrize("in_one", [False, True])
@pytest.mark.parametrize("trains", [False, True])
def test_autocast_casts_a_weight_once_for_all_calls(trains, in_one):
    model, x = Gated(in_one), torch.randn(2, D)
    with torch.set_grad_enabled(trains), xpunorm.use_backend("torch"):
        with torch.autocast("cpu", torch.bfloat16):
            assert "rms_norm_linear" in xpunorm.fusions(model, x).fused
            module, inputs = rewritten(model, x)
        with torch.autocast("cpu", torch.bfloat16):
            assert spent(module.forward, inputs, calls=3).casts == len(model.linears)


@pytest.mark.parametrize(("keys", "values", "shares"), [(256, 256, True), (512, 512, False), (192, 128, False)])
def test_heads_are_shared_only_at_widths_that_the_fast_kernels_take(keys, values, shares):
    def function(q, k, v):
        return F.scaled_dot_product_attention(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1))

    module, _ = rewritten(
        function, torch.randn(1, 4, 3, keys), torch.randn(1, 2, 3, keys), torch.randn(1, 2, 3, values)
    )
    assert any(node.kwargs.get("enable_gqa") for node in module.graph.nodes) == shares


@pytest.mark.parametrize("compiler", [backends.xpunorm, backends.xpunorm_inductor])
def test_attention_on_a_gpu_follows_the_kernels_that_are_allowed(compiler):
    if not torch.cuda.is_available():
        pytest.skip("needs CUDA or ROCm")

    def function(q, k):
        return F.scaled_dot_product_attention(q, k.repeat_interleave(2, 1), k.repeat_interleave(2, 1))

    inputs = [torch.randn(1, heads, 8, 64, device="cuda").bfloat16() for heads in (4, 2)]
    torch.testing.assert_close((fast := torch.compile(function, backend=compiler))(*inputs), function(*inputs))
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.EFFICIENT_ATTENTION):
        torch.testing.assert_close(fast(*inputs), function(*inputs), atol=0.02, rtol=0.02)
