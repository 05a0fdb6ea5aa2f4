"""What torch's norms take, ours take, whatever the cache holds."""

import io

import numpy
import pytest
import torch
import torch.nn.functional as F

import xpunorm as X
from xpunorm._runtime import cache, observe

x, w, m = torch.randn(4, 8), torch.randn(8), torch.randn(5, 8)


@pytest.fixture(scope="module")
def op_infos():
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    return {info.name.rpartition(".")[2]: info for info in op_db if info.name.startswith("nn.functional.")}


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_torchs_own_samples(backend, device, op_infos, name, dtype):
    samples = list(op_infos[name].sample_inputs(device, dtype, requires_grad=True))
    assert len(samples) >= 5
    for sample in (*samples, *(each.noncontiguous() for each in samples)):
        arguments = (sample.input, *sample.args)
        leaves = [each for each in arguments if isinstance(each, torch.Tensor)]
        wide = [each.cpu().double() if isinstance(each, torch.Tensor) else each for each in arguments]
        eps = {"eps": torch.finfo(torch.float32).eps} if name == "rms_norm" and len(arguments) < 4 else {}
        got, wanted = (
            getattr(X, name)(*arguments, **sample.kwargs, backend=backend),
            getattr(F, name)(*wide, **eps | sample.kwargs),
        )
        grad = torch.randn_like(got)
        pairs = zip(
            (got, *torch.autograd.grad(got, leaves, grad)),
            (wanted, *torch.autograd.grad(wanted, leaves, grad.cpu().double())),
            strict=True,
        )
        # The contract's scale for the input's gradient is max |dy * w * rstd|, which is large for a narrow row.
        rows = wide[0].detach().flatten(-len(sample.args[0])) if got.numel() else torch.ones(1, 1)
        spread = rows.var(-1, correction=0) if name == "layer_norm" else rows.square().mean(-1)
        weight = leaves[1].abs().max().item() if got.numel() and len(leaves) > 1 else 1
        dx = (grad.abs().max().item() if got.numel() else 0) * weight * spread.clamp(min=1e-5).rsqrt().max().item()
        for at, (ours, theirs) in enumerate(pairs):
            size = theirs.nan_to_num().abs().max().item() if theirs.numel() else 0
            tolerance = 8 * (torch.finfo(dtype).eps * max(size, 1) + torch.finfo(torch.float32).eps * dx * (at == 1))
            torch.testing.assert_close(ours.cpu(), theirs.to(dtype).cpu(), rtol=0, atol=tolerance, equal_nan=True)


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
def test_torchs_own_error_inputs(op_infos, name):
    from torch.testing._internal.common_methods_invocations import error_inputs_native_layer_norm

    errors = list((op_infos[name].error_inputs_func or error_inputs_native_layer_norm)(op_infos[name], "cpu"))
    assert len(errors) >= 3
    for error in errors:
        sample = error.sample_input
        with pytest.raises(error.error_type, match=name):
            getattr(X, name)(sample.input, *sample.args, **sample.kwargs)


@pytest.mark.parametrize(
    "eps", [-0.01, -100.0, 0, True, float("inf"), float("nan"), 1e300, numpy.float32(0.5), torch.tensor(0.5)], ids=repr
)
def test_any_eps_that_torch_takes(backend, device, eps):
    input, matrix = x.to(device), m.to(device)
    for name in ("rms_norm", "layer_norm"):
        torch.testing.assert_close(
            getattr(X, name)(input, (8,), eps=eps, backend=backend),
            getattr(F, name)(input, (8,), eps=eps),
            equal_nan=True,
        )
    got = X.rms_norm_linear(input, None, matrix, eps=eps, fuse=backend != "torch", backend=backend)
    torch.testing.assert_close(got, F.rms_norm(input, (8,), eps=eps) @ matrix.T, equal_nan=True)


@pytest.mark.parametrize("eps", [torch.tensor(0.5), numpy.array(0.5)], ids=["tensor", "array"])
def test_an_eps_that_is_changed_in_place(eps):
    for _ in range(2):
        eps *= 4
        torch.testing.assert_close(X.rms_norm(x, (8,), eps=eps), F.rms_norm(x, (8,), eps=float(eps)))
        torch.testing.assert_close(X.linear_rms_norm(x, m, eps=eps), F.rms_norm(x @ m.T, (5,), eps=float(eps)))


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"normalized_shape": (numpy.int64(8),)}, None),
        ({"normalized_shape": [numpy.int32(8)]}, None),
        ({"normalized_shape": (torch.tensor(8),)}, None),
        ({"normalized_shape": (torch.tensor([8]),)}, None),
        ({"normalized_shape": torch.Size([8])}, None),
        ({"group_size": numpy.int64(8)}, None),
        ({"eps": 1, "weight_offset": False}, None),
        ({"eps": 1 + 0j}, None),
        ({"normalized_shape": (8.0,)}, "normalized_shape must be a sequence of ints"),
        ({"normalized_shape": (numpy.float32(8),)}, "normalized_shape must be a sequence of ints"),
        ({"group_size": 8.0}, "group_size must be an int"),
        ({"eps": torch.ones(1)}, "eps must be a number"),
        ({"eps": torch.ones((), requires_grad=True)}, "eps must be a number"),
    ],
    ids=str,
)
def test_the_answer_does_not_depend_on_the_cache(fresh_plans, options, error, warm):
    usual = {"normalized_shape": (8,), "eps": 1.0, "group_size": 8}
    wanted = X.rms_norm(x, **usual)
    if not warm:
        cache.forget()
    if error is None:
        assert torch.equal(X.rms_norm(x, **usual | options), wanted)
    else:
        with pytest.raises(TypeError, match=error):
            X.rms_norm(x, **usual | options)


