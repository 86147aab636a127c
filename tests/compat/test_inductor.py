import pytest
import torch
from support import assert_matches_eager
from torch import nn


def put_into_a_copy(h, index):
    result = h.clone()
    result[index[:3]] = h[:3]
    return result


PUTS = [
    lambda h, index: h.index_add(0, index, h),
    lambda h, index: h.index_copy(0, index, h.clone()),
    lambda h, index: h.index_put([index], h.t()),
    put_into_a_copy,
]


class Puts(nn.ModuleList):
    def forward(self, x, index):
        puts = (put(layer(x), index) for put, layer in zip(PUTS, self, strict=True))
        return (torch.stack([h @ x for h in puts]) * x).sin().mean()


@pytest.mark.parametrize("options", [{"budget": 1}, {"budget": 0, "solver": "dp"}])
def test_a_put_that_reads_its_own_target(options):
    model, inputs = (
        Puts(nn.Linear(8, 8) for _ in PUTS),
        [torch.randn(8, 8), torch.arange(8).roll(1)],
    )
    assert_matches_eager(model, inputs, compiler="inductor", **options)
