"""The native executor and its shortcuts. The harness compares its bits with the Python executor's in every case."""

import ctypes
import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

import xpunorm as X
from xpunorm import _compat
from xpunorm._backends.sycl import launchers, queues
from xpunorm._backends.sycl.launchers.own import OwnLauncher
from xpunorm._runtime import cache, native, selection
from xpunorm._schema import abi
from xpunorm.testing._routes import tracing

D = 64


@pytest.fixture(autouse=True, params=["DLPack", "attributes"])
def _reading_tensors_by(request, monkeypatch, fresh_plans):
    """The second is what torch before 2.10 gets, and any torch for XPU."""
    if native.why_not() and not request.config.getoption("--require-sycl"):
        pytest.skip(native.why_not())
    assert native.extension()
    if request.param == "attributes":
        monkeypatch.setattr(_compat, "dlpack_exchange", lambda: None)
    elif _compat.dlpack_exchange() is None:
        pytest.skip("this torch is read through attributes")


def python_calls(function):
    """Its result, and the names of our functions in Python that it entered."""
    names, ours = [], X.__path__[0] + "/"
    sys.setprofile(
        lambda frame, event, _: (
            event == "call" and frame.f_code.co_filename.startswith(ours) and names.append(frame.f_code.co_name)
        )
    )
    try:
        return function(), names
    finally:
        sys.setprofile(None)


def calls_on(device):
    x, r, w, m = (torch.randn(shape, device=device) for shape in ((3, D), (3, D), (D,), (16, D)))
    q, k, cos, sin = (torch.randn(3, heads, D, device=device) for heads in (4, 2, 1, 1))
    quantised = X.QuantizedWeight(m.mul(20).to(torch.int8), torch.rand(16, 1, device=device))
    return [
        partial(X.rms_norm, x, [D], w, 1e-5),
        partial(X.add_layer_norm, x, r, weight=w, input_scale=0.5),
        partial(X.qk_norm_rope, q, k, cos, sin, norm=None),
        partial(X.qk_norm_rope, q, None, cos, sin, w),
        partial(X.add_rms_norm_linear, x, r, w, [m, m * 2], fuse=True),
        partial(X.rms_norm_linear, x, w, quantised, fuse=True),
        partial(X.rms_norm_quant, x, w, dtype=torch.int8, scale=torch.tensor(0.1, device=device)),
    ]


def test_a_repeated_call_gives_the_same_and_runs_no_more_python(kernels, device):
    calls = [partial(call, backend=kernels) for call in calls_on(device)]
    firsts = [call() for call in calls]
    for call, first in zip(calls, firsts, strict=True):
        again, entered = python_calls(call)
        assert type(again) is type(first)
        torch.testing.assert_close(again, first, rtol=0, atol=0)
        if kernels == "sycl" or (device == "cuda" and not torch.version.hip):
            assert entered[0] == call.func.__name__ and set(entered[1:]) <= {"_fill", "<lambda>", "allocate"}
    assert again.scale is call.keywords["scale"]


def test_a_repeated_backward_takes_a_shortcut(sycl_cpu):
    x, w, grad = torch.randn(3, D, requires_grad=True), torch.randn(D, requires_grad=True), torch.randn(3, D)
    wanted = torch.autograd.grad(F.rms_norm(x, (D,), w), (x, w), grad)
    for _ in range(2):
        got, entered = python_calls(lambda: torch.autograd.grad(X.rms_norm(x, (D,), w), (x, w), grad))
        torch.testing.assert_close(got, wanted)
    assert "backward" in entered and not {"_gradients", "norm"} & set(entered)
    assert not X.rms_norm(x.detach(), (D,), w.detach()).requires_grad
    assert torch.autograd.grad(X.rms_norm(x, (D,), w), x, grad, create_graph=True)[0].requires_grad


def test_a_result_owns_storage_that_can_be_resized(sycl_cpu):
    for _ in range(2):
        out = X.rms_norm(torch.ones(2, D), (D,))
        assert out.resize_(100, D).untyped_storage().nbytes() == 400 * D and out._base is None and out._version <= 1
    with torch.inference_mode():
        assert X.rms_norm(torch.ones(2, D), (D,)).is_inference()


