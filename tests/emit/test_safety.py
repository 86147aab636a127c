from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from support import assert_matches_eager, budgeted, last_decisions
from torch import fx, nn
from torch.distributed import _functional_collectives as collectives
from torch.utils.checkpoint import checkpoint

from compile_budget.emit.safety import check_partition
from compile_budget.errors import UnsafePartitionError
from compile_budget.ir.ops import SCATTERS_INTO_KEY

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


def scatter_into(graph, total, values):
    node = graph.call_function(aten.index_put.default, (total, [], values, True))
    node.meta[SCATTERS_INTO_KEY] = True
    return node


@pytest.mark.parametrize("views", [0, 1, 2])
@pytest.mark.parametrize("reader", ["none", "the writer", "earlier", "later", "the caller"])
def test_what_is_overwritten_has_no_other_reader(reader, views):
    graph = fx.Graph()
    x = graph.placeholder("x")
    alias = total = graph.call_function(aten.mm.default, (x, x))
    for _ in range(views):
        alias = graph.call_function(aten.t.default, (alias,))
    outputs = [graph.call_function(aten.sin.default, (alias,))] if reader == "earlier" else []
    outputs += [scatter_into(graph, total, alias if reader == "the writer" else x)]
    outputs += [graph.call_function(aten.sin.default, (alias,))] if reader == "later" else []
    graph.output(outputs + [alias] * (reader == "the caller"))
    refusal = pytest.raises(UnsafePartitionError, match="would overwrite mm")
    with nullcontext() if reader == "none" else refusal:
        check_partition(graph_calling(aten.sin.default), graph)
