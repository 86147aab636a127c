"""Each remedy that a warning names is applied, and the warning must go."""

import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import Transformer, budgeted, last_graph, peak_of, table, warnings_in
from torch import nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import compile_budget
from compile_budget.device.cpu import Cpu
from compile_budget.partition import variant
from compile_budget.units import parse_bytes

pytestmark = pytest.mark.slow


@pytest.fixture
def said(caplog):
    """The warnings of some training, as one text."""

    def after(train, *args, **kwargs):
        torch.compiler.reset()
        caplog.clear()
        train(*args, **kwargs)
        return " ".join(warnings_in(caplog))

    return after


def train(model, *batches, between=lambda: None, **options):
    forward = budgeted(model, **options)
    for x in batches:
        getattr(model, "zero_grad", list)()  # Some are functions.
        loss, _held = forward(x), between()
        loss.backward()


def planned(model, x, limit, step=lambda forward, x: forward(x).backward()):
    forward = budgeted(model, peak_memory=limit)
    assert compile_budget.plan_step(lambda: step(forward, x)).fits
    step(forward, x)


def size_after(words, text):
    return re.search(rf"{words} ([\d.]+ \w+)", text)[1]


class Mlp(nn.Sequential):
    def __init__(self, width=16, layers=4):
        super().__init__(*(nn.Linear(width, width) for _ in range(layers)))

    def forward(self, x):
        for layer in self:
            x = layer(x).tanh()
        return x.sum()


def test_a_limit_that_activations_exceed(said):
    model, x = Mlp(), torch.ones(1024, 16)
    text = said(train, model, x, peak_memory="100KiB")
    assert "Raise peak_memory to that, or use a smaller batch" in text
    assert not said(train, model, x, peak_memory=size_after("reachable peak is", text))
    assert not said(train, model, x[:128], peak_memory="100KiB")


def test_a_limit_that_only_the_peak_solver_meets(said):
    model = Transformer(2)
    x = model.batch()
    assert "try solver='peak'" in said(train, model, x, peak_memory="1000KiB", solver="dp")
    assert not said(train, model, x, peak_memory="1000KiB", solver="peak")


@pytest.mark.parametrize("is_whole_step", [False, True])
def test_a_limit_that_gradients_exceed(is_whole_step, said):
    model, x = Mlp(128), torch.ones(2, 128)

    def attempt():
        if is_whole_step:
            return compile_budget.plan_step(lambda: train(model, x), "150KiB")
        return train(model, x, peak_memory="150KiB")

    text = said(attempt)
    assert "train fewer parameters" in text
    assert "smaller batch" not in text
    for layer in [*model][1:]:
        layer.requires_grad_(False)
    model.zero_grad()
    assert not said(attempt)


def test_a_whole_step_that_does_not_fit(said):
    model, x = Mlp(), torch.ones(1024, 16)

    def attempt(x, limit):
        model.zero_grad()
        compile_budget.plan_step(lambda: train(model, x), limit)

    text = said(attempt, x, "100KiB")
    assert "use a smaller batch" in text
    assert not said(attempt, x, size_after("reachable peak is", text))
    assert not said(attempt, x[:128], "100KiB")


def declared(rows, most):
    x = torch.ones(rows, 16)
    torch._dynamo.mark_dynamic(x, 0, min=2, max=most)
    return x


def test_a_declared_maximum_that_does_not_fit(said):
    model = Mlp()
    text = said(train, model, declared(8, 1024), peak_memory="100KiB")
    assert "declare a lower maximum" in text
    assert "smaller batch" not in text
    assert not said(train, model, declared(8, 128), peak_memory="100KiB")


def test_a_step_planned_below_its_declared_maximum(said):
    assert "Give it the largest batch" in said(planned, Mlp(), declared(8, 64), "1MiB")
    assert not said(planned, Mlp(), declared(64, 64), "1MiB")


def stays_within(limit, model, step, *batches):
    """The peak of each batch's second step, as the first may compile."""
    for x in batches:
        step(x)
        model.zero_grad()
        assert peak_of(partial(step, x)) <= parse_bytes(limit)


