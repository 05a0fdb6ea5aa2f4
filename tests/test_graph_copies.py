"""The copies and masks that the rewriter spares attention and linears, and those that it must keep."""

import pytest
import torch
import torch.nn.functional as F
from compiled import backpropagate, fresh_dynamo, tensors_in  # noqa: F401

from xpunorm._integrations.graph.backends import xpunorm as backend

B, H, T, D = 2, 6, 5, 8
attend = F.scaled_dot_product_attention


def rewritten(function, shapes, trains=True, dtype=torch.float32, tolerance=1e-5):
    """The graph's calls by name, once its results, gradients and inputs have been compared with the function's."""
    graphs, outcomes = [], []

    def keeping(module, inputs):
        graphs.append(module.graph)
        return backend(module, inputs)

    for call in (torch.compile(function, backend=keeping, fullgraph=True), function):
        torch.manual_seed(0)
        leaves = [torch.randn(shape, dtype=dtype, requires_grad=trains) for shape in shapes]
        results = tensors_in(call(*(inputs := [each.clone() for each in leaves])))
        outcomes.append((results, inputs, backpropagate(results, leaves)))
    torch.testing.assert_close(*outcomes, atol=tolerance, rtol=tolerance)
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


def written_after_the_copy(q, k):
    copy = repeated(k)
    k.mul_(2)
    return attend(q, copy, copy)


def written_before_the_backward(q, k):
    out = attend(q, copy := repeated(k), copy)
    k.mul_(2)
    return out


@pytest.mark.parametrize("function", [tiled, written_after_the_copy, written_before_the_backward])
def test_heads_stay_repeated_where_sharing_them_would_differ(function):
    assert "expand" in rewritten(function, [(B, H, T, D), (B, 2, T, D)])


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
    assert ("cat" not in rewritten(function, [(3, 4, D)])) == goes


def joined(a, b, weight, bias):
    return F.linear(torch.cat([a, b], -1), weight, bias)


def joined_and_written(a, b, weight, bias):
    both = torch.cat([a, b], -1)
    a.mul_(2)
    return F.linear(both, weight, bias)


@pytest.mark.parametrize(
    ("function", "rows", "options", "splits"),
    [
        (joined, 128, {}, True),
        (joined, 128, {"dtype": torch.bfloat16, "tolerance": 0.125}, True),  # the last bit of a sum of 16 to 32
        (joined, 128, {"dtype": torch.float16}, False),
        (joined, 128, {"trains": True}, False),
        (joined, 4, {}, False),
        (joined_and_written, 128, {}, False),
    ],
)
def test_a_linear_reads_the_parts_of_a_joined_input(function, rows, options, splits):
    shapes = [(2, rows, 64), (2, rows, 128), (24, 192), (24,)]
    calls = rewritten(function, shapes, **{"trains": False, "tolerance": 1e-4} | options)
    assert ("linear_of_parts" in calls, "cat" not in calls) == (splits, splits)