@pytest.mark.parametrize("kind", [torch.as_tensor, partial(torch.nn.Parameter, requires_grad=False)])
def test_the_guards_hold_on_a_shortcut(sycl_cpu, kind):
    """The executor keeps each type's methods apart."""
    x, w = kind(torch.randn(4, D)), kind(torch.randn(D))
    call, wanted = partial(X.rms_norm, x, (D,), w), F.rms_norm(x, (D,), w)
    assert torch.equal(call(), call())
    torch.testing.assert_close(X.rms_norm(x, (D,), kind(w._neg_view())), -wanted)
    torch.testing.assert_close(X.rms_norm(torch._efficientzerotensor(4, D), (D,), w), torch.zeros(4, D))
    assert X.rms_norm(x.to("meta"), (D,), w.to("meta")).is_meta
    with pytest.raises((RuntimeError, NotImplementedError), match=r"sparse|strided"):
        X.rms_norm(x.to_sparse(), (D,), w)
    w.data = w.bfloat16()
    torch.testing.assert_close(call(), F.rms_norm(x, (D,), w.float()))
    w.data = torch.randn(2 * D)[::2]
    torch.testing.assert_close(call(), F.rms_norm(x, (D,), w))
    for held in (4 * x.numel() - 4, 0):
        x.untyped_storage().resize_(held)
        with pytest.raises(RuntimeError, match="freed or resized"):
            call()


def test_arguments_that_only_compare_equal_do_not_share_a_shortcut(sycl_cpu):
    x, shape = torch.randn(2, D), [D]
    for _ in range(2):
        X.rms_norm(x, shape, group_size=8)
    with pytest.raises(TypeError, match="group_size"):
        X.rms_norm(x, shape, group_size=8.0)
    shape[0] = 32
    with pytest.raises(RuntimeError, match="normalized_shape"):
        X.rms_norm(x, shape, group_size=8)
    for eps in (torch.tensor(1.0), torch.tensor(9.0)):
        torch.testing.assert_close(X.rms_norm(x, (D,), None, eps), F.rms_norm(x, (D,), None, float(eps)))


def test_a_tensor_that_is_passed_twice_teaches_nothing(sycl_cpu):
    x, y = torch.randn(2, 2, D)
    for a, b in ((x, x), (x, y), (y, x), (y, y)):
        torch.testing.assert_close(X.glu(a, b), F.silu(a) * b)


def test_a_shortcut_in_place_still_checks_and_counts(sycl_cpu):
    x, r = torch.randn(2, D), torch.randn(2, D)
    for version in (1, 2, 3):
        out, total = X.add_rms_norm(x, r, inplace=True)
        assert out is x and total is r and x._version == r._version == version
    with pytest.raises(RuntimeError, match="must not overlap"):
        X.add_rms_norm(x, x, inplace=True)


