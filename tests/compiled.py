"""What the tests of the graph rewriter share."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from xpunorm._integrations.graph.backends import xpunorm as backend


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()
    yield
    torch._dynamo.reset()


def compiled(function, **options):
    """With the backend itself, which `fusions` also uses, and which needs no installed entry point."""
    return torch.compile(function, backend=backend, **options)


def tensors_in(result):
    return [each for each in tree_leaves(result) if isinstance(each, torch.Tensor)]


def backpropagate(outputs, inputs):
    """The gradients of a fixed, random sum of the outputs."""
    outputs, generator = [each for each in outputs if each.requires_grad], torch.Generator().manual_seed(2)
    weights = [torch.randn(each.shape, generator=generator).to(each) for each in outputs]
    return torch.autograd.grad(outputs, inputs, weights, allow_unused=True) if outputs else ()


def output_and_gradients(model, inputs, call=None):
    """The first output, and all the parameters' gradients as one vector."""
    torch.manual_seed(3)
    out = (model if call is None else call)(**inputs)[0]
    gradients = backpropagate([out], [each for each in model.parameters() if each.requires_grad])
    return out.detach(), torch.cat([each.flatten().cpu().double() for each in gradients if each is not None])


def error(result, exact):
    result, exact = result.cpu().double(), exact.cpu().double()
    return float((result - exact).norm() / exact.norm())


def assert_agree(results, expected, tolerance=1e-5):
    for result, each in zip(results, expected, strict=True):
        assert result.dtype == each.dtype and error(result, each) < tolerance
