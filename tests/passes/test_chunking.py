"""An output projection and its loss, done some rows at a time."""

import copy
from dataclasses import replace

import pytest
import torch
from support import budgeted, last_graph, measured_peak, results, warnings_in
from torch import nn
from torch.nn.functional import cross_entropy, kl_div

import compile_budget
from compile_budget.codegen import compilers
from compile_budget.ir.ops import ADD_PRODUCT
from compile_budget.passes.chunking import rewrite
from compile_budget.planning.simulator import Simulator

WIDTH, CLASSES, CHUNKS = 16, 101, 6
MANY_CLASSES = 1001


def plain_loss(logits, labels):
    return cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=3)


def smoothed_and_weighted(logits, labels):
    weight = torch.linspace(1, 2, CLASSES)
    return cross_entropy(logits.flatten(0, 1), labels.flatten(), weight, label_smoothing=0.1)


def capped_with_z_loss(logits, labels):
    logits = 30 * torch.tanh(logits / 30)
    return plain_loss(logits, labels) + 0.01 * logits.logsumexp(-1).square().mean()


def masked_by_hand(logits, labels):
    picked = logits.log_softmax(-1).gather(-1, labels.unsqueeze(-1)).squeeze(-1)
    return -(picked * (labels % 2)).mean()


def soft_targets(logits, labels):
    targets = (labels.unsqueeze(-1) * torch.arange(CLASSES) % 7).float().softmax(-1)
    return kl_div(logits.log_softmax(-1), targets, reduction="batchmean")


def with_accuracy(logits, labels):
    return plain_loss(logits, labels) + (logits.argmax(-1) == labels).float().mean()


def in_another_layout(logits, labels):
    image = logits.unsqueeze(0).clone(memory_format=torch.channels_last)
    return plain_loss(image.squeeze(0), labels)


def across_rows(logits, labels):
    return plain_loss(logits - logits.amax(1, keepdim=True), labels)


def shifted(logits, labels):
    return plain_loss(logits[:, :-1], labels[:, 1:])


class LanguageModel(nn.Module):
    def __init__(self, loss=plain_loss, tied=False, returns_logits=False, classes=CLASSES):
        super().__init__()
        self.embedding = nn.Embedding(classes, WIDTH)
        self.body = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())
        self.head = nn.Linear(WIDTH, classes, bias=not tied)
        if tied:
            self.head.weight = self.embedding.weight
        self.loss, self.returns_logits = loss, returns_logits

    def forward(self, tokens):
        logits = self.head(self.body(self.embedding(tokens)))
        loss = self.loss(logits, tokens.roll(1, 1))
        return (loss, logits) if self.returns_logits else loss


def tokens(batch=3, length=67):
    return torch.randint(CLASSES, (batch, length))


@pytest.fixture
def no_code_generation(monkeypatch):
    """Inductor's graphs and our plan for them, run op by op."""

    def run_as_is(module, inputs, **_):
        for node in module.graph.nodes:
            if node.target is ADD_PRODUCT:
                node.target = torch.ops.aten.addmm_.default
        return compilers.interpreted(module, inputs)

    monkeypatch.setattr(compilers._Run, "_compile_half", staticmethod(run_as_is))
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


def assert_same_step(model, batch, loss_of=lambda output: output, tolerance=1e-5, **options):
    twin, forward = copy.deepcopy(model), budgeted(model, 0, "inductor", **options)
    wanted = results(twin, lambda x: loss_of(twin(x)), batch)
    given = results(model, lambda x: loss_of(forward(x)), batch)
    torch.testing.assert_close(given, wanted, rtol=10 * tolerance, atol=tolerance)


