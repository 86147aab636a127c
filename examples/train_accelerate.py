"""An accelerate loop that accumulates gradients over batches of changing length.

python examples/train_accelerate.py
"""

import random

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from train_blocks import ByteModel, random_batch

import compile_budget


def main() -> None:
    compile_budget.enable(device_memory="auto")  # the one added line

    set_seed(0)
    accelerator, model = Accelerator(gradient_accumulation_steps=2), ByteModel()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=3e-3))
    for step in range(41):
        with accelerator.accumulate(model):
            loss = model(random_batch(length=random.randint(16, 128)).to(accelerator.device))
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        if step % 20 == 0:
            print(f"step {step:2}  loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
