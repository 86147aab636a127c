import logging
import re
from functools import partial
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from support import (
    SkipNet,
    Transformer,
    assert_matches_eager,
    budgeted,
    held_by_autograd,
    last_decisions,
    last_graph,
    measured_peak,
    only_if_thorough,
    run_python,
    some_of,
    table,
    warnings_in,
)
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from compile_budget.config.options import OWN_KNAPSACKS
from compile_budget.partition.choice import Retry
from compile_budget.pipeline import attempts
from compile_budget.planning import simulator
from compile_budget.planning.fusion import fused_cost
from compile_budget.verify import verdict

pytestmark = pytest.mark.slow


class UsedTwice(Transformer):
    def forward(self, x):
        return super().forward(x) + super().forward(x.flip(0))


class Lora(nn.Module):
    def __init__(self, frozen):
        super().__init__()
        self.frozen = frozen.requires_grad_(False)
        self.down = nn.Linear(frozen.in_features, 4, bias=False)
        self.up = nn.Linear(4, frozen.out_features, bias=False)

    def forward(self, x):
        return self.frozen(x) + self.up(self.down(x))


def with_lora():
    model = Transformer().requires_grad_(False)
    for block in model.blocks:
        block.qkv = Lora(block.qkv)
    return model


class EncoderDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Transformer(32, 2, 2, 2, 128, dropout=0.0, batch_first=True)

    def forward(self, x):
        return (self.inner(x, x.flip(1)) * x).mean()

    def batch(self):
        return torch.randn(8, 64, 32)


class WideUnderAutocast(nn.Sequential):
    def __init__(self):
        super().__init__(*(nn.Sequential(nn.Linear(256, 256), nn.GELU()) for _ in range(8)))
        for layer in list(self)[1:]:
            layer.requires_grad_(False)

    def forward(self, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return super().forward(x).float().square().mean()

    def batch(self):
        return torch.randn(4, 256)


MODELS = {
    "transformer": Transformer,
    "dropout": partial(Transformer, dropout=0.1),
    "convolutions": SkipNet,
    "used twice": partial(UsedTwice, 2),
    "lora": with_lora,
    "encoder-decoder": EncoderDecoder,
    "autocast": WideUnderAutocast,
}


@pytest.mark.parametrize(
    ("name", "compiler"),
    [(name, "eager") for name in MODELS]
    + [(name, "inductor") for name in ("dropout", "convolutions")]
    + [pytest.param("autocast", "inductor", marks=only_if_thorough)],
)
def test_the_limit_holds_and_the_log_is_true(name, compiler):
    model = MODELS[name]()
    x = model.batch()
    plain = torch.compile(model, backend="aot_eager" if compiler == "eager" else compiler)
    limit = int(0.7 * measured_peak(model, plain, x))
    forward = budgeted(model, compiler=compiler, peak_memory=limit)
    peak = measured_peak(model, forward, x)
    graph, decisions = last_graph(), last_decisions()
    assert graph["fits"]
    assert peak <= graph["predicted_peak_bytes"] <= min(limit, 1.1 * peak)
    assert graph["saved_bytes"] == held_by_autograd(model, forward, x)
    assert graph["saved_bytes"] == decisions[decisions["decision"] == "saved"]["bytes"].sum()


class PatchesAndAToken(nn.Module):
    """The convolution's gradient is a slice of the tokens', which its kernel copies."""

    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, 256, 16, stride=16)
        self.token = nn.Parameter(torch.randn(1, 1, 256))
        self.head = nn.Sequential(nn.LayerNorm(256), nn.Linear(256, 256), nn.GELU())

    def forward(self, x):
        # With a convolution in it, the backward too is done channels-last.
        return checkpoint(self.loss, x, use_reentrant=False)

    def loss(self, x):
        patches = self.patches(x).flatten(2).transpose(1, 2)
        tokens = torch.cat([self.token.expand(len(x), -1, -1), patches], 1)
        return self.head(tokens).square().mean()


