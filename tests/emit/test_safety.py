import pytest
import torch
import torch.distributed as dist
from support import assert_matches_eager, budgeted, last_decisions
from torch import fx, nn
from torch.distributed import _functional_collectives as collectives
from torch.utils.checkpoint import checkpoint

from compile_budget.emit.safety import check_partition
from compile_budget.errors import UnsafePartitionError

aten = torch.ops.aten


def graph_calling(target, *args):
    graph = fx.Graph()
    graph.output([graph.call_function(target, (graph.placeholder("x"), *args))])
    return graph


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ((aten.bernoulli.default,), "random"),
        ((aten.add_.Scalar, 1), "side effect"),
        ((torch.ops._c10d_functional.all_reduce.default, "sum", "0"), "other ranks"),
    ],
)
def test_refuses_a_backward_that_repeats(call, message):
    check_partition(graph_calling(*call), graph_calling(aten.sin.default))
    with pytest.raises(UnsafePartitionError, match=message):
        check_partition(graph_calling(*call), graph_calling(*call))


class Reduces(nn.Sequential):
    def block(self, x):
        return collectives.all_reduce(self[0](x).detach(), "sum", dist.group.WORLD).tanh()

    def forward(self, x):
        return self[1](checkpoint(self.block, x, use_reentrant=False)).square().mean()


@pytest.mark.parametrize("budget", [0, 1])
def test_a_collective_is_not_repeated_even_in_a_checkpoint(budget):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = Reduces(nn.Linear(8, 8), nn.Linear(8, 8))
        assert_matches_eager(model, [torch.randn(16, 8)], budget=budget, solver="dp")
    finally:
        dist.destroy_process_group()
    decisions = last_decisions()
    rows = decisions[decisions["op"].str.contains("c10d")]
    assert len(rows) == 2
    assert rows["recomputations"].sum() == 0


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_a_side_effect_happens_once(compiler, capfd):
    linear = nn.Linear(8, 8)

    def prints(x):
        aten._print("once")
        return linear(linear(x).tanh()).square().mean()

    budgeted(prints, 0, compiler)(torch.randn(16, 8)).backward()
    assert capfd.readouterr().out.count("once") == 1
