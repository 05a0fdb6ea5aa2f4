"""One shape of one op: its tensors, the bytes it must move, and its formula in torch ops."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import functional
from .._schema.ops import GEMM_OPS, LABELS, LINEAR, LINEAR_NORM, NORM_LINEAR, NORM_OPS, NormOp
from . import gemms, steps
from .steps import EPS, FP8, Data

Op = Callable[[Data], tuple[Tensor, ...]]
_COLD_BYTES = 2**28  # of weights to rotate through: several times any cache


class Workload(NamedTuple):
    op: str
    stage: str
    dtype: str
    rows: int
    width: int  # in_features, for a GEMM
    out_features: int = 0
    heads: int = 0  # if set, the input is this many heads of a fused QKV with half as many again
    form: str = ""  # one of steps.FORMS, or a gemms.Form

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    @property
    def is_gemm(self) -> bool:
        return self.op in GEMM_OPS

    @property
    def norm(self) -> NormOp:
        """The kind of norm that the op is, or that a GEMM op has."""
        return NORM_OPS.get(self.op, NormOp(adds=self.op not in (LINEAR, NORM_LINEAR)))

    @property
    def has_steps(self) -> bool:
        return bool(self.form and not self.is_gemm) or self.norm.elementwise or self.norm.rotary

    @property
    def gemm(self) -> gemms.Form:
        return gemms.Form.of(self.form)

    @property
    def steps(self) -> steps.Form | None:
        return steps.FORMS.get(self.form or ("per head" if self.norm.rotary else ""))

    @property
    def bytes_moved(self) -> int:
        """The bytes of each tensor that has the rows' shape, counted once, and for a GEMM those of the weight too."""
        if self.has_steps:
            return steps.bytes_moved(self.op, self.steps, self.stage, make_data(self, torch.device("meta"))[0])
        if self.is_gemm:
            return gemms.bytes_moved(self.gemm, make_data(self, torch.device("meta"))[0])
        size = self.torch_dtype.itemsize
        forward, backward = (4, 4) if self.norm.adds else (3, 5) if self.norm.gated else (2, 3)
        each = size + 1 if self.norm.quantised else size * (forward if self.stage == "forward" else backward)
        return each * self.rows * self.width

    def __str__(self) -> str:
        shape = "x".join(str(size) for size in (self.rows, self.width, self.out_features) if size)
        note = f"{self.heads} heads" if self.heads else self.form
        return f"{self.op} {self.stage} {self.dtype} {shape}{f' ({note})' if note else ''}"


def cold_copies(size: int, device: torch.device) -> int:
    """Returns how many copies of a GEMM's `size` bytes to take in turn, so that no GPU's cache holds them."""
    return 1 if device.type == "cpu" else min(32, math.ceil(_COLD_BYTES / size))