def test_a_convolutions_own_copy_of_a_sliced_gradient_is_counted():
    model, x = PatchesAndAToken(), torch.randn(4, 3, 112, 112)
    peak = measured_peak(model, budgeted(model, 0, compiler="inductor"), x)
    assert peak <= last_graph()["predicted_peak_bytes"] <= 1.1 * peak


def test_a_saved_value_that_is_freed_just_before_a_kernel_is_not_counted_in_it():
    model = nn.Sequential(*(nn.Sequential(nn.Conv2d(8, 8, 3), nn.GELU()) for _ in range(3)))
    forward = budgeted(lambda x: model(x).square().mean(), 0, compiler="inductor")
    peak = measured_peak(model, forward, torch.randn(4, 8, 64, 64))
    assert peak <= last_graph()["predicted_peak_bytes"] <= 1.02 * peak


@pytest.mark.parametrize("name", MODELS)
def test_the_lowest_plan_gives_eagers_gradients(name):
    model = MODELS[name]()
    assert_matches_eager(model, [model.batch()], budget=0)


class Checkpointed(Transformer):
    def wrap(self, block, x):
        return checkpoint(block, x, use_reentrant=False)

    def forward(self, x):
        for block in self.blocks:
            x = self.wrap(block, x)
        return x.square().mean()


def test_goes_lower_than_checkpointing_each_block():
    model, by_hand = Transformer(6, dropout=0.1), Checkpointed(6, dropout=0.1)
    x = model.batch()
    checkpointing = measured_peak(by_hand, torch.compile(by_hand, backend="aot_eager"), x)
    assert measured_peak(model, budgeted(model, 0), x) < 0.8 * checkpointing


def test_a_lower_budget_never_predicts_a_higher_peak():
    model, peaks = Transformer(), []
    for budget in (0, 0.1, 0.3, 0.6, 0.9, 1):
        budgeted(model, budget)(model.batch())
        peaks.append(last_graph()["predicted_peak_bytes"])
        assert peaks[-1] <= peaks[0] + budget * (last_graph()["plain_peak_bytes"] - peaks[0])
    assert peaks == sorted(set(peaks))


@pytest.mark.parametrize("solver", some_of(OWN_KNAPSACKS, 0, 2))
def test_knapsacks_take_a_limit_too_and_do_not_beat_peak(solver):
    model = Transformer()
    x = model.batch()
    budgeted(model, 1)(x)
    for share in some_of((0.7, 0.9), OWN_KNAPSACKS.index(solver)):
        limit = int(share * last_graph()["plain_peak_bytes"])
        assert measured_peak(model, budgeted(model, solver=solver, peak_memory=limit), x) <= limit
        theirs = last_graph()
        budgeted(model, peak_memory=int(theirs["predicted_peak_bytes"]))(x)
        assert theirs["fits"]
        assert last_graph()["estimated_seconds"] <= theirs["estimated_seconds"]


def test_at_budget_one_convolutions_keep_plain_compiles_copies_of_their_weights():
    model = nn.Sequential(nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 3))
    x = torch.randn(2, 64, 8, 8)

    def loss(x):
        return model(x).square().mean()

    ours, plain = budgeted(loss, 1, compiler="inductor"), torch.compile(loss)
    assert held_by_autograd(model, ours, x) == held_by_autograd(model, plain, x)
    assert measured_peak(model, ours, x) == measured_peak(model, plain, x)


def test_an_unreachable_limit_names_a_figure_that_can_be_reached(caplog):
    model = Transformer()
    x = model.batch()
    lowest = measured_peak(model, budgeted(model, peak_memory="1KiB"), x)
    (warning,) = warnings_in(caplog)
    assert not last_graph()["fits"]
    assert re.search(r" in blocks\.\d", warning)
    named = re.search(r"lowest reachable peak is ([\d.]+ \w+)", warning)[1]
    forward = budgeted(model, peak_memory=named, on_miss="error")
    assert measured_peak(model, forward, x) == pytest.approx(lowest, rel=0.01)
    with pytest.raises(Exception, match="lowest reachable peak"):
        budgeted(model, peak_memory="1KiB", on_miss="error")(x)


