"""The ops as citizens of PyTorch: opcheck, autograd, compile, autocast, meta tensors and transforms."""

import pytest
import torch
import torch.nn.functional as F

import xpunorm as X
from xpunorm._runtime import observe
from xpunorm.testing._check import has_float64
from xpunorm.testing._routes import tracing

ops = torch.ops.xpunorm
FP8 = torch.float8_e4m3fn


def tensors(device="cpu", dtype=torch.float32, rows=3, grad=True):
    """x, r (a residual or a gate), w, b and a square matrix m."""
    shapes = ((rows, 16), (rows, 16), (16,), (16,), (16, 16))
    made = [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]
    made[2] = made[2].abs() + 1
    return [each.requires_grad_(grad) for each in made]


def parts(like):
    """Of a 4-bit weight."""
    data = torch.arange(128, device=like.device).view(16, 8).to(torch.uint8)
    return data, torch.full((16, 2), 0.1, device=like.device)


def as_lists(like):
    data, scale = parts(like)
    return [data], {"scale": [scale]}


TRAINED = {
    "rms_norm": lambda x, r, w, b, m: X.rms_norm(x, (16,), w, bias=b, weight_offset=0.5, group_size=8),
    "layer_norm": lambda x, r, w, b, m: X.layer_norm(x, (16,), w, b),
    "efficient": lambda x, r, w, b, m: X.layer_norm(x, (16,), w, b, memory_efficient=True),
    "add_rms_norm": lambda x, r, w, b, m: X.add_rms_norm(x, r, w, input_bias=b),
    "add_efficient": lambda x, r, w, b, m: X.add_rms_norm(x, r, w, memory_efficient=True),
    "post_norm": lambda x, r, w, b, m: X.add_layer_norm(x, r, w, b, return_residual=False),
    "gated": lambda x, r, w, b, m: X.gated_rms_norm(x, r, w),
    "gated_first": lambda x, r, w, b, m: X.gated_rms_norm(x, r, w, gate_first=True, activation="sigmoid"),
    "modulated": lambda x, r, w, b, m: X.add_layer_norm(
        x, r, w, b, input_scale=m[:1], modulation_scale=r[:, :1], modulation_shift=m[1]
    ),
    "scaled_add": lambda x, r, w, b, m: X.scaled_add(X.scaled_add(x, r, w, input_bias=b), r, 0.5),
    "glu": lambda x, r, w, b, m: X.glu(X.glu(x, r, activation="gelu"), r, activation="gelu_tanh"),
    "rope": lambda x, r, w, b, m: X.qk_norm_rope(
        x.view(-1, 2, 8), r[:, None, :8], r[:, None, 8:12], r[:, None, 12:], w[:8], b[:8], rotary_dim=8
    ),
    "rms_norm_linear": lambda x, r, w, b, m: X.rms_norm_linear(x, w, [m, m[:5]], [b, None]),
    "added_and_gated": lambda x, r, w, b, m: X.add_rms_norm_linear(x, r, w, [m, m.T], [b, None], glu="silu"),
    "quantised": lambda x, r, w, b, m: X.rms_norm_linear(x, w, X.QuantizedWeight(*parts(x)), b),
    "linear_rms_norm": lambda x, r, w, b, m: X.linear_rms_norm(
        x, m, w, b, residual=r, alpha=0.5, beta=2.0, return_residual=True
    ),
    "batched": lambda x, r, w, b, m: X.linear_rms_norm(torch.stack([x, r]), torch.stack([m, m.T]), torch.stack([w, b])),
}


def everything(*given):
    results = [function(*given) for function in TRAINED.values()]
    return [out for result in results for out in (result if isinstance(result, tuple) else (result,))]


def with_gradients(function, given):
    outs = function(*given)
    outs = [outs] if isinstance(outs, torch.Tensor) else outs
    return outs, torch.autograd.grad(sum(out.sin().sum() for out in outs), given, materialize_grads=True)


