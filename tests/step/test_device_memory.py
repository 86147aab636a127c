"""`device_memory` in loops of our own. Limits are on top of what other tests have left."""

import copy
import logging
import random
import re
from pathlib import Path

import pytest
import torch
from support import (
    THOROUGH,
    Transformer,
    alive_bytes,
    command,
    drop_optimizers_in_hooks,
    leave_out_strays,
    only_if_thorough,
    peak_of,
    some_of,
    table,
    warnings_in,
)
from torch import nn
from torch.optim.optimizer import _global_optimizer_pre_hooks
from torch.utils.checkpoint import checkpoint

import compile_budget
from compile_budget.device import device_at
from compile_budget.device.meter import HOST
from compile_budget.errors import BudgetError
from compile_budget.state import state
from compile_budget.step.limits import limit_of

pytestmark = pytest.mark.slow

KIB, MIB = 1 << 10, 1 << 20


class Net(nn.Module):
    def __init__(self, layers=3, width=16, between=lambda block, x: block(x), finish=None):
        super().__init__()
        self.width, self.between, self.finish = width, between, finish
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 8 * width), nn.GELU(), nn.Linear(8 * width, width))
            for _ in range(layers)
        )

    def forward(self, x, cache=None):
        for block in self.blocks:
            x = x + self.between(block, x)
        return (self.finish(x) if self.finish else x).square().mean()

    def batch(self, size=4, length=128):
        return torch.randn(size, length, self.width)


class Whole(Net):
    """It has no repeated part, and so is compiled as one graph."""

    def __init__(self, finish=None):
        super().__init__(0, finish=finish)
        self.up, self.down = nn.Linear(16, 256), nn.Linear(256, 16)

    def forward(self, x):
        return super().forward(self.down(self.up(x).sin().tanh()))


@pytest.fixture(autouse=True)
def no_earlier_optimizers():
    drop_optimizers_in_hooks()
    leave_out_strays()


@pytest.fixture
def limited():
    """Turns the limit on, and gives it in bytes."""

    def enable(room, **options):
        limit = alive_bytes() + room
        compile_budget.enable(device_memory=limit, **{"compiler": "eager"} | options)
        return limit

    yield enable
    state.reset()


def train(model, lengths, optimizer=None, accumulated=1, forward=None, size=4):
    optimizer, losses = optimizer or torch.optim.AdamW(model.parameters()), []
    for number, length in enumerate(lengths, 1):
        torch.manual_seed(number)
        loss = (forward or model)(model.batch(size, length))
        loss.backward()
        losses.append(loss.item())
        if number % accumulated == 0:
            optimizer.step()
            optimizer.zero_grad()
    return losses


def total_of(model, length, **arguments):
    """Under the test's own profiler."""
    before = alive_bytes()
    return before + peak_of(lambda: train(model, [length], **arguments))


def steps():
    state.flush()
    return table("device_steps").sort_values("created")


def graphs():
    return table("graphs").sort_values("created")


def calls():
    state.flush()
    return table("calls").sort_values(["batch", "position"])


def repeated_flops():
    """In each micro-batch whose rows differ from those of the one before."""
    return calls().groupby("batch")["recomputed_flops"].sum().tolist()


def repeated_flops_at(model, length, optimizer):
    train(model, [length], optimizer)
    return repeated_flops()[-1]


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_it_starts_lean_then_spends_the_room_and_runs_no_step_of_its_own(compiler, limited, caplog):
    model = Net(6)
    wanted, hooked = train(copy.deepcopy(model), [128] * 6, accumulated=2), []
    model.blocks[0][0].weight.register_post_accumulate_grad_hook(lambda _: hooked.append(1))
    limit, optimizer = limited(3 * MIB, compiler=compiler), torch.optim.AdamW(model.parameters())
    assert train(model, [128] * 6, optimizer, accumulated=2) == pytest.approx(wanted, rel=1e-4)
    assert len(hooked) == 6
    assert repeated_flops()[0] > repeated_flops()[-1] > 0
    assert steps()["peak_bytes"].max() <= limit
    assert limit - 600 * KIB < total_of(model, 128, optimizer=optimizer) <= limit
    assert not warnings_in(caplog)