def test_the_limit_holds_even_if_the_simulator_is_wrong_about_inductor(monkeypatch, caplog):
    def too_low(graph, run, outputs, overwritable):
        cost = fused_cost(graph, run, outputs, overwritable)
        return cost._replace(extra_bytes=-sum(graph.sizes[value] for value in outputs))

    monkeypatch.setattr(simulator, "fused_cost", too_low)
    caplog.set_level(logging.DEBUG, "compile_budget")
    layers = [
        nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.GLU(), nn.Linear(8, 16)) for _ in range(10)
    ]
    model, x = nn.Sequential(*layers, nn.Linear(16, 256), nn.Tanh()), torch.randn(1024, 16)

    def loss(x):
        return (model(x) * x[:, :1]).sum()

    limit = 2400 << 10
    peak = measured_peak(model, budgeted(loss, compiler="inductor", peak_memory=limit), x)
    assert "Planning again" in caplog.text
    assert last_graph()["fits"]
    assert peak <= limit


@pytest.mark.parametrize(("last_peaks", "aims"), [([95], [80]), ([101, 50], [80, 0])])
def test_a_variant_that_was_set_aside_comes_back_if_the_others_miss_too(last_peaks, aims):
    peaks, asked = iter([110, 120, *last_peaks]), []

    def attempt(retry, _):
        asked.append(retry)
        verdict = Mock(peak=(peak := next(peaks)), excess=max(peak - 100, 0), is_plain=False)
        verdict.retry = None if asked[1:] else Retry(misjudged=(1,))
        verdict.is_worth_trying_plain = False
        return Mock(verdict=verdict, evaluated=None)

    assert [*attempts._attempts(attempt)][-1].verdict.excess == 0
    assert [(each.peak, each.misjudged) for each in asked[2:]] == [(aim, ()) for aim in aims]


@pytest.mark.falls_back
def test_a_later_compile_that_fails_leaves_the_earlier_plan(monkeypatch, caplog):
    compile_graph, calls = attempts.compile_graph, []

    def only_once(*args):
        calls.append(args)
        return compile_graph(*args) if len(calls) == 1 else 1 / 0

    monkeypatch.setattr(attempts, "compile_graph", only_once)
    monkeypatch.setattr(verdict, "_retry", lambda *_: Retry(peak=0))
    model = Transformer(2)
    assert_matches_eager(model, [model.batch()], budget=0.3)
    (warning,) = warnings_in(caplog)
    assert "An earlier plan is used" in warning
    assert "planner" not in warning
    assert last_graph()["saved_bytes"] < last_graph()["plain_saved_bytes"]


@pytest.mark.parametrize("solver", ["peak", "dp"])
@pytest.mark.parametrize("budget", [0, 1])
def test_patterns_overrule_the_solver(solver, budget, caplog):
    model = Transformer()
    rules = {"save": ["blocks.0.mlp", "*.nowhere"], "recompute": "blocks.[12].mlp"}
    assert_matches_eager(model, [model.batch()], budget=budget, solver=solver, **rules)
    rows = last_decisions().query("bytes > 0 and decision in ('saved', 'recomputed')")
    assert set(rows[rows["module"].str.startswith("blocks.0.mlp.")]["decision"]) == {"saved"}
    ruled = rows[rows["module"].str.match(r"blocks\.[12]\.mlp\.")]
    assert set(ruled["decision"]) == {"recomputed"}
    assert ruled["reason"].str.contains("recompute pattern").all()
    (unmatched,) = [warning for warning in warnings_in(caplog) if "matches no module" in warning]
    assert "'*.nowhere'" in unmatched


def save_matmuls():
    return create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])


class SavesMatmuls(Checkpointed):
    def wrap(self, block, x):
        return checkpoint(block, x, use_reentrant=False, context_fn=save_matmuls)


