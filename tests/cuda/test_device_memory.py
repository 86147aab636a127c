"""`device_memory` against what a GPU's allocator reserves."""

import json
import random
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from step.test_device_memory import Net, calls, graphs, steps
from support import only_if_thorough, warnings_in
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import compile_budget
from compile_budget.device.host import CudaLink
from compile_budget.state import state
from compile_budget.units import GIB, MIB


@pytest.fixture(autouse=True)
def no_limit_afterwards():
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.reset_accumulated_memory_stats()
    yield
    state.reset()


def train(model, lengths):
    optimizer = torch.optim.AdamW(model.parameters())
    for number, length in enumerate(lengths, 1):
        model(torch.empty(2, length, model.width, device="cuda").normal_()).backward()
        if number % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=only_if_thorough)])
def test_what_is_reserved_stays_within_the_limit_at_any_length(compiler, caplog):
    limit, draw = torch.cuda.memory_reserved() + 2 * GIB, random.Random(0)
    with compile_budget.enable(device_memory=limit, compiler=compiler):
        train(Net(6, 512).cuda(), [int(4 * 6000 ** draw.random()) for _ in range(200)])
    assert torch.cuda.max_memory_reserved() <= limit
    assert limit - 500 * MIB < torch.cuda.max_memory_allocated()
    assert torch.cuda.memory_stats()["max_split_size"] == -1
    assert len(graphs()) <= 6
    assert torch.cuda.get_per_process_memory_fraction() == 1
    assert not warnings_in(caplog)


def test_auto_is_what_is_free_and_it_refuses_a_batch_before_the_gpu_does():
    model = Net(2, 512).cuda()
    ballast = torch.empty(torch.cuda.mem_get_info()[0] - 2 * GIB, dtype=torch.uint8, device="cuda")
    with compile_budget.enable(device_memory="auto", compiler="eager"):
        train(model, [1000] * 2)
        with pytest.raises(RuntimeError, match=r"cannot be met.* a length of \d+"):
            train(model, [150_000])
    assert torch.cuda.memory_stats()["num_ooms"] == 0
    assert 1.3 * GIB < steps()["device_memory"].iloc[0] - ballast.nbytes < 2.3 * GIB


def test_fsdp2s_own_streams_and_shards_are_counted(caplog):
    dist.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    try:
        model, mesh = Net(4, 1024).cuda(), init_device_mesh("cuda", (8,))
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh)
        limit = torch.cuda.memory_allocated() + 2 * GIB
        with compile_budget.enable(device_memory=limit, compiler="eager"):
            train(model, [3000, 6000, 500, 5000, 7000, 100, 7000, 4000])
    finally:
        dist.destroy_process_group()
    assert limit - 800 * MIB < torch.cuda.max_memory_allocated()
    assert torch.cuda.max_memory_reserved() <= limit
    shards = sum(parameter.to_local().nbytes for parameter in model.parameters())
    assert steps()["state_bytes"].iloc[0] == pytest.approx(2 * shards, rel=0.01)
    assert not warnings_in(caplog)


@only_if_thorough
def test_trainer_with_lora_fits_a_gpu_on_which_checkpointing_does_not(monkeypatch, tmp_path):
    pytest.importorskip("peft")
    from benchmarks import whole_device as job

    monkeypatch.setattr(job, "STEPS", 4)
    limit = torch.cuda.memory_reserved() + 6 * GIB
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    with pytest.raises(torch.OutOfMemoryError):
        job.trainer_job(tmp_path, 1, job.LONGEST, is_checkpointed=True)
    with compile_budget.enable(device_memory="auto"):
        job.trainer_job(tmp_path, 1, job.LONGEST, is_checkpointed=False)
    assert steps().query("phase == 'evaluation'")["shapes"].str.contains("x8192").any()
    assert steps()["fits"].all()
    assert len(graphs()) <= 6


@pytest.mark.parametrize(("host_memory", "where"), [(0, "recomputed"), ("8GiB", "host")])
def test_a_length_at_which_the_blocks_inputs_alone_would_not_fit(host_memory, where, caplog):
    model, length = Net(48, 256).cuda(), 32768
    model.forward = lambda x: torch.nn.Sequential.forward(model.blocks, x).sum()
    inputs = 48 * 2 * length * 256 * 4
    limit = torch.cuda.memory_allocated() + 7 * inputs // 8
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    with compile_budget.enable(device_memory=limit, host_memory=host_memory, compiler="eager"):
        train(model, [length] * 4)
    assert torch.cuda.max_memory_reserved() <= limit
    assert {*calls()["input"]} == {"device", where}
    assert not warnings_in(caplog)


@pytest.mark.parametrize("lengths", [[8192] * 3, [16384, 6000, 16384, 3000]])
def test_the_host_with_inputs_that_other_code_holds(lengths, monkeypatch, caplog):
    """Each block saves its output, and each stage's caller holds the stage's input."""

    class Block(torch.nn.Sequential):
        def forward(self, x):
            return (x + super().forward(x)).relu_()

    def stage():
        pair = (torch.nn.Linear(256, 256) for _ in range(12))
        return torch.nn.Sequential(*(Block(x, torch.nn.Tanh(), next(pair)) for x in pair))

    Path("rates.json").write_text(json.dumps({"link": 1e13}))
    monkeypatch.setenv("COMPILE_BUDGET_RATES", "rates.json")
    model = torch.nn.Sequential(*(stage() for _ in range(5))).cuda()
    limit = torch.cuda.memory_allocated() + 15 * 8 * max(lengths) * 256 * 4
    with compile_budget.enable(device_memory=limit, host_memory="8GiB", compiler="eager"):
        for length in lengths:
            model(torch.zeros(8, length, 256, device="cuda")).sum().backward()
            model.zero_grad()
    assert "host" in {*calls()["input"]}
    assert not warnings_in(caplog)


def test_the_host_replaces_recomputation_where_the_link_hides_it(monkeypatch):
    def repeated_share(link):
        Path("rates.json").write_text(json.dumps({"link": link}))
        monkeypatch.setenv("COMPILE_BUDGET_RATES", "rates.json")
        state.reset()
        with compile_budget.enable(device_memory=limit, host_memory="auto", compiler="eager"):
            for _ in range(3):
                model.zero_grad()
                hidden.clear()
                loss = model(x)
                in_the_forward[:] = hidden
                loss.backward()
        return steps()["recomputed_share"].iloc[-1]

    def start(self, copies, own=CudaLink.start):
        wait, before = own(self, copies), len(blocks)
        return lambda: (hidden.append(len(blocks) - before), wait())

    model, x = Net(8, 1024).cuda(), torch.empty(1, 16384, 1024, device="cuda")
    limit, blocks, hidden, in_the_forward = torch.cuda.memory_allocated() + 3200 * MIB, [], [], []
    monkeypatch.setattr(CudaLink, "start", start)
    monkeypatch.setattr("compile_budget.config.host.bytes_to_pin", lambda: 12 * GIB)
    for block in model.blocks:
        block.register_forward_hook(lambda *_: blocks.append(None))
    assert repeated_share(link=1e8) > 0.12
    assert not hidden
    assert repeated_share(link=1e13) == 0
    # A copy is waited for once its own block has returned, and the next one too.
    assert {*in_the_forward} == {2}
