"""No kernel trusts memory that is not what was planned for: the result is torch's, or a RuntimeError."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from odd_tensors import freed, negated, shrunk, zero

import xpunorm as X
from xpunorm._runtime import cache, observe
from xpunorm.testing._routes import tracing

pytestmark = pytest.mark.usefixtures("each_executor")

KERNELS = ("sycl", "triton")  # without `fuse=True`, a plain linear on a CPU would launch neither
CALLS = {
    "rms_norm": lambda x, r, w, b, m, **o: X.rms_norm(x, x.shape[-1:], w, bias=b, **o),
    "layer_norm": lambda x, r, w, b, m, **o: X.layer_norm(x, x.shape[-1:], w, b, **o),
    "add_rms_norm": lambda x, r, w, b, m, **o: X.add_rms_norm(x, r, w, input_bias=b, **o),
    "add_layer_norm": lambda x, r, w, b, m, **o: X.add_layer_norm(x, r, w, b, **o),
    "gated_rms_norm": lambda x, r, w, b, m, **o: X.gated_rms_norm(x, r, w, **o),
    "rms_norm_quant": lambda x, r, w, b, m, **o: X.rms_norm_quant(x, w, dtype=torch.int8, residual=r, **o),
    "layer_norm_quant": lambda x, r, w, b, m, **o: X.layer_norm_quant(x, w, b, dtype=torch.int8, **o)[:3],
    "qk_norm_rope": lambda x, r, w, b, m, **o: X.qk_norm_rope(x, None, r, b, w, **o)[0],
    "glu": lambda x, r, w, b, m, **o: X.glu(r, x, **o),
    "scaled_add": lambda x, r, w, b, m, **o: X.scaled_add(x, r, w, input_bias=b, **o),
    "linear": lambda x, r, w, b, m, **o: X.linear(x, m, b, **{"fuse": o.get("backend") in KERNELS} | o),
    "rms_norm_linear": lambda x, r, w, b, m, **o: X.rms_norm_linear(x, w, m, b, **o),
    "add_rms_norm_linear": lambda x, r, w, b, m, **o: X.add_rms_norm_linear(x, r, w, m, b, **o),
    "linear_rms_norm": lambda x, r, w, b, m, **o: X.linear_rms_norm(x, m, w, b, residual=r, **o),
}
UNUSED = {
    "rms_norm": "rm",
    "layer_norm": "rm",
    "gated_rms_norm": "bm",
    "rms_norm_quant": "bm",
    "layer_norm_quant": "rm",
}
UNUSED |= {"add_rms_norm": "m", "add_layer_norm": "m", "rms_norm_linear": "r", "linear_rms_norm": ""}
UNUSED |= {"qk_norm_rope": "m", "glu": "wbm", "add_rms_norm_linear": "", "scaled_add": "m", "linear": "rw"}
TRAINED = [name for name in CALLS if "quant" not in name]
WEIGHTED = [name for name in CALLS if "w" not in UNUSED[name]]


def operands(device, grad=False, width=16):
    shapes = {"x": (4, width), "r": (4, width), "w": (width,), "b": (width,), "m": (width, width)}
    return {name: torch.randn(shape, device=device).requires_grad_(grad) for name, shape in shapes.items()}


def first(result):
    return result[0] if isinstance(result, tuple) else result


def assert_refused(function, message):
    with observe.recording() as launches, pytest.raises(RuntimeError, match=message):
        function()
    assert not launches


def test_every_public_function_is_here():
    assert CALLS.keys() == set(X.functional.__all__) - {"Quantized", "QuantizedWeight"}


def test_a_gradient_that_is_a_zero_tensor(backend, device):
    x = torch.randn(4, 64, device=device, requires_grad=True)
    X.rms_norm(x, (64,), backend=backend).sgn().sum().backward()
    assert torch.equal(x.grad, torch.zeros_like(x))


def test_a_lazily_negated_input(backend, device):
    x = torch.randn(4, 1, dtype=torch.complex64, device=device).conj().imag
    torch.testing.assert_close(X.rms_norm(x, (1,), backend=backend), F.rms_norm(x, (1,)))


def test_a_lazily_negated_destination_is_refused(backend, device):
    x, residual = torch.randn(2, 4, 8, device=device)
    X.add_rms_norm(x, residual, inplace=True, backend=backend)
    assert_refused(lambda: X.add_rms_norm(x, negated(residual), inplace=True, backend=backend), "lazily negated")
    assert_refused(lambda: X.rms_norm(x, (8,), out=zero(x), backend=backend), "lazily negated or zero")


@pytest.mark.parametrize("name", WEIGHTED)
def test_a_weight_that_is_freed_before_the_forward(kernels, device, name):
    given = operands(device)
    CALLS[name](**given, backend=kernels)
    given["w"].untyped_storage().resize_(0)
    assert_refused(lambda: CALLS[name](**given, backend=kernels), "(weight|input_scale) has shape .* storage holds 0")


def test_a_freed_weight_is_not_cast_under_autocast():
    given = operands("cpu")
    with torch.autocast("cpu", torch.bfloat16):
        assert_refused(lambda: X.rms_norm_linear(given["x"], None, freed(given["m"])), "storage holds 0")
        parameter = freed(torch.nn.Parameter(operands("cpu")["m"]))  # whose cast is left to autocast
        assert_refused(lambda: X.rms_norm_linear(given["x"], None, parameter), "storage holds 0")


CHANGES = {
    "freed": (lambda tensor: tensor.untyped_storage().resize_(0), "storage holds 0"),
    "swapped": (lambda tensor: setattr(tensor, "data", tensor.new_ones(8)), "must have shape|must broadcast"),
}


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", [name for name in TRAINED if name in WEIGHTED])
def test_a_weight_that_changes_before_the_backward(kernels, device, name, change, create_graph):
    given = operands(device, grad=True)
    first(CALLS[name](**given, backend=kernels)).sum().backward()
    loss = first(CALLS[name](**given, backend=kernels)).sum()
    CHANGES[change][0](given["w"])
    assert_refused(lambda: torch.autograd.grad(loss, given["x"], create_graph=create_graph), CHANGES[change][1])


def test_a_wide_weight_that_is_swapped_before_the_backward(kernels, device):
    x, weight = (torch.randn(shape, device=device, requires_grad=True) for shape in ((2, 4096), (4096,)))
    out = X.rms_norm(x, (4096,), weight, backend=kernels)
    weight.data = torch.ones(8, device=device)
    assert_refused(out.sum().backward, r"weight must have shape \[4096\], got \[8\]")


@pytest.mark.parametrize("name", ["rms_norm_linear", "linear_rms_norm"])
def test_a_matrix_that_is_freed_before_the_backward(kernels, device, name):
    given = operands(device, grad=True)
    loss = CALLS[name](**given, backend=kernels).sum()
    given["m"].untyped_storage().resize_(0)
    assert_refused(loss.backward, "storage holds 0")


@pytest.mark.parametrize("part", range(3))
def test_a_quantised_weight_that_is_freed(kernels, device, part):
    x = torch.randn(2, 16, device=device, requires_grad=True)
    weight = X.QuantizedWeight(
        *(torch.ones(8, n, dtype=t, device=device) for n, t in ((16, torch.int8), (2, None), (2, None)))
    )
    loss = X.rms_norm_linear(x, None, weight, fuse=True, backend=kernels).sum()
    weight[part].untyped_storage().resize_(0)
    assert_refused(loss.backward, "storage holds 0")
    assert_refused(lambda: X.rms_norm_linear(x, None, weight, fuse=True, backend=kernels), "storage holds 0")


@pytest.mark.parametrize("name", TRAINED)
def test_a_gradient_that_is_freed(kernels, device, name):
    out = first(CALLS[name](**operands(device, grad=True), backend=kernels))
    assert_refused(lambda: out.backward(freed(out.detach())), "storage holds 0")


@pytest.mark.parametrize("name", TRAINED)
def test_hooks_that_change_what_was_saved(kernels, device, name):
    def gradient(pack, unpack):
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            out = first(CALLS[name](**given, backend=kernels))
        return lambda: torch.autograd.grad(out, given["x"], given["r"].detach())

    given = operands(device, grad=True)
    wanted = gradient(torch.clone, lambda t: t)()
    torch.testing.assert_close(gradient(lambda t: t.cpu().double(), lambda t: t.float().to(device))(), wanted)
    torch.testing.assert_close(gradient(negated, lambda t: t)(), wanted)
    narrowed = gradient(lambda t: t.bfloat16(), lambda t: t)
    if name in ("glu", "scaled_add"):  # they save no statistics, and any dtype fits the rest
        torch.testing.assert_close(narrowed(), wanted, rtol=2**-6, atol=2**-6)
    else:
        assert_refused(narrowed, "must have dtype torch.float32")
    stays = (lambda t: t.ndim == 1) if name in WEIGHTED else (lambda t: True)  # on the wrong device
    assert_refused(
        gradient(lambda t: t.to("meta"), lambda t: t if stays(t) else torch.zeros(t.shape, device=device)), "device"
    )


def spaced(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


def offset(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


READABLE = [torch.clone, torch.clone, negated, zero, spaced, offset, lambda tensor: negated(spaced(tensor))]


@settings(max_examples=20, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(
    kinds=st.tuples(*[st.sampled_from(READABLE)] * 6),
    broken=st.none() | st.tuples(st.sampled_from("xrwbm"), st.sampled_from([freed, shrunk])),
    cold=st.booleans(),
    traced=st.booleans(),
    fuse=st.booleans(),
)
@pytest.mark.parametrize("name", CALLS)
def test_any_mix_of_odd_tensors(kernels, device, name, kinds, broken, cold, traced, fuse):
    """Against the torch backend, on ordinary copies of the same values."""
    options = {"backend": kernels} | ({"fuse": fuse} if "linear" in name else {})
    odd = {key: kind(tensor) for (key, tensor), kind in zip(operands(device).items(), kinds, strict=False)}
    plain = {
        key: torch.zeros_like(tensor, memory_format=torch.contiguous_format).add_(tensor) for key, tensor in odd.items()
    }
    grad = kinds[-1](torch.randn(4, 16, device=device))
    if cold:
        cache.forget()
    else:
        CALLS[name](**plain, **options)

    def run(given, grad, **options):
        leaves = [given[key].requires_grad_() for key in given if name in TRAINED and key not in UNUSED[name]]
        out = CALLS[name](**given, **options)
        if name not in TRAINED:
            return [out[0] * out[1], out[2]]
        return [out, *torch.autograd.grad(first(out), leaves, grad)]

    with tracing() if traced else torch.enable_grad():
        if broken and broken[0] not in UNUSED[name]:
            spoiled = odd | {broken[0]: broken[1](plain[broken[0]])}
            assert_refused(lambda: CALLS[name](**spoiled, **options), "bytes of storage")
        got = run(odd, grad, **options)
    wanted = run(plain, torch.zeros(4, 16, device=device).add_(grad), backend="torch")
    for ours, theirs in zip(got, wanted, strict=True):
        size = max(first(theirs).abs().max().item(), 1)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=size * (1e-4 if name in TRAINED else 1 / 126))
