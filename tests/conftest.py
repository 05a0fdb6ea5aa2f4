import functools
import os
import subprocess
import sys
import warnings
from collections import Counter
from importlib import metadata
from pathlib import Path
from textwrap import dedent

import pytest
import torch

for variable in ("XPUNORM_BACKEND", "XPUNORM_TUNING"):
    os.environ.pop(variable, None)
os.environ["XDG_CONFIG_HOME"] = os.devnull  # the developer's own tuning file is not under test
# A graph from torch's caches would not be traced, and tracing is under test.
os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = os.environ["TORCHINDUCTOR_FX_GRAPH_CACHE"] = "0"
torch.set_num_threads(1)

from xpunorm import testing  # noqa: E402
from xpunorm._backends.sycl import libsycl  # noqa: E402
from xpunorm._build import launchers  # noqa: E402
from xpunorm._build.toolchain import BuildError  # noqa: E402
from xpunorm._runtime import cache, native, observe, selection, shortcuts  # noqa: E402

# Only now, since xpunorm must name the CPU device before torch looks for an XPU. It has not imported Triton yet.
if not (torch.cuda.is_available() or torch.xpu.is_available()):
    os.environ.setdefault("TRITON_INTERPRET", "1")

_ran = Counter()


@functools.cache
def _pairs():
    return testing.pairs()


def pytest_addoption(parser):
    parser.addoption("--every-plan", action="store_true", help="run each Intel GPU's plans on all cases, not a 20th")
    parser.addoption("--every-size", action="store_true", help="run the cases that are slow on a CPU, not a third")
    parser.addoption("--every-model", action="store_true", help="compile each family of models in each dtype")
    parser.addoption("--programs", type=int, default=60, help="how many random programs to compile")
    parser.addoption("--kernels", type=int, default=4, help="how many random kernels the interpreter runs for each GPU")
    parser.addoption("--require-sycl", help="fail unless sycl runs on the CPU device: 'any', or a runtime's version")
    parser.addoption("--require-all", action="store_true", help="fail, and not skip, without a backend or a model")


def _missing_backends():
    """Why each backend that runs on no device here does not."""
    absent = selection.BACKENDS.keys() - {backend for backend, _ in _pairs()}
    return {name: selection.BACKENDS[name].unavailable(torch.device("cpu")) for name in sorted(absent)}


def pytest_sessionstart(session):
    if session.config.getoption("--require-all") and (missing := _missing_backends()):
        raise pytest.UsageError(
            "; ".join(f"the {name} backend is required, and {why}" for name, why in missing.items())
        )
    if wanted := session.config.getoption("--require-sycl"):
        if reason := selection.BACKENDS["sycl"].unavailable(torch.device("cpu")):
            raise pytest.UsageError(f"the sycl backend is required, and {reason}")
        loaded, version = libsycl.loaded(), metadata.version("intel-sycl-rt")
        if wanted not in ("any", version) or loaded.parent.resolve() != launchers.installed_libsycl().parent.resolve():
            raise pytest.UsageError(f"SYCL {wanted} is required, and {loaded} is loaded, with {version} installed")


def pytest_generate_tests(metafunc):
    """`backend` takes every backend, and `kernels` those with kernels of their own; both with `device`."""
    if "planned_case" in metafunc.fixturenames:  # the CPU's compiler takes seconds over each GPU kernel
        cases = testing.cases()[:: 1 if metafunc.config.getoption("--every-plan") else 20]
        metafunc.parametrize("planned_case", cases, ids=lambda case: case.name)
    for name in {"backend", "kernels"} & set(metafunc.fixturenames):
        pairs = [pytest.param(*pair, id="-".join(pair)) for pair in _pairs() if name == "backend" or pair[0] != "torch"]
        for backend, why in _missing_backends().items():
            pairs.append(pytest.param(backend, "cpu", id=f"{backend}-cpu", marks=pytest.mark.skip(reason=why)))
        metafunc.parametrize((name, "device"), pairs)


@pytest.fixture(scope="session", autouse=True)
def _quicker_interpreter():
    """It patches Triton's language anew for each call inside a kernel, which is half of its time. Once will do."""
    if selection.BACKENDS["triton"].unavailable(torch.device("cpu")):
        yield
        return
    from triton.runtime import interpreter

    patch_language, launch, patched_for = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched_for:
            patched_for.add(function.__module__)
            return patch_language(function)

    def launch_afresh(*arguments, **keywords):
        patched_for.clear()
        return launch(*arguments, **keywords)

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(interpreter, "_patch_lang", patch_once)
        patches.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
        yield


