"""Choosing a backend."""

import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import xpunorm
from xpunorm._core.errors import Unsupported
from xpunorm._core.layout import Layout
from xpunorm._core.problem import Problem
from xpunorm._core.program import Explanation, Program
from xpunorm._core.spec import NormSpec
from xpunorm._runtime import observe, selection

x = torch.randn(4, 64)


def chosen(**options):
    return xpunorm.explain(xpunorm.rms_norm, x, (64,), **options).backend


def test_argument_then_context_then_environment(sycl_cpu, monkeypatch):
    assert xpunorm.available_backends("cpu")[0] == chosen() == "sycl"
    monkeypatch.setenv("XPUNORM_BACKEND", "torch")
    assert chosen() == "torch"
    with xpunorm.use_backend("sycl"):
        assert (chosen(), chosen(backend="torch")) == ("sycl", "torch")
    monkeypatch.setenv("XPUNORM_BACKEND", "fastest")
    with pytest.raises(ValueError, match="XPUNORM_BACKEND"):
        chosen()


def test_use_backend_stays_in_its_thread(sycl_cpu):
    seen = []
    with xpunorm.use_backend("torch"):
        thread = threading.Thread(target=lambda: seen.append(chosen()))
        thread.start()
        thread.join()
    assert seen == ["sycl"]


def test_explain_runs_nothing_and_gives_the_reason():
    a, b = x.clone(), x.clone()
    explanation = xpunorm.explain(xpunorm.add_rms_norm, a, b, inplace=True, backend="torch")
    assert explanation == ("torch", "torch_forward", "asked for by name")
    assert torch.equal(a, x) and torch.equal(b, x)
    assert "no tuning entry" in xpunorm.explain(xpunorm.nn.RMSNormLinear(64, 8), x).reason
    with pytest.raises(ValueError, match="ran none"):
        xpunorm.explain(torch.relu, x)


def test_explain_on_many_threads_at_once():
    def ask(_):
        return xpunorm.explain(xpunorm.rms_norm, x, (64,), backend="torch").kernel

    def yield_to_another_thread(call):
        time.sleep(1e-4)

    def ask_while_watching(number):
        with observe.watching(yield_to_another_thread):
            return ask(number)

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(ask_while_watching, range(400))) == {"torch_forward"}


def test_rows_that_are_too_wide_fall_back_or_raise(sycl_cpu):
    for rows in (0, 1):
        wide = (torch.ones(rows, 2**20 + 1), (2**20 + 1,))
        backend, _, reason = xpunorm.explain(xpunorm.rms_norm, *wide)
        assert backend == "torch" and "up to 1048576" in reason
        with pytest.raises(RuntimeError, match="the sycl backend cannot run"):
            xpunorm.rms_norm(*wide, backend="sycl")


def test_a_gpu_whose_kernel_does_not_build_falls_back_and_warns_once(monkeypatch):
    def refuse(problem):
        raise Unsupported("building forward failed: out of registers")

    sycl, triton = selection.KERNEL_BACKENDS.values()
    for backend, prepare in (
        (sycl, refuse),
        (triton, lambda problem: Program(problem, Explanation("triton", "forward", ""), ())),
    ):
        monkeypatch.setattr(backend, "unavailable", lambda device: None)
        monkeypatch.setattr(backend, "program", prepare)
    monkeypatch.setattr(selection, "_warned", set())
    given = {"input": Layout.dense((4, 64), torch.float32, torch.device("xpu", 0))}
    problem = Problem(NormSpec(1e-6, torch.float32), given, {})
    with pytest.warns(UserWarning, match="using its triton backend.*out of registers"):
        assert selection.program(problem, None).explanation.backend == "triton"
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        selection.program(problem, None)
    with pytest.raises(RuntimeError, match="out of registers"):
        selection.program(problem, "sycl")


@pytest.mark.parametrize("op", [xpunorm.rms_norm, torch.ops.xpunorm.layer_norm], ids=["eager", "registered"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_forward_inside_use_backend_with_its_backward_outside(backend, device, op, reentrant):
    def gradient(wrap):
        leaf = x.to(device, copy=True).requires_grad_()
        with xpunorm.use_backend(backend):
            out = wrap(lambda t: op(t, (64,)).sin(), leaf)
        with observe.recording() as calls:
            out.sum().backward()
        return leaf.grad, calls[-1].explanation.backend

    plain, plain_backend = gradient(lambda f, t: f(t))
    recomputed, recomputed_backend = gradient(lambda f, t: checkpoint(f, t, use_reentrant=reentrant))
    torch.testing.assert_close(recomputed, plain)
    # A reentrant checkpoint builds its graph anew, outside the block.
    assert plain_backend == backend and (reentrant or recomputed_backend == backend)


def test_importing_starts_no_device_and_no_compiler(python):
    code = """
        import pathlib, sys, torch
        before = set(sys.modules), "libsycl" in pathlib.Path("/proc/self/maps").read_text()
        import xpunorm
        heavy = ("triton", "transformers", "torch._inductor", "torch._dynamo", "torch.distributed.tensor")
        print([name for name in heavy if name in sys.modules and name not in before[0]], torch.cuda.is_initialized())
        print(("libsycl" in pathlib.Path("/proc/self/maps").read_text()) == before[1])
    """
    assert python(code).splitlines() == ["[] False", "True"]
