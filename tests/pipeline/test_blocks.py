"""A share, with the blocks compiled one by one."""

import copy

import pytest
import torch
from support import Transformer, budgeted, measured_peak, only_if_thorough, results
from torch import nn
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.slow


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(self[0], x, use_reentrant=False)


def by_block(model, compile_block):
    torch.compiler.reset()
    model = copy.deepcopy(model)
    model.blocks = nn.Sequential(*map(compile_block, model.blocks))
    return model


@pytest.mark.parametrize(
    ("compiler", "share", "dropout"),
    [
        *(("eager", share, 0) for share in (0, 0.2, 0.5, 0.8)),
        *(("eager", share, 0.1) for share in (0, 0.3)),
        ("inductor", 0, 0),
        *(pytest.param("inductor", share, 0, marks=only_if_thorough) for share in (0.2, 0.5)),
    ],
)
def test_peak_does_as_well_as_dp_and_at_0_as_checkpointing(compiler, share, dropout):
    model = Transformer(8, dropout=dropout)
    x = model.batch().requires_grad_()
    ours, *rivals = (
        lambda block: budgeted(block, share, compiler),
        lambda block: budgeted(block, share, compiler, solver="dp"),
        lambda block: torch.compile(
            Checkpointed(block), backend=compiler.replace("eager", "aot_eager")
        ),
    )
    planned = by_block(model, ours)
    peak = measured_peak(planned, planned, x)
    torch.testing.assert_close(
        [*results(planned, planned, x).values()], [*results(model, model, x).values()]
    )
    for rival in rivals[: 1 if share else 2]:
        theirs = by_block(model, rival)
        assert peak <= measured_peak(theirs, theirs, x)
