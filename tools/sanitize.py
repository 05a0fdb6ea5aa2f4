"""Launches the harness's cases on an NVIDIA GPU under compute-sanitizer, on both kernel backends."""

import argparse
import os
import subprocess
import sys
import warnings
from functools import partial

import torch

from xpunorm import testing
from xpunorm._runtime import observe

from . import problems

_TOOLS = ("memcheck", "racecheck")
_OUR_KERNELS = (
    "__sycl_kernel_",
    "forward",
    "backward",
    "sum_partials",
    "rms_norm_linear",
    "linear_rms_norm",
    "scale_weight",
    "dequantise",
)
PRODUCTS = ("mm", "addmm", "addmm_", "bmm", "baddbmm")  # every op through which a case reaches cuBLAS


def _multiply_on_the_host() -> torch.library.Library:
    """Moves torch's matrix products to the CPU. Racecheck crashes in cuBLAS, even when told to leave it out."""
    library = torch.library.Library("aten", "IMPL")

    def on_host(name: str, *tensors: torch.Tensor, **scalars: float) -> torch.Tensor:
        product: torch.Tensor = getattr(torch.Tensor, name)(*(each.cpu().double() for each in tensors), **scalars)
        return tensors[0].copy_(product) if name.endswith("_") else product.to(tensors[-1].device, tensors[-1].dtype)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that torch's kernels are being replaced
        for name in PRODUCTS:
            library.impl(name, partial(on_host, name), "CUDA")
    return library


def launch(shard: int, shards: int, backends: list[str]) -> None:
    """Launches a shard of the cases on buffers of their exact size. The harness's canaries would hide a stray read."""
    _replaced_while_this_lives = _multiply_on_the_host()
    with observe.recording() as calls:
        for case in testing.cases()[shard::shards]:
            for backend in backends if case.layout != "far" else ():
                try:
                    problems.call(case, backend, torch.device("cuda"))
                    torch.cuda.synchronize()
                except Exception:
                    print(f"Stopped in {case.name}, on {backend}", flush=True)
                    raise
    print(f"{len(calls)} calls")


def command(tool: str) -> list[str]:
    filters = [word for name in _OUR_KERNELS for word in ("--kernel-name", f"kns={name}")]
    return [
        "compute-sanitizer",
        "--tool",
        tool,
        "--error-exitcode",
        "1",
        "--report-api-errors",
        "no",
        *filters,
        sys.executable,
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, default=4, help="processes for each tool")
    parser.add_argument("--tool", nargs="+", choices=_TOOLS, default=_TOOLS)
    parser.add_argument("--backend", nargs="+", choices=("sycl", "triton"), default=["sycl", "triton"])
    parser.add_argument("--shard", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.shard is not None:
        launch(options.shard, options.shards, options.backend)
        return 0
    # A fault that is reported late aborts the process when a tensor is freed, before the case can be named.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "CUDA_LAUNCH_BLOCKING": "1"}
    runs = [
        subprocess.Popen([*command(tool), "-m", "tools.sanitize", *sys.argv[1:], f"--shard={shard}"], env=environment)
        for tool in options.tool
        for shard in range(options.shards)
    ]
    failed = sum(run.wait() != 0 for run in runs)
    print(f"{failed} of {len(runs)} runs reported something")
    return int(failed > 0)


if __name__ == "__main__":
    raise SystemExit(main())