def test_where_plain_compile_fits_nothing_is_recomputed_after_the_first_step(limited):
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters())
    limited(64 * MIB)
    train(model, [64], optimizer)
    assert [repeated_flops_at(model, x, optimizer) for x in (32, 500, 8, 64)] == [0] * 4
    assert graphs()["recompute_seconds"].tolist() == [0]


@pytest.mark.parametrize("order", ["random", pytest.param("rising", marks=only_if_thorough)])
def test_hundreds_of_lengths_take_few_compiles_and_short_ones_recompute_nothing(order, limited):
    lengths = random.Random(0).choices(range(2, 640), k=1000 if THOROUGH else 240)
    lengths = sorted(lengths) if order == "rising" else lengths
    model = Net()
    twin, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    wanted = train(twin, lengths, torch.optim.SGD(twin.parameters(), 0.01, momentum=0.9), 2)
    limit = limited(2 * MIB)
    assert train(model, lengths, optimizer, accumulated=2) == pytest.approx(wanted, rel=1e-3)
    assert len(graphs()) <= 3
    assert steps()["peak_bytes"].max() <= limit
    assert repeated_flops_at(model, 40, optimizer) == 0 < repeated_flops_at(model, 639, optimizer)
    assert max(total_of(model, x, optimizer=optimizer) for x in (39, 99, 199, 399, 639)) <= limit
    assert len([*Path("compile_budget_logs").rglob("*.parquet")]) < 80


def test_batches_of_as_many_tokens_in_other_shapes(limited):
    model = Transformer(1, 16)
    limit, optimizer = limited(1500 * KIB), torch.optim.AdamW(model.parameters())
    shapes = [(2, 512), (64, 16), (8, 128), (256, 4), (4, 256)]
    for size, length in shapes:
        train(model, [length], optimizer, size=size)
    assert max(total_of(model, y, optimizer=optimizer, size=x) for x, y in shapes) <= limit
    assert len(graphs()) <= 4


def wide_and_uncompiled(x):
    return x.repeat(1, 1, 4).sin()


@pytest.mark.parametrize(
    "how", some_of(["blocks", "loss outside", "graph break", "two calls"], 0, 2)
)
def test_steps_with_several_graphs_or_code_outside_them(how, limited, caplog):
    model = Net(4, finish=torch.compiler.disable(wide_and_uncompiled) if "break" in how else None)
    model = Net(4, finish=wide_and_uncompiled) if how == "blocks" else model

    def loss_of(model):
        if how == "loss outside":
            return lambda x: wide_and_uncompiled(model.blocks[1](model.blocks[0](x))).sum() / 1e4
        return (lambda x: model(x[:2]) + model(x[2:])) if how == "two calls" else model

    lengths, twin = [100, 160, 130, 200, 40, 170, 200], copy.deepcopy(model)
    wanted = train(twin, lengths, forward=loss_of(twin))
    limit, optimizer = limited(2500 * KIB), torch.optim.AdamW(model.parameters())
    if how == "blocks":
        model.blocks = nn.ModuleList(map(torch.compile, model.blocks))
    assert train(model, lengths, optimizer, forward=loss_of(model)) == pytest.approx(wanted, 1e-4)
    assert steps()["peak_bytes"].max() <= limit
    totals = [total_of(model, x, optimizer=optimizer, forward=loss_of(model)) for x in (130, 200)]
    assert limit - 1000 * KIB < max(totals) <= limit
    assert not warnings_in(caplog)


def test_more_calls_than_were_learnt_fall_back_on_the_lean_plan(limited):
    model = Net()
    limit, optimizer = limited(3 * MIB), torch.optim.AdamW(model.parameters())
    train(model, [128] * 3, optimizer)
    assert graphs()["recomputed_flops"].iloc[-1] == 0
    thrice = {"optimizer": optimizer, "forward": lambda x: model(x) + model(-x) + model(2 * x)}
    train(model, [128] * 3, **thrice)
    assert steps()["peak_bytes"].max() <= limit
    assert total_of(model, 128, **thrice) <= limit


