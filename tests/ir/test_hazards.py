"""Which kernels from outside PyTorch may run again."""

import pytest
import torch
from support import assert_matches_eager, last_decisions
from torch import nn


# Under flash-attn's name and with its leading arguments, as that package needs a GPU.
@torch.library.custom_op("flash_attn::_flash_attn_forward", mutates_args=())
def attention(q: torch.Tensor, k: torch.Tensor, dropout_p: float) -> torch.Tensor:
    return nn.functional.dropout(q * k, dropout_p)


attention.register_fake(lambda q, k, dropout_p: torch.empty_like(q))


class Attends(nn.ModuleList):
    def __init__(self, dropout):
        super().__init__(nn.Linear(16, 16) for _ in range(5))
        self.dropout = dropout

    def forward(self, x):
        total = x
        for layer in self:
            total = total + layer(attention(x, x, self.dropout) + total.detach().mean()).tanh()
        return total.square().mean()


@pytest.mark.parametrize(("dropout", "is_repeated"), [(0.0, True), (0.5, False)])
def test_flash_attention_is_recomputed_unless_it_has_dropout(dropout, is_repeated):
    assert_matches_eager(Attends(dropout), [torch.randn(4, 64, 2, 16)], budget=0)
    rows = last_decisions().query("op.str.contains('flash_attn')")
    assert len(rows)
    assert rows["recomputations"].any() == is_repeated
