"""Each spelling that the rewriter knows, and each reason for which it leaves one alone."""

import inspect
from collections import Counter
from functools import partial, wraps

import pytest
import torch
import torch.nn.functional as F
from compiled import backpropagate, compiled, fresh_dynamo, tensors_in  # noqa: F401
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import xpunorm
from xpunorm._integrations.graph import probe
from xpunorm._integrations.graph.backends import xpunorm as backend

B, T, H, D = 2, 7, 3, 16
SHAPES = {
    **dict.fromkeys("xyz", (B, T, D)),
    **dict.fromkeys("wb", (D,)),
    **dict.fromkeys(("scale", "shift"), (B, 1, D)),
    **dict.fromkeys(("w1", "w2"), (24, D)),
    "b1": (24,),
    "q": (B, T, H, D),
    "k": (B, T, 1, D),
    **dict.fromkeys(("cos", "sin"), (T, 1, D)),
    **dict.fromkeys(("c", "s"), (T, 1, D // 2)),
    "matrices": (T, 1, D // 2, 2, 2),
}


@pytest.fixture(autouse=True)
def _on_the_formulas():
    """The kernels have the harness, and whole models run on them."""
    with xpunorm.use_backend("torch"):
        yield


def arguments(function, trains=True, dtype=torch.float32):
    names = inspect.signature(function).parameters
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(SHAPES[name], generator=generator).to(dtype).requires_grad_(trains) for name in names]


def outcome(function, like, trains):
    """The results, the inputs as they are afterwards, and the gradients."""
    leaves = arguments(like, trains)
    torch.manual_seed(5)
    results = tensors_in(function(*(inputs := [each.clone() for each in leaves])))
    return results, inputs, backpropagate(results, leaves)


def check(function, trains=True, **options):
    ours, stock = (
        outcome(compiled(function, fullgraph=True, **options), function, trains),
        outcome(function, function, trains),
    )
    torch.testing.assert_close(ours, stock, atol=1e-4, rtol=1e-4)
    assert [(each.stride(), each.requires_grad) for each in ours[0]] == [
        (each.stride(), each.requires_grad) for each in stock[0]
    ]
    return xpunorm.fusions(function, *(each.clone() for each in arguments(function, trains)))


def rms(x, eps=1e-3):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def ln(x):
    return F.layer_norm(x, (D,))


def halves(x, cos, sin):
    a, b = x.chunk(2, -1)
    return x * cos + torch.cat((-b, a), -1) * sin


def by_slices(x, c, s):
    out = torch.empty_like(x)
    out[..., 0::2] = x[..., 0::2] * c - x[..., 1::2] * s
    out[..., 1::2] = x[..., 0::2] * s + x[..., 1::2] * c
    return out


def by_matrices(x, matrices):
    pairs = x.reshape(*x.shape[:-1], -1, 1, 2)
    return (matrices[..., 0] * pairs[..., 0] + matrices[..., 1] * pairs[..., 1]).reshape(x.shape)


def by_complex_numbers(x, c, s):
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * torch.complex(c, s).conj()).flatten(-2)


def regrouping(x, c, s):
    a, b = x[..., 0::2], x[..., 1::2]
    return torch.cat((a * c - b * s, b * c + a * s), -1)


def centred(x, w, b):
    mean = x.mean(-1, keepdim=True)
    return w * ((x - mean) / torch.sqrt((x - mean).pow(2).mean(-1, keepdim=True) + 1e-3)) + b


def with_var_mean(x):
    variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
    return (x - mean) * (variance + 1e-3) ** -0.5


def in_place_spelling(x, y, w):
    total = x * 2
    total += y
    out = rms(total)
    out.mul_(w)
    return out, total


def by_frames(x, scale, shift, normalised=None):
    """As a causal video model modulates. Here each token is a frame."""
    frames = (ln(x) if normalised is None else normalised).unflatten(1, (T, 1))
    return (frames * (1 + scale.unsqueeze(1)) + shift.unsqueeze(1)).flatten(1, 2)


def two_blocks(x, y, w, w1, w2):
    total = x + y
    normalised = rms(total) * w
    return F.linear(normalised, w2) * F.gelu(F.linear(normalised, w1), approximate="tanh"), total


def written_afterwards(x, w, w1):
    out = F.linear(rms(x) * w, w1)
    out[:, 0] = 0
    return out


FUSED = {
    "functional": (lambda x, w: F.rms_norm(x, (D,), w), "rms_norm"),
    "two dimensions": (lambda x: F.layer_norm(x, (T, D)), "layer_norm"),
    "division": (lambda x, w: x / ((x * x).sum(-1, keepdim=True) / D + 1e-3).sqrt() * (1 + w), "rms_norm"),
    "reciprocal": (lambda x: (1 / (x.square().mean(-1) + 1e-3).sqrt()).unsqueeze(-1) * x, "rms_norm"),
    "weight first": (lambda x, w: w * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3), "rms_norm"),
    "flattened": (lambda x, w: rms(x.view(-1, D)).view(x.shape) * w, "rms_norm"),
    "groups": (lambda x, y, w: rms((x * F.silu(y)).view(B, T, 2, -1)).flatten(2) * w, "gated_rms_norm"),
    "centred": (centred, "layer_norm"),
    "var_mean": (with_var_mean, "layer_norm"),
    "modulation": (lambda x, w, scale, shift: ln(x) * w * (scale + 1) + shift, "layer_norm"),
    "addcmul": (lambda x, scale, shift: torch.addcmul(shift, ln(x), 1 + scale), "layer_norm"),
    "addcmul with itself": (lambda x, scale: torch.addcmul(n := ln(x), scale, n), "layer_norm"),
    "own product": (lambda x, scale, shift: (n := ln(x)) + n * scale + shift, "layer_norm"),
    "two modulations": (lambda x, scale, shift: ((n := ln(x)) * scale, n * (1 + shift)), "layer_norm layer_norm"),
    "modulation of each frame": (lambda x, scale, shift: by_frames(x, scale, shift), "layer_norm"),
    "weight, and then each frame's": (lambda x, w, scale: by_frames(x, scale, scale, rms(x) * w), "rms_norm"),
    "post-norm add": (lambda x, y, w: y + rms(x) * w, "rms_norm"),
    "gate": (lambda x, y, w: rms(x) * w * torch.sigmoid(y), "gated_rms_norm"),
    "scaled sum": (lambda x, y, b, scale: (t := y + scale * (x + b), ln(t)), "add_layer_norm"),
    "alpha": (lambda x, y: rms(torch.add(y, x, alpha=0.5)), "add_rms_norm"),
    "dropout that is off": (lambda x, y: ln(y + F.dropout(x, 0.5, training=False)), "add_layer_norm"),
    "dropout that is on": (lambda x, y: ln(y + F.dropout(x, 0.5)), "add_layer_norm"),
    "in place": (in_place_spelling, "add_rms_norm"),
    "scaled_add": (lambda x, y, scale: y + scale * x, "scaled_add"),
    "glu": (lambda x, y: y * F.gelu(x), "glu"),
    "linears": (lambda x, w, w1, w2, b1: (F.linear(n := rms(x) * w, w1, b1), n @ w2.T), "rms_norm_linear"),
    "gated linears": (two_blocks, "add_rms_norm_linear"),
    "written afterwards": (written_afterwards, "rms_norm_linear"),
    "halves": (lambda q, k, cos, sin: (halves(q, cos, sin), halves(k, cos, sin)), "qk_norm_rope"),
    "backwards": (lambda q, cos, sin: q * cos + torch.cat((q[..., 8:], -q[..., :8]), -1) * sin, "qk_norm_rope"),
    "signs in the table": (
        lambda q, cos, sin: q * cos + q.unflatten(-1, (2, -1)).flip(-2).flatten(-2) * sin,
        "qk_norm_rope",
    ),
    "partial": (lambda q, c, s: torch.cat((halves(q[..., :8], c, s), q[..., 8:]), -1), "qk_norm_rope"),
    "slices": (lambda q, w, c, s: by_slices(rms(q) * w, c, s), "qk_norm_rope"),
    "matrices": (lambda q, k, matrices: (by_matrices(rms(q), matrices), by_matrices(rms(k), matrices)), "qk_norm_rope"),
    "complex": (lambda q, c, s: by_complex_numbers(q, c, s), "qk_norm_rope"),
    "regrouping": (lambda q, c, s: regrouping(q, c, s), "qk_norm_rope"),
    "all heads": (lambda x, c, s: halves(rms(x).unflatten(-1, (2, 8)), c, s), "qk_norm_rope"),
    "joined tokens": (
        lambda q, w, cos, sin: halves(torch.cat((rms(q[:, :2]) * w, rms(q[:, 2:])), 1), cos, sin),
        "qk_norm_rope qk_norm_rope",
    ),
    "our module": (lambda x, y, w, w1: F.linear(xpunorm.add_rms_norm(x, y, w)[0], w1), "add_rms_norm_linear"),
}


