"""An output projection and its loss, done some rows at a time."""

import copy
import itertools
from dataclasses import replace
from unittest import mock

import pytest
import torch
from support import (
    budgeted,
    in_turn,
    last_graph,
    measured_peak,
    reasons_for_leaving_whole,
    results,
    table,
    warnings_in,
)
from torch import nn
from torch.nn.functional import cross_entropy, kl_div, logsigmoid, pad

import compile_budget
from compile_budget.codegen import compilers
from compile_budget.ir import tiles
from compile_budget.ir.hazards import is_view
from compile_budget.ir.sizes import layout_of
from compile_budget.passes.tiling import rewrite
from compile_budget.passes.tiling.axes import is_elementwise
from compile_budget.planning.simulator import Simulator

WIDTH, CLASSES = 16, 101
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


def with_accuracy_and_entropy(logits, labels):
    entropy = -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1).mean()
    return plain_loss(logits, labels) + (logits.argmax(-1) == labels).float().mean() + entropy


def shifted(logits, labels):
    return plain_loss(logits[..., :-1, :].contiguous(), labels[:, 1:])


def sliced(logits, labels):
    return plain_loss(logits[1:, 2:, : CLASSES - 1], labels[1:, 2:].clamp(max=CLASSES - 2))


def items_in_batch(logits, labels):
    labels = pad(labels.masked_fill(labels < 9, -100), (0, 1), value=-100)[:, 1:]
    total = cross_entropy(logits.float().view(-1, CLASSES), labels.flatten(), reduction="sum")
    return total / (labels >= 0).sum()


def token_weights(logits, labels):
    each = cross_entropy(logits.transpose(1, 2), labels, reduction="none")
    return (each * labels.cos()).sum(1).square().mean() / 100


def by_counting(logits, labels):
    flat = logits.flatten(0, 1).log_softmax(-1)
    return -flat[torch.arange(len(flat)), labels.flatten()].mean()


def temperature_by_sequence(logits, labels):
    return plain_loss(logits / (1 + labels[:, :1, None] / CLASSES), labels)


def in_another_layout(logits, labels):
    image = logits.unsqueeze(0).clone(memory_format=torch.channels_last)
    return plain_loss(image.squeeze(0), labels)


def across_rows(logits, labels):
    return plain_loss(logits - logits.cumsum(1) / 100, labels)


LOSSES = [
    *(plain_loss, smoothed_and_weighted, capped_with_z_loss, masked_by_hand, soft_targets),
    *(with_accuracy_and_entropy, shifted, sliced, items_in_batch, token_weights, by_counting),
    temperature_by_sequence,
]


class LanguageModel(nn.Module):
    def __init__(self, loss=plain_loss, tied=False, returns_logits=False, classes=CLASSES):
        super().__init__()
        self.embedding = nn.Embedding(classes, WIDTH)
        self.body = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())
        self.head = nn.Linear(WIDTH, classes, bias=not tied)
        if tied:
            self.head.weight = self.embedding.weight
        self.loss, self.returns_logits = loss, returns_logits

    def logits(self, tokens):
        return self.head(self.body(self.embedding(tokens)))

    def forward(self, tokens):
        logits = self.logits(tokens)
        loss = self.loss(logits, tokens.roll(1, 1))
        return (loss, logits) if self.returns_logits else loss


class Distilled(LanguageModel):
    def __init__(self):
        super().__init__()
        self.teacher = LanguageModel().requires_grad_(False)

    def forward(self, tokens):
        wanted, given = ((x.logits(tokens) / 2).log_softmax(-1) for x in (self.teacher, self))
        return kl_div(given, wanted, reduction="batchmean", log_target=True)


class Preferring(Distilled):
    """As in DPO: two batches, each through the policy and through its reference."""

    def forward(self, tokens):
        def score(model, batch):
            each = model.logits(batch)[:, :-1].log_softmax(-1).gather(2, batch[:, 1:, None])
            return (each.squeeze(2) * (batch[:, 1:] > 5)).sum(1)

        chosen, other = (score(self, x) - score(self.teacher, x) for x in (tokens, tokens.flip(1)))
        return -logsigmoid(0.1 * (chosen - other)).mean()


