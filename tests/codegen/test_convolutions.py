"""Grouped convolutions under real Inductor."""

import random

import pytest
import torch
from support import THOROUGH, assert_matches_eager, budgeted, last_graph
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

pytestmark = pytest.mark.slow

CHANNELS = 16


class Block(nn.Module):
    def __init__(self, convolution):
        super().__init__()
        self.convolution, self.mix = convolution, nn.Linear(CHANNELS, CHANNELS)

    def forward(self, x):
        return x + self.mix(self.convolution(x).movedim(1, -1).sin()).tanh().movedim(-1, 1)


class Net(nn.Sequential):
    def forward(self, x):
        return super().forward(x).square().mean()


@pytest.mark.parametrize("seed", range(12 if THOROUGH else 1))
def test_gradients_under_inductor(seed):
    rng, axes = random.Random(seed), (2, 2, 1, 3)[seed % 4]

    def block(groups):
        kind = getattr(nn, f"Conv{rng.choice(['', 'Transpose'])}{axes}d")
        size, has_bias = rng.choice([1, 3, 5]), rng.random() < 0.5
        return Block(kind(CHANNELS, CHANNELS, size, 1, size // 2, groups=groups, bias=has_bias))

    model = Net(*map(block, rng.sample([1, 2, CHANNELS], 3)))
    x = torch.randn(3, *[6] * axes, CHANNELS).movedim(-1, 1)
    x = (x.contiguous() if rng.random() < 0.5 else x).requires_grad_()
    options = {"budget": rng.choice([0, 0.5, 0.9]), "dynamic": seed % 3 == 2}
    assert_matches_eager(model, [x], compiler="inductor", **options)


def test_inductor_keeps_the_backward_channels_last_though_no_convolution_runs_again():
    layouts = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.aten.convolution_backward.default:
                layouts.append(args[1].is_contiguous(memory_format=torch.channels_last))
            return op(*args, **kwargs or {})

    blocks = (Block(nn.Conv2d(CHANNELS, CHANNELS, 7, 1, 3, groups=CHANNELS)) for _ in range(3))
    model, x = Net(*blocks), torch.randn(4, CHANNELS, 24, 24)
    forward = budgeted(model, 0.6, "inductor", save="*.convolution")
    forward(x).backward()
    loss = forward(x)
    with Watching():
        loss.backward()
    assert last_graph()["saved_bytes"] < last_graph()["plain_saved_bytes"]
    assert layouts == [True] * 3
