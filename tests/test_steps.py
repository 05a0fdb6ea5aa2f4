"""What the harness's cases do not show of the steps around a norm: edge values, memory, views and nesting."""

import math

import pytest
import torch
import torch.nn.functional as F
from test_memory import allocations

import xpunorm as X
from xpunorm._runtime import cache, observe
from xpunorm.testing._routes import tracing

FP8, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu


def rotation(device, tokens=5, size=16):
    angles = 6 * torch.rand(tokens, 1, size, device=device)
    return angles.cos(), angles.sin()


@pytest.mark.parametrize("rows", [4, 0])
def test_a_position_outside_the_tables_gives_nan(backend, device, rows):
    q, (cos, sin) = torch.randn(5, 2, 16, device=device, requires_grad=True), rotation(device, rows, 8)
    positions = torch.tensor([3, -1, 4, 2**40, 0], device=device)
    out, _ = X.qk_norm_rope(
        q, None, cos[:, 0], sin[:, 0], norm=None, rotary_dim=8, positions=positions, backend=backend
    )
    (grad,) = torch.autograd.grad(out.sum(), q)
    outside = ((positions < 0) | (positions >= rows))[:, None, None].expand(5, 2, 8)
    assert torch.equal(out[..., :8].isnan(), outside) and torch.equal(grad[..., :8].isnan(), outside)
    assert torch.equal(out[..., 8:], q[..., 8:])


@pytest.mark.parametrize("traced", [False, True])
def test_q_and_k_of_a_fused_qkv_are_rotated_in_place(backend, device, traced):
    qkv, tables = torch.randn(5, 6, 16, device=device), rotation(device)
    (q, k, _), before = qkv.split([4, 1, 1], 1), qkv.clone()
    wanted = X.qk_norm_rope(q, k, *tables, backend=backend)
    with tracing() if traced else observe.recording() as calls:
        got = X.qk_norm_rope(q, k, *tables, inplace=True, backend=backend)
    assert len(calls) == 1 and got[0] is q and got[1] is k
    assert torch.equal(qkv, torch.cat([*wanted, before[:, 5:]], 1))


def test_a_post_norm_add_may_overwrite_its_residual(backend, device):
    x, residual = torch.randn(2, 3, 16, device=device)
    wanted = F.rms_norm(x, (16,)) + residual
    X.rms_norm(x, (16,), modulation_shift=residual, out=residual, backend=backend)
    torch.testing.assert_close(residual, wanted)


