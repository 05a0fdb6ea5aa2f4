"""Exact results, and the parts of the contract that are about bits."""

import pytest
import torch
import torch.nn.functional as F
from torch import bfloat16, float16, float32

import xpunorm
from xpunorm.testing._check import same_bits

QUANTISED = [torch.float8_e4m3fn, torch.float8_e5m2, torch.int8]


def test_float16_rows_whose_squares_overflow_float16(backend, device):
    x = torch.full((3, 64), 300, dtype=float16, device=device)
    assert torch.equal(xpunorm.rms_norm(x, (64,), backend=backend), torch.ones_like(x))


def test_float16_zeros_with_an_eps_that_float16_cannot_hold(backend, device):
    x = torch.zeros(3, 64, dtype=float16, device=device)
    assert torch.equal(xpunorm.rms_norm(x, (64,), eps=1e-12, backend=backend), x)


@pytest.mark.parametrize("dtype", [bfloat16, float32])
@pytest.mark.parametrize("value", [1e20, 1e30])
def test_rows_whose_squares_overflow_float32(kernels, device, dtype, value):
    x = torch.full((3, 64), value, dtype=dtype, device=device)
    torch.testing.assert_close(xpunorm.rms_norm(x, (64,), backend=kernels), torch.ones_like(x), rtol=5e-7, atol=0)


@pytest.mark.parametrize("value", [0.1, 12345.678, 1e30])
def test_a_constant_row_centres_to_zero(kernels, device, value):
    x = torch.full((2, 1000), value, device=device)
    assert torch.equal(xpunorm.layer_norm(x, (1000,), backend=kernels), torch.zeros_like(x))


@pytest.mark.parametrize(("rounding", "second"), [("llama", 2.09375), ("once", 2.078125)])
def test_rounding_orders(backend, device, rounding, second):
    x, weight = torch.tensor([[1, 5], [1.5, 1.5]], dtype=bfloat16, device=device)
    assert xpunorm.rms_norm(x, (2,), weight, 1e-6, rounding=rounding, backend=backend)[1].item() == second


def test_the_sum_is_rounded_before_the_statistics(backend, device):
    x, residual = torch.tensor([[1, 5], [2**-8, 0]], dtype=bfloat16, device=device)
    out, total = xpunorm.add_rms_norm(x, residual, eps=1e-6, backend=backend)
    assert (out.tolist(), total.tolist()) == ([0.27734375, 1.390625], [1, 5])


def test_a_sum_rounds_to_float16_as_torch_does(kernels, device):
    """Every float16, each midpoint between two, and the float32 on either side of those."""
    exact = torch.arange(0x7C01).to(torch.int16).view(float16).float()  # up to infinity
    midpoints = torch.cat([(exact[:-2] + exact[1:-1]) / 2, torch.tensor([65520.0])])
    others = torch.tensor([1e-45, 1e-30, 65536, 1e5, 2.0**114, 2.0**115, 3.4e38, torch.nan])
    x = torch.cat([exact, midpoints, midpoints.nextafter(exact[:1]), midpoints.nextafter(exact[-1:]), others])
    x = F.pad(torch.cat([x, -x]), (0, -2 * len(x) % 4096)).view(-1, 4096).to(device)
    _, total = xpunorm.add_rms_norm(x, torch.full_like(x, -0.0), residual_dtype=float16, backend=kernels)
    assert torch.equal(total.isnan(), x.isnan()) and same_bits(total[~x.isnan()], x.half()[~x.isnan()])


@pytest.mark.parametrize(("value", "finite"), [(65519.0, True), (65520.0, False)])
def test_the_statistics_see_a_float16_sum_after_its_rounding(kernels, device, value, finite):
    x = torch.tensor([[1 + 2**-11, 1], [value, 65504]], device=device)
    out, _ = xpunorm.add_layer_norm(x, None, residual_dtype=float16, out_dtype=float32, backend=kernels)
    assert out[0].tolist() == [0, 0] and (out[1].tolist() == [0, 0] if finite else out[1].isnan().all())


def test_the_variance_is_stable(backend, device):
    out = xpunorm.layer_norm(torch.tensor([4096.0, 4097.0], device=device), (2,), backend=backend)
    assert out.tolist() == pytest.approx([-1, 1], abs=3e-5)


