"""The interpreter of Intel's machine code, on code that is not ours."""

import re
import struct
import subprocess
import sys
import zipfile

import pytest
import random_kernels
import torch
import torch.nn.functional as F
from filelock import FileLock

from tools import disassembly, ocloc
from tools.executing import span_of
from tools.gpus import GPUS
from tools.interpreter.control import Code
from tools.interpreter.counts import Counts
from tools.interpreter.launch import launch
from xpunorm._backends.sycl import launchers
from xpunorm._build import paths
from xpunorm._build.toolchain import run

pytestmark = pytest.mark.usefixtures("intels_compiler")


def on_the_cpu_device(image, argument):
    launcher, queue = launchers.chosen(), launchers.chosen().cpu_queue()
    kernel, sizes = launcher.load(queue, image, "random"), (random_kernels.GROUPS, random_kernels.GROUP_SIZE)
    assert launcher.submit(queue, kernel.address, argument, len(argument), *sizes, True) is None


@pytest.mark.parametrize("gpu", ["bmg", "dg2-g10", "ptl-h"])
def test_random_kernels_give_the_bits_of_intels_cpu_device(sycl_cpu, request, tmp_path, gpu):
    count, items = request.config.getoption("--kernels"), random_kernels.GROUPS * random_kernels.GROUP_SIZE
    for seed in (f"{gpu} {number}" for number in range(count)):
        (tmp_path / "k.cl").write_text(random_kernels.source(seed, GPUS[gpu].sub_group, GPUS[gpu].float64))
        options = ("-options", "-cl-std=CL3.0", "-output", "k", "-output_no_suffix")
        run(*ocloc.command(), "compile", "-file", "k.cl", "-device", gpu, *options, cwd=tmp_path)
        (kernel,) = disassembly.of_binary((tmp_path / "k.bin").read_bytes(), gpu).values()
        given = torch.randint(-(2**31), 2**31, (items, random_kernels.INPUT_WORDS), dtype=torch.int32)
        got, wanted = (torch.full((items, random_kernels.OUTPUT_WORDS), fill, dtype=torch.int32) for fill in (0, 1))
        on_the_cpu_device((tmp_path / "k.spv").read_bytes(), struct.pack("2Q", given.data_ptr(), wanted.data_ptr()))
        argument, sizes = (
            struct.pack("2Q", given.data_ptr(), got.data_ptr()),
            (random_kernels.GROUPS, random_kernels.GROUP_SIZE),
        )
        launch(Code(kernel), [argument], [span_of(given), span_of(got)], *sizes)
        assert torch.equal(got, wanted), (
            f"seed {seed!r} differs in the words {(got != wanted).any(0).nonzero().flatten()}"
        )


# vllm-xpu-kernels ships binaries that people run on Arc B cards. Their arguments are those of its sources.
PEER = "vllm-xpu-kernels==0.1.16.2"


@pytest.fixture(scope="module")
def peers_wheel(request):
    folder = paths.user_cache() / PEER.replace("==", "-")
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not any(folder.glob("*.whl")):
            wanted = ("--no-deps", "--only-binary=:all:", "--python-version=3.12", "--platform=manylinux_2_28_x86_64")
            command = [sys.executable, "-m", "pip", "download", *wanted, "--dest", folder, PEER]
            if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
                (pytest.fail if request.config.getoption("--require-all") else pytest.skip)(done.stderr[-300:])
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        yield wheel


def peers_kernel(wheel, library, name):
    """A library holds `ar` archives, each with a binary for every GPU. This finds the kernel in those for Arc B."""
    content = wheel.read(f"vllm_xpu_kernels/{library}")
    for header in re.finditer(rb"64\.bmg/ {9}.{32}(\d+) *`\n", content):
        binary = content[header.end() : header.end() + int(header[1])]
        if re.search(name.encode(), binary):
            (kernel,) = (each for own, each in disassembly.of_binary(binary, "bmg").items() if re.search(name, own))
            return Code(kernel)
    raise LookupError(name)


def launch_with(code, arguments, *geometry, **options):
    def packed(each):
        if isinstance(each, torch.Tensor):
            return struct.pack("Q", each.data_ptr())
        return struct.pack("f" if isinstance(each, float) else "q", each)

    spans = [span_of(each) for each in arguments if isinstance(each, torch.Tensor)]
    launch(code, list(map(packed, arguments)), spans, *geometry, more_local_bytes=4, **options)


def test_a_peers_norm_is_right(peers_wheel):
    code = peers_kernel(peers_wheel, "_C.abi3.so", r"15rms_norm_kernel\w+4halfELi2ELi8ELb1E")
    rows, width = 5, 2048
    input, out = torch.randn(rows, width).half(), torch.full((rows, width), torch.nan).half()
    weight, local = torch.randn(width).half(), code.kernel.local_bytes
    launch_with(code, [out, input, width, weight, 0, 1e-3, width, 0.0, local], rows, 96)
    wanted = F.rms_norm(input.float(), (width,), weight.float(), 1e-3)
    torch.testing.assert_close(out.float(), wanted, rtol=2**-9, atol=2**-20)


def grouped_gemm(code, input, weight, scale, columns, group_size, counts=None):
    """Multiplies as one expert of a mixture, in one work-group that takes tile after tile."""
    (rows, depth), bias = input.shape, torch.randn(columns).bfloat16()
    out, next_tile = torch.full((rows, columns), torch.nan).bfloat16(), torch.zeros(1, dtype=torch.int32)
    rows_of_each = torch.tensor([rows], dtype=torch.int32)
    arguments = [
        input,
        weight,
        scale,
        bias,
        out,
        rows_of_each,
        1,
        scale is not None and 128,
        columns,
        depth,
        next_tile,
        0,
    ]
    # The compiler has dropped the arguments that a kernel does not use.
    used = [each for each in arguments if each is not None and each is not False]
    launch_with(code, used, 1, group_size, counts=counts)
    return out.float() - bias.float()


def test_a_peers_16_bit_gemm_is_right_and_touches_3_lines_for_each_dpas(peers_wheel):
    code = peers_kernel(peers_wheel, "libgrouped_gemm_xe_2.so", r"IN7cutlass10bfloat16_tES2_\w+13w16a16_policyE")
    input, weight, counts = torch.randn(256, 1024).bfloat16(), (torch.randn(1024, 256) / 32).bfloat16(), Counts()
    got = grouped_gemm(code, input, weight, None, 256, 512, counts)
    torch.testing.assert_close(got, input.float() @ weight.float(), rtol=0, atol=2**-6 + 1e-4)
    assert counts.lines_touched / counts.issued["dpas"] == pytest.approx(3.0, abs=0.1)


def test_a_peers_4_bit_gemm_is_right(peers_wheel):
    name = r"IN7cutlass10bfloat16_tEhS2_\w+w4a16_policy_m_16ELNS_7A_DTYPEE0ELNS_7B_DTYPEE1E"
    code = peers_kernel(peers_wheel, "libgrouped_gemm_xe_2.so", name)
    input, codes = torch.randn(13, 256).bfloat16(), torch.randint(-8, 8, (192, 256))
    scale = ((1 + torch.rand(256, 2)) / 128).bfloat16()  # with spare rows, since it prefetches past the last
    packed = (codes[:, 0::2] & 15 | (codes[:, 1::2] & 15) << 4).to(torch.uint8)
    weight = (codes * scale[:192].float().repeat_interleave(128, 1)).bfloat16()
    got = grouped_gemm(code, input, packed, scale, 192, 64)
    torch.testing.assert_close(got, input.float() @ weight.float().T, rtol=0, atol=2**-6 + 1e-4)