@pytest.mark.parametrize("shape", [(2, 1, 64), (1, 300, 64), (2, 300, 1), (64,)], ids=str)
def test_broadcast_operands_are_read_in_place_and_summed_with_no_large_temporary(kernels, device, shape):
    x, residual = (torch.randn(2, 300, 64, device=device, dtype=torch.bfloat16, requires_grad=True) for _ in range(2))
    whole = torch.randn(*shape[:-1], 6 * shape[-1], device=device)
    gate, scale, shift = (part.requires_grad_() for part in whole.chunk(6, -1)[1:4])
    grad = torch.randn_like(x)

    def run():
        options = {"input_scale": gate, "modulation_scale": scale, "modulation_shift": shift, "backend": kernels}
        torch.autograd.grad(X.add_layer_norm(x, residual, **options), (x, residual, gate, scale, shift), (grad, grad))

    with observe.recording() as calls:
        made = allocations(run)
    assert not any("copy" in str(call.program) for call in calls)
    large = [count for count, _ in made if count >= x.numel() // 2]
    assert sorted(large) == [gate.numel()] * 3 * (gate.numel() == x.numel() // 2) + [x.numel()] * 4


def test_only_what_a_gradient_needs_is_saved(backend, device):
    x, other = (torch.randn(2, 3, 16, device=device, requires_grad=True) for _ in range(2))
    frozen, tables = torch.randn(2, 1, 16, device=device), rotation(device, 3)

    def large_saved(call):
        shapes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: shapes.append(tensor.numel()), lambda _: None):
            call(backend=backend)
        return shapes.count(x.numel())

    assert large_saved(lambda **b: X.scaled_add(x, other, frozen, **b)) == 0
    assert large_saved(lambda **b: X.qk_norm_rope(x[:, :, None], other[:, :, None], *tables, norm=None, **b)) == 0
    assert large_saved(lambda **b: X.add_rms_norm(x, other, input_scale=frozen, **b)) == 1
    assert large_saved(lambda **b: X.rms_norm(x, (16,), modulation_shift=other, **b)) == 1
    assert large_saved(lambda **b: X.glu(x, other, **b)) == 2


def test_one_program_serves_other_token_counts_and_batches(kernels, device, fresh_plans):
    def run(batch, tokens):
        x = torch.randn(batch, tokens, 3, 16, device=device, requires_grad=True)
        scale = torch.randn(batch, 1, 96, device=device, requires_grad=True)
        wanted, ours = (
            X.qk_norm_rope(
                X.layer_norm(x.flatten(2), (48,), modulation_scale=scale[..., 48:], backend=name).view(x.shape),
                x[:, :, :1],
                *tables[tokens],
                backend=name,
            )
            for name in ("torch", kernels)
        )
        grads = [torch.autograd.grad(sum(out.sin().sum() for out in outs), (x, scale)) for outs in (wanted, ours)]
        torch.testing.assert_close((ours, grads[1]), (wanted, grads[0]), rtol=1e-4, atol=1e-4)

    tables = {tokens: rotation(device, tokens) for tokens in (2, 3, 5)}
    run(2, 2)
    programs = cache.size()
    run(2, 5)
    run(2, 3)
    assert cache.size() == programs
    run(3, 5)
    run(1, 2)


def test_a_slice_of_the_tokens_gives_the_same_bits(kernels, device):
    x, (cos, sin) = torch.randn(2, 9, 2, 64, device=device).bfloat16().requires_grad_(), rotation(device, 9, 64)
    scale, shift = (torch.randn(2, 1, 1, 64, device=device, requires_grad=True) for _ in range(2))

    def results(tokens):
        own = x[:, tokens]
        outs = X.layer_norm(own, (64,), modulation_scale=scale, modulation_shift=shift, backend=kernels)
        outs = [outs, X.qk_norm_rope(own, None, cos[tokens], sin[tokens], backend=kernels)[0]]
        return [*outs, *(torch.autograd.grad(out, own, own.detach().cos())[0] for out in outs)]

    whole = results(slice(None))
    for tokens in (slice(4, 5), slice(2, 7)):
        torch.testing.assert_close(results(tokens), [each[:, tokens] for each in whole], rtol=0, atol=0)


def test_a_power_of_two_is_rounded_up_exactly(backend, device):
    def after(value):
        return torch.nextafter(torch.tensor(value), torch.tensor(math.inf)).item()

    codes = {0.0: 127, 448.0: 127, after(448.0): 128, 224.0: 126, after(448.0 * 2**90): 218, 1e-38: 0, 3e38: 247}
    codes |= {math.inf: 254, math.nan: 255}
    bias = torch.zeros(len(codes), 32, device=device)
    bias[:, 5] = -torch.tensor(list(codes))
    zeros, options = torch.zeros(1, bias.numel(), device=device), {"dtype": FP8, "block_size": 32, "backend": backend}
    data, scale, amax, _ = X.layer_norm_quant(zeros, None, bias.flatten(), scale_dtype=E8M0, **options)
    assert scale.view(torch.uint8).tolist() == [list(codes.values())] and amax.isnan()
    assert data.float()[0, 5::32][[0, 1, 2, 3, 4, 7]].tolist() == [0, -448, -224, -448, -224, -448]
    assert data.float().isnan()[0].view(-1, 32).any(-1).tolist() == [code == 255 for code in codes.values()]
    assert X.layer_norm_quant(zeros, None, bias.flatten(), **options).scale[0, :2].tolist() == [1, 1]


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh"])
def test_gelu_at_any_magnitude(backend, device, activation):
    gate = torch.tensor([-3e38, -1e20, -50, -6, -1e-3, 0, 1e-30, 6, 50, 1e20, 1e30], device=device, requires_grad=True)
    out = X.glu(gate, torch.ones_like(gate), activation=activation, backend=backend)
    exact = F.gelu(wide := gate.detach().cpu().double().requires_grad_(), approximate=activation[5:] or "none")
    torch.testing.assert_close(out.cpu(), exact.float(), rtol=1e-6, atol=1e-6)
    got, wanted = torch.autograd.grad(out.sum(), gate)[0], torch.autograd.grad(exact.sum(), wide)[0]
    torch.testing.assert_close(got.cpu(), wanted.float(), rtol=1e-6, atol=1e-6)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_nested_inputs(backend, device, layout):
    parts = [torch.randn(tokens, 2, 8, device=device) for tokens in (2, 3)]
    scale, turn = torch.randn(2, 1, 16, device=device), [table[0] for table in rotation(device, 1, 8)]

    def steps(x, flat, scale):
        out, _ = X.add_layer_norm(flat, flat, input_scale=0.5, modulation_scale=scale, modulation_shift=flat)
        return out, X.glu(flat, flat), X.scaled_add(flat, flat, scale[:1]), *X.qk_norm_rope(x, x, *turn)

    x, flat = (torch.nested.as_nested_tensor(each, layout=layout) for each in (parts, [p.flatten(1) for p in parts]))
    with X.use_backend(backend):
        got = steps(x, flat, scale)
        for at, part in enumerate(parts):
            wanted = list(steps(part, part.flatten(1), scale[at]))
            wanted[2] = X.scaled_add(part.flatten(1), part.flatten(1), scale[0])
            torch.testing.assert_close([each.unbind()[at] for each in got], wanted)
        with pytest.raises(RuntimeError, match="modulation_scale must be nested as the input is, or broadcast"):
            X.rms_norm(flat, (16,), modulation_scale=scale.expand(2, 3, 16))


def test_a_module_over_two_dimensions_takes_the_operands(backend, device):
    x, residual, shift = torch.randn(3, 2, 4, 8, device=device)
    gate, scale = torch.randn(2, 1, 1, device=device), torch.randn(4, 1, device=device)
    norm = X.nn.RMSNorm((4, 8), 1e-6, device=device, modulation_offset=0.5, backend=backend)
    total = residual + gate * x
    wanted = F.rms_norm(total, (4, 8), eps=1e-6) * (scale + 0.5) + shift
    torch.testing.assert_close(norm(x, residual, scale, shift, gate), (wanted, total))
