import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.flops import FlopCounter


@pytest.mark.parametrize("kind", [torch.nn.Conv2d, torch.nn.ConvTranspose2d])
@pytest.mark.parametrize("groups", [1, 2, 8])
@pytest.mark.parametrize("needs_the_inputs", [False, True])
def test_each_gradient_of_a_convolution_takes_what_its_forward_does(kind, groups, needs_the_inputs):
    layer = kind(8, 16, 3, stride=2, groups=groups)
    x = torch.randn(2, 8, 9, 9, requires_grad=needs_the_inputs)
    with FlopCounterMode(display=False) as forward:
        loss = layer(x).sum()
    with FlopCounter() as backward:
        loss.backward()
    assert backward.flops == forward.get_total_flops() * (1 + needs_the_inputs)