# When training, a returned tensor keeps its own place in autograd, and so these fuse less.
RETURN_THEIR_PARTS = ("scaled sum", "in place", "linears", "gated linears", "halves", "matrices")


def joined_up(function):
    """With one result, which is made from all of the function's."""

    @wraps(function)
    def whole(*inputs):
        return sum(each.sin().sum() for each in function(*inputs))

    return whole


def graph_of(function, inputs, **options):
    graphs = []
    torch.compile(function, backend=lambda graph, example: graphs.append(graph) or backend(graph, example), **options)(
        *inputs
    )
    return [node for node in graphs[0].graph.nodes if node.op.startswith("call")]


@pytest.mark.parametrize("name", FUSED)
def test_a_spelling_becomes_our_call(name):
    function, calls = FUSED[name]
    report = check(function)
    if name in RETURN_THEIR_PARTS:
        assert report.fused != Counter(calls.split())
        assert check(joined_up(function)).fused == Counter(calls.split())
        report = check(function, trains=False)
    assert report.skipped == {} and report.fused == Counter(calls.split())
    left = {
        getattr(node.target, "__name__", node.target) for node in graph_of(function, arguments(function, trains=False))
    }
    assert not left & {"add", "sub", "rsqrt", "linear"} and ("mul" not in left or name == "in place")


