"""Programs whose meaning a careless rewrite would change. Each must behave as under `backend="eager"`."""

import copy

import pytest
import torch
import torch.nn.functional as F
import whole_models
from compiled import compiled, fresh_dynamo, tensors_in  # noqa: F401
from torch.utils.checkpoint import checkpoint

import xpunorm
from xpunorm._integrations.graph import backends

D = 16
attend = F.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def _on_the_formulas(monkeypatch):
    monkeypatch.setenv("XPUNORM_BACKEND", "torch")


@pytest.fixture(params=["xpunorm", "xpunorm_inductor"])
def either(request):
    """Inductor makes one autograd node of a whole graph, so what is about autograd's nodes takes only the first."""
    return getattr(backends, request.param)


def assert_as_eager(use, backend=backends.xpunorm, tolerance=1e-4, **options):
    """`use` is given `torch.compile`, and returns all that is to be compared."""
    results = []
    for each in ("eager", backend):
        torch._dynamo.reset()
        torch.manual_seed(0)
        results.append(use(lambda function, each=each: torch.compile(function, backend=each, **options)))
    torch.testing.assert_close(results[1], results[0], atol=tolerance, rtol=tolerance, equal_nan=True)


def random(*shape, dtype=torch.float32):
    return torch.randn(shape or (2, 5, D)).to(dtype).requires_grad_()


def rstd(x, eps=1e-6):
    return torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def rms(x):
    return x * rstd(x)


