import copy
import gc
import re

import pytest
import torch
import torch.nn.functional as F
from support import COMPILERS, Transformer, budgeted, measured_peak, results, table, warnings_in
from torch import nn
from torch.utils.checkpoint import checkpoint

import compile_budget
from compile_budget.device import device_at
from compile_budget.state import state

pytestmark = pytest.mark.slow


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.dropout(self.down(F.silu(self.up(x))))


class Stack(Transformer):
    """Without attention, it compiles in a third of the time."""

    def __init__(self, layers=4, width=32, dropout=0.0):
        super().__init__(0, width)
        self.blocks = nn.Sequential(*(Block(width, dropout) for _ in range(layers)))


class Broken(Stack):
    def forward(self, x):
        x = self.blocks[:2](x)
        torch._dynamo.graph_break()
        return self.blocks[2:](x).square().mean()


class WithHead(Stack):
    """Its head and loss stay outside the graphs when the blocks are compiled one by one."""

    def __init__(self):
        super().__init__(4, dropout=0.1)
        self.head = nn.Linear(self.width, 256)

    def forward(self, x):
        logits = self.head(self.blocks(x)).flatten(0, 1)
        return F.cross_entropy(logits, torch.zeros(len(logits), dtype=torch.int64))


class CheckpointedOutside(Stack):
    def forward(self, x):
        x = checkpoint(self.blocks[0], x, use_reentrant=False)
        x = checkpoint(self.blocks[1], x, use_reentrant=True)
        return self.blocks[2:](x).square().mean()


def whole(model, **compile_arguments):
    return torch.compile(model, **compile_arguments)


def by_block(model, **compile_arguments):
    for block in model.blocks:
        block.compile(**compile_arguments)
    return model


def twice(model, **compile_arguments):
    forward = torch.compile(model, **compile_arguments)
    return lambda x: forward(x) + forward(x.flip(0))


def loss_outside(model, **compile_arguments):
    body = torch.compile(nn.Sequential(model.blocks, model.head), **compile_arguments)
    return lambda x: F.cross_entropy(body(x), torch.zeros(len(x), 256, dtype=torch.int64))


def retained(model, **compile_arguments):
    forward = by_block(model, **compile_arguments)

    def with_an_earlier_backward(x):
        loss = forward(x)
        loss.backward(retain_graph=True)
        return loss

    return with_an_earlier_backward


STEPS = {
    "graph break": (lambda: Broken(4), whole, (1, 1)),
    "blocks": (WithHead, by_block, (1, 3)),
    "two calls": (lambda: Transformer(1), twice, (2,)),
    "loss outside": (WithHead, loss_outside, (1,)),
    "retain_graph": (lambda: Stack(4), retained, (1, 3)),
}


def ours(compiler="eager", **options):
    return {"backend": "budgeted", "options": {"compiler": compiler, **options}}


@pytest.mark.parametrize(
    ("name", "compiler", "solver"),
    [(name, "eager", "peak") for name in STEPS]
    + [("graph break", "eager", "dp"), ("blocks", "inductor", "peak")],
)
def test_one_limit_holds_for_the_whole_step(name, compiler, solver, caplog):
    build, compile_, calls = STEPS[name]
    model = build()
    x, twin = model.batch(), copy.deepcopy(model)
    plain = compile_(twin, backend="aot_eager" if compiler == "eager" else compiler)
    wanted, plain_peak = results(twin, plain, x), measured_peak(twin, plain, x)
    limit = int(0.7 * plain_peak)

    forward = compile_(model, **ours(compiler, solver=solver))
    plan = compile_budget.plan_step(lambda: results(model, forward, x), peak_memory=limit)
    assert (plan.fits, plan.calls) == (True, calls)
    torch.testing.assert_close(plan.result, wanted)
    torch.testing.assert_close(results(model, forward, x), wanted)
    assert 0.8 * limit < measured_peak(model, forward, x) <= plan.predicted_peak_bytes <= limit
    assert not warnings_in(caplog)

    (step,) = table("steps").to_dict("records")
    assert (step["fits"], step["graphs"], step["calls"]) == (True, len(calls), sum(calls))
    assert step["plain_peak_bytes"] == pytest.approx(plain_peak, rel=0.25)
    assert table("graphs")[["step_id", "fits"]].to_numpy().tolist() == [
        [step["step_id"], True]
    ] * len(calls)


