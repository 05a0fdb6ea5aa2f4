"""Two gloo ranks on the SYCL CPU device, against one process."""

import copy
import itertools

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module

import xpunorm
from xpunorm._runtime import observe


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def models():
    torch.manual_seed(0)
    stock = torch.nn.Sequential(
        torch.nn.Linear(16, 16), torch.nn.RMSNorm(16), xpunorm.nn.LayerNorm(16), xpunorm.nn.RMSNormLinear(16, 16)
    )
    xpunorm.patch(ours := copy.deepcopy(stock))
    return stock, ours, torch.randn(4, 6, 16)


def assert_same_gradients(ours, stock):
    torch.testing.assert_close(*([whole(each.grad) for each in model.parameters()] for model in (ours, stock)))


def data_parallel(mesh):
    def sharded(model):
        fully_shard(model[1], mesh=mesh)
        return fully_shard(model, mesh=mesh)

    for wrap in (torch.nn.parallel.DistributedDataParallel, sharded):
        stock, ours, x = models()
        with xpunorm.use_backend("torch"):
            stock(x).sin().mean().backward()
        wrapped = wrap(ours)
        wrapped(x.chunk(2)[dist.get_rank()]).sin().mean().backward()
        assert_same_gradients(ours, stock)


class Block(torch.nn.Module):
    """Its linear fills one of DDP's buckets, so Dynamo splits the graph."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm = torch.nn.Linear(512, 512), torch.nn.LayerNorm(512)

    def forward(self, x):
        return self.norm(x + self.linear(x))


class Blocks(torch.nn.ModuleList):
    def forward(self, x):
        return self[1](self[0](x))


def compiled_data_parallel(mesh):
    def replicated(model):
        return torch.compile(torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1), backend="xpunorm")

    def sharded(model):
        for block in model:
            block.compile(backend="xpunorm")
            fully_shard(block, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    def sharded_first(model):
        fully_shard(model[0], mesh=mesh)
        return torch.compile(fully_shard(model, mesh=mesh), backend="xpunorm")

    for wrap in (replicated, sharded, sharded_first):
        torch._dynamo.reset()
        torch.manual_seed(0)
        ours, x = copy.deepcopy(stock := Blocks([Block(), Block()])), torch.randn(4, 6, 512)
        stock(x).sin().mean().backward()
        with observe.recording() as calls:
            wrap(ours)(x.chunk(2)[dist.get_rank()]).sin().mean().backward()
        assert sum(call.explanation.backend == "sycl" for call in calls) == 4, wrap
        assert_same_gradients(ours, stock)


def sequence_parallel(mesh):
    stock, ours, x = models()
    stock, ours = stock[1:3], parallelize_module(ours[1:3], mesh, {"1": SequenceParallel(), "2": SequenceParallel()})
    with xpunorm.use_backend("torch"):
        stock(x).sin().mean().backward()
    ours(x.chunk(2, 1)[dist.get_rank()]).sin().mean().backward()
    assert_same_gradients(ours, stock)


def sharded_ops(mesh):
    calls = [
        lambda x, r, w, m: xpunorm.add_layer_norm(x, r, w)[0],
        lambda x, r, w, m: torch.ops.xpunorm.gated_rms_norm(x, r, w),
        lambda x, r, w, m: xpunorm.rms_norm_linear(x + r, w, m),
        lambda x, r, w, m: xpunorm.add_rms_norm_linear(x, r, w, [m, m.T], glu="silu")[0],
        lambda x, r, w, m: xpunorm.linear_rms_norm(x, m, w, residual=r, fuse=True),
    ]
    torch.manual_seed(0)
    plain = [torch.randn(shape, requires_grad=True) for shape in ((3, 5, 16), (3, 5, 16), (16,), (16, 16))]
    for dim in (0, 1, 2):  # the first two are split unevenly
        spread = [
            distribute_tensor(t.detach(), mesh, [Shard(dim) if t.ndim == 3 else Replicate()]).requires_grad_()
            for t in plain
        ]
        for call in calls:
            with CommDebugMode() as communication:
                out = call(*spread)
                grads = torch.autograd.grad(out, spread[:3], torch.ones_like(out))
            if dim < 2:
                assert communication.get_total_counts() == 0
                assert (out.placements, grads[2].placements) == ((Shard(dim),), (Partial(),))
            wanted = call(*plain)
            wanted = [wanted, *torch.autograd.grad(wanted.sum(), plain[:3])]
            torch.testing.assert_close([whole(each) for each in (out, *grads)], wanted, rtol=1e-4, atol=1e-4)
        with torch.no_grad():
            quantised = (xpunorm.rms_norm_quant(each[0], each[2], dtype=torch.int8)[:3] for each in (spread, plain))
            torch.testing.assert_close(*([whole(part) for part in parts] for parts in quantised))


def sharded_steps(mesh):
    calls = [
        lambda x, r, s, t: xpunorm.add_layer_norm(x, r, input_scale=t, modulation_scale=s, modulation_shift=r)[:1],
        lambda x, r, s, t: (xpunorm.glu(x, xpunorm.scaled_add(x, r, s)),),
        lambda x, r, s, t: xpunorm.qk_norm_rope(x, r, t.detach(), s.detach()),
    ]
    torch.manual_seed(0)
    shapes = ((3, 5, 2, 8), (3, 5, 2, 8), (3, 1, 1, 8), (5, 1, 8))
    plain = [torch.randn(shape, requires_grad=True) for shape in shapes]
    for dim, call in itertools.product((0, 1, 2), calls):  # batches, tokens and heads
        own = [dim, dim, 0 if dim == 0 else None, 0 if dim == 1 else None]
        spread = [
            distribute_tensor(t.detach(), mesh, [Replicate() if at is None else Shard(at)]).requires_grad_()
            for t, at in zip(plain, own, strict=True)
        ]

        def with_gradients(given, call=call):
            outs = call(*given)
            grads = torch.autograd.grad(outs, given, [out.detach().cos() for out in outs], allow_unused=True)
            return [*outs, *(grad for grad in grads if grad is not None)]

        with CommDebugMode() as communication:
            got = with_gradients(spread)
        assert communication.get_total_counts() == 0 and got[0].placements == (Shard(dim),)
        torch.testing.assert_close([whole(each) for each in got], with_gradients(plain), rtol=1e-4, atol=1e-4)


def rank_main(rank, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    for check in (data_parallel, compiled_data_parallel, sequence_parallel, sharded_ops, sharded_steps):
        with observe.recording() as calls:
            check(mesh)
        assert {call.problem.stage for call in calls if call.explanation.backend == "sycl"} >= {
            "forward",
            "backward",
        }
    dist.destroy_process_group()


def test_ddp_fsdp2_sequence_parallelism_and_dtensors(sycl_cpu, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(rank_main, (tmp_path / "store",), nprocs=2)
