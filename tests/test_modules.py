import pickle

import pytest
import torch

from xpunorm import nn


@pytest.mark.parametrize("name", ["RMSNorm", "LayerNorm"])
@pytest.mark.parametrize(("shape", "affine"), [(16, True), ((4, 16), True), (16, False)])
def test_a_norm_stands_in_for_torchs(backend, device, name, shape, affine):
    theirs = getattr(torch.nn, name)(shape, 1e-3, affine, device=device)
    ours = getattr(nn, name)(shape, 1e-3, affine, device=device, backend=backend)
    assert isinstance(ours, type(theirs))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    x, residual = torch.randn(2, 3, 4, 16, device=device)
    torch.testing.assert_close(pickle.loads(pickle.dumps(ours))(x), theirs(x))
    torch.testing.assert_close(ours(x, residual), (theirs(x + residual), x + residual))


def test_an_offset_weight_starts_as_the_identity():
    norm, x = nn.RMSNorm(16, weight_offset=1.0, bias=True), torch.randn(3, 16)
    assert not norm.weight.any() and not norm.bias.any()
    torch.testing.assert_close(norm(x), torch.rms_norm(x, (16,)))


@torch.no_grad()
def test_a_module_in_place():
    x, residual = torch.randn(2, 3, 4, 16)
    total = x + residual
    nn.LayerNorm((4, 16), inplace=True)(x, residual)
    torch.testing.assert_close((x, residual), (torch.layer_norm(total, (4, 16)), total))


def test_the_gemm_modules(backend, device):
    options = {"bias": True, "device": device, "backend": backend, "fuse": backend != "torch"}
    first, last = nn.RMSNormLinear(16, 8, **options), nn.LinearRMSNorm(16, 8, **options)
    x, residual = torch.randn(3, 16, device=device), torch.randn(3, 8, device=device)
    for module in (first, last):
        assert list(module.state_dict()) == ["weight", "bias", "norm_weight"]
        torch.nn.init.normal_(module.norm_weight)
    torch.testing.assert_close(first(x), torch.rms_norm(x, (16,), first.norm_weight) @ first.weight.T + first.bias)
    total = x @ last.weight.T + last.bias
    torch.testing.assert_close(last(x), torch.rms_norm(total, (8,), last.norm_weight))
    torch.testing.assert_close(last(x, residual)[1], total + residual)