@pytest.mark.usefixtures("no_code_generation")
class TestWithoutCode:
    @pytest.mark.parametrize(
        "loss",
        [
            *(plain_loss, smoothed_and_weighted, capped_with_z_loss),
            *(masked_by_hand, soft_targets, with_accuracy),
        ],
    )
    @pytest.mark.slow
    def test_a_loss_by_rows_is_chunked_and_keeps_its_gradients(self, loss):
        assert_same_step(LanguageModel(loss), tokens())
        assert last_graph()["loss_chunks"] == CHUNKS

    @pytest.mark.parametrize("loss", [across_rows, shifted])
    def test_a_loss_that_mixes_rows_is_left_whole(self, loss):
        assert_same_step(LanguageModel(loss), tokens())
        assert last_graph()["loss_chunks"] == 1

    @pytest.mark.parametrize("batch", [(1, WIDTH), (1, CLASSES), (1, 200), (200, 1)])
    @pytest.mark.slow
    def test_sizes_that_look_like_each_other(self, batch):
        assert_same_step(LanguageModel(tied=True), tokens(*batch))

    def test_a_gradient_that_arrives_through_the_logits_counts(self):
        model = LanguageModel(tied=True, returns_logits=True)
        assert_same_step(model, tokens(), lambda output: output[0] + output[1].sin().mean())
        assert last_graph()["loss_chunks"] == CHUNKS

    @pytest.mark.parametrize("tied", [False, True])
    def test_two_heads_with_equal_gradients(self, tied):
        class TwoHeads(LanguageModel):
            def forward(self, tokens):
                hidden = self.body(self.embedding(tokens))
                return plain_loss(self.head(hidden) + self.other(hidden), tokens.roll(1, 1))

        model = TwoHeads(tied=tied)
        model.other = nn.Linear(WIDTH, CLASSES, bias=False)
        assert_same_step(model, tokens())
        assert last_graph()["loss_chunks"] == CHUNKS

    def test_logits_in_another_layout(self, caplog):
        assert_same_step(LanguageModel(in_another_layout), tokens())
        assert warnings_in(caplog) == []

    @pytest.mark.falls_back
    def test_a_failed_rewrite_is_named_and_the_budget_still_applies(self, monkeypatch, caplog):
        monkeypatch.setattr(rewrite, "logits_in", lambda *_: 1 / 0)
        assert_same_step(LanguageModel(), tokens())
        assert "chunking it failed. ZeroDivisionError" in warnings_in(caplog)[0]
        assert last_graph()["saved_bytes"] < last_graph()["plain_saved_bytes"]

    def test_a_frozen_head(self):
        model = LanguageModel()
        model.head.requires_grad_(False)
        assert_same_step(model, tokens())
        assert last_graph()["loss_chunks"] == CHUNKS

    def test_autocast(self):
        model = LanguageModel()
        model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
        forward, batch = budgeted(model, 0, "inductor"), tokens()
        given, wanted = results(model, forward, batch), results(model, model, batch)
        torch.testing.assert_close(given, wanted, rtol=0.05, atol=5e-4)
        assert last_graph()["loss_chunks"] == CHUNKS

    def test_a_save_pattern_keeps_the_logits_whole(self):
        assert_same_step(LanguageModel(), tokens(), save=["head"])
        assert last_graph()["loss_chunks"] == 1

    @pytest.mark.parametrize("options", [{"budget": 0}, {"peak_memory": 150_000}])
    def test_a_whole_loss_that_the_simulator_underrates_gives_way(self, options, monkeypatch):
        run = Simulator.run

        def too_low(self, drops, may_overwrite_saved=False):
            plan = run(self, drops, may_overwrite_saved)
            is_whole = not any(op.workspace < 0 for op in plan.graph.ops)
            is_ours = is_whole and not may_overwrite_saved
            return replace(plan, memory=plan.memory // 20) if is_ours and plan.repeats else plan

        monkeypatch.setattr(Simulator, "run", too_low)
        budgeted(LanguageModel(), compiler="inductor", **options)(tokens())
        assert last_graph()["loss_chunks"] == CHUNKS

    def test_a_limit_that_plain_compile_meets_changes_nothing(self):
        budgeted(LanguageModel(), compiler="inductor", peak_memory="1GiB")(tokens())
        assert last_graph()[["loss_chunks", "recompute_seconds"]].tolist() == [1, 0]


@pytest.mark.slow
def test_the_step_needs_less_than_its_logits():
    model, batch = LanguageModel(tied=True, classes=MANY_CLASSES), tokens(8, 128)
    limit = batch.numel() * MANY_CLASSES * 4 // 2
    forward = budgeted(model, compiler="inductor", peak_memory=limit, on_miss="error")
    wanted = results(model, model, batch)
    torch.testing.assert_close(results(model, forward, batch), wanted, rtol=1e-4, atol=1e-6)
    assert measured_peak(model, forward, batch) <= last_graph()["predicted_peak_bytes"] <= limit


@pytest.mark.slow
def test_a_tied_embedding_has_one_gradient_at_a_time():
    model, batch = LanguageModel(tied=True, classes=MANY_CLASSES), tokens(2, 24)
    model.embedding.padding_idx = int(batch[0, 0])
    forward = budgeted(model, 0, "inductor")
    torch.testing.assert_close(results(model, forward, batch), results(model, model, batch))
    assert last_graph()["loss_chunks"] > 1
    assert measured_peak(model, forward, batch) < 2 * model.head.weight.nbytes


@pytest.mark.slow
def test_returned_logits_cost_little_more_than_one_copy_once_dropped():
    model, batch = LanguageModel(returns_logits=True, classes=MANY_CLASSES), tokens(8, 128)
    limit = batch.numel() * MANY_CLASSES * 6
    forward = budgeted(model, compiler="inductor", peak_memory=limit, on_miss="error")
    compile_budget.plan_step(lambda: forward(batch)[0].backward())
    assert measured_peak(model, lambda x: forward(x)[0], batch) <= limit
    given = results(model, lambda x: forward(x)[0], batch)
    torch.testing.assert_close(given, results(model, lambda x: model(x)[0], batch))


@pytest.mark.slow
def test_a_lone_head_is_within_its_limit_from_the_first_call():
    head, x, labels = nn.Linear(WIDTH, 400), torch.randn(4096, WIDTH), torch.randint(400, (4096,))
    limit = len(x) * 400 * 4 // 2
    options = {"compiler": "inductor", "peak_memory": limit, "on_miss": "error"}
    forward = budgeted(lambda x: cross_entropy(head(x), labels), **options)
    assert measured_peak(head, forward, x, is_first_call=True) <= limit
