"""Loading and launching: the launcher, threads, forks, and torch's XPU queue."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import xpunorm
from tools import problems
from xpunorm import testing
from xpunorm._backends.sycl import backend as sycl
from xpunorm._backends.sycl import launchers as sycl_launchers
from xpunorm._backends.sycl import libsycl, queues
from xpunorm._backends.sycl.kernel_call import KernelCall
from xpunorm._backends.tuned import arrange
from xpunorm._build import catalog, images, launchers, paths, toolchain
from xpunorm._core.errors import Unsupported

pytestmark = pytest.mark.usefixtures("sycl_cpu")
CPU = torch.device("cpu")


def a_call(limits):
    (problem,) = problems.problems_of([testing.Case("rms_norm", (2, 64), torch.float32, grads="none")])
    return sycl.BACKEND.plan(arrange(problem), limits).calls[0]


def test_a_new_row_count_compiles_nothing():
    runtime, weight = sycl.BACKEND.runtime(CPU), torch.randn(64, requires_grad=True)
    counts = []
    for rows in (5, 1, 16, 1000):
        for x in (torch.randn(rows, 64), torch.randn(rows, 6, 64)[:, :4]):
            xpunorm.rms_norm(x, (64,), weight, backend="sycl").sum().backward()
        counts.append(len(runtime._kernels))
    assert len(set(counts)) == 1


def test_many_threads_at_once():
    def work(seed):
        x = torch.randn(50, 64 + seed % 3, generator=torch.Generator().manual_seed(seed))
        return torch.allclose(xpunorm.rms_norm(x, x.shape[1:], backend="sycl"), F.rms_norm(x, x.shape[1:]), atol=1e-6)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(200)))


def test_a_forked_child_falls_back_and_does_not_hang(python):
    code = """
        import os, signal, sys, torch, xpunorm
        torch.set_num_threads(1)
        x = torch.full((256, 64), 3.0)
        xpunorm.rms_norm(x, (64,))
        if os.fork() == 0:
            signal.alarm(60)
            backend, _, reason = xpunorm.explain(xpunorm.rms_norm, x, (64,))
            print(backend, "spawn" in reason, round(xpunorm.rms_norm(x, (64,)).mean().item()), flush=True)
            sys.exit()
        print(os.wait()[1], xpunorm.explain(xpunorm.rms_norm, x, (64,)).backend)
    """
    assert python(code).splitlines() == ["torch True 1", "0 sycl"]


def test_an_unknown_libsycl_is_named_with_the_fix(monkeypatch):
    monkeypatch.setattr(libsycl, "loaded", lambda: Path("/somewhere/libsycl.so.12.0.0"))
    monkeypatch.delenv("XPUNORM_LAUNCHER", raising=False)
    with pytest.raises(Unsupported, match=r"has libsycl 12.* for libsycl 8 and 9; run `xpunorm build`.*pip install"):
        sycl_launchers.chosen.__wrapped__()


def test_only_one_libsycl_is_loaded():
    maps = Path("/proc/self/maps").read_text().split()
    assert len({word for word in maps if "/libsycl.so" in word}) == 1


def test_images_that_are_older_than_their_sources_are_not_used(monkeypatch):
    monkeypatch.setattr(paths, "fingerprint", lambda: "edited")
    assert "xpunorm build" in sycl.SyclBackend().unavailable(CPU)


def test_an_image_that_does_not_build_is_refused_and_not_fatal(monkeypatch):
    runtime = queues.open_cpu()
    call = a_call(runtime.limits)
    other = call.image().replace(call.kernel.entry.encode(), call.kernel.entry.upper().encode())
    monkeypatch.setattr(KernelCall, "image", lambda self: other)
    with pytest.raises(Unsupported, match=r"building forward.* failed"):
        runtime.bind(call, bytes)


def test_the_build_refuses_an_image_of_another_sub_group_size():
    kernel = catalog.sum_partials(False)
    with pytest.raises(toolchain.BuildError, match="sub-group size 8"):
        images.check(paths.find_built(kernel.file(catalog.SPIRV8)).read_bytes(), kernel, catalog.SPIRV16)


def test_the_build_refuses_a_round_trip_through_float16(tmp_path):
    if (compiler := toolchain.find()) is None:
        pytest.skip("there is no DPC++")
    sources = shutil.copytree(paths.sources(), tmp_path / "sources")
    target = sources / "common" / "target.hpp"
    target.write_text(target.read_text().replace("kKeepsRoundTrips = false", "kKeepsRoundTrips = true"))
    kernel = next(each for each in catalog.KERNELS if each.name == "forward_f32_1xn")
    with pytest.raises(toolchain.BuildError, match="converts to float16 and back"):
        images.compile_kernels(compiler, [kernel], catalog.SPIRV16, tmp_path, sources)


def test_the_xpu_path_asks_torch_for_its_own_devices_queue_at_every_launch(monkeypatch):
    """Two CPU queues stand in for torch's streams on a second GPU, which is not the current one."""
    streams, asked = [queues.open_cpu()._current_queue() for _ in range(2)], []
    monkeypatch.setattr(torch.xpu, "is_available", lambda: True)
    monkeypatch.setattr(torch.xpu, "device_count", lambda: 2)
    monkeypatch.setattr(torch.xpu, "init", lambda: None)
    properties = SimpleNamespace(has_subgroup_matrix_multiply_accumulate=False)
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda index: properties)
    monkeypatch.setattr(
        torch._C, "_xpu_getCurrentRawStream", lambda index: asked.append(index) or streams[0], raising=False
    )
    runtime, submitted = queues.open_xpu(1), []
    monkeypatch.setattr(runtime.launcher, "submit", lambda queue, *rest: submitted.append((queue, rest[-1])))
    submit = runtime.bind(a_call(runtime.limits), bytes)
    submit(1)
    streams.reverse()
    submit(1)
    assert set(asked) == {1} and submitted == [(streams[1], False), (streams[0], False)]


