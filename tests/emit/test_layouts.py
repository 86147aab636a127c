"""A convolution's input that was computed in another shape, under real Inductor."""

import random

import pytest
import torch
from support import THOROUGH, assert_matches_eager
from torch import nn
from torch._inductor.utils import run_and_get_code

from compile_budget.compat.patches import MAY_CHANGE_LAYOUTS

BATCH, CHANNELS, GROUPS, SIDE = 3, 16, 4, 12


class Grouped(nn.Module):
    """Pointwise work in groups of channels. A second reader of it is a near miss."""

    def __init__(self, has_a_second_reader):
        super().__init__()
        self.has_a_second_reader = has_a_second_reader
        self.scale = nn.Parameter(torch.rand(GROUPS, 1, 1))

    def forward(self, x):
        grouped = (x.reshape(len(x), GROUPS, CHANNELS // GROUPS, -1) * self.scale).sin()
        return grouped.reshape(x.shape) + (grouped.mean() if self.has_a_second_reader else 0)


class Net(nn.Sequential):
    def forward(self, x):
        return super().forward(x).square().mean()


def convolution(rng):
    kind = rng.choice([nn.Conv2d, nn.ConvTranspose2d])
    return kind(
        CHANNELS, CHANNELS, 3, padding=1, groups=rng.choice([1, 2]), bias=rng.random() < 0.5
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8 if THOROUGH else 1))
def test_gradients_under_inductor(seed):
    rng = random.Random(seed)
    between = [nn.GroupNorm(GROUPS, CHANNELS), Grouped(False), Grouped(True)]
    rng.shuffle(between)
    model = Net(*(x for each in between for x in (convolution(rng), each)), convolution(rng))
    layout = rng.choice([torch.contiguous_format, torch.channels_last])
    x = torch.randn(BATCH, CHANNELS, SIDE, SIDE).to(memory_format=layout).requires_grad_()
    options = {"budget": rng.choice([0, 0.5]), "dynamic": seed % 4 == 3}
    assert_matches_eager(model.to(memory_format=layout), [x], compiler="inductor", **options)


@pytest.mark.slow
@pytest.mark.skipif(not MAY_CHANGE_LAYOUTS, reason="this torch keeps a plan's layouts")
def test_inductor_stores_the_gradient_of_a_group_norm_once():
    block = (nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1), nn.GroupNorm(GROUPS, CHANNELS), nn.SiLU())
    model, x = Net(*block * 2), torch.randn(BATCH, CHANNELS, SIDE, SIDE)
    with torch._functorch.config.patch(enable_autograd_cache=False):
        _, codes = run_and_get_code(assert_matches_eager, model, [x], budget=0, compiler="inductor")
    backwards = [code for code in codes if "convolution_backward.default(" in code]
    grouped = f"_cpu({(BATCH, GROUPS, CHANNELS // GROUPS, SIDE * SIDE)}"
    assert {grouped in code for code in backwards} == {False}
