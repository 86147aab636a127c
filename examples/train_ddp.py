"""Data-parallel training under one limit for each rank.

torchrun --nproc-per-node 2 examples/train_ddp.py
"""

import os
from functools import partial

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from train_blocks import ByteModel, random_batch

import compile_budget


def main() -> None:
    has_a_card_each = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_a_card_each else "cpu")
    if has_a_card_each:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if has_a_card_each else "gloo")
    torch.manual_seed(dist.get_rank())
    # Dynamo makes a graph for each of DDP's buckets. They are small here so that there are several.
    model = DistributedDataParallel(ByteModel(layers=6).to(device), bucket_cap_mb=1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    compiled = torch.compile(model, backend="budgeted")

    def train_step(tokens: torch.Tensor) -> float:
        loss = compiled(tokens.to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    loss = compile_budget.plan_step(partial(train_step, random_batch()), "10MiB").result
    for step in range(21):
        loss = train_step(random_batch()) if step else loss
        if step % 10 == 0 and dist.get_rank() == 0:
            print(f"step {step:2}  loss {loss:.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