def test_logits_that_the_loop_drops_are_not_paid_for(caplog):
    class ReturnsLogits(WithHead):
        def forward(self, x):
            logits = self.head(self.blocks[0](x)).flatten(0, 1)
            return logits.logsumexp(-1).mean(), logits

    def holds(x):
        loss, _logits = forward(x)
        loss.backward()

    model = ReturnsLogits()
    x, logits = model.batch(), 8 * 64 * 256 * 4
    budgeted(model, compiler="inductor", peak_memory=int(1.9 * logits))(x)
    assert "returns only the loss" in warnings_in(caplog)[-1]
    forward = budgeted(model, compiler="inductor")
    limit = compile_budget.plan_step(lambda: holds(x), 1).predicted_peak_bytes - int(0.7 * logits)
    assert compile_budget.plan_step(lambda: forward(x)[0].backward(), limit).fits
    assert measured_peak(model, lambda x: forward(x)[0], x) <= limit


def test_checkpoints_around_compiled_blocks():
    model = CheckpointedOutside(5)
    x = model.batch()
    wanted, limit = results(model, model, x), int(0.7 * measured_peak(model, model, x))
    by_block(model, **ours())
    assert compile_budget.plan_step(lambda: model(x).backward(), limit).fits
    torch.testing.assert_close(results(model, model, x), wanted)
    assert measured_peak(model, model, x) <= limit


def test_a_step_that_cannot_fit_says_so_and_names_a_limit_that_can(caplog):
    model = by_block(WithHead(), **ours(peak_memory="10KiB"))
    x = model.batch()
    plan = compile_budget.plan_step(lambda: model(x).backward())
    assert not plan.fits
    assert measured_peak(model, model, x) <= plan.predicted_peak_bytes
    (warning,) = warnings_in(caplog)
    assert f"({plan.predicted_peak_bytes} bytes)" in warning
    assert not table("graphs")["fits"].any()
    assert not table("steps")["fits"].any()
    assert compile_budget.plan_step(lambda: model(x).backward(), plan.predicted_peak_bytes).fits


def test_the_optimizers_state_is_not_counted():
    def lowest(optimizes):
        model = Stack(2, width=128)
        forward, optimizer = budgeted(model), torch.optim.Adam(model.parameters())

        def step():
            forward(model.batch(2, 4)).backward()
            return optimizes and optimizer.step()

        return compile_budget.plan_step(step, 1).predicted_peak_bytes

    assert lowest(optimizes=True) == lowest(optimizes=False)


@pytest.mark.parametrize("name", ["graph break", "blocks", "two calls"])
def test_a_bare_limit_holds_for_several_graphs_too(name, caplog):
    build, compile_, _ = STEPS[name]
    model = build()
    x, twin = model.batch(), copy.deepcopy(model)
    plain = compile_(twin, backend="aot_eager")
    wanted, limit = results(twin, plain, x), int(0.7 * measured_peak(twin, plain, x))
    forward = compile_(model, **ours(peak_memory=limit))
    for _ in range(3):
        torch.testing.assert_close(results(model, forward, x), wanted)
    assert 0.75 * limit < measured_peak(model, forward, x) <= limit
    # What lies outside the graphs is known only once it has run.
    assert len(warnings_in(caplog)) == sum(~table("measured_steps")["fits"].astype(bool)) <= 1


def test_a_share_applies_to_each_graph(caplog):
    model = Broken(4)
    x = model.batch()
    assert measured_peak(model, budgeted(model, 0.2), x) < 0.7 * measured_peak(model, model, x)
    assert table("graphs")["fits"].tolist() == [True, True]
    assert not warnings_in(caplog)


@pytest.mark.parametrize("solver", ["peak", "dp"])
def test_a_bare_limit_leaves_room_for_a_loss_outside_the_graph(solver, caplog):
    model = WithHead()
    x, forward = model.batch(), loss_outside(model, backend="aot_eager")
    limit = int(0.8 * measured_peak(model, forward, x))
    forward = loss_outside(model, **ours(peak_memory=limit, solver=solver))
    assert measured_peak(model, forward, x) <= limit
    assert not warnings_in(caplog)


