"""Compile block by block, and hold the whole step to one limit with `plan_step`.

python examples/train_blocks.py
"""

from functools import partial
from pathlib import Path

import torch
from torch import nn

import compile_budget


class ByteModel(nn.Module):
    def __init__(self, layers: int = 4, width: int = 64) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.head = nn.Linear(width, 256)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embedding(tokens[:, :-1])
        for block in self.blocks:
            x = block(x)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), tokens[:, 1:].flatten())


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, 8 * width), nn.Linear(8 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(nn.functional.silu(self.up(x)))


def random_batch(size: int = 16, length: int = 64) -> torch.Tensor:
    """Stretches of this file's bytes."""
    text = torch.tensor(list(Path(__file__).read_bytes()))
    return text[torch.randint(len(text) - length, (size, 1)) + torch.arange(length + 1)]


def main() -> None:
    torch.manual_seed(0)
    model = ByteModel()
    for block in model.blocks:
        block.compile(backend="budgeted")
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    def train_step(tokens: torch.Tensor) -> float:
        loss = model(tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    plan = compile_budget.plan_step(partial(train_step, random_batch()), peak_memory="10MiB")
    print(f"step  0  loss {plan.result:.3f}")
    for step in range(1, 21):
        loss = train_step(random_batch())
        if step % 10 == 0:
            print(f"step {step:2}  loss {loss:.3f}")


if __name__ == "__main__":
    main()