@pytest.mark.parametrize("norm", [xpunorm.rms_norm, xpunorm.layer_norm])
@pytest.mark.parametrize("poison", [float("nan"), float("inf"), 1e30])
def test_a_bad_row_leaves_the_others_alone(kernels, device, norm, poison):
    def run(x):
        out = norm(x.requires_grad_(), (16,), backend=kernels)
        return out, torch.autograd.grad(out, x, grad)[0]

    clean, grad = torch.randn(2, 9, 16, device=device)
    spoiled, others = clean.clone(), torch.arange(9) != 4
    spoiled[4, 3] = poison
    for before, after in zip(run(clean), run(spoiled), strict=True):
        assert same_bits(before[others], after[others])
        assert after[4].isfinite().all() == (poison == 1e30)


@pytest.mark.parametrize("width", [33, 64, 4096])
@pytest.mark.parametrize("norm", [xpunorm.rms_norm, xpunorm.layer_norm])
def test_a_slice_of_the_rows_gives_the_same_bits(kernels, device, norm, width):
    x, grad = torch.randn(2, 37, width, device=device)
    weight = torch.randn(width, device=device)

    def run(rows):
        part = x[rows].requires_grad_()
        out = norm(part, (width,), weight, backend=kernels)
        return out, torch.autograd.grad(out, part, grad[rows])[0]

    whole = run(slice(None))
    for rows in (slice(0, 1), slice(3, 20), slice(36, 37)):
        assert all(same_bits(all_rows[rows], part) for all_rows, part in zip(whole, run(rows), strict=True))


@pytest.mark.parametrize("dtype", [bfloat16, float16, float32, torch.float64])
def test_the_torch_backend_gives_torchs_own_bits(dtype):
    x, (weight, bias) = torch.randn(7, 4, 100, dtype=dtype), torch.randn(2, 4, 100, dtype=dtype)
    assert same_bits(
        xpunorm.rms_norm(x, (4, 100), weight, 1e-6, backend="torch"), F.rms_norm(x, (4, 100), weight, 1e-6)
    )
    assert same_bits(
        xpunorm.layer_norm(x, (4, 100), weight, bias, backend="torch"), F.layer_norm(x, (4, 100), weight, bias)
    )


@pytest.mark.parametrize("dtype", QUANTISED)
def test_quantising_rounds_and_saturates_as_torch_does(backend, device, dtype):
    """A zero row leaves only the bias, so every finite float16 passes through the conversion."""
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(float16).float().nan_to_num(0, 0, 0)
    one = torch.ones(1, device=device)
    got = xpunorm.layer_norm_quant(
        values.to(device)[None] * 0, None, values.to(device), dtype=dtype, scale=one, backend=backend
    )
    limits = (-128, 127) if dtype == torch.int8 else (torch.finfo(dtype).min, torch.finfo(dtype).max)
    wanted = (values.round() if dtype == torch.int8 else values).clamp(*limits).to(dtype)
    assert torch.equal(got.data[0].cpu().float(), wanted.float())
    assert got.amax.item() == 65504 and got.scale is one


@pytest.mark.parametrize("dtype", QUANTISED)
def test_quantising_a_zero_row_and_a_nan_row(backend, device, dtype):
    x = torch.randn(3, 64, device=device)
    x[0], x[1, 5] = 0, float("nan")
    data, scale, amax, residual_out = xpunorm.rms_norm_quant(x, dtype=dtype, backend=backend)
    assert scale[0].item() == 1 and not data[0].float().any() and residual_out is None
    assert scale[1].isnan() and amax.isnan() and scale[2].isfinite()


def test_a_quantised_result_feeds_scaled_mm(backend, device):
    if device == "xpu" or (device == "cuda" and torch.cuda.get_device_capability() < (9, 0)):
        pytest.skip("this device has no float8 GEMM")
    x, matrix = torch.randn(32, 128, device=device), torch.randn(64, 128, device=device).to(torch.float8_e4m3fn)
    given = torch.full((1,), 0.02, device=device)
    for scale, other in ((given, torch.ones_like(given)), (None, torch.ones(1, 64, device=device))):
        result = xpunorm.rms_norm_quant(x, dtype=torch.float8_e4m3fn, scale=scale, backend=backend)
        product = torch._scaled_mm(result.data, matrix.T, result.scale, other, out_dtype=bfloat16)
        wanted = F.rms_norm(x, (128,)) @ matrix.float().T
        assert (product - wanted).norm() < 0.04 * wanted.norm()
