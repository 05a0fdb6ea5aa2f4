"""The copies and masks that the rewriter spares a model, and those that it must keep."""

import pytest
import torch
import torch.nn.functional as F
from compiled import backpropagate, fresh_dynamo, tensors_in  # noqa: F401

from xpunorm._integrations.graph.backends import xpunorm as backend

B, H, T, D = 2, 6, 5, 8
attend = F.scaled_dot_product_attention


def rewritten(
    function,
    shapes,
):
    """The graph's calls by name, once its results, gradients and inputs have been compared with the function's."""
    graphs, outcomes = [], []

    def keeping(module, inputs):
        graphs.append(module.graph)
        return backend(module, inputs)

    for call in (torch.compile(function, backend=keeping, fullgraph=True), function):
        torch.manual_seed(0)
        leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]
        results = tensors_in(call(*(inputs := [each.clone() for each in leaves])))
        outcomes.append((results, inputs, backpropagate(results, leaves)))
    torch.testing.assert_close(*outcomes, atol=1e-5, rtol=1e-5)
    return {getattr(node.target, "__name__", node.target): node for node in graphs[0].nodes if "call" in node.op}


def repeated(x):
    return x[:, :, None].expand(B, 2, 3, T, D).reshape(B, H, T, D)


def distance():
    return torch.arange(T)[:, None] - torch.arange(T)


def written(mask):
    mask[-1, 0] = False
    return mask


MASKS = {
    "causal": (lambda q: distance() >= 0, {"attn_mask": None, "is_causal": True}),
    "from tril": (lambda q: torch.ones(B, 1, T, T).tril().bool(), {"attn_mask": None, "is_causal": True}),
    "all": (lambda q: distance() < T, {"attn_mask": None}),
    "a window": (lambda q: (distance() >= 0) & (distance() < T - 1), None),
    "one batch differs": (lambda q: distance() >= -torch.arange(B).view(B, 1, 1, 1), None),
    "added": (lambda q: (distance() >= 0).float(), None),
    "of the inputs": (lambda q: (distance() >= 0) & (q[..., :1] < 100), None),
    "random": (lambda q: (distance() >= 0) & (torch.rand(T, T) < 2), None),
    "written": (lambda q: written(distance() >= 0), None),
}


@pytest.mark.parametrize(("mask", "instead"), MASKS.values(), ids=MASKS)
def test_a_mask_goes_only_if_it_is_always_causal_or_hides_nothing(mask, instead):
    def function(q, k, v):
        return attend(q, repeated(k), v.repeat_interleave(3, 1), mask(q)).view(-1)

    calls = rewritten(function, [(B, H, T, D), (B, 2, T, D), (B, 2, T, D)])
    given = calls["scaled_dot_product_attention"].kwargs
    if instead is None:
        assert not given and "expand" in calls
    else:
        assert given.items() >= (instead | {"enable_gqa": True}).items() and not calls.keys() & {"expand", "arange"}


def test_attention_with_dropout_stays():
    assert "arange" in rewritten(lambda q: attend(q, q, q, distance() >= 0, 0.5), [(B, H, T, D)])


@pytest.mark.parametrize(("mask_shape", "folds"), [((B, 1, 1, T), True), ((1, T), True), ((B, H, 1, T), False)])
def test_one_token_reads_the_shared_heads_in_place(mask_shape, folds):
    def function(q, k, v, mask):
        return attend(q, repeated(k), repeated(v), attn_mask=mask, scale=0.3).view(B, -1)

    calls = rewritten(function, [(B, H, 1, D), (B, 2, T, D), (B, 2, T, D), mask_shape])
    assert ("expand" not in calls) == folds


def tiled(q, k):
    k = k[:, None].expand(B, 3, 2, T, D).reshape(B, H, T, D)
    return attend(q, k, k)


def strided(q, k):
    """Attention would take its slowest kernel for the original."""
    k = repeated(k.mT.contiguous().mT)
    return attend(q, k, k)


def written_after_the_copy(q, k):
    copy = repeated(k)
    k.mul_(2)
    return attend(q, copy, copy)


def written_before_the_backward(q, k):
    out = attend(q, copy := repeated(k), copy)
    k.mul_(2)
    return out


@pytest.mark.parametrize("function", [tiled, written_after_the_copy, strided])
def test_heads_stay_repeated_where_sharing_them_would_differ(function):
    assert "expand" in rewritten(function, [(B, H, T, D), (B, 2, T, D)])


def test_heads_that_change_before_the_backward_are_copied_but_not_repeated():
    calls = rewritten(written_before_the_backward, [(B, H, T, D), (B, 2, T, D)])
    assert "clone" in calls and "expand" not in calls


def rejoined_and_written(x):
    y = torch.cat([x[:, :2], x[:, 2:]], 1)
    y[0] = 0
    return x + y


@pytest.mark.parametrize(
    ("function", "goes"),
    [
        (lambda x: torch.cat([x[:, :2], x[:, 2:]], 1).sin(), True),
        (lambda x: torch.cat([x[:, :-1, :], x[:, -1:, :]], -2).sin(), True),
        (lambda x: torch.cat([x[:, 2:], x[:, :2]], 1).sin(), False),
        (lambda x: torch.cat([x[:, :2], x[:, 1:]], 1).sin(), False),
        (lambda x: torch.cat([x[:, :2], x[:, 2:]], 2).sin(), False),
        (lambda x: torch.cat([x[:, :2], x[:, 2:]], 1), False),
        (rejoined_and_written, False),
    ],
)
def test_a_tensor_that_is_cut_and_joined_again_is_itself(function, goes):
    assert ("cat" not in rewritten(lambda x: function(x.cos()), [(3, 4, D)])) == goes