@pytest.mark.parametrize("name", TRAINED)
def test_gradcheck_and_double_backward(backend, device, name):
    if not has_float64(torch.device(device)):
        pytest.skip("this GPU has no float64")
    given = tensors(device, torch.float64)
    with X.use_backend(backend):
        assert torch.autograd.gradcheck(TRAINED[name], given, fast_mode=True)
        assert torch.autograd.gradgradcheck(TRAINED[name], given, fast_mode=True)


SAMPLES = {
    "rms_norm.default": lambda x, r, w, b, m: ((x, [16], w), {"rounding": "llama"}),
    "layer_norm.default": lambda x, r, w, b, m: ((x, [16], w, b), {}),
    "add_rms_norm.default": lambda x, r, w, b, m: ((x, r, w), {"input_bias": b}),
    "add_layer_norm.default": lambda x, r, w, b, m: ((x, None, w, b), {}),
    "gated_rms_norm.default": lambda x, r, w, b, m: ((x, r, w), {"group_size": 8}),
    "add_rms_norm.scalar": lambda x, r, w, b, m: ((x, r, w), {"input_scale": 0.5, "modulation_scale": b}),
    "add_layer_norm.scalar": lambda x, r, w, b, m: ((x, r), {"input_scale": 0.5, "modulation_shift": b}),
    "glu.default": lambda x, r, w, b, m: ((x, r), {"activation": "gelu"}),
    "scaled_add.default": lambda x, r, w, b, m: ((x, r, w), {}),
    "scaled_add.scalar": lambda x, r, w, b, m: ((x, r, 0.5), {}),
    "qk_norm_rope.default": lambda x, r, w, b, m: ((x, m, w, b), {"interleaved": True}),
    "qk_norm_rope.single": lambda x, r, w, b, m: ((x, None, r, r, w), {}),
    "linear.default": lambda x, r, w, b, m: ((x, m, b), {}),
    "linear.list": lambda x, r, w, b, m: ((x, [m, m.detach().clone()]), {"glu": "silu"}),
    "linear.quantized": lambda x, r, w, b, m: (
        (x, as_lists(x)[0]),
        as_lists(x)[1] | {"codebook": [b.detach().clone()], "high_first": [True]},
    ),
    "rms_norm_linear.default": lambda x, r, w, b, m: ((x, w, m, b), {}),
    "rms_norm_linear.list": lambda x, r, w, b, m: ((x, w, [m, m.detach().clone()]), {}),
    "rms_norm_linear.quantized": lambda x, r, w, b, m: ((x, w, as_lists(x)[0]), as_lists(x)[1]),
    "add_rms_norm_linear.default": lambda x, r, w, b, m: ((x, r, w, m, b), {}),
    "add_rms_norm_linear.list": lambda x, r, w, b, m: ((x, r, w, [m, m.detach().clone()]), {"glu": "silu"}),
    "add_rms_norm_linear.quantized": lambda x, r, w, b, m: ((x, r, w, as_lists(x)[0]), as_lists(x)[1]),
    "linear_rms_norm.default": lambda x, r, w, b, m: ((x, m, w, b), {}),
    "linear_rms_norm.residual": lambda x, r, w, b, m: ((x, m, w), {"residual": r}),
}
INFERENCE_SAMPLES = {
    "rms_norm.out": lambda x, r, w, b, m: ((x, [16], w), {"out": r}),
    "layer_norm.out": lambda x, r, w, b, m: ((x, [16], w), {"out": r}),
    "gated_rms_norm.out": lambda x, r, w, b, m: ((x, x.clone(), w), {"out": r}),
    "add_rms_norm_.default": lambda x, r, w, b, m: ((x, r, w), {}),
    "add_layer_norm_.default": lambda x, r, w, b, m: ((x, r, w, b), {}),
    "add_rms_norm_residual_.default": lambda x, r, w, b, m: ((x, r, w), {}),
    "add_layer_norm_residual_.default": lambda x, r, w, b, m: ((x, r, w), {}),
    **{
        f"add_{norm}_norm{form}.scalar": lambda x, r, w, b, m: ((x, r, w), {"input_scale": 0.5})
        for norm in ("rms", "layer")
        for form in ("_", "_residual_")
    },
    "qk_norm_rope_.default": lambda x, r, w, b, m: ((x, m, w, b), {}),
    "qk_norm_rope_.single": lambda x, r, w, b, m: ((x, None, w, b), {"norm": None}),
    "rms_norm_quant.default": lambda x, r, w, b, m: ((x, w), {"dtype": torch.int8, "residual": r, "block_size": 6}),
    "layer_norm_quant.default": lambda x, r, w, b, m: ((x, w, b), {"dtype": torch.int8, "scale": w[:1].clone()}),
}