def test_what_surrounds_a_call_is_still_heeded(sycl_cpu, monkeypatch):
    x, m = torch.randn(2, D), torch.randn(8, D)
    norm, linear = partial(X.rms_norm, x, (D,)), partial(X.rms_norm_linear, x, None, m.bfloat16())
    assert torch.equal(norm(), norm()) and X.explain(norm).backend == "sycl"
    with X.use_backend("torch"):
        assert X.explain(norm).backend == "torch"
    for name in ("torch", "sycl"):
        monkeypatch.setenv("XPUNORM_BACKEND", name)
        assert torch.equal(norm(), norm()) and X.explain(norm).backend == name
    monkeypatch.delenv("XPUNORM_BACKEND")
    for dtype in (torch.bfloat16, torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype):
            assert linear().dtype == dtype
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(X.rms_norm(forward_ad.make_dual(x, x.flip(0)), (D,))).tangent is not None
    seen = []

    class Mode(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    class Subclass(torch.Tensor):
        pass

    with Mode():
        norm()
    with tracing() as dispatched:
        norm()
    assert sum("traced_norm" in str(each) for each in (*seen, *dispatched)) == 2
    assert type(X.rms_norm(x.as_subclass(Subclass), (D,))) is Subclass


def test_the_profiler_sees_the_allocation_and_the_kernel(kernels, device):
    call = partial(X.rms_norm, torch.randn(2, D, device=device), (D,), backend=kernels)
    call()
    with torch.profiler.profile(profile_memory=True) as run:
        out = call()
        getattr(torch, device).synchronize()
    assert any(max(each.cpu_memory_usage, each.device_memory_usage) >= out.nbytes for each in run.events())
    assert device == "cpu" or any("forward" in each.name for each in run.events())


def test_threads_share_programs_while_they_are_dropped(sycl_cpu):
    def work(seed):
        for step in range(150):
            x = torch.full((1 + (seed + step) % 5, D), seed + 1.0)
            assert torch.equal(X.add_rms_norm(x, x.clone())[1], 2 * x)
            if step % 40 == seed:
                cache.forget()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [None] * 4


@pytest.fixture
def launches_by(sycl_cpu, monkeypatch):
    """Puts a function of C's, which takes no notice of its arguments, in the place of the launcher's."""
    if not isinstance(launchers.chosen(), OwnLauncher):
        pytest.skip("only our own launcher has one function for a launch")
    return lambda function: monkeypatch.setattr(launchers.chosen(), "submit", function)


def test_a_failed_launch_raises_and_keeps_nothing(launches_by):
    message, failures = ctypes.create_string_buffer(b"out of resources"), []
    launches_by(ctypes.CFUNCTYPE(ctypes.c_void_p)(lambda: ctypes.addressof(message) if failures else None))
    x = torch.randn(2, D)
    X.rms_norm(x, (D,))
    failures.append(True)
    with pytest.raises(RuntimeError, match=r"launching forward.* failed: out of resources"):
        X.rms_norm(x, (D,))
    alive = weakref.ref(x)
    del x
    gc.collect()
    assert alive() is None


def test_each_launch_asks_for_its_queue_and_passes_a_high_address(launches_by, monkeypatch):
    """An Intel GPU's addresses have their top bits set."""
    streams, submitted = [queues.open_cpu()._current_queue() for _ in range(2)], []
    runtime = queues.QueueRuntime(lambda: streams[0], "cpu", wait=False)
    monkeypatch.setitem(selection.SYCL.runtimes, torch.device("cpu"), runtime)

    def note(queue, kernel, block):
        submitted.append((queue, abi.ForwardArgs.from_address(block).input))

    launches_by(ctypes.CFUNCTYPE(ctypes.c_void_p, *[ctypes.c_void_p] * 3)(note))
    high = 0xFFFF_8000_0000_0000
    x = torch.empty(0).set_(
        torch._C._construct_storage_from_data_pointer(high - 2**64, torch.device("cpu"), 8 * D), 0, (2, D)
    )
    for _ in range(3):
        X.rms_norm(x, (D,))
        streams.reverse()
    assert submitted == [(streams[1], high), (streams[0], high), (streams[1], high)]


def test_a_million_calls_leak_nothing(launches_by, request):
    launches_by(ctypes.CDLL("libm.so.6").fegetround)  # which returns 0
    x, w = torch.randn(2, D), torch.randn(D)

    def held(calls):
        for _ in range(calls):
            X.rms_norm(x, (D,), w, eps=1e-5)
        resident = int(open("/proc/self/statm").read().split()[1]) * 4096
        return resident, [sys.getrefcount(each) for each in (x, w, x.dtype, x.untyped_storage())]

    (before, counts), (after, later) = held(1000), held(1_000_000 if "DLPack" in request.node.name else 100_000)
    assert later == counts and after - before < 2**20


def test_shortcuts_are_bounded(monkeypatch):
    monkeypatch.setattr(cache, "MAX_PROGRAMS", 10)
    x, counts = torch.ones(2, D), []
    for step in range(35):
        X.scaled_add(x, None, float(step), backend="torch")
        counts.append(len(cache.shortcuts))
    assert max(counts) == 10
