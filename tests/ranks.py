"""Runs under torchrun. Each case trains on two ranks and asserts on each."""

import copy
import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from support import Transformer, alive_bytes, every_stage, measured_peak, table
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed import _functional_collectives as collectives
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

import compile_budget


def ours(compiler="eager", **options):
    return {"backend": "budgeted", "options": {"compiler": compiler, **options}}


def batches(model):
    """Both ranks' batches, which differ in length."""
    return [model.batch(8, length) for length in (64, 48)]


def assert_trains_like_one_process(model, forward, single, inputs, reference=None):
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.05) for each in (model, single)]
    for _ in range(3):
        for optimizer in optimizers:
            optimizer.zero_grad()
        forward(inputs[dist.get_rank()]).backward()
        (sum(map(reference or single, inputs)) / len(inputs)).backward()
        for given, wanted in zip(model.parameters(), single.parameters(), strict=True):
            gradient = getattr(given.grad, "full_tensor", given.grad.clone)()
            torch.testing.assert_close(gradient, wanted.grad, rtol=1e-4, atol=1e-5)
        for optimizer in optimizers:
            optimizer.step()


def ddp(model, **compile_arguments):
    dist._DEFAULT_FIRST_BUCKET_BYTES = 40_000  # so that a tiny model has several buckets
    return torch.compile(DistributedDataParallel(model, bucket_cap_mb=0.05), **compile_arguments)


def fsdp(model, **compile_arguments):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for block in model.blocks:
        block.compile(**compile_arguments)
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def whole_step(wrap, compiler="eager", layers=3):
    single = Transformer(layers)
    plain, model, inputs = copy.deepcopy(single), copy.deepcopy(single), batches(single)
    x = inputs[dist.get_rank()]
    limit = int(0.7 * measured_peak(plain, wrap(plain, backend="aot_eager"), x))
    forward = wrap(model, **ours(compiler))
    plan = compile_budget.plan_step(lambda: forward(x).backward(), limit)
    assert plan.fits
    assert sum(plan.calls) > 1
    assert_trains_like_one_process(model, forward, single, inputs)
    assert measured_peak(model, forward, x) <= limit


def whole_device(is_sharded):
    """Each rank's batches differ in length, and the script compiles nothing."""
    single = Transformer(4)
    model, twin, inputs = copy.deepcopy(single), copy.deepcopy(single), batches(single)
    if is_sharded:
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        forward = [fully_shard(module, mesh=mesh) for module in (*model.blocks, model)][-1]
    else:
        forward = DistributedDataParallel(model, bucket_cap_mb=0.1)
    x, weights = inputs[dist.get_rank()], sum(p.nbytes for p in single.parameters())
    room = int(0.7 * measured_peak(twin, twin, x))
    limit = alive_bytes() + 3 * weights + room  # the twin's gradients, DDP's buckets, full tensors
    log = f"device-{is_sharded}"
    with compile_budget.enable(device_memory=limit, compiler="eager", log_dir=log):
        eager = torch.compiler.disable(single.forward)
        assert_trains_like_one_process(model, forward, single, inputs, eager)
        model.zero_grad()
        assert limit - room / 2 < alive_bytes() + measured_peak(model, forward, x) <= limit
    dist.barrier()
    assert table("device_steps", log)["fits"].all()


class Communicates(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(4))

    def forward(self, x):
        for layer in self.layers:
            mean = collectives.all_reduce(x.detach().mean(0), "sum", dist.group.WORLD)
            x = (layer(x) * mean.cos()).tanh()
        return x.square().mean()