def test_a_batch_that_outgrows_its_plan_gets_another(said):
    model = Mlp(layers=8)
    forward = budgeted(model, peak_memory="1MiB")
    # Torch marks a saved input as dynamic, so each has a tensor of its own.
    batches = [torch.ones(rows, 16) for rows in (8, 16, 1024, 2048)]
    assert peak_of(lambda: model(batches[-1]).backward()) > 1 << 20
    assert not said(stays_within, "1MiB", model, lambda x: forward(x).backward(), *batches)


def test_a_share_that_cannot_hold_the_masks(said):
    model = Transformer(1, dropout=0.5)
    assert "Raise the budget" in said(train, model, model.batch(), budget=0, solver="dp")
    assert not said(train, model, model.batch(), budget=0.2, solver="dp")


def twice(forward, x):
    (forward(x) + forward(x)).backward()


@pytest.mark.parametrize("is_planned", [False, True])
def test_several_calls_before_one_backward_share_the_limit(is_planned, said):
    model, x = Mlp(layers=8), torch.ones(1024, 16)
    assert peak_of(partial(twice, model, x)) > 1 << 20
    if is_planned:
        planned(model, x, "800KiB")
    step = partial(twice, budgeted(model, peak_memory="800KiB"))
    assert not said(stays_within, "800KiB", model, step, x)


@pytest.mark.parametrize(
    "other",
    [
        lambda forward, x: forward(x.repeat(2, 1)).backward(),
        lambda forward, x: forward(x.clone().requires_grad_()).backward(),
    ],
    ids=["a larger batch", "another graph"],
)
def test_a_step_other_than_the_planned_one(other, said):
    model, x = Mlp(), torch.ones(64, 16)
    planned(model, x, "1MiB")
    assert "plan_step" in said(other, budgeted(model, peak_memory="1MiB"), x)
    assert not said(planned, model, x, "1MiB", other)


def test_a_step_that_was_measured_over_its_limit(said):
    model, x = Mlp(layers=8), torch.ones(1024, 16)

    def ballast():
        return torch.empty(600 << 10, dtype=torch.uint8)

    def step(forward, x):
        loss, _held = forward(x), ballast()
        loss.backward()

    text = said(train, model, x, between=ballast, peak_memory="1MiB")
    assert re.search("A step was measured at.*Later steps are planned with that in view", text)
    forward = budgeted(model, peak_memory="1MiB")
    stays_within("1MiB", model, partial(step, forward), x)
    assert not said(planned, model, x, "1MiB", step)


def test_a_kernel_that_needs_more_for_a_smaller_batch(said):
    model = nn.Conv3d(16, 16, 3, padding=1)
    large, small = (torch.ones(1, 16, depth, 32, 8) for depth in (64, 24))

    def attempt(last):
        forward = budgeted(lambda x: model(x).square().mean(), peak_memory="6MiB")
        assert compile_budget.plan_step(lambda: forward(large).backward()).fits
        for x in (large, large[:, :, :48].clone(), last):
            forward(x).backward()

    assert "A step was measured at" in said(attempt, small)
    assert not said(attempt, F.pad(small, (0, 0, 0, 0, 0, 40)))


def test_a_loss_outside_the_graph(said):
    head, x, labels = nn.Linear(4, 256), torch.ones(256, 4), torch.zeros(256, dtype=torch.int64)

    def step(forward, x):
        F.cross_entropy(forward(x), labels).backward()

    assert "Compile the loss with the model" in said(step, budgeted(head, peak_memory="1MiB"), x)
    assert not said(train, lambda x: F.cross_entropy(head(x), labels), x, peak_memory="1MiB")
    assert not said(planned, head, x, "1MiB", step)


def test_outputs_beside_the_loss(said):
    head, x = nn.Linear(4, 256), torch.ones(256, 4)

    def with_logits(x):
        return (logits := head(x)).sum(), logits

    def step(forward, x):
        forward(x)[0].backward()

    assert "returns only the loss" in said(step, budgeted(with_logits, peak_memory="400KiB"), x)
    assert not said(train, lambda x: with_logits(x)[0], x, peak_memory="400KiB")


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True)
def test_a_size_without_a_bound(said):
    model = nn.Linear(4, 4)

    def loss(x, is_bounded):
        rows = x[0, 0].int().item()
        torch._check(rows > 0)
        if is_bounded:
            torch._check(rows <= 64)
        return model(x.new_ones(rows, 4)).tanh().sum()

    x = torch.full((2, 2), 9.0)
    assert "torch._check" in said(train, lambda x: loss(x, False), x, peak_memory="1MiB")
    assert not said(train, lambda x: loss(x, True), x, peak_memory="1MiB")