def test_what_the_script_allocates_later_takes_room_from_the_plan(limited):
    model = Net()
    limit, optimizer = limited(3 * MIB), torch.optim.AdamW(model.parameters())
    train(model, [128] * 3, optimizer)
    other_model = nn.Linear(640, 640, bias=False)
    limit_of(device_at(HOST)).resident.expire()  # as it does in time
    train(model, [129, 160], optimizer)
    assert total_of(model, 128, optimizer=optimizer) <= limit
    assert steps()["parameters_bytes"].diff().max() == other_model.weight.nbytes


@pytest.mark.parametrize(
    "loop", some_of(["hooks", "cleared after the forward", "zeroed", "no optimizer"], 0, 2)
)
def test_loops_in_which_gradients_matter(loop, limited, caplog):
    model = Net(8, 96)
    twin, weights = copy.deepcopy(model), sum(p.nbytes for p in model.parameters())

    def step_of(model):
        optimizers = [torch.optim.SGD([p], 0.1) for p in model.parameters() if "no" not in loop]
        for each in optimizers if loop == "hooks" else ():
            each.param_groups[0]["params"][0].register_post_accumulate_grad_hook(
                lambda _, each=each: (each.step(), each.zero_grad())[0]
            )

        def step():
            torch.manual_seed(0)
            loss = model(model.batch(2, 64))
            if loop == "cleared after the forward":
                model.zero_grad()
            loss.backward()
            for each in optimizers:
                each.step()
            if loop != "cleared after the forward":
                model.zero_grad(set_to_none=loop != "zeroed")
            return loss.item()

        return step

    eager = step_of(twin)
    wanted, step = [eager() for _ in range(4)], step_of(model)
    limit = limited(3 * MIB + (0 if loop == "hooks" else weights))
    assert [step() for _ in range(4)] == pytest.approx(wanted, rel=1e-4)
    assert steps()["peak_bytes"].max() <= limit
    # Where gradients outlast the next forward, the first step has more room than the others.
    assert repeated_flops()[-1] < max(repeated_flops()[:2])
    if loop != "cleared after the forward":  # A profiler does not see those gradients go.
        assert alive_bytes() + peak_of(step) <= limit
    assert not warnings_in(caplog)


def test_a_batch_that_cannot_fit_is_refused_before_it_runs_with_changes_that_are_enough(limited):
    model = Net()
    limit = limited(1 * MIB)
    with pytest.raises(RuntimeError, match="cannot be met") as error:
        train(model, [256], size=16)
    assert isinstance(error.value, BudgetError)
    assert all(parameter.grad is None for parameter in model.parameters())
    message, row = str(error.value), steps().iloc[-1]
    for part in ("parameters", "optimizer state 99.", "gradients", "activations", "outside"):
        assert part in message
    assert (row["fits"], row["note"] in message) == (False, True)
    found = re.search(r"batch size of (\d+).*length of (\d+).*device_memory='(.*)'", message)
    del error
    for size, length in ((int(found[1]), 256), (16, int(found[2]))):
        assert size * length >= 1024
        train(model, [length] * 2, size=size)
    assert steps()["peak_bytes"].max() <= limit
    compile_budget.enable(device_memory=found[3], compiler="eager")
    train(model, [256] * 2, size=16)


@pytest.mark.parametrize("accumulated", some_of([1, 2], 1))
def test_a_long_batch_is_not_refused_for_what_other_plans_took_on_short_ones(accumulated, limited):
    model, lengths = Net(3, 256), [x for x in (2, 3, 5, 8, 300) for _ in range(accumulated)]
    optimizer, limit = torch.optim.AdamW(model.parameters()), limited(64 * MIB)
    train(model, lengths, optimizer, accumulated)
    assert steps()["peak_bytes"].max() <= limit