def rope(x, cos, sin):
    return x * cos + torch.cat((-x[..., D // 2 :], x[..., : D // 2]), -1) * sin


def repeated(x, times=3):
    batch, heads, *rest = x.shape
    return x[:, :, None].expand(batch, heads, times, *rest).reshape(batch, heads * times, *rest)


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_hidden_states_have_their_gradients(family):
    model, inputs = whole_models.build(family)

    def use(compile):
        states = compile(copy.deepcopy(model))(**inputs, output_hidden_states=True).hidden_states
        return torch.autograd.grad(states[-1].sin().sum(), states)

    assert_as_eager(use)


RETURNED = {
    "the sum": lambda x, y: (total := x + y, rms(total)),
    "a view of the input": lambda x, y: (rows := x.view(-1, D), rms(rows).view(x.shape) * y[0, 0]),
    "a whole view": lambda x, y: (same := x.view(x.shape), same * y + x),
    "a cast": lambda x, y: (wide := x.bfloat16().float(), rms(wide)),
    "a factor": lambda x, y: (factor := 1 + y, F.layer_norm(x, (D,)) * factor),
    "one of two equal views": lambda x, y: (turned := x.transpose(0, 1), turned.sin() + x.transpose(0, 1).cos()),
    "repeated keys": lambda x, y: (k := repeated(y[:, None]), attend(repeated(x[:, None]).sin(), k, k)),
}


@pytest.mark.parametrize("function", RETURNED.values(), ids=RETURNED)
def test_a_returned_tensor_keeps_its_place_in_autograd(function):
    def use(compile):
        inner, out = compile(function)(*(inputs := [random(), random()]))
        return torch.autograd.grad(out.sin().sum(), [inner, *inputs], allow_unused=True)

    assert_as_eager(use)


HOOKED = {
    "a whole view": lambda f: f.view_as(f),
    "a product with one": lambda f: f * 1.0,
    "equal work": lambda f: f.cos(),
    "a sum": lambda f: f + f.cos(),
}


@pytest.mark.parametrize("made", HOOKED.values(), ids=HOOKED)
def test_a_hook_reaches_only_its_own_tensor(either, made):
    def function(x):
        f = x.sin()
        h = made(f)
        h.register_hook(lambda gradient: 3 * gradient)
        return rms(h) + f * f.cos()

    assert_as_eager(lambda compile: torch.autograd.grad(compile(function)(x := random()).sum(), x), either)


NEARLY_FUSABLE = {
    "clamp": lambda x: x.clamp(-10, 10) * rstd(x),
    "nan_to_num": lambda x: (y := x / (x > 0)).nan_to_num() * rstd(y),
    "hardtanh": lambda x: F.hardtanh(x, -50, 50) * rstd(x),
    "clamped mean": lambda x: (x - x.mean(-1, keepdim=True).clamp(-9, 9)) * (x.var(-1, False, True) + 1e-6).rsqrt(),
    "a faint term": lambda x: (x + 1e-17 * x * x * x) * rstd(x),
    "floored quotient": lambda x: torch.div(x, (x.pow(2).mean(-1, keepdim=True) + 1e-6).sqrt(), rounding_mode="floor"),
    "another 16-bit dtype": lambda x: (y := x.bfloat16()).half().bfloat16() * rstd(y),
    "a wider weight": lambda x: F.rms_norm(x * 1e-11, (D,)) * x[0, 0].sign().double(),
}


@pytest.mark.parametrize("name", NEARLY_FUSABLE)
def test_what_tame_numbers_hide_still_counts(either, name):
    if (name, either) == ("another 16-bit dtype", backends.xpunorm_inductor):
        pytest.skip("Inductor itself leaves out such casts")
    assert_as_eager(lambda compile: compile(NEARLY_FUSABLE[name])(1e7 * torch.randn(2, 5, D)), either)


CHANGING = {
    "a divisor": (lambda x, n: (x / n) * rstd(x), (2, 1, 3)),
    "a term": (lambda x, n: (x + n) * rstd(x), (2, 0, 3)),
    "a power": (lambda x, n: x**n * rstd(x), (2, 1, 3)),
    "a count": (lambda x, n: x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) / n + 1e-6), (2, D, 3)),
    "eps, twice": (lambda x, n: (x * n) * rstd(x, n), (2, 1, 3)),
    "eps": (lambda x, n: x * rstd(x, n), (0.5, 0.25, 2.0)),
    "an offset": (lambda x, n: rms(x) * (x[0, 0] + n), (0.5, 1.0, 2.0)),
    "a term of a rotation": (lambda x, n: rope(x, x[0].cos(), x[0].sin()) + n, (2, 0, 3)),
    "a rotation's alpha": (lambda x, n: torch.add(x * x[0].cos(), x.roll(8, -1) * x[0].sin(), alpha=n), (2, 1, 3)),
}


@pytest.mark.parametrize("name", CHANGING)
def test_a_number_that_changes_between_calls(either, name):
    function, numbers = CHANGING[name]
    assert_as_eager(lambda compile: [*map(compile(function), torch.randn(3, 2, 5, D), numbers)], either)


FILLING = {
    "cat": lambda a, b, w, buffer: F.linear(torch.cat([a, b], -1, out=buffer), w),
    "a sum": lambda a, b, w, buffer: rms(torch.add(a.repeat(1, 2), b.repeat(1, 2), out=buffer)),
    "a product with one": lambda a, b, w, buffer: torch.mul(torch.cat([a, b], -1), 1, out=buffer).sin(),
}


@pytest.mark.parametrize("function", FILLING.values(), ids=FILLING)
def test_out_is_filled(either, function):
    def use(compile):
        given = [torch.randn(shape) for shape in ((256, 64), (256, 64), (8, 128), (256, 128))]
        return compile(function)(*given), given

    assert_as_eager(use, either)


def test_keys_that_are_repeated_with_gradients_off_get_none(either):
    def function(q, k):
        with torch.no_grad():
            keys = repeated(k)
        return attend(q, keys, keys)

    def use(compile):
        out = compile(function)(*(inputs := [random(2, 6, 5, D), random(2, 2, 5, D)]))
        return torch.autograd.grad(out.sin().sum(), inputs, allow_unused=True, materialize_grads=True)

    assert_as_eager(use, either)


def test_data_that_is_replaced():
    def function(x, state):
        old, normalised = state * 1.0, rms(state)
        state.data = 2 * x
        return old - state, normalised - rms(state)

    assert_as_eager(lambda compile: compile(function)(torch.randn(5, D), torch.randn(5, D)))


def test_a_function_that_keeps_its_argument_and_writes_to_it_later():
    kept = []
    keep = torch.compiler.allow_in_graph(lambda x: kept.append(x) or x.sum())
    write = torch.compiler.allow_in_graph(lambda x: kept.pop().add_(1).sum() * 0 + x)

    def function(x):
        h = x.sin()
        total = keep(h)
        factor, old = rstd(h), h * 1.0
        total = write(total)
        return h * factor, old + total

    assert_as_eager(lambda compile: compile(function)(torch.randn(5, D)))


@pytest.mark.parametrize("dropout", [F.dropout, F.dropout1d, lambda h, p: F.alpha_dropout(h, p, True)])
def test_dropout_of_zero_returns_its_operand(dropout):
    def function(x, p):
        h = x.sin()
        y = dropout(h, p)
        y += 1
        return h + x.sin()

    assert_as_eager(lambda compile: [*map(compile(function), torch.randn(2, 5, D), (0.5, 0.0))])


@pytest.mark.parametrize("check", ["assert int(mask.sum()) == 3", "torch._check(mask.nonzero().size(0) == 3)"])
def test_an_assertion_still_raises(either, check):
    if either is backends.xpunorm_inductor and "_check" in check and torch.__version__ < "2.13":
        pytest.skip("Inductor itself drops this check")
    exec(f"def function(mask):\n {check}\n return mask * 2", names := {"torch": torch})  # past pytest's own `assert`
    fast = torch.compile(names["function"], backend=either, fullgraph=True)
    assert fast(torch.tensor([1, 1, 1, 0])).tolist() == [2, 2, 2, 0]
    with pytest.raises((RuntimeError, AssertionError)):
        fast(torch.tensor([1, 1, 1, 1]))


def test_an_unused_index_still_raises():
    fast = compiled(lambda x, at: (x.index_select(0, at), x.sin())[1])
    with pytest.raises(IndexError):
        fast(torch.randn(3), torch.tensor([7]))


def causal():
    return torch.ones(5, 5, dtype=torch.bool).tril()


ATTENDING = {
    "one query head": lambda q, k: attend(q[:, :1], repeated(k), repeated(k)),
    "one query head and token": lambda q, k: attend(q[:, :1, :1], repeated(k), repeated(k), k[:, :1, :1, :5]),
    "one batch of queries": lambda q, k: attend(q[:1, :, :1], repeated(k), repeated(k), k[:, :1, :1, :5]),
    "no scale": lambda q, k: attend(q, q, q, causal(), scale=0.0),
    "a negative scale": lambda q, k: attend(q, q, q, causal(), scale=-1.0),
}


@pytest.mark.parametrize("function", ATTENDING.values(), ids=ATTENDING)
def test_unusual_attention(either, function):
    assert_as_eager(lambda compile: compile(function)(torch.randn(2, 6, 5, D), torch.randn(2, 2, 5, D)), either)


def test_a_linear_of_joined_parts_rounds_once(either):
    a, b = torch.zeros(2, 256, 64, dtype=torch.bfloat16)
    a[:, 0], a[:, 1], b[:, 0] = 256, 1, -256
    fast = torch.compile(lambda a, b, w: F.linear(torch.cat([a, b], -1), w), backend=either)
    assert fast(a, b, torch.ones(8, 128, dtype=torch.bfloat16)).unique().tolist() == [1]


READING_A_BUFFER = {
    "an offset weight": lambda x, state: rms(x) * (1 + state[0, 0]),
    "a bias": lambda x, state: F.layer_norm(x, (D,)) * x.cos() + state[0, 0],
    "rows that are cast": lambda x, state: rms(state.float()) * x[0, 0],
    "rows that are summed": lambda x, state: x + x.sin() * (state.float() + x[0, 0]),
    "a gate": lambda x, state: F.silu(state.float()) * x,
    "rows of a linear": lambda x, state: F.linear(rms(state.float()), x[0]),
}


@pytest.mark.parametrize("outside", [False, True], ids=["in the graph", "between the calls"])
@pytest.mark.parametrize("name", READING_A_BUFFER)
def test_two_calls_before_one_backward_with_a_buffer_that_changes(name, outside):
    def function(x, state):
        if not outside:
            state.add_(1)
        return READING_A_BUFFER[name](x, state)

    def use(compile):
        fast, x, state = compile(function), random(), torch.randn(2, 5, D).bfloat16()
        first = fast(x, state)
        state.add_(outside)
        return torch.autograd.grad((first.sin() + fast(x, state)).sum(), x)

    assert_as_eager(use, tolerance=0.05)  # a fused call does not round `1 + state` to bfloat16


def test_two_calls_before_one_backward_with_a_kv_cache():
    def function(q, new, cache):
        cache[:, :, :1] = new
        return attend(q, repeated(cache), repeated(cache))

    def use(compile):
        fast, q, cache = compile(function), random(2, 6, 5, D), torch.randn(2, 2, 5, D)
        return torch.autograd.grad(sum(fast(q, new, cache).sin().sum() for new in torch.randn(2, 2, 2, 1, D)), q)

    assert_as_eager(use)


TURNED = {
    "a norm": lambda x: rms(x.transpose(0, 1)),
    "a rotation": lambda x: rope(x[None].transpose(1, 2), x[:, 0].cos(), x[:, 0].sin()),
    "a copy of a norm": lambda x: rms(x.transpose(0, 1)).reshape(-1),
}


@pytest.mark.parametrize("inside", [False, True], ids=["returned", "in the graph"])
@pytest.mark.parametrize("made", TURNED.values(), ids=TURNED)
def test_a_result_is_a_view_only_if_it_was_one(made, inside):
    def function(x, adapter):
        with torch.no_grad():
            h = made(x)
        return h.add_(adapter) if inside else h

    def use(compile):
        h = compile(function)(torch.randn(2, 5, D), adapter := random(1))
        h += adapter
        return h, h.stride(), torch.autograd.grad(h.sin().sum(), adapter)

    assert_as_eager(use)


RESHAPING = {
    "transpose_": lambda out: out.transpose_(0, 1).transpose(0, 1).view(-1),
    "squeeze_": lambda out: out.squeeze_(2),
    "t_ of a view": lambda out: out[:, 0, 0].t_(),
    "resize_": lambda out: out.resize_(4),
}


@pytest.mark.parametrize("change", RESHAPING.values(), ids=RESHAPING)
def test_a_later_change_of_shape(either, change):
    def function(x, w):
        out, total = F.linear(rms(x), w), x + x.sin()
        normalised = rms(total)
        return change(out), change(total), normalised

    assert_as_eager(lambda compile: compile(function)(torch.randn(D, D, 1, D), torch.randn(D, D)), either)


APART = {
    "q and k": lambda x, y, w: tuple(rope(each.exp()[None], w.detach(), w.detach().sin()) for each in (x, y)),
    "two heads": lambda x, y, w: (F.linear(n := rms(x.detach()), w), F.linear(n, y[0])),
    "a sum and its norm": lambda x, y, w: ((total := x + y).sin(), rms(total)),
    "a sum with a bias": lambda x, y, w: ((total := x + (y + w[0])).sin(), total.cos()),
    "an add after a frozen norm": lambda x, y, w: ((total := x + rms(y.detach())).sin(), total.cos()),
    "equal work": lambda x, y, w: (x.exp() * y, x.exp() * w),
}


@pytest.mark.parametrize("function", APART.values(), ids=APART)
def test_two_results_each_have_a_backward_of_their_own(function):
    def use(compile):
        for each in compile(function)(*(inputs := [random(), random(), random(5, D)])):
            each.sin().sum().backward()
        return [each.grad for each in inputs]

    assert_as_eager(use)


def test_two_heads_each_give_the_gradient_of_their_own_weight():
    def use(compile):
        weights = [random(5, D), random(5, D)]
        heads = compile(lambda x, a, b: (F.linear(n := rms(x), a), F.linear(n, b)))(random(), *weights)
        return [torch.autograd.grad(head.sum(), weight) for head, weight in zip(heads, weights, strict=True)]

    assert_as_eager(use)


def test_a_checkpoint_that_is_given_the_sum():
    def function(x, y):
        total = x + y
        return checkpoint(torch.sin, total, use_reentrant=False) * rms(total)

    def use(compile):
        return torch.autograd.grad(tensors_in(compile(function)(*(inputs := [random(), random()])))[0].sum(), inputs)

    assert_as_eager(use)
    assert xpunorm.fusions(function, random(), random()).fused == {"rms_norm": 1}
