"""Any of a GEMM's steps may be off. No public function has most of these combinations, so they run as specs."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from xpunorm._core.errors import Unsupported
from xpunorm._core.spec import GemmSpec
from xpunorm._ops import dispatch
from xpunorm._ops.gemm.entry import GEMM
from xpunorm._runtime import observe
from xpunorm.testing._routes import tracing

F32, EPS, K, N = torch.float32, 1e-5, 16, 8
STEPS = ("add", "input_norm", "bias", "glu", "residual", "output_norm")
COMBINATIONS = [set(each) for count in range(len(STEPS) + 1) for each in itertools.combinations(STEPS, count)]


def problem(steps):
    shapes = {"input": (2, 3, K), "weight0": (N, K)}
    for step, name, shape in (
        ("add", "input_residual", (2, 3, K)),
        ("input_norm", "input_norm_weight", (K,)),
        ("bias", "bias0", (N,)),
        ("glu", "weight1", (N, K)),
        ("residual", "output_residual", (2, 3, N)),
        ("output_norm", "output_norm_weight", (N,)),
    ):
        shapes |= {name: shape} if step in steps else {}
    trainable = "glu" not in steps  # in training, a gate is an op of its own
    spec = GemmSpec(
        EPS,
        F32,
        F32,
        input_sum_dtype=F32 if "add" in steps else None,
        input_norm="input_norm" in steps,
        alpha=0.5,
        glu="silu" if "glu" in steps else None,
        beta=2.0,
        output_sum_dtype=F32 if "output_norm" in steps else None,
        output_norm="output_norm" in steps,
        trainable=trainable,
    )
    return spec, {name: torch.randn(shape, requires_grad=trainable) for name, shape in shapes.items()}


def formula(steps, t):
    x, sums = t["input"], {}
    if "add" in steps:
        x = sums["input_sum"] = x + t["input_residual"]
    if "input_norm" in steps:
        x = F.rms_norm(x, (K,), t["input_norm_weight"], EPS)
    y = 0.5 * x @ t["weight0"].T + t.get("bias0", 0)
    if "glu" in steps:
        y = F.silu(y) * (0.5 * x @ t["weight1"].T)
    y = y + 2 * t.get("output_residual", 0)
    if "output_norm" in steps:
        y, sums["output_sum"] = F.rms_norm(y, (N,), t["output_norm_weight"], EPS), y
    return {"out0": y, **sums}


def with_gradients(results, tensors):
    results = {name: each for name, each in results.items() if name != "stats"}
    if not results["out0"].requires_grad:
        return results
    return results, torch.autograd.grad(sum(each.sin().sum() for each in results.values()), list(tensors.values()))


@pytest.mark.parametrize("steps", COMBINATIONS, ids=lambda steps: "-".join(sorted(steps)) or "linear")
def test_the_split_route_the_formula_and_the_backward_walk_the_steps(steps):
    spec, tensors = problem(steps)
    wanted = with_gradients(formula(steps, tensors), tensors)
    with observe.recording() as calls:
        ways = [with_gradients(dispatch.run(GEMM, spec, tensors, "torch"), tensors)]
    with tracing() as ops:
        ways.append(with_gradients(dispatch.run(GEMM, spec, tensors, "torch"), tensors))
    for got in (*ways, with_gradients(GEMM.formula(spec, tensors), tensors)):
        torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-4)
    assert not calls[0].program.fused and ops[0] == "xpunorm.traced_gemm.v3"


@pytest.mark.parametrize("steps", [{"add"}, {"input_norm", "residual"}, {"add", "output_norm"}, {"glu", "output_norm"}])
def test_a_combination_that_no_kernel_has_is_never_fused(sycl_cpu, steps):
    spec, tensors = problem(steps)
    with pytest.raises(Unsupported, match="at most one norm, before the product or after it"):
        dispatch.run(GEMM, spec._replace(fuse=True), tensors, "sycl")