@pytest.mark.parametrize("name", ["division", "modulation", "scaled sum", "flattened", "joined tokens", "our module"])
def test_it_holds_with_sizes_that_vary(name):
    function, calls = FUSED[name]
    inputs = arguments(function, trains=False)
    for each in inputs:
        for dim in (dim for dim, size in enumerate(each.shape) if size == T):
            torch._dynamo.mark_dynamic(each, dim)  # which raises if anything fixes the size
    assert list(xpunorm.fusions(function, *inputs).fused) == calls.split()[:1]
    longer = [torch.randn([11 if size == T else size for size in each.shape]) for each in inputs]
    with torch._dynamo.config.patch(error_on_recompile=True):
        torch.testing.assert_close(compiled(function)(*longer), function(*longer), atol=1e-4, rtol=1e-4)


def statistic_is_returned(x):
    rstd = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3)
    return x * rstd, rstd


def statistic_is_written(x):
    variance = x.pow(2).mean(-1, keepdim=True)
    variance[0] = 1
    return x * torch.rsqrt(variance + 1e-3)


def input_is_written_between(x):
    rstd = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3)
    x[0] = 1
    return x * rstd


def statistic_has_no_gradient(x):
    with torch.no_grad():
        rstd = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3)
    return x * rstd


LEFT_ALONE = {
    "eps outside": (lambda x: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 1e-12), "does not simply scale"),
    "unbiased": (lambda x: (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True) + 1e-3).sqrt(), "biased"),
    "another dimension": (lambda x: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-3), "of each row"),
    "another tensor": (lambda x, y: y * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3), "rows that it measures"),
    "detached": (lambda x: x * torch.rsqrt(x.detach().pow(2).mean(-1, keepdim=True) + 1e-3), "rows that it measures"),
    "rounded on purpose": (lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3).bfloat16(), "narrower"),
    "read elsewhere": (statistic_is_returned, "something else reads"),
    "no gradient": (statistic_has_no_gradient, "mode is switched"),
    "written": (statistic_is_written, "inner values"),
    "unit length": (lambda x: x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + 1e-3), "a row's length"),
    "std": (lambda x: (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 1e-3), "torch's std"),
    "group_norm": (lambda x: F.group_norm(x, 1), "no group_norm"),
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_what_is_not_our_formula_is_left_alone(name):
    function, reason = LEFT_ALONE[name]
    report = check(function)
    ((place, why),) = report.skipped.items()
    assert report.fused == {} and reason in why and place.startswith("test_graph_rules.py:") and why in repr(report)