class Grouped(Distilled):
    """As in GRPO, which takes the log-probabilities of the completion alone."""

    def forward(self, tokens):
        def scores(model):
            logits = model.logits(tokens)[:, 3:-1] / 0.7
            return logits.gather(2, tokens[:, 4:, None]).squeeze(2) - logits.logsumexp(-1)

        new, gap = (own := scores(self)), scores(self.teacher) - own
        gain = (new - new.detach()).exp().clamp(0.8, 1.2) * tokens[:, :1].sin()
        return (0.04 * (gap.exp() - gap - 1) - gain).mean()


class TwoHeads(LanguageModel):
    def __init__(self, tied=False):
        super().__init__(tied=tied)
        self.other = nn.Linear(WIDTH, CLASSES, bias=False)

    def forward(self, tokens):
        hidden = self.body(self.embedding(tokens))
        return plain_loss(self.head(hidden) + self.other(hidden), tokens.roll(1, 1))


def tokens(batch=3, length=67):
    return torch.randint(CLASSES, (batch, length))


def assert_same_step(model, batches, compiler, loss_of=lambda output: output, **options):
    twin, forward = (
        copy.deepcopy(model),
        budgeted(model, compiler=compiler, **{"budget": 0} | options),
    )
    for batch in batches:
        wanted = results(twin, lambda x: loss_of(twin(x)), batch)
        given = results(model, lambda x: loss_of(forward(x)), batch)
        torch.testing.assert_close(given, wanted, rtol=1e-4, atol=1e-5)


