"""Writes random programs that mix what the rewriter fuses with everything that could stand in its way."""

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

N = 8  # along every dimension, so that any view fits anywhere
SHAPES = {"x": (N, N, N), "y": (N, N, N), "w": (N,), "s": (N, 1, N), "t": (N, 1, N), "W": (N, N), "V": (N, N)}
_RSTD = "{p} = torch.rsqrt({a}.pow(2).mean(-1, keepdim=True) + 1e-2)"
_ROTATED = "{p} = torch.cat((-{a}[..., 4:], {a}[..., :4]), -1)"
# `a` and `b` are earlier tensors, and `p` and `q` new ones, of which later lines may read `q`. `r` is the `q` of the
# line before. `n` is an int and `f` a float, and both change from call to call.
FUSABLE = [
    [_RSTD, "{q} = {a} * {p}"],
    [_RSTD, "{q} = {a} * {p}", "{q} = w * {r}"],
    ["{p} = {a} - {a}.mean(-1, keepdim=True)", "{q} = {p} / ({p}.square().mean(-1, keepdim=True) + f + 0.01).sqrt()"],
    ["{q} = F.layer_norm({a}, (8,))"],
    ["{q} = {a} + {b}"],
    ["{q} = {a} + {b}", "{q} = F.layer_norm({r}, (8,), w, w)"],
    ["{q} = {a} * w"],
    ["{q} = {a} * (w + f)"],
    ["{q} = {a} * s", "{q} = {b} + {r}"],
    ["{q} = {a} * (1 + s)", "{q} = {r} + t"],
    ["{q} = F.silu({a})", "{q} = {r} * {b}"],
    [_ROTATED, "{q} = {a} * s + {p} * t"],
    [_ROTATED, "{q} = {a} * s + {p} * t", "{q} = {b} * s + torch.cat((-{b}[..., 4:], {b}[..., :4]), -1) * t"],
    ["{p} = F.rms_norm({a} + {b}, (8,), w, 1e-2)", "{q} = F.linear({p}, W)", "{q} = F.silu({r}) * F.linear({p}, V)"],
    ["{p} = F.rms_norm({a}, (8,), w, 1e-2)", "{q} = F.linear({p}, W)", "{q} = F.linear({p}, V)"],
    [
        "{p} = {b}[None, :2].repeat_interleave(4, 1)",
        "{q} = F.scaled_dot_product_attention({a}.tanh()[None], {p}, {p})[0]",
    ],
    ["{q} = checkpoint(lambda a: F.dropout(F.layer_norm(a, (8,)), 0.3).atan(), {a}, use_reentrant=False)"],
]
_OTHER_ROWS = ("{a}.clamp(-9, 9)", "{a}.nan_to_num(0, 1, -1)", "({a} / n)", "({a} + (n - 1))", "{a}.detach()", "{b}")
NEARLY_FUSABLE = [
    *([_RSTD, f"{{q}} = {rows} * {{p}}"] for rows in _OTHER_ROWS),
    [_RSTD, "{q} = {a} * {p}.clamp(min=1e-3)"],
    [_ROTATED, "{q} = {a} * s + {p}.clamp(-9, 9) * t"],
    [_ROTATED, "{q} = {a} * s + {p} * t + (n - 1)"],
    ["{q} = torch.add({a}, {b}, alpha=n)", "{q} = F.layer_norm({r}, (8,))"],
]
IN_THE_WAY = [
    *(f"{{q}} = {{a}}{each}" for each in (".transpose(0, 1)", ".mT", "[:]", ".contiguous()", ".clone()", ".to(x)")),
    *(f"{{q}} = {{a}}{each}" for each in (" * 1.0", ".detach()", ".atan()", ".view(-1).view(8, 8, 8)", " * n")),
    *(f"{{q}} = {{a}}{each}" for each in (".clamp(-9, 9)", ".double().to(x.dtype)", ".reshape(-1).view(8, 8, 8)")),
    *(f"{{q}} = F.dropout({{a}}, {arguments})" for arguments in ("0.3, False", "0.3", "f")),
    "{q} = torch.cat(({a}[:, :3], {a}[:, 3:]), 1)",
    "{q} = {a}.view_as({a}); hook({q})",
    "{q} = {a}; hook({q})",
    "{q} = doubled({a})",
    "with torch.no_grad(): {q} = {a} + {b}",
    "with torch.no_grad(): {q} = torch.add({a}, {b}, out=buffer)",
    "with torch.no_grad(): {q} = {a}; buffer.add_(1)",
    "{q} = {a} + buffer",
    "{a} += {b}; {q} = {a}",
    "{q} = {a} + 1; {q} /= n",
    "{q} = {a}.mul_(w)",
    "{a}[0] = 0.5; {q} = {b}",
    "{q} = F.relu({a}, True)",
    "{q} = {a} * 2; {q}.transpose_(0, 1)",
]


def hook(tensor):
    if tensor.requires_grad:
        tensor.register_hook(lambda gradient: 2 * gradient)


@torch.compiler.allow_in_graph
def doubled(tensor):
    """Dynamo does not look into it, so the rewriter cannot either."""
    return tensor * 2


def source(choose):
    names, lines = ["x", "y"], []

    def recent():
        return names[-1 - min(int(choose.expovariate(0.6)), len(names) - 1)]

    def add(templates):
        used, without_gradients = {"a": recent(), "b": recent(), "p": f"p{len(lines)}"}, choose.random() < 0.1
        for template in templates:
            line = template.format(**used, q=(made := f"q{len(lines)}"), r=used.get("last"))
            is_off = without_gradients and not line.startswith("with") and choose.random() < 0.8
            lines.append(f"with torch.no_grad(): {line}" if is_off else line)
            if "{q} =" in template:
                names.append(made)
                used["last"] = made
            if choose.random() < 0.2:
                add([choose.choice(IN_THE_WAY)])

    for _ in range(choose.randint(2, 6)):
        add(choose.choice(NEARLY_FUSABLE if choose.random() < 0.15 else FUSABLE))
    results = [names[-1], *(choose.choice([recent(), choose.choice(names)]) for _ in range(choose.randint(0, 3)))]
    header = f"def function({', '.join(SHAPES)}, buffer, n, f):"
    return "\n    ".join([header, *lines, f"return {', '.join(results)},"])


def defined(text):
    exec(text, names := {"torch": torch, "F": F, "checkpoint": checkpoint, "hook": hook, "doubled": doubled})
    return names["function"]