def test_an_input_that_is_written_between_two_reads_is_read_twice():
    assert "writes to one of its inputs" in str(check(input_is_written_between, trains=False))


def test_an_input_that_is_written_later_still_has_its_gradient():
    def function(x):
        x = x.bfloat16()
        out = rms(x.float())  # whose backward needs only the copy
        x[0] = 1
        return out, x

    assert check(function).fused == {"rms_norm": 1}


def test_a_rotation_may_be_written_over_its_input():
    def function(q, cos, sin):
        q[:, 2:] = halves(q[:, 2:], cos.detach()[2:], sin.detach()[2:])
        return q

    assert check(function).fused == {"qk_norm_rope": 1}


def test_a_sum_that_is_written_later_stays_out_of_a_norm_that_would_keep_it():
    def function(x, y):
        total = x.bfloat16() + y.bfloat16()
        out = rms(total.float())
        total[0] = 1
        return out, total

    assert check(function).fused == {"rms_norm": 1}
    assert check(function, trains=False).fused == {"add_rms_norm": 1}


def test_a_sum_that_is_written_before_its_norm_stays_out_of_it():
    def function(x, y):
        total = x + y
        total[0] = 1
        return ln(total)

    assert check(function, trains=False).fused == {"layer_norm": 1}


def test_a_node_is_not_moved_ahead_of_a_write_to_its_input():
    def function(x, y, z):
        total = x + y
        late = z.sin()
        first_reader = total.cos()
        late[0] = 1
        return ln(total) * late.exp(), first_reader

    assert check(function, trains=False).fused == {"layer_norm": 1}


def test_rotations_that_join_both_keep_their_gradients():
    def function(q, k, cos, sin):
        cos, sin = cos[None, :1], sin[None, :1]
        parts = torch.cat((rms(q[:, :2]), rms(q[:, 2:])), 1)
        return halves(parts, cos, sin)[:, 2:] * halves(rms(k[:, 2:]), cos, sin)

    assert check(function).fused == {"qk_norm_rope": 2}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.func.grad(lambda x: rms(x).sin().sum())(x),
        lambda x, w: torch.vmap(lambda x: ln(x) * w)(x),
        lambda x, y: torch.cond(x.sum() > 0, lambda x: rms(x), lambda x: ln(x), (x + y,)),
        lambda x, w: F.fractional_max_pool2d(x, 2, (3, 5)) - F.fractional_max_pool2d(x, 2, (3, 5)),
    ],
    ids=["grad", "vmap", "cond", "hidden randomness"],
)
def test_what_it_cannot_see_into_runs_as_it_did(function):
    assert check(function, trains=False).fused == {}


def test_a_jagged_tensor_is_left_alone():
    def function(x):
        return ln(x + x * 2) * F.silu(x)

    x = torch.nested.nested_tensor([torch.randn(3, D), torch.randn(5, D)], layout=torch.jagged)
    torch.testing.assert_close(compiled(function)(x).values(), function(x).values())
    assert "subclass" in str(xpunorm.fusions(function, x))


