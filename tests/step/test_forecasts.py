"""What is foreseen of other batches and of optimizers, against the allocator."""

import pytest
import torch
from step.test_device_memory import Net
from support import SkipNet, Transformer, measured_peak, peak_of, some_of
from tools.test_tune import Attending

from compile_budget.device import device_at
from compile_budget.device.meter import HOST
from compile_budget.step.choose import RowCost
from compile_budget.step.controller import controller_of
from compile_budget.step.optimizers import optimizer_memory_of
from compile_budget.step.outline import lower_hull
from compile_budget.step.plan_table import Conditions

MODELS = {
    "mlp": (Net, lambda length: torch.randn(4, length, 16)),
    "scores": (Attending, lambda length: torch.randn(2, length, 32)),
    "transformer": (lambda: Transformer(1), lambda length: torch.randn(4, length, 32)),
    "images": (lambda: SkipNet(8), lambda side: torch.randn(2, 3, side // 4, side // 4)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_plans_forecast_covers_other_sizes(name):
    build, batch = MODELS[name]
    model, options = build(), {"device_memory": "auto", "compiler": "eager"}
    compiled = torch.compile(model, backend="budgeted", options=options)
    for length in (64, 96):
        compiled(batch(length)).backward()
        model.zero_grad()
    controller = controller_of(device_at(HOST))
    for length in (48, 200, 400):
        real = measured_peak(model, compiled, batch(length))
        (call,) = [*[*controller._histories[model].values()][-1].recent][-1]
        foreseen = max(call.table.estimated(call.row.runner, call.size, Conditions()))
        # A convolution's scratch memory depends on the processor, and does not follow the batch.
        assert real <= 1.01 * foreseen <= (2 if name == "images" else 1.6) * real


KINDS = [torch.optim.AdamW, torch.optim.RMSprop, torch.optim.Adagrad, torch.optim.NAdam]


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("kind", some_of(KINDS, 0, 3))
def test_an_optimizers_state_and_temporaries_are_foreseen(kind, foreach):
    model = Net(2, 64)
    optimizer = kind(model.parameters(), foreach=foreach)
    coming, temporaries = optimizer_memory_of(optimizer, device_at(HOST))
    assert all(parameter.grad is None for parameter in model.parameters())
    before = sum(x.nbytes for own in optimizer.state.values() for x in own.values())
    model(model.batch()).backward()
    optimizer.step()
    after = sum(x.nbytes for own in optimizer.state.values() for x in own.values())
    assert coming == pytest.approx(after - before, rel=0.01)
    assert temporaries == pytest.approx(peak_of(optimizer.step), rel=0.01)


def test_an_outline_keeps_the_plans_that_layers_would_mix():
    points = [(1000, 17.5), (686, 17.8), (455, 20.7), (69, 21.3), (1, 23.3), (1, 26.2), (900, 30)]
    costs = [RowCost(kept, 0, 0, seconds) for kept, seconds in points]
    assert lower_hull(costs) == [0, 1, 3, 4]
