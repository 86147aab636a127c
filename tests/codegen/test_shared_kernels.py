"""Fused runs that are compiled once and called, under real Inductor."""

import copy
import random
import re
from unittest import mock

import pytest
import torch
from support import (
    THOROUGH,
    Transformer,
    assert_matches_eager,
    budgeted,
    every_run_shared,
    every_stage,
    last_graph,
    measured_peak,
    results,
    warnings_in,
)
from torch import nn
from torch._inductor.utils import run_and_get_code

from compile_budget.codegen import shared_calls, shared_kernels
from compile_budget.compat.patches import SHARES_KERNELS
from compile_budget.state import state

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not SHARES_KERNELS, reason="needs torch 2.13")]
WIDTH = 8
# The first is repeated. Each of the others differs from it in one thing.
NEAR_MISSES = (
    lambda a, b: (a * 0.5 - b).softmax(-1).sin(),
    lambda a, b: (a * 0.25 - b).softmax(-1).sin(),
    lambda a, b: (b * 0.5 - a).softmax(-1).sin(),
    lambda a, b: (a * 0.5 - a).softmax(-1).sin() + b,
    lambda a, b: (a * 0.5 - b).softmax(-2).sin(),
    lambda a, b: (a * 0.5 - b).softmax(-1).cos(),
    lambda a, b: (a * 0.5 - b.mT).softmax(-1).sin(),
    lambda a, b: (a * 0.5 - b[:, :1]).softmax(-1).sin(),
    lambda a, b: (a * 0.5 - b[:, 1:2]).softmax(-1).sin(),
    lambda a, b: torch.sub(a * 0.5, b, alpha=2).softmax(-1).sin(),
)


class Layers(nn.Module):
    """An operand that a later layer reads again must not be written over."""

    def __init__(self, steps, skipping=()):
        super().__init__()
        self.steps, self.skipping = steps, skipping
        self.linears = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2 * len(steps)))

    def forward(self, x):
        skips = []
        for place, step in enumerate(self.steps):
            a, b = self.linears[2 * place](x), self.linears[2 * place + 1](x)
            skips += [a] * (place in self.skipping)
            x = step(a, b) * WIDTH
        return (x @ sum(skips, x)).square().mean()


def calls_in(codes):
    """By shared kernel, for the forward and for the backward."""
    names = (re.findall(r"= (shared_kernel_\d+)\(", code) for code in codes)
    return [[each.count(name) for name in set(each)] for each in names if each]


@pytest.mark.parametrize("seed", range(8 if THOROUGH else 1))
def test_runs_that_differ_in_anything_are_told_apart(seed):
    rng = random.Random(seed)
    steps = [*NEAR_MISSES, *NEAR_MISSES[:1] * 4]
    rng.shuffle(steps)
    model = Layers(steps, rng.sample(range(len(steps)), 5)).double()
    x = torch.randn(5, WIDTH, WIDTH, dtype=torch.float64, requires_grad=True)
    options = {"budget": rng.choice([0, 0.3, 0.6]), "dynamic": seed % 4 == 3, "tolerance": 1e-9}
    with every_run_shared():
        _, codes = run_and_get_code(
            assert_matches_eager, model, [x], compiler="inductor", **options
        )
    forward, backward, *_ = calls_in(codes)
    assert min(max(forward), max(backward)) > 1


@torch._inductor.config.patch(fx_graph_cache=False)  # Cached code is not lowered.
def test_a_result_that_inductor_would_leave_in_its_operand_is_not_written_over():
    def step(a, b):
        rejoined = torch.cat(a.split([3, WIDTH - 3], -1), -1)
        return (rejoined @ b.detach()).sin() * rejoined.detach()

    model, x = Layers([step] * 3, range(3)).double(), torch.randn(5, WIDTH, WIDTH).double()
    copying = mock.Mock(wraps=shared_calls._copy_results)
    with every_run_shared(), mock.patch.object(shared_calls, "_copy_results", copying):
        assert_matches_eager(model, [x], 1e-9, budget=0, compiler="inductor")
    assert copying.called


def test_repeated_blocks_share_their_code_and_hold_the_limit():
    model = Transformer(layers=8, dropout=0.1)
    x, twin = model.batch(), copy.deepcopy(model)
    limit = measured_peak(twin, twin, x) // 3
    forward = budgeted(model, compiler="inductor", peak_memory=limit, fallback_random=True)
    with every_stage():
        given, codes = run_and_get_code(results, model, forward, x)
    torch.testing.assert_close(given, results(twin, twin, x), rtol=1e-4, atol=1e-5)
    assert max(calls_in(codes)[-1]) >= shared_kernels.FEWEST_CALLS
    assert measured_peak(model, forward, x) <= last_graph()["predicted_peak_bytes"] <= limit


@pytest.fixture
def small():
    model, x = Layers(NEAR_MISSES[:1] * 3), torch.randn(5, WIDTH, WIDTH)
    with every_run_shared():
        yield model, budgeted(model, 0, "inductor"), x


def test_a_retained_graph_and_compiled_autograd(small):
    model, forward, x = small
    wanted = torch.autograd.grad(model(x), [*model.parameters()])
    loss = forward(x)
    for _ in range(2):
        given = torch.autograd.grad(loss, [*model.parameters()], retain_graph=True)
        torch.testing.assert_close(given, wanted)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    torch.testing.assert_close(tuple(p.grad for p in model.parameters()), wanted)
    assert shared_kernels.shared_kernels == {}


def test_a_users_pass_sees_the_whole_graph(small):
    model, _, x = small
    seen = mock.Mock(return_value=None)
    with torch._inductor.config.patch(post_grad_custom_post_pass=lambda graph: seen(str(graph))):
        budgeted(model, 0, "inductor")(x)
    graphs = [call.args[0] for call in seen.call_args_list]
    assert all("shared_kernel" not in graph for graph in graphs)
    assert any("aten.sin" in graph for graph in graphs)


@pytest.mark.parametrize("asked", [{"budget": 0}, {"peak_memory": 1}])
def test_shared_kernels_that_cost_memory_give_way_to_whole_code(asked, monkeypatch):
    def peak_and_calls():
        state.reset()
        torch.compiler.reset()
        forward = budgeted(model, compiler="inductor", **asked)
        _, codes = run_and_get_code(lambda: forward(x).backward())
        model.zero_grad()
        return last_graph()["predicted_peak_bytes"], calls_in(codes)

    model, x = Layers([lambda a, b: a.sin() * b] * 3), torch.randn(512, WIDTH, WIDTH)
    whole, _ = peak_and_calls()
    monkeypatch.setattr(
        shared_calls._SharedKernelCall, "_ends_here", lambda *_: False
    )  # Each call copies.
    with every_run_shared(may_give_way=True):
        peak, tried = peak_and_calls()
    assert tried
    assert peak == whole


@pytest.mark.falls_back
def test_a_shared_kernel_that_does_not_compile_leaves_the_limit_in_force(monkeypatch, caplog):
    model, x = Layers([lambda a, b: a.sin() * b] * 3), torch.randn(512, WIDTH, WIDTH)
    limit = int(0.7 * measured_peak(model, model, x))
    monkeypatch.setattr(shared_calls, "_lowered", mock.Mock(side_effect=KeyError("no lowering")))
    with every_run_shared():
        forward = budgeted(model, compiler="inductor", peak_memory=limit)
        assert measured_peak(model, forward, x) <= limit
    (warning,) = warnings_in(caplog)
    assert "no lowering" in warning
    assert "\n" not in warning