@pytest.fixture(autouse=True)
def _note_what_runs(request):
    """Notes each backend that launches, so that a test of one backend fails if it launched nothing there.

    A watcher would turn off the shortcuts that users get. So this sees only the calls that go through Python, and each
    test starts with no shortcuts, which makes the first of each kind of call one of those.
    """
    ran = set()

    def noting(run):
        def run_and_note(prepared, tensors, sizes):
            ran.add((prepared.program.explanation.backend, prepared.program.problem.device.type))
            return run(prepared, tensors, sizes)

        return run_and_note

    torch.manual_seed(0)
    cache.shortcuts.clear()
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(cache, "UNOBSERVED", noting(lambda prepared, *arguments: prepared.execute(*arguments)))
        patches.setattr(cache.Prepared, "run", cache.UNOBSERVED)
        patches.setattr(observe, "_observed", noting(observe._observed))
        request.node.user_properties.append(("ran", ran))
        yield
    request.node.user_properties[:] = []


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    ran = sorted(pair for pair in dict(report.user_properties).get("ran", ()) if pair[0] in selection.BACKENDS)
    report.user_properties = [("ran", ["/".join(pair) for pair in ran])]
    params = getattr(getattr(item, "callspec", None), "params", {})
    pair = (params.get("backend") or params.get("kernels"), params.get("device"))
    if report.when == "call" and report.passed and all(pair) and pair not in ran:
        report.outcome, report.longrepr = "failed", f"this test of {pair} launched only on {ran}"
    return report


def pytest_runtest_logreport(report):
    if report.when == "call" and report.passed:
        _ran.update(dict(report.user_properties).get("ran", ()))


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("backends and devices that ran")
    for pair, count in sorted(_ran.items()):
        backend, device = pair.split("/")
        kind = "rocm" if device == "cuda" and torch.version.hip else device
        interpreted = " (interpreter)" if pair == "triton/cpu" else ""
        terminalreporter.line(f"{backend} on {kind}{interpreted}: {count} tests passed")


@pytest.fixture
def sycl_cpu():
    if reason := selection.BACKENDS["sycl"].unavailable(torch.device("cpu")):
        pytest.skip(reason)


@pytest.fixture(scope="session")
def intels_compiler(request):
    from tools import ocloc

    try:
        ocloc.command()
    except BuildError as reason:
        (pytest.fail if request.config.getoption("--require-all") else pytest.skip)(str(reason))


@pytest.fixture
def fresh_plans():
    """For a test that changes what a cached plan was made from."""
    cache.forget()
    yield
    cache.forget()


@pytest.fixture(params=["native executor", "Python executor"])
def each_executor(request, monkeypatch, fresh_plans):
    """Runs a test under both, since each has guards of its own."""
    if request.param == "Python executor":
        monkeypatch.setattr(native, "_loaded", lambda: "the test says so")
    elif reason := native.why_not():
        (pytest.fail if request.config.getoption("--require-all") else pytest.skip)(reason)
    shortcuts.caller.cache_clear()
    yield
    shortcuts.caller.cache_clear()


@pytest.fixture
def python():
    """Runs code in a new interpreter, and returns what it printed."""

    def run(code, **variables):
        root = Path(__file__).parent.parent
        done = subprocess.run(
            [sys.executable, "-c", dedent(code)],
            cwd=root,
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert done.returncode == 0, f"status {done.returncode}\n{done.stdout}\n{done.stderr}"
        return done.stdout.strip()

    return run


@pytest.fixture
def through_onnx(tmp_path):
    """Exports a module, and gives what ONNX's reference runtime makes of the input."""
    pytest.importorskip("onnxscript")
    from onnx.reference import ReferenceEvaluator

    def run(module, input, dynamo):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.onnx.export(
                module, (input,), path := str(tmp_path / "model.onnx"), input_names=["x"], dynamo=dynamo, verbose=False
            )
        return torch.from_numpy(ReferenceEvaluator(path).run(None, {"x": input.numpy()})[0])

    return run


@pytest.fixture(scope="session")
def smollm2(pytestconfig):
    """Downloads the demo's model, and gives its name. Only a hub that cannot be reached is a reason to skip."""
    pytest.importorskip("transformers")
    from huggingface_hub import errors, snapshot_download

    from xpunorm._cli import demo

    try:
        snapshot_download(demo.MODEL, allow_patterns=["config.json", "model.safetensors"])
    except errors.LocalEntryNotFoundError as reason:
        (pytest.fail if pytestconfig.getoption("--require-all") else pytest.skip)(str(reason))
    return demo.MODEL
