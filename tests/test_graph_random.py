"""Random programs that mix what the rewriter fuses with views, writes, dropout and modes."""

import random

import torch
import torch.nn.functional as F
from compiled import backpropagate, compiled, fresh_dynamo  # noqa: F401
from torch.utils.checkpoint import checkpoint

import xpunorm

N = 8  # along every dimension, so that any view fits anywhere
SHAPES = {"x": (N, N, N), "y": (N, N, N), "w": (N,), "s": (N, 1, N), "t": (N, 1, N), "W": (N, N), "V": (N, N)}
# `a` and `b` are earlier tensors, and `p` and `q` new ones, of which later lines may read `q`.
FUSABLE = [
    ["{p} = torch.rsqrt({a}.pow(2).mean(-1, keepdim=True) + 1e-2)", "{q} = {a} * {p}"],
    ["{q} = F.layer_norm({a}, (8,))"],
    ["{q} = {a} + {b}"],
    ["{q} = {a} * w"],
    ["{q} = {a} * s", "{q} = {b} + {q}"],
    ["{q} = {a} * (1 + s)", "{q} = {q} + t"],
    ["{q} = F.silu({a})", "{q} = {q} * {b}"],
    ["{p} = torch.cat((-{a}[..., 4:], {a}[..., :4]), -1)", "{q} = {a} * s + {p} * t"],
    ["{p} = F.rms_norm({a} + {b}, (8,), w, 1e-2)", "{q} = F.linear({p}, W)", "{q} = F.silu({q}) * F.linear({p}, V)"],
    ["{q} = checkpoint(lambda a: F.dropout(F.layer_norm(a, (8,)), 0.3).sin(), {a}, use_reentrant=False)"],
]
IN_THE_WAY = [
    *(f"{{q}} = {{a}}{each}" for each in (".transpose(0, 1)", ".mT", "[:]", ".float()", ".contiguous()", ".clone()")),
    *(f"{{q}} = {{a}}{each}" for each in (" * 1.0", ".detach()", ".sin()", ".view(-1).view(8, 8, 8)")),
    *(f"{{q}} = F.dropout({{a}}, 0.3, {training})" for training in (False, True)),
    "with torch.no_grad(): {q} = {a} + {b}",
    "{a} += {b}; {q} = {a}",
    "{q} = {a}.mul_(w)",
    "{a}[0] = 0.5; {q} = {b}",
    "{q} = F.relu({a}, True)",
]


def program(choose):
    names, lines = ["x", "y"], []

    def recent():
        return names[-1 - min(int(choose.expovariate(0.6)), len(names) - 1)]

    def add(templates):
        used = {"a": recent(), "b": recent(), "p": f"p{len(lines)}", "q": f"q{len(lines)}"}
        for template in templates:
            lines.append(template.format(**used))
            names.extend([used["q"]] if "{q} =" in template else [])
            if choose.random() < 0.25:
                add([choose.choice(IN_THE_WAY)])

    for _ in range(choose.randint(3, 8)):
        add(choose.choice(FUSABLE))
    return "\n    ".join([f"def function({', '.join(SHAPES)}):", *lines, f"return {names[-1]}, {recent()}"])


def behaviour(function, trains):
    """All the values that a caller can see, and then the results' layouts and which memory they share."""
    torch.manual_seed(1)
    leaves = [(torch.randn(shape) / 2).requires_grad_(trains) for shape in SHAPES.values()]
    results = function(*(inputs := [each.clone() for each in leaves]))
    memory = [each.untyped_storage().data_ptr() for each in (*results, *inputs)]
    layouts = [(each.stride(), each.requires_grad) for each in results], list(map(memory.index, memory))
    return [*results, *inputs, *backpropagate(results, leaves), torch.rand(1)], layouts


def test_random_programs_behave_as_they_did(request):
    fused = set()
    for seed in range(1500 if request.config.getoption("--every-model") else 40):
        exec(source := program(random.Random(seed)), names := {"torch": torch, "F": F, "checkpoint": checkpoint})
        try:
            expected, layouts = behaviour(names["function"], trains := bool(seed % 2))
        except RuntimeError:  # a view or a write that torch itself refuses
            continue
        torch._dynamo.reset()
        with xpunorm.use_backend("torch"):
            values, our_layouts = behaviour(fast := compiled(names["function"]), trains)
            behaviour(lambda *inputs, fast=fast: fused.update(xpunorm.fusions(fast, *inputs).fused) or (), trains)
        assert our_layouts == layouts, source
        for ours, own in zip(values, expected, strict=True):
            assert ours is own is None or (ours - own).abs().max() <= 2e-3 * own.abs().max() + 1e-4, source
    assert fused >= {"rms_norm", "add_layer_norm", "qk_norm_rope", "scaled_add", "glu", "add_rms_norm_linear"}
