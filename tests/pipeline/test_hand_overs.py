"""What handing gradients over does to a step's memory."""

import pytest
import torch
from support import COMPILERS, budgeted, last_graph, last_stages, peak_of, table, warnings_in
from torch import nn

import compile_budget

pytestmark = pytest.mark.slow

LAYERS = 16


class Stack(nn.Sequential):
    def __init__(self, device):
        # A GPU's allocator is only exact to a MiB.
        width = 512 if device == "cpu" else 4096
        layers = (nn.Linear(width, width, device=device) for _ in range(LAYERS))
        super().__init__(*(nn.Sequential(layer, nn.Tanh()) for layer in layers))
        self.width, self.weight_bytes = width, self[0][0].weight.nbytes

    def forward(self, x):
        return super().forward(x).square().mean()

    def batch(self, size=8):
        return torch.randn(size, self.width, device=self[0][0].weight.device)

    def update_in_hooks(self, parameters=None):
        optimizers = {p: torch.optim.Adam([p]) for p in parameters or self.parameters()}

        def update(p):
            optimizers[p].step()
            optimizers[p].zero_grad()

        for p in optimizers:
            p.register_post_accumulate_grad_hook(update)


def later_peak(step, model, device):
    for _ in range(2):
        step()
        model.zero_grad()
    return peak_of(step, device)


@pytest.mark.parametrize("compiler", COMPILERS)
def test_a_second_micro_batch_takes_at_most_twice_eagers_memory(compiler, device):
    model = Stack(device)
    x, peaks = model.batch(), []
    for forward in (model, budgeted(model, compiler=compiler)):
        forward(x).backward()
        peaks.append(peak_of(lambda forward=forward: forward(x).backward(), device))
    assert peaks[1] <= 2 * peaks[0]


@pytest.mark.parametrize(
    ("spare_weights", "stages"), [(1.5, 16), (4.5, 4), (8.5, 2), (17, "one stage is enough")]
)
def test_an_accumulating_step_gets_the_stages_that_its_limit_needs(spare_weights, stages, device):
    model = Stack(device)
    x, forward = model.batch(), budgeted(model)
    slack = (device == "cuda") * (LAYERS + spare_weights) * 2**20
    limit = int((LAYERS + spare_weights) * model.weight_bytes + slack)

    def step():
        for _ in range(2):
            forward(x).backward()

    plan = compile_budget.plan_step(step, limit)
    assert later_peak(step, model, device) <= plan.predicted_peak_bytes <= limit
    assert (last_stages(), last_graph()["recomputed_flops"]) == (stages, 0)


def test_two_calls_before_one_backward_hold_one_set_of_gradients(device):
    model = Stack(device)
    x, forward, limit = model.batch(), budgeted(model), (LAYERS + 3) * model.weight_bytes

    def step():
        (forward(x) + forward(x.cos())).backward()

    assert compile_budget.plan_step(step, limit).fits
    assert later_peak(step, model, device) <= limit


@pytest.mark.parametrize("is_planned", [False, True])
@pytest.mark.parametrize("solver", ["peak", "dp"])
def test_hooks_that_update_free_the_gradients(is_planned, solver, device, caplog):
    model = Stack(device)
    model.update_in_hooks()
    x, limit = model.batch(), 6 * model.weight_bytes
    forward = budgeted(model, peak_memory=limit, solver=solver)

    def step():
        forward(x).backward()

    if is_planned:
        compile_budget.plan_step(step)
    assert later_peak(step, model, device) <= limit
    assert warnings_in(caplog) == []


def test_only_the_gradients_that_were_freed_are_counted_on(device):
    model = Stack(device)
    model.update_in_hooks([*model.parameters()][LAYERS:])
    x, forward = model.batch(), budgeted(model)

    def step():
        forward(x).backward()

    plan = compile_budget.plan_step(step, 1)
    peak = later_peak(step, model, device)
    assert LAYERS / 2 * model.weight_bytes < peak <= plan.predicted_peak_bytes < 1.1 * peak


def test_the_room_that_hooks_free_is_spent_on_speed():
    recomputed = []
    for has_hooks in (False, True):
        model = Stack("cpu")
        if has_hooks:
            model.update_in_hooks()
        x, forward = model.batch(1024), budgeted(model)
        step = lambda forward=forward, x=x: forward(x).backward()  # noqa: E731
        assert compile_budget.plan_step(step, "24MiB").fits
        assert later_peak(step, model, "cpu") <= 24 << 20
        recomputed.append(last_graph()["recomputed_flops"])
    assert recomputed[1] < recomputed[0]


def test_a_hook_that_frees_nothing_breaks_no_limit_that_can_be_met():
    model = Stack("cpu")
    for p in model.parameters():
        p.register_post_accumulate_grad_hook(lambda _: None)
    x, forward = model.batch(1024), budgeted(model, peak_memory="24MiB", on_miss="error")
    assert later_peak(lambda: forward(x).backward(), model, "cpu") <= 24 << 20


def test_a_limit_that_rests_on_such_a_hook_is_a_measured_miss(caplog):
    model = Stack("cpu")
    for p in model.parameters():
        p.register_post_accumulate_grad_hook(lambda _: None)
    budgeted(model, peak_memory="6MiB")(model.batch()).backward()
    assert "over peak_memory" in warnings_in(caplog)[0]
    assert not table("measured_steps")["fits"].any()


def test_a_warm_compile_keeps_its_stages_under_inductor():
    for _ in range(2):
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        model = Stack("cpu")
        x, forward = model.batch(), budgeted(model, compiler="inductor")
        forward(x).backward()
        assert peak_of(lambda f=forward, x=x: f(x).backward()) < 2 * model.weight_bytes
    assert torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"]
