"""Functions of one (3, 8) input which, between them, call every op and every option that a saved graph can hold."""

import torch
from torch.fx.experimental.proxy_tensor import make_fx

import xpunorm

ops = torch.ops.xpunorm


def _heads(x):
    """q, k, cos and sin for 3 tokens."""
    return x.view(3, 2, 4) * 2, x[:, None, :4] * 3, x[:, None, 4:].cos(), x[:, None, 4:].sin()


def _weights(x):
    return x.mT @ x / 4, x.flip(0).mT @ x / 4


def _quantised(x):
    """An 8-bit weight, and a 4-bit one with zero points."""
    counts, scale = torch.arange(64).view(8, 8), x.detach()[:2].mT / 20
    nibbles = (counts[:, :4] * 7 % 256).to(torch.uint8)
    return xpunorm.QuantizedWeight((counts - 30).to(torch.int8), scale), xpunorm.QuantizedWeight(nibbles, scale, scale)


def steps(x):
    weight, scale, (first, second) = x[0] + 1, x[1:2], _weights(x)
    return [
        xpunorm.layer_norm(x, (8,), weight, modulation_scale=scale, modulation_shift=x, modulation_offset=0.5),
        *xpunorm.add_rms_norm(x, x.cos(), weight, input_scale=scale, weight_offset=1.0),
        xpunorm.scaled_add(x, x.cos(), 0.5, input_bias=weight),
        xpunorm.gated_rms_norm(x, x.cos(), weight, gate_first=True, activation="sigmoid"),
        *(xpunorm.glu(x, x.cos(), activation=each) for each in ("silu", "sigmoid", "gelu", "gelu_tanh")),
        *xpunorm.qk_norm_rope(*_heads(x), weight[:4], weight[4:], interleaved=True, rotary_dim=4),
        *xpunorm.rms_norm_linear(x, weight, (first, second), (None, weight), weight_offset=1.0),
        *xpunorm.add_rms_norm_linear(x, x.cos(), weight, (first, second), glu="gelu"),
        *(xpunorm.rms_norm_linear(x, weight, each) for each in _quantised(x)),
        *xpunorm.linear_rms_norm(x, first, weight, weight, residual=x, alpha=0.5, beta=2.0, return_residual=True),
        xpunorm.linear_rms_norm(x.view(3, 1, 8), first.expand(3, 8, 8), x),
    ]


def inference_steps(x):
    weight, power_of_two = x[0] + 1, torch.float8_e8m0fnu
    return [
        *steps(x),
        *xpunorm.layer_norm_quant(x, weight, dtype=torch.int8, block_size=4, scale_dtype=power_of_two)[:3],
        *xpunorm.qk_norm_rope(*_heads(x), norm=None, inplace=True),
        xpunorm.gated_rms_norm(x, x.cos(), activation="silu", out=x * 0),
        xpunorm.rms_norm_linear(x, weight, _weights(x), glu="silu", fuse=False),
    ]


def public_ops(x):
    weight, weights, (data, scale, _), found = x[0] + 1, _weights(x), _quantised(x)[0], []
    for op, second in ((ops.rms_norm, [8]), (ops.layer_norm, [8]), (ops.gated_rms_norm, x.cos())):
        op.out(x, second, weight, out=(out := x * 0))
        found += [op.default(x, second, weight), out]
    for name in ("add_rms_norm", "add_layer_norm"):
        for overload, factor in (("default", weight), ("scalar", 0.5)):
            plain, both, residual = (getattr(getattr(ops, name + end), overload) for end in ("", "_", "_residual_"))
            both(*(written := [x * 2, x.cos()]), input_scale=factor)
            found += [*plain(x, x.cos(), input_scale=factor), *written]
            found += [residual(x, total := x.cos(), input_scale=factor), total]
    found += [ops.glu.default(x, x.cos()), ops.scaled_add.default(x, x, weight), ops.scaled_add.scalar(x, x, 0.5)]
    found += [*ops.rms_norm_quant(x, dtype=torch.int8)[:3], *ops.layer_norm_quant(x, dtype=torch.int8)[:3]]
    (q, k, *tables), alone = _heads(x), _heads(x)[0]
    found += [*ops.qk_norm_rope.default(q, k, *tables), ops.qk_norm_rope.single(q, None, *tables), q, k, alone]
    ops.qk_norm_rope_.default(q, k, *tables)
    ops.qk_norm_rope_.single(alone, None, *tables)
    for op, inputs in ((ops.rms_norm_linear, (x, weight)), (ops.add_rms_norm_linear, (x, x.cos(), weight))):
        found += [
            op.default(*inputs, weights[0]),
            op.list(*inputs, weights),
            op.quantized(*inputs, [data], scale=[scale]),
        ]
    return [*found, ops.linear_rms_norm.default(x, weights[0]), ops.linear_rms_norm.residual(x, weights[0], residual=x)]


def joined(function, x):
    return torch.cat([each.float().flatten() for each in torch.utils._pytree.tree_leaves(function(x))])


class Joined(torch.nn.Module):
    """All of a function's results, as one vector. With `trains`, it is traced with gradients."""

    def __init__(self, function, trains=False):
        super().__init__()
        self.function, self.gain = function, torch.nn.Parameter(torch.ones(())) if trains else 1.0

    def forward(self, x):
        return joined(self.function, x * self.gain)


def with_its_backward(x):
    """A graph that holds the ops of the backward too."""

    def gradient(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(joined(steps, x).sin().sum(), x)[0].detach()

    graph = make_fx(gradient)(x)
    for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.detach.default):
        node.replace_all_uses_with(node.args[0])
    graph.graph.eliminate_dead_code()
    graph.recompile()
    return graph