def test_says_when_there_is_no_room_for_the_loss(caplog):
    model, x = nn.Linear(4, 1024), torch.randn(256, 4)
    budgeted(model, peak_memory="3MiB")(x)
    (warning,) = warnings_in(caplog)
    assert "The loss is computed outside this graph" in warning


def test_an_auxiliary_loss_is_not_taken_for_the_loss(caplog):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1024)), torch.randn(256, 4)
    budgeted(lambda x: (model[1](h := model[0](x)), h.square().mean()), peak_memory="3MiB")(x)
    (warning,) = warnings_in(caplog)
    assert "The loss is computed outside this graph" in warning


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model, x: model(torch.cat([x, x])), "larger than the one that was planned"),
        (lambda model, x: model.eval()(x), "has changed since it was planned"),
    ],
)
def test_a_step_that_departs_from_its_plan_is_told_once(change, message, caplog):
    model = by_block(WithHead(), **ours())
    x = model.batch()
    compile_budget.plan_step(lambda: model(x).backward(), "1GiB")
    for smaller in (x, x[:4], x[:6]):
        model(smaller).backward()
    assert not warnings_in(caplog)
    torch.compiler.reset()
    for _ in range(2):
        change(model, x).backward()
    (warning,) = warnings_in(caplog)
    assert message in warning


@pytest.mark.parametrize(
    ("order", "freezes"), [("fb", False), ("zfb", False), ("fzb", False), ("fb", True)]
)
def test_gradients_from_an_earlier_step_do_not_hide_their_memory(order, freezes):
    model = by_block(Stack(4, width=128), **ours())
    x = model.batch(4, 64)

    def step():
        if order == "zfb":
            model.zero_grad()
        loss = model(x)
        if order == "fzb":
            model.zero_grad()
        loss.backward()

    measured_peak(model, model, x)
    model(x).backward()
    if freezes:
        gc.freeze()
    plan = compile_budget.plan_step(step, "7MiB")
    assert plan.fits
    assert measured_peak(model, model, x) <= plan.predicted_peak_bytes
    assert device_at(x.device).peak_bytes(lambda: [step(), step()]) <= plan.predicted_peak_bytes


@pytest.mark.parametrize("lengths", [(8, 16, 96), (96, 8, 48)])
def test_micro_batches_of_several_lengths_are_planned_for_the_largest(lengths, caplog):
    model = Stack(3)
    forward, batches = budgeted(model), [model.batch(8, length) for length in lengths]

    def step():
        for x in batches:
            forward(x).backward()
        model.zero_grad()

    plan = compile_budget.plan_step(step, "1800KiB")
    assert (plan.fits, plan.calls) == (True, (3,))
    step()
    assert device_at(batches[0].device).peak_bytes(step) <= plan.predicted_peak_bytes
    assert not warnings_in(caplog)


def test_a_twin_that_compiles_first_does_not_take_the_plan_away():
    planned, twin = (by_block(Stack(), **ours()) for _ in range(2))
    x = planned.batch()
    plan = compile_budget.plan_step(lambda: planned(x).backward(), 1)
    twin(x).backward()
    assert measured_peak(planned, planned, x) <= plan.predicted_peak_bytes


def test_a_step_with_more_calls_than_were_planned_keeps_to_the_limit(caplog):
    model = Stack(3)
    forward, x = budgeted(model), model.batch()
    wanted = results(model, lambda x: model(x) + model(-x), x)
    assert compile_budget.plan_step(lambda: forward(x).backward(), "1500KiB").fits
    assert measured_peak(model, forward, x) > 1200 << 10
    for _ in range(3):
        torch.testing.assert_close(results(model, lambda x: forward(x) + forward(-x), x), wanted)
    state.flush()
    assert table("measured_steps")["peak_bytes"].max() <= 1500 << 10
    assert measured_peak(model, lambda x: forward(x) + forward(-x), x) <= 1500 << 10
    assert not warnings_in(caplog)


def test_an_integer_that_sets_a_size_is_watched_and_a_counter_is_not():
    model, x = nn.Linear(4, 4), torch.ones(2, 4)
    forward = budgeted(
        lambda n, step: model(x.repeat(n, 1)).sum() * step, peak_memory="1MiB", on_miss="error"
    )
    for count, step in ((2, 2), (5, 3), (4, 99), (64, 1 << 30)):
        forward(count, step).backward()
    with pytest.raises(RuntimeError, match="cannot be met"):
        forward(1 << 20, 3)