def collectives_with_other_plans_and_caches():
    """Rank 0 has a warm cache and room to spare. Rank 1 has neither."""
    rank, model = dist.get_rank(), Communicates()
    x = torch.randn((32, 1024)[rank], 16)
    wanted = torch.autograd.grad(model(x), list(model.parameters()))
    for is_rehearsal in (True, False):
        torch.compiler.reset()
        counters.clear()
        tag = f"{os.getcwd()} {rank} {is_rehearsal and rank == 1}"
        with torch.compiler.config.patch(cache_key_tag=tag):
            forward = torch.compile(model, **ours("inductor", peak_memory="300KiB", name="talks"))
            given = torch.autograd.grad(forward(x), list(model.parameters()))
        torch.testing.assert_close(given, wanted)
    assert (counters["inductor"]["fxgraph_cache_hit"] > 0) == (rank == 0)
    dist.barrier()
    recomputes = table("graphs").query("model == 'talks'").groupby("rank")["recomputed_flops"].max()
    assert recomputes.gt(0).tolist() == [False, True]


class Talking(nn.Linear):
    def forward(self, x):
        mean = x.detach().mean(0)
        dist.all_reduce(mean)
        return (super().forward(x) * mean.cos()).tanh().sin()


def blocks_that_communicate():
    """Only rank 1 is short of room, and would wait for ever if it alone repeated a collective."""
    for is_traced in (True, False):
        blocks = (nn.Sequential(Talking(16, 16)) for _ in range(4))
        model, x = nn.Sequential(*blocks), torch.randn((32, 4096)[dist.get_rank()], 16)
        for block in () if is_traced else model:
            block.forward = torch.compiler.disable(block.forward)
        wanted = torch.autograd.grad(model(x).sum(), [*model.parameters()])
        limit = alive_bytes() + (2 << 20)
        with compile_budget.enable(
            device_memory=limit, on_miss="warn", **ours(log_dir=None)["options"]
        ):
            for _ in range(3):
                given = torch.autograd.grad(model(x).sum(), [*model.parameters()])
                torch.testing.assert_close(given, wanted)


def share_under_ddp_and_inductor():
    single = nn.Sequential(*(nn.Sequential(nn.Linear(128, 128), nn.Tanh()) for _ in range(3)))
    model, inputs = copy.deepcopy(single), [torch.randn(size, 128) for size in (64, 48)]
    forward = ddp(model, dynamic=True, **ours("inductor", activation_memory_budget=0))

    class Loss(nn.Sequential):
        def forward(self, x):
            return super().forward(x).square().mean()

    assert_trains_like_one_process(
        model, lambda x: forward(x).square().mean(), Loss(single), inputs
    )


def in_stages():
    """DDP's graph is left whole, so only stages can start a reduction before its end."""
    single = Transformer()
    inputs, model = batches(single), copy.deepcopy(single)
    with every_stage():
        assert_trains_like_one_process(model, fsdp(model, **ours()), copy.deepcopy(single), inputs)

    model, events = copy.deepcopy(single), []

    def reduced(group, bucket):
        events.append("bucket")
        return allreduce_hook(group, bucket)

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            events.append(str(op))
            return op(*args, **kwargs or {})

    forward = ddp(model, **ours())
    forward._orig_mod.register_comm_hook(None, reduced)
    with every_stage(), torch._dynamo.config.patch(optimize_ddp=False):
        assert_trains_like_one_process(model, forward, single, inputs)
        loss = forward(inputs[0])
    events.clear()
    with Watching():
        loss.backward()
    assert "aten.mm.default" in events[events.index("bucket") :]


CASES = {
    "stages": in_stages,
    "ddp": lambda: whole_step(ddp),
    "fsdp": lambda: whole_step(fsdp),
    "ddp-device": lambda: whole_device(is_sharded=False),
    "fsdp-device": lambda: whole_device(is_sharded=True),
    "talking": blocks_that_communicate,
    "collectives": collectives_with_other_plans_and_caches,
    "ddp-inductor": share_under_ddp_and_inductor,
}

if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(minutes=5))
    for name in sys.argv[1:]:
        torch.compiler.reset()
        torch.manual_seed(0)
        CASES[name]()
    dist.barrier()
    dist.destroy_process_group()
