"""Programs as data, with the row count as an argument, and the cache that holds them."""

import ast
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import xpunorm as X
from xpunorm._core.program import Address, Allocate, Launch, Ref
from xpunorm._core.sizes import Size, Symbol, clamp, divide_up, evaluate, formula_of
from xpunorm._runtime import cache, observe

pytestmark = pytest.mark.usefixtures("each_executor")

pytestmark = pytest.mark.usefixtures("fresh_plans")


def program_of(function):
    cache.forget()
    with observe.recording() as calls:
        function()
    return calls[0].program


def test_a_program_is_the_same_data_at_any_row_count(kernels, device):
    def program(rows, width=64):
        return program_of(lambda: X.rms_norm(torch.ones(rows, width, device=device), (width,), backend=kernels))

    assert program(1) == program(700) != program(700, 72)
    allocation, launch = program(3).actions
    assert isinstance(allocation, Allocate) and allocation.layout.shape == (Symbol("input", "size", 0), 64)
    assert isinstance(launch, Launch) and launch.arguments["out"] in (Address(Ref("out")), Ref("out"))
    assert "out = allocate float32[input_size0, 64]\n  launch forward" in str(program(3))


LAYOUTS = {
    "dense": lambda rows, device: torch.randn(1, rows, 64, device=device),
    "batches": lambda rows, device: torch.randn(rows, 3, 64, device=device),
    "heads of a fused QKV": lambda rows, device: torch.randn(2, rows, 6, 64, device=device)[:, :, :4].transpose(1, 2),
    "copied": lambda rows, device: torch.randn(64, rows, device=device).T,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_new_row_count_plans_nothing(backend, device, layout):
    weight, matrix, counts = torch.randn(64, device=device, requires_grad=True), torch.randn(8, 64, device=device), []
    for rows in (2, 3, 17, 40):
        x = LAYOUTS[layout](rows, device).requires_grad_()
        grad = torch.randn(x.shape, device=device)
        outs = X.add_layer_norm(x, x, weight, backend=backend)[0], F.layer_norm(x + x, (64,), weight)
        torch.testing.assert_close(
            *([out, *torch.autograd.grad(out, (x, weight), grad)] for out in outs), atol=1e-4, rtol=1e-4
        )
        X.rms_norm_linear(x, weight, matrix, fuse=False, backend=backend)
        counts.append(cache.size())
    assert counts == [3] * 4


def test_a_fused_gemm_is_planned_again_only_for_another_kernel(kernels, device):
    matrix, used = torch.randn(32, 64, device=device), set()
    for rows in (1, 2, 5, 7, 9, 16, 17, 30, 64):
        x = torch.randn(rows, 64, device=device)
        with observe.recording() as calls:
            torch.testing.assert_close(
                X.rms_norm_linear(x, None, matrix, fuse=True, backend=kernels),
                F.rms_norm(x, (64,)) @ matrix.T,
                atol=1e-4,
                rtol=1e-4,
            )
        used.add(calls[0].explanation.kernel)
    assert len(used) >= 2 and cache.size() <= 5


def test_100000_shapes_leave_one_program(sycl_cpu, monkeypatch):
    monkeypatch.setattr(cache.Prepared, "run", lambda prepared, tensors, sizes: {"out": sizes[:2]})
    storage = torch.empty(400 * 250 * 8)
    for batch in range(1, 401):
        for tokens in range(1, 251):
            assert X.rms_norm(storage.as_strided((batch, tokens, 8), (tokens * 8, 8, 1)), (8,)) == (batch, tokens)
    assert cache.size() == 1


def test_the_cache_drops_its_oldest_programs(monkeypatch):
    monkeypatch.setattr(cache, "MAX_PROGRAMS", 20)
    monkeypatch.setattr(cache, "MAX_ALIKE", 3)
    for rank in range(1, 9):
        X.rms_norm(torch.ones((1,) * rank + (8,)), (8,), backend="torch")
    assert cache.size() == 3
    for width in range(1, 60):
        assert X.rms_norm(torch.full((2, width), 3.0), (width,), backend="torch").mean().item() == pytest.approx(1)
    assert cache.size() == len(cache._programs) == len(cache._arrivals) == 20


def test_an_unwatched_call_runs_its_program_directly(python):
    code = """
        import torch, xpunorm
        from xpunorm._runtime import cache
        xpunorm.explain(xpunorm.rms_norm, torch.ones(2, 8), (8,))
        ((prepared,),) = cache._programs.values()
        print(prepared.run is prepared.execute, xpunorm.rms_norm(torch.ones(2, 8), (8,)).sum().round().item())
    """
    assert python(code) == "True 16.0"


def plan_like(a, b):
    """Some of everything that a planner does with sizes."""
    rows = a * b * 6
    if rows % 4 or a == 1 or b * a != a * b:
        return divide_up(rows, 4), rows // 3, 0
    return clamp(divide_up(rows, 3), 2, 50), (a - 1) * b + 7, max(a, b) if b >= 3 else rows % 12


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(planned=st.tuples(st.integers(0, 6), st.integers(0, 6)), other=st.tuples(st.integers(0, 9), st.integers(0, 9)))
def test_formulas_are_right_exactly_where_their_guards_hold(planned, other):
    symbols, guards = [Symbol("x", "size", dim) for dim in range(2)], {}
    results = plan_like(*(Size(symbol, value, guards) for symbol, value in zip(symbols, planned, strict=True)))
    for values in (planned, other):
        holds = all(eval(repr(guard), dict(zip(map(repr, symbols), values, strict=True))) for guard in guards)
        assert holds or values != planned
        if holds:
            assert evaluate(tuple(map(formula_of, results)), dict(zip(symbols, values, strict=True))) == plan_like(
                *values
            )


@pytest.mark.parametrize("use", [int, hash, range, float, lambda size: [0] * size])
def test_a_size_cannot_be_used_unnoticed(use):
    with pytest.raises((TypeError, AttributeError)):
        use(Size(Symbol("x", "size", 0), 3, {}))


def test_no_host_function_takes_more_than_eight_positional_arguments():
    files = [path for path in Path(X.__file__).parent.rglob("*.py") if path.parent.name != "kernels"]
    functions = [
        node for path in files for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.FunctionDef)
    ]
    assert (
        len(functions) > 300
        and [each.name for each in functions if len(each.args.posonlyargs + each.args.args) > 8] == []
    )


def test_the_python_executor_can_be_asked_for(python):
    code = """
        import torch, xpunorm
        from xpunorm._cli import doctor
        from xpunorm._runtime import cache
        sums = {xpunorm.rms_norm(torch.ones(2, 8), (8,)).sum().round().item() for _ in range(2)}
        ((prepared,),) = cache._programs.values()
        print(sums, prepared.native, cache.shortcuts, *(line for line in doctor.report() if "executor" in line))
    """
    assert (
        python(code, XPUNORM_EXECUTOR="python") == "{16.0} None {} executor: Python, because XPUNORM_EXECUTOR says so"
    )


def test_calls_at_exit_and_a_thread_that_outlives_the_interpreter(sycl_cpu, python):
    code = """
        import atexit, threading, torch, xpunorm
        x = torch.ones(512, 4096)
        def for_ever():
            while True:
                xpunorm.rms_norm(x, (4096,))
                started.set()
        atexit.register(lambda: print(xpunorm.rms_norm(x, (4096,)).mean().round().item()))
        started = threading.Event()
        threading.Thread(target=for_ever, daemon=True).start()
        started.wait()
    """
    assert python(code) == "1.0"