def test_another_model_keeps_its_own_options():
    planned, other = Stack(1), Stack(2)
    forward = budgeted(planned)
    compile_budget.plan_step(lambda: forward(planned.batch()).backward(), "1GiB")
    budgeted(other)(other.batch()).backward()
    assert table("graphs")["activation_memory_budget"].tolist() == [0.5]


def test_bad_steps_name_the_remedy():
    model = Stack(1)
    forward, x = budgeted(model), model.batch()
    for step, limit, message in [
        (forward(x), "1GiB", "needs a function"),
        (lambda: forward(x).backward(), "lots", "peak_memory must be"),
        (lambda: forward(x).backward(), None, "Pass the limit"),
        (lambda: model(x).backward(), "1GiB", "no compiled graph"),
        (lambda: forward(x), "1GiB", "no backward"),
        (lambda: compile_budget.plan_step(print, 1), "1GiB", "already running"),
    ]:
        with pytest.raises(ValueError, match=message):
            compile_budget.plan_step(step, limit)
    assert compile_budget.plan_step(lambda: forward(x).backward(), "1GiB").fits


@pytest.mark.parametrize("compiler", COMPILERS)
def test_a_declared_maximum_is_what_the_limit_is_planned_for(compiler, caplog):
    model = Stack()
    limit = int(0.6 * measured_peak(model, model, model.batch(8, 96)))
    forward = budgeted(model, compiler=compiler, peak_memory=limit)
    for length in (24, 96, 50):
        x = model.batch(8, length)
        torch._dynamo.mark_dynamic(x, 1, min=20, max=96)
        assert measured_peak(model, forward, x) <= limit
    (graph,) = table("graphs").to_dict("records")
    assert (graph["planned_for"], graph["shapes"]) == ("declared maximum", "8x96x32")
    assert graph["fits"]
    assert graph["predicted_peak_bytes"] > 0.8 * limit
    assert not warnings_in(caplog)


@pytest.mark.parametrize(("dynamic", "lengths"), [(True, (24, 20, 96, 56)), (None, (96, 40, 90))])
def test_a_batch_that_outgrows_its_plan_gets_a_lower_one(dynamic, lengths, caplog):
    model = Stack()
    limit = int(0.6 * measured_peak(model, model, model.batch(8, 96)))
    forward = budgeted(model, peak_memory=limit, dynamic=dynamic)
    for length in lengths:
        forward(model.batch(8, length)).backward()
        model.zero_grad()
    state.flush()
    assert len(table("measured_steps")) >= len(lengths)
    assert table("measured_steps")["peak_bytes"].max() <= limit
    assert not warnings_in(caplog)


def test_a_batch_that_missed_the_limit_is_not_planned_for_again():
    model = Stack()
    forward = budgeted(model, peak_memory=measured_peak(model, model, model.batch(8, 24)))
    for length in (512, 24):
        forward(model.batch(8, length)).backward()
    assert table("graphs").sort_values("created")["fits"].tolist() == [False, True]


def test_a_batch_that_no_plan_fits_is_told_once_with_what_would(caplog):
    model = Stack()
    forward = budgeted(model, peak_memory="300KiB", dynamic=True)
    for length in (24, 512, 512):
        forward(model.batch(3, length)).backward()
        model.zero_grad()
    (warning,) = warnings_in(caplog)
    assert re.search(r"cannot be met. A batch of 3 x 512 .* a length of \d+", warning)
    assert table("steps")["fits"].tolist() == [False]


def test_a_dynamic_step_is_planned_for_its_batch_even_if_a_smaller_one_compiles_it(caplog):
    model = by_block(Stack(), dynamic=True, **ours())
    largest = model.batch(8, 96)
    plan = compile_budget.plan_step(lambda: model(largest).backward(), "1800KiB")
    model(model.batch(4, 20)).backward()
    assert measured_peak(model, model, largest) <= plan.predicted_peak_bytes <= 1800 << 10
    assert set(table("graphs")["shapes"]) == {"8x96x32"}
    assert not warnings_in(caplog)
