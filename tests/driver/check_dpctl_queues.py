"""The launcher on Level Zero queues that dpctl made, each with a context of its own."""

import dpctl
import torch

import xpunorm
from tools import absent_gpu


def test_a_kernel_is_built_for_each_context(log):
    absent_gpu.name()
    device = dpctl.SyclDevice("level_zero:gpu")
    streams = [dpctl.SyclQueue(dpctl.SyclContext([device]), device, property="in_order") for _ in range(2)]
    log.launches()
    known = len(log.kernels)
    with absent_gpu.serving_cpu_tensors(lambda: streams[0].addressof_ref()):
        for _ in range(4):
            xpunorm.rms_norm(torch.ones(2, 64), (64,), backend="sycl")
            streams.reverse()
    assert len(log.launches()) == 4 and len(log.kernels) == known + 2
