"""Bad input raises before any launch, names the argument, and changes nothing."""

import pytest
import torch
import torch.nn.functional as F

import xpunorm as X
from xpunorm._runtime import observe

x, r, w, m = torch.randn(4, 8), torch.randn(4, 8), torch.randn(8), torch.randn(5, 8)
trained = torch.randn(8, requires_grad=True)
FP8 = torch.float8_e4m3fn
q, k, t, at = x.view(2, 2, 8), r.view(2, 2, 8), m[:2, None], torch.arange(2)
rope, codes = X.qk_norm_rope, m.to(torch.int8)
nibbles, book = m[:, :4].to(torch.uint8), torch.randn(16)


def quantised(*parts):
    return X.rms_norm_linear(x, w, X.QuantizedWeight(*parts))


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
@pytest.mark.parametrize(
    "arguments",
    [
        (x, 8),
        (x, ()),
        (x, (4,)),
        (x, ("8",)),
        (x, (8,), w[:4]),
        (x, (8,), w.to("meta")),
        ([1.0], (1,)),
        (x.long(), (8,)),
        (x, (1, 4, 8)),
    ],
)
def test_we_raise_where_torch_does_with_its_type(name, arguments):
    with pytest.raises(Exception) as theirs:
        getattr(F, name)(*arguments)
    with pytest.raises(theirs.type, match=name):
        getattr(X, name)(*arguments)


