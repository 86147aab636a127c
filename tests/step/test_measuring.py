"""Real steps are measured while they train, and held against the limit."""

import gc
import threading
from pathlib import Path

import pytest
import torch
from support import budgeted, peak_of, table, warnings_in
from torch import nn
from torch.utils.checkpoint import checkpoint

import compile_budget
from compile_budget.log.plans import graph_plans
from compile_budget.log.reader import Log
from compile_budget.state import state

MIB = 1 << 20


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 64), nn.GELU())

    def forward(self, x):
        return super().forward(x).square().mean()


@pytest.fixture
def model(device):
    return Net().to(device)


@pytest.fixture
def x(device):
    return torch.randn(512, 32, device=device)


def train(model, forward, x, steps=1, between=lambda: None):
    for _ in range(steps):
        model.zero_grad()
        loss = forward(x)
        held = between()
        loss.backward()
        del held, loss
    model.zero_grad()


def measured():
    state.flush()
    return table("measured_steps").sort_values("created")


def ballast(x, size=8 * MIB):
    return lambda: torch.empty(size, dtype=torch.uint8, device=x.device)


@pytest.mark.parametrize("options", [{"peak_memory": "1MiB"}, {"budget": 0.3}])
def test_a_plain_run_logs_its_real_peak_beside_the_predicted(options, model, x, caplog):
    forward = budgeted(model, **options)
    train(model, forward, x, 3)
    real = peak_of(lambda: train(model, forward, x), x.device.type)
    (row,) = measured().to_dict("records")
    (graph,) = table("graphs").to_dict("records")
    assert row["peak_bytes"] == real
    assert row["predicted_peak_bytes"] == graph["predicted_peak_bytes"]
    assert ([*row["graph_ids"]], row["shapes"]) == ([graph["graph_id"]], "512x32")
    assert row["fits"] is (True if "peak_memory" in options else None)
    assert not warnings_in(caplog)


def test_each_new_shape_is_measured_once(model, x):
    forward = budgeted(model, dynamic=True, peak_memory="4MiB")
    for rows in (512, 100, 512, 300, 100):
        train(model, forward, x[:rows].clone())
    found = measured()
    assert found["shapes"].tolist() == ["512x32", "100x32", "300x32"]
    assert found["peak_bytes"].rank().tolist() == [3, 1, 2]


def test_a_miss_outside_the_graph_is_told_once_and_overrules_the_log(model, x, caplog):
    train(model, budgeted(model, peak_memory="2MiB"), x, 4, ballast(x))
    (warning,) = warnings_in(caplog)
    assert "inside compiled graphs and 8.00 MiB outside" in warning
    row = measured().iloc[-1]
    assert row["fits"] is not None
    assert not row["fits"]
    assert row["inside_bytes"] + row["outside_bytes"] == row["peak_bytes"] > 8 * MIB
    log = Log(Path("compile_budget_logs"))
    assert not graph_plans(log.rows("graphs"), log.rows("steps"))[0]["fits"]


def test_under_on_miss_error_every_step_over_the_limit_raises_and_keeps_its_gradients(model, x):
    forward = budgeted(model, peak_memory="2MiB", on_miss="error")
    train(model, forward, x, x.is_cuda, ballast(x))  # A GPU's first step is not judged.
    for _ in range(2):
        with pytest.raises(RuntimeError, match="A step was measured at"):
            train(model, forward, x, 1, ballast(x))
        assert all(parameter.grad is not None for parameter in model.parameters())
    train(model, forward, x)


def test_a_cache_inside_an_op_is_caught(model, x, caplog):
    cache = []

    @torch.library.custom_op(f"compile_budget_tests::caches_{x.device.type}", mutates_args=())
    def caches(x: torch.Tensor) -> torch.Tensor:
        cache.append(ballast(x)())
        return x.clone()

    caches.register_fake(torch.empty_like)
    train(model, budgeted(lambda x: model(caches(x)), peak_memory="2MiB"), x, 2)
    assert "A step was measured at" in warnings_in(caplog)[-1]
    assert measured().iloc[-1]["inside_bytes"] > 8 * MIB


def test_autograd_grad_is_measured_too(model, x):
    forward = budgeted(model, peak_memory="2MiB", on_miss="error")

    def step():
        loss, _held = forward(x), ballast(x)()
        torch.autograd.grad(loss, [*model.parameters()])

    with pytest.raises(RuntimeError, match="A step was measured at"):
        [step() for _ in range(2)]


def test_a_planned_step_is_measured_whole(model, x, caplog):
    forward = budgeted(model)

    def step():
        (forward(x) + forward(x)).backward()
        model.zero_grad()

    plan = compile_budget.plan_step(step, "4MiB")
    step(), step()
    row = measured().iloc[-1]
    assert row["peak_bytes"] == peak_of(step, x.device.type) <= plan.predicted_peak_bytes
    assert row["step_id"] == table("steps")["step_id"].item()
    assert not warnings_in(caplog)


def test_the_users_profiler_is_not_disturbed_and_the_log_says_why(model, x):
    forward = budgeted(model, peak_memory="2MiB")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        train(model, forward, x)
    assert any(event.name == "aten::tanh" for event in profile.events())
    train(model, forward, x)
    assert measured()["note"].iloc[0] == "Not measured: a profiler was running."
    assert measured()["peak_bytes"].notna().tolist()[-1]