def make_data(work: Workload, device: torch.device) -> list[Data]:
    """Makes the workload's tensors. There are several copies where a GEMM's weight would otherwise stay in cache."""

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=work.torch_dtype, device=device)

    torch.manual_seed(0)
    if work.has_steps:
        made = steps.make_data(work.op, work.steps, normal(work.rows, work.width))
        trained = made.keys() - {"cos", "sin"} if work.stage == "backward" else set()
        return [{name: tensor.detach().requires_grad_(name in trained) for name, tensor in made.items()}]
    width = work.out_features if work.op == LINEAR_NORM else work.width
    data = {"input": normal(work.rows, work.width), "weight": 1 + normal(width) / 4}
    if work.heads:
        data["input"] = normal(work.rows // work.heads, work.heads * 3 // 2, width)[:, : work.heads]
    if work.norm.center:
        data["bias"] = normal(width) / 8
    if work.norm.adds:
        data["residual"] = normal(work.rows, width)
    if work.norm.gated:
        data["gate"] = normal(work.rows, width)
    if not work.is_gemm:
        return [{name: tensor.detach().requires_grad_(work.stage == "backward") for name, tensor in data.items()}]
    copies = 1 if device.type == "meta" else cold_copies(work.bytes_moved, device)
    return [
        {name: t.clone() for name, t in data.items()} | gemms.weights(work.gemm, data["input"], work.out_features)
        for _ in range(copies)
    ]


def ours(work: Workload, **options: object) -> Op:
    if work.is_gemm:
        return lambda d: gemms.ours(work.op, work.gemm, d, options)
    function, labels, settings = getattr(functional, work.op), LABELS.get(work.op, {}), steps.options(work.steps)
    settings |= {} if work.norm.elementwise else {"eps": EPS}
    settings |= {"dtype": FP8} if work.norm.quantised else {}
    settings |= {"normalized_shape": (work.width,)} if work.norm.takes_shape else {}
    settings |= {"rotary_dim": steps.head_dim(work.width)} if work.norm.rotary else {}
    copies: dict[int, Data] = {}

    def run(d: Data) -> tuple[Tensor, ...]:
        if settings.get("inplace"):  # on copies, made once, so that the other implementations find the data as it was
            d = copies.get(id(d)) or copies.setdefault(id(d), {name: tensor.clone() for name, tensor in d.items()})
        result = function(**{labels.get(name, name): tensor for name, tensor in d.items()}, **settings, **options)
        return tuple(each for each in result if each is not None) if isinstance(result, tuple) else (result,)

    return run


def in_torch_ops(work: Workload) -> Op:
    op, center, quantised = work.op, work.norm.center, work.norm.quantised
    has_steps, form, gemm = work.has_steps, work.steps, work.gemm if work.is_gemm else None

    def run(d: Data) -> tuple[Tensor, ...]:
        if has_steps:
            return steps.in_torch_ops(op, form, d)
        if gemm is not None:
            return gemms.in_torch_ops(op, gemm, d)
        x = d["input"] + d["residual"] if "residual" in d else d["input"]
        if center:
            y = F.layer_norm(x, x.shape[-1:], d["weight"], d["bias"], EPS)
        else:
            y = F.rms_norm(x, x.shape[-1:], d["weight"], EPS)
        if quantised:
            largest = y.float().abs().amax(-1, keepdim=True)
            scale = largest / torch.finfo(FP8).max
            return (y / scale).to(FP8), scale, largest.amax()
        y = y * F.silu(d["gate"]) if "gate" in d else y
        return (y, x) if "residual" in d else (y,)

    return run


def incoming_gradients(work: Workload, data: Data) -> list[Tensor]:
    like = [data[name] for name in ("input", "input_k", "" if work.norm.elementwise else "residual") if name in data]
    return [torch.randn(each.shape, dtype=work.torch_dtype, device=each.device) for each in like]


def timed_part(work: Workload, op: Op, data: Data, incoming: list[Tensor]) -> Callable[[], tuple[Tensor, ...]]:
    """Returns the function to time: the forward, or the backward of a forward that is run now."""
    if work.stage == "forward":
        return lambda: op(data)
    outputs, trained = op(data), [tensor for tensor in data.values() if tensor.requires_grad]
    return lambda: torch.autograd.grad(outputs, trained, incoming, retain_graph=True)


def _comparable(results: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Scales quantised blocks back, since rounding may give a block the next power of two as its scale."""
    if results[0].dtype != FP8 or (blocks := results[1].shape[-1]) == 1:
        return results
    return results[0].float().unflatten(-1, (blocks, -1)) * results[1].float().unsqueeze(-1), *results[2:]


def relative_error(got: tuple[Tensor, ...], wanted: tuple[Tensor, ...]) -> float:
    """Returns the worst tensor's relative error in the 2-norm, or NaN if any has one."""
    pairs = zip(_comparable(got), _comparable(wanted), strict=True)
    return float(
        torch.stack([(a.detach().float() - b.float()).norm() / b.float().norm() for a, b in pairs]).max().detach()
    )


def allowed_error(dtype: torch.dtype, is_quantised: bool) -> float:
    """Returns the relative error past which a kernel is plainly wrong. The harness is far stricter."""
    return 4e-2 if is_quantised else max(2 * torch.finfo(dtype).eps, 1e-4)


def expected(work: Workload, data: Data, incoming: list[Tensor]) -> tuple[tuple[Tensor, ...], float]:
    """Returns the float32 result, and the relative error that is allowed."""
    wide = {name: tensor.detach().float().requires_grad_(tensor.requires_grad) for name, tensor in data.items()}
    results = timed_part(work, in_torch_ops(work), wide, [grad.float() for grad in incoming])()
    return results, allowed_error(work.torch_dtype, work.norm.quantised)
