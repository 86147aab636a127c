"""Under a limit, nothing runs uncompiled in silence."""

import copy

import pytest
import torch
from support import budgeted, measured_peak, table, warnings_in
from torch import nn

import compile_budget


@pytest.fixture
def model():
    return nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(4)))


@pytest.mark.slow
def test_a_ninth_shape_is_planned_like_the_first(model, caplog):
    def loss(x):
        return model(x).square().mean()

    limit = int(0.8 * measured_peak(model, loss, torch.ones(1000, 16)))
    forward = budgeted(loss, dynamic=False, peak_memory=limit, on_miss="error")
    for rows in range(1000, 1010):
        assert measured_peak(model, forward, torch.ones(rows, 16)) <= limit
    assert len(table("graphs")) == 10
    assert not warnings_in(caplog)


def test_a_ninth_limit_in_one_process():
    model = nn.Linear(4, 4)
    for limit in range(1, 11):
        budgeted(model, peak_memory=f"{limit}MiB")(torch.ones(2, 4)).sum().backward()
    assert table("graphs")["peak_memory"].nunique() == 10


def test_other_backends_keep_dynamos_limit():
    graphs = []
    forward = torch.compile(
        lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=False
    )
    for rows in range(2, 14):
        forward(torch.ones(rows))
    assert len(graphs) == torch._dynamo.config.recompile_limit


def train(model, sizes, **options):
    forward = budgeted(lambda x: model(x).sum(), peak_memory="1MiB", **options)
    for rows in sizes:
        forward(torch.ones(rows, 16)).backward()


@torch._dynamo.config.patch(recompile_limit=2)
def test_a_limit_that_the_user_set_is_kept_and_told(model, caplog):
    train(model, range(2, 7), dynamic=False)
    (warning,) = warnings_in(caplog)
    assert "uncompiled" in warning
    assert "recompile_limit" in warning
    assert table("steps")["fits"].tolist() == [False]
    torch.compiler.reset()
    with pytest.raises(Exception, match="recompile_limit"):
        train(model, range(2, 7), dynamic=False, on_miss="error")


@torch._dynamo.config.patch(recompile_limit=2)
def test_both_remedies_for_the_recompile_limit_work(model, caplog):
    train(model, range(6, 1, -1), dynamic=True, on_miss="error")
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=5):
        train(model, range(2, 7), dynamic=False, on_miss="error")
    assert not warnings_in(caplog)


@torch._dynamo.config.patch(recompile_limit=2)
def test_planning_again_uses_none_of_it(model, caplog):
    forward, x = budgeted(lambda x: model(x).sum(), on_miss="error"), torch.ones(8, 16)
    for limit in range(1, 5):
        compile_budget.plan_step(lambda: forward(x).backward(), f"{limit}MiB")
        forward(x).backward()
    assert table("graphs")["peak_memory"].nunique() == 4


def breaks_in_a_loop(model):
    def loss(x):
        for layer in model:
            x = layer(x)
            torch._dynamo.graph_break()
        return x.sum()

    return loss


def test_a_frame_that_dynamo_gives_up_on_is_told_and_plan_step_counts_it(model, caplog):
    x = torch.ones(8, 16)
    forward = budgeted(breaks_in_a_loop(model), peak_memory="1MiB")
    forward(x).backward()
    assert any("Dynamo runs loss" in warning for warning in warnings_in(caplog))
    with pytest.raises(Exception, match="Dynamo runs loss"):
        (
            torch.compiler.reset(),
            budgeted(breaks_in_a_loop(model), peak_memory=99, on_miss="error")(x),
        )


def test_a_share_promises_no_limit_and_so_says_nothing(model, caplog):
    budgeted(breaks_in_a_loop(model), 0.5)(torch.ones(8, 16)).backward()
    assert not warnings_in(caplog)


def test_giving_up_during_an_evaluation_is_told_since_training_follows(model, caplog):
    forward = budgeted(breaks_in_a_loop(model), peak_memory="1MiB")
    with torch.no_grad():
        forward(torch.ones(8, 16))
    assert any("Dynamo runs loss" in warning for warning in warnings_in(caplog))


def test_compiling_one_of_torchs_modules_in_place_is_told_and_the_remedy_works(model, caplog):
    twin, x = copy.deepcopy(model), torch.ones(8, 16)
    model.compile(backend="budgeted", options={"peak_memory": "1MiB", "compiler": "eager"})
    model(x).sum().backward()
    (warning,) = warnings_in(caplog)
    assert "Use module = torch.compile(module, ...)" in warning
    budgeted(twin, peak_memory="1MiB", on_miss="error")(x).sum().backward()
    assert table("graphs")["fits"].item()
