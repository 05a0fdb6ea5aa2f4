"""`xpunorm.ipex` against its formulas. tests/matrix/check_ipex.py compares it with IPEX itself."""

import pytest
import torch

import xpunorm.ipex as ipex

FORMULAS = {
    "add_rms_norm": lambda x, w, b: torch.rms_norm(x, (16,), w, 1e-5) + b,
    "add_layer_norm": lambda x, w, b: torch.layer_norm(x, (16,), w, b, 1e-5),
}


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize("add_back", [False, True])
@pytest.mark.parametrize("trained", [False, True])
def test_add_norms(name, add_back, trained):
    (x, residual), (w, b) = (torch.randn(3, 16) for _ in range(2)), (torch.randn(16) for _ in range(2))
    before, norm = (x.clone(), residual.clone()), getattr(ipex.llm.functional, name)
    torch.testing.assert_close(norm(None, x, w, b, 1e-5, add_back), FORMULAS[name](x, w, b))
    out = norm(residual, x, w.requires_grad_(trained), b, 1e-5, add_back)
    torch.testing.assert_close(out, FORMULAS[name](sum(before), w, b))
    assert torch.equal(x, before[0]) and torch.equal(residual, sum(before) if add_back else before[1])


def test_plain_norms_and_their_modules():
    x, (w, b) = torch.randn(3, 16), torch.randn(2, 16)
    for got in (
        ipex.rms_norm(x, w, 0.1),
        ipex.llm.modules.RMSNorm(16, 0.1, w)(x),
        ipex.RMSNorm.apply_function(x, w, 0.1),
    ):
        torch.testing.assert_close(got, torch.rms_norm(x, (16,), w, 0.1))
    for got in (ipex.fast_layer_norm(x, [16], w, b, 0.1), ipex.FastLayerNorm(16, 0.1, w, b)(x)):
        torch.testing.assert_close(got, torch.layer_norm(x, (16,), w, b, 0.1))
