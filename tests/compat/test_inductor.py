import pytest
import torch
import torch.nn.functional as F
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


class TwoScatters(nn.Sequential):
    def forward(self, x):
        h = self[0](x)
        rows = (torch.arange(8) ** 2 % 8)[:, None].expand_as(h)
        labels = (torch.arange(128) * 7 % 48).view(16, 8)
        h = F.dropout(h + h.gather(1, rows), 0.3).tanh()
        logits = self[1](h + F.embedding(labels.flip(0), self[1].weight))
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def test_a_loop_that_is_fused_with_one_scatter_waits_for_another():
    model, x = TwoScatters(nn.Linear(8, 8), nn.Linear(8, 48)), torch.randn(16, 8, 8)
    options = {"budget": 1, "compiler": "inductor", "fallback_random": True}
    assert_matches_eager(model.double(), [x.double().requires_grad_()], 1e-6, **options)