def test_an_optimizer_that_cannot_fit_is_refused_before_anything_is_compiled(limited):
    model = Net(4, 64)
    weights = sum(p.nbytes for p in model.parameters())
    limit = limited(int(3.5 * weights))
    with pytest.raises(RuntimeError, match=r"optimizer step needs.*enough: fused=True"):
        train(model, [8], torch.optim.AdamW(model.parameters(), foreach=True))
    assert not Path("compile_budget_logs/graphs").exists()
    train(model, [8] * 3, torch.optim.AdamW(model.parameters(), fused=True))
    updates = steps().query("phase == 'optimizer' and fits")
    assert limit - weights < updates["peak_bytes"].max() <= limit


def test_with_a_warning_in_place_of_the_error_it_goes_on_lean(limited, caplog):
    model = Net()
    limited(300 * KIB, on_miss="warn")
    train(model, [256] * 4)
    assert ["cannot be met" in each for each in warnings_in(caplog)] == [True]
    assert len(graphs()) == 1


class Wasteful(torch.optim.SGD):
    def step(self):
        return [torch.zeros(MIB), super().step()][1]


def test_an_optimizer_that_is_not_torchs_own_is_waited_for_and_measured(limited, caplog):
    model = Net()
    limited(2 * MIB)
    train(model, [128] * 4, Wasteful(model.parameters()), accumulated=4)
    assert len(graphs()) == 1
    (warning,) = warnings_in(caplog)
    assert re.search("optimizer step was measured.*temporaries took 4.00 MiB", warning)


def test_under_the_users_profiler_it_leaves_half_of_the_room(limited, caplog):
    model = Net(10)
    limit, before = limited(6 * MIB), alive_bytes()
    assert before + peak_of(lambda: train(model, [128] * 4)) <= limit - 2 * MIB
    assert repeated_flops()[-1] < repeated_flops()[0]
    (warning,) = warnings_in(caplog)
    assert "as a profiler was running" in warning
    train(model, [128] * 3)
    assert limit - MIB < steps()["peak_bytes"].max() <= limit


def test_a_models_own_checkpoints_are_planned_through(limited, caplog):
    caplog.set_level(logging.INFO, "compile_budget")
    model = Net(between=lambda block, x: checkpoint(block, x, use_reentrant=False))
    wanted = train(copy.deepcopy(model), [64] * 3)
    limited(64 * MIB)
    assert train(model, [64] * 3) == pytest.approx(wanted, rel=1e-4)
    assert graphs()["recomputed_flops"].iloc[-1] == 0
    assert not table("decisions")["reason"].str.contains("checkpoint").any()
    assert caplog.text.count("blocks are taken over") == 1


def test_a_checkpoint_that_runs_uncompiled_gets_one_code_for_both_its_calls(limited, caplog):
    model = Net(between=lambda block, x: checkpoint(block, x, use_reentrant=False))
    wanted = train(copy.deepcopy(model), [64, 32, 48])
    limited(64 * MIB)
    model.blocks = nn.ModuleList(map(torch.compile, model.blocks))
    assert train(model, [64, 32, 48]) == pytest.approx(wanted, rel=1e-4)
    (warning,) = warnings_in(caplog)
    assert "inside an uncompiled checkpoint" in warning


class Cache:
    pass


class InChunks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        result = torch.empty_like(x)
        for start in range(0, x.shape[1], 16):
            result[:, start : start + 16] = 2 * x[:, start : start + 16]
        return result

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def test_a_function_with_chunks_of_its_own_is_not_compiled_for_each_length(limited, caplog):
    caplog.set_level(logging.INFO, "compile_budget")
    model, lengths = Whole(finish=InChunks.apply), range(20, 200, 20)
    wanted = train(copy.deepcopy(model), lengths)
    limited(64 * MIB)
    assert train(model, lengths) == pytest.approx(wanted, rel=1e-4)
    assert len(graphs()) <= 4
    assert caplog.text.count("InChunks works in chunks") == 1