def test_inputs_that_overlap_only_in_a_later_call():
    def function(x, y):
        rstd = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3)
        y.mul_(2)
        return x * rstd

    fast, (x, y) = compiled(function), arguments(function, trains=False)
    fast(x, y)
    torch.testing.assert_close(fast((a := x.clone()), a[:]), function((b := x.clone()), b[:]))


def test_a_shape_that_depends_on_values_is_left_alone():
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert "shape is not known" in str(check(lambda x: rms(x[x[..., 0] > 0])))


@pytest.mark.parametrize(
    "function",
    [
        lambda q, cos, sin: q * cos + torch.cat((-q[..., 8:], q[..., :8]), -1).flip(1) * sin,
        lambda q, cos, sin: q * cos + torch.cat((-q[..., 4:], q[..., :4]), -1) * sin,
        lambda q, cos, sin: q * cos + q * sin,
    ],
    ids=["across tokens", "uneven parts", "no pairs"],
)
def test_what_only_looks_like_a_rotation_is_not_made_one(function):
    assert "qk_norm_rope" not in check(function).fused


def test_a_gradient_that_differs_is_found_by_the_probe(monkeypatch):
    def no_gradient_for_the_statistic(input, normalized_shape, eps, **options):
        return input * torch.rsqrt(input.detach().pow(2).mean(-1, keepdim=True) + eps)

    no_gradient_for_the_statistic.__module__ = xpunorm.functional.__name__
    monkeypatch.setattr(xpunorm.functional, "rms_norm", no_gradient_for_the_statistic)
    assert "gradients differ" in str(check(lambda x: rms(x)))


def test_a_probe_is_small_and_leaves_the_random_state(monkeypatch):
    sizes, difference = [], probe.difference
    monkeypatch.setattr(probe, "difference", lambda sample: sizes.extend(sample.leaves) or difference(sample))
    x, w, w1 = (torch.empty(shape, device="meta") for shape in ((64, 4096, 4096), (4096,), (32768, 4096)))
    state = torch.get_rng_state()
    report = xpunorm.fusions(lambda: F.linear(rms(x.view(-1, 4096)).view(x.shape) * w, w1))
    assert report.fused == {"rms_norm_linear": 1} and torch.equal(state, torch.get_rng_state())
    assert max(torch.Size(leaf.shape).numel() for leaf in sizes) <= 36 * 4096


@pytest.mark.parametrize(
    "function",
    [
        lambda x: rms(x.transpose(0, 1)).transpose(0, 1).view(-1),
        lambda x, y: (total := x.transpose(0, 1) + y.transpose(0, 1), ln(total)),
        lambda x: F.dropout(rms(x.transpose(0, 1)), 0.5).contiguous(),
        lambda x: (rms(x.transpose(0, 1)) * 2).as_strided((B * T * D,), (1,)),
        lambda q, cos, sin: halves(q.permute(2, 0, 1, 3), cos[:, 0], sin[:, 0]),
    ],
    ids=["view", "returned", "dropout's mask", "as_strided", "heads first"],
)
def test_strides_that_something_relies_on_are_kept(function):
    assert check(function).fused


def test_a_result_that_needs_no_gradient_gets_none():
    def function(q, k, cos, sin):
        cos, sin = cos.detach(), sin.detach()
        return halves(q, cos, sin), halves(k.detach(), cos, sin)

    assert check(function).fused == {"qk_norm_rope": 1}


def test_idle_nodes_and_repeated_views_go():
    def function(x, y):
        unused = x * y  # noqa: F841
        inner = (x.float()[:, :].sin() * 1.0).cos()
        return inner[0] - F.dropout(inner, 0.0).to("cpu").view(B, T, D)[0].exp()

    calls = [getattr(node.target, "__name__", node.target) for node in graph_of(function, arguments(function))]
    assert calls == ["sin", "cos", "getitem", "exp", "sub"]


def repeated_across_a_write(x):
    before = x.sin()
    x.add_(1)
    return before - x.sin()


def one_of_two_is_written(x):
    a, b = x.sin(), x.sin()
    a[0] = 0
    return a - b


