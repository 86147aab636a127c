from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import Transformer, budgeted, last_graph, measured_peak, results, table, warnings_in
from torch import nn

import compile_budget
from compile_budget.config.settings import Settings


@pytest.fixture(autouse=True)
def undone():
    yield
    compile_budget.disable()


@pytest.mark.slow
def test_the_budget_follows_enable_and_disable_also_for_a_model_compiled_before():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.Tanh()) for _ in range(6)))
    forward, x = torch.compile(lambda x: model(x).square().mean()), torch.randn(512, 32)
    plain, wanted = measured_peak(model, forward, x), results(model, forward, x)
    compile_budget.enable(peak_memory=int(0.8 * plain))
    assert measured_peak(model, forward, x) <= 0.8 * plain
    torch.testing.assert_close(results(model, forward, x), wanted)
    compile_budget.disable()
    assert measured_peak(model, forward, x) == plain
    assert table("graphs")["compiler"].tolist() == ["inductor"]


def test_blocks_nest_and_hold_in_other_threads():
    model = Transformer(1)
    forward, x = torch.compile(model), model.batch()
    with compile_budget.enable(activation_memory_budget=0.9, compiler="eager"):
        with compile_budget.enable(activation_memory_budget=0.1, compiler="eager"):
            forward(x).backward()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(lambda: forward(x).backward()).result()
    assert table("graphs").sort_values("created")["activation_memory_budget"].tolist() == [0.1, 0.9]


def test_inductors_own_options_still_count():
    seen = []
    forward = torch.compile(nn.Linear(4, 4), options={"post_grad_custom_post_pass": seen.append})
    with compile_budget.enable():
        forward(torch.ones(2, 4)).sum().backward()
    assert len(seen) == 2
    assert len(table("graphs")) == 1


def test_says_when_it_had_no_effect_and_refuses_bad_options_at_once(caplog):
    with compile_budget.enable():
        torch.compile(nn.Linear(4, 4))
    assert "Nothing was compiled" in warnings_in(caplog)[0]
    with pytest.raises(ValueError, match="Did you mean 'peak_memory'"):
        compile_budget.enable(peak_mem="1GiB")


def options_with(monkeypatch, given, **variables):
    for name, text in variables.items():
        monkeypatch.setenv(f"COMPILE_BUDGET_{name}", text)
    return Settings.gather(given, (), 1.0).options


def test_every_option_has_a_variable(monkeypatch):
    options = options_with(
        monkeypatch,
        {},
        PEAK_MEMORY="6 GiB",
        SOLVER="ilp",
        COMPILER="inductor",
        MODE="max-autotune",
        SAVE="*.mlp, head",
        RECOMPUTE="*.norm",
        ON_MISS="error",
        NAME="0.5",
        LOG_DIR="None",
        HOST_MEMORY="0",
        LAZY_OUTPUTS="True",
        ACTIVATION_MEMORY_BUDGET="",
    )
    assert tuple(vars(options).values()) == (
        *(None, 6 << 30, "ilp", "inductor", "max-autotune"),
        *(("*.mlp", "head"), ("*.norm",), "error", "0.5", None, {}, 0, True, None),
    )
    assert options_with(monkeypatch, {"solver": "peak"}, HOST_MEMORY="2GiB").host_memory == 2 << 30
    whole = options_with(monkeypatch, {"solver": "peak"}, PEAK_MEMORY="", DEVICE_MEMORY="90%")
    assert (whole.device_memory, whole.peak_memory) == ("90%", None)


def test_options_win_over_variables_and_either_limit_over_the_other(monkeypatch):
    given = {"activation_memory_budget": 0.2, "log_dir": None}
    options = options_with(monkeypatch, given, PEAK_MEMORY="1GiB", SOLVER="dp", LOG_DIR="logs")
    assert (options.activation_memory_budget, options.peak_memory) == (0.2, None)
    assert (options.solver, options.log_dir) == ("dp", None)
    assert options_with(monkeypatch, {"peak_memory": None}).peak_memory == 1 << 30
    assert options_with(monkeypatch, {}).log_dir == Path("logs").absolute()


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"PEAK_MEMORY": "lots"}, "COMPILE_BUDGET_PEAK_MEMORY is not valid.*6GiB"),
        ({"ACTIVATION_MEMORY_BUDGET": "0,5"}, "_BUDGET is not valid.*from 0"),
        ({"SOLVR": "dp"}, "Did you mean COMPILE_BUDGET_SOLVER"),
        ({"PEAK_MEMORY": "1GiB", "ACTIVATION_MEMORY_BUDGET": "0.5"}, "Unset one"),
    ],
)
def test_a_bad_variable_is_named(variables, message, monkeypatch):
    with pytest.raises(ValueError, match=message):
        options_with(monkeypatch, {}, **variables)


def test_a_changed_variable_is_followed(monkeypatch):
    model = Transformer(1)
    for budget in (0.7, 0.3):
        monkeypatch.setenv("COMPILE_BUDGET_ACTIVATION_MEMORY_BUDGET", str(budget))
        budgeted(model)(model.batch()).backward()
        assert last_graph()["activation_memory_budget"] == budget
