"""Finding out what kernels need must do no harm."""

from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from support import COMPILERS, budgeted, last_graph, measured_peak, table, warnings_in
from torch import nn

from compile_budget.device import device_at
from compile_budget.scratch import workspace
from compile_budget.units import MIB


@pytest.fixture
def trials(monkeypatch):
    calls, tried = [], workspace.tried
    monkeypatch.setattr(workspace, "tried", lambda call: calls.append(call) or tried(call))
    return calls


def sorting(device, rows=4096):
    model = nn.Linear(8, 256, device=device)
    return model, lambda x: model(x).sort(0).values[0].sum(), torch.randn(rows, 8, device=device)


def test_no_trial_is_larger_than_the_limit_whatever_size_is_declared(device, trials):
    _, loss, x = sorting(device, rows=8)
    torch._dynamo.mark_dynamic(x, 0, min=2, max=1 << 20)
    budgeted(loss, peak_memory="8MiB")(x).backward()
    assert last_graph()["predicted_peak_bytes"] > 1024 * MIB
    assert 0 < max(call.result_bytes for call in trials) <= 8 * MIB


def test_scratch_that_was_scaled_from_smaller_calls_is_close(device, trials):
    model, x = nn.Conv2d(16, 16, 3, device=device), torch.randn(128, 16, 64, 64, device=device)
    peak = measured_peak(model, budgeted(lambda x: model(x).sum(), peak_memory="16MiB"), x)
    assert 0 < max(call.result_bytes for call in trials) < x.nbytes / 4
    assert last_graph()["predicted_peak_bytes"] == pytest.approx(peak, rel=0.1)


@contextmanager
def after_a_miss_on_a_full_device(loss, x, compiler, monkeypatch):
    options = {"compiler": compiler, "peak_memory": "1GiB", "on_miss": "error"}
    with monkeypatch.context() as full, torch.compiler.config.patch(cache_key_tag=str(id(x))):
        full.setattr(type(device_at(x.device)), "free_bytes", lambda _: 1024)
        with pytest.raises(Exception, match=r"Too little memory was free .* aten\.sort"):
            budgeted(loss, **options)(x)
        full.undo()
        torch.compiler.reset()
        yield budgeted(loss, **options)


@pytest.mark.parametrize("compiler", COMPILERS)
def test_a_full_device_is_a_miss_and_nothing_is_learnt_from_it(compiler, device, monkeypatch):
    model, loss, x = sorting(device)
    with after_a_miss_on_a_full_device(loss, x, compiler, monkeypatch) as again:
        assert not last_graph()["fits"]
        peak = measured_peak(model, again, x)
    assert peak <= last_graph()["predicted_peak_bytes"]


@pytest.mark.parametrize("compiler", COMPILERS)
@torch.no_grad()
def test_a_full_device_is_a_miss_without_gradients_too(compiler, device, monkeypatch):
    _, loss, x = sorting(device)
    with after_a_miss_on_a_full_device(loss, x, compiler, monkeypatch) as again:
        again(x)
    assert table("evaluations").sort_values("created")["fits"].tolist() == [False, True]


def test_random_state_is_left_alone(device, trials):
    model, x = nn.Linear(8, 64, device=device), torch.randn(2, 2, 32, 8, device=device)

    def loss(x):
        hidden = model(x) * torch.bernoulli(x[..., :1].sigmoid())
        return F.scaled_dot_product_attention(hidden, hidden, hidden, dropout_p=0.1).sum()

    def state_after(forward):
        torch.manual_seed(0)
        forward(x).backward()
        return device_at(x.device).random_state()

    assert torch.equal(state_after(budgeted(loss, 0)), state_after(loss))
    assert any(torch.Tag.nondeterministic_seeded in call.op.tags for call in trials)


@torch._dynamo.config.patch(allow_rnn=True)
def test_a_kernel_that_reads_another_ones_workspace_is_not_tried(device, trials):
    model, x = nn.LSTM(32, 64, device=device), torch.randn(4, 64, 32, device=device)

    def outcome(forward):
        try:
            forward(x).backward()
        except Exception as error:  # Some versions of PyTorch cannot compile it at all.
            return type(error)

    def loss(x):
        return model(x)[0].square().mean()

    assert outcome(budgeted(loss, 0)) == outcome(torch.compile(loss, backend="aot_eager"))
    assert not [call for call in trials if "workspace" in call.arguments]


def test_scratch_is_measured_anew_when_the_librarys_flags_change(device, trials, monkeypatch):
    model, x = nn.Conv2d(4, 4, 3, device=device), torch.randn(2, 4, 8, 8, device=device)
    library, counts = torch.backends.cudnn if device == "cuda" else torch.backends.mkldnn, []
    for is_deterministic in (False, False, True):
        monkeypatch.setattr(library, "deterministic", is_deterministic)
        torch.compiler.reset()
        budgeted(lambda x: model(x).sum(), 0)(x)
        counts.append(len(trials))
    assert 0 < counts[0] == counts[1] < counts[2]


@pytest.mark.parametrize("compiler", COMPILERS)
def test_a_flip_gives_no_warning(compiler, device, caplog):
    model = nn.Linear(8, 8, device=device)
    forward = budgeted(
        lambda x: model(model(x).flip(0)).sum(), compiler=compiler, peak_memory="1GiB"
    )
    forward(torch.randn(8, 8, device=device)).backward()
    assert warnings_in(caplog) == []
