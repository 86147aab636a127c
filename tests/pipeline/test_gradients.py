import re

import pytest
import torch
from faults import FAULTS, WIDTH, UpdatesInput
from support import (
    COMPILERS,
    Transformer,
    assert_matches_eager,
    budgeted,
    last_decisions,
    results,
    some_of,
)
from torch import nn

from compile_budget.config.options import SOLVERS
from compile_budget.passes import rules
from compile_budget.pipeline import partitioner


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    "solver",
    [x if x in ("peak", "dp") else pytest.param(x, marks=pytest.mark.slow) for x in SOLVERS],
)
def test_every_solver_at_every_budget(solver, fault):
    offset = SOLVERS.index(solver) + list(FAULTS).index(fault)
    for budget in some_of((0, 0.01, 0.3, 1), offset, 4 if solver == "peak" else 1):
        torch.compiler.reset()
        FAULTS[fault]("cpu", budget=budget, solver=solver)


@pytest.mark.parametrize("fault", FAULTS)
def test_under_inductor(fault):
    others = some_of([("dp", 0), ("torch:dp", 0.3), ("peak", 1)], list(FAULTS).index(fault))
    for solver, budget in [("peak", 0), *others]:
        torch.compiler.reset()
        FAULTS[fault]("cpu", budget=budget, solver=solver, compiler="inductor")


@pytest.mark.parametrize("solver", ["peak", "dp"])
@pytest.mark.slow
def test_dropout_draws_what_eager_draws(solver):
    model = Transformer(dropout=0.3)
    assert_matches_eager(model, [model.batch()], budget=0, solver=solver)


@pytest.mark.parametrize("budget", [0, 1])
def test_an_overwritten_input_that_needs_a_gradient(budget):
    model = UpdatesInput()
    x, leaf = torch.randn(8, WIDTH), torch.randn(8, WIDTH, requires_grad=True)

    def overwrite(x, aux):
        loss = model.linear(x * (aux + 1).sin()).square().mean()
        aux.mul_(2)
        return loss

    given, wanted = (
        torch.autograd.grad(forward(x, leaf * 1), [leaf, model.linear.weight])
        for forward in (budgeted(overwrite, budget, solver="dp"), overwrite)
    )
    torch.testing.assert_close(given, wanted)


def test_two_equal_random_calls_stay_two_draws():
    x = torch.zeros(64, requires_grad=True)
    difference = budgeted(lambda x: x + torch.randn_like(x) - torch.randn_like(x))(x)
    assert difference.abs().sum() > 0


class OverwritesAfterABreak(nn.Module):
    def __init__(self, noise):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.register_buffer("shift", torch.randn(WIDTH))
        self.noise = noise

    def forward(self, x):
        x = self.noise(self.layers[0](x - self.shift))
        y = self.layers[2](self.layers[1](x.tanh()).relu())
        torch._dynamo.graph_break()
        x += y
        self.shift.data.add_(1)
        return x.sum()


@pytest.mark.parametrize(
    ("compiler", "shape", "noise"),
    [
        ("eager", (256, WIDTH), nn.Identity()),
        ("eager", (4, 64, WIDTH), nn.Identity()),
        ("eager", (4, 64, WIDTH), lambda x: noisy(x)),
        ("inductor", (4, 64, WIDTH), nn.Identity()),
    ],
)
@pytest.mark.slow
def test_outputs_and_buffers_may_be_overwritten_after_a_graph_break(compiler, shape, noise):
    for solver, budget in (("peak", 0.5), ("dp", 0)):
        torch.compiler.reset()
        model = OverwritesAfterABreak(noise)
        assert_matches_eager(
            model, [torch.randn(shape)], 1e-3, budget=budget, solver=solver, compiler=compiler
        )


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_overwriting_an_output_that_backward_needs_is_an_error(compiler):
    linear = nn.Linear(WIDTH, WIDTH)

    def forward(x):
        hidden = linear(x)
        return hidden, hidden.square().sum()

    hidden, loss = budgeted(forward, 1, compiler)(torch.randn(4, 8, WIDTH))
    hidden.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


calls = []


@torch.library.custom_op("compile_budget_tests::noisy", mutates_args=())
def noisy(x: torch.Tensor) -> torch.Tensor:
    calls.append(1)
    return x + torch.rand_like(x)


noisy.register_fake(torch.empty_like)
noisy.register_autograd(lambda _, gradient: gradient)


class UsesCustomOp(nn.Sequential):
    def forward(self, x):
        return self[1](noisy(self[0](x)).tanh()).square().mean()


@pytest.mark.parametrize("solver", ["peak", "greedy"])
def test_a_custom_op_is_never_rerun_and_its_unknown_cost_is_flagged(solver):
    calls.clear()
    model = UsesCustomOp(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))
    assert_matches_eager(model, [torch.randn(64, WIDTH)], budget=0, solver=solver)
    assert len(calls) == 2  # once for eager and once for us
    decisions = last_decisions()
    (row,) = decisions[~decisions["cost_known"]].itertuples()
    assert "noisy" in row.op
    assert row.estimated_seconds == decisions["estimated_seconds"].max()


@pytest.mark.parametrize(
    ("rule", "fault", "message"),
    [
        ("keep_hazards", "rand_like", "would run twice, and it draws random numbers"),
        ("snapshot_inputs", "updated_buffer", "after the forward overwrote it"),
    ],
)
@pytest.mark.falls_back
def test_the_safety_check_stands_behind_each_rule(rule, fault, message, monkeypatch, caplog):
    monkeypatch.setattr(rules, rule, lambda *_: None)
    FAULTS[fault]("cpu", budget=0, solver="dp")
    assert re.search(f"The planner failed.*{message}", caplog.text)


@pytest.mark.parametrize("compiler", COMPILERS)
def test_two_equal_calls_of_a_custom_op_stay_two(compiler):
    x = torch.zeros(64, requires_grad=True)
    assert budgeted(lambda x: noisy(x) - noisy(x), 0, compiler)(x).abs().sum() > 0


@pytest.mark.falls_back
def test_the_fallback_too_refuses_an_overwritten_output_under_inductor(monkeypatch, caplog):
    monkeypatch.setattr(partitioner, "Planner", lambda *_: 1 / 0)
    linear = nn.Linear(WIDTH, WIDTH)
    with torch._functorch.config.patch(enable_autograd_cache=False):
        forward = budgeted(lambda x: (h := linear(x), h.square().sum()), 0, "inductor")
        hidden, loss = forward(torch.randn(4, 8, WIDTH))
    assert "The planner failed" in caplog.text
    hidden.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("compiler", COMPILERS)
def test_a_jagged_tensor(compiler):
    layer = nn.Linear(8, 8)
    x = torch.nested.nested_tensor([torch.randn(3, 8), torch.randn(5, 8)], layout=torch.jagged)

    def loss():
        return layer(x).relu().values().square().sum()

    forward = budgeted(loss, compiler=compiler, peak_memory="1MiB", on_miss="error")
    torch.testing.assert_close(results(layer, forward), results(layer, loss))