BAD = [
    (lambda: X.rms_norm(x, (8,), w[:4]), RuntimeError, r"weight must have shape \[8\], got \[4\]"),
    (lambda: X.rms_norm(x, None), TypeError, "normalized_shape"),
    (lambda: X.rms_norm(x, (8,), 1.0), TypeError, "weight must be a tensor, got float"),
    (lambda: X.rms_norm(x.to_sparse(), (8,)), NotImplementedError, "input must be a dense"),
    (lambda: X.rms_norm(x, (8,), eps=1j), TypeError, "eps must be a number, got complex"),
    (lambda: X.rms_norm(x, (8,), eps=[1]), TypeError, "eps must be a number"),
    (lambda: X.layer_norm(x, (8,), eps=None), TypeError, "eps must be a number"),
    (lambda: X.rms_norm(x, (8,), weight_offset=float("nan")), ValueError, "weight_offset must be finite"),
    (lambda: X.rms_norm(x, (8,), rounding="twice"), ValueError, "rounding must be one of 'once', 'llama'"),
    (lambda: X.rms_norm(x, (8,), group_size=3), ValueError, "group_size must divide the row's 8 elements, got 3"),
    (lambda: X.rms_norm(x, (8,), group_size=0), ValueError, "group_size"),
    (lambda: X.rms_norm(x, (8,), out_dtype=torch.int8), ValueError, "out_dtype"),
    (lambda: X.rms_norm(x, (8,), backend="cuda"), ValueError, "'sycl', 'triton' or 'torch', got 'cuda'"),
    (lambda: X.rms_norm(x, (8,), backend=["sycl"]), ValueError, "backend"),
    (lambda: X.rms_norm(x, (8,), out=r[:2]), RuntimeError, "out must have shape"),
    (lambda: X.rms_norm(x, (8,), out=r.half()), RuntimeError, "out must have dtype"),
    (lambda: X.rms_norm(x, (8,), trained, out=r), RuntimeError, "out cannot be used where .* gradient"),
    (lambda: X.rms_norm(x, (8,), out=r[:1].expand(4, 8)), RuntimeError, "must not overlap"),
    (lambda: X.rms_norm(x[:3], (8,), out=x[1:]), RuntimeError, "must not overlap input"),
    (lambda: X.rms_norm(x, (8,), r[1], out=r), RuntimeError, "must not overlap weight"),
    (lambda: X.add_rms_norm(x, r[:1]), RuntimeError, "residual must have shape"),
    (lambda: X.add_rms_norm(x[0, 0], None), RuntimeError, "at least 1 dimension"),
    (lambda: X.add_rms_norm(x, r, input_bias=w[:2]), RuntimeError, "input_bias"),
    (lambda: X.add_rms_norm(x, x, inplace=True), RuntimeError, "must not overlap"),
    (lambda: X.add_rms_norm(x, x, inplace="residual"), RuntimeError, "must not overlap input"),
    (lambda: X.add_rms_norm(x, r, inplace=True, out=r), ValueError, "out must be None with inplace=True"),
    (lambda: X.add_rms_norm(x, None, inplace=True), ValueError, "needs a residual"),
    (lambda: X.add_rms_norm(x, r, inplace="input"), ValueError, "inplace must be one of"),
    (lambda: X.add_rms_norm(x, r, trained, inplace=True), RuntimeError, "inplace cannot be used"),
    (lambda: X.add_rms_norm(x, r.half(), inplace="residual"), RuntimeError, "residual must have the sum's dtype"),
    (lambda: X.add_rms_norm(x.half(), r, inplace=True), RuntimeError, "input must have the result's dtype"),
    (lambda: X.gated_rms_norm(x, None), TypeError, "gate must be a tensor"),
    (lambda: X.gated_rms_norm(x, r, activation="relu"), ValueError, "activation"),
    (lambda: X.rms_norm_quant(x, dtype=torch.half), ValueError, "dtype must be one of"),
    (lambda: X.rms_norm_quant(x, dtype=FP8, scale=w), ValueError, "scale must be one float32 element"),
    (lambda: X.rms_norm_quant(x, trained, dtype=FP8), RuntimeError, "for inference"),
    (lambda: X.rms_norm(x, (8,), modulation_scale=m), RuntimeError, r"scale must broadcast .* \[4, 8\], got \[5, 8\]"),
    (lambda: X.layer_norm(x, (8,), modulation_shift=r[None]), RuntimeError, "modulation_shift must broadcast"),
    (lambda: X.rms_norm(x, (8,), modulation_scale=2.0), TypeError, "modulation_scale must be a tensor"),
    (lambda: X.rms_norm(x, (8,), modulation_offset=None), TypeError, "modulation_offset must be a number"),
    (lambda: X.rms_norm(x, (8,), modulation_shift=r[:1], out=r), RuntimeError, "must not overlap modulation_shift"),
    (lambda: X.add_rms_norm(x, r, input_scale=w[:4]), RuntimeError, "input_scale must broadcast"),
    (lambda: X.add_rms_norm(x, r, input_scale="2"), TypeError, "input_scale must be a number"),
    (lambda: X.scaled_add(x, r, float("inf")), ValueError, "input_scale must be finite"),
    (lambda: X.scaled_add(x, r[:1]), RuntimeError, "residual must have shape"),
    (lambda: X.nn.RMSNorm(8)(x, input_scale=w), ValueError, "input_scale needs a residual"),
    (lambda: X.glu(x, None), TypeError, "up must be a tensor"),
    (lambda: X.glu(x[:2], r), RuntimeError, "gate must have shape"),
    (lambda: X.glu(x, r, activation="relu"), ValueError, "'gelu', 'gelu_tanh', got 'relu'"),
    (lambda: X.gated_rms_norm(x, r, activation="gelu"), ValueError, "'silu', 'sigmoid', got 'gelu'"),
    (
        lambda: X.rms_norm_quant(x, dtype=FP8, scale=w[:1], block_size=4),
        ValueError,
        "scale must be None with block_size",
    ),
    (lambda: X.rms_norm_quant(x, dtype=FP8, block_size=0), ValueError, "block_size must be positive"),
    (lambda: X.rms_norm_quant(x, dtype=FP8, block_size=4.0), TypeError, "block_size must be an int"),
    (lambda: X.rms_norm_quant(x, dtype=FP8, scale_dtype=FP8), ValueError, "scale_dtype must be one of"),
    (lambda: rope(q, k, t, t, rotary_dim=7), ValueError, "rotary_dim must be even, and from 2 to head_dim, 8, got 7"),
    (lambda: rope(q, k, t, t, rotary_dim=16), ValueError, "rotary_dim must be even"),
    (lambda: rope(q, k, t, t, rotary_dim=8.0), TypeError, "rotary_dim must be an int"),
    (lambda: rope(q, k, t[..., :4], t[..., :4]), ValueError, "rotary_dim is required"),
    (lambda: rope(q, k, m[..., None], m[..., None]), ValueError, r"must end in its width.*unsqueeze\(-2\)"),
    (lambda: rope(q, k, m[..., None], m[..., None], rotary_dim=8), RuntimeError, r"unsqueeze\(-2\)"),
    (lambda: rope(q[:, :1], None, t[:, 0], t[:, 0]), RuntimeError, r"must broadcast.*unsqueeze\(-2\)"),
    (lambda: rope(q, k, t, t, rotary_dim=6), RuntimeError, "cos must have a width of 6 or 3"),
    (lambda: rope(q, k, t, t[..., :4]), RuntimeError, "sin must match cos"),
    (lambda: rope(q, k, m[:, None], m[:, None]), RuntimeError, "cos's leading dimensions must broadcast to those of q"),
    (lambda: rope(q, k[:, :1], m[:2], m[:2]), RuntimeError, "must broadcast to those of k"),
    (lambda: rope(q, k, t, None), RuntimeError, r"cos must have shape \(..., pairs, 2, 2\)"),
    (lambda: rope(q, k, x.view(-1, 2, 2), None, rotary_dim=8), RuntimeError, "cos must hold 4 matrices"),
    (lambda: rope(q, k, None, t), TypeError, "cos must be a tensor"),
    (lambda: rope(q, k[:1], t, t), RuntimeError, "k must have q's shape"),
    (lambda: rope(q[..., :7], None, t, t), RuntimeError, "an even head_dim"),
    (lambda: rope(w, None, w, w), RuntimeError, r"q must have shape \(..., heads, head_dim\)"),
    (lambda: rope(q, k, t, t, w, w[:4]), RuntimeError, r"k_weight must have shape \[8\] or \[2, 8\], got \[4\]"),
    (lambda: rope(q, k, t, t, w, norm="all_heads"), RuntimeError, r"q_weight must have shape \[16\]"),
    (lambda: rope(q, k, t, t, w, norm=None), ValueError, "q_weight must be None with norm=None"),
    (lambda: rope(q, None, t, t, w, w), ValueError, "k_weight must be None"),
    (lambda: rope(q, k, t, t, norm="layer"), ValueError, "norm must be one of"),
    (lambda: rope(q, k, m, m, positions=at.float()), NotImplementedError, "positions must be int32 or int64"),
    (lambda: rope(q, k, m, m, positions=at[:1]), RuntimeError, r"positions must have shape \[2\]"),
    (lambda: rope(q, k, t, t, positions=at), RuntimeError, r"cos must be \(max_position, width\)"),
    (lambda: rope(q, q[:, 1:], t, t, inplace=True), RuntimeError, "q is written to, so it must not overlap k"),
    (lambda: rope(q, q, t, t, w, inplace=True), RuntimeError, "q is written to, so it must not overlap k"),
    (lambda: rope(q, k, t, t, trained, trained, inplace=True), RuntimeError, "inplace cannot be used"),
    (lambda: rope(q, k.half(), t, t, inplace=True, out_dtype=q.dtype), RuntimeError, "k must have the result's dtype"),
    (lambda: X.rms_norm_linear(x, w, m.T), RuntimeError, r"weight must have shape \[8, 8\], got \[8, 5\]"),
    (lambda: X.rms_norm_linear(x, w, [m, m.half()]), RuntimeError, r"weight\[1\] must have the input's dtype"),
    (lambda: X.rms_norm_linear(x, w, [m] * 5 + [m.T]), RuntimeError, r"weight\[5\] must have shape"),
    (lambda: X.rms_norm_linear(x, w, [m, None]), TypeError, r"weight\[1\] must be a tensor"),
    (lambda: X.rms_norm_linear(x, w, [m, m], [None]), ValueError, "bias must have 2 entries"),
    (lambda: X.rms_norm_linear(x, w, [m, m], w), TypeError, "bias must be a sequence"),
    (lambda: X.rms_norm_linear(x, w, []), ValueError, "at least one"),
    (lambda: X.rms_norm_linear(x, w[:5], m), RuntimeError, "norm_weight must have shape"),
    (lambda: X.rms_norm_linear(x, w, m, fuse="yes"), ValueError, "fuse must be one of"),
    (lambda: X.rms_norm_linear(x, w, m, fuse=True, backend="torch"), RuntimeError, "no fused GEMM"),
    (lambda: X.rms_norm_linear(x.double(), None, m.double(), fuse=True), RuntimeError, "cannot run"),
    (lambda: X.rms_norm_linear(x, w, m, glu="silu"), ValueError, r"sequence of two, \(gate, up\), got 1"),
    (lambda: X.rms_norm_linear(x, w, [m] * 3, glu="silu"), ValueError, "sequence of two.*got 3"),
    (lambda: X.rms_norm_linear(x, trained, [m, m[:4]], glu="silu"), RuntimeError, r"one shape, got .*\[5, 4\]"),
    (lambda: X.rms_norm_linear(x, w, [m, m], glu="relu"), ValueError, "glu must be one of"),
    (lambda: X.add_rms_norm_linear(x, r[:2], w, m), RuntimeError, r"residual must have shape \[4, 8\]"),
    (lambda: X.add_rms_norm_linear(x, r, w, m, residual_dtype=torch.int8), ValueError, "residual_dtype"),
    (lambda: quantised(codes, m[:4, :2]), RuntimeError, r"weight.scale must have shape \(5, groups\), got \[4, 2\]"),
    (lambda: quantised(codes, m[:, 0]), RuntimeError, r"weight.scale must have shape \(5, groups\)"),
    (lambda: quantised(codes, m[:, :3]), RuntimeError, "the 3 groups of weight.scale must divide in_features, 8"),
    (lambda: quantised(codes, m[:, :2], m[:, :1]), RuntimeError, r"weight.zero_point must have shape \[5, 2\]"),
    (lambda: quantised(codes, None), TypeError, "weight.scale must be a tensor"),
    (lambda: quantised(m, m[:, :2]), (TypeError, RuntimeError), "weight.data must .*int8"),
    (lambda: quantised(codes.byte(), m[:, :2]), RuntimeError, "two values to a byte"),
    (lambda: quantised(codes, trained[:5, None]), RuntimeError, "a quantised weight has no gradient"),
    (lambda: quantised(nibbles, m[:, :2], None, book[:15]), RuntimeError, r"weight.codebook must have shape \[16\]"),
    (lambda: quantised(nibbles, m[:, :2], None, book.int()), NotImplementedError, "weight.codebook must"),
    (lambda: quantised(nibbles, m[:, :2], None, book.tolist()), TypeError, "weight.codebook must be a tensor"),
    (lambda: quantised(codes, m[:, :2], None, book), RuntimeError, "weight.codebook needs 4-bit data"),
    (lambda: quantised(nibbles, m[:, :2], m[:, :2], book), RuntimeError, "codebook goes with no zero point"),
    (lambda: quantised(codes, m[:, :2], None, None, True), RuntimeError, "high_first needs 4-bit data"),
    (lambda: quantised(nibbles, m[:, :2], None, None, "yes"), TypeError, "high_first must be True or False"),
    (lambda: X.linear(x, m.T), RuntimeError, r"linear: weight must have shape \[8, 8\], got \[8, 5\]"),
    (lambda: X.linear(x, m, w), RuntimeError, r"bias must have shape \[5\]"),
    (lambda: X.linear(x, m, glu="silu"), ValueError, "sequence of two"),
    (lambda: X.linear_rms_norm(x, X.QuantizedWeight(codes, m[:, :2])), TypeError, "weight must be a tensor"),
    (lambda: X.linear_rms_norm(x, m, residual=r), RuntimeError, r"residual must have shape \[4, 5\]"),
    (lambda: X.linear_rms_norm(x, m[None]), RuntimeError, "input must have 3 dimensions"),
    (lambda: X.linear_rms_norm(x, m, alpha="1"), TypeError, "alpha must be a number"),
    (lambda: X.nn.RMSNorm(8, rounding="x"), ValueError, "rounding"),
    (lambda: X.nn.RMSNorm(8)(x, r[:2]), RuntimeError, "input and residual"),
    (lambda: X.patch("model"), TypeError, "model must be"),
    (lambda: X.optimize("model"), TypeError, "optimize: model must be"),
    (lambda: X.optimize(torch.nn.Identity(), replay="yes"), ValueError, "replay must be one of"),
    (lambda: X.optimize(torch.nn.Identity(), backend="cuda"), ValueError, "backend"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD, ids=[f"{at}-{bad[2][:30]}" for at, bad in enumerate(BAD)])
def test_bad_input(call, error, message):
    before = [tensor.clone() for tensor in (x, r, w, m)]
    with observe.recording() as launches, pytest.raises(error, match=message):
        call()
    assert not launches
    assert all(torch.equal(*pair) for pair in zip(before, (x, r, w, m), strict=True))