@pytest.mark.parametrize("is_adopted", [False, True])
def test_an_evaluation_of_the_bare_model_keeps_to_the_limit_and_generation_is_left_alone(
    is_adopted, limited
):
    model = Net()
    x = model.batch(4, 1024)
    with torch.no_grad():
        wanted, limit = model(x), limited(1500 * KIB) if is_adopted else alive_bytes() + 1500 * KIB
    options = {"device_memory": limit, "compiler": "eager"}
    forward = model if is_adopted else torch.compile(model, backend="budgeted", options=options)
    forward(model.batch()).backward()
    with torch.no_grad():
        torch.testing.assert_close(model(x), wanted)
        assert alive_bytes() + peak_of(lambda: model(x)) <= limit
        assert alive_bytes() + peak_of(lambda: model(x, cache=Cache())) > limit
    assert steps()["phase"].tolist() == ["training", "evaluation"]


def test_an_output_that_is_kept_for_good_does_not_keep_the_plans_lean(limited):
    model = Net(1)
    limited(64 * MIB)
    kept = model(model.batch())
    train(model, [128] * 10)
    assert kept.requires_grad
    assert graphs()["recomputed_flops"].iloc[-1] == 0
    assert not torch.autograd._profiler_enabled()


class WithLogits(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(16, 16), nn.Linear(16, 512)

    def forward(self, x):
        logits = self.head(self.body(x))
        return logits.logsumexp(-1).mean(), logits


def test_logits_can_be_read_after_the_optimizers_step(limited):
    def logits_of(model):
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        for step in range(4):
            loss, logits = model(torch.ones(256, 16))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield logits.detach() * 1 if step % 2 else None

    model = WithLogits()
    wanted = [*logits_of(copy.deepcopy(model))]
    limited(2500 * KIB)
    torch.testing.assert_close([*logits_of(model)], wanted)
    assert type(model(torch.ones(256, 16))[1]) is not torch.Tensor


def test_the_advice_allows_for_a_loss_outside_the_graph(limited):
    model = nn.Sequential(nn.Linear(16, 256), nn.GELU(), nn.Linear(256, 16))
    model.batch = lambda size, _: torch.randn(size, 16)
    loop = {"forward": lambda x: model(x).square().mean(), "lengths": [0, 0]}
    limit = limited(4 * MIB)
    train(model, size=8, **loop)
    with pytest.raises(RuntimeError, match="cannot be met") as error:
        train(model, size=20000, **loop)
    size = re.search(
        r"enough: a batch size of (\d+), with more gradient accumulation; dev", str(error.value)
    )[1]
    del error
    train(model, size=int(size), **loop)
    assert limit - 2500 * KIB < steps()["peak_bytes"].max() <= limit
    status, output = command("report")
    assert (status, "Over the limit: training on 20000x16" in output) == (0, True)


def test_state_for_layers_that_are_unfrozen_later_is_foreseen(limited):
    model = Net(4, 64)
    weights, optimizer = (
        sum(p.nbytes for p in model.parameters()),
        torch.optim.AdamW(model.parameters()),
    )
    model.blocks[1:].requires_grad_(False)
    limited(2 * weights)
    train(model, [8] * 2, optimizer)
    model.requires_grad_(True)
    with pytest.raises(RuntimeError, match=r"optimizer step needs.*optimizer state 2.02 MiB"):
        train(model, [8], optimizer)


@pytest.mark.parametrize("kind", [torch.optim.ASGD, torch.optim.LBFGS])
def test_torchs_optimizers_that_cannot_be_tried_and_a_hook_that_comes_late(kind, limited):
    model, calls = Net(1), []
    optimizer, x = kind(model.parameters(), lr=0.01), model.batch()

    def closure():
        optimizer.zero_grad()
        (loss := model(x)).backward()
        return loss

    limited(8 * MIB)
    assert optimizer.step(closure) > optimizer.step(closure)
    assert graphs()["recomputed_flops"].iloc[-1] == 0
    model.blocks[0].register_forward_hook(lambda *_: calls.append(1))
    model(x)
    assert calls == [1]


def test_a_checkpoint_around_the_whole_model_is_named(limited, caplog):
    model = Net(1)
    limited(8 * MIB)
    train(model, [8, 8], forward=lambda x: checkpoint(model, x, use_reentrant=False))
    assert ["inside an uncompiled checkpoint" in each for each in warnings_in(caplog)] == [True]


def test_a_scripted_layer_runs_as_it_is(limited):
    model = Net(2)
    wanted = train(copy.deepcopy(model), [8] * 3)
    model.blocks[0] = torch.jit.script(model.blocks[0])
    limited(8 * MIB)
    assert train(model, [8] * 3) == pytest.approx(wanted, rel=1e-4)


def test_a_model_of_which_nothing_can_be_compiled_is_named(limited, caplog):
    model = Whole()
    model.forward = torch.compiler.disable(model.forward)
    limited(64 * MIB)
    train(model, [8, 8])
    assert ["compiled no part" in each for each in warnings_in(caplog)] == [True]


def test_nothing_stays_on_the_model_or_on_torch(limited):
    model = Net(1)
    before = vars(model).keys() | set()
    limited(64 * MIB)
    torch.compiler.disable(lambda: train(model, [8]))()
    torch.func.grad(model)(model.batch())
    assert not Path("compile_budget_logs").exists()
    train(model, [8])
    assert vars(model).keys() == before
    compile_budget.disable()
    assert nn.Module._compiled_call_impl is None
    assert not _global_optimizer_pre_hooks
    assert not torch.autograd._profiler_enabled()


def test_a_forward_that_fails_or_gets_no_backward_leaves_no_profiler_on(limited):
    model = Net(1)
    limited(64 * MIB)
    model(model.batch())
    assert not torch.autograd._profiler_enabled()
    with model.blocks[0][0].weight.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        train(model, [128])
    assert not torch.autograd._profiler_enabled()
    train(model, [128] * 3)
    assert graphs()["recomputed_flops"].iloc[-1] == 0


@pytest.mark.parametrize("peak_memory", [None, "900KiB"])
def test_plan_step_keeps_working(peak_memory, limited):
    model = Net()
    limit, optimizer = limited(1500 * KIB), torch.optim.AdamW(model.parameters())
    plan = compile_budget.plan_step(lambda: train(model, [128], optimizer), peak_memory)
    assert plan.fits
    train(model, [128] * 3, optimizer)
    assert Path("compile_budget_logs/device_steps").exists() == (peak_memory is None)
    assert total_of(model, 128, optimizer=optimizer) <= limit - (400 * KIB if peak_memory else 0)


def test_auto_and_a_share_respect_the_cgroup(monkeypatch, tmp_path):
    (tmp_path / "groups").write_text("0::/\n")
    files = {"max": 800 * MIB, "current": 500 * MIB, "stat": f"inactive_file {100 * MIB}"}
    for name, text in files.items():
        (tmp_path / f"memory.{name}").write_text(str(text))
    monkeypatch.setattr("compile_budget.config.host._MEMBERSHIPS", tmp_path / "groups")
    monkeypatch.setattr("compile_budget.config.host._CGROUPS", tmp_path)
    model = Net(1)
    for asked in ("auto", "25%", "1TiB"):
        monkeypatch.setenv("COMPILE_BUDGET_DEVICE_MEMORY", asked)
        with compile_budget.enable(compiler="eager"):
            model(model.batch()).backward()
    most = pytest.approx(300 * MIB + alive_bytes(), abs=MIB)
    assert steps()["device_memory"].tolist() == [most, 200 * MIB, most]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(
            ({"device_memory": x}, "must be 'auto', a share")
            for x in (24, 0.9, "0%", "101%", "all")
        ),
        ({"device_memory": "auto", "peak_memory": "1GiB"}, "exclude each other"),
        ({"device_memory": "auto", "activation_memory_budget": 0.5}, "exclude each other"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        compile_budget.enable(**options)