def assert_in_tiles(model, op_by_op, dynamic=False):
    batches = [tokens(), tokens(5, 70), tokens(3, 9)] if dynamic else [tokens()]
    with mock.patch.object(compilers, "interpreted", wraps=compilers.interpreted) as compiled:
        assert_same_step(model, batches, op_by_op, dynamic=dynamic)
    made = (
        node
        for call in compiled.call_args_list[:2]
        for node in call.args[0].graph.nodes
        if not (is_elementwise if op_by_op == "inductor" else is_view)(node)
    )
    sizes = {
        x.name: layout_of(x.meta["val"]).elements
        for x in made
        if torch.is_tensor(x.meta.get("val"))
    }
    assert [name for name, size in sizes.items() if size > batches[0].numel() * CLASSES // 2] == []
    assert reasons_for_leaving_whole() == []
    assert table("graphs").sort_values("created")["loss_chunks"].iloc[0] > 2


@pytest.mark.slow
@in_turn("loss", LOSSES)
def test_a_loss_by_rows_is_tiled_and_keeps_its_gradients(loss, dynamic, op_by_op):
    assert_in_tiles(LanguageModel(loss), op_by_op, dynamic)


@pytest.mark.slow
@in_turn("model", [Distilled, Preferring, Grouped, TwoHeads])
def test_a_loss_of_several_heads(model, dynamic, op_by_op):
    assert_in_tiles(model(), op_by_op, dynamic)


def less_its_maximum(logits, labels):
    return masked_by_hand(logits, labels) + (logits - logits.amax(-1, keepdim=True)).exp().mean()


def among_the_likeliest(logits, labels):
    is_likely = logits - logits.topk(2).values[..., -1:] >= 0
    return plain_loss(logits.where(is_likely, -3), labels)


def with_the_largest_of_all(logits, labels):
    return plain_loss(logits, labels) + logits.max()


@pytest.mark.parametrize("loss", [less_its_maximum, among_the_likeliest, with_the_largest_of_all])
def test_a_comparison_does_not_rely_on_equal_rounding_in_two_loops(loss, op_by_op, monkeypatch):
    run_tiles, loops = tiles.run_tiles, itertools.count()

    def rounding_differently(body, function, most_rows, operands, scalars):
        error = 1 + 1e-13 * next(loops)
        operands = [x * error if x.shape[-1:] == (WIDTH,) else x for x in operands]
        return run_tiles(body, function, most_rows, operands, scalars)

    monkeypatch.setattr(tiles, "run_tiles", rounding_differently)
    assert_same_step(LanguageModel(loss).double(), [tokens()], op_by_op)
    assert (last_graph()["loss_chunks"] == 1) == (loss is with_the_largest_of_all)


def test_rows_that_are_cut_away_divide_nothing_by_zero():
    def loss(logits, labels):
        factors = torch.arange(CLASSES) % (labels[:, 1:, None] + 1)
        return plain_loss(logits[:, :-1] * factors / 50, labels[:, 1:])

    assert_same_step(LanguageModel(loss), [tokens()], "eager")


def test_what_mixes_rows_is_named_in_the_log_and_the_warning(op_by_op, caplog):
    model = LanguageModel(across_rows)
    assert_same_step(model, [tokens()], op_by_op, budget=None, peak_memory=20_000)
    (row,) = table("left_whole").itertuples()
    assert (row.module, row.op) == ("head", "aten.cumsum.default")
    assert "cumsum needs all the rows" in warnings_in(caplog)[0]
    assert row.source in warnings_in(caplog)[0]


@pytest.mark.parametrize("batch", [(1, WIDTH), (1, CLASSES), (1, 200), (200, 1)])
@pytest.mark.slow
def test_sizes_that_look_like_each_other(batch, op_by_op):
    assert_same_step(LanguageModel(tied=True), [tokens(*batch)], op_by_op)


def test_a_gradient_that_arrives_through_the_logits_counts(op_by_op):
    model = LanguageModel(tied=True, returns_logits=True)
    assert_same_step(model, [tokens()], op_by_op, lambda x: x[0] + x[1].sin().mean())
    assert last_graph()["loss_chunks"] > 2


def test_two_tied_heads_with_equal_gradients(op_by_op):
    assert_in_tiles(TwoHeads(tied=True), op_by_op)


def test_logits_in_another_layout(op_by_op, caplog):
    assert_same_step(LanguageModel(in_another_layout), [tokens()], op_by_op)
    assert warnings_in(caplog) == []


@pytest.mark.falls_back
def test_a_failed_rewrite_is_named_and_the_budget_still_applies(monkeypatch, caplog):
    monkeypatch.setattr(rewrite, "regions_in", lambda *_: 1 / 0)
    assert_same_step(LanguageModel(), [tokens()], "eager")
    assert "tiling failed. ZeroDivisionError" in warnings_in(caplog)[0]
    assert last_graph()["saved_bytes"] < last_graph()["plain_saved_bytes"]


def test_a_frozen_head(op_by_op):
    model = LanguageModel(shifted)
    model.head.requires_grad_(False)
    assert_in_tiles(model, op_by_op)


def test_autocast(op_by_op):
    model = LanguageModel()
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    forward, batch = budgeted(model, 0, op_by_op), tokens()
    given, wanted = results(model, forward, batch), results(model, model, batch)
    torch.testing.assert_close(given, wanted, rtol=0.05, atol=5e-4)
    assert last_graph()["loss_chunks"] > 2


def test_a_save_pattern_keeps_the_logits_whole():
    assert_same_step(LanguageModel(), [tokens()], "eager", save=["head"])
    assert last_graph()["loss_chunks"] == 1


@pytest.mark.parametrize("options", [{"budget": 0}, {"peak_memory": 150_000}])
def test_a_whole_loss_that_the_simulator_underrates_gives_way(options, monkeypatch):
    run = Simulator.run

    def too_low(self, drops, may_overwrite_saved=False):
        plan = run(self, drops, may_overwrite_saved)
        is_ours = plan.repeats and not (plan.tilings or may_overwrite_saved)
        return replace(plan, memory=plan.memory // 20) if is_ours else plan

    monkeypatch.setattr(Simulator, "run", too_low)
    budgeted(LanguageModel(), **options)(tokens())
    assert last_graph()["loss_chunks"] > 1


def test_a_limit_that_plain_compile_meets_changes_nothing():
    budgeted(LanguageModel(), peak_memory="1GiB")(tokens())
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