@pytest.mark.parametrize("damaged", ["forward_f32_1xn.sg16.spv", "launcher*.so", paths.STAMP])
def test_a_truncated_file_is_not_loaded(python, tmp_path, damaged):
    shutil.copytree(paths.find_built("forward_f32_1xn.sg16.spv").parent, tmp_path / "built")
    for path in (tmp_path / "built").glob(f"*{damaged}"):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 8 * 4])
    code = f"""
        import pathlib, torch, xpunorm
        xpunorm._build.paths.IN_PACKAGE = pathlib.Path({str(tmp_path / "built")!r})
        print(xpunorm.rms_norm(torch.ones(2, 8), (8,)).sum().round().item())
        try:
            xpunorm.rms_norm(torch.ones(2, 8), (8,), backend="sycl")
        except RuntimeError as error:
            print(error)
    """
    fallen_back, refusal = python(code, XPUNORM_CACHE=str(tmp_path), XPUNORM_LAUNCHER="own").splitlines()
    assert fallen_back == "16.0" and refusal.endswith("run `xpunorm build`")


# An XPU build of torch loads libsycl when it is imported, and has OpenCL list its drivers when it is asked for a GPU.
_BESIDE_AN_XPU_BUILD = """
    import ctypes, os, torch
    os.environ.pop("OCL_ICD_FILENAMES", None)
    torch.xpu._is_compiled = lambda: True
    ctypes.CDLL({libsycl!r})
    def ask_for_a_gpu():
        ctypes.CDLL({opencl!r}).clGetPlatformIDs(0, None, ctypes.byref(ctypes.c_uint()))
    {first}
    {second}
    print(xpunorm._runtime.selection.SYCL.unavailable(torch.device("cpu")))
"""


def test_the_cpu_device_is_found_beside_an_xpu_build_of_torch(python):
    libraries = {
        "libsycl": str(runtime := launchers.installed_libsycl()),
        "opencl": str(runtime.with_name("libOpenCL.so.1")),
    }
    assert python(_BESIDE_AN_XPU_BUILD.format(first="import xpunorm", second="ask_for_a_gpu()", **libraries)) == "None"
    too_late = python(_BESIDE_AN_XPU_BUILD.format(first="ask_for_a_gpu()", second="import xpunorm", **libraries))
    assert "import xpunorm before torch.xpu" in too_late and "extra" not in too_late