def test_a_nested_region(said):
    weight, x = torch.ones(4, 4, requires_grad=True), torch.ones(2, 4)

    def layer(x, weight):
        return (x @ weight).tanh()

    region = torch.compiler.nested_compile_region(layer)
    x.requires_grad_()
    assert "the decorator" in said(train, lambda x: region(region(x, weight), weight).sum(), x)
    assert not said(train, lambda x: layer(layer(x, weight), weight).sum(), x)


def test_too_little_memory_for_a_trial(said, monkeypatch):
    model, x = nn.Conv2d(8, 8, 3), torch.ones(4, 8, 32, 32)
    with monkeypatch.context() as patch:
        patch.setattr(Cpu, "free_bytes", lambda _: 0)
        assert "compile again" in said(train, lambda x: model(x).sum(), x, peak_memory="9MiB")
    assert not said(train, lambda x: model(x).sum(), x, peak_memory="9MiB")


@pytest.mark.falls_back
def test_a_solver_that_fails(said, monkeypatch):
    monkeypatch.setattr(variant, "Frontier", lambda *_: 1 / 0)
    assert "Another solver" in said(train, Mlp(), torch.ones(64, 16), budget=0.5)
    assert not said(train, Mlp(), torch.ones(64, 16), budget=0.5, solver="dp")


def test_a_pattern_that_matches_nothing(said):
    model = Transformer(1)
    text = said(train, model, model.batch(), save="mlp")
    assert not said(train, model, model.batch(), save=re.search(r"look like: ([\w.]+)", text)[1])


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_the_tensors_listed_for_a_peak_add_up_to_it(compiler, said):
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.GELU(), nn.Conv2d(8, 8, 3))
    x = torch.ones(4, 8, 32, 32)
    text = said(train, lambda x: model(x).square().mean(), x, compiler=compiler, peak_memory=1)
    peak = last_graph()["predicted_peak_bytes"]
    assert table("peaks")["bytes"].sum() == peak
    listed = re.findall(r"[\d.]+ (?:B|KiB|MiB)", re.search("set by (.*). Raise", text)[1])
    assert sum(map(parse_bytes, listed)) == pytest.approx(peak, rel=0.01)


def test_a_policy_that_offloads(said):
    model, x = Mlp(), torch.ones(64, 16)

    def attempt(name):
        def policy(_, op, *args, **kwargs):
            is_matmul = op is torch.ops.aten.addmm.default
            return CheckpointPolicy[name if is_matmul else "PREFER_RECOMPUTE"]

        contexts = partial(create_selective_checkpoint_contexts, policy)
        train(lambda x: checkpoint(model, x, use_reentrant=False, context_fn=contexts), x)

    with pytest.raises(Exception, match="Save or recompute it, or ask with PREFER_CPU_OFFLOAD"):
        said(attempt, "MUST_CPU_OFFLOAD")
    assert "saved on its device" in said(attempt, "PREFER_CPU_OFFLOAD")
    assert not said(attempt, "MUST_SAVE")


def test_a_log_that_cannot_be_written(said, tmp_path):
    (tmp_path / "file").touch()
    model, x = Mlp(), torch.ones(2, 16)
    assert "writable folder, or to None" in said(train, model, x, log_dir="file/log")
    assert not said(train, model, x, log_dir="log")
    assert not said(train, model, x, log_dir=None)


def test_a_model_that_has_changed_since_it_was_tuned(said):
    x = torch.ones(64, 16)

    def tune(model):
        compile_budget.tune((model, x), "1MiB", compiler="eager", solvers=["peak"], rounds=1)

    tune(Mlp(layers=2))
    assert "tune` again" in said(train, Mlp(layers=3), x)
    tune(Mlp(layers=3))
    assert not said(train, Mlp(layers=3), x)
