"""The model that this release's log and compile_budget.toml were written for."""

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(
            *(nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 32)) for _ in range(4))
        )

    def forward(self, x):
        return self.blocks(x).square().mean()


def build():
    return Net(), torch.randn(256, 32)