def test_a_profiler_may_start_in_the_middle_of_a_measured_step(model, x):
    loss = budgeted(model, peak_memory="2MiB")(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        loss.backward()
    assert any(event.name == "aten::mm" for event in profile.events())
    assert measured()["note"].tolist() == ["Not measured: a profiler was running."]


def test_the_users_peak_statistics_are_left_alone(model, x):
    if not x.is_cuda:
        pytest.skip("only a GPU keeps statistics")
    ballast(x, 64 * MIB)()
    before = torch.cuda.max_memory_allocated()
    train(model, budgeted(model, peak_memory="2MiB"), x, 3)
    assert torch.cuda.max_memory_allocated() == before
    assert measured()["peak_bytes"].notna().all()


def test_on_a_gpu_a_late_miss_is_caught_too(model, x, caplog):
    if not x.is_cuda:
        pytest.skip("only a GPU keeps statistics")
    forward = budgeted(model, peak_memory="2MiB")
    train(model, forward, x, 5)
    torch.cuda.reset_peak_memory_stats()
    train(model, forward, x, 1, ballast(x))
    (warning,) = warnings_in(caplog)
    assert "A step was measured at 8." in warning


def test_a_forward_without_a_backward_leaves_nothing_running(model, x):
    budgeted(model, peak_memory="2MiB")(x)
    assert not torch.autograd._profiler_enabled()
    assert "no backward followed" in measured()["note"].item()


def test_a_backward_in_another_thread_is_said_not_to_be_measured(model, x):
    forward = budgeted(model, peak_memory="2MiB")
    thread = threading.Thread(target=forward(x).backward)
    thread.start(), thread.join()
    train(model, forward, x, 2)
    assert "no backward followed" in measured()["note"].iloc[0]
    assert measured()["peak_bytes"].notna().iloc[-1]
    assert not torch.autograd._profiler_enabled()


def test_a_reentrant_checkpoint_is_said_not_to_be_measured(model, x):
    forward = budgeted(model, peak_memory="2MiB")
    checkpoint(forward, x.requires_grad_(), use_reentrant=True).backward()
    assert "inside a backward" in measured()["note"].item()


def test_a_shape_that_comes_only_once_is_judged(model, x):
    forward = budgeted(model, dynamic=False, peak_memory="2MiB", on_miss="error")
    train(model, forward, x)
    with pytest.raises(RuntimeError, match="A step was measured at"):
        train(model, forward, x[:100], 1, ballast(x))


def test_a_new_shape_in_a_later_graph_is_measured_with_the_whole_step(model, x):
    first, second = budgeted(model[0], 0.5), budgeted(model[2], 0.5, dynamic=True)

    def step(rows):
        (first(x).tanh().sum() + second(x.new_ones(rows, 64)).sum()).backward()
        model.zero_grad()

    for rows in (100, 100, 90, 100, 90):
        step(rows)
    assert "in the middle of a step" in measured()["note"].dropna().item()
    assert measured()["peak_bytes"].iloc[-1] == peak_of(lambda: step(90), x.device.type)


def test_a_second_backward_is_part_of_the_step(model, x):
    forward = budgeted(model, peak_memory="2MiB", on_miss="error")

    def step():
        loss = forward(x)
        loss.backward(retain_graph=True)
        _held = ballast(x)()
        loss.backward()

    train(model, budgeted(lambda x: model[0](x).sum()), x)  # A GPU's first step is not judged.
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"measured at 8\."):
            step()
    assert not torch.autograd._profiler_enabled()


def test_what_the_last_step_left_hides_nothing_as_it_is_freed(model, x):
    peaks = []
    for is_tidy in (True, False):
        forward = budgeted(model[0], dynamic=True, name=str(is_tidy))
        for rows in (512, 511, 510):
            output = forward(x[:rows].clone())
            model.zero_grad()
            output.sin().cos().sum().backward()
            if is_tidy:
                del output
                model.zero_grad()
        peaks.append(measured()["peak_bytes"].iloc[-1])
    assert peaks[1] == pytest.approx(peaks[0], rel=0.005)


def test_garbage_from_before_hides_nothing_as_it_is_collected(model, x):
    forward, cycle = budgeted(model, peak_memory="2MiB"), []
    peak_of(lambda: cycle.extend([cycle, ballast(x)()]), x.device.type)
    gc.collect()  # Dynamo would collect a young cycle.
    gc.disable()
    try:
        cycle = None
        train(model, forward, x, 2, lambda: (gc.collect(), ballast(x)()))
    finally:
        gc.enable()
    assert measured()["peak_bytes"].dropna().iloc[0] > 8 * MIB


def test_a_planned_step_counts_the_gradients_so_far(device, caplog):
    model, x = nn.Linear(512, 512).to(device), torch.ones(2, 512, device=device)
    forward = budgeted(lambda x: model(x).sum())
    compile_budget.plan_step(lambda: forward(x).backward(), "1.5MiB")
    train(model, forward, x, 2)
    assert not warnings_in(caplog)
    for _ in range(2):
        forward(x).backward()
    assert "A step was measured at 2.0" in warnings_in(caplog)[0]


def test_an_optimizer_inside_the_backward_counts_its_temporaries_but_not_its_state(device):
    model, x = nn.Linear(512, 512, bias=False).to(device), torch.ones(2, 512, device=device)
    optimizer = torch.optim.Adam(model.parameters(), foreach=False)
    model.weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    train(model, budgeted(lambda x: model(x).sum(), peak_memory="3.1MiB"), x)
    assert 3 * MIB <= measured()["peak_bytes"].item() < 3.1 * MIB


def test_a_thread_that_ends_in_a_step_does_not_stop_the_measuring(model, x):
    forward, kept = budgeted(model, peak_memory="2MiB"), []
    thread = threading.Thread(target=lambda: kept.append(forward(x)))
    thread.start(), thread.join()
    train(model, forward, x)
    assert measured()["peak_bytes"].notna().iloc[-1]
