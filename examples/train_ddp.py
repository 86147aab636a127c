"""Data-parallel training with DDP or FSDP2. Each rank keeps to its own device's memory.

torchrun --nproc-per-node 2 examples/train_ddp.py [fsdp]
"""

import os
import random
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from train_blocks import ByteModel, random_batch

import compile_budget


def train(device: torch.device, is_sharded: bool) -> None:
    torch.manual_seed(0)
    model: torch.nn.Module = ByteModel(layers=6).to(device)
    if is_sharded:
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh)
    else:  # Dynamo makes a graph for each bucket. They are small here so that there are several.
        model = DistributedDataParallel(model, bucket_cap_mb=1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    torch.manual_seed(dist.get_rank())
    lengths = random.Random(dist.get_rank())
    for step in range(21):
        loss = model(random_batch(length=lengths.randint(32, 128)).to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0 and dist.get_rank() == 0:
            print(f"step {step:2}  loss {loss.item():.3f}")


def main() -> None:
    compile_budget.enable(device_memory="auto")  # the one added line

    has_a_gpu_each = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_a_gpu_each else "cpu")
    if has_a_gpu_each:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if has_a_gpu_each else "gloo")
    train(device, is_sharded="fsdp" in sys.argv)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