def test_a_module_of_numpy_sizes():
    torch.testing.assert_close(X.nn.LayerNorm(numpy.int64(8))(x), F.layer_norm(x, (8,)))


def jagged(values, offsets):
    return torch.nested.nested_tensor_from_jagged(values, offsets)


ON_ROWS = {
    "rms_norm": lambda x, r, w, m, **o: (X.rms_norm(x, (8,), w, **o),),
    "layer_norm": lambda x, r, w, m, **o: (X.layer_norm(x, (8,), w, **o),),
    "add_rms_norm": lambda x, r, w, m, **o: X.add_rms_norm(x, r, w, **o),
    "gated_rms_norm": lambda x, r, w, m, **o: (X.gated_rms_norm(x, r, w, **o),),
    "rms_norm_linear": lambda x, r, w, m, **o: X.rms_norm_linear(x, w, [m] * 5, **o),
    "linear_rms_norm": lambda x, r, w, m, **o: X.linear_rms_norm(x, m, w, residual=r, return_residual=True, **o),
}


@pytest.mark.parametrize("name", ON_ROWS)
def test_jagged_tensors_run_on_our_kernels_with_gradients(kernels, device, name):
    offsets = torch.tensor([0, 2, 2, 7], device=device)
    leaves = [torch.randn(shape, device=device, requires_grad=True) for shape in ((7, 8), (7, 8), (8,), (8, 8))]
    input, other = (jagged(each, offsets) for each in leaves[:2])
    with observe.recording() as calls:
        outs = ON_ROWS[name](input, other, *leaves[2:], backend=kernels)
        grads = torch.autograd.grad(sum(out.values().sin().sum() for out in outs), leaves, materialize_grads=True)
    assert {call.problem.stage for call in calls if call.explanation.backend == kernels} > {"backward"}
    assert all(out.layout == torch.jagged and out.shape == input.shape for out in outs)
    wanted = ON_ROWS[name](*leaves, backend="torch")
    wanted += torch.autograd.grad(sum(out.sin().sum() for out in wanted), leaves, materialize_grads=True)
    torch.testing.assert_close((*(out.values() for out in outs), *grads), wanted, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_jagged_heads_in_place_and_quantised(kernels, device):
    offsets, values = torch.tensor([0, 2, 7], device=device), torch.randn(2, 7, 3, 8, device=device)
    heads = jagged(values[0], offsets).transpose(1, 2)
    got = X.rms_norm(heads, (8,), backend=kernels)
    torch.testing.assert_close(got.unbind(), F.rms_norm(heads, (8,)).unbind())
    data, scale, amax, _ = X.rms_norm_quant(heads, dtype=torch.int8, backend=kernels)
    assert data.shape == heads.shape and scale.shape == (*heads.shape[:-1], 1)
    torch.testing.assert_close(amax, got.values().abs().max())
    input, residual, total = jagged(values[0], offsets), jagged(values[1], offsets), values.sum(0)
    assert all(
        a is b
        for a, b in zip(X.add_rms_norm(input, residual, inplace=True, backend=kernels), (input, residual), strict=True)
    )
    torch.testing.assert_close(values, torch.stack([F.rms_norm(total, (8,)), total]))


def test_a_jagged_tensor_under_torch_compile():
    torch.compiler.reset()
    norm, input = X.nn.LayerNorm(8), jagged(torch.randn(7, 8), torch.tensor([0, 2, 7]))
    compiled = torch.compile(norm, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(input).values(), F.layer_norm(input.values(), (8,)))


def test_normalising_along_the_ragged_dimension_is_left_to_torch():
    input = jagged(torch.randn(7, 8), torch.tensor([0, 2, 7]))
    assert torch.equal(X.layer_norm(input, input.shape[1:]).values(), F.layer_norm(input, input.shape[1:]).values())
    with pytest.raises(NotImplementedError, match="ragged dimension"):
        X.rms_norm(input, input.shape[1:])


def test_operands_that_are_not_nested_alike_are_refused():
    input, other = (jagged(torch.randn(7, 8), torch.tensor(offsets)) for offsets in ([0, 2, 7], [0, 3, 7]))
    for residual in (other, torch.randn(7, 8)):
        with pytest.raises(RuntimeError, match="residual must be nested as the input is"):
            X.add_rms_norm(input, residual)
    with pytest.raises(NotImplementedError, match="residual must be a dense tensor, got a nested one"):
        X.add_rms_norm(torch.randn(7, 8), other)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_strided_nested_tensors_go_to_torch_unless_a_backend_is_named(backend, device):
    leaves = [torch.randn(shape, device=device, requires_grad=True) for shape in ((2, 8), (5, 8), (8,), (8,))]

    def run(norm, **options):
        parts = norm(torch.nested.as_nested_tensor(leaves[:2]), (8,), *leaves[2:], **options).unbind()
        return parts, torch.autograd.grad(sum(part.sin().sum() for part in parts), leaves)

    for named in (None, backend):
        with observe.recording() as calls:
            torch.testing.assert_close(run(X.layer_norm, backend=named), run(F.layer_norm), rtol=1e-4, atol=1e-4)
        assert {call.explanation.backend for call in calls} == {named or "torch"}


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = X.nn.RMSNorm(8, weight_offset=1.0), X.nn.LayerNorm((4, 8))
        self.up, self.down = X.nn.RMSNormLinear(8, 16, bias=True), X.nn.LinearRMSNorm(16, 8)
        for parameter in self.parameters():
            parameter.data += torch.randn_like(parameter) / 4

    def forward(self, x):
        out, total = self.second(self.first(x), x)
        out, total = self.down(self.up(out), total)
        return X.gated_rms_norm(out, total, group_size=4)


def test_our_modules_and_functions_pass_symbolic_trace():
    block, input = Block(), torch.randn(3, 4, 8)
    traced = torch.fx.symbolic_trace(block)
    assert X.rms_norm in [node.target for node in traced.graph.nodes] and torch.equal(traced(input), block(input))


@pytest.mark.filterwarnings("ignore")
def test_our_modules_pass_jit_trace():
    block, input, file = Block(), torch.randn(3, 4, 8), io.BytesIO()
    torch.jit.save(torch.jit.trace(block, input), file)
    assert torch.equal(torch.jit.load(io.BytesIO(file.getvalue()))(input * 2), block(input * 2))


@pytest.mark.filterwarnings("ignore")
def test_our_modules_say_that_they_cannot_be_scripted():
    with pytest.raises(RuntimeError, match=r"cannot compile xpunorm\.nn\.RMSNorm.*unpatch"):
        torch.jit.script(Block())


@pytest.mark.parametrize("dynamo", [True, False])
def test_our_modules_export_to_onnx(through_onnx, dynamo):
    block, input = Block().eval(), torch.randn(3, 4, 8)
    torch.testing.assert_close(through_onnx(block, input, dynamo), block(input), rtol=1e-4, atol=1e-4)


COMPILED = """
    import os, torch, xpunorm
    from torch._dynamo.utils import counters
    from xpunorm._ops import registry
    from xpunorm._ops.norm import backward

    if os.environ["UPGRADED"]:
        gradients = backward._gradients
        backward._gradients = lambda *arguments: {"grad_input": gradients(*arguments)["grad_input"]}
        registry.__version__ = "later"
    x, w = torch.randn(2, 8, requires_grad=True), torch.ones(8, requires_grad=True)
    torch.compile(lambda x, w: torch.ops.xpunorm.rms_norm(x, [8], w, backend="torch"))(x, w).backward(x.detach())
    print(counters["aot_autograd"]["autograd_cache_hit"], w.grad is not None and bool(w.grad.any()))
"""


def test_an_upgrade_does_not_run_a_backward_from_torchs_cache(python, tmp_path):
    caches = {
        "TORCHINDUCTOR_AUTOGRAD_CACHE": "1",
        "TORCHINDUCTOR_FX_GRAPH_CACHE": "1",
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path),
    }
    assert [python(COMPILED, UPGRADED=flag, **caches) for flag in ("", "", "1")] == ["0 True", "1 True", "0 False"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("weight_shape", [(8,), (2, 8)])
def test_rope_traces_with_torchscript(weight_shape):
    """There a tensor's sizes are tensors, and the default `rotary_dim` is one of them."""

    def rotate(q, cos, weight):
        return X.qk_norm_rope(q, None, cos, cos.flip(0), weight)[0]

    inputs = torch.randn(3, 2, 8), torch.randn(3, 1, 8), torch.randn(weight_shape)
    torch.testing.assert_close(torch.jit.trace(rotate, inputs)(*inputs), rotate(*inputs))
