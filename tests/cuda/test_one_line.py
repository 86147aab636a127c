"""The one line beside all else that a script does with its GPUs."""

import os
import random

import pytest
import torch
from cuda.test_device_memory import no_limit_afterwards  # noqa: F401
from integrations.test_scripts import CLASSES, Language
from step.test_device_memory import Net, calls, steps
from support import run_python, warnings_in

import compile_budget
from compile_budget.units import GIB, MIB

needs_the_null_driver = pytest.mark.skipif("NULL_CUDA" not in os.environ, reason="it sets the GPU")


def mallocs_in_steps(model, lengths):
    optimizer, found = torch.optim.AdamW(model.parameters()), []
    for length in lengths:
        before = torch.cuda.memory_stats().get("num_device_alloc", 0)
        model(torch.empty(2, length, model.width, device="cuda")).backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(torch.cuda.memory_stats()["num_device_alloc"] - before)
    return found


def job(lengths, room=2 * GIB):
    """Return the calls of cudaMalloc in each step of a tight job."""
    model = Net(12, 512).cuda()
    limit = torch.cuda.memory_reserved() + room
    with compile_budget.enable(device_memory=limit, compiler="eager"):
        found = mallocs_in_steps(model, lengths)
    assert 0.7 * room < torch.cuda.max_memory_allocated() <= limit
    assert steps()["fits"].all()
    assert calls()["recomputed_flops"].iloc[-12:].any()
    return found


def test_a_steady_step_does_not_call_the_driver_even_as_lengths_change():
    found = job([6000] * 5 + random.Random(0).choices(range(3000, 6000), k=20))
    assert found[4] == 0
    assert sum(found[-10:]) <= 2


@needs_the_null_driver
@pytest.mark.parametrize(
    "environment",
    [
        {"PYTORCH_ALLOC_CONF": "large_segment_size_mb:64,", "NULL_NO_VMM": "1"},
        {"PYTORCH_ALLOC_CONF": "backend:cudaMallocAsync"},
    ],
    ids=["whole blocks", "async"],
)
def test_other_allocators(environment):
    source = """
from cuda.test_one_line import job, torch
is_native = torch.cuda.get_allocator_backend() == "native"
assert job([6000] * 9 + [4000])[8] == 0 or not is_native
"""
    run_python(source, **environment)


@needs_the_null_driver
def test_a_model_on_two_gpus_for_many_steps():
    source = """
import torch, compile_budget
from step.test_device_memory import Net, steps
model = Net(8, 512, between=lambda block, x: block(x.to(block[0].weight.device)).to(x.device))
model.blocks[:4].to("cuda:0"), model.blocks[4:].to("cuda:1")
optimizer = torch.optim.AdamW(model.parameters())
compile_budget.enable(device_memory="1500MiB", compiler="eager")
for step in range(520):
    is_long = step < 5 or step > 515
    model(torch.empty(2, 6000 if is_long else 8, 512, device="cuda:0")).backward()
    optimizer.step()
    optimizer.zero_grad()
assert all(900 < torch.cuda.max_memory_reserved(x) >> 20 <= 1500 for x in (0, 1))
assert steps()["fits"].all() and len({*steps()["step_id"]}) == 2, steps().to_string()
"""
    assert "warning" not in run_python(source, NULL_GPUS="2").stderr


def test_the_segment_that_device_map_leaves_is_used():
    torch.empty(3 * GIB, dtype=torch.uint8, device="cuda")
    pin = torch.empty(64 * MIB, dtype=torch.uint8, device="cuda")
    assert torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > 2 * GIB
    job([10_000] * 4, room=200 * MIB)
    del pin


def test_memory_that_the_script_takes_in_one_step_is_made_up_for(caplog):
    def take(*_):
        held.append(torch.empty(800 * MIB, dtype=torch.uint8, device="cuda"))

    model, held = Net(12, 512).cuda(), []
    with compile_budget.enable(
        device_memory=torch.cuda.memory_reserved() + 2 * GIB, compiler="eager"
    ):
        mallocs_in_steps(model, [4000] * 4)
        with model.blocks[1].register_forward_hook(take):
            mallocs_in_steps(model, [4000])
        assert torch.cuda.memory_stats()["num_ooms"] > 0
        assert ["It runs again" in each for each in warnings_in(caplog)] == [True]
        with (
            model.blocks[1][0].weight.register_hook(lambda _: [take(), take(), take()][0]),
            pytest.raises(torch.OutOfMemoryError, match="ran out in the backward"),
        ):
            mallocs_in_steps(model, [400])


def test_logits_that_are_read_in_one_step_only():
    model, tokens = Language(2).cuda(), torch.zeros(1 << 18, dtype=torch.long, device="cuda")
    optimizer, logits_bytes = torch.optim.SGD(model.parameters()), 4 * CLASSES * len(tokens)
    limit = torch.cuda.memory_reserved() + logits_bytes * 15 // 8
    reads = {4: lambda x: x.argmax(-1), 5: lambda x: x.detach().cpu(), 6: torch.Tensor.data_ptr}
    with compile_budget.enable(device_memory=limit, compiler="eager"):
        for step in range(8):
            loss, logits = model(tokens)
            reads.get(step, len)(logits)
            del logits
            loss.backward()
            optimizer.step()
        with pytest.raises(torch.OutOfMemoryError, match="reads its logits whole"):
            model(tokens)[1].double().data_ptr()
    assert torch.cuda.max_memory_reserved() <= limit