def a_product_with_one_is_written(x):
    y = x * 1.0
    y[0] = 0
    return x + y


def repeated_in_another_mode(x, w1):
    with torch.autocast("cpu", torch.bfloat16):
        rounded = F.linear(x, w1)
    return F.linear(x, w1) - rounded


def written_through_dropout_that_is_off(x):
    a, b = x.sin(), x.sin()
    F.dropout1d(a, 0.5, training=False)[0].add_(1)
    return a - b


def written_through_a_view(x, y):
    total = x * 2
    row = total[0]
    total += y
    return row + 1


@pytest.mark.parametrize(
    "function",
    [
        repeated_across_a_write,
        one_of_two_is_written,
        a_product_with_one_is_written,
        repeated_in_another_mode,
        written_through_a_view,
        written_through_dropout_that_is_off,
        lambda x: torch.rand_like(x) - torch.rand_like(x) + F.dropout(x, 0.5) - F.dropout(x, 0.5),
        lambda x: (F.relu(x.sin(), True) - x.sin(), torch.neg(x, out=x.cos()) + x.cos()),
        lambda x: x * 2 + x * 2.0 + (x > 0) * 1.0 + (x > 0) * 1,
    ],
)
def test_nodes_that_only_look_needless_stay(function):
    check(function, trains=False)


def test_results_that_are_equal_do_not_share_memory():
    results = compiled(lambda x: (x.sin(), x.sin(), x.sin().view(-1), F.dropout(x * 1.0, 0.5, False)))(
        x := torch.randn(4, requires_grad=True)
    )
    assert len({each.data_ptr() for each in (x, *results)}) == 5


SELECTIVE = partial(create_selective_checkpoint_contexts, [torch.ops.aten.sin.default])


@pytest.mark.parametrize(
    "options", [{}, {"use_reentrant": True}, {"context_fn": SELECTIVE}], ids=lambda each: "".join(each)
)
def test_dropout_in_a_checkpoint_is_recomputed_with_its_own_mask(options):
    keywords = {"use_reentrant": False} | options

    def inner(x, w):
        return F.dropout(rms(x) * w, 0.5).sin()

    def function(x, w):
        return checkpoint(lambda x, w: checkpoint(inner, x, w, use_reentrant=False) * x, x, w, **keywords)

    def gradients(call):
        torch.manual_seed(0)
        call(*(inputs := arguments(function))).sum().backward()
        return [each.grad for each in inputs], torch.rand(1)

    torch.testing.assert_close(gradients(compiled(function, fullgraph=True)), gradients(function), atol=1e-4, rtol=1e-4)
    assert xpunorm.fusions(function, *arguments(function)).fused == {"rms_norm": 1}


def test_compiling_inside_a_checkpoint_saves_nothing_in_it():
    def function(x, w):
        return rms(x, 0.125) * w  # an eps that no other test has had probed

    fast = compiled(function)
    torch.testing.assert_close(
        outcome(lambda x, w: checkpoint(fast, x, w, use_reentrant=False), function, True),
        outcome(function, function, True),
    )


def test_a_rule_that_fails_leaves_a_graph_that_runs(monkeypatch):
    monkeypatch.setattr(probe, "difference", None)
    with pytest.warns(UserWarning, match=r"its rule norms\.from_arithmetic failed: TypeError"):
        assert check(lambda x: rms(x)).fused == {}


def test_a_node_is_not_taken_for_what_it_is_named():
    graph = torch.fx.symbolic_trace(lambda layer_norm, add: layer_norm * add)
    assert backend(graph, [])(2, 3) == 6


def test_fusions_counts_each_graph_as_often_as_it_runs():
    def layer(x):
        out = rms(x)
        torch._dynamo.graph_break()
        return ln(out)

    for _ in range(2):
        assert xpunorm.fusions(lambda x: layer(layer(x)), torch.randn(2, D)).fused == {"rms_norm": 2, "layer_norm": 2}
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module or a function, got str"):
        xpunorm.fusions("model")