@pytest.mark.parametrize("options", [{"budget": 0}, {"peak_memory": "1GiB"}])
def test_the_users_checkpoints_and_policies_are_honoured(options):
    for model, matmuls in ((Checkpointed(), "recomputed"), (SavesMatmuls(), "saved")):
        assert_matches_eager(model, [model.batch()], **options)
        decisions = last_decisions()
        wide = decisions[
            decisions["module"].str.contains(r"mlp\.[01]") & (decisions["bytes"] > 1e5)
        ]
        if wide.empty and matmuls == "recomputed":  # inside the backward's loops
            assert "backward" in set(table("tiles").query("module.str.contains('mlp')")["phase"])
            continue
        assert set(wide[wide["op"].str.contains("addmm")]["decision"]) == {matmuls}
        assert set(wide[wide["op"].str.contains("gelu")]["decision"]) == {"recomputed"}


@pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=only_if_thorough)])
def test_dropout_does_not_block_recomputation(compiler):
    layers = [nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.5)) for _ in range(6)]
    budgeted(nn.Sequential(*layers), 0, compiler, solver="dp")(torch.randn(512, 16))
    saved = last_decisions().query("decision == 'saved' and bytes > 0")
    assert set(saved["dtype"]) == {"bool" if compiler == "eager" else "int64"}


SCRATCH = {
    "integer mask": lambda h: (h[:, :, None] * torch.ones(64, dtype=torch.int64)).sum(),
    "margin loss": lambda h: F.multi_margin_loss(h, torch.ones(64, dtype=torch.int64)),
    "sort": lambda h: h.sort(0).values[0].sum(),
    "replayed noise": lambda h: checkpoint(F.dropout, h.tanh(), use_reentrant=False).sum(),
}


@pytest.mark.parametrize("name", SCRATCH)
def test_scratch_memory_is_counted(name, caplog):
    model = nn.Linear(32, 32)
    forward = budgeted(lambda x: SCRATCH[name](model(x)), peak_memory="1GiB")
    assert (
        measured_peak(model, forward, torch.randn(64, 32)) <= last_graph()["predicted_peak_bytes"]
    )
    assert not warnings_in(caplog)


def test_a_kernel_whose_scratch_is_unknown_is_named(caplog):
    model = nn.Linear(8, 8)
    budgeted(lambda x: model(x).matrix_exp().sum(), peak_memory="1GiB")(torch.randn(8, 8))
    (warning,) = warnings_in(caplog)
    assert "matrix_exp" in warning


@torch.no_grad()
def test_such_a_kernel_is_named_without_gradients_too(caplog):
    model = nn.Linear(8, 8)
    budgeted(lambda x: model(x).matrix_exp().sum(), peak_memory="1GiB")(torch.randn(8, 8))
    (warning,) = warnings_in(caplog)
    assert "matrix_exp" in warning
    assert table("evaluations")["warnings"].item().tolist() == [warning.partition(": ")[2]]


@pytest.mark.falls_back
def test_code_that_cannot_be_counted_is_not_said_to_fit(monkeypatch):
    monkeypatch.setattr(verdict, "count_of", lambda *_: 1 / 0)
    model = Transformer(1)
    with pytest.raises(Exception, match=r"could not be counted \(ZeroDivisionError"):
        budgeted(model, peak_memory="1GiB", on_miss="error")(model.batch())
    assert not last_graph()[["fits", "checked_against_code"]].any()


def test_the_same_plan_in_any_process():
    source = (
        "import torch; from support import *; torch.set_num_threads(1); model = Transformer(2)\n"
        "for solver in ('peak', 'ilp'): budgeted(model, 0.2, solver=solver)(model.batch())"
    )
    for seed in ("1", "2"):
        run_python(source, PYTHONHASHSEED=seed)
    graphs = table("graphs")
    assert len(graphs) == 4
    assert graphs.groupby("solver")["plan_hash"].nunique().tolist() == [1, 1]
