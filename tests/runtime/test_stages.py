"""A backward in stages means what eager's does."""

import copy
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from support import COMPILERS, budgeted, every_stage, last_stages, spoiling_hooks, table
from torch import nn
from torch.utils.checkpoint import checkpoint

import compile_budget

WIDTH = 16


class Tangle(nn.Module):
    """Has every way in which a weight can meet its gradient."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(40, WIDTH)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.halves = nn.ParameterList(torch.randn(WIDTH // 2, WIDTH) / 4 for _ in range(2))
        self.offsets = nn.ParameterList(torch.randn(6, WIDTH) for _ in range(2))
        self.frozen = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.only_read, self.unused = nn.Parameter(torch.randn(WIDTH)), nn.Linear(1, 1)
        self.register_buffer("tokens", torch.arange(6) % 4)

    def forward(self, x):
        x = (x + self.embedding(self.tokens)) * self.only_read.detach()
        for layer in (*self.layers, self.layers[1]):
            x = layer(x).tanh()
        # Both gradients are the running one, and both halves are slices of one buffer.
        x = self.frozen(x + self.offsets[0] + self.offsets[1]).sin() + x
        x = F.linear(x, torch.cat([*self.halves])).tanh()
        return F.linear(x, self.embedding.weight).square().mean()


@pytest.fixture
def staged():
    """A model, its compiled self with every stage, an eager twin and an input."""

    def make(compiler="eager", budget=0, **options):
        model = Tangle()
        x = torch.randn(6, WIDTH, requires_grad=True)
        return model, budgeted(model, budget, compiler, **options), copy.deepcopy(model), x

    with every_stage():
        yield make


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters()}


def stages_behind(loss):
    seen, stack = set(), [loss.grad_fn]
    while stack:
        if (node := stack.pop()) and node not in seen:
            seen.add(node)
            stack += [each for each, _ in node.next_functions]
    return sum("Stage" in node.name() for node in seen)


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("options", [{"budget": 0, "solver": "dp"}, {"budget": 0.99}], ids=str)
def test_nothing_is_read_after_its_hook(staged, compiler, options):
    model, forward, twin, x = staged(compiler, **options)

    def loss(model, forward):
        outside = model.layers[2].weight.sum() + model.only_read.square().sum()
        return outside + forward(x) + forward(x * 2)

    loss(twin, twin).backward()
    wanted, x.grad = x.grad, None
    with spoiling_hooks(model) as given:
        total = loss(model, forward)
        assert stages_behind(total) > 10
        total.backward()
    torch.testing.assert_close(given, {k: v for k, v in gradients(twin).items() if v is not None})
    torch.testing.assert_close(x.grad, wanted)


def test_a_detached_alias_of_a_weight_holds_its_gradient_back(staged):
    model, _, twin, x = staged()

    def loss(model, alias):
        return model(x * alias[0]) + model.layers[3](x).sum()

    loss(twin, twin.layers[3].weight.detach()).backward()
    with spoiling_hooks(model) as given:
        budgeted(loss, 0)(model, model.layers[3].weight.detach()).backward()
    torch.testing.assert_close(given["layers.3.weight"], twin.layers[3].weight.grad)
    assert all(each.isfinite().all() for each in (*given.values(), x.grad))


def test_tensor_hooks_fire_once_with_the_whole_gradient_and_may_replace_it(staged):
    model, forward, twin, x = staged()
    calls = Counter()

    def clipped(name, gradient):
        if gradient is not None:
            calls[name] += 1
            return gradient.clamp(-0.01, 0.01)

    for each, run in ((twin, twin), (model, forward)):
        calls.clear()
        for name, p in each.named_parameters():
            if p.requires_grad:
                p.register_hook(lambda gradient, name=name: clipped(name, gradient))
        run(x).backward()
    assert calls == {name: 1 for name, each in gradients(twin).items() if each is not None}
    torch.testing.assert_close(gradients(model), gradients(twin))


def test_asking_for_some_gradients_leaves_the_others_alone(staged):
    model, forward, twin, x = staged()
    for name, p in twin.named_parameters():
        if p.requires_grad:
            wanted = torch.autograd.grad(twin(x), [p], allow_unused=True)
            given = torch.autograd.grad(forward(x), [model.get_parameter(name)], allow_unused=True)
            torch.testing.assert_close(given, wanted)
    torch.testing.assert_close(torch.autograd.grad(forward(x), x), torch.autograd.grad(twin(x), x))
    for each, run in ((model, forward), (twin, twin)):
        run(x).backward(inputs=[each.layers[3].weight, each.halves[0]])
    torch.testing.assert_close(gradients(model), gradients(twin))
    assert x.grad is None


@pytest.mark.parametrize("compiler", COMPILERS)
def test_a_retained_graph_serves_again_and_a_used_one_does_not(staged, compiler):
    model, forward, twin, x = staged(compiler, 0.99)
    for run in (twin, forward):
        loss = run(x)
        torch.autograd.grad(loss, run.halves[0], retain_graph=True)
        loss.backward(retain_graph=True)
        loss.backward()
    torch.testing.assert_close(gradients(model), gradients(twin))
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_a_second_derivative_is_refused_as_by_plain_compile(staged):
    model, forward, twin, x = staged()
    given, wanted = (
        torch.autograd.grad(run(x), [x, each.embedding.weight], create_graph=True)
        for each, run in ((model, forward), (twin, twin))
    )
    torch.testing.assert_close(given, wanted)
    with pytest.raises(RuntimeError, match="double backward"):
        given[0].sum().backward()


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_under_the_users_checkpoint(staged, use_reentrant):
    model, forward, twin, x = staged()
    twin(x).backward()
    with spoiling_hooks(model) as given:
        checkpoint(forward, x, use_reentrant=use_reentrant).backward()
    torch.testing.assert_close(given, {k: v for k, v in gradients(twin).items() if v is not None})


@pytest.mark.slow
def test_compiled_autograd_gets_every_gradient(staged):
    model, forward, twin, x = staged()
    twin(x).backward()
    loss = forward(x)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    torch.testing.assert_close(gradients(model), gradients(twin))


def test_accumulating_with_a_scaler_and_clipping(staged):
    model, forward, twin, x = staged()
    for each, run in ((model, forward), (twin, twin)):
        scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD(each.parameters(), 0.1)
        for factor in (1, torch.inf, 1):
            optimizer.zero_grad()
            for batch in (x, x.flip(0)):
                scaler.scale(run(batch) * factor).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(each.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_a_hook_that_changes_a_weight_too_soon_is_an_error_as_in_eager(staged):
    model, forward, twin, x = staged()
    for each, run in ((twin, twin), (model, forward)):
        each.layers[3].weight.register_post_accumulate_grad_hook(
            lambda _, each=each: (each.layers[0].weight.mul_(2), None)[1]
        )
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            run(x).backward()


def test_a_hook_may_change_a_frozen_weight_only_after_its_last_read(staged):
    model, forward, twin, x = staged()

    def doubling(each, trigger):
        return trigger.register_post_accumulate_grad_hook(
            lambda _: (each.frozen.weight.mul_(2), None)[1]
        )

    for each, run in ((twin, twin), (model, forward)):
        with doubling(each, each.layers[0].weight):
            run(x).backward()
    torch.testing.assert_close(gradients(model), gradients(twin))
    for each, run in ((twin, twin), (model, forward)):
        with doubling(each, each.halves[0]), pytest.raises(RuntimeError, match="by an inplace"):
            run(x).backward()


class Distilling(nn.Module):
    def __init__(self):
        super().__init__()
        self.student = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(6))
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    def forward(self, x):
        targets, loss = [layer(x) for layer in self.teacher[::-1]], 0
        for layer, target in zip(self.student, targets, strict=True):
            x = layer(x).tanh()
            loss = loss + (x - target).square().mean()
        return loss


def test_hooks_may_update_a_teacher_that_averages_the_weights():
    model, x = Distilling(), torch.randn(512, WIDTH)
    twin = copy.deepcopy(model)
    for each, run in ((twin, twin), (model, budgeted(model, 0))):
        for weight, average in zip(
            each.student.parameters(), each.teacher.parameters(), strict=True
        ):
            weight.register_post_accumulate_grad_hook(
                lambda _, average=average: (average.add_(1), None)[1]
            )
        with every_stage():
            run(x).backward()
    assert last_stages() > 1
    torch.testing.assert_close(gradients(model), gradients(twin))


@pytest.mark.parametrize(("compiler", "budget"), [("inductor", 0), ("inductor", 1), ("eager", 0)])
def test_equal_gradients_accumulate_apart(compiler, budget):
    shifts = nn.ParameterList([torch.randn(WIDTH), torch.randn(WIDTH)])
    twin, x = copy.deepcopy(shifts), torch.randn(2, 6, WIDTH)

    def loss(shifts):
        return (x + (shifts[0] + shifts[1])).sin().sum()

    for _ in range(3):
        budgeted(loss, budget, compiler)(shifts).backward()
        loss(twin).backward()
    torch.testing.assert_close(gradients(shifts), gradients(twin))


def test_a_hook_that_fails_spoils_no_later_step(staged):
    model, forward, twin, x = staged()
    with (
        model.layers[3].weight.register_post_accumulate_grad_hook(lambda _: 1 / 0),
        pytest.raises(ZeroDivisionError),
    ):
        forward(x).backward()
    model.zero_grad()
    for run in (forward, twin):
        run(x).backward()
    torch.testing.assert_close(gradients(model), gradients(twin))


def test_a_weight_that_the_graph_returns_is_still_that_weight(staged):
    model, _, twin, x = staged()

    def both(model):
        return model(x), model.embedding.weight, model.layers[0].weight.t()

    for each, run in ((twin, both), (model, budgeted(both, 0))):
        loss, weight, view = run(each)
        assert weight is each.embedding.weight
        (loss + weight.sum() + view.square().sum()).backward()
    torch.testing.assert_close(gradients(model), gradients(twin))


def test_a_budget_of_1_stays_in_one_piece(staged):
    model, forward, _, x = staged(budget=1)
    with spoiling_hooks(model):
        assert stages_behind(forward(x)) == 0
    assert last_stages() == "the budget is 1"


def test_a_planned_step_keeps_its_gradients_and_logs_each_hand_over():
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4)))
    twin, forward, x = copy.deepcopy(model), budgeted(model), torch.randn(2, 64)

    def step(run):
        for _ in range(2):
            run(x).square().mean().backward()

    compile_budget.plan_step(lambda: step(forward), "90KiB")
    step(forward), step(twin), step(twin)
    torch.testing.assert_close(gradients(model), gradients(twin))
    rows = table("hand_overs")
    weights = rows[rows["parameter"].str.endswith("weight")]
    assert weights["parameter"].tolist() == ["3.weight", "2.weight", "1.weight", "0.weight"]
    assert weights["stage"].tolist() == [1, 2, 3, 4] == [*range(1, last_stages() + 1)]
    timeline = table("timelines").set_index("step")
    for slot in set(rows["step"][rows["stage"] < 4]):
        before, after = timeline["gradients_bytes"][[slot, slot + 1]]
        assert after < model[0].weight.nbytes <= before
    kinds = timeline.filter(regex="saved|recomputed|gradients|temporaries")
    assert (kinds.sum(axis=1) == timeline["total_bytes"]).all()