def test_every_public_op_has_a_sample():
    names = (
        name.removeprefix("xpunorm::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("xpunorm::")
    )
    public = {name if "." in name else f"{name}.default" for name in names if not name.startswith(("_", "traced_"))}
    assert public == SAMPLES.keys() | INFERENCE_SAMPLES.keys()


@pytest.mark.parametrize("name", SAMPLES | INFERENCE_SAMPLES)
def test_opcheck(backend, device, name):
    args, options = (SAMPLES | INFERENCE_SAMPLES)[name](*tensors(device, grad=name in SAMPLES))
    packet, overload = name.split(".")
    options |= {"fuse": backend != "torch"} if name == "linear.default" else {}  # or a CPU would launch no kernel
    outcomes = torch.library.opcheck(getattr(getattr(ops, packet), overload), args, options | {"backend": backend})
    assert set(outcomes.values()) == {"SUCCESS"}


def test_the_registered_route_gives_the_eager_routes_bits(backend, device):
    def results():
        given = [each.detach().requires_grad_() for each in made]
        # memory_efficient is left out, since only the eager route takes the gradients from the output.
        outs = [with_gradients(f, given) for name, f in TRAINED.items() if "efficient" not in name]
        return outs, everything(*given), X.rms_norm_quant(given[0].detach(), dtype=torch.int8)[:3]

    made = tensors(device)
    with X.use_backend(backend):
        eager = results()
        with tracing() as seen:
            traced = results()
    assert {"xpunorm.traced_norm_backward.v3", "xpunorm.traced_gemm.v3"} <= set(seen)
    torch.testing.assert_close(traced, eager, rtol=0, atol=0)


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()


def test_fullgraph_with_dynamic_shapes(backend, device, fresh_compiler):
    compiled = torch.compile(
        everything, fullgraph=True, dynamic=True, backend="inductor" if backend == "sycl" else "aot_eager"
    )
    for rows, stance in ((3, "default"), (7, "fail_on_recompile")):
        given = tensors(device, rows=rows)
        with X.use_backend(backend):
            wanted = with_gradients(everything, given)
            with torch.compiler.set_stance(stance), observe.recording() as calls:
                torch.testing.assert_close(with_gradients(compiled, given), wanted, rtol=1e-4, atol=1e-4)
        assert {call.explanation.backend for call in calls} == {backend}


def test_a_compiled_function_follows_use_backend(sycl_cpu, fresh_compiler):
    compiled, given = torch.compile(TRAINED["layer_norm"], fullgraph=True, backend="aot_eager"), tensors()
    for name in ("torch", "sycl", "torch"):
        with observe.recording() as calls:
            with X.use_backend(name):
                out = compiled(*given)
            out.sum().backward()
        assert [call.explanation.backend for call in calls] == [name, name]


def test_compiled_writes_and_quantisation(backend, device, fresh_compiler):
    def step(x, r, w, b, m):
        X.add_rms_norm(x, r, w, inplace=True, backend=backend)
        out, _ = X.add_layer_norm(x * 2, r, w, b, inplace="residual", backend=backend)
        X.rms_norm(m * 2, (16,), out=m, backend=backend)
        data, scale, amax, _ = X.rms_norm_quant(out, w, dtype=torch.int8, backend=backend)
        X.qk_norm_rope(*m.view(4, 4, 16).split([3, 1], 1), w, b, inplace=True, backend=backend)
        blocks = X.rms_norm_quant(out, dtype=FP8, block_size=8, scale_dtype=torch.float8_e8m0fnu, backend=backend)
        return data, scale, amax, blocks.scale.view(torch.uint8)

    ours = tensors(device, grad=False)
    theirs = [each.clone() for each in ours]
    torch.testing.assert_close([torch.compile(step, fullgraph=True)(*ours), ours], [step(*theirs), theirs])


def test_export_keeps_the_op():
    norm, x = X.nn.RMSNorm(16), torch.randn(3, 16)
    program = torch.export.export(norm, (x,), dynamic_shapes=({0: torch.export.Dim("rows")},))
    assert "xpunorm" in str(program.graph)
    assert torch.equal(program.module()(x[:2]), norm(x[:2]))


def test_autocast(backend, device):
    x, r, w, b, m = tensors(device)
    with X.use_backend(backend), torch.autocast(device, torch.bfloat16):
        assert X.layer_norm(x.bfloat16(), (16,), w.bfloat16()).dtype == torch.bfloat16
        assert X.rms_norm(x, (16,), w).dtype == torch.float32
        for fuse in (False, backend != "torch"):
            product, wanted = X.rms_norm_linear(x, w, m, b, fuse=fuse), F.linear(F.rms_norm(x, (16,), w), m, b)
            torch.testing.assert_close(product, wanted, rtol=0.01, atol=0.1)
            out, total = X.linear_rms_norm(x, m, w, residual=r, return_residual=True, fuse=fuse)
            torch.testing.assert_close(total, F.linear(x, m) + r, rtol=0, atol=0.05)
            grads = torch.autograd.grad(product.sum() + out.sum(), (x, r, w, b, m))
            assert {grad.dtype for grad in grads} == {out.dtype} == {torch.float32}


def test_inference_mode(backend, device):
    given = tensors(device)
    with X.use_backend(backend):
        wanted = everything(*given)
        with torch.inference_mode():
            torch.testing.assert_close(everything(*given), wanted)
            torch.testing.assert_close(ops.layer_norm(given[0], [16], given[2], given[3]), wanted[1])


def test_meta_tensors():
    real, meta = (with_gradients(everything, tensors(device)) for device in ("cpu", "meta"))
    for got, wanted in zip([*meta[0], *meta[1]], [*real[0], *real[1]], strict=True):
        assert (got.device.type, got.shape, got.dtype) == ("meta", wanted.shape, wanted.dtype)


def test_writing_in_place_is_noticed_by_autograd(backend, device):
    x, r, w, _, _ = tensors(device)
    saved = r.detach()
    loss = (saved * w).sum()
    X.add_rms_norm(x.detach(), saved, inplace="residual", backend=backend)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_torch_func_and_forward_mode():
    x, r, w, _, m = tensors(grad=False)
    pairs = [
        (lambda t: X.rms_norm(t, (16,), w), lambda t: F.rms_norm(t, (16,), w)),
        (lambda t: X.linear_rms_norm(t, m, w), lambda t: F.rms_norm(F.linear(t, m), (16,), w)),
        (lambda t: X.rms_norm_linear(t, w, m), lambda t: F.linear(F.rms_norm(t, (16,), w), m)),
        (lambda t: X.glu(t, X.scaled_add(t, t, w)), lambda t: F.silu(t) * (t + w * t)),
    ]
    for pair in pairs:
        torch.testing.assert_close(*(torch.func.vmap(torch.func.jacrev(f))(x) for f in pair))
        with torch.autograd.forward_ad.dual_level():
            duals = (f(torch.autograd.forward_ad.make_dual(x, r)) for f in pair)
            torch.testing.assert_close(*(torch.autograd.forward_ad.unpack_dual(dual).tangent for dual in duals))
    with pytest.raises(RuntimeError, match="need the torch backend"):
        torch.func.vmap(lambda t: X.rms_norm(t, (16,), backend="sycl"))(x)
